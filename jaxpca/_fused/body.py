"""One element's whole fit, as straight-line code. It does the first round of the engine's loop."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpca._base import noise
from jaxpca._base.batch_last import largest
from jaxpca._base.floats import epsilon, power_of_two, reciprocal
from jaxpca._base.numerics import add_up
from jaxpca._base.platforms import Platform
from jaxpca._base.signs import sign_of
from jaxpca._fused.backend import (
    Backend,
    Matrix,
    Upper,
    Vector,
    any_of,
    inverse,
    inverse_root,
    square_root,
)
from jaxpca._fused.moments import Covariance, Elimination, measure
from jaxpca._fused.rotations import Rotated, diagonalise, entry, lift_for, normalised


class Task(NamedTuple):
    d: int
    k: int
    center: bool
    scale: bool
    ddof: float
    tie_widths: bool  # give those too
    basis: bool  # give all eigenpairs too
    signed: bool  # it is given a matrix of any signs, in units of 1
    has_rows: bool  # to which deflation could go back
    platform: Platform


class Answer(NamedTuple):
    """Each field is None if it was not asked for. In a kernel it lists the shares of its rows."""

    components: Any
    variances: Any  # in units of `unit²`
    total: Any
    unit: Any
    mean: Any
    scale: Any
    n_samples: Any
    converged: Any
    sweeps: Any
    residual: Any  # NaN for a bad element
    basis_values: Any
    basis_vectors: Any
    tie_widths: Any
    unresolved: Any  # whether the element needs deflation


def shapes(task: Task) -> Answer:
    """One element's."""
    d, k = task.d, task.k
    scale, ties = (d,) if task.scale else None, (k,) if task.tie_widths else None
    values, vectors = ((d,), (d, d)) if task.basis else (None, None)
    return Answer((k, d), (k,), (), (), (d,), scale, (), (), (), (), values, vectors, ties, ())


class Setup(NamedTuple):
    """What the rotations do not need."""

    n_samples: Array
    mean: Vector
    scale: Vector
    unit: Array
    uneven: Array
    factors: Elimination | None
    squared_means: Vector  # in working units, if there are `factors`


def _describe(task: Task, moments: Covariance) -> tuple[Upper, Setup]:
    """The working covariance, whose largest entry is near 1."""
    if task.signed:
        unit = power_of_two(square_root(add_up(map(abs, moments.matrix.values()))))
        matrix = {at: a * reciprocal(unit) * reciprocal(unit) for at, a in moments.matrix.items()}
        return matrix, Setup(moments.n_samples, moments.mean, [], unit, moments.uneven, None, [])
    own = [moments.matrix[j, j] for j in range(task.d)]
    own = [jnp.where(variance < 0, 0, variance) for variance in own]  # NaN stays
    std = list(map(lax.mul, moments.unit, map(square_root, own)))
    if task.scale:
        unit, ratio = jnp.ones_like(own[0]), list(map(inverse_root, own))
    else:
        unit = power_of_two(largest(std))
        ratio = [size * reciprocal(unit) for size in moments.unit]
    ratio = [jnp.where(variance > 0, r, 0) for variance, r in zip(own, ratio, strict=True)]
    matrix = {(i, j): a * ratio[i] * ratio[j] for (i, j), a in moments.matrix.items()}
    factors = moments.factors and moments.factors.scaled(ratio)
    scale = std if task.scale else []
    means = [
        mean * reciprocal(size) * r
        for mean, size, r in zip(moments.mean, moments.unit, ratio, strict=True)
    ]
    squared_means = list(map(lax.square, means)) if factors else []
    # A variance in a column this small may underflow, which the engine's loop would flag.
    least = (jnp.finfo(unit.dtype).tiny / epsilon(unit.dtype)) ** 0.5 * jnp.maximum(unit, 1)
    is_faint = any_of((size > 0) & (size < least) for size in std)
    uneven = moments.uneven if task.scale else jnp.where(is_faint, 1, moments.uneven)
    setup = Setup(moments.n_samples, moments.mean, scale, unit, uneven, factors, squared_means)
    return matrix, setup


def _mixed(backend: Backend, share: Vector, per_column: Vector) -> Array:
    """`Σⱼ |vⱼ|² aⱼ`, given this lane's share of `v`."""
    return backend.total(add_up(map(lax.mul, map(lax.square, share), backend.share(per_column))))


def _noise_floors(
    backend: Backend, shares: Matrix, mixed: Vector, own: Vector, columns: Setup
) -> Vector:
    """Of each pair. The factors have all the digits of the rows, and the matrix has half."""
    dtype = own[0].dtype
    if not columns.factors:
        return [noise.floors_of_matrix(s, dtype) for s in mixed]
    pairs = zip(own, columns.squared_means, strict=True)
    floors = [noise.floors_of_rows(variance, mean, 1, dtype) for variance, mean in pairs]
    return [_mixed(backend, share, floors) for share in shares]


