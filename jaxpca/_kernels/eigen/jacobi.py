"""Jacobi rotations across the lanes of a batch, run to convergence.

An entry counts as zero when it is small beside its own two diagonal entries. That test, which
does not involve the largest entry, is what keeps small eigenvalues accurate relative to themselves
(Demmel and Veselić, "Jacobi's method is more accurate than QR").
"""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpca._base import lanes
from jaxpca._base.control import repeat, while_loop
from jaxpca._base.floats import epsilon
from jaxpca._base.numerics import abs2
from jaxpca._kernels.eigen.solver import Operator, Solver, Spectrum, Start, direct

# Up to this size the entries are separate arrays and a sweep is written out rotation by rotation.
UNROLLED_SIZE = 4
# Convergence is quadratic, so this only bounds the time that a fault could take.
_MAX_SWEEPS = 60

Entries = dict[tuple[int, int], Array]


def _negligible(off: Array, first: Array, second: Array) -> Array:
    return abs2(off) <= epsilon(off.dtype) ** 2 * abs(first * second)


def _tangent(off: Array, first: Array, second: Array) -> Array:
    """The tangent of the smaller rotation that zeroes `off` in `[[first, off], [off̄, second]]`."""
    half_gap = (second - first) / 2
    divisor = half_gap + jnp.where(half_gap < 0, -1, 1) * jnp.sqrt(half_gap**2 + abs2(off))
    return off / jnp.where(_negligible(off, first, second), jnp.inf, divisor)


def _sweep_until_settled(sweep: Callable[..., tuple], a: Any, v: Any, unsettled: Array) -> tuple:
    """The matrix, the vectors, each lane's sweeps, and the lanes that are still unsettled."""

    def step(state: tuple) -> tuple:
        a, v, unsettled = sweep(*state[:2])
        return a, v, state[2] + state[3], unsettled

    start = a, v, jnp.zeros(unsettled.shape, jnp.int32), unsettled
    return while_loop(lambda state: lanes.in_any(state[3] & (state[2] < _MAX_SWEEPS)), step, start)


def _unrolled(matrix: Array) -> tuple[Array, Array, Array, Array]:
    d = len(matrix)
    pairs = list(itertools.combinations(range(d), 2))
    if not pairs:  # XLA crashes on a loop that changes nothing
        none = jnp.zeros(matrix.shape[-1], bool)
        return matrix[0].real, jnp.ones_like(matrix), none.astype(jnp.int32), none

    def unsettled(a: Entries) -> Array:
        masks = [~_negligible(a[p, q], a[p, p], a[q, q]) for p, q in pairs]
        return jax.tree.reduce(jnp.logical_or, masks)

    def sweep(a: Entries, v: list[Array]) -> tuple[Entries, list[Array], Array]:
        a, v = dict(a), list(v)

        def read(i: int, j: int) -> Array:
            return a[i, j] if i <= j else a[j, i].conj()

        for p, q in pairs:
            tangent = _tangent(a[p, q], a[p, p], a[q, q])
            cosine = 1 / jnp.sqrt(1 + abs2(tangent))
            moved = (tangent * a[p, q].conj()).real
            a[p, p], a[q, q], a[p, q] = a[p, p] - moved, a[q, q] + moved, jnp.zeros_like(tangent)
            v[p], v[q] = cosine * (v[p] - tangent * v[q]), cosine * (v[q] + tangent.conj() * v[p])
            for j in range(d):
                if j not in (p, q):
                    ap, aq = read(p, j), read(q, j)
                    for i, new in ((p, ap - tangent * aq), (q, aq + tangent.conj() * ap)):
                        a[min(i, j), max(i, j)] = cosine * (new if i < j else new.conj())
        return a, v, unsettled(a)

    a = {(i, i): matrix[i, i].real for i in range(d)} | {pair: matrix[pair] for pair in pairs}
    v = [jnp.broadcast_to(row[:, None], matrix[0].shape) for row in np.eye(d, dtype=matrix.dtype)]
    a, v, sweeps, left = _sweep_until_settled(sweep, a, v, unsettled(a))
    return jnp.stack([a[i, i] for i in range(d)]), jnp.stack(v), sweeps, left


def _round_robin(matrix: Array) -> tuple[Array, Array, Array, Array]:
    """Brent and Luk's order: each row turns with the one half way round, and then all move on.

    Every round is the same, so all indices are constants, and XLA makes vector code of it.
    """
    size, half = len(matrix), (len(matrix) + 1) // 2
    d, index = 2 * half, np.arange(2 * half)
    source = np.r_[0, half, 1 : half - 1, half + 1 : d, half - 1]  # the row that each place gets
    partner, pair, leads = (source + half) % d, source % half, (source < half)[:, None]
    same, paired = ((a[:, None] == source)[..., None] for a in (source, partner))

    def rotate(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, v = state
        own, off = lanes.diagonal(a), a.reshape(d * d, -1)[half :: d + 1][:half]
        tangent = _tangent(off, own[:half], own[half:])
        moved = (tangent * off.conj()).real[pair]
        own = lanes.stored(own[source] - jnp.where(leads, moved, -moved))
        # By the half angle, as the cosine of a small angle rounds to 1 and would stretch the rows.
        tangent = jnp.where(leads, tangent[pair], -tangent[pair].conj())
        halved = tangent / (1 + jnp.sqrt(1 + abs2(tangent)))
        sine = 2 * halved / (1 + abs2(halved))
        versine = (sine * halved.conj()).real

        def turn(rows: Array) -> Array:
            return rows[source] - (sine[:, None] * rows[partner] + versine[:, None] * rows[source])

        a = lanes.stored(turn(a))
        a = a[:, source] - (sine.conj() * a[:, partner] + versine * a[:, source])
        return jnp.where(same, own, jnp.where(paired, 0, a)), turn(v)

    def unsettled(a: Array) -> Array:
        own, lower = lanes.diagonal(a), (index[:, None] >= index)[..., None]
        return ~(_negligible(a, own[:, None], own) | lower).all((0, 1))

    def sweep(a: Array, v: Array) -> tuple[Array, Array, Array]:
        a, v = repeat(d - 1, rotate, (a, v))
        return a, v, unsettled(a)

    a = jnp.pad(matrix, ((0, d - size), (0, d - size), (0, 0)))
    v = jnp.broadcast_to(jnp.eye(d, size, dtype=a.dtype)[..., None], (d, *matrix.shape[1:]))
    a, v, sweeps, left = _sweep_until_settled(sweep, a, v, jnp.ones(a.shape[-1], bool))
    v = v[:size] / jnp.sqrt(lanes.squared_norms(v[:size]))[:, None]
    return lanes.diagonal(a)[:size], v, sweeps, left


@dataclasses.dataclass(frozen=True)
class Jacobi(Solver):
    name = "jacobi"
    relative = True
    trace: int  # about the most that it can be: for a Gram matrix, far more than its size

    def calls_library(self, size: int) -> bool:
        return False

    def __call__(self, operator: Operator, count: int, start: Start) -> Spectrum:
        matrix = operator.matrix
        # The rotations square entries. Lifting them to near the root of the largest float lets the
        # smallest be squared too.
        lift = 2.0 ** (jnp.finfo(matrix.dtype).maxexp // 2 - 4 - self.trace.bit_length())
        solve = _unrolled if len(matrix) <= UNROLLED_SIZE else _round_robin
        values, vectors, sweeps, left = solve(matrix * lift)
        return direct(values / lift, vectors, ~left)._replace(steps=sweeps)
