"""`f(A) = Vᴴ f(Λ) V`, with derivatives that never divide by the gap of a tie.

The eigenpairs are constants. In their basis, a change `M` of the matrix changes the function by
`f[λᵢ, λⱼ] Mᵢⱼ + Σₖ f[λᵢ, λₖ, λⱼ] Mᵢₖ Mₖⱼ + ...`, where the brackets are divided differences
(Daleckii and Krein, 1965). Those terms are added with `M = 0`, and JAX differentiates them.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpca._base.control import cond
from jaxpca._base.floats import epsilon, standard_promotion
from jaxpca._base.noise import noise_level, resolution_level
from jaxpca._base.numerics import adjoint, divide, matmul

Jet = tuple[Array, Array, Array]  # f, f' and f'' at each eigenvalue


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _vanishing(a: Array, order: int = 0) -> tuple[Array, Array]:
    """Zeros with the derivative of `a`, and how often they are being differentiated."""
    return jnp.where(False, a, 0), jnp.float32(order)  # `vmap` batches these zeros as it does `a`


@_vanishing.defjvp
def _vanishing_jvp(order: int, primals: tuple, tangents: tuple) -> tuple:
    if order == 2:
        raise NotImplementedError("A function of a matrix has only first and second derivatives.")
    return _vanishing(*primals, order + 1), (*tangents, jnp.float32(0))


def _finite(a: Array) -> Array:
    return jnp.where(jnp.isfinite(a), a, 0)


@standard_promotion()
def jet(f: Callable[[Array], Array], values: Array) -> Jet:
    """Where `f` has no finite slope, it counts as a constant, also by what it closes over."""

    def height(at: Array) -> Array:
        found = jnp.asarray(f(at))
        if found.shape != at.shape:
            raise ValueError(
                f"f must act on each eigenvalue, but took {at.shape} to {found.shape}."
            )
        return found.astype(jnp.result_type(found, at))

    def derivative(g: Callable[[Array], Array]) -> Callable[[Array], Array]:
        return lambda at: jax.jvp(g, (at,), (jnp.ones_like(at),))[1]

    slope = derivative(height)
    is_regular = jnp.isfinite(slope(values))
    at = jnp.where(is_regular, values, values + 1)  # or reverse mode would multiply 0 by inf
    heights = jnp.where(is_regular, height(at), lax.stop_gradient(height(values)))
    curvatures = _finite(lax.stop_gradient(derivative(slope)(values)))
    # The rule has no terms for the ends of the spectrum acting on the rest, as by `values.max()`.
    slopes = slope(at)
    for is_end in at == at.max(-1, keepdims=True), at == at.min(-1, keepdims=True):
        moves = jax.jvp(height, (at,), (jnp.ones_like(at) * is_end,))[1]
        is_coupled = ~is_end & (abs(moves) > resolution_level(at.dtype) * abs(slopes))
        slopes = jnp.where(is_coupled, jnp.nan, slopes)
    return heights, jnp.where(is_regular, slopes, 0), curvatures


def _pairs(a: Array) -> tuple[Array, Array]:
    """The sums and the differences `(..., d, d)` of all pairs of entries."""
    return a[..., None] + a[..., None, :], a[..., None] - a[..., None, :]


def _divided_differences(values: Array, heights: Array, slopes: Array, curvatures: Array) -> Array:
    """`f[λᵢ, λⱼ]`, which is both a quotient and the mean slope between the two.

    The quotient cancels near a tie, and there the corrected trapezoidal rule gives the mean. That
    is taken wherever it explains the rise of `f` to within rounding, which it cannot at a jump.
    """
    gaps, rises, (sums, bends) = _pairs(values)[1], _pairs(heights)[1], _pairs(slopes)
    means = sums / 2 - gaps * _pairs(curvatures)[1] / 12
    sizes, eps = abs(heights) + abs(values * slopes), epsilon(values.dtype)
    # An `f` such as log(1 + x) loses more than its last digit, so a steady slope is trusted more.
    lenient = resolution_level(values.dtype) * sizes.max(-1)[..., None, None]
    rounding = jnp.where(abs(bends) < eps**0.25 * abs(sums), lenient, eps * _pairs(sizes)[0])
    is_tied = abs(gaps) <= noise_level(values.dtype) * _pairs(abs(values))[0] / 2
    is_explained = is_tied | (abs(means * gaps - rises) <= rounding)
    return jnp.where(is_explained, means, rises / jnp.where(is_explained, 1, gaps))


def function_of(a: Array, values: Array, vectors: Array, jet: Jet) -> Array:
    """Of Hermitian matrices with `V A = Λ V`. Only the derivatives read `a`."""
    heights, slopes, curvatures = jet
    change, order = _vanishing(matmul(matmul(vectors, a), adjoint(vectors)))
    first = _divided_differences(values, *jet)
    linear, gaps = first * change, _pairs(values)[1]

    def quadratic() -> Array:
        is_close = abs(gaps) <= resolution_level(values.dtype) * _pairs(abs(values))[0]
        inverse = divide(1, jnp.where(is_close, 0, gaps))
        doubled = (slopes[..., None] - first) * inverse  # f[λᵢ, λᵢ, λₖ]
        doubled = jnp.where(is_close, curvatures[..., None] / 2, doubled)
        apart = (matmul(linear, change) - matmul(change, linear)) * inverse
        return jnp.where(is_close, matmul(_finite(doubled) * change, change), apart)

    terms = linear + cond(order == 2, quadratic, jnp.zeros_like(linear))
    series, _ = _vanishing(matmul(matmul(adjoint(vectors), terms), vectors))
    return matmul(adjoint(vectors) * heights[..., None, :], vectors) + series
