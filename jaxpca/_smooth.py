"""One member's centred data and covariance in plain JAX, differentiable to any order.

The tuned kernels compute values. Derivatives, and the variance objective, go through these.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpca._numerics import (
    abs2,
    add_up,
    adjoint,
    diagonal,
    divide,
    matmul,
    standard_promotion,
    sum_of_outer,
)
from jaxpca._problem import Covariance, Options, Rows, Source


def _column_sums(y: Array) -> Array:
    """Written out for a tiny member, of which XLA would store and reduce a whole batch."""
    return add_up(y) if len(y) <= 16 and y.shape[1] <= 4 else y.sum(0)


def _weigh(y: Array, weights: Array | None) -> Array:
    return y if weights is None else y * weights[:, None]


def _offset(y: Array, weights: Array | None) -> Array:
    count = jnp.asarray(len(y), y.real.dtype) if weights is None else weights.sum()
    return divide(_column_sums(_weigh(y, weights)), count)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _scatter(raw: Array, weights: Array | None, center: bool) -> Array:
    y = raw - _offset(raw, weights) if center else raw
    return sum_of_outer(_weigh(y, weights), y)


@_scatter.defjvp
@standard_promotion
def _scatter_jvp(center: bool, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """One product where autodiff makes two. The mean's change drops out, as `Σ w y` is 0."""
    (raw, weights), (change, reweighting) = primals, tangents
    y = raw - _offset(raw, weights) if center else raw
    change = _weigh(change, weights) + (0 if weights is None else _weigh(y, reweighting) / 2)
    half = sum_of_outer(y, change)
    return _scatter(raw, weights, center), half + adjoint(half)


class Deviations(NamedTuple):
    """Centred rows. A row of weight 0 is kept if finite, for the sake of its weight's gradient."""

    raw: Array  # (n, d): relative to an origin near the mean
    weights: Array | None  # (n,)
    n_samples: Array  # ()
    center: bool

    @property
    def offset(self) -> Array:
        """The mean of `raw`."""
        return _offset(self.raw, self.weights) if self.center else jnp.zeros_like(self.raw[0])

    @property
    def y(self) -> Array:
        return self.raw - self.offset if self.center else self.raw

    @property
    def counted(self) -> Array:
        """The rows, with zeros for those of weight 0."""
        return self.y if self.weights is None else jnp.where(self.weights[:, None] == 0, 0, self.y)

    def shares(self, ddof: float) -> Array:
        """What each row's square counts for in a variance, `(n, 1)` or a scalar."""
        divisor = jnp.where(self.n_samples > ddof, self.n_samples - ddof, jnp.nan)
        return 1 / divisor if self.weights is None else self.weights[:, None] / divisor

    def scatter(self) -> Array:
        return _scatter(self.raw, self.weights, self.center)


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
    """Centre the rows in two steps, from a constant `origin` near the mean, in `unit`s."""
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
    return Deviations(y, weights, count, center)


class Statistics(NamedTuple):
    """The fields of a decomposition that need no eigenvectors."""

    total: Array
    mean: Array
    scale: Array | None
    n_samples: Array | None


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
    count: Array | None
    if isinstance(source, Covariance):
        ratio = source.unit / unit
        matrix = source.matrix * ratio[:, None] * ratio
        variances, mean, count = diagonal(matrix), source.mean, source.n_samples
    else:
        data = deviations(source, options.center, mean, unit)
        offset, divisor = data.offset, data.n_samples - options.ddof
        y, mean = data.raw - offset, mean + offset * unit
        variances = _weigh(abs2(y), data.weights).sum(0) / divisor
        count = None if source.weights is None else data.n_samples

    gain = jnp.ones_like(variances)
    if scale is not None:
        # The set of constant columns is held fixed.
        std = jnp.sqrt(jnp.where(variances > 0, variances, 1))
        gain, scale = jnp.where(variances > 0, 1 / std, 0), scale * std
    statistics = Statistics((variances * gain**2).sum(), mean, scale, count)
    if isinstance(source, Covariance):
        return Operator(lambda v: matmul(v * gain, matrix) * gain, statistics, None)

    def apply(vectors: Array) -> Array:
        if y.shape[1] <= min(len(y), 2 * len(vectors)):
            return matmul(vectors * gain, data.scatter()) * (gain / divisor)
        scores = _weigh(matmul(y, adjoint(vectors * gain)), data.weights)
        return sum_of_outer(scores, y) * (gain / divisor)

    def factor() -> Array:
        return lax.stop_gradient(y * gain) * jnp.sqrt(lax.stop_gradient(data.shares(options.ddof)))

    return Operator(apply, statistics, factor)
