"""One element's whole fit, as straight-line code. It does the first round of the engine's loop."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpca._base import noise
from jaxpca._base.batch_last import largest
from jaxpca._base.floats import epsilon, power_of_two, reciprocal
from jaxpca._base.numerics import add_up
from jaxpca._base.results import Info
from jaxpca._base.signs import sign_of
from jaxpca._data.dense import GUESS_TOLERANCE, safe_range
from jaxpca._data.problem import Basis, Decomposition, Options, Signs, answer_like
from jaxpca._fused.backend import Backend, Matrix, Upper, Vector, inverse, inverse_root, square_root
from jaxpca._fused.rotations import Rotated, any_of, diagonalise, entry, lift_for, normalised

# Thin planes are ordinary among so few columns, and get a pass of their own. With more columns,
# that is left to the deflation of the elements that need it.
FACTORED_UP_TO = 4
# In a kernel, each array of the answer is a list, with the shares of its rows.
Answer = tuple[Decomposition, Any]  # with whether the element needs deflation


class Elimination(NamedTuple):
    """A matrix as `Uᵀ middle U`, with an upper triangular `U` that leaves little to cancel."""

    upper: Upper
    middle: Upper

    def scaled(self, ratio: Vector) -> "Elimination":
        return self._replace(upper={(i, j): a * ratio[j] for (i, j), a in self.upper.items()})

    def along(self, vector: Vector) -> Array:
        """`v S vᵀ`, as accurate as the variance of the scores."""
        d = len(vector)
        u = [add_up(self.upper[i, j] * vector[j] for j in range(i, d)) for i in range(d)]
        return add_up(u[i] * u[j] * (a if i == j else a + a) for (i, j), a in self.middle.items())


class Covariance(NamedTuple):
    """The covariance is `unit[i] * matrix[i, j] * unit[j]`."""

    n_samples: Array
    mean: Vector
    unit: Vector
    matrix: Upper
    uneven: Array  # 1 where the matrix may be inaccurate, as with very uneven weights
    factors: Elimination | None = None  # of the matrix, from the rows


def upper_triangle(d: int) -> list[tuple[int, int]]:
    return list(itertools.combinations_with_replacement(range(d), 2))


def _counted(x: Vector, weight: Array | None, otherwise: float = 0) -> Vector:
    return x if weight is None else [jnp.where(weight == 0, otherwise, a) for a in x]


def _weighted(x: Vector, weight: Array | None, scale: Array | None = None) -> Vector:
    if weight is None:
        return x
    weight = weight if scale is None else weight * scale
    return [a * weight for a in x]


def _survey(backend: Backend, d: int) -> tuple[Array, Vector, Vector, Vector]:
    """The count, and each column's sum, least entry and greatest."""

    def term(x: Vector, weight: Array | None) -> Vector:
        sums = _weighted(_counted(x, weight), weight)
        ends = *_counted(x, weight, np.inf), *_counted(x, weight, -np.inf)
        return [*sums, *ends, jnp.ones_like(x[0]) if weight is None else weight]

    *found, count = backend.fold(term, [lax.add] * d + [lax.min] * d + [lax.max] * d + [lax.add])
    return count, found[:d], found[d : 2 * d], found[2 * d :]


def _elimination(matrix: Upper, d: int) -> Upper:
    """The multiples of earlier columns in each later one. A pivot that is noise has none."""
    left, steps = dict(matrix), {}
    for i in range(d):
        sound = left[i, i] > noise.floors_of_matrix(matrix[i, i], matrix[i, i].dtype)
        for j in range(i + 1, d):
            steps[i, j] = jnp.where(sound, left[i, j] * inverse(left[i, i]), 0)
            for m in range(j, d):
                left[j, m] -= steps[i, j] * left[i, m]
    return steps


