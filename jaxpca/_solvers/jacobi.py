"""Jacobi rotations across the lanes of a batch, run to convergence.

An entry counts as zero when it is small beside its own two diagonal entries. That test, which
does not involve the largest entry, is what keeps small eigenvalues accurate relative to themselves.
"""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpca import _lanes as lanes
from jaxpca._control import scan, while_loop
from jaxpca._numerics import abs2, epsilon, power_of_two

# Up to this size the entries are separate arrays and a sweep is written out rotation by rotation.
UNROLLED_SIZE = 4
# Convergence is quadratic, so this only bounds the time that a fault could take.
_MAX_SWEEPS = 60

Entries = dict[tuple[int, int], Array]
Sweeping = tuple[Entries, list[Array], Array, Array]  # matrix, vectors, sweeps, unsettled lanes


def _negligible(off: Array, first: Array, second: Array) -> Array:
    return abs2(off) <= epsilon(off.dtype) ** 2 * abs(first * second)


def _tangent(off: Array, first: Array, second: Array, sign_at_tie: Array | int = 1) -> Array:
    """The tangent of the smaller rotation that zeroes `off` in `[[first, off], [off̄, second]]`."""
    half_gap = (second - first) / 2
    sign = jnp.where(half_gap == 0, sign_at_tie, jnp.sign(half_gap))
    divisor = half_gap + sign * jnp.sqrt(half_gap**2 + abs2(off))
    return off / jnp.where(_negligible(off, first, second), jnp.inf, divisor)


def _unrolled(matrix: Array) -> tuple[Array, Array, Array]:
    d = len(matrix)
    pairs = list(itertools.combinations(range(d), 2))

    def unsettled(a: Entries) -> Array:
        masks = [~_negligible(a[p, q], a[p, p], a[q, q]) for p, q in pairs]
        return jax.tree.reduce(jnp.logical_or, masks)

    def sweep(state: Sweeping) -> Sweeping:
        a, v, sweeps = dict(state[0]), list(state[1]), state[2] + state[3]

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
        return a, v, sweeps, unsettled(a)

    a = {(i, i): matrix[i, i].real for i in range(d)} | {pair: matrix[pair] for pair in pairs}
    v = [jnp.broadcast_to(row[:, None], matrix[0].shape) for row in np.eye(d, dtype=matrix.dtype)]
    sweeps = jnp.zeros(matrix.shape[-1], jnp.int32)
    if pairs:
        a, v, sweeps, _ = while_loop(
            lambda state: (state[3] & (state[2] < _MAX_SWEEPS)).any(),
            sweep,
            (a, v, sweeps, unsettled(a)),
        )
    return jnp.stack([a[i, i] for i in range(d)]), jnp.stack(v), sweeps


def _round_robin(matrix: Array) -> tuple[Array, Array, Array]:
    """In round `r`, `i` turns with `(r - i) mod d`: disjoint pairs that cover all in `d` rounds."""
    d = len(matrix)
    index = jnp.arange(d, dtype=jnp.int32)
    same = (index[:, None] == index)[..., None]

    def rotate(state: tuple[Array, Array], round_: Array) -> tuple[tuple[Array, Array], None]:
        a, v = state
        partner = (round_ - index) % d
        leads, idle = (index < partner)[:, None], (index == partner)[:, None]
        own = lanes.diagonal(a)
        upper = a[jnp.minimum(index, partner), jnp.maximum(index, partner)]
        off = jnp.where(idle, 0, jnp.where(leads, upper, upper.conj()))
        tangent = _tangent(off, own, own[partner], jnp.where(leads, 1, -1))
        secant = jnp.sqrt(1 + abs2(tangent))
        sine = (tangent / secant)[:, None]
        # 1 - cosine, because the cosine of a small angle rounds to 1 and would stretch the rows.
        versine = (abs2(tangent) / (secant * (1 + secant)))[:, None]

        def turn(rows: Array) -> Array:
            return rows - (sine * rows[partner] + versine * rows)

        a = turn(turn(a).swapaxes(0, 1).conj())
        a = jnp.where((partner[:, None] == index)[..., None], 0, a)
        return (jnp.where(same, own - (tangent * off.conj()).real, a), turn(v)), None

    def unsettled(a: Array) -> Array:
        own = lanes.diagonal(a)
        return ~(same | _negligible(a, own[:, None], own)).all((0, 1))

    def sweep(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        (a, v), _ = scan(rotate, state[:2], index)
        return a, v, state[2] + state[3], unsettled(a)

    identity = jnp.broadcast_to(same, matrix.shape).astype(matrix.dtype)
    a, v, sweeps, _ = while_loop(
        lambda state: (state[3] & (state[2] < _MAX_SWEEPS)).any(),
        sweep,
        (matrix, identity, jnp.zeros(matrix.shape[-1], jnp.int32), unsettled(matrix)),
    )
    return lanes.diagonal(a), v / jnp.sqrt(lanes.squared_norms(v))[:, None], sweeps


@jax.jit
def jacobi(matrix: Array) -> tuple[Array, Array, Array]:
    """All eigenpairs of `(d, d, lanes)`, unordered, and the sweeps that each lane took."""
    # The rotations square entries. Lifting the largest to the root of the largest float lets the
    # smallest be squared too.
    ceiling = 2.0 ** (math.floor(math.log2(jnp.finfo(matrix.dtype).max)) // 2 - 4)
    lift = ceiling / power_of_two(lanes.fold(abs, lanes.diagonal(matrix)))
    solve = _unrolled if len(matrix) <= UNROLLED_SIZE else _round_robin
    values, vectors, sweeps = solve(matrix * lift)
    return values / lift, vectors, sweeps
