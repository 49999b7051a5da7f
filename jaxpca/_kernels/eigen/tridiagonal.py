"""The leading eigenpairs of matrices across the lanes of a batch, by tridiagonal form.

Reflections make the matrix tridiagonal, bisection finds each wanted eigenvalue, and a twisted
factorisation gives its vector. That is a fifth of the work of Jacobi rotations, with no stopping
test. Tied eigenvalues get the same vector, and such a member has not converged.
"""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpca._base import lanes, linalg
from jaxpca._base.control import repeat, scan
from jaxpca._base.floats import epsilon
from jaxpca._base.numerics import adjoint, divide, matmul
from jaxpca._kernels.eigen.solver import Operator, Solver, Spectrum, Start, checked, direct
from jaxpca._kernels.floors import residual_level

# The two diagonals, and the way back for their eigenvectors (d, count, lanes).
Reduced = tuple[Array, Array, Callable[[Array], Array]]


def _reduce(matrix: Array) -> Reduced:
    """By reflections `I - u uᵀ`, one for each row."""
    d = len(matrix)
    index = jnp.arange(d)[:, None]

    def reflect(a: Array, j: Array) -> tuple[Array, Array]:
        row = lanes.stored(jnp.where(index > j, a[j], 0))
        head = lanes.stored(row[j + 1])
        norm = jnp.sqrt(lanes.inner(row, row))
        squared = jnp.where(norm > epsilon(a.dtype) ** 2, norm * (norm + abs(head)), jnp.inf)
        u = (row + jnp.where(index == j + 1, jnp.copysign(norm, head), 0)) / jnp.sqrt(squared)
        u = lanes.stored(u)
        w = lanes.inner(a, u[:, None])
        w = lanes.stored(w - lanes.inner(w, u) / 2 * u)
        return a - (u[:, None] * w + w[:, None] * u), u

    def undo(z: Array, u: Array) -> tuple[Array, None]:
        u = lanes.stored(u)
        return z - u[:, None] * lanes.inner(u[:, None], z), None

    a, reflections = scan(reflect, matrix, jnp.arange(d - 2))
    main, off = lanes.diagonal(a), a.reshape(d * d, -1)[1 :: d + 1]
    return main, off, lambda z: scan(undo, z, reflections, reverse=True)[0]


def _reduce_with_library(matrix: Array) -> Reduced:
    packed, main, off, factors = linalg.tridiagonal(lanes.from_lanes(matrix))

    def restore(z: Array) -> Array:
        """Together the reflections are `I - W T⁻¹ U`, with `T` the unit lower part of `U W`."""
        below = jnp.arange(len(matrix)) - jnp.arange(len(matrix) - 1)[:, None]
        u = jnp.where(below > 1, adjoint(packed)[:, :-1], below == 1)
        rows, weighted = lanes.from_lanes(z).mT, adjoint(u * factors[..., None])
        shares = linalg.triangular_solve(
            matmul(u, weighted), matmul(rows, weighted), lower=True, unit_diagonal=True
        )
        return lanes.to_lanes((rows - matmul(shares, u)).mT)

    return main.T, off.T, restore


def _bisect(main: Array, off: Array, count: int) -> Array:
    """The `count` largest eigenvalues. As many lie above a shift as it leaves positive pivots."""
    bound = lanes.largest(abs(main)) + 2 * lanes.largest(abs(off))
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
    return repeat(jnp.finfo(main.dtype).nmant + 4, halve, start)[0]


def _twisted_vectors(main: Array, off: Array, values: Array) -> Array:
    """Eigenvectors `(d, count, lanes)`, grown both ways from about their largest entry."""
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

    one = jnp.ones_like(values)
    down = scan(eliminate, one, (shifted, before))[1]
    up = scan(eliminate, one, (shifted, after), reverse=True)[1]
    defect = -abs(down + up - shifted)
    twist = lanes.first_true(defect == lanes.largest(defect), jnp.broadcast_to(index, up.shape))
    head = scan(grow, one, jnp.where(index < twist, -after / down, 1), reverse=True)[1]
    return head * scan(grow, one, jnp.where(index > twist, -before / up, 1))[1]


def _orthonormalise(columns: Array) -> Array:
    """Gram-Schmidt on nearly orthogonal `(d, count, lanes)`. A dependent vector becomes zero."""
    index = jnp.arange(columns.shape[1])[:, None]

    def project_out(j: Array, z: Array) -> Array:
        own = lanes.stored(lax.dynamic_slice_in_dim(z, j, 1, axis=1))
        return z - own * jnp.where(index > j, divide(lanes.inner(own, z), lanes.inner(own, own)), 0)

    before = lanes.inner(columns, columns)
    columns = repeat(columns.shape[1] - 1, project_out, columns)
    after = lanes.inner(columns, columns)
    return columns / jnp.sqrt(jnp.where(after > before / 4, after, jnp.inf))


@dataclasses.dataclass(frozen=True)
class Tridiagonal(Solver):
    name = "tridiagonal"
    by_library: bool = False  # which complex matrices need: XLA makes no vector code of them

    def calls_library(self, size: int) -> bool:
        return self.by_library or size > lanes.SHORT

    def supports(self, size: int, dtype: np.dtype) -> bool:
        return size > 2 and (dtype.kind == "f" or self.by_library)

    def __call__(self, operator: Operator, count: int, start: Start) -> Spectrum:
        matrix = operator.matrix
        reduce = _reduce_with_library if self.calls_library(len(matrix)) else _reduce
        main, off, restore = reduce(matrix)
        values = _bisect(main, off, count)
        columns = _orthonormalise(_twisted_vectors(main, off, values))
        complete = lanes.total(lanes.inner(columns, columns)) > count - 0.5
        found = direct(values, restore(columns).swapaxes(0, 1), complete)
        return checked(operator, found, residual_level(main.dtype))
