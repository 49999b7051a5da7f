import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpca
from jaxpca._engine.fallback import redo_unresolved
from tests.plans import fit_in_a_batch, tuned
from tests.reference import (
    assert_promise,
    element,
    f32,
    graded_pca,
    in_mixed_units,
    normal,
    pca,
    precision_for,
    with_spectrum,
)


@pytest.mark.parametrize(("elements", "group"), [(1, 1), (9, 16), (50, 1), (50, 16)])
def test_only_the_unresolved_are_redone_and_in_the_fewest_groups(elements, group):
    calls, places = [], jnp.arange(elements)

    def redo(chosen):
        jax.debug.callback(lambda: calls.append(1))
        return -1 - (places if chosen is None else chosen)

    run = jax.jit(lambda unresolved: redo_unresolved(redo, places, unresolved, group))
    for share in 0, 0.1, 0.5, 1:
        unresolved = np.random.default_rng(0).random(elements) < share
        calls.clear()
        np.testing.assert_array_equal(run(unresolved), np.where(unresolved, -1 - places, places))
        jax.effects_barrier()
        assert len(calls) == -(-unresolved.sum() // group)


@pytest.mark.sampled
@pytest.mark.parametrize("unblocked_bytes", [0, 2**30])
@pytest.mark.parametrize("d", [3, 8, 36])
def test_no_element_depends_on_which_others_need_deflation(d, unblocked_bytes):
    """In several tiles, of which the last overlaps, unless the batch is unblocked."""
    n, rng = 2 * d + 5, np.random.default_rng(d)
    tidy = normal((150, n, d))
    untidy = tidy * f32(np.logspace(3, -3, d))
    untidy[::3] = [with_spectrum(n, d, [2, 1], seed=seed) for seed in range(50)]
    with tuned(unblocked_bytes=unblocked_bytes, max_tile=64):
        easy, hard = (jax.device_get(jaxpca.fit_batch(x)) for x in (tidy, untidy))
        for share in 0.02, 0.6:
            chosen = rng.random(150) < share
            chosen[-1] = True
            mixed = jaxpca.fit_batch(np.where(chosen[:, None, None], untidy, tidy))
            for found, *pure in zip(*map(jax.tree.leaves, (mixed, easy, hard)), strict=True):
                np.testing.assert_array_equal(found[~chosen], pure[0][~chosen])
                np.testing.assert_array_equal(found[chosen], pure[1][chosen])
    for i in 0, 1, 147, 149:
        assert_promise(element(hard, i), untidy[i])
    assert not hard.explained_variance[::3, 2:].any()
    np.testing.assert_allclose(hard.explained_variance[149], pca(untidy[149])[0], rtol=1e-2)


@pytest.mark.sampled
@pytest.mark.parametrize(("solver", "unblocked_bytes"), [("auto", 0), ("auto", 2**30), ("svd", 0)])
@pytest.mark.parametrize("d", [130, 400])
def test_a_large_null_space_settles(d, solver, unblocked_bytes):
    with tuned(unblocked_bytes=unblocked_bytes):
        for seed in range(8):
            x = with_spectrum(2 * d + 40, d, np.ones(1 + seed // 4), seed=seed)
            model = jaxpca.fit(x, 5, solver=solver)
            assert_promise(model, x)
            assert np.count_nonzero(model.explained_variance) == 1 + seed // 4


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
@pytest.mark.parametrize("unblocked_bytes", [0, 2**30])
@pytest.mark.parametrize("d", [6, 70])
def test_any_rank_in_any_units(d, unblocked_bytes, dtype):
    with tuned(unblocked_bytes=unblocked_bytes):
        for seed in range(20):
            rng = np.random.default_rng(seed)
            rank, units = rng.integers(1, d + 1), 10.0 ** (rng.uniform(-3, 3, d) * (seed % 2))
            exact = with_spectrum(300, d, np.ones(rank), np.result_type(dtype, float), seed, 0)
            x = (exact * units).astype(dtype)
            model = jaxpca.fit(x)
            assert_promise(model, x)
            values = np.asarray(model.explained_variance)
            np.testing.assert_allclose(values[:rank], pca(exact * units, rank)[0], rtol=1e-2)
            assert not values[rank:].any()


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("fit", "shape", "k", "unblocked_bytes", "sizes"),
    [
        (jaxpca.fit, (40, 300), None, 2**30, [1e2, 1e3, 1e5]),
        (jaxpca.fit, (40, 300), 5, 0, [1e2, 1e3, 1e5]),
        (fit_in_a_batch, (8, 30), 7, 2**30, [1e3, 1e5]),
        (jaxpca.fit, (300, 20), 20, 2**30, [1e3, 1e6, 1e12]),
    ],
)
def test_mixed_units_are_whitened(fit, shape, k, unblocked_bytes, sizes):
    rank = min(shape[0] - 1, shape[1])
    with tuned(unblocked_bytes=unblocked_bytes):
        for size in sizes:
            x = f32(normal(shape, float, 1) * np.r_[size, np.ones(shape[1] - 1)])
            model = fit(x, k)
            scores = np.asarray(jaxpca.transform(model, x, whiten=True), float)
            expected = np.diag(np.arange(scores.shape[1]) < rank)
            np.testing.assert_allclose(np.cov(scores.T), expected, atol=1e-2)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_clusters_of_columns_twelve_orders_of_magnitude_apart(dtype):
    with precision_for(dtype):
        for seed in range(24):
            x = in_mixed_units(seed, 300, 40)
            variances = jaxpca.fit(x.astype(dtype)).explained_variance
            np.testing.assert_allclose(variances, graded_pca(x)[0], rtol=1e-2)