def _measure(backend: Backend, d: int, options: Options) -> Covariance:
    """In two passes over the rows, and a third for the factors."""
    center, ddof = options.center, options.ddof
    count, sums, least, most = _survey(backend, d)
    if center:  # between the ends, which makes a constant column exactly 0
        rough = [total * inverse(count) for total in sums]
        origin = [
            backend.once(jnp.where(mean > low, lax.min(mean, high), low))
            for mean, low, high in zip(rough, least, most, strict=True)
        ]
    else:
        origin = [jnp.zeros_like(count)] * d
    reach = [lax.max(high - o, o - low) for o, low, high in zip(origin, least, most, strict=True)]
    unit = [power_of_two(size) for size in reach]
    scale_factor = [reciprocal(size) for size in unit]
    shift = list(map(lax.mul, origin, scale_factor))
    per_weight = reciprocal(power_of_two(count)) if backend.weighted else jnp.ones_like(count)
    per_mass = inverse(count * per_weight)
    per_sum = jnp.where(count > ddof, inverse((count - ddof) * per_weight), jnp.nan)
    pairs = upper_triangle(d)

    def scatter(steps: Upper) -> tuple[Vector, Upper]:
        def term(x: Vector, weight: Array | None) -> Vector:
            y = [a * g - s for a, g, s in zip(x, scale_factor, shift, strict=True)]
            y = _counted(y, weight)
            for (i, j), step in steps.items():
                y[j] -= step * y[i]
            heavy = _weighted(y, weight, per_weight)
            return [*heavy, *(heavy[i] * y[j] for i, j in pairs)]

        found = backend.fold(term, [lax.add] * (d + len(pairs)))
        offset = [total * per_mass if center else jnp.zeros_like(total) for total in found[:d]]
        products = zip(pairs, found[d:], strict=True)
        return offset, {(i, j): (p - found[i] * offset[j]) * per_sum for (i, j), p in products}

    (origin, reach), measured = backend.without((origin, reach), lambda: scatter({}))
    offset, matrix = measured
    factors = None
    if 1 < d <= FACTORED_UP_TO:
        steps = jax.tree.map(backend.once, _elimination(matrix, d))
        factors = Elimination(
            steps | {(j, j): jnp.ones_like(count) for j in range(d)}, scatter(steps)[1]
        )
    mean = [o + off * size for o, off, size in zip(origin, offset, unit, strict=True)]
    inaccurate = []
    for j in range(d):
        variance = matrix[j, j] * ((count - ddof) * inverse(count))  # with ddof=0
        inaccurate.append(offset[j] * offset[j] > GUESS_TOLERANCE * variance)
        inaccurate.append((variance < 1 / safe_range(count.dtype)) & (reach[j] > 0))
        if options.scale:  # which would blow up a column that varies by rounding alone
            flat = noise.is_flat(unit[j] * square_root(variance), mean[j])
            flat &= reach[j] <= noise.stray_distance(mean[j])
            matrix[j, j] = jnp.where(flat, 0, matrix[j, j])
    uneven = jnp.where(any_of(inaccurate), jnp.ones_like(count), 0)
    return Covariance(count, mean, unit, matrix, uneven, factors)


