"""`scale=` as an array, wherever it is an option."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpca
from tests.plans import in_one_program, in_small_blocks, tuned
from tests.reference import (
    angles,
    assert_promise,
    assert_relative,
    central,
    element,
    f32,
    normal,
    pca,
    wide_dtype,
)

SCALE = f32([1e3, 0.3, 1, 7e-3, 2])
X = normal((200, 5)) * SCALE * f32([1, 3, 1e-3, 2, 0.5]) + 100 * SCALE


def assert_scaled(model, x, scale):
    np.testing.assert_array_equal(model.scale, scale)
    plain = dataclasses.replace(model, mean=model.mean / scale, scale=np.ones_like(scale))
    assert_promise(plain, wide_dtype(x) / scale)
    exact = pca(wide_dtype(x) / scale, len(model.components))[0]
    np.testing.assert_allclose(model.explained_variance, exact, rtol=1e-3)


def moments_of(x):
    return jaxpca.update_moments(jaxpca.init_moments(x.shape[1], dtype=x.dtype), x)


@pytest.mark.parametrize("way", [contextlib.nullcontext, in_small_blocks, in_one_program])
def test_fit(way):
    with way():
        model = jaxpca.fit(X, scale=SCALE)
    assert_scaled(model, X, SCALE)
    assert jaxpca.verify(model, X).ok


def test_wide_data(implementation):
    x, scale = normal((12, 40)), f32(np.linspace(0.1, 3, 40))
    assert_scaled(jaxpca.fit(x, 2, scale=scale), x, scale)


@pytest.mark.sampled
def test_every_other_function(implementation):
    moments, (values, rows) = moments_of(X), pca(wide_dtype(X) / SCALE)
    cov, mean = jaxpca.covariance(moments), moments.mean
    assert_scaled(jaxpca.fit_moments(moments, scale=SCALE), X, SCALE)
    assert_scaled(jaxpca.fit_stream([X[:70], X[70:]], scale=list(SCALE)), X, SCALE)
    assert_scaled(jaxpca.fit_covariance(cov, mean=mean, scale=SCALE), X, SCALE)
    assert_relative(jaxpca.projector(X, 1, scale=SCALE), rows[:1].T @ rows[:1], 1e-5)
    assert_relative(jaxpca.whitening_matrix(X, scale=SCALE), rows.T / values**0.5 @ rows, 1e-4)
    ascent = jaxpca.maximize_variance(X, scale=SCALE)
    assert angles(ascent.components, rows[:1]).max() < 1e-3 and (ascent.scale == SCALE).all()
    assert jaxpca.explain(X, scale=SCALE).route == "covariance"


@pytest.mark.sampled
@pytest.mark.parametrize("d", [3, 5])
def test_a_scale_for_each_element_of_a_large_batch(d):
    x, scales = X[:16, :d], SCALE[:d] * f32(np.exp(normal((40, d))))
    scales[7, 1], scales[8, 0], scales[9, 2] = 0, -1, np.inf
    with tuned(unblocked_bytes=0):
        shared = jax.vmap(lambda scale: jaxpca.fit(x, scale=scale))(scales)
        own = jaxpca.fit_batch(np.stack([x] * 40), scale=jnp.asarray(scales))
    for models in shared, own:
        assert np.flatnonzero(~models.info.converged).tolist() == [7, 8, 9]
        assert np.isnan(models.components[7:10]).all()
        for index in 0, 39:
            assert_scaled(element(models, index), x, scales[index])


@pytest.mark.sampled
@pytest.mark.parametrize("shape", [(30, 4), (6, 12)])
def test_derivatives_in_the_data_and_the_scale(x64, shape):
    x, dx = normal((2, *shape), float)
    scale, dscale = np.exp(normal((2, shape[1]), float, 1))

    @jax.jit
    def path(t):
        rows, given = x + t * dx, scale + t * dscale
        model = jaxpca.fit(rows, 2, scale=given)
        white = jaxpca.whitening_matrix(rows, ridge=0.1, scale=given)
        return jaxpca.transform(model, rows, whiten=True), model.total_variance, white

    for found, expected in zip(jax.jacfwd(path)(0.0), central(path), strict=True):
        assert_relative(found, expected, 1e-6)


@pytest.mark.parametrize(
    ("scale", "error", "message"),
    [
        ([1, 1, 0, 1, 1], ValueError, "positive, got 0.0 for column 2"),
        ([1, 1, np.nan, 1, 1], ValueError, "NaN"),
        (np.ones(4), ValueError, r"shape \(5,\)"),
        (np.ones(5, bool), TypeError, "positive real numbers"),
        (np.ones(5, complex), TypeError, "positive real numbers"),
        (2.0, TypeError, r"True or False.*\(d,\) array"),
    ],
)
def test_a_bad_scale(scale, error, message):
    with pytest.raises(error, match=message):
        jaxpca.fit(X, scale=scale)
