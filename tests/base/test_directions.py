import jax
import numpy as np
import pytest

from jaxpca._base.directions import orthonormalise, orthonormalise_batch
from tests.reference import normal


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_rows_that_nearly_repeat_each_other_or_the_basis(dtype):
    rows = unit(normal((30, 200), dtype))
    basis, fresh = np.linalg.qr(rows[:18].T)[0].T, rows[18:]
    run = jax.jit(orthonormalise)
    for share in 1, 1e-1, 1e-2, 1e-3, 1e-4, 1e-5:
        for common in fresh[:1], basis[:12]:
            given = unit(common + dtype(share) * fresh)
            both = np.vstack([basis, run(given, basis)]).astype(complex)
            np.testing.assert_allclose(both @ both.conj().T, np.eye(30), atol=2e-6)
            np.testing.assert_allclose(given @ both.conj().T @ both, given, atol=2e-6)


def test_dependent_rows_whose_long_sums_lose_their_small_entries():
    """A few large entries absorb the squares of the others, so the Gram matrix is indefinite."""
    for seed in range(20):
        rows = 2e-4 * normal((10, 2), seed=seed) @ np.sign(normal((2, 20_000), seed=seed + 1)) / 2
        rows[:, :4] = normal((10, 4), seed=seed + 2)
        rows = unit(rows) + 1e-7 * normal(rows.shape, seed=seed + 3)
        found = np.asarray(jax.jit(orthonormalise)(rows, None), float)
        np.testing.assert_allclose(found @ found.T, np.eye(10), atol=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
@pytest.mark.parametrize(("batch", "m", "d"), [(1, 45, 2000), (3, 40, 40), (5, 7, 7)])
def test_a_batch_gets_its_qr_only_where_needed(batch, m, d, dtype):
    rows, needed = normal((batch, m, d), dtype) / dtype(np.sqrt(2 * d)), np.arange(batch) != 1
    found = jax.jit(orthonormalise_batch)(np.moveaxis(rows, 0, -1), needed)
    found = np.moveaxis(found, -1, 0)
    q, r = np.linalg.qr(rows.mT.astype(complex))
    expected = (q * np.sign(np.diagonal(r, 0, 1, 2))[:, None]).mT
    np.testing.assert_allclose(found[needed], expected[needed], atol=2e-5)
    np.testing.assert_array_equal(found[~needed], rows[~needed])
