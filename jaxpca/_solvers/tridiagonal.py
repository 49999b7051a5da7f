"""The leading eigenpairs of matrices across a batch, by tridiagonal form.

Reflections make the matrix tridiagonal, bisection finds each wanted eigenvalue, and a twisted
factorisation gives its vector. That is a fifth of the work of Jacobi rotations, with no stopping
test. Tied eigenvalues get the same vector, and such an element has not converged.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpca._base import batch_last, linalg
from jaxpca._base.control import repeat, scan
from jaxpca._base.directions import gram_schmidt
from jaxpca._base.floats import epsilon
from jaxpca._base.noise import residual_level
from jaxpca._base.numerics import adjoint, matmul
from jaxpca._data.problem import Start
from jaxpca._solvers.solver import Dense, Solver, Spectrum, checked, direct

# The two diagonals, and the way back for their eigenvectors (d, count, batch).
Reduced = tuple[Array, Array, Callable[[Array], Array]]
_HALVINGS_AT_ONCE = 9  # where loops are unrolled; more would take long to compile


def _reflection(row: Array, place: Array | int) -> tuple[Array, Array]:
    """The `u` whose `I - u uᵀ` leaves only this entry of the row, and what that entry becomes."""
    head = batch_last.stored(row[place])
    norm = jnp.sqrt(batch_last.inner(row, row))
    squared = jnp.where(norm > epsilon(row.dtype) ** 2, norm * (norm + abs(head)), jnp.inf)
    signed = jnp.copysign(norm, head)
    u = (row + jnp.where(jnp.arange(len(row))[:, None] == place, signed, 0)) / jnp.sqrt(squared)
    return batch_last.stored(u), -signed


def _reflected(a: Array, u: Array) -> Array:
    w = batch_last.inner(a, u[:, None])
    w = batch_last.stored(w - batch_last.inner(w, u) / 2 * u)
    return a - (u[:, None] * w + w[:, None] * u)


def _undo(z: Array, u: Array) -> Array:
    return z - u[:, None] * batch_last.inner(u[:, None], z)


def _reduce_in_a_loop(matrix: Array) -> Reduced:
    d = len(matrix)

    def clear_row(a: Array, j: Array) -> tuple[Array, Array]:
        row = batch_last.stored(jnp.where(jnp.arange(d)[:, None] > j, a[j], 0))
        u, _ = _reflection(row, j + 1)
        return _reflected(a, u), u

    a, reflections = scan(clear_row, matrix, jnp.arange(d - 2))

    def undo(z: Array, u: Array) -> tuple[Array, None]:
        return _undo(z, batch_last.stored(u)), None

    def restore(z: Array) -> Array:
        return scan(undo, z, reflections, reverse=True)[0]

    return batch_last.diagonal(a), a.reshape(d * d, -1)[1 :: d + 1], restore


def _reduce_unrolled(a: Array) -> Reduced:
    """Each reflection touches only the rows and columns that are left, a third on average."""
    main, off, reflections = [], [], []
    for j in range(1, len(a) - 1):
        row, rest = lax.optimization_barrier((a[0], a[1:, 1:]))
        u, entry = _reflection(row[1:], 0)
        a = _reflected(rest, u)
        main.append(row[0])
        off.append(entry)
        reflections.append(jnp.pad(u, ((j, 0), (0, 0))))
    restore = functools.partial(functools.reduce, _undo, reflections[::-1])
    # Left alone, XLA would read every one of the matrices again wherever the diagonals are used.
    diagonals = jnp.stack([*main, a[0, 0], a[1, 1]]), jnp.stack([*off, a[0, 1]])
    diagonals = lax.optimization_barrier(diagonals)
    return diagonals[0], diagonals[1], restore


def _reduce_with_library(matrix: Array) -> Reduced:
    packed, main, off, factors = linalg.tridiagonal(batch_last.to_first(matrix))

    def restore(z: Array) -> Array:
        """Together the reflections are `I - W T⁻¹ U`, with `T` the unit lower part of `U W`."""
        below = jnp.arange(len(matrix)) - jnp.arange(len(matrix) - 1)[:, None]
        u = jnp.where(below > 1, adjoint(packed)[:, :-1], below == 1)
        rows, weighted = batch_last.to_first(z).mT, adjoint(u * factors[..., None])
        shares = linalg.triangular_solve(
            matmul(u, weighted), matmul(rows, weighted), lower=True, unit_diagonal=True
        )
        return batch_last.from_first((rows - matmul(shares, u)).mT)

    return main.T, off.T, restore


def _bisect(main: Array, off: Array, count: int, unroll: bool) -> Array:
    """The `count` largest eigenvalues. As many lie above a shift as it leaves positive pivots."""
    bound = batch_last.largest(abs(main)) + 2 * batch_last.largest(abs(off))
    squares = jnp.maximum(off**2, epsilon(main.dtype) ** 4)  # never 0 / 0
    rank = jnp.arange(count, dtype=jnp.int32)[:, None]

    def halve(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        low, width = state
        middle = low + width
        pivot = main[0] - middle
        above = (pivot >= 0).astype(jnp.int32)
        for entry, square in zip(main[1:], squares, strict=True):
            pivot = (entry - middle) - square / pivot
            above += pivot >= 0
        return jnp.where(above > rank, middle, low), width / 2

    start = jnp.broadcast_to(-bound, (count, len(bound))), bound
    halvings = jnp.finfo(main.dtype).nmant + 4
    return repeat(halvings, halve, start, unroll=unroll and _HALVINGS_AT_ONCE)[0]


def _twisted_vectors(main: Array, off: Array, values: Array, unroll: bool) -> Array:
    """Eigenvectors `(d, count, batch)`, grown both ways from about their largest entry."""
    floor = epsilon(main.dtype) ** 2
    index = jnp.arange(len(main), dtype=main.dtype)[:, None, None]
    shifted = main[:, None] - values
    before, after = (jnp.pad(off, (pad, (0, 0)))[:, None] for pad in ((1, 0), (0, 1)))

    def eliminate(pivot: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        pivot = row[0] - row[1] ** 2 / pivot
        pivot = jnp.where(abs(pivot) < floor, floor, pivot)
        return pivot, pivot

    def grow(entry: Array, ratio: Array) -> tuple[Array, Array]:
        return entry * ratio, entry * ratio

    one, sweep = jnp.ones_like(values), functools.partial(scan, unroll=unroll)
    down = sweep(eliminate, one, (shifted, before))[1]
    up = sweep(eliminate, one, (shifted, after), reverse=True)[1]
    defect = -abs(down + up - shifted)
    twist = batch_last.first_true(
        defect == batch_last.largest(defect), jnp.broadcast_to(index, up.shape)
    )
    head = sweep(grow, one, jnp.where(index < twist, -after / down, 1), reverse=True)[1]
    return head * sweep(grow, one, jnp.where(index > twist, -before / up, 1))[1]


def _orthonormalise(columns: Array, unroll: bool) -> Array:
    """Of nearly orthogonal vectors `(d, count, batch)`. A dependent vector becomes zero."""
    before = batch_last.inner(columns, columns)
    columns = gram_schmidt(columns.swapaxes(0, 1), sweeps=1, unroll=unroll).swapaxes(0, 1)
    after = batch_last.inner(columns, columns)
    return columns / jnp.sqrt(jnp.where(after > before / 4, after, jnp.inf))


@dataclasses.dataclass(frozen=True)
class Tridiagonal(Solver):
    name = "tridiagonal"
    measures_residual = True
    by_library: bool = False  # which complex matrices need: XLA makes no vector code of them
    # On a GPU, each turn of a loop is several kernels, and each reads and writes whole arrays.
    unroll: bool = False

    def calls_library(self, size: int) -> bool:
        return self.by_library or size > batch_last.SHORT

    def supports(self, size: int, dtype: np.dtype) -> bool:
        return size > 2 and (dtype.kind == "f" or self.by_library)

    def __call__(self, operator: Dense, count: int, start: Start) -> Spectrum:
        matrix = operator.matrix
        if self.calls_library(len(matrix)):
            main, off, restore = _reduce_with_library(matrix)
        elif self.unroll:
            main, off, restore = _reduce_unrolled(matrix)
        else:
            main, off, restore = _reduce_in_a_loop(matrix)
        values = _bisect(main, off, count, self.unroll)
        columns = _orthonormalise(_twisted_vectors(main, off, values, self.unroll), self.unroll)
        complete = batch_last.total(batch_last.inner(columns, columns)) > count - 0.5
        found = direct(values, restore(columns).swapaxes(0, 1), complete)
        return checked(operator, found, residual_level(main.dtype))
