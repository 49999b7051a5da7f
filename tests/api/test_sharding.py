"""On four simulated devices."""

import contextlib
import functools
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxpca
from tests.reference import (
    assert_eigenpairs,
    assert_promise,
    assert_relative,
    element,
    f32,
    normal,
    pca,
    with_eigenvalues,
    with_spectrum,
)

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="Needs four devices.")
N = 1028
X, WEIGHTS = with_spectrum(N, 20, offset=50), f32(np.arange(N) % 3)


@pytest.fixture(params=["Auto", "Explicit"])
def mesh(request):
    return jax.make_mesh((4,), ("rows",), axis_types=(AxisType[request.param],))


def split(mesh, *arrays):
    return jax.device_put(arrays, NamedSharding(mesh, P("rows")))


def run_without_gathering(function, *args):
    compiled = jax.jit(function).lower(*args).compile()
    text, rows = compiled.as_text(), len(args[0])
    assert re.search(rf"[\[,]{rows // 4}[,\]]", text), "the data is not split"
    assert not re.search(rf"[\[,]{rows},\d+[,\]].* all-gather", text)
    return compiled(*args)


@pytest.mark.sampled
@pytest.mark.parametrize("solver", ["auto", "topk"])
def test_fit_and_its_gradient(mesh, solver):
    def loss(x, weights):
        model = jaxpca.fit(x, 3, weights=weights, solver=solver)
        return (model.components**3).sum() + (jaxpca.transform(model, x) ** 3).mean(), model

    with jax.set_mesh(mesh):
        gradient, model = run_without_gathering(
            jax.grad(loss, has_aux=True), *split(mesh, X, WEIGHTS)
        )
    assert_promise(jax.device_get(model), X, weights=WEIGHTS)
    assert gradient.sharding.shard_shape(X.shape) == (N // 4, 20)
    assert_relative(gradient, single_device_gradient(), 1e-3)


@functools.cache
def single_device_gradient():
    def loss(x):
        model = jaxpca.fit(x, 3, weights=WEIGHTS)
        return (model.components**3).sum() + (jaxpca.transform(model, x) ** 3).mean()

    return jax.jit(jax.grad(loss))(X)


@pytest.mark.sampled
def test_eager_calls(mesh):
    (x,) = split(mesh, X)
    model = jaxpca.fit(x, 3, solver="eigh")
    assert_promise(jax.device_get(model), X)
    scores = jaxpca.transform(model, x)
    assert scores.sharding.shard_shape(scores.shape) == (N // 4, 3)
    assert jaxpca.inverse_transform(model, scores).shape == jaxpca.center(x).shape == X.shape
    assert jaxpca.verify(model, x).ok
    assert_promise(
        jax.device_get(jaxpca.fit_moments(jaxpca.update_moments(jaxpca.init_moments(20), x))), X
    )


@pytest.mark.sampled
def test_given_matrices_and_per_row_scores(mesh):
    host = with_eigenvalues(normal((N, 3)))
    a, x = split(mesh, host, X)
    with jax.set_mesh(mesh):
        found = run_without_gathering(jaxpca.eigenpairs, a)
        squares = run_without_gathering(jaxpca.fit_covariance, *split(mesh, host @ host))
        model = jaxpca.truncate(jaxpca.fit(x, 4, scale=np.ones(20)), 3)
        noise = jaxpca.noise_variance(model, x)
        density = run_without_gathering(
            lambda x, model, noise: jaxpca.log_likelihood(model, x, noise), x, model, noise
        )
    assert_eigenpairs(jax.device_get(found), a)
    assert_relative(squares.total_variance, np.square(np.asarray(found.values)).sum(1), 1e-5)
    assert_relative(noise, pca(X)[0][3:].mean(), 1e-4)
    assert_relative(density, jaxpca.log_likelihood(jax.device_get(model), X, float(noise)), 1e-5)


@pytest.mark.sampled
def test_covariance_ascent_and_their_gradients(mesh):
    def loss(x):
        ascent, cov = jaxpca.maximize_variance(x, 2), jaxpca.covariance(x)
        return (ascent.components**3).sum() + (cov**2).sum(), (ascent.components, cov)

    gradient = jax.grad(loss, has_aux=True)
    with jax.set_mesh(mesh):
        sharded, (components, cov) = run_without_gathering(gradient, *split(mesh, X))
    np.testing.assert_allclose(components, pca(X, 2)[1], atol=1e-4)
    np.testing.assert_allclose(cov, np.cov(X, rowvar=False), atol=1e-6)
    assert_relative(sharded, jax.jit(gradient)(X)[0], 1e-3)


@pytest.mark.sampled
@pytest.mark.parametrize(("d", "vmapped"), [(3, False), (6, False), (3, True)])
def test_batches(mesh, d, vmapped):
    x = normal((68, 12, d))
    fit = jax.vmap(lambda a: jaxpca.fit(a, 2)) if vmapped else lambda x: jaxpca.fit_batch(x, 2)
    with jax.set_mesh(mesh) if vmapped else contextlib.nullcontext():
        models = run_without_gathering(fit, *split(mesh, x))
    assert models.components.sharding.shard_shape((68, 2, d)) == (17, 2, d)
    for i in (0, 33, 67):
        assert_promise(element(models, i), x[i])


@pytest.mark.sampled
def test_inside_shard_map(mesh):
    @jax.shard_map(mesh=mesh, in_specs=P("rows"), out_specs=(P(), P("rows")))
    def fit(x, weights):
        moments = jaxpca.update_moments(jaxpca.init_moments(20), x, weights=weights)
        own = jax.grad(lambda x: jaxpca.fit(x, 2, solver="topk").components[0, 0])(x)
        return jaxpca.fit_moments(jaxpca.psum_moments(moments, "rows"), 3), own

    weights = WEIGHTS * (np.arange(N) >= N // 4)  # one device has nothing
    model, own = run_without_gathering(fit, *split(mesh, X, weights))
    assert_promise(jax.device_get(model), X, weights=weights)
    expected = jax.jit(jax.grad(lambda x: jaxpca.fit(x, 2).components[0, 0]))(X[: N // 4])
    assert_relative(np.asarray(own)[: N // 4], expected, 1e-3)
