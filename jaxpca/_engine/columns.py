"""From a scatter to the working units in which the solvers see each column."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxpca._base import lanes
from jaxpca._base.floats import power_of_two, reciprocal
from jaxpca._base.numerics import divide, root
from jaxpca._engine.problem import Options, Problem, Source
from jaxpca._kernels import floors
from jaxpca._kernels.covariance.blocks import Blocking, Frame
from jaxpca._kernels.covariance.scatter import Scatter


class Columns(NamedTuple):
    """A summary of each member's columns, in lanes."""

    frame: Frame  # gives working rows whose `YᴴY` is the working covariance
    variances: Array  # (d, lanes), in working units: the largest is near 1
    total: Array  # (lanes,), their sum
    unit: Array  # (lanes,), the size of a working unit
    scale: Array  # (d, lanes), and 0 for a constant column
    n_samples: Array  # (lanes,)

    @property
    def valid(self) -> Array:
        return jnp.isfinite(self.total * self.unit * self.unit)

    @property
    def idle(self) -> Array:
        """The lanes with nothing to solve: bad input, or constant data."""
        return ~self.valid | (self.total == 0)

    @property
    def busy_variances(self) -> Array:
        return jnp.where(self.idle, 0, self.variances)

    def natural_sizes(self, vectors: Array) -> Array:
        return floors.natural_sizes(vectors, floors.column_sizes(self.variances))


def flattened(source: Source, scatter: Scatter, blocking: Blocking) -> Scatter:
    """With no variance in the columns that vary by rounding alone, which scaling would blow up."""
    variances, mean = scatter.variances, scatter.shift + scatter.offset
    flat = (variances > 0) & floors.is_flat(scatter.unit * root(variances), mean)
    flat &= ~source.have_strays(flat, scatter, blocking)
    return scatter._replace(variances=jnp.where(flat, 0, variances))


def with_sizes(scatter: Scatter, options: Options) -> Scatter:
    """With each row's 1-norm for its variance, where the diagonal says nothing of its size."""
    sums, own = lanes.fold(abs, scatter.matrix), scatter.variances
    if options.signed:
        return scatter._replace(variances=sums)
    top = lanes.largest(own)
    possible = jnp.where(own > 0, sums <= 2 * len(own) * top, sums <= floors.relative_floor(top))
    return scatter._replace(variances=jnp.where(possible, own, sums))


def scaled_units(problem: Problem, scatter: Scatter) -> Array:
    """The scatter's units, once the columns are divided by a given scale."""
    return scatter.unit if problem.scale is None else scatter.unit / lanes.to_lanes(problem.scale)


def describe(problem: Problem, scatter: Scatter, options: Options) -> tuple[Columns, Array | None]:
    """The columns and, if `scatter` has a matrix, the working covariance."""
    count, divisor = problem.source.divisors(scatter.n_samples, options.ddof)
    correction = jnp.where(divisor > 0, count / divisor, jnp.nan)
    # NaN marks bad input, and XLA's `maximum` drops it in large arrays on a CPU.
    own = lanes.stored(jnp.where(scatter.variances < 0, 0, scatter.variances) * correction)
    sizes = scaled_units(problem, scatter)
    std = sizes * jnp.sqrt(own)
    if options.scale:
        scale, unit = std, jnp.ones_like(std[0])
        ratio = divide(1, jnp.sqrt(own))
    else:
        scale, unit = jnp.ones_like(std), power_of_two(lanes.largest(std))
        ratio = lanes.stored(jnp.where(own > 0, sizes, 0) * reciprocal(unit))
    variances = own * ratio * ratio
    gain = lanes.stored(ratio * reciprocal(scatter.unit) / jnp.sqrt(divisor))
    frame = Frame(scatter.shift, lanes.stored(scatter.offset), gain)
    columns = Columns(frame, variances, lanes.total(variances), unit, scale, scatter.n_samples)
    if scatter.matrix is None:
        return columns, None
    return columns, scatter.matrix * (correction * ratio)[:, None] * ratio
