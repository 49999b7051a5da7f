import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxpca
from tests.reference import (
    assert_promise,
    assert_relative,
    assert_signs,
    central,
    dataset,
    element,
    f32,
    normal,
    pca,
    wide_dtype,
    with_spectrum,
)


def low_rank(seed=0, noise=0.1):
    x = with_spectrum(500, 60, np.logspace(4, 0, 5), float, seed)
    return f32(x + noise * normal(x.shape, float, seed + 7))


def holed(x, share=0.3, seed=0):
    return np.where(np.random.default_rng(seed).random(x.shape) < share, np.nan, x)


def error(model, data, x):
    filled, lost = np.asarray(jaxpca.impute(model, data)), np.isnan(data)
    np.testing.assert_array_equal(filled[~lost], data[~lost])
    return np.sqrt(np.mean(abs(filled - x)[lost] ** 2))


def normal_of(model):
    """Its mean and covariance."""
    v, values, scale = map(wide_dtype, (model.components, model.explained_variance, model.scale))
    k, d = v.shape
    noise = (float(model.total_variance) - values.sum()) / (d - k) if k < d else 0
    covariance = (v.conj().T * (values - noise)) @ v + noise * np.eye(d)
    return wide_dtype(model.mean), covariance * scale * scale[:, None]


def conditioned(model, data):
    """The rows' conditional means and covariances, from the whole covariance."""
    mean, covariance = normal_of(model)
    rows, doubts = np.array(data, mean.dtype), []
    for row in rows:
        seen = ~np.isnan(row)
        gain = np.linalg.solve(covariance[seen][:, seen], covariance[seen])
        row[:] = mean + (row - mean)[seen] @ gain
        doubts.append(covariance - covariance[:, seen] @ gain)
    return rows, np.array(doubts)


@pytest.mark.parametrize("seed", range(4))
def test_a_dominant_component_does_not_hide_the_small_ones(seed):
    x = low_rank(seed)
    for size, offset in (1, 0), (1, 1e4), (1e-15, 0), (1e14, 0):
        whole = f32(x * size + offset)
        data = holed(whole, seed=seed)
        model = jaxpca.fit_missing(data, 5)
        assert model.info.converged and error(model, data, whole) < 0.12 * size
        np.testing.assert_allclose(model.explained_variance, pca(whole, 5)[0], rtol=0.03)
        assert_signs(model.components)


def test_digits():
    """statsmodels' "fill-em" has an error of 3.15 here."""
    data = holed(dataset("digits"), 0.2)
    model = jaxpca.fit_missing(data, 10)
    assert model.info.converged and error(model, data, dataset("digits")) < 3.05


@pytest.mark.parametrize(
    ("dtype", "k", "options"),
    [(float, 2, {}), (float, 6, {"scale": True}), (complex, 2, {"center": False})],
)
def test_the_model_is_the_fit_of_the_covariance_that_it_expects(x64, dtype, k, options):
    x = with_spectrum(120, 6, [9, 5, 2, 1, 0.8, 0.6], dtype)
    data, weights = holed(x, 0.15), np.arange(120) % 3 * 0.7
    model = jaxpca.fit_missing(data, k, weights=weights, ddof=0, **options)
    rows, doubts = conditioned(model, data)
    np.testing.assert_allclose(jaxpca.impute(model, data), rows, atol=1e-9)
    shares, y = weights / weights.sum(), rows - model.mean
    expected = (y.conj().T * shares) @ y + np.tensordot(shares, doubts, 1)
    expected, v = expected / model.scale / model.scale[:, None], model.components
    assert model.info.converged
    assert_relative(model.mean, shares @ rows * options.get("center", True), 1e-6)
    assert_relative(model.explained_variance, np.linalg.eigvalsh(expected)[::-1][:k], 1e-6)
    assert_relative(v @ expected, model.explained_variance[:, None] * v, 1e-6)
    assert_relative(model.total_variance, np.trace(expected), 1e-6)
    if "scale" in options:
        deviations = np.ma.average(np.ma.masked_invalid(data), 0, weights) - data
        squares = np.ma.average(np.ma.masked_invalid(deviations**2), 0, weights)
        assert_relative(model.scale, np.sqrt(squares), 1e-9)


def test_with_nothing_missing_it_is_fit():
    model = jaxpca.fit_missing(low_rank(), 5)
    assert_promise(model, low_rank())
    assert model.info.steps == 0
    assert_promise(
        jaxpca.fit_missing(holed(np.full((500, 60), 0.1, "f4")), 5), f32([[0.1] * 60] * 2)
    )


