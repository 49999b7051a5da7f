"""The first pass over a source, and the working units in which the solvers see each column."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxpca._base import batch_last
from jaxpca._base.floats import power_of_two, reciprocal
from jaxpca._base.noise import is_flat
from jaxpca._base.numerics import SHORT_STRIP, divide, root
from jaxpca._data.blocks import Blocking, Scaler
from jaxpca._data.problem import Options, Problem, Scatter, Source


class Columns(NamedTuple):
    """A summary of each element's columns, in batch-last layout."""

    scaler: Scaler  # gives working rows whose `YᴴY` is the working covariance
    variances: Array  # (d, batch), in working units: the largest is near 1
    total: Array  # (batch,), their sum
    unit: Array  # (batch,), the size of a working unit
    deviations: Array  # (d, batch), in the units of the data
    n_samples: Array  # (batch,)
    matrix: Array | None  # (d, d, batch), the working covariance, if the pass formed it

    @property
    def valid(self) -> Array:
        """False for bad input, and for a total variance that overflows or underflows."""
        total = self.total * self.unit * self.unit
        return (self.total == 0) | ((total > 0) & (total < jnp.inf))

    @property
    def idle(self) -> Array:
        """The elements with nothing to solve: bad input, or constant data."""
        return ~self.valid | (self.total == 0)


def with_sizes(source: Source, scatter: Scatter, options: Options, blocking: Blocking) -> Scatter:
    """With the variances that set the working units."""
    if not options.scale:
        return scatter._replace(variances=source.sizes(scatter))
    # Scaling would blow up a column that varies by rounding alone, so it counts as constant.
    variances, mean = scatter.variances, scatter.shift + scatter.offset
    flat = (variances > 0) & is_flat(scatter.unit * root(variances), mean)
    flat &= ~source.have_strays(flat, scatter, blocking)
    return scatter._replace(variances=jnp.where(flat, 0, variances))


def scaled_units(problem: Problem, scatter: Scatter) -> Array:
    """The scatter's units, once the columns are divided by a given scale."""
    if problem.scale is None:
        return scatter.unit
    return scatter.unit / batch_last.from_first(problem.scale)


def _total(variances: Array) -> Array:
    """Many small ones would each be rounded away beside the largest, so they are added first."""
    if len(variances) <= SHORT_STRIP // 2:
        return batch_last.total(variances)
    small = jnp.where(variances < 2**-10, variances, 0)
    return batch_last.total(small) + batch_last.total(variances - small)


def describe(problem: Problem, scatter: Scatter, options: Options, blocking: Blocking) -> Columns:
    scatter = with_sizes(problem.source, scatter, options, blocking)
    count, divisor = problem.source.divisors(scatter.n_samples, options.ddof)
    correction = jnp.where(divisor > 0, count / divisor, jnp.nan)
    # NaN marks bad input, and XLA's `maximum` drops it in large arrays on a CPU.
    own = batch_last.stored(jnp.where(scatter.variances < 0, 0, scatter.variances) * correction)
    sizes = scaled_units(problem, scatter)
    deviations = sizes * jnp.sqrt(own)
    # `ratio` takes each column from the scatter's units to working units.
    if options.scale:
        unit = jnp.ones_like(deviations[0])
        ratio = divide(1, jnp.sqrt(own))
    else:
        unit = power_of_two(batch_last.largest(deviations))
        ratio = batch_last.stored(jnp.where(own > 0, sizes, 0) * reciprocal(unit))
    variances = own * ratio * ratio
    scale_factor = batch_last.stored(ratio * reciprocal(scatter.unit) / jnp.sqrt(divisor))
    scaler = Scaler(scatter.shift, batch_last.stored(scatter.offset), scale_factor)
    matrix = scatter.matrix
    if matrix is not None:
        matrix = matrix * (correction * ratio)[:, None] * ratio
    return Columns(
        scaler, variances, _total(variances), unit, deviations, scatter.n_samples, matrix
    )
