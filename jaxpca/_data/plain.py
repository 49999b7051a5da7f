"""One element's centred data and covariance in plain JAX, differentiable to any order.

The tuned kernels compute values. Derivatives, and the variance objective, go through these.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpca._base.floats import standard_promotion
from jaxpca._base.numerics import abs2, add_up, adjoint, divide, matmul, sum_of_outer
from jaxpca._data.blocks import Rows, heaviest_row


def _column_sums(y: Array) -> Array:
    """Written out for a tiny element, of which XLA would store and reduce a whole batch."""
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
@standard_promotion()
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
    x, weights = rows = lax.stop_gradient(rows)
    pivot = heaviest_row(rows)
    if weights is None:
        return pivot + (x - pivot).mean(0)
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


class Differentiable(NamedTuple):
    """One element's covariance in given units, as a function of its source."""

    times: Callable[[Array], Array]  # V ↦ V S, which never forms S for wide data
    variances: Array  # (d,)
    mean: Array  # (d,)
    n_samples: Array
    factor: Callable[[], Array] | None  # Y with S = YᴴY, a constant


def differentiable(
    rows: Rows, center: bool, ddof: float, mean: Array, unit: Array
) -> Differentiable:
    """`mean` and `unit` are constants near the columns' own."""
    data = deviations(rows, center, mean, unit)
    y, divisor = data.y, data.n_samples - ddof

    def times(vectors: Array) -> Array:
        if y.shape[1] <= min(len(y), 2 * len(vectors)):
            return matmul(vectors, data.scatter()) * (1 / divisor)
        return sum_of_outer(_weigh(matmul(y, adjoint(vectors)), data.weights), y) * (1 / divisor)

    def factor() -> Array:
        return lax.stop_gradient(y) * jnp.sqrt(lax.stop_gradient(data.shares(ddof)))

    variances = _weigh(abs2(y), data.weights).sum(0) / divisor
    return Differentiable(times, variances, mean + data.offset * unit, data.n_samples, factor)
