"""The true variances of rows `y` whose covariance is `S = yᴴy`: exactly, or from random probes."""

import jax.numpy as jnp
from jax import Array, lax

from jaxpca._base import linalg
from jaxpca._base.control import repeat, while_loop
from jaxpca._base.directions import outside, random_rows, unit_rows
from jaxpca._base.floats import epsilon
from jaxpca._base.noise import faint_level
from jaxpca._base.numerics import abs2, adjoint, diagonal, divide, matmul, sum_of_outer

# The Krylov space has this many blocks of this many random vectors.
_DEPTH, _PROBES = 24, 8


def square(y: Array) -> Array:
    """The covariance or the Gram matrix, whichever is smaller. Their spectra agree."""
    y = y if y.shape[1] <= len(y) else adjoint(y)
    return sum_of_outer(y, y)


def falling_values(matrix: Array) -> Array:
    return linalg.eigh(matrix)[1][::-1]


def times(vectors: Array, y: Array) -> Array:
    return sum_of_outer(matmul(y, adjoint(vectors)), y)


def orthonormal(rows: Array) -> Array:
    return adjoint(linalg.qr(adjoint(rows))[0])


def explore(y: Array, span: Array, seed: Array) -> Array:
    """Orthonormal rows: `span`, then a Krylov space of the covariance grown from random rows."""
    k, d = span.shape
    probes = min(_PROBES, d - k)
    if not probes:
        return span

    def extend(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        basis, block = state
        block = unit_rows(block)
        block += faint_level(y.dtype) * random_rows(seed, index, block.shape, y.dtype)
        for _ in range(3):
            block = orthonormal(outside(block, basis))
        basis = lax.dynamic_update_slice_in_dim(basis, block, k + index * probes, 0)
        return basis, times(block, y)

    depth = min(_DEPTH, (d - k) // probes)
    start = jnp.pad(span, ((0, depth * probes), (0, 0))), jnp.zeros((probes, d), y.dtype)
    return repeat(depth, extend, start)[0]


def graded_scores(y: Array, span: Array) -> Array:
    """Scores in that basis of the span whose later vectors have zeros in the largest columns.

    In any other, the large columns' roundings would drown the small variances.
    """
    order = jnp.argsort(-abs2(y).sum(0))
    return matmul(y, adjoint(linalg.qr(span[:, order], mode="r")[:, jnp.argsort(order)]))


def reach(eps: float) -> float:
    """`eigh` gets the values down to this share of the largest within about 0.1%."""
    return 1e4 * eps


def least_resolved(covariance: Array, eps: float) -> Array:
    """The variance above which roundings of size `eps` in the columns change none by much.

    It is below all that are not 0 while the correlation matrix's condition number is under
    `1 / 64 eps`. Beyond that, it follows the sizes of the columns that nearly depend on each other.
    """
    variances = diagonal(covariance)
    inverse = divide(1, jnp.sqrt(variances))
    axes, values = linalg.eigh(covariance * inverse[:, None] * inverse + jnp.diag(variances == 0))
    limit = 64 * eps * values[-1]
    weak = (values[0] < limit) & (values < 16 * limit)
    blurred = 16 * (jnp.where(weak, abs2(axes), 0) * variances[:, None]).sum()
    return limit * jnp.maximum(blurred, jnp.where(variances > 0, variances, jnp.inf).min() / 2)


def sharpened(y: Array, values: Array, least: Array) -> Array:
    """The leading `values` from `eigh`, with those above `least` accurate relative to themselves.

    If `[R; √t I] = QT`, the top block of `Q` has the squared singular values `λ / (λ + t)`. QR does
    not mind the sizes of the columns, so each shift `t` resolves the variances within reach of it.
    """
    factor, share = linalg.qr(y, mode="r"), reach(epsilon(y.dtype))
    identity = jnp.eye(y.shape[1], dtype=y.dtype)
    least = jnp.maximum(least, jnp.finfo(y.dtype).tiny / share)

    def descend(state: tuple[Array, Array]) -> tuple[Array, Array]:
        values, blurred = state
        shift = share * blurred
        q = linalg.qr(jnp.concatenate([factor, jnp.sqrt(shift) * identity]))[0][: len(factor)]
        damped = falling_values(sum_of_outer(q, q))[: len(values)]
        return jnp.where(values < blurred, shift * damped / (1 - damped), values), share * shift

    start = values, share * values[0]
    return while_loop(lambda state: state[1] > jnp.maximum(state[0][-1], least), descend, start)[0]
