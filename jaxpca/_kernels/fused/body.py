"""One member's whole fit, as straight-line code. It answers as the engine's careful stage does."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpca._base.floats import power_of_two, reciprocal
from jaxpca._base.numerics import add_up
from jaxpca._kernels import floors
from jaxpca._kernels.fused.harness import (
    Harness,
    Matrix,
    Upper,
    Vector,
    any_of,
    inverse,
    inverse_root,
    largest,
    square_root,
)
from jaxpca._kernels.fused.moments import Factors, Moments, measure
from jaxpca._kernels.fused.rotations import Turned, diagonalise, entry, lift_for, normalised


class Task(NamedTuple):
    d: int
    k: int
    center: bool
    scale: bool
    ddof: float
    differentiated: bool  # give `tie_widths`
    want_basis: bool  # give all eigenpairs too
    signed: bool  # it is given a matrix of any signs, in units of 1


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
    residual: Any  # NaN for a bad member
    basis_values: Any
    basis_vectors: Any
    tie_widths: Any
    suspect: Any  # whether the member needs repair


def shapes(task: Task) -> Answer:
    """One member's."""
    d, k = task.d, task.k
    scale, ties = (d,) if task.scale else None, (k,) if task.differentiated else None
    values, vectors = ((d,), (d, d)) if task.want_basis else (None, None)
    return Answer((k, d), (k,), (), (), (d,), scale, (), (), (), (), values, vectors, ties, ())


class Columns(NamedTuple):
    """What the rotations do not need."""

    n_samples: Array
    mean: Vector
    scale: Vector
    unit: Array
    uneven: Array
    factors: Factors | None


def _describe(task: Task, moments: Moments) -> tuple[Upper, Columns]:
    """The working covariance, whose largest entry is near 1."""
    if task.signed:
        unit = power_of_two(square_root(add_up(map(abs, moments.matrix.values()))))
        matrix = {at: a * reciprocal(unit) * reciprocal(unit) for at, a in moments.matrix.items()}
        return matrix, Columns(moments.n_samples, moments.mean, [], unit, moments.uneven, None)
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
    return matrix, Columns(moments.n_samples, moments.mean, scale, unit, moments.uneven, factors)


def _crowding(harness: Harness, rows: Matrix, own: Vector) -> Array:
    """As in `floors.formed_floor`."""
    factors = [jnp.where(variance > 0, inverse_root(variance), 0) for variance in own]
    mine = harness.share(factors)
    squares = (
        lax.square(a * across * down)
        for row, down in zip(rows, factors, strict=True)
        for a, across in zip(row, mine, strict=True)
    )
    return harness.total(add_up(squares)) * (1 / len(own))


def _denoised(
    harness: Harness, values: Vector, shares: Matrix, own: Vector, crowding: Array, top: Array
) -> Matrix:
    """For each pair: its value, or 0 if that is noise, its natural size, and its vector."""
    least = -largest(jnp.where(variance > 0, -variance, -1) for variance in own)
    sizes, items = harness.share([lax.max(variance, least) for variance in own]), []
    for value, share in zip(values, shares, strict=True):
        natural = harness.total(add_up(map(lax.mul, map(lax.square, share), sizes)))
        floor = floors.relative_floor(lax.min(natural * crowding, top))
        items.append([harness.once(jnp.where(value > floor, value, 0)), natural, *share])
    return items


def _falling(items: Matrix, count: int) -> Matrix:
    """The `count` items whose first values are largest, in order. Ties keep theirs."""
    items = list(items)
    for settled in range(count):
        for i in reversed(range(settled, len(items) - 1)):
            upper, lower = items[i : i + 2]
            swapped = functools.partial(lax.select, lower[0] > upper[0])
            items[i : i + 2] = list(map(swapped, lower, upper)), list(map(swapped, upper, lower))
    return items[:count]


def _sign(vector: Vector) -> Array:
    """Of the largest entry; at a tie, of the first."""
    sizes = list(map(lax.square, vector))
    bar, pivot = largest(sizes) * (1 - floors.sign_tie_level(sizes[0].dtype)), vector[-1]
    for size, a in reversed(list(zip(sizes, vector[:-1], strict=False))):
        pivot = lax.select(size >= bar, a, pivot)
    return jnp.where(pivot < 0, -1, jnp.ones_like(pivot))


