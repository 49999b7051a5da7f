"""`jax.export` of every array function, for all platforms at once, through bytes and back."""

import inspect

import jax
import numpy as np
import pytest

import jaxpca
from tests.reference import assert_promise, f32, normal, with_spectrum

X = with_spectrum(256, 6) * f32(np.logspace(2, -2, 6))  # which needs deflation


def round_trip(function, *args):
    exported = jax.export.export(jax.jit(function), platforms=("cpu", "cuda", "tpu"))(*args)
    return jax.export.deserialize(exported.serialize()).call


def use_a_model(model, x):
    scores = jaxpca.transform(model, x, whiten=True)
    u = model.components
    return (
        jaxpca.inverse_transform(model, scores, whiten=True),
        jaxpca.components_for_variance(model, 0.9),
        jaxpca.summary(jaxpca.truncate(model, 1)),
        jaxpca.hotelling_t2(model, x),
        jaxpca.q_residual(model, x),
        jaxpca.log_likelihood(model, x, jaxpca.noise_variance(model, x)),
        jaxpca.impute(jaxpca.fit_missing(holed := x.at[::3, 1].set(np.nan), 1), holed),
        jaxpca.center(x),
        jaxpca.projection_variance(u, x),
        jaxpca.reconstruction_error(u, x),
        jaxpca.lagrangian(u, model.explained_variance, x),
        jaxpca.verify(model, x),
        jaxpca.maximize_variance(x, history=True, max_steps=20),
        jaxpca.ascent_step(u, x, 0.5),
        jaxpca.power_step(model, x),
    )


def use_moments(moments, x):
    def pooled(part):
        return jaxpca.psum_moments(jaxpca.update_moments(jaxpca.init_moments(6), part), "i")

    both = jax.tree.map(lambda a: a[0], jax.vmap(pooled, axis_name="i")(x.reshape(2, -1, 6)))
    return jaxpca.merge_moments(moments, both), jaxpca.fit_moments(both, 1)


def functions_of_the_covariance(x):
    cov = jaxpca.covariance(x)
    return jaxpca.fit_covariance(cov, 1), jaxpca.eigenpairs(cov, 1), jaxpca.whitening_matrix(x)


def sketches_and_roots(sketch, x):
    return jaxpca.update_moments(sketch, x).mean, jaxpca.matrix_function(jax.numpy.sqrt, x.T @ x)


def groups_and_kernels(x):
    models = jaxpca.fit_groups(x, jax.numpy.arange(256) % 2, 2, n_groups=2)
    angles = jaxpca.principal_angles(models[0], models[1])
    return jaxpca.align(models[1], models[0]), angles, jaxpca.fit_kernel(x[:20] @ x[:20].T, 1)


def other_plans(x):
    fits = jaxpca.fit_batch(x.reshape(2, -1, 6), 2, solver="svd"), jaxpca.fit(x.reshape(8, -1), 2)
    return fits, jaxpca.projector(x.reshape(64, 24), 1, solver="topk")


ARGUMENTS = {
    use_a_model: lambda: (jaxpca.fit(X, 2, ddof=0.5), X),
    use_moments: lambda: (jaxpca.init_moments(6), X),
    functions_of_the_covariance: lambda: (X,),
    sketches_and_roots: lambda: (jaxpca.init_moments(6, rank=2), with_spectrum(256, 6)),
    groups_and_kernels: lambda: (with_spectrum(256, 6),),
    other_plans: lambda: (with_spectrum(256, 6),),
}


def test_every_array_function_is_covered():
    source = "".join(map(inspect.getsource, ARGUMENTS))
    functions = {name for name in jaxpca.__all__ if inspect.isfunction(getattr(jaxpca, name))}
    missing = {name for name in functions if f"jaxpca.{name}(" not in source}
    assert missing == {"explain", "fit_stream", "load", "save"}


@pytest.mark.sampled
@pytest.mark.parametrize("function", ARGUMENTS)
def test_the_same_answer_after_loading(function):
    args = ARGUMENTS[function]()
    loaded, direct = round_trip(function, *args)(*args), jax.jit(function)(*args)
    assert jax.tree.structure(loaded) == jax.tree.structure(direct)
    for a, b in zip(jax.tree.leaves(loaded), jax.tree.leaves(direct), strict=True):
        a, b = np.asarray(a, float), np.asarray(b, float)
        np.testing.assert_allclose(a, b, atol=1e-5 * (1 + abs(b).max()))


def test_an_ordinary_fit_and_its_deflation():
    fit = round_trip(lambda x: jaxpca.fit(x, 2), X)
    for x in normal(X.shape), X, X * f32([1e4, 1, 1, 1, 1, 1]):
        assert_promise(fit(x), x)


@pytest.mark.parametrize(
    "function", [jaxpca.fit, jaxpca.covariance, lambda x: jaxpca.verify(x[:1], x)]
)
def test_float64_is_refused_for_a_tpu(x64, function):
    with pytest.raises(TypeError, match="float64 or complex128 on a TPU.*32 bits"):
        jax.export.export(jax.jit(function), platforms=["tpu"])(X.astype(float))
