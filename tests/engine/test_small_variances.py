"""The compiled engine loses no variance. Set JAXPCA_SEEDS for a longer hunt."""

import dataclasses
import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.sparse import BCOO
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, eigsh

import jaxpca
from jaxpca.sklearn import PCA
from tests.hard_tables import (
    assert_no_variance_is_lost,
    beside_dependent_columns,
    exact_spectrum,
    hard_table,
    pay_roll,
    with_an_exact_total,
)
from tests.plans import MATRIX_FREE, by, certifying_up_to, force_platform, tuned
from tests.reference import assert_promise, element, f32, graded_pca, normal, pca

SEEDS = int(os.environ.get("JAXPCA_SEEDS", 60))
LARGE = {"unblocked_bytes": 0, "block_bytes": 8192}


def one_by_one(tables, weights, k, hold=jnp.asarray, **options):
    fit = jax.jit(lambda x, w: jaxpca.fit(x, k, weights=w, **options))
    return [jax.device_get(fit(hold(x), w)) for x, w in zip(tables, weights, strict=True)]


def as_sparse(tables, weights, k):
    most = max(map(np.count_nonzero, tables))
    return one_by_one(tables, weights, k, functools.partial(BCOO.fromdense, nse=most))


def in_a_batch(tables, weights, k):
    fit = jax.jit(lambda x, w: jaxpca.fit_batch(x, k, weights=w))
    models = jax.device_get(fit(np.stack(tables), np.stack(weights)))
    return [element(models, i) for i in range(len(tables))]


def by_ascent(tables, weights, k):
    return one_by_one(tables, weights, k, solver="ascent")


def as_on_a_gpu(tables, weights, k):
    with force_platform("gpu"):
        return one_by_one(tables, weights, k)


# The way in, the tables' n, d and density, k, the thresholds, and the plan that they lead to.
WAYS = {
    "small": (one_by_one, 300, 12, 1, 12, {}, "covariance eigh"),
    "large": (one_by_one, 300, 40, 1, 12, LARGE, "covariance eigh"),
    "gpu": (as_on_a_gpu, 300, 40, 0.2, 12, LARGE, "covariance eigh"),
    "formed topk": (one_by_one, 400, 260, 1, 6, {"unblocked_bytes": 0}, "covariance topk"),
    "wide": (one_by_one, 30, 200, 1, 12, LARGE, "gram eigh"),
    "matrix-free": (one_by_one, 300, 120, 1, 6, MATRIX_FREE, "matrix-free topk"),
    "sparse": (as_sparse, 300, 120, 0.05, 6, MATRIX_FREE, "matrix-free topk"),
    "sparse wide": (as_sparse, 120, 300, 0.05, 6, MATRIX_FREE, "matrix-free topk"),
    "svd": (functools.partial(one_by_one, solver="svd"), 300, 12, 1, 12, {}, "covariance eigh"),
    "ascent": (by_ascent, 300, 12, 1, 12, {}, "covariance eigh"),
    "small batch": (in_a_batch, 64, 8, 1, 8, {"unblocked_bytes": 2**40}, "covariance jacobi"),
    "large batch": (in_a_batch, 64, 8, 1, 4, {"unblocked_bytes": 0}, "covariance tridiagonal"),
    "fused batch": (in_a_batch, 20, 4, 1, 4, {"unblocked_bytes": 0}, "covariance jacobi"),
}


def draw(seed, n, d, density):
    """A quarter of the tables have an exact total, and a third have weights."""
    rng = np.random.default_rng([seed, n, d])
    x = hard_table(rng, n, d, density)
    weights = f32(rng.integers(0, 4, n) if seed % 3 == 0 else np.ones(n))
    return with_an_exact_total(rng, x) if seed % 4 == 3 else x, weights


def assert_all_is_kept(model, x, weights):
    assert_promise(model, x, weights=weights)
    assert_no_variance_is_lost(model.explained_variance, *exact_spectrum(x, weights))


