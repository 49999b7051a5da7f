"""From raw moments to the working units in which the solvers see each column."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxpca import _lanes as lanes
from jaxpca._blocks import Frame
from jaxpca._numerics import divide, power_of_two
from jaxpca._problem import Blocking, Covariance, Options, Source
from jaxpca._scatter import Scatter, scatter


class Columns(NamedTuple):
    """A summary of each member's columns, in lanes."""

    frame: Frame  # gives working rows whose `YᴴY` is the working covariance
    variances: Array  # (d, lanes), in working units: the largest is near 1
    unit: Array  # (lanes,), the size of a working unit
    scale: Array  # (d, lanes)
    n_samples: Array  # (lanes,)
    valid: Array  # (lanes,)

    @property
    def total(self) -> Array:
        return lanes.total(self.variances)

    @property
    def idle(self) -> Array:
        """The lanes with nothing to solve: bad input, or constant data."""
        return ~self.valid | (self.total == 0)


def describe(
    source: Source, options: Options, blocking: Blocking, *, diagonal_only: bool
) -> tuple[Columns, Array]:
    """The columns and, unless `diagonal_only`, the working covariance `(d, d, lanes)`."""
    if isinstance(source, Covariance):
        given = lanes.to_lanes(source)
        moments = Scatter(given.n_samples, given.mean, 0 * given.mean, given.unit, given.matrix)
        divisor = correction = jnp.ones_like(given.n_samples)
    else:
        moments = scatter(source, options.center, blocking, diagonal_only)
        divisor = moments.n_samples - options.ddof
        correction = moments.n_samples / divisor
    own = moments.matrix.real if diagonal_only else lanes.diagonal(moments.matrix)
    own = lanes.stored(jnp.maximum(own, 0) * correction)
    std = moments.unit * jnp.sqrt(own)
    if options.scale:
        scale, unit = jnp.where(own > 0, std, 1), jnp.ones_like(std[0])
        ratio = divide(1, jnp.sqrt(own))
    else:
        scale, unit = jnp.ones_like(std), power_of_two(lanes.largest(std))
        ratio = lanes.stored(jnp.where(own > 0, moments.unit, 0) / unit)
    variances = own * ratio * ratio
    valid = (divisor > 0) & jnp.isfinite(lanes.total(variances) * unit * unit)
    frame = Frame(moments.shift, moments.offset, ratio / moments.unit / jnp.sqrt(divisor))
    columns = Columns(frame, variances, unit, scale, moments.n_samples, valid)
    if diagonal_only:
        return columns, variances
    return columns, moments.matrix * (correction * ratio)[:, None] * ratio