def _resolution(task: Task, values: Vector, mixed: Vector, floors: Vector, setup: Setup) -> Array:
    """The variance under which the values need deflation, or 0 if none does.

    The matrix has lost a value that is far below the variance that it mixes, and with it all that
    are as small. If that is only one, its vector is still right, being orthogonal to the others.
    Its value then comes from the factors, or is noise if there are no rows to go back to.
    """
    dtype, pairs = values[0].dtype, list(zip(values, mixed, strict=True))
    level = noise.resolution_level(dtype) if task.has_rows else noise.floors_of_matrix(1.0, dtype)
    resolution = largest([jnp.where(value < level * s, level * s, 0) for value, s in pairs])
    if task.has_rows and not setup.factors:
        return resolution
    # The value of a constant column is exactly 0, and mixes with no other.
    lost = add_up(((value < resolution) & (s > 0)).astype(dtype) for value, s in pairs)
    is_unsure = lost > 1
    if setup.factors:  # just above its floor, a value may be no more than the error of its vector
        for (value, s), floor in zip(pairs, floors, strict=True):
            is_unsure |= (value > floor) & (value < 256 * noise.rows_level(dtype) * s)
    return jnp.where(is_unsure, resolution, 0)


def _falling(items: Matrix, count: int) -> Matrix:
    """The `count` items whose first values are largest, in order. Ties keep theirs."""
    items = list(items)
    for settled in range(count):
        for i in reversed(range(settled, len(items) - 1)):
            upper, lower = items[i : i + 2]
            swapped = functools.partial(lax.select, lower[0] > upper[0])
            items[i : i + 2] = list(map(swapped, lower, upper)), list(map(swapped, upper, lower))
    return items[:count]


def _squared_residual(
    backend: Backend, rows: Matrix, value: Array, vector: Vector, share: Vector
) -> Array:
    """`‖vS - λv‖²`, from this lane's shares of the `rows` of `S` and of `v`."""
    products = (add_up(map(lax.mul, vector, column)) for column in zip(*rows, strict=True))
    parts = (product - value * a for product, a in zip(products, share, strict=True))
    return backend.total(add_up(map(lax.square, parts)))


def _conclude(
    backend: Backend, task: Task, parts: tuple[tuple[Matrix, Vector, Setup], Rotated]
) -> Answer:
    """Drop the noise, sort, orient and check."""
    ((rows, own, columns), rotated), d, k = parts, task.d, task.k
    total, shares = add_up(own), normalised(backend, rotated.vectors)
    if columns.factors:  # the matrix has lost digits that they still have
        values = list(map(columns.factors.along, shares))
    else:
        values = [rotated.matrix[j, j] * (1 / lift_for(total.dtype, 4 * d)) for j in range(d)]

    if task.signed:  # every value errs by a few ε of the largest, and none is noise
        total = backend.total(add_up(abs(a) for row in rows for a in row))
        top = largest(list(map(abs, values)))
        mixed = [4 * top] * d
    else:
        mixed = [_mixed(backend, share, own) for share in shares]
        floors = _noise_floors(backend, shares, mixed, own, columns)
        resolution = _resolution(task, values, mixed, floors, columns)
        is_noise = map(noise.is_noise, values, floors)
        values = [jnp.where(mark, 0, v) for mark, v in zip(is_noise, values, strict=True)]
    items = [[backend.once(v), s, *rest] for v, s, rest in zip(values, mixed, shares, strict=True)]
    items = _falling(items, d if task.basis else k)
    values, mixed = ([item[i] for item in items] for i in (0, 1))
    shares = [item[2:] for item in items]

    valid = total * columns.unit * columns.unit < jnp.inf
    components, squares, unresolved = [], [], [rotated.unsettled > 0, columns.uneven > 0]
    if not task.signed:
        unresolved.append((resolution > 0) & (values[k - 1] < resolution))
    for value, share in zip(values[:k], shares, strict=False):
        vector = backend.whole(share)
        sign = backend.once(jnp.where(valid, sign_of(vector), jnp.nan))
        components += [a * sign for a in share]
        squares.append(_squared_residual(backend, rows, value, vector, share))
    size = top if task.signed else values[0]
    residual = jnp.where(total == 0, 0, square_root(largest(squares)) * inverse(size))
    residual = jnp.where(valid, residual, jnp.nan)
    ties = map(functools.partial(noise.tie_widths, from_rows=False), map(abs, values[:k]), mixed)

    def or_nan(vector: Vector) -> Vector:
        return [jnp.where(valid, a, jnp.nan) for a in backend.share(vector)]

    return Answer(
        components=components,
        variances=or_nan(values[:k]),
        total=or_nan([total]),
        unit=[columns.unit],
        mean=or_nan(columns.mean),
        scale=or_nan(columns.scale) if task.scale else None,
        n_samples=[columns.n_samples],
        converged=[residual <= noise.resolution_level(total.dtype)],
        sweeps=[rotated.sweeps.astype("int32")],
        residual=[residual],
        basis_values=backend.share(values) if task.basis else None,
        basis_vectors=jax.tree.leaves(shares) if task.basis else None,
        tie_widths=backend.share(list(ties)) if task.tie_widths else None,
        unresolved=[any_of(unresolved)],
    )


def solve_covariance(backend: Backend, task: Task, read: Callable[[], Covariance]) -> Answer:
    matrix, columns = backend.fuse(lambda _: _describe(task, read()), ())
    span, lift = range(task.d), lift_for(columns.unit.dtype, 4 * task.d)
    rows = [backend.share([entry(matrix, i, j) for j in span]) for i in span]
    parts = backend.without(
        (rows, [matrix[j, j] for j in span], columns),
        lambda: diagonalise(backend, {place: a * lift for place, a in matrix.items()}, task.d),
    )
    return backend.fuse(functools.partial(_conclude, backend, task), parts)


def solve_rows(backend: Backend, task: Task) -> Answer:
    read = functools.partial(measure, backend, task.d, task.center, task.scale, task.ddof)
    return solve_covariance(backend, task, read)
