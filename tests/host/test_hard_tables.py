"""Host data on a CPU loses no variance: seeded hard tables against a float64 Jacobi SVD.

Set JAXPCA_SEEDS for a longer hunt.
"""

import contextlib
import os

import jax
import numpy as np
import pytest
from scipy import sparse
from scipy.linalg import lapack

import jaxpca
from jaxpca.sklearn import PCA
from tests.plans import in_small_blocks
from tests.reference import assert_promise, centred, f32, pca

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="NumPy serves a CPU.")

SEEDS = int(os.environ.get("JAXPCA_SEEDS", 40))


def hard_table(rng, n, d, density):
    """With some of: low rank, a dominant direction, mixed units, timestamps, copies and totals."""
    x = rng.normal(size=(n, d)) / np.arange(1, d + 1) ** rng.choice([0.25, 1])
    x *= rng.random((n, d)) < density
    if rng.random() < 0.2:
        x[:, rng.integers(2, 9) :] = 0
    if density == 1 and rng.random() < 0.5:
        x = x @ np.linalg.qr(rng.normal(size=(d, d)))[0]
    if density == 1 and rng.random() < 0.3:
        x += np.outer(rng.normal(size=n), rng.normal(size=d)) * 10 ** rng.uniform(1, 3.5)
    if rng.random() < 0.3:
        x *= 10 ** rng.uniform(-3, 3, d)
    for _ in range(rng.integers(4)):
        x[:, rng.integers(d)] = (rng.normal(size=n) + rng.choice([0, 50])) * 10 ** rng.uniform(1, 7)
    x = f32(x)
    for _ in range(rng.integers(3)):
        (a, b), target = np.argsort(-x.std(0))[rng.integers(4, size=2)], rng.integers(d)
        near_copy = x[:, a] + x[:, a].std() * 10 ** rng.uniform(-4, -2) * rng.normal(size=n)
        x[:, target] = [x[:, a], x[:, a] + x[:, b], near_copy][rng.integers(3)]
    return x


def exact_spectrum(x, weights):
    """The variances, and for each the variance of the columns that its component mixes."""
    y = centred(x, weights)[0]
    wide = len(y) < y.shape[1]
    singular, left, right, scaling, *_ = lapack.dgejsv(y.T if wide else y, joba=2, jobp=1)
    components = left if wide else right
    return (singular * scaling[0] / scaling[1]) ** 2, (y**2).sum(0) @ components**2


def assert_no_variance_is_lost(variances, exact, mixed):
    variances = np.asarray(variances, float)
    exact, mixed = exact[: len(variances)], mixed[: len(variances)]
    is_promised = exact >= 1e-8 * mixed
    # The rounding of a large column is a variance too. Left out, it moves the later ones up.
    keeps_its_place = np.logical_and.accumulate(is_promised)
    np.testing.assert_allclose(variances[keeps_its_place], exact[keeps_its_place], rtol=1e-2)
    for value in exact[is_promised & (exact > 0)]:
        assert abs(variances / value - 1).min() < 1e-2, (value, variances)


@pytest.mark.parametrize(
    ("n", "d", "density", "route"),
    [
        (300, 12, 1, "covariance"),
        (300, 40, 0.2, "covariance"),
        (30, 200, 1, "gram"),
        (30, 200, 0.2, "gram"),
        (600, 580, 1, "matrix-free"),
        (500, 260, 0.05, "matrix-free"),
        (260, 500, 0.05, "matrix-free"),
    ],
)
def test_every_way_in(n, d, density, route):
    for seed in range(SEEDS // 4 if route == "matrix-free" else SEEDS):
        print("seed", seed)  # shown if it fails
        rng = np.random.default_rng([seed, n, d])
        x, k = hard_table(rng, n, d, density), rng.integers(1, 5 if d == 580 else 13)
        weights = rng.integers(0, 4, n) if seed % 3 == 0 else None
        held, exact = x if density == 1 else sparse.csr_array(x), exact_spectrum(x, weights)
        assert jaxpca.explain(held, k).route == route
        with in_small_blocks() if seed % 2 and n * d < 10**4 else contextlib.nullcontext():
            models = (
                jaxpca.fit(held, k, weights=weights),
                jaxpca.fit_stream(held, k, weights=weights),
            )
            estimator = PCA(k).fit(held, sample_weight=weights)
        for model in models:
            assert_promise(model, x, weights=weights)
            assert_no_variance_is_lost(model.explained_variance, *exact)
        assert_no_variance_is_lost(estimator.explained_variance_, *exact)


def test_a_copy_and_a_total_cost_the_others_nothing():
    parts = np.random.default_rng(0).integers(0, [10**6, 10**5, 100, 3], (500, 4))
    x = f32(np.c_[parts, parts[:, 0], parts[:, 0] + parts[:, 1]])
    for model in jaxpca.fit(x), jaxpca.fit(sparse.csr_array(x)), jaxpca.fit_stream(x):
        np.testing.assert_allclose(model.explained_variance, np.r_[pca(x, 4)[0], 0, 0], rtol=1e-4)


def test_a_variance_that_underflows_is_flagged():
    x = f32(np.random.default_rng(0).normal(size=(50, 3)))
    for units in [1e-21] * 3, [1, 1, 1e-21]:
        assert not jaxpca.fit(x * f32(units)).info.converged
        assert jaxpca.fit(x * f32(units), scale=True).info.converged


@pytest.mark.parametrize("hold", [np.asarray, sparse.csr_array])
def test_the_estimator_refuses_a_variance_that_underflows(hold):
    x = f32(np.random.default_rng(0).normal(size=(50, 3)) * [1, 1, 1e-21])
    with pytest.raises(ValueError, match="range"):
        PCA().fit(hold(x))
