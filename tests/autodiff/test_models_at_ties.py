"""A function of a model has the right derivative at a tie or NaN, and never a wrong number."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpca
from tests.reference import assert_relative, central, f32, normal, with_spectrum

ROW, CHANGE = f32([1, -2, 0.5, 3]), normal((40, 4), float, seed=5)


def root_of_precision(cov):
    values, vectors = np.linalg.eigh(cov)
    return vectors / np.sqrt(values) @ vectors.T


def distance(x):
    return (ROW - x.mean(0)) @ np.linalg.solve(np.cov(x.T), ROW - x.mean(0))


def expected_entry(x):
    cov, mean = np.cov(x.T), x.mean(0)
    return mean[0] + cov[0, 1:] @ np.linalg.solve(cov[1:, 1:], ROW[1:] - mean[1:])


# Each function of a whole model, and the same of its data in NumPy.
SMOOTH = {
    "hotelling_t2": (lambda model: jaxpca.hotelling_t2(model, ROW), distance),
    "log_likelihood": (
        lambda model: jaxpca.log_likelihood(model, ROW, 0),
        lambda x: -(distance(x) + np.linalg.slogdet(np.cov(x.T))[1]) / 2,
    ),
    "whitening_matrix": (
        lambda model: jaxpca.whitening_matrix(model)[0, 1],
        lambda x: root_of_precision(np.cov(x.T))[0, 1],
    ),
    "impute": (lambda m: jaxpca.impute(m, np.r_[np.nan, ROW[1:]])[0], expected_entry),
}


def by_covariance(x):
    return jaxpca.fit_covariance(jaxpca.covariance(x), mean=x.mean(0))


def assert_right_or_nan(function, reference, fit, largest):
    slope = jax.jit(jax.grad(lambda x: function(fit(x))))
    for seed, gap in enumerate([0, 0, 0, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 0.1]):
        x = with_spectrum(40, 4, [largest, 2 + 2 * gap, 2, 1], seed=seed)
        expected = central(lambda step, x=x: reference(x + step * CHANGE))
        found = (slope(x) * CHANGE).sum()
        if gap == 0.1 or not np.isnan(found):
            size = np.linalg.norm(slope(x))
            np.testing.assert_allclose(found, expected, rtol=0.02, atol=0.02 * size)
            assert np.isfinite(found)


@pytest.mark.parametrize("name", SMOOTH)
def test_a_smooth_function_is_right_or_nan(name):
    assert_right_or_nan(*SMOOTH[name], jaxpca.fit, largest=5)


@pytest.mark.parametrize("fit", [jaxpca.fit, by_covariance])
def test_so_it_is_where_a_large_variance_blurs_the_tie(fit):
    assert_right_or_nan(*SMOOTH["hotelling_t2"], fit, largest=2e4)


def test_the_rows_scored_and_the_span_keep_exact_derivatives():
    x = with_spectrum(40, 4, [2, 2, 1, 0.5])
    model, row = jaxpca.fit(x), jnp.asarray(ROW)
    swapped = jaxpca.align(model, model.components[np.array([0, 2, 3, 1])])
    expected = 2 * np.linalg.solve(np.cov(x.T), ROW - x.mean(0))
    assert_relative(jax.jit(jax.grad(jaxpca.hotelling_t2, 1))(model, row), expected, 1e-4)

    def of_variances(variances):
        return jaxpca.hotelling_t2(dataclasses.replace(swapped, explained_variance=variances), row)

    assert np.isnan(jax.grad(of_variances)(swapped.explained_variance)).all()

    def of_the_span(x):
        model = jaxpca.fit(x, 2)
        return jaxpca.q_residual(model, row) + model.explained_variance.sum()

    def reference(x):
        values, vectors = np.linalg.eigh(np.cov(x.T))
        return (((ROW - x.mean(0)) @ vectors[:, :2]) ** 2).sum() + values[2:].sum()

    expected = central(lambda step: reference(x + step * CHANGE))
    assert_relative((jax.jit(jax.grad(of_the_span))(x) * CHANGE).sum(), expected, 1e-3)


def test_small_variances_of_a_batch_are_not_taken_for_ties():
    x = np.stack([with_spectrum(40, 4, [1e7, 3, 2, 1], seed=seed) for seed in range(3)])

    def loss(x):
        return jaxpca.hotelling_t2(jaxpca.fit_batch(x)[0], x[0, 0])

    def reference(x):
        return (x[0] - x.mean(0)) @ np.linalg.solve(np.cov(x.T), x[0] - x.mean(0))

    expected = central(lambda step: reference(x[0] + step * CHANGE), 1e-3)
    assert_relative((jax.jit(jax.grad(loss))(x)[0] * CHANGE).sum(), expected, 0.02)
