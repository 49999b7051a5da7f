"""The programs that read a fitted model."""

import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxpca._base.noise import noise_level
from jaxpca._base.numerics import root
from jaxpca._base.program import leading_axes, program_split_by
from jaxpca._base.results import PER_COMPONENT, PCAResult, Summary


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
        feature_names=model.feature_names,
    )
