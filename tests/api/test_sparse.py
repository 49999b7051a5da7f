import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.sparse import BCOO, BCSR
from scipy import sparse
from sklearn import decomposition

import jaxpca
from jaxpca.sklearn import PCA
from tests.plans import as_for_an_accelerator, by, in_small_blocks, tuned
from tests.reference import (
    assert_promise,
    assert_relative,
    compilations,
    dataset,
    element,
    f32,
    lowered,
    normal,
    pca,
)

TALL, WIDE, NARROW = (700, 300), (260, 900), (700, 12)


def thinned(shape, dtype=np.float32, density=0.05, seed=0):
    """Dense, and with a constant, an empty and a full column far from zero."""
    x = normal(shape, dtype, seed) * f32(1 / np.arange(1, shape[1] + 1) ** 0.5) + 0.1
    x *= np.random.default_rng(seed).random(shape) < density
    x[:, 1], x[:, 2], x[:, 3] = 0.1, 0, 1e4 + normal(len(x), dtype, seed + 1) / 4
    return x


def on_device(x):
    return BCOO.from_scipy_sparse(sparse.coo_array(x))


@pytest.fixture(params=["scipy by numpy", "scipy compiled", "bcoo"])
def hold(request):
    """Makes a dense matrix sparse, and has it fitted in each of the three ways."""
    with as_for_an_accelerator() if "compiled" in request.param else contextlib.nullcontext():
        yield on_device if request.param == "bcoo" else sparse.csc_array


@pytest.fixture
def large():
    """The plans of large data, with several blocks."""
    with in_small_blocks(), tuned(block_bytes=2**13):
        yield


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("shape", "k", "solver", "route"),
    [
        (TALL, 4, "auto", "matrix-free"),
        (WIDE, 4, "topk", "matrix-free"),
        (NARROW, None, "auto", "covariance"),
        (NARROW, 4, "svd", "factor"),
        ((20, 300), 4, "auto", "gram"),
    ],
)
def test_every_route_keeps_the_promise(large, hold, shape, k, solver, route):
    x = thinned(shape)
    assert jaxpca.explain(hold(x), k, solver=solver).route == route
    for size in 1, 1e-15, 1e11:
        assert_promise(jaxpca.fit(hold(x * f32(size)), k, solver=solver), x * f32(size))


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        (TALL, np.complex64, {"scale": True}),
        (WIDE, np.float32, {"center": False, "ddof": 0}),
        (NARROW, np.float32, {"scale": True}),
    ],
)
def test_weights_and_options(large, hold, shape, dtype, options):
    x, weights = thinned(shape, dtype), f32(np.arange(shape[0]) % 4 * 0.7)
    x[0, 5], x[4, 3] = np.nan, np.inf
    solver = "auto" if jaxpca.explain(hold(x)).implementation == "numpy" else "topk"
    model = jaxpca.fit(hold(x), 3, weights=weights, solver=solver, **options)
    assert_promise(model, x, weights=weights, **options)


@pytest.mark.sampled
@by("numpy", "padded")
def test_formats_repeats_and_padding():
    x = np.round(8 * thinned(NARROW, density=0.3))
    coo = sparse.coo_array(x)
    rows, columns = (np.tile(a, 2)[::-1] for a in coo.coords)
    halves = np.tile(coo.data / 2, 2)[::-1]
    order = rows.argsort()
    starts = np.searchsorted(rows[order], np.arange(len(x) + 1))
    repeated = sparse.csr_array((halves[order], columns[order], starts), x.shape)
    for held in (
        repeated,
        sparse.lil_array(x.astype(int)),
        sparse.dok_matrix(x.astype(float)),
        BCOO((jnp.asarray(halves), jnp.c_[rows, columns]), shape=x.shape),
        BCOO.fromdense(x, n_batch=1),
        BCSR.fromdense(x, nse=len(halves) - 1),
    ):
        assert_promise(jaxpca.fit(held, 3), x)
    assert repeated.nnz == len(halves)
    assert_promise(jaxpca.fit(sparse.csr_array(x.shape), 3), 0 * x)


@pytest.mark.sampled
def test_nearly_full_columns_far_from_zero(large, hold):
    x = thinned(TALL)
    x[:, 4:8] += 1e3
    x[0, 4] = x[::50, 5] = 0
    model = jaxpca.fit(hold(x), 4)
    assert_promise(model, x)
    np.testing.assert_allclose(model.explained_variance, pca(x, 4)[0], rtol=0.01)


@pytest.mark.sampled
@by("numpy", "padded")
def test_more_full_columns_than_there_is_room_for(large):
    x, mask = 0 * thinned(TALL), np.arange(TALL[0]) < 20
    x[mask] = 1e4 + normal((20, TALL[1]))
    assert not jaxpca.fit(on_device(x), 3, weights=mask, solver="topk", tol=0.1).info.converged
    for held in on_device(x), sparse.csr_array(x):
        assert_promise(jaxpca.fit(held, 3, weights=mask), x, weights=mask)


def test_long_columns_of_equal_entries_and_ties():
    """Sums from first to last would be biased, and the ties outnumber a block."""
    for counts in np.r_[150_000, 60_000, 30_000, [3] * 61], np.repeat([60, 54, 6], [90, 50, 160]):
        d = len(counts)
        x = sparse.csr_array(np.eye(d, dtype="f4") * f32(0.3))[np.arange(d).repeat(counts)]
        covariance = (np.diag(counts) - np.outer(counts, counts) / counts.sum()) / x.shape[0]
        model = jaxpca.fit(x, 2, solver="topk", ddof=0)
        assert model.info.converged and model.info.steps < 40
        exact = np.linalg.eigvalsh(covariance)[:-3:-1] * float(f32(0.3)) ** 2
        np.testing.assert_allclose(model.explained_variance, exact, rtol=1e-5)


