"""The programs that read a fitted model."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxpca._base.noise import noise_level
from jaxpca._base.numerics import root
from jaxpca._base.program import leading_axes, program_split_by
from jaxpca._base.results import PER_COMPONENT, PCAResult, Summary
from jaxpca._data.dense import RowSource
from jaxpca._model.projection import Axes


@program_split_by(lambda q, *_: leading_axes(q, q.ndim - 1))
def mean_square_per_direction(q: Array, weights: Array | None, axes: Axes, *, ddof: float) -> Array:
    directions = jnp.maximum(axes.lacking, 1)
    rows = RowSource(q[..., None], weights).guarded(ddof)
    shares = jnp.ones(q.shape[-1], q.dtype) if rows.weights is None else rows.weights
    count = shares.sum(-1, keepdims=True)
    return (q * (shares / jnp.where(count > ddof, count - ddof, jnp.nan))).sum(-1) / directions


def _by_element(model: PCAResult, *_: Array) -> PartitionSpec:
    return leading_axes(model.mean, model.mean.ndim - 1)


@program_split_by(_by_element)
def count_components(model: PCAResult, fraction: Array) -> Array:
    ratios = model.explained_variance_ratio
    # All of the variance is reached although rounding may leave the shares just short of 1.
    reached = ratios.cumsum(-1) >= fraction - noise_level(ratios.dtype)
    reached |= (model.total_variance == 0)[..., None]
    return 1 + (~reached).sum(-1, dtype=np.int32)


@program_split_by(_by_element)
def leading_fields(model: PCAResult, *, k: int) -> dict[str, Array]:
    axis = model.mean.ndim - 1
    return {name: lax.slice_in_dim(getattr(model, name), 0, k, 1, axis) for name in PER_COMPONENT}


@program_split_by(_by_element)
def summarise(model: PCAResult) -> Summary:
    return Summary(
        standard_deviations=root(model.explained_variance),
        shares=model.explained_variance_ratio,
        cumulative_shares=model.explained_variance_ratio.cumsum(-1),
        loadings=model.components,
    )
