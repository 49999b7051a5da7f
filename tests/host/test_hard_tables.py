"""Host data on a CPU loses no variance: seeded hard tables against a float64 Jacobi SVD.

Set JAXPCA_SEEDS for a longer hunt.
"""

import contextlib
import os

import jax
import numpy as np
import pytest
from scipy import sparse

import jaxpca
from jaxpca.sklearn import PCA
from tests.hard_tables import assert_no_variance_is_lost, exact_spectrum, hard_table
from tests.plans import in_small_blocks
from tests.reference import assert_promise, f32, pca

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="NumPy serves a CPU.")

SEEDS = int(os.environ.get("JAXPCA_SEEDS", 40))


@pytest.mark.sampled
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
