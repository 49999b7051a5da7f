"""Moments on their way in, alone or in the place of rows."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxpca._base.results import Moments, Names, Sketch
from jaxpca._data.dense import RowSource
from jaxpca._data.problem import Options
from jaxpca._input.device import checked_rows
from jaxpca._input.names import column_order, joined, names_of
from jaxpca._input.table import as_data_set


def require_moments(value: Any) -> None:
    if not isinstance(value, Moments):
        raise TypeError(f"Expected Moments, as from init_moments, got {type(value).__name__}.")
    if value.mean.ndim != 1:
        raise ValueError(f"This is a batch of Moments of shape {value.count.shape}. Use jax.vmap.")


def rank_of(moments: Moments) -> int | None:
    return moments.rank if isinstance(moments, Sketch) else None


def require_within_rank(rank: int | None, options: Options) -> None:
    if rank is not None and options.k > rank:
        raise ValueError(f"n_components must be at most the rank, {rank}, got {options.k}.")
    if rank is not None and options.scale:
        raise ValueError(
            "A sketch cannot take scale=True, as it drops directions by their variance before the "
            "deviations are known. Divide each chunk by deviations from a sample instead."
        )


def in_order_of(moments: Moments, wanted: Names | None) -> Moments:
    order = column_order("the moments", names_of(moments), wanted)
    if order is None:
        return moments
    if isinstance(moments, Sketch):
        return jax.tree.map(lambda a: a[..., order] if a.ndim else a, moments)
    return jax.tree.map(lambda a: a[np.ix_(*[order] * a.ndim)], moments)


def bare(moments: Moments) -> Moments:
    """With the structure that all moments share, so that they share programs too."""
    if moments._is_far or names_of(moments):
        return dataclasses.replace(moments, feature_names=None, _is_far=False)
    return moments


def as_data(
    x: Any,
    weights: Any,
    ddof: float,
    center: bool,
    scaled: bool = False,
    names: Names | None = None,
) -> tuple[RowSource | Moments, tuple[int, ...], Names | None]:
    """Rows or their moments in the order of `names`, the shape that bounds `k`, and their names."""
    if isinstance(x, Sketch):
        raise TypeError("This needs the d×d covariance, which a Sketch lacks. Use fit_moments.")
    if isinstance(x, Moments):
        require_moments(x)
        if weights is not None:
            raise ValueError("Moments hold no rows to weight. Give the weights to update_moments.")
        return bare(in_order_of(x, names)), x.mean.shape * 2, joined(names, names_of(x))
    table = as_data_set(x, weights, ddof).in_order_of(names)
    return checked_rows(table, center, scaled), table.x.shape, table.names
