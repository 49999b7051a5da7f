"""Jacobi rotations on a Hermitian matrix whose entries are separate values.

An entry counts as zero when it is small beside its own two diagonal entries. That test, which
does not involve the largest entry, is what keeps small eigenvalues accurate relative to themselves
(Demmel and Veselić, "Jacobi's method is more accurate than QR").
"""

import functools
import itertools
from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpca._base.floats import epsilon
from jaxpca._base.numerics import abs2, add_up
from jaxpca._fused.backend import Backend, Matrix, Upper, Vector, inverse_root, square_root

# Convergence is quadratic, so this only bounds the time that a fault could take.
MAX_SWEEPS = 60


class Rotated(NamedTuple):
    matrix: Upper
    vectors: Matrix  # this lane's shares of them, and not quite of length 1
    sweeps: Array  # those that began unsettled
    unsettled: Array  # 1 or 0


def any_of(masks: Iterable[Array]) -> Array:
    return functools.reduce(lax.bitwise_or, masks)


def lift_for(dtype: np.dtype, trace: int) -> float:
    """Takes entries to near the root of the largest float, so that the smallest can be squared."""
    return 2.0 ** (jnp.finfo(dtype).maxexp // 2 - 4 - trace.bit_length())


def matters(off: Array, first: Array, second: Array) -> Array:
    """Whether `off` does in `[[first, off], [off̄, second]]`. NaN and underflow do not."""
    tiny = float(jnp.finfo(off.dtype).tiny)
    return abs2(off) > epsilon(off.dtype) ** 2 * abs(first * second) + tiny


def entry(matrix: Upper, i: int, j: int) -> Array:
    return matrix[i, j] if i <= j else matrix[j, i].conj()


def tangent_for(off: Array, first: Array, second: Array) -> Array:
    """Of the smaller rotation that zeroes `off`, or 0, so that a settled lane stays as it is.

    At a tie, rounding decides it. It comes from a division, so XLA makes no copy that differs.
    """
    half_gap = (second - first) * 0.5
    size = abs(half_gap) + square_root(half_gap * half_gap + abs2(off))
    divisor = jnp.where(half_gap < 0, -size, size)
    tangent = off / jnp.where(matters(off, first, second), divisor, jnp.inf)
    # The bound is never met. As the division's one user, it lets XLA keep a sweep in one kernel.
    return tangent if jnp.iscomplexobj(tangent) else jnp.maximum(tangent, -2)


def _rotate(cosine: Array, sine: Array, x: Vector, y: Vector) -> tuple[Vector, Vector]:
    pairs, back = list(zip(x, y, strict=True)), sine.conj()
    return [cosine * a - sine * b for a, b in pairs], [cosine * b + back * a for a, b in pairs]


def _round(backend: Backend, state: tuple[Upper, Matrix]) -> tuple[Upper, Matrix]:
    """Rotate disjoint pairs of rows, and rename them so that every round is the same code.

    The rows move round a circle, but for one that stays in the middle if their number is even.
    """
    a, v, d = dict(state[0]), list(state[1]), len(state[1])
    circle = d - 1 + d % 2
    for p in range(d // 2):
        q = circle - 1 - p if p < circle // 2 else circle
        tangent = tangent_for(a[p, q], a[p, p], a[q, q])
        cosine = backend.cosine(tangent)
        sine, moved = cosine * tangent, (tangent * a[p, q].conj()).real
        a[p, p], a[q, q], a[p, q] = a[p, p] - moved, a[q, q] + moved, jnp.zeros_like(tangent)
        v[p], v[q] = _rotate(cosine, sine, v[p], v[q])
        others = [j for j in range(d) if j not in (p, q)]
        rows = _rotate(cosine, sine, *([entry(a, i, j) for j in others] for i in (p, q)))
        for i, row in zip((p, q), rows, strict=True):
            for j, new in zip(others, row, strict=True):
                a[min(i, j), max(i, j)] = new if i < j else new.conj()
    source = [*range(1, circle), 0, *range(circle, d)]
    return {(i, j): entry(a, source[i], source[j]) for i, j in a}, [v[i] for i in source]


def _unsettled(a: Upper, d: int) -> Array:
    pairs = itertools.combinations(range(d), 2)
    found = any_of(matters(a[p, q], a[p, p], a[q, q]) for p, q in pairs)
    return lax.select(found, jnp.ones_like(a[0, 0]), jnp.zeros_like(a[0, 0]))


def diagonalise(backend: Backend, matrix: Upper, d: int) -> Rotated:
    """Of a matrix that is lifted, with a real diagonal."""
    zero, nought = jnp.zeros_like(matrix[0, 0]), jnp.zeros_like(matrix[0, d - 1])
    axes = [backend.share([nought + float(i == j) for j in range(d)]) for i in range(d)]
    if d == 1:
        return Rotated(matrix, axes, zero, zero)

    def sweep(state: Rotated) -> Rotated:
        a, v = backend.repeat(d - 1 + d % 2, functools.partial(_round, backend), state[:2])
        return Rotated(a, v, state.sweeps + state.unsettled, _unsettled(a, d))

    def is_going(state: Rotated) -> Array:
        return (state.unsettled > 0) & (state.sweeps < MAX_SWEEPS)

    return backend.until(is_going, sweep, Rotated(matrix, axes, zero, zero + 1))


def normalised(backend: Backend, shares: Matrix) -> Matrix:
    factors = [inverse_root(backend.total(add_up(map(abs2, share)))) for share in shares]
    return [[a * factor for a in share] for share, factor in zip(shares, factors, strict=True)]