def _squared_residual(
    harness: Harness, rows: Matrix, value: Array, vector: Vector, share: Vector
) -> Array:
    """`‖vS - λv‖²`, from this lane's shares of the `rows` of `S` and of `v`."""
    products = (add_up(map(lax.mul, vector, column)) for column in zip(*rows, strict=True))
    parts = (product - value * a for product, a in zip(products, share, strict=True))
    return harness.total(add_up(map(lax.square, parts)))


def _conclude(
    harness: Harness, task: Task, parts: tuple[tuple[Matrix, Vector, Columns], Turned]
) -> Answer:
    """Drop the noise, sort, orient and check."""
    ((rows, own, columns), turned), d, k = parts, task.d, task.k
    total, shares = add_up(own), normalised(harness, turned.vectors)
    if columns.factors:  # the matrix has lost digits that they still have
        values = list(map(columns.factors.along, shares))
    else:
        values = [turned.matrix[j, j] * (1 / lift_for(total.dtype, 4 * d)) for j in range(d)]

    if task.signed:  # every value errs by roundings of the largest, and none is noise
        total = harness.total(add_up(abs(a) for row in rows for a in row))
        top = largest(map(abs, values))
        items = [
            [harness.once(v), 4 * top, *share] for v, share in zip(values, shares, strict=True)
        ]
    else:
        crowding, top = _crowding(harness, rows, own), largest(values)
        items = _denoised(harness, values, shares, own, crowding, top)
    items = _falling(items, d if task.want_basis else k)
    values, naturals = ([item[i] for item in items] for i in (0, 1))
    shares = [item[2:] for item in items]

    valid = total * columns.unit * columns.unit < jnp.inf
    components, squares, doubts = [], [], [turned.unsettled > 0, columns.uneven > 0]
    for value, natural, share in zip(values[:k], naturals, shares, strict=False):
        vector = harness.whole(share)
        sign = harness.once(jnp.where(valid, _sign(vector), jnp.nan))
        components += [a * sign for a in share]
        squares.append(_squared_residual(harness, rows, value, vector, share))
        if not (columns.factors or task.signed):
            cancelled = lax.min(natural * crowding, top)
            doubts.append((value > 0) & (value < floors.doubt_level(value.dtype) * cancelled))
    size = top if task.signed else values[0]
    residual = jnp.where(total == 0, 0, square_root(largest(squares)) * inverse(size))
    residual = jnp.where(valid, residual, jnp.nan)
    ties = map(functools.partial(floors.tie_widths, by_scores=None), map(abs, values[:k]), naturals)

    def or_nan(vector: Vector) -> Vector:
        return [jnp.where(valid, a, jnp.nan) for a in harness.share(vector)]

    return Answer(
        components=components,
        variances=or_nan(values[:k]),
        total=or_nan([total]),
        unit=[columns.unit],
        mean=or_nan(columns.mean),
        scale=or_nan(columns.scale) if task.scale else None,
        n_samples=[columns.n_samples],
        converged=[residual <= floors.doubt_level(total.dtype)],
        sweeps=[turned.sweeps.astype("int32")],
        residual=[residual],
        basis_values=harness.share(values) if task.want_basis else None,
        basis_vectors=jax.tree.leaves(shares) if task.want_basis else None,
        tie_widths=harness.share(list(ties)) if task.differentiated else None,
        suspect=[any_of(doubts)],
    )


def fit_moments(harness: Harness, task: Task, read: Callable[[], Moments]) -> Answer:
    matrix, columns = harness.fuse(lambda _: _describe(task, read()), ())
    span, lift = range(task.d), lift_for(columns.unit.dtype, 4 * task.d)
    rows = [harness.share([entry(matrix, i, j) for j in span]) for i in span]
    parts = harness.without(
        (rows, [matrix[j, j] for j in span], columns),
        lambda: diagonalise(harness, {place: a * lift for place, a in matrix.items()}, task.d),
    )
    return harness.fuse(functools.partial(_conclude, harness, task), parts)


def fit_rows(harness: Harness, task: Task) -> Answer:
    read = functools.partial(measure, harness, task.d, task.center, task.scale, task.ddof)
    return fit_moments(harness, task, read)
