"""The mean of a model, which may need more digits than its other arrays.

JAX has no arrays of 64 bits without `jax_enable_x64`, so such a mean stays in NumPy.
"""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxpca._base.floats import loses_digits, split_float
from jaxpca._base.host import on_host
from jaxpca._base.numerics import abs2
from jaxpca._base.printing import is_concrete
from jaxpca._base.program import leading_axes, program_split_by
from jaxpca._base.results import PCAResult

_VISIBLE = 1e-4  # of a standard deviation


@np.errstate(all="ignore")
def _rounding_shows(model: PCAResult, mean: np.ndarray) -> bool:
    """Whether rounding this mean to the model's dtype would show in its scores."""
    components, variances = np.asarray(model.components), np.asarray(model.explained_variance)
    error = np.where(np.isnan(mean), 0, mean - mean.astype(components.dtype))
    error /= np.asarray(model.scale)
    along = abs2(np.vecdot(components, error[..., None, :]))
    shows_along = (along > _VISIBLE**2 * variances) & (variances > 0)
    shows_outside = abs2(error).sum(-1) > _VISIBLE**2 * np.asarray(model.total_variance)
    return bool(shows_along.any() or shows_outside.any())


def with_exact_mean(model: PCAResult, mean: np.ndarray) -> PCAResult:
    """With this host `mean` in the place of its rounded one, if the scores need it."""
    if not (loses_digits(mean.dtype) and is_concrete(model.mean) and _rounding_shows(model, mean)):
        return model
    exact: Any = np.broadcast_to(mean, model.mean.shape).copy()
    return dataclasses.replace(model, mean=exact)


@program_split_by(lambda mean, *_: leading_axes(mean, mean.ndim - 1))
def _shifted(mean: Array, high: Array, low: Array) -> Array:
    return (mean + high) + low


def shifted(mean: Any, by: Any) -> Any:
    """`mean + by`, where the two may cancel."""
    if on_host(mean) and on_host(by):
        return mean + by
    return _shifted(mean, *split_float(by, jax.dtypes.canonicalize_dtype(by.dtype)))


def with_origin(model: PCAResult, origin: Any) -> PCAResult:
    """The model of rows from which this origin had been subtracted."""
    if origin is None:
        return model
    moved = dataclasses.replace(model, mean=shifted(model.mean, origin))
    if on_host(origin) and is_concrete(model.mean):
        return with_exact_mean(moved, np.asarray(model.mean) + origin)
    return moved