class Task(NamedTuple):
    options: Options
    d: int
    signs: Signs  # a matrix of any signs is given in units of 1
    has_rows: bool  # to which deflation could go back

    @property
    def like(self) -> Answer:
        like = answer_like(self.options, self.d, self.d, np.dtype(np.float32))
        return like, like.info.converged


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
    if task.signs == "any":
        unit = power_of_two(square_root(add_up(map(abs, moments.matrix.values()))))
        matrix = {at: a * reciprocal(unit) * reciprocal(unit) for at, a in moments.matrix.items()}
        return matrix, Setup(moments.n_samples, moments.mean, [], unit, moments.uneven, None, [])
    own = [moments.matrix[j, j] for j in range(task.d)]
    own = [jnp.where(variance < 0, 0, variance) for variance in own]  # NaN stays
    std = list(map(lax.mul, moments.unit, map(square_root, own)))
    if task.options.scale:
        unit, ratio = jnp.ones_like(own[0]), list(map(inverse_root, own))
    else:
        unit = power_of_two(largest(std))
        ratio = [size * reciprocal(unit) for size in moments.unit]
    ratio = [jnp.where(variance > 0, r, 0) for variance, r in zip(own, ratio, strict=True)]
    matrix = {(i, j): a * ratio[i] * ratio[j] for (i, j), a in moments.matrix.items()}
    factors = moments.factors and moments.factors.scaled(ratio)
    scale = std if task.options.scale else []
    means = [
        mean * reciprocal(size) * r
        for mean, size, r in zip(moments.mean, moments.unit, ratio, strict=True)
    ]
    squared_means = list(map(lax.square, means)) if factors else []
    # A variance in a column this small may underflow, which the engine's loop would flag.
    least = (jnp.finfo(unit.dtype).tiny / epsilon(unit.dtype)) ** 0.5 * jnp.maximum(unit, 1)
    is_faint = any_of((size > 0) & (size < least) for size in std)
    uneven = moments.uneven if task.options.scale else jnp.where(is_faint, 1, moments.uneven)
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
    ((rows, own, columns), rotated), options, d, k = parts, task.options, task.d, task.options.k
    total, shares = add_up(own), normalised(backend, rotated.vectors)
    if columns.factors:  # the matrix has lost digits that they still have
        values = list(map(columns.factors.along, shares))
    else:
        values = [rotated.matrix[j, j] * (1 / lift_for(total.dtype, 4 * d)) for j in range(d)]

    if task.signs == "any":  # every value errs by a few ε of the largest, and none is noise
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
    items = _falling(items, d if options.basis else k)
    values, mixed = ([item[i] for item in items] for i in (0, 1))
    shares = [item[2:] for item in items]

    valid = total * columns.unit * columns.unit < jnp.inf
    components, squares, unresolved = [], [], [rotated.unsettled > 0, columns.uneven > 0]
    if task.signs != "any":
        unresolved.append((resolution > 0) & (values[k - 1] < resolution))
    for value, share in zip(values[:k], shares, strict=False):
        vector = backend.whole(share)
        sign = backend.once(jnp.where(valid, sign_of(vector), jnp.nan))
        components += [a * sign for a in share]
        squares.append(_squared_residual(backend, rows, value, vector, share))
    size = top if task.signs == "any" else values[0]
    residual = jnp.where(total == 0, 0, square_root(largest(squares)) * inverse(size))
    residual = jnp.where(valid, residual, jnp.nan)
    if task.signs == "unchecked":  # a negative variance has been taken for noise
        unresolved.append(residual > noise.noise_level(residual.dtype))
    ties = map(functools.partial(noise.tie_widths, from_rows=False), map(abs, values[:k]), mixed)

    def or_nan(vector: Vector) -> Vector:
        return [jnp.where(valid, a, jnp.nan) for a in backend.share(vector)]

    info: Any = {"steps": [rotated.sweeps.astype("int32")], "residual": [residual]}
    info["converged"] = [residual <= noise.resolution_level(total.dtype)]
    others = [jnp.zeros_like(total)] * len(components) + jax.tree.leaves(shares[k:])
    fields: dict[str, Any] = {
        "components": components,
        "variances": or_nan(values[:k]),
        "total": or_nan([total]),
        "unit": [columns.unit],
        "mean": or_nan(columns.mean),
        "scale": or_nan(columns.scale) if options.scale else None,
        "n_samples": [columns.n_samples],
        "info": Info(**info),
        "basis": Basis._make([backend.share(values), others]) if options.basis else None,
        "tie_widths": backend.share(list(ties)) if options.tie_widths else None,
    }
    return Decomposition(**fields), [any_of(unresolved)]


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
    return solve_covariance(backend, task, lambda: _measure(backend, task.d, task.options))
