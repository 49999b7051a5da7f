"""From an element's rows to its covariance."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpca._base import noise
from jaxpca._base.floats import power_of_two, reciprocal
from jaxpca._base.numerics import add_up
from jaxpca._data.scatter import GUESS_TOLERANCE, safe_range
from jaxpca._fused.backend import (
    LEAST,
    MOST,
    SUM,
    Backend,
    Upper,
    Vector,
    any_of,
    inverse,
    square_root,
)

# Thin planes are ordinary among so few columns, and get a pass of their own. With more columns,
# that is left to the deflation of the elements that need it.
FACTORED_UP_TO = 4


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


class Given(NamedTuple):
    """A `Covariance` that was measured elsewhere, as arrays in batch-last layout."""

    n_samples: Array  # (1, batch)
    mean: Array  # (d, batch)
    unit: Array  # (d, batch)
    matrix: Array  # (d, d, batch)
    uneven: Array  # (1, batch)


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
        ends = *_counted(x, weight, LEAST.neutral), *_counted(x, weight, MOST.neutral)
        return [*sums, *ends, jnp.ones_like(x[0]) if weight is None else weight]

    *found, count = backend.fold(term, [SUM] * d + [LEAST] * d + [MOST] * d + [SUM])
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


def measure(backend: Backend, d: int, center: bool, scale: bool, ddof: float) -> Covariance:
    """In two passes over the rows, and a third for the factors."""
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

        found = backend.fold(term, [SUM] * (d + len(pairs)))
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
        if scale:  # which would blow up a column that varies by rounding alone
            flat = noise.is_flat(unit[j] * square_root(variance), mean[j])
            flat &= reach[j] <= noise.stray_distance(mean[j])
            matrix[j, j] = jnp.where(flat, 0, matrix[j, j])
    uneven = jnp.where(any_of(inaccurate), jnp.ones_like(count), 0)
    return Covariance(count, mean, unit, matrix, uneven, factors)
