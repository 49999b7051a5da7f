"""Outside `jit` on a CPU, deflation is compiled only once some data needs it."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import jaxpca
from tests.plans import tuned
from tests.reference import (
    assert_promise,
    compilations,
    element,
    f32,
    new_threads,
    normal,
    pca,
    precision_for,
    with_spectrum,
)

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="Others compile it at once.")


@pytest.mark.sampled
@pytest.mark.parametrize("shape", [(53, 7), (11, 47), (17, 29, 5)])
def test_untidy_data_compiles_the_second_program_and_then_shares_it(shape):
    tidy = normal(shape)
    untidy = tidy * f32(np.r_[1e6, np.ones(shape[-1] - 1)])
    untidy[..., 1] = untidy[..., 0]
    counts = []
    for x in tidy, 2 * tidy, untidy, 2 * untidy, tidy:
        placed = jnp.asarray(x)
        with compilations() as events:
            models = jaxpca.fit_batch(placed, 3)
        counts.append(len(events))
        last = (-1,) * (len(shape) - 2)
        model = element(models, last)
        assert_promise(model, x[last])
        np.testing.assert_allclose(model.explained_variance, pca(x[last], 3)[0], rtol=1e-3)
    assert counts == [1, 0, 1, 0, 0]


def test_a_large_fit_holds_blas_to_one_thread_and_gives_the_others_back():
    x, seen, wait = jnp.asarray(with_spectrum(500, 9)), [], jax.block_until_ready

    def blas():
        return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}

    def noting(result):
        seen.append(blas())
        return wait(result)

    with tuned(unblocked_bytes=0), threadpool_limits(2, "blas"):
        with mock.patch.object(jax, "block_until_ready", noting):
            assert jaxpca.fit(x, 2).info.converged
        assert seen == [{1}] and blas() == {2}


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_the_cores_share_a_large_batch(dtype):
    x, device = normal((75, 20, 6), dtype), jax.devices()[-1]
    weights = np.random.default_rng(0).integers(0, 3, x.shape[:2])
    x[40], x[74, :, 0] = with_spectrum(20, 6, [1]), 1e6 * x[74, :, 0]
    x[3, 0, 0], weights[3, 0] = np.nan, 1
    with precision_for(dtype), tuned(unblocked_bytes=0), threadpool_limits(2, "blas"):
        held = jax.device_put(x, device)
        with new_threads() as workers:
            models = jaxpca.fit_batch(held, 3, weights=weights)
        assert workers
        traced = jax.jit(lambda: jaxpca.fit_batch(held, 3, weights=weights))()
    assert models.components.devices() == {device} and models.components.dtype == dtype
    assert np.flatnonzero(~np.asarray(models.info.converged)).tolist() == [3]
    np.testing.assert_allclose(*jax.device_get([models.mean, traced.mean]), rtol=1e-4, atol=1e-6)
    for i in set(range(75)) - {3}:
        assert_promise(element(models, i), x[i], weights=weights[i])
