"""The variance that a model leaves in each other direction, pooled over rows."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpca._base.host import on_host
from jaxpca._base.numerics import divide, namespace
from jaxpca._base.program import leading_axes, program_split_by
from jaxpca._base.results import PCAResult
from jaxpca._data.dense import RowSource
from jaxpca._impl.rowwise import may_have_holes, results_of
from jaxpca._input.table import Table
from jaxpca._model.incomplete import Q_AND_FREEDOM
from jaxpca._model.projection import Axes, Q


def _mean_square(figures: Any, weights: Any, axes: Axes, ddof: float) -> Any:
    """`figures` is each row's `Q`, and for incomplete rows also its degrees of freedom."""
    xp = namespace(figures)
    count = weights.sum(-1, keepdims=True)
    q, freedom = figures, axes.lacking
    if axes.total is not None:
        q, freedom = figures[..., 0], (figures[..., 1] * (weights / count)).sum(-1)
    squares = (q * (weights / xp.where(count > ddof, count - ddof, xp.nan))).sum(-1)
    return squares * divide(1, xp.maximum(freedom, 0))


@program_split_by(lambda figures, weights, axes: leading_axes(figures, axes.mean.ndim - 1))
def _on_device(figures: Array, weights: Array | None, axes: Axes, *, ddof: float) -> Array:
    if weights is None:
        weights = jnp.ones(figures.shape[axes.mean.ndim - 1], figures.dtype)
    else:
        weights = RowSource(figures, weights).guarded(ddof).weights
    return _mean_square(figures, weights, axes, ddof)


def pooled_noise(model: PCAResult, table: Table) -> Array:
    function, axes = Q, Axes.of(model)
    if may_have_holes(model, table):
        function, axes = Q_AND_FREEDOM, axes._replace(total=model.total_variance)
    figures = results_of(function, axes, table)
    if not on_host(figures):
        return _on_device(figures, table.weights, axes, ddof=model.ddof)
    weights = np.ones(len(figures)) if table.weights is None else table.weights.astype(float)
    noise = _mean_square(figures, weights, axes.on_host(), model.ddof)
    return jax.device_put(np.asarray(noise, figures.dtype))
