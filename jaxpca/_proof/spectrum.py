"""The true variances of rows `y` whose covariance is `S = yᴴy`: exactly, or from random probes."""

import jax.numpy as jnp
from jax import Array, lax

from jaxpca._base import linalg
from jaxpca._base.control import repeat, while_loop
from jaxpca._base.directions import outside, random_rows, unit_rows
from jaxpca._base.noise import faint_level, resolution_level
from jaxpca._base.numerics import abs2, adjoint, divide, matmul, sum_of_outer

# The Krylov space has this many blocks of this many random vectors.
_DEPTH, _PROBES = 24, 8


def square(y: Array) -> Array:
    """The covariance or the Gram matrix, whichever is smaller. Their spectra agree."""
    y = y if y.shape[1] <= len(y) else adjoint(y)
    return sum_of_outer(y, y)


def times(vectors: Array, y: Array) -> Array:
    return sum_of_outer(matmul(y, adjoint(vectors)), y)


def orthonormal(rows: Array) -> Array:
    return adjoint(linalg.qr(adjoint(rows))[0])


def explored(y: Array, span: Array, seed: Array | None) -> Array:
    """The rows within `span` and a Krylov space grown from random rows. With no `seed`, all."""
    k, d = span.shape
    probes = min(_PROBES, d - k)
    if seed is None or not probes:
        return y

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
    return matmul(y, adjoint(repeat(depth, extend, start)[0]))


def leading_pair(y: Array, seed: Array | None) -> tuple[Array, Array]:
    """The largest variance, and a multiple of its direction. With a `seed` they are estimates."""
    seen = explored(y, y[:0], seed)
    vectors, values = linalg.eigh(square(seen))
    scores = matmul(seen, vectors[:, -1:]) if len(vectors) == seen.shape[1] else vectors[:, -1:]
    return values[-1], sum_of_outer(scores, y)[0]


def principal_axes(y: Array, span: Array) -> Array:
    """Those within a span, by falling variance, and each accurate beside its own variance.

    A round settles the axes within three decades of the largest that is left. It turns the scores
    and not the axes, because that keeps the digits of small columns beside large ones.
    """
    k, real = len(span), y.real.dtype
    y = jnp.pad(y, ((0, max(k - len(y), 0)), (0, 0)))
    places = jnp.arange(k, dtype=real)
    # In this basis, the later vectors have zeros in the largest columns.
    order = jnp.argsort(-abs2(y).sum(0))
    axes = linalg.qr(span[:, order], mode="r")[:, jnp.argsort(order)]

    def one_round(state: tuple[Array, Array]) -> tuple[Array, Array]:
        axes, settled = state
        factor = linalg.triangle(matmul(y, adjoint(axes)))
        is_open = places >= settled
        rest = jnp.where(is_open[:, None], factor, 0)
        rest = divide(rest, abs(rest).max())
        gram = divide(matmul(rest, adjoint(rest)), abs2(rest).sum())
        # The settled axes get larger values, which keep them in their places.
        turn, values = linalg.eigh(gram + jnp.diag(jnp.where(is_open, 0, 3 - places / k)))
        turned = matmul(adjoint(turn)[::-1], factor)
        top = jnp.where(is_open, values[::-1], 0).max()
        settled = (values >= 4 * resolution_level(real) * top).sum(dtype=real) + (top == 0) * k
        return matmul(orthonormal(turned), axes), settled

    return while_loop(lambda state: state[1] < k, one_round, (axes, jnp.zeros((), real)))[0]
