"""Sets of directions, as rows: random ones, and making them orthonormal."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxpca._base import batch_last, linalg
from jaxpca._base.batches import each_element
from jaxpca._base.control import repeat, scan, while_loop
from jaxpca._base.floats import epsilon, real_dtype, working_dtype
from jaxpca._base.noise import differ, noise_level
from jaxpca._base.numerics import abs2, adjoint, divide, inverse_root, matmul, root, squared_norms

# Two passes are the rule, and a third follows a breakdown. This only bounds the time of a fault.
_MAX_PASSES = 12
# A CPU copies the right operand of a product. With rows this long, that takes most of the time.
_LONG = 2**12
PROBES = 8  # random vectors, whose products show the norm of a matrix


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
    # With the salt in it from the start, XLA does not keep the first round outside a loop.
    rows, columns = (lax.broadcasted_iota(jnp.uint32, shape, axis) for axis in (0, 1))
    bits = scramble(scramble((rows + salt) * np.uint32(shape[1]) + columns) ^ salt)
    uniform = bits.astype(real_dtype(dtype)) / 2.0**31 - 1
    return (uniform * math.sqrt(3 / shape[-1])).astype(dtype)


def is_lopsided(a: Array) -> Array:
    """Whether each of `(..., d, d)` is too far from Hermitian to be symmetrised."""
    if a.shape[-1] <= batch_last.SHORT:
        return differ(a, adjoint(a))
    # Products with random rows have about the norms of the matrices, and need no copy of them.
    rows = random_rows(jnp.uint32(0), 0, (PROBES, a.shape[-1]), a.dtype)
    return differ(matmul(rows, a), adjoint(matmul(a, adjoint(rows))))


def unit_rows(rows: Array) -> Array:
    """Each row over its length. A zero row stays zero."""
    return rows * inverse_root(squared_norms(rows))[..., None]


def _first_shift(rows: Array) -> Array:
    return jnp.asarray(4 * len(rows) * epsilon(rows.dtype), real_dtype(rows.dtype))


def _cholesky_qr(rows: Array, shift: Array) -> tuple[Array, Array, Array]:
    """One pass over rows no longer than about 1: new rows, if they are orthonormal, and the shift.

    Nearly orthonormal rows need one pass. It is all matrix products, so it batches well.
    """
    identity = np.eye(len(rows), dtype=rows.dtype)
    gram = lax.stop_gradient(matmul(rows, adjoint(rows)))
    is_exact = abs2(gram - identity).sum() < 0.25
    # The shift lets dependent rows through. Where long sums err by more, it grows for another try.
    factor = linalg.cholesky(gram + jnp.where(is_exact, 0, shift) * identity)
    has_failed = jnp.isnan(factor[-1, -1])
    factor = jnp.where(has_failed, identity, factor)
    rows = matmul(linalg.lower_inverse(factor), rows)
    return rows, is_exact, jnp.where(has_failed, 16 * shift, shift)


def outside(rows: Array, basis: Array) -> Array:
    """`rows` without their parts along the orthonormal rows of `basis`."""
    if rows.shape[-2] < basis.shape[-2] and basis.shape[-1] >= _LONG:
        overlaps = adjoint(lax.optimization_barrier(matmul(basis, adjoint(rows))))
    else:
        overlaps = matmul(rows, adjoint(basis))
    return rows - matmul(overlaps, basis)


def are_independent(rows: Any, basis: Any, stored: DTypeLike | None = None) -> Any:
    """Whether each row adds more than rounding to the earlier ones, given their QR `basis`.

    They may have been `stored` in a coarser dtype than they have now.
    """
    stored = rows.dtype if stored is None else stored
    level, peaks = noise_level(working_dtype(stored)), abs(rows).max(-1)
    if jnp.issubdtype(stored, jnp.floating) and jnp.finfo(stored).bits < 32:
        level += epsilon(stored)
    lengths = peaks * root(abs2(divide(rows, peaks[..., None])).sum(-1))
    return abs((rows * basis.conj()).sum(-1)) > level * lengths


def orthonormalise(rows: Array, basis: Array | None, needed: Array | bool = True) -> Array:
    """Orthonormal rows that span what `rows`, of about unit length, add to those of `basis`.

    It only combines rows, and so keeps their small entries. Householder reflections would not.
    """

    def polish(state: tuple[Array, ...]) -> tuple[Array, ...]:
        rows, _, shift, passes = state
        rows = rows if basis is None else outside(rows, basis)
        rows, is_exact, shift = _cholesky_qr(rows, shift)
        return rows, ~is_exact & (passes < _MAX_PASSES), shift, passes + 1

    start: tuple[Array, ...] = rows, jnp.asarray(needed), _first_shift(rows), jnp.int32(1)
    return while_loop(lambda state: state[1], polish, start)[0]


def orthonormalise_at_once(rows: Array) -> Array:
    """As `orthonormalise`, but with a fixed number of passes, and with derivatives."""
    shift, identity = _first_shift(rows), np.eye(len(rows), dtype=real_dtype(rows.dtype))
    for passes in range(5):
        if passes == 2:  # what the rows still lack of unit length was only rounding
            lack = lax.stop_gradient(identity - matmul(rows, adjoint(rows)))
            random = random_rows(jnp.uint32(0), 0, rows.shape, rows.dtype)
            rows += matmul(matmul(lack, lack), random)
        rows, _, shift = _cholesky_qr(rows, shift)
    # The factors were constants. Newton's iteration finishes the work, and gives them derivatives.
    for _ in range(2):
        excess = jnp.tril(matmul(rows, adjoint(rows)) - identity) * (1 - identity / 2)
        rows -= matmul(excess, rows)
    return rows


def gram_schmidt(rows: Array, sweeps: int, unroll: bool = False) -> Array:
    """Make rows `(m, d, batch)` orthogonal, each to those before it. Their lengths stay free."""
    index = jnp.arange(len(rows))[:, None]

    def project_out(step: Array, columns: Array) -> Array:
        row = step % (len(rows) - 1)
        own = batch_last.stored(lax.dynamic_slice_in_dim(columns, row, 1, axis=1))
        shares = divide(batch_last.inner(own.conj(), columns), batch_last.fold(abs2, own))
        return columns - own * jnp.where(index > row, shares, 0)

    steps = sweeps * (len(rows) - 1)
    return repeat(steps, project_out, rows.swapaxes(0, 1), unroll).swapaxes(0, 1)


def orthonormalise_batch(rows: Array, needed: Array, by_library: bool = True) -> Array:
    """`orthonormalise` for rows `(m, d, batch)`, in the elements where it is `needed`."""
    # A library call for each matrix of a batch of small ones would cost many times its arithmetic.
    if by_library and not batch_last.unrolls(rows[0]):
        batch = each_element(orthonormalise, batch_last.to_first(rows), None, needed)
        return batch_last.from_first(batch)

    def across_the_batch() -> Array:
        orthogonal = gram_schmidt(rows, sweeps=3)
        lengths = jnp.sqrt(batch_last.squared_norms(orthogonal))
        return orthogonal / lengths[:, None]

    return batch_last.redone(needed, across_the_batch, rows)


def whitener(gram: Array, raised: bool = True) -> Array:
    """The inverse of the Cholesky factor of each of `(k, k, batch)`, with a derivative.

    If the diagonal is `raised` by a few ε, a matrix that rounding has made singular has one too.
    """
    k, real = len(gram), gram.real.dtype
    identity, places = jnp.eye(k, dtype=real)[..., None], lax.iota("int32", k)
    shift = raised * (2 + k / 2) * epsilon(real) * batch_last.diagonal(gram)
    least = lax.stop_gradient(shift) / 2 + jnp.finfo(real).tiny ** 0.5

    def eliminate(a: Array, i: Array) -> tuple[Array, None]:
        """In place: the columns that are eliminated make room for those of the inverse."""
        row, column = (lax.dynamic_index_in_dim(a, i, axis, keepdims=False) for axis in (0, 1))
        pivot = lax.dynamic_index_in_dim(row, i).real
        size = jnp.sqrt(jnp.maximum(pivot, lax.dynamic_index_in_dim(least, i)))
        here, below = places[:, None] == i, places[:, None] > i
        row, column = jnp.where(here, 1, row) / size, jnp.where(below, column, 0) / size
        return jnp.where(here[:, None], row, jnp.where(here, 0, a) - column[:, None] * row), None

    eliminated = scan(eliminate, gram + identity * shift, places)[0]
    return jnp.where((places[:, None] >= places)[..., None], eliminated, 0)