@pytest.mark.parametrize("share", [0, 0.3])
def test_empty_rows_and_columns(share):
    sea = holed(low_rank(), share)
    field = np.pad(sea, ((3, 0), (2, 0)), constant_values=np.nan)
    model, plain = jaxpca.fit_missing(field, 5), jaxpca.fit_missing(sea, 5)
    assert model.info.converged and model.n_samples == 500
    assert not model.components[:, :2].any()
    np.testing.assert_allclose(model.explained_variance, plain.explained_variance, rtol=1e-3)
    filled = jaxpca.impute(model, field)
    assert np.isnan(filled[:, :2]).all()
    np.testing.assert_allclose(filled[0, 2:], plain.mean, atol=1e-4)
    np.testing.assert_allclose(filled[3:, 2:], jaxpca.impute(plain, sea), atol=2e-3)

    def likelihood(model, rows):
        return jaxpca.log_likelihood(model, rows, 0.01)

    for rows in filled[3:], np.asarray(filled[3:]):
        for function in jaxpca.transform, jaxpca.noise_variance, likelihood:
            assert_relative(function(model, rows), function(plain, rows[:, 2:]), 1e-3)


def test_exact_data_and_more_components_than_its_rank():
    x = low_rank(noise=0)
    model = jaxpca.fit_missing(holed(x), 8)
    assert model.info.converged and error(model, holed(x), x) < 1e-3
    assert model.explained_variance[4] > 0.99 and not model.explained_variance[5:].any()
    np.testing.assert_allclose(model.components @ model.components.T, np.eye(8), atol=1e-5)


def test_out_of_steps_it_says_so():
    model = jaxpca.fit_missing(holed(low_rank()), 5, max_steps=10)
    assert not model.info.converged and model.info.steps == 10 and model.info.residual > 0.01
    assert np.isfinite(model.components).all()


def test_under_vmap_a_fault_spoils_only_its_element():
    x = np.stack([holed(dataset("iris"), share) for share in (0.2, 0, 0.2, 1, 0.2)])
    x[2, 0, 0], weights = np.inf, jnp.ones((5, 150)).at[4, 0].set(-1)
    models = jax.vmap(lambda x, w: jaxpca.fit_missing(x, 2, weights=w))(jnp.asarray(x), weights)
    assert models.info.converged.tolist() == [True, True, False, False, False]
    assert np.isnan(models.components[2:]).all() and np.isnan(models.explained_variance[2:]).all()
    assert_promise(element(models, 1), x[1])
    filled = jaxpca.impute(models, jnp.asarray(x))
    assert_relative(filled[0], jaxpca.impute(jaxpca.fit_missing(x[0], 2), x[0]), 1e-4)
    np.testing.assert_array_equal(filled[2:], x[2:])


def test_derivatives(x64):
    x = with_spectrum(40, 5, [9, 4, 1, 0.5, 0.3], float)
    weights, direction = jnp.linspace(0.5, 2, 40), normal(x.shape, float, 3)

    @jax.jit
    def loss(t, data):
        data += t * direction
        model = jaxpca.fit_missing(data, 2, weights=weights * (1 + t * x[:, 0]), tol=1e-13)
        parts = jaxpca.impute(model, data), model.components, model.explained_variance
        return sum(jnp.sin(part).sum() for part in parts)

    gradient = jax.jit(jax.grad(loss))
    for data in x, np.pad(holed(x[:, 1:], 0.2), ((0, 0), (1, 0))), holed(x, 0.2):
        assert_relative(gradient(0.0, data), central(functools.partial(loss, data=data)), 1e-6)


def test_frames_and_faults_on_the_host():
    data = holed(dataset("iris"), 0.2)
    frame = pd.DataFrame(data, columns=list("abcd")).astype("Float32")
    model = jaxpca.fit_missing(frame, 2)
    assert model.feature_names == tuple("abcd")
    filled = jaxpca.impute(jaxpca.fit_missing(np.ma.masked_invalid(data), 2), data)
    assert_relative(jaxpca.impute(model, frame[list("cabd")]), filled[:, [2, 0, 1, 3]], 1e-6)
    with pytest.raises(ValueError, match="inf in row 1, column 0"):
        jaxpca.fit_missing([[1, None], [np.inf, 2]], 1)
    with pytest.raises(ValueError, match="rows that have a value is 1"):
        jaxpca.fit_missing([[1, 2], [None, None]], 1)
    with pytest.raises(TypeError, match="n_components"):
        jaxpca.fit_missing(data, None)
