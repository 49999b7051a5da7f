"""One step of orthogonal iteration."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpca._base.directions import orthonormalise_at_once, unit_rows
from jaxpca._base.floats import cast, near_one
from jaxpca._base.meshes import sharded_like
from jaxpca._base.numerics import adjoint, matmul, sum_of_outer
from jaxpca._base.program import leading_axes, program_split_by
from jaxpca._base.signs import pointing_like
from jaxpca._data.blocks import heaviest_row
from jaxpca._data.dense import RowSource
from jaxpca._data.plain import deviations
from jaxpca._input import arguments as check
from jaxpca._input.device import checked_rows
from jaxpca._input.names import in_order, names_of
from jaxpca._input.table import as_data_set, as_rows


def power_step(directions: Any, x: Any, /, *, center: bool = True, weights: Any = None) -> Array:
    """Move directions towards the principal components, by one step of orthogonal iteration.

    It multiplies them by the covariance and makes them orthonormal again, in two products with the
    data and with no loop. That suits an optimiser that refreshes a subspace in every step. Repeated
    steps converge to the components, each at the rate of the next variance over its own.

    Parameters
    ----------
    directions : PCAResult, or (..., k, d) or (k, d) array
        They need not be orthonormal or independent. Start from random ones.
    x : (..., n, d) array or data frame
    center, weights
        As for `fit_batch`.

    Returns
    -------
    (..., k, d) array
        Orthonormal rows, each of which points the way that it did. Constant data leaves them as
        they were. They are NaN if a JAX array holds bad values.

    Examples
    --------
    >>> directions = np.eye(4)[:2]
    >>> for _ in range(20):
    ...     directions = jaxpca.power_step(directions, x)
    >>> np.allclose(directions, jaxpca.fit(x, 2).components, atol=1e-4)
    True
    """
    center, table = check.flag("center", center), as_data_set(x, weights, 0, batched=True)
    rows, (*batch, _, d) = as_rows("directions", directions), table.x.shape
    check.shape("directions", rows, (*batch, rows.shape[-2], d), (rows.shape[-2], d))
    rows = in_order("directions", rows, names_of(directions), table.names)
    return _power_steps(rows, checked_rows(table, center), center=center)


def _one_power_step(center: bool, directions: Array, rows: RowSource) -> Array:
    directions = near_one(cast("directions", directions, rows.dtype))
    # One row serves as the origin. The mean is then taken from the scores, which are far fewer.
    rows = rows.guarded(None)
    y, weights, *_ = deviations(rows, center, lax.stop_gradient(heaviest_row(rows)))
    scores = deviations(RowSource(matmul(y, adjoint(directions)), weights), center).y
    scores = scores if weights is None else scores * near_one(weights)[:, None]
    images = sum_of_outer(near_one(scores, axis=None), y)
    images = jnp.where(images.any(1, keepdims=True), near_one(images), directions)
    moved = orthonormalise_at_once(unit_rows(images))
    return sharded_like(pointing_like(moved, directions), rows.x[0])


def _directions_spec(directions: Array, rows: RowSource) -> jax.P:
    *batch, _, columns = leading_axes(rows.x, rows.x.ndim)
    return jax.P(*batch, None, columns)


@program_split_by(_directions_spec)
def _power_steps(directions: Array, rows: RowSource, *, center: bool) -> Array:
    step, batch = functools.partial(_one_power_step, center), rows.x.shape[:-2]
    for _ in batch:
        step = jax.vmap(step)
    return step(jnp.broadcast_to(directions, batch + directions.shape[-2:]), rows)