@pytest.mark.parametrize("way", WAYS)
def test_hard_tables(way):
    fit, n, d, density, k, thresholds, plan = WAYS[way]
    seeds = range(SEEDS // 4 if n * d > 30_000 else SEEDS)
    tables, weights = zip(*(draw(seed, n, d, density) for seed in seeds), strict=True)
    with tuned(**thresholds):
        chosen = jaxpca.explain(jnp.asarray(np.stack(tables) if "batch" in way else tables[0]), k)
        assert f"{chosen.route} {chosen.solver}" == plan
        models = fit(tables, weights, k)
    for seed, x, w, model in zip(seeds, tables, weights, models, strict=True):
        print("seed", seed)  # shown if it fails
        assert_all_is_kept(model, x, w)
        assert jaxpca.verify(model, x, weights=w).certified


def test_without_float64_a_miss_is_flagged():
    tables, weights = zip(*(draw(seed, 300, 12, 1) for seed in range(SEEDS)), strict=True)
    with force_platform("tpu"):
        models = one_by_one(tables, weights, 12)
        roll = one_by_one([pay_roll(0)], [None], 9)[0]
        assert not roll.info.converged
        assert "Only float64" in repr(jaxpca.verify(roll, pay_roll(0)))
    kept = [case for case in zip(models, tables, weights, strict=True) if case[0].info.converged]
    assert len(kept) > SEEDS / 2
    for case in kept:
        assert_all_is_kept(*case)


def test_an_exact_total_costs_the_other_columns_nothing():
    tables = list(map(pay_roll, range(SEEDS)))
    for x, model in zip(tables, one_by_one(tables, [None] * SEEDS, 9), strict=True):
        np.testing.assert_allclose(model.explained_variance, np.r_[pca(x, 8)[0], 0], rtol=1e-3)
        assert model.info.converged and jaxpca.verify(model, x).certified


@pytest.mark.parametrize("largest_whole", [4096, 4])
def test_verify_tells_the_rounding_of_a_total_from_a_variance(largest_whole):
    for x in map(pay_roll, range(10)):
        model = jax.device_get(jaxpca.fit(x))
        right, null_first = model.explained_variance, [*range(7), 8, 7]
        # The null direction is given the rounding of the total, ahead of a real variance or last.
        for order, rounding in (null_first, 3 * right[7]), (list(range(9)), right[7] / 3):
            variances = np.where(right == 0, rounding, right)[order]
            wrong = dataclasses.replace(
                model, components=model.components[order], explained_variance=variances
            )
            with certifying_up_to(largest_whole):
                assert jaxpca.verify(model, x).ok
                assert "has the wrong variance" in repr(jaxpca.verify(wrong, x))


def word_counts(rng, n, d):
    odds = 1 / np.arange(1, d + 1)
    places = np.repeat(np.arange(n), 20), rng.choice(d, n * 20, p=odds / odds.sum())
    return sparse.csr_array((np.ones(n * 20), places), shape=(n, d))


@pytest.mark.sampled
@pytest.mark.parametrize(("n", "d"), [(3000, 700), (600, 2000)])
@by("padded")
def test_a_price_beside_word_counts(n, d):
    rng = np.random.default_rng(0)
    words, shape = word_counts(rng, n, d), rng.lognormal(size=n)
    price = (shape - shape.mean()) / np.linalg.norm(shape - shape.mean())

    def without_the_price(v):
        scores = words @ v - (words @ v).mean()
        return words.T @ (scores - price * (price @ scores)) / (n - 1)

    expected = eigsh(LinearOperator((d, d), without_the_price, dtype=float), 5)[0][::-1]
    with tuned(unblocked_bytes=0, exact_up_to=0, matrix_free_from=1):
        for median in 1e3, 3e5, 1e9:
            x = sparse.hstack([words, median * shape[:, None]], "csr", np.float32)
            assert jaxpca.explain(x, 6).route == "matrix-free"
            for model in jaxpca.fit(x, 6), jaxpca.fit(x.toarray(), 6):
                assert model.info.converged
                np.testing.assert_allclose(model.explained_variance[1:], expected, rtol=1e-3)
        np.testing.assert_allclose(PCA(6).fit(x).explained_variance_[1:], expected, rtol=1e-3)


def test_a_timestamp_in_wide_data():
    x = normal((40, 200))
    x[:, 0] = 1.7e9 + np.random.default_rng(0).uniform(0, 3e7, 40)
    np.testing.assert_allclose(jaxpca.fit(x, 10).explained_variance, pca(x, 10)[0], rtol=1e-4)


@pytest.mark.sampled
def test_copies_totals_and_near_copies_of_large_columns(fit):
    twice, started, incomes = beside_dependent_columns()
    for x, rank in (twice, 11), (started, 12), (incomes, 11):
        model = fit(x, 12)
        assert model.info.converged and np.count_nonzero(model.explained_variance) == rank
        expected = graded_pca(x)[0][:rank]
        np.testing.assert_allclose(model.explained_variance[:rank], expected, rtol=1e-2)


@pytest.mark.parametrize("unblocked_bytes", [0, 2**30])
def test_clusters_of_columns_fourteen_orders_of_magnitude_apart(unblocked_bytes):
    with tuned(unblocked_bytes=unblocked_bytes):
        for seed in range(40):
            x = f32(normal((300, 40), float, seed) * np.repeat([1e7, 1e-7], 20))
            model = jaxpca.fit(x)
            assert model.info.converged
            np.testing.assert_allclose(model.explained_variance, graded_pca(x)[0], rtol=1e-2)


@by("padded")
def test_a_large_sparse_matrix_whose_rank_is_below_k():
    x = sparse.csr_array((f32([1, 2, 3]), ([0, 9, 99], [7, 70, 700])), shape=(6000, 5000))
    model = jaxpca.fit(x, 6)
    assert model.info.converged and model.info.steps > 0
    expected = np.r_[pca(x[:, [7, 70, 700]].toarray())[0], 0, 0, 0]
    np.testing.assert_allclose(model.explained_variance, expected, rtol=1e-4)
    np.testing.assert_allclose(model.components @ model.components.T, np.eye(6), atol=1e-5)


@pytest.mark.sampled
def test_a_variance_that_underflows_is_flagged(fit):
    x = normal((30, 3))
    for units in [1e-21] * 3, [1e-33] * 3, [1, 1, 1e-21], [1e10, 1, 1e-12]:
        assert not fit(jnp.asarray(x * f32(units))).info.converged
    assert fit(jnp.asarray(x * f32([1, 1, 1e-21])), 2).info.converged


@pytest.mark.sampled
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="The sizes are the CPU's.")
@pytest.mark.parametrize("d", [100, 4000])
def test_sparse_data_reserves_no_memory_by_its_dense_size(d):
    def fit(values, places):
        return jaxpca.fit(BCOO((values, places), shape=(1_000_000, d)), 4)

    entries = jax.ShapeDtypeStruct((10**5,), np.float32), jax.ShapeDtypeStruct((10**5, 2), np.int32)
    for platform in "cpu", "gpu":
        with force_platform(platform):
            program = jax.jit(fit).lower(*entries).compile()
        # Scores of a block of 8 vectors are 32 MB, and a GPU's dense block is 64 MB.
        assert program.memory_analysis().temp_size_in_bytes < 3e8
