"""The programs of the variance objectives."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxpca._base.directions import outside
from jaxpca._base.floats import working_dtype
from jaxpca._base.numerics import abs2, adjoint, matmul
from jaxpca._base.program import program
from jaxpca._data.dense import RowSource
from jaxpca._data.plain import deviations
from jaxpca._input import arguments as check
from jaxpca._input.arrays import as_directions, require_finite
from jaxpca._input.device import checked_rows
from jaxpca._input.table import as_data_set


@program
def _variance(u: Array, rows: RowSource, *, left_out: bool, center: bool, ddof: float) -> Array:
    """Along the directions `u`, or else what they leave out."""
    data = deviations(rows.guarded(ddof), center)
    u = jnp.atleast_2d(u).astype(working_dtype(u.dtype, rows.dtype))
    part = outside(data.y, u) if left_out else matmul(data.y, adjoint(u))
    return (data.shares(ddof) * abs2(part)).sum()


def evaluate_variance(
    u: Any, x: Any, center: Any, weights: Any, ddof: Any, left_out: bool
) -> Array:
    ddof, center = check.static_number("ddof", ddof), check.flag("center", center)
    table = as_data_set(x, weights, ddof)
    u = as_directions(u, table.x.shape[1], table.names)
    require_finite("directions", u)
    return _variance(u, checked_rows(table, center), left_out=left_out, center=center, ddof=ddof)


@program
def less_constraints(variance: Array, directions: Array, multipliers: Array) -> Array:
    u = jnp.atleast_2d(directions).astype(working_dtype(directions.dtype, variance.dtype))
    excess = matmul(u, adjoint(u)) - jnp.eye(len(u), dtype=u.dtype)
    excess = excess if multipliers.ndim == 2 else jnp.diagonal(excess)
    return variance - (multipliers * excess).sum().real
