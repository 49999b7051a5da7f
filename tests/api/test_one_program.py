"""Outside `jit`, a JAX array runs the program that it runs inside."""

import functools

import jax
import numpy as np
import pytest

import jaxpca
from tests.plans import tuned
from tests.reference import (
    assert_promise,
    compilations,
    element,
    f32,
    normal,
    pca,
    precision_for,
    with_spectrum,
)


def tidy_and_untidy(shape):
    tidy = normal(shape)
    untidy = tidy * f32(np.r_[1e6, np.ones(shape[-1] - 1)])
    untidy[..., 1] = untidy[..., 0]
    return tidy, untidy


def assert_same_bits_in_turn(function, inputs):
    """Returns the answers. Only the first call may compile."""
    jitted, answers, counts = jax.jit(function), [], []
    for x in map(jax.device_put, inputs):
        with compilations() as events:
            answers.append(function(x))
        counts.append(len(events))
        for ours, its in zip(*map(jax.tree.leaves, (answers[-1], jitted(x))), strict=True):
            assert np.asarray(ours).tobytes() == np.asarray(its).tobytes()
    assert counts == [1] + [0] * (len(inputs) - 1)
    return answers


@pytest.mark.parametrize("shape", [(53, 7), (11, 47), (17, 29, 5)])
def test_a_fit_has_the_bits_of_jit_before_and_after_untidy_data(shape):
    tidy, untidy = tidy_and_untidy(shape)
    inputs, last = (tidy, untidy, tidy), (-1,) * (len(shape) - 2)
    answers = assert_same_bits_in_turn(functools.partial(jaxpca.fit_batch, n_components=3), inputs)
    for x, models in zip(inputs, answers, strict=True):
        model = element(models, last)
        assert_promise(model, x[last])
        np.testing.assert_allclose(model.explained_variance, pca(x[last], 3)[0], rtol=1e-3)


def test_the_fit_of_a_covariance_has_the_bits_of_jit():
    tidy, untidy = (f32(np.cov(x.T)) for x in tidy_and_untidy((53, 13)))
    fit = functools.partial(jaxpca.fit_covariance, n_components=3)
    assert_same_bits_in_turn(fit, (tidy, untidy, tidy))


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_a_large_batch_stays_on_its_device(dtype):
    x, device = normal((75, 20, 6), dtype), jax.devices()[-1]
    weights = np.random.default_rng(0).integers(0, 3, x.shape[:2])
    x[40], x[74, :, 0] = with_spectrum(20, 6, [1]), 1e6 * x[74, :, 0]
    x[3, 0, 0], weights[3, 0] = np.nan, 1
    with precision_for(dtype), tuned(unblocked_bytes=0):
        held = jax.device_put(x, device)
        models = jaxpca.fit_batch(held, 3, weights=weights)
        traced = jax.jit(lambda x: jaxpca.fit_batch(x, 3, weights=weights))(held)
    assert models.components.devices() == {device} and models.components.dtype == dtype
    assert np.flatnonzero(~np.asarray(models.info.converged)).tolist() == [3]
    np.testing.assert_allclose(*jax.device_get([models.mean, traced.mean]), rtol=1e-4, atol=1e-6)
    for i in set(range(75)) - {3}:
        assert_promise(element(models, i), x[i], weights=weights[i])
