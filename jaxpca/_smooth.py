"""One member's centred data and covariance in plain JAX, differentiable to any order.

The tuned kernels compute values. Derivatives, and the variance objective, go through these.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxpca._numerics import add_up, adjoint, diagonal, divide, matmul
from jaxpca._problem import Covariance, Options, Rows, Source

# Products with a side this short are written out, because a library call for each member of a
# large batch costs more than the arithmetic.
_TINY = 4


def product(a: Array, b: Array) -> Array:
    if a.shape[-1] <= _TINY and b.shape[-1] <= _TINY:
        return add_up(a[:, i, None] * b[i] for i in range(len(b)))
    return matmul(a, b)


class Deviations(NamedTuple):
    """Centred rows. A row of weight 0 is kept if finite, for the sake of its weight's gradient."""

    y: Array  # (n, d)
    weights: Array | None  # (n,)
    count: Array  # ()
    offset: Array  # (d,): the mean, relative to the origin and in the unit of `y`

    @property
    def weighted(self) -> Array:
        return self.y if self.weights is None else self.y * self.weights[:, None]

    @property
    def counted(self) -> Array:
        """The rows, with zeros for those of weight 0."""
        return self.y if self.weights is None else jnp.where(self.weights[:, None] == 0, 0, self.y)

    def shares(self, ddof: float) -> Array:
        """What each row's square counts for in a variance, `(n, 1)` or a scalar."""
        divisor = jnp.where(self.count > ddof, self.count - ddof, jnp.nan)
        return 1 / divisor if self.weights is None else self.weights[:, None] / divisor

    def column_squares(self) -> Array:
        return (self.weighted * self.y.conj()).real.sum(0)

    def scatter(self) -> Array:
        return matmul(adjoint(self.weighted), self.y)


def rough_mean(rows: Rows) -> Array:
    """The mean to within rounding, as a constant. Exact in a constant column."""
    x, weights = lax.stop_gradient(rows)
    x = x.astype(rows.dtype)
    if weights is None:
        return x[0] + (x - x[0]).mean(0)
    heaviest = jnp.arange(len(x)) == weights.argmax()
    pivot = jnp.where((heaviest & (weights != 0))[:, None], x, 0).sum(0)
    shares = divide(weights, weights.sum())[:, None]
    return pivot + jnp.where(shares == 0, 0, shares * (x - pivot)).sum(0)


def deviations(
    rows: Rows, center: bool, origin: Array | None = None, unit: Array | None = None
) -> Deviations:
    """Centre the rows in two steps, from a constant `origin` near the mean, and divide by `unit`."""
    y, weights = rows.x.astype(rows.dtype), rows.weights
    if center:
        y = y - (rough_mean(rows) if origin is None else origin)
    if unit is not None:
        y = y * (1 / unit)
    if weights is None:
        count = jnp.asarray(len(y), y.real.dtype)
    else:
        tame = (abs(y) < math.sqrt(jnp.finfo(y.dtype).max) / 2**10).all(1)
        usable = (weights != 0) | tame
        y, weights = jnp.where(usable[:, None], y, 0), jnp.where(usable, weights, 0)
        count = weights.sum()
    result = Deviations(y, weights, count, jnp.zeros_like(y, shape=y.shape[1:]))
    if not center:
        return result
    offset = divide(result.weighted.sum(0), count)
    return result._replace(y=y - offset, offset=offset)


class Statistics(NamedTuple):
    """The fields of a decomposition that need no eigenvectors."""

    total: Array
    mean: Array
    scale: Array | None
    count: Array | None


class Operator(NamedTuple):
    """The working covariance, never formed for wide data."""

    apply: Callable[[Array], Array]  # V ↦ V S
    statistics: Statistics
    factor: Callable[[], Array] | None  # Y with S = YᴴY, not differentiable


def operator(
    source: Source, options: Options, mean: Array, scale: Array | None, unit: Array
) -> Operator:
    """The working covariance as a function of `source`, near the given constant statistics."""
    unit = unit if scale is None else scale
    if isinstance(source, Covariance):
        ratio = source.unit / unit
        matrix = source.matrix * ratio[:, None] * ratio
        variances, mean, count = diagonal(matrix), source.mean, source.count
    else:
        data = deviations(source, options.center, mean, unit)
        divisor = data.count - options.ddof
        variances, mean = data.column_squares() / divisor, mean + data.offset * unit
        count = None if source.weights is None else data.count

    gain = jnp.ones_like(variances)
    if scale is not None:
        # The set of constant columns is held fixed.
        std = jnp.sqrt(jnp.where(variances > 0, variances, 1))
        gain, scale = jnp.where(variances > 0, 1 / std, 0), scale * std
    statistics = Statistics((variances * gain**2).sum(), mean, scale, count)
    if isinstance(source, Covariance):
        return Operator(lambda v: product(v * gain, matrix) * gain, statistics, None)

    def apply(vectors: Array) -> Array:
        if data.y.shape[1] <= min(len(data.y), 2 * len(vectors)):
            return product(vectors * gain, data.scatter()) * (gain / divisor)
        scores = matmul(data.weighted, adjoint(vectors * gain))
        return matmul(adjoint(scores), data.y) * (gain / divisor)

    def factor() -> Array:
        y, shares = lax.stop_gradient((data.y * gain, data.shares(options.ddof)))
        return y * jnp.sqrt(shares)

    return Operator(apply, statistics, factor)
