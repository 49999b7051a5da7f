"""`matrix_function` against SciPy and central differences, above all at ties."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import linalg

import jaxpca
from tests.reference import (
    assert_relative,
    central,
    compilations,
    dataset,
    f32,
    normal,
    pca,
    precision_for,
    wide_dtype,
    with_eigenvalues,
    with_spectrum,
)

GAPS = np.r_[0, 10.0 ** -np.arange(14)]
# One batch has every gap, and a matrix that is all one tie.
SPECTRA = np.array([[3, 2 + gap, 2, 0.5, 0.5] for gap in GAPS] + [[1] * 5])
FUNCTIONS = {
    "sqrt": (jnp.sqrt, linalg.sqrtm),
    "log": (jnp.log, linalg.logm),
    "exp": (jnp.exp, linalg.expm),
    "Shampoo": (lambda v: v**-0.25, lambda a: linalg.inv(linalg.sqrtm(linalg.sqrtm(a)))),
    "unitary": (lambda v: jnp.exp(1j * v), lambda a: linalg.expm(1j * a)),
}


def hermitian(shape, dtype, seed=3):
    e = normal(shape, dtype, seed)
    return (e + e.mT.conj()) / 2


def each(function, a):
    return np.stack([function(matrix) for matrix in wide_dtype(a)])


def assert_each(found, expected, rtol):
    for one, other in zip(np.asarray(found), expected, strict=True):
        assert_relative(one, other, rtol)


def by_eigh(f, a):
    values, columns = np.linalg.eigh(wide_dtype(a))
    return columns * f(values)[..., None, :] @ columns.mT.conj()


def with_slope(f, a, e):
    return jax.jvp(lambda a: jaxpca.matrix_function(f, a), (a,), (e,))


@pytest.mark.sampled
@pytest.mark.parametrize("kind", ["float32", "complex64"])
@pytest.mark.parametrize("bits", [32, 64])
def test_values_and_derivatives_at_exact_and_near_ties(kind, bits):
    dtype, rtol = np.result_type(kind, f"float{bits}"), 1e-5 if bits == 32 else 1e-8
    a = with_eigenvalues(SPECTRA, dtype)
    a[-1] = np.eye(5)
    e = hermitian(a.shape, dtype)
    with precision_for(dtype):
        for f, reference in FUNCTIONS.values():
            value, slope = with_slope(f, a, e)
            assert_each(value, each(reference, a), rtol)
            moved = central(lambda t, f=reference: each(f, wide_dtype(a) + t * wide_dtype(e)))
            assert_each(slope, moved, 2 * rtol)
        alone = with_slope(f, a[0], e[0])  # which has another solver
        assert_each(alone, (reference(wide_dtype(a[0])), moved[0]), 2 * rtol)


def test_gradients_and_hessians_by_the_matrix_and_by_a_closure(x64):
    a = with_eigenvalues(SPECTRA, complex)
    e, mix = normal((2, *a.shape), complex)

    def loss(t, function):
        moved = a + t[0] * e + t[1] * mix
        power = function(lambda v: v ** (0.5 + t[2]), (moved + moved.mT.conj()) / 2)
        return (power * mix).real.sum()

    gradient = jax.jit(jax.grad(lambda t: loss(t, jaxpca.matrix_function)))
    expected = [central(lambda s, t=t: loss(s * t, by_eigh)) for t in np.eye(3)]
    assert_relative(gradient(np.zeros(3)), expected, 1e-8)
    expected = [central(lambda s, t=t: gradient(s * t)) for t in np.eye(3)]
    assert_relative(jax.jit(jax.jacrev(gradient))(np.zeros(3)), expected, 1e-6)


def test_a_third_derivative_is_refused():
    def entry(t):
        return jaxpca.matrix_function(jnp.exp, t * jnp.eye(2))[0, 0]

    with pytest.raises(NotImplementedError, match="first and second"):
        jax.eval_shape(jax.grad(jax.grad(jax.grad(entry))), 1.0)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_singular_matrices_along_paths_that_keep_their_rank(dtype):
    """The root of `y yᴴ` is `y (yᴴ y)^(-1/2) yᴴ`, in which nothing is singular."""
    y, e = normal((2, len(SPECTRA), 5, 2), dtype)
    y[0] = np.eye(5, 2)

    def exact(t):
        z = wide_dtype(y) + t * wide_dtype(e)
        return z @ by_eigh(lambda v: v**-0.5, z.mT.conj() @ z) @ z.mT.conj()

    value, slope = with_slope(jnp.sqrt, y @ y.mT.conj(), e @ y.mT.conj() + y @ e.mT.conj())
    assert_each(value, exact(0), 1e-5)
    assert_each(slope, central(exact), 1e-4)


def test_terms_with_no_finite_slope_are_left_out():
    def trace(a, factor, ridge):
        return jnp.trace(jaxpca.matrix_function(lambda v: jnp.sqrt(factor * v + ridge), a))

    for diagonal, expected in ([4, 0, 0], ([0.25, 0, 0], 1, 0.25)), ([0, 0, 0], ([0, 0, 0], 0, 0)):
        by_a, *by_closure = jax.grad(trace, (0, 1, 2))(f32(np.diag(diagonal)), 1.0, 0.0)
        np.testing.assert_allclose(by_a, np.diag(expected[0]), atol=1e-6)
        np.testing.assert_allclose(by_closure, expected[1:], atol=1e-6)


def test_a_function_that_mixes_eigenvalues_has_no_finite_wrong_derivative():
    a = with_eigenvalues(SPECTRA)
    e = hermitian(a.shape, a.dtype)

    def floored(read):
        return lambda v: jnp.maximum(v, read(v.max(-1, keepdims=True)) / 4)

    value, slope = with_slope(floored(lambda top: top), a, e)
    assert_each(value[:-1], by_eigh(lambda v: v.clip(0.75), a[:-1]), 1e-5)
    assert np.isnan(slope[:-1]).all()
    expected = central(lambda t: by_eigh(lambda v: v.clip(0.75), a + t * wide_dtype(e)))
    assert_each(with_slope(floored(jax.lax.stop_gradient), a, e)[1][:-1], expected[:-1], 1e-4)


def test_only_rounding_counts_as_zero():
    def rank(a):
        return round(float(jnp.trace(jaxpca.matrix_function(lambda v: v != 0, a))))

    for seed, n in enumerate([1, 2, 5, 20, 50, 63]):
        for scale in 1, 1e-15, 1e15:
            y = normal((n, 64), seed=seed) * np.float32(scale) + seed % 2 * np.float32(scale)
            assert rank(y.T @ y) == n
    assert rank(f32(np.cov(dataset("digits").T))) == 61  # three pixels are constant
    assert rank(with_eigenvalues(np.geomspace(1, 1e-5, 64))) == 64
    assert rank(f32(np.diag(np.geomspace(1, 1e-20, 64)))) == 64


def test_the_logarithm_of_a_covariance_in_mixed_units():
    a = f32(np.cov((normal((200, 64)) * 10 ** normal(64, seed=1)).T))
    assert_relative(jaxpca.matrix_function(jnp.log, a), by_eigh(np.log, a), 1e-5)


@pytest.mark.parametrize(
    ("f", "spectrum"),
    [
        (lambda v: np.sign(v) if isinstance(v, np.ndarray) else jnp.sign(v), [2, 1, 0.1, -0.1, -1]),
        (lambda v: v - v.clip(-0.01, 0.01), [1, 1, 0.5, -0.02, -1]),
        (lambda v: v * (v > 1), [2, 1.01, 0.99, 0.5, 0.5]),
        (lambda v: v**5, [1, 0.5, 0, -0.5, -1]),
        (lambda v: (1 + v) ** 0.5 - 1, [0.1, 1e-3, 1.001e-3, 1.1e-4, 1e-4]),
    ],
)
def test_jumps_kinks_and_functions_that_cancel(f, spectrum):
    a = with_eigenvalues(np.broadcast_to(spectrum, SPECTRA.shape))
    e = hermitian(a.shape, a.dtype)
    expected = central(lambda t: by_eigh(f, wide_dtype(a) + t * wide_dtype(e)), 1e-7)
    assert_each(with_slope(f, a, e)[1], expected, 1e-4)


def test_a_new_function_compiles_nothing_and_vmap_is_a_batch():
    a = with_eigenvalues(SPECTRA)
    expected = jaxpca.matrix_function(lambda v: v**0.5, a)
    with compilations() as events:
        jaxpca.matrix_function(lambda v: v**0.25, a)
    assert not events
    mapped = jax.jit(jax.vmap(lambda a, p: jaxpca.matrix_function(lambda v: v**p, a)))
    assert_each(mapped(a, np.full(len(a), 0.5, "f4")), expected, 1e-5)


def test_bad_input():
    a = with_eigenvalues(SPECTRA)
    a[0, 0, 0], a[1, 0, 1], a[2] = np.nan, 5, -a[2]
    found = np.isnan(jaxpca.matrix_function(jnp.sqrt, jnp.asarray(a)))
    assert found[:3].all() and not found[3:].any()
    for arguments, error, message in (
        ((jnp.sqrt, a[0]), ValueError, "NaN"),
        ((jnp.sqrt, a[1]), ValueError, "not symmetric"),
        ((jnp.sqrt, a[3, :2]), ValueError, "square"),
        ((a, jnp.sqrt), TypeError, "f must be a function"),
        ((jnp.sum, a[3:]), ValueError, "each eigenvalue"),
    ):
        with pytest.raises(error, match=message):
            jaxpca.matrix_function(*arguments)


def test_whitening_of_the_leading_components_with_ties_among_them():
    x, e = with_spectrum(30, 5, [2, 2, 1, 0.5, 0.5], float), normal((30, 5), float)

    def exact(t):
        variances, v = pca(x + t * e, 3)
        return v.T / np.sqrt(variances + 0.1) @ v

    def whiten(data):
        return jaxpca.whitening_matrix(data, n_components=3, ridge=0.1)

    value, slope = jax.jvp(whiten, (f32(x),), (f32(e),))
    assert_relative(slope, central(exact), 1e-5)
    moments = jaxpca.update_moments(jaxpca.init_moments(5), x)
    for found in value, whiten(moments), whiten(jaxpca.fit(x, 4)):
        assert_relative(found, exact(0), 1e-5)
    with pytest.raises(ValueError, match="n_components"):
        jaxpca.whitening_matrix(x, n_components=6)
