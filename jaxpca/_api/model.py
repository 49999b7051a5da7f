"""What a model says by itself: how many components to keep, those alone, and a table of them."""

import dataclasses

import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxpca._base.noise import noise_level
from jaxpca._base.numerics import root
from jaxpca._base.program import leading_axes, program_split_by
from jaxpca._base.results import PER_COMPONENT, PCAResult, Summary
from jaxpca._input import arguments as check
from jaxpca._input.names import named, names_of
from jaxpca._input.rowwise import require_model


def components_for_variance(model: PCAResult, fraction: float | Array, /) -> Array:
    """The fewest leading components that explain `fraction` of the total variance.

    Parameters
    ----------
    model : PCAResult
    fraction : float
        A share of the total variance, from 0 to 1.

    Returns
    -------
    int array
        A batch gets one for each element. It is `k + 1` if the model's `k` components fall short.

    Examples
    --------
    >>> int(jaxpca.components_for_variance(jaxpca.fit(x), 0.95))
    2
    """
    require_model(model)
    if fraction is None:
        raise TypeError("fraction must be a number from 0 to 1, got None.")
    return _count_components(named(model, None), check.number("fraction", fraction, most=1))


def truncate(model: PCAResult, n_components: int, /) -> PCAResult:
    """The model with only its first components, as if no more had been fitted.

    Parameters
    ----------
    model : PCAResult
        One model or a batch. Its `info` is kept, and still describes all fitted components.
    n_components : int
        It sets shapes, so it cannot be traced.

    Examples
    --------
    >>> model = jaxpca.fit(x)
    >>> jaxpca.truncate(model, jaxpca.components_for_variance(model, 0.95)).components.shape
    (2, 4)
    """
    require_model(model)
    hint = " For a share of the variance, use components_for_variance."
    k, most = check.integer("n_components", n_components, 1, hint), model.components.shape[-2]
    if k > most:
        raise ValueError(f"n_components is {k}, but the model has only {most}. Fit more of them.")
    fields = _leading_fields(named(model, None), k=k)  # one program serves all names
    return named(dataclasses.replace(model, **fields), names_of(model))


def summary(model: PCAResult, /) -> Summary:
    """A model's standard deviations, shares of variance and loadings, which print as a table.

    Examples
    --------
    >>> jaxpca.summary(jaxpca.fit(x, 2))
                           PC1     PC2
    Standard deviation   2.056  0.4926
    Share of variance    92.5%    5.3%
    Cumulative share     92.5%   97.8%
    Loadings
      column 0           0.361   0.657
      column 1          -0.085   0.730
      column 2           0.857  -0.173
      column 3           0.358  -0.075
    """
    require_model(model)
    return _summarise(model)


def _by_element(model: PCAResult, *_: Array) -> PartitionSpec:
    return leading_axes(model.mean, model.mean.ndim - 1)


@program_split_by(_by_element)
def _count_components(model: PCAResult, fraction: Array) -> Array:
    ratios = model.explained_variance_ratio
    # All of the variance is reached although rounding may leave the shares just short of 1.
    reached = ratios.cumsum(-1) >= fraction - noise_level(ratios.dtype)
    reached |= (model.total_variance == 0)[..., None]
    return 1 + (~reached).sum(-1, dtype=np.int32)


@program_split_by(_by_element)
def _leading_fields(model: PCAResult, *, k: int) -> dict[str, Array]:
    axis = model.mean.ndim - 1
    return {name: lax.slice_in_dim(getattr(model, name), 0, k, 1, axis) for name in PER_COMPONENT}


@program_split_by(_by_element)
def _summarise(model: PCAResult) -> Summary:
    return Summary(
        standard_deviations=root(model.explained_variance),
        shares=model.explained_variance_ratio,
        cumulative_shares=model.explained_variance_ratio.cumsum(-1),
        loadings=model.components,
        feature_names=model.feature_names,
    )
