"""Jacobi rotations across a batch, run to convergence."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpca._base import batch_last
from jaxpca._base.control import repeat, while_loop
from jaxpca._base.numerics import abs2
from jaxpca._data.problem import Start
from jaxpca._fused import xla
from jaxpca._fused.body import upper_triangle
from jaxpca._fused.rotations import MAX_SWEEPS, diagonalise, lift_for, matters, tangent_for
from jaxpca._solvers.solver import Dense, Solver, Spectrum, direct

Rotated = tuple[Array, Array, Array, Array]  # values, vectors, sweeps, and the unsettled elements


def _by_entry(matrix: Array) -> Rotated:
    d = len(matrix)
    upper = {(i, j): matrix[i, j].real if i == j else matrix[i, j] for i, j in upper_triangle(d)}
    a, v, sweeps, left = diagonalise(xla.Plain(), upper, d)
    vectors = jnp.stack([jnp.stack(row) for row in v]).astype(matrix.dtype)
    return jnp.stack([a[i, i] for i in range(d)]), vectors, sweeps.astype(jnp.int32), left > 0


def _round_robin(matrix: Array) -> Rotated:
    """Brent and Luk's order: each row is rotated with the one half way round, and then all move on.

    Every round is the same, so all indices are constants, and XLA makes vector code of it.
    """
    size, half = len(matrix), (len(matrix) + 1) // 2
    d, index = 2 * half, np.arange(2 * half)
    source = np.r_[0, half, 1 : half - 1, half + 1 : d, half - 1]  # the row that each place gets
    partner, pair, leads = (source + half) % d, source % half, (source < half)[:, None]
    same, paired = ((a[:, None] == source)[..., None] for a in (source, partner))

    def rotate(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, v = state
        own, off = batch_last.diagonal(a), a.reshape(d * d, -1)[half :: d + 1][:half]
        tangent = tangent_for(off, own[:half], own[half:])
        moved = (tangent * off.conj()).real[pair]
        own = batch_last.stored(own[source] - jnp.where(leads, moved, -moved))
        # By the half angle, as the cosine of a small angle rounds to 1 and would stretch the rows.
        tangent = jnp.where(leads, tangent[pair], -tangent[pair].conj())
        halved = tangent / (1 + jnp.sqrt(1 + abs2(tangent)))
        sine = 2 * halved / (1 + abs2(halved))
        versine = (sine * halved.conj()).real

        def rotated(rows: Array) -> Array:
            return rows[source] - (sine[:, None] * rows[partner] + versine[:, None] * rows[source])

        a = batch_last.stored(rotated(a))
        a = a[:, source] - (sine.conj() * a[:, partner] + versine * a[:, source])
        return jnp.where(same, own, jnp.where(paired, 0, a)), rotated(v)

    def sweep(state: Rotated) -> Rotated:
        a, v = repeat(d - 1, rotate, state[:2])
        own, upper = batch_last.diagonal(a), (index[:, None] < index)[..., None]
        return a, v, state[2] + state[3], (matters(a, own[:, None], own) & upper).any((0, 1))

    a = jnp.pad(matrix, ((0, d - size), (0, d - size), (0, 0)))
    v = jnp.broadcast_to(jnp.eye(d, size, dtype=a.dtype)[..., None], (d, *matrix.shape[1:]))
    start = a, v, jnp.zeros(a.shape[-1], jnp.int32), jnp.ones(a.shape[-1], bool)
    a, v, *rest = while_loop(lambda s: batch_last.in_any(s[3] & (s[2] < MAX_SWEEPS)), sweep, start)
    return batch_last.diagonal(a)[:size], v[:size], rest[0], rest[1]


@dataclasses.dataclass(frozen=True)
class Jacobi(Solver):
    name = "jacobi"
    relative = True
    trace: int  # about the most that it can be: for a Gram matrix, far more than its size

    def calls_library(self, size: int) -> bool:
        return False

    def __call__(self, operator: Dense, count: int, start: Start) -> Spectrum:
        matrix = operator.matrix
        lift = lift_for(matrix.dtype, self.trace)
        if len(matrix) <= xla.MAX_COLUMNS:
            values, vectors, sweeps, left = _by_entry(matrix * lift)
        else:
            values, vectors, sweeps, left = _round_robin(matrix * lift)
        values, vectors = batch_last.falling(values, vectors, count)
        vectors /= jnp.sqrt(batch_last.squared_norms(vectors))[:, None]
        return direct(values / lift, vectors, ~left)._replace(steps=sweeps)