@pytest.mark.sampled
def test_scores_are_those_of_the_dense_rows(large, hold):
    for x, k in (thinned(TALL), 5), (dataset("breast_cancer"), 10):
        model, mask = jaxpca.fit(x, k, scale=k == 5), np.arange(len(x)) % 3 > 0
        for function in (
            lambda x: jaxpca.transform(model, x, whiten=True, weights=mask),  # noqa: B023
            lambda x: jaxpca.hotelling_t2(model, x),  # noqa: B023
            lambda x: jaxpca.q_residual(model, x),  # noqa: B023
            lambda x: jaxpca.noise_variance(model, x, weights=mask),  # noqa: B023
            lambda x: jaxpca.log_likelihood(model, x, 0.01),  # noqa: B023
        ):
            np.testing.assert_allclose(function(hold(x)), function(x), rtol=1e-3, atol=1e-3)
    assert jaxpca.transform(model, sparse.csr_array(x[:0])).shape == (0, k)
    row = sparse.coo_array(x[0])
    assert_relative(jaxpca.transform(model, row), jaxpca.transform(model, x[0]), 1e-6)


@pytest.mark.sampled
def test_faults(implementation):
    x = thinned(NARROW)
    model = jaxpca.fit(x, 3)
    x[9, 7] = np.nan
    for call in jaxpca.fit, lambda x: jaxpca.transform(model, x):
        with pytest.raises(ValueError, match="NaN in row 9, column 7"):
            call(sparse.csc_array(x))
    spoiled = jaxpca.fit(on_device(x), 3)
    assert np.isnan(spoiled.components).all() and not spoiled.info.converged
    assert np.isnan(jaxpca.transform(model, on_device(x))).all(1).nonzero()[0].tolist() == [9]
    with pytest.raises(ValueError, match="Lower n_components"):
        jaxpca.fit(sparse.coo_array((10**6, 10**7)))
    with pytest.raises(ValueError, match="rows is 1"):
        jaxpca.fit(sparse.csr_array(x[:1]))


@by("numpy", "padded")
def test_host_matrices_share_programs():
    x = sparse.csr_array(thinned(NARROW))
    jaxpca.transform(jaxpca.fit(x, 3), x)
    with compilations() as events:
        for n in 680, 690:
            jaxpca.transform(jaxpca.fit(x[:n], 3), x[:n])
    assert not events


def test_vmap(large):
    x, weights = thinned(TALL), f32(np.arange(2 * TALL[0]).reshape(2, -1) % 3)
    held = on_device(x)
    models = jax.vmap(lambda w: jaxpca.fit(held, 3, weights=w, solver="topk"))(weights)
    assert_promise(element(models, 1), x, weights=weights[1])
    batch = np.stack([thinned((40, 4), density=0.5, seed=seed)[:, ::-1][:, :3] for seed in (0, 1)])
    models = jax.vmap(jaxpca.fit)(BCOO.fromdense(batch, n_batch=1))
    assert_promise(element(models, 1), batch[1])


@pytest.mark.parametrize(("shape", "scale"), [((60, 8), True), ((14, 40), False)])
def test_gradients_are_those_of_dense_data(x64, shape, scale):
    held, weights = on_device(thinned(shape, float, 0.4)), jnp.arange(shape[0]) % 3 * 1.0

    def loss(values, weights, read):
        x = read(BCOO((values, held.indices), shape=shape))
        model = jaxpca.fit(x, 2, weights=weights, scale=scale)
        scores = jaxpca.transform(model, x, whiten=True)
        return jnp.sin(scores).sum() + jnp.sin(jaxpca.q_residual(model, x)).sum()

    gradient = jax.jit(jax.grad(loss, (0, 1)), static_argnums=2)
    found, dense = (gradient(held.data, weights, read) for read in (lambda x: x, BCOO.todense))
    jax.tree.map(lambda a, b: assert_relative(a, b, 1e-8), found, dense)


@pytest.mark.sampled
@pytest.mark.parametrize("shape", [(200_003, 100_003), (200_003, 203), (203, 200_003)])
def test_nothing_is_as_large_as_the_dense_matrix(shape):
    def loss(values, indices):
        x = BCOO((values, indices), shape=shape)
        model = jaxpca.fit(x, 2)
        return jaxpca.transform(model, x).sum() + jaxpca.q_residual(model, x).sum()

    entries = jax.ShapeDtypeStruct((10**5,), "f4"), jax.ShapeDtypeStruct((10**5, 2), "i4")
    shapes = set(re.findall(r"tensor<((?:\d+x)+)", lowered(jax.grad(loss), *entries)))
    assert max(np.prod([*map(int, s[:-1].split("x"))]) for s in shapes) < np.prod(shape) / 4


@pytest.mark.parametrize("solver", ["auto", "full"])
def test_the_estimator_on_wide_data(solver):
    x = thinned(WIDE, float)
    ours, theirs = PCA(3, svd_solver=solver), decomposition.PCA(3, svd_solver="full").fit(x)
    scores = ours.fit_transform(sparse.csr_matrix(x))
    np.testing.assert_allclose(scores, theirs.transform(x), atol=1e-8)
    np.testing.assert_allclose(ours.score(sparse.csr_matrix(x)), theirs.score(x), rtol=1e-6)


def test_the_estimator_with_no_component_and_with_another_dtype():
    x = thinned(NARROW)
    assert PCA(0).fit(x).transform(sparse.csr_matrix(x)).shape == (len(x), 0)
    for fitted, given in (x, x.astype(float)), (x.astype(float), x):
        ours = PCA(3).fit(fitted)
        assert_relative(ours.transform(sparse.csr_matrix(given)), ours.transform(given), 1e-6)
