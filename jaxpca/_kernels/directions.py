"""Sets of directions, as rows: random ones, and making them orthonormal."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxpca._base import linalg
from jaxpca._base.control import repeat, while_loop
from jaxpca._base.floats import epsilon, real_dtype
from jaxpca._base.numerics import abs2, adjoint, diagonal, divide, matmul, norms
from jaxpca._kernels.floors import noise_level

# Two passes are the rule, and a third follows a breakdown. This only bounds the time of a fault.
_MAX_PASSES = 6
# OpenBLAS solves a triangle this large on threads, which then spin on the cores that XLA needs.
_THREADED_FROM = 32


def seed_of(key: Array | None) -> Array:
    """The 32 random bits that `random_rows` starts from."""
    return jnp.uint32(0) if key is None else jax.random.bits(key, dtype=jnp.uint32)


def random_rows(seed: Array, stream: ArrayLike, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Random rows of about unit length, one independent set for each `stream`.

    An integer hash of the position is ample for start vectors, and it compiles and runs in a
    small fraction of the time of `jax.random`.
    """

    def scramble(bits: Array) -> Array:
        for multiplier in (0x7FEB352D, 0x846CA68B):
            bits = (bits ^ (bits >> 16)) * np.uint32(multiplier)
        return bits ^ (bits >> 16)

    salt = scramble(seed + scramble(jnp.asarray(stream).astype(jnp.uint32) + 1))
    bits = scramble(scramble(lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)) ^ salt)
    uniform = bits.astype(real_dtype(dtype)) / 2.0**31 - 1
    return (uniform * math.sqrt(3 / shape[-1])).astype(dtype)


def unit_rows(rows: Array) -> Array:
    """Each row over its length. A zero row stays zero."""
    return rows * divide(1, norms(rows))[..., None]


def _lower_inverse(factor: Array) -> Array:
    """Of a triangle. A long one is done by doubling the inverted blocks on its diagonal."""
    size = len(factor)
    identity = jnp.eye(size, dtype=factor.dtype)
    if size < _THREADED_FROM:
        return linalg.triangular_solve(factor, identity, left_side=True, lower=True)
    apart = lax.iota("int32", size)[:, None] ^ lax.iota("int32", size)

    def double(level: Array, inverse: Array) -> Array:
        between = jnp.where(apart >> level == 1, factor, 0)
        return inverse - matmul(inverse, matmul(between, inverse))

    return repeat((size - 1).bit_length(), double, identity / diagonal(factor))


def cholesky_qr(rows: Array) -> tuple[Array, Array, Array]:
    """One pass: new rows, the length that each adds to the earlier ones, and if that was exact.

    Rows within about 30° of orthogonal need no more. It is all matrix products, so it batches well.
    """
    identity = jnp.eye(len(rows), dtype=rows.dtype)
    gram = matmul(rows, adjoint(rows))
    sizes = jnp.sqrt(diagonal(gram))
    inverse = divide(1, sizes)
    cosines = gram * inverse[:, None] * inverse
    exact = abs2(cosines - identity).sum() < 0.25
    # The shift lets dependent rows through.
    shift = jnp.where(exact, 0, 4 * len(rows) * epsilon(rows.dtype))
    factor = linalg.cholesky(cosines + shift * identity)
    turn = _lower_inverse(factor) * inverse
    return matmul(turn, rows), diagonal(factor) * sizes, exact


def outside(rows: Array, basis: Array) -> Array:
    """`rows` without their parts along the orthonormal rows of `basis`."""
    return rows - matmul(matmul(rows, adjoint(basis)), basis)


def are_independent(rows: Array, basis: Array) -> Array:
    """Whether each row adds more than rounding to the earlier ones, given their QR `basis`."""
    return abs((rows * basis.conj()).sum(-1)) > noise_level(rows.dtype) * abs(rows).max(-1)


def orthonormalise(rows: Array, basis: Array) -> Array:
    """Orthonormal rows that span what `rows`, of about unit length, add to those of `basis`."""

    def polish(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        rows, _, passes = state
        rows, lengths, exact = cholesky_qr(outside(rows, basis))
        # A row that lost most of its length is left with rounding errors along the basis.
        return rows, exact & (lengths > 0.5).all(), passes + 1

    start = rows, jnp.bool(False), jnp.int32(0)
    return while_loop(lambda state: ~state[1] & (state[2] < _MAX_PASSES), polish, start)[0]
