import jax
import numpy as np
import pytest

from jaxpca._kernels.directions import cholesky_qr, orthonormalise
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


def test_one_pass_is_a_qr_and_says_when_it_is_not():
    rows = normal((6, 400)) * np.logspace(0, -5, 6, dtype=np.float32)[:, None]
    q, r = np.linalg.qr(rows.T.astype(float))
    found, lengths, exact = jax.jit(cholesky_qr)(rows)
    assert exact
    np.testing.assert_allclose(found, (q * np.sign(np.diag(r))).T, atol=1e-6)
    np.testing.assert_allclose(lengths, abs(np.diag(r)), rtol=1e-5)
    for last in 0, rows[0]:
        rows[-1] = last
        assert not jax.jit(cholesky_qr)(rows)[2]


def test_one_pass_over_rows_too_many_for_the_librarys_solve():
    rows = normal((45, 20_000), np.complex64)
    q, r = np.linalg.qr(rows.T.astype(complex))
    found, _, exact = jax.jit(cholesky_qr)(rows)
    assert exact
    np.testing.assert_allclose(found, (q * np.sign(np.diag(r))).T, atol=1e-7)
