"""Small numerical helpers, and the one matrix product with its precision."""

import functools
import math
import operator
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxpca._base.floats import real_dtype, working_dtype

# float32 products default to TF32 on a GPU and to bfloat16 on a TPU.
_PRECISION = "highest"
_NARROW = 7


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` at full precision, whatever `jax_default_matmul_precision` says."""
    dtype = working_dtype(a.dtype, b.dtype)
    return jnp.matmul(a, b, precision=_PRECISION, preferred_element_type=dtype)


def sum_of_outer(a: Array, b: Array) -> Array:
    """`aᴴ b`, with no transpose that XLA could fold into the product that made `a`.

    A library sums a very narrow product from first row to last, and loses digits. Written out, it
    is summed pairwise, and its derivative over a large batch is one elementwise pass.
    """
    narrow = a.shape[-1] == 1 or max(a.shape[-1], b.shape[-1]) <= _NARROW
    if narrow and a.ndim == 2 and a.dtype.itemsize > 2:
        return jnp.stack([(column.conj()[:, None] * b).sum(0) for column in a.T])
    dtype = working_dtype(a.dtype, b.dtype)
    spec = "...ni,...nj->...ij"
    return jnp.einsum(spec, a.conj(), b, precision=_PRECISION, preferred_element_type=dtype)


def adjoint(a: Array) -> Array:
    return a.mT.conj()


def hermitian_part(a: Array) -> Array:
    return a / 2 + adjoint(a) / 2


def diagonal(a: Array) -> Array:
    """The real diagonal of Hermitian matrices `(..., d, d)`, as a slice and not a gather."""
    return a.reshape(*a.shape[:-2], -1)[..., :: a.shape[-1] + 1].real


def abs2(a: Array) -> Array:
    """`|a|²`, smooth at zero."""
    return a.real**2 + a.imag**2 if jnp.iscomplexobj(a) else a * a


def norms(rows: Array) -> Array:
    return jnp.sqrt(abs2(rows).sum(-1))


def unit_rows(rows: Array) -> Array:
    """Each row over its length. A zero row stays zero."""
    return rows * divide(1, norms(rows))[..., None]


def add_up(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)


def divide(a: ArrayLike, b: Array) -> Array:
    """`a / b`, and 0 with a zero derivative where `b` is 0."""
    return jnp.where(b == 0, 0, a / jnp.where(b == 0, 1, b))


def root(a: Array) -> Array:
    """`sqrt(a)`, and 0 with a zero derivative where `a` is not positive. NaN stays NaN."""
    return jnp.where(a <= 0, 0, jnp.sqrt(jnp.where(a <= 0, 1, a)))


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
