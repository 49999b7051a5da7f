import dataclasses
import pickle

import jax
import numpy as np
import pytest

import jaxpca
from tests.reference import centred, dataset, element, f32, normal

pytestmark = pytest.mark.usefixtures("implementation")

X = dataset("iris")


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_center_and_covariance(dtype):
    x, weights = normal((5001, 6), dtype) + 1e4, np.arange(5001) % 3
    x[0] = np.nan
    mean = centred(x, weights)[1]
    expected = np.where(weights[:, None] > 0, x - mean, 0)
    np.testing.assert_allclose(jaxpca.center(x, weights=weights), expected, atol=1e-5)
    expected = np.cov(expected, rowvar=False, fweights=weights, ddof=0)
    np.testing.assert_allclose(jaxpca.covariance(x, weights=weights, ddof=0), expected, atol=5e-6)


def test_uncentred_covariance_under_vmap():
    x = normal((40, 9, 3)) + 2
    result = jax.vmap(lambda a: jaxpca.covariance(a, center=False))(x)
    np.testing.assert_allclose(result, x.mT @ x / 8, rtol=1e-5)


@pytest.mark.parametrize("whiten", [False, True])
def test_round_trip_with_scale(whiten):
    model = jaxpca.fit(X, scale=True)
    scores = jaxpca.transform(model, X, whiten=whiten)
    expected = (X - X.mean(0)) / X.std(0, ddof=1) @ np.asarray(model.components).T
    expected /= expected.std(0, ddof=1) if whiten else 1
    np.testing.assert_allclose(scores, expected, atol=1e-4)
    np.testing.assert_allclose(jaxpca.inverse_transform(model, scores, whiten=whiten), X, atol=1e-4)


def test_any_leading_axes_and_masks():
    model = jaxpca.fit(X, scale=True)
    scores = np.asarray(jaxpca.transform(model, X))
    np.testing.assert_allclose(jaxpca.transform(model, X[7]), scores[7], atol=1e-5)
    x, mask = X.reshape(3, 50, 4).copy(), np.arange(150).reshape(3, 50) % 2
    x[mask == 0] = np.nan
    expected = scores.reshape(3, 50, 4) * mask[..., None]
    np.testing.assert_allclose(jaxpca.transform(model, x, weights=5 * mask), expected, atol=1e-5)


@pytest.mark.sampled
def test_a_batch_of_models_transforms_element_by_element():
    x = X.reshape(3, 50, 4)
    models = jaxpca.fit_batch(x)
    for data in x, x[:1]:
        scores = jaxpca.transform(models, data, whiten=True)
        expected = jaxpca.transform(element(models, 2), data[-1], whiten=True)
        np.testing.assert_allclose(scores[2], expected, atol=1e-4)
        back = jaxpca.inverse_transform(models, scores, whiten=True)
        np.testing.assert_allclose(back, np.broadcast_to(data, x.shape), atol=1e-4)
    for wrong in x[0, :3], x[:2]:
        with pytest.raises(ValueError, match=r"\(3, m, 4\)"):
            jaxpca.transform(models, wrong)
    assert jaxpca.components_for_variance(models, 0.8).tolist() == [2, 2, 2]


def test_transform_refuses():
    model = jaxpca.fit(X, 2)
    with pytest.raises(ValueError, match="4 entries"):
        jaxpca.transform(model, X[:, :3])
    with pytest.raises(ValueError, match="2 entries"):
        jaxpca.inverse_transform(model, X)
    with pytest.raises(ValueError, match="NaN in row 0"):
        jaxpca.transform(model, X * np.nan)
    with pytest.raises(TypeError, match="PCAResult"):
        jaxpca.transform(X, model)
    with pytest.raises(ValueError, match="at most 1"):
        jaxpca.components_for_variance(model, 95)


def test_components_for_variance():
    full, two = jaxpca.fit(X), jaxpca.fit(X, 2)
    counts = [int(jaxpca.components_for_variance(full, f)) for f in (0, 0.9, 0.95, 0.99, 1)]
    assert counts == [1, 1, 2, 3, 4]
    assert jax.jit(jaxpca.components_for_variance)(two, 0.99) == 3
    assert jaxpca.components_for_variance(jaxpca.fit(f32(X[:, [0, 1, 0, 1]])), 1.0) == 2


def test_results_are_frozen_readable_and_picklable():
    model = jaxpca.fit(X, 2)
    with pytest.raises(dataclasses.FrozenInstanceError):
        model.mean = None
    with pytest.raises(TypeError):
        _, _ = model
    assert "components=float32[2,4], explained_variance_ratio=[0.9246, 0.05307]" in repr(model)
    assert "float32[2]" in repr(jax.eval_shape(lambda: model))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).components, model.components)
