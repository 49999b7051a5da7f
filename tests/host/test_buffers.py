"""Every function has finished reading a host array when it returns."""

import inspect

import jax
import numpy as np
import pytest
from scipy import sparse

import jaxpca
from jaxpca._base.host import private_copy
from jaxpca.sklearn import PCA
from tests.plans import by
from tests.reference import f32, normal, with_spectrum

X = with_spectrum(256, 4)
ARRAYS = {
    "x": X,
    "w": f32(1 + np.arange(256) % 3),
    "u": f32(np.linalg.qr(normal((4, 2)))[0].T),
    "s": f32([1, 2, 3, 4]),
    "cov": f32(np.cov(X.T)),
    "z": normal((256, 2)),
    "labels": np.arange(256, dtype=np.int32) % 3,
    "number": f32(2),
    "key": np.array([0, 1], np.uint32),
}


def model():
    return jaxpca.fit(X, 2)


def moments():
    return jaxpca.update_moments(jaxpca.init_moments(4), X)


def as_csr(x):
    return sparse.csr_array((x.ravel(), np.arange(x.size) % 4, np.arange(0, x.size + 1, 4)))


# The names of each call's arguments choose its arrays.
CALLS = {
    "fit": lambda x, w, u, s, key: jaxpca.fit(x, 2, weights=w, init=u, scale=s, key=key),
    "fit sparse": lambda x, w: jaxpca.fit(as_csr(x), 2, weights=w),
    "fit_batch": lambda x, w, u, s: jaxpca.fit_batch(x[None], 2, weights=w[None], init=u, scale=s),
    "fit_covariance": lambda cov, s: jaxpca.fit_covariance(cov, mean=s, scale=s),
    "fit_groups": lambda x, labels, w: jaxpca.fit_groups(x, labels, 2, weights=w),
    "fit_kernel": lambda cov, s: jaxpca.fit_kernel(cov, 2, weights=s),
    "align": lambda u: jaxpca.align(model(), u),
    "principal_angles": lambda u: jaxpca.principal_angles(u, model()),
    "fit_missing": lambda x, w, s: jaxpca.fit_missing(x, 2, weights=w, scale=s),
    "fit_moments": lambda u, s: jaxpca.fit_moments(moments(), 2, init=u, scale=s),
    "fit_stream": lambda x, w, s: jaxpca.fit_stream(x, 2, weights=w, scale=s),
    "update_moments": lambda x, w: jaxpca.update_moments(moments(), x, weights=w),
    "eigenpairs": lambda cov, u: jaxpca.eigenpairs(cov, 2, init=u),
    "center": lambda x, w: jaxpca.center(x, weights=w),
    "covariance": lambda x, w: jaxpca.covariance(x, weights=w),
    "projector": lambda x, w, s: jaxpca.projector(x, 2, weights=w, scale=s),
    "whitening_matrix": lambda x, s, number: jaxpca.whitening_matrix(x, scale=s, ridge=number),
    "matrix_function": lambda cov: jaxpca.matrix_function(jax.numpy.sqrt, cov),
    "transform": lambda x, w: jaxpca.transform(model(), x, weights=w),
    "inverse_transform": lambda z: jaxpca.inverse_transform(model(), z),
    "hotelling_t2": lambda x: jaxpca.hotelling_t2(model(), x),
    "q_residual": lambda x: jaxpca.q_residual(model(), x),
    "noise_variance": lambda x, w: jaxpca.noise_variance(model(), x, weights=w),
    "log_likelihood": lambda x, number: jaxpca.log_likelihood(model(), x, number),
    "impute": lambda x: jaxpca.impute(model(), x),
    "projection_variance": lambda u, x, w: jaxpca.projection_variance(u, x, weights=w),
    "reconstruction_error": lambda u, x, w: jaxpca.reconstruction_error(u, x, weights=w),
    "lagrangian": lambda u, s, x: jaxpca.lagrangian(u, s[:2], x),
    "ascent_step": lambda u, x, w, number: jaxpca.ascent_step(u, x, number, weights=w),
    "power_step": lambda u, x, w: jaxpca.power_step(u, x, weights=w),
    "maximize_variance": lambda x, w, u: jaxpca.maximize_variance(x, 2, weights=w, init=u),
    "verify": lambda u, x, w: jaxpca.verify(u, x, weights=w),
    "PCA": lambda x, w: PCA(2).fit(x, sample_weight=w).partial_fit(x).transform(x),
}
# These take results, names or numbers, or read only a shape.
WITHOUT_ARRAYS = """components_for_variance explain init_moments load merge_moments psum_moments
save summary truncate"""


def test_every_public_function_is_covered():
    functions = {name for name in jaxpca.__all__ if inspect.isfunction(getattr(jaxpca, name))}
    assert functions - set(CALLS) == set(WITHOUT_ARRAYS.split())


@jax.jit
def busy(a):
    """Programs that are called after this one wait for it, and so run late."""
    return jax.lax.fori_loop(0, 40, lambda _, a: jax.numpy.tanh(a @ a), a)


def refilled_early(call):
    """The result, if its arrays are overwritten at once. Being aligned, JAX may borrow them."""
    buffers = [private_copy(ARRAYS[name]) for name in inspect.signature(call).parameters]
    busy(np.ones((400, 400), np.float32))
    result = call(*buffers)
    for buffer in buffers:
        buffer[...] = 7
    return jax.device_get(result)


def is_unaffected(call):
    expected = jax.device_get(call(*(ARRAYS[name] for name in inspect.signature(call).parameters)))
    return all(jax.tree.leaves(jax.tree.map(np.array_equal, refilled_early(call), expected)))


@pytest.mark.sampled
@by("numpy", "xla")
@pytest.mark.parametrize("name", CALLS)
def test_a_refilled_buffer_changes_nothing(name):
    assert is_unaffected(CALLS[name])


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="Only a CPU borrows host memory.")
def test_plain_jax_is_affected():
    assert not is_unaffected(lambda x: jax.device_put(x))
