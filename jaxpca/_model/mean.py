"""The mean of a model, which may need more digits than its other arrays.

JAX has no arrays of 64 bits without `jax_enable_x64`, so such a mean stays in NumPy. Where
JAX has rounded it, the model's `mean_remainder` has the other digits.
"""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxpca._base.floats import epsilon, loses_digits, split_float, two_sum, wide_dtype
from jaxpca._base.host import is_concrete, on_host
from jaxpca._base.noise import VISIBLE_SHIFT
from jaxpca._base.numerics import abs2, namespace
from jaxpca._base.program import leading_axes, program_split_by
from jaxpca._base.results import PCAResult


@np.errstate(all="ignore")
def _rounding_shows(model: PCAResult, mean: np.ndarray) -> bool:
    """Whether rounding this mean to the model's dtype would show in its scores."""
    components, variances = np.asarray(model.components), np.asarray(model.explained_variance)
    error = np.where(np.isnan(mean), 0, mean - mean.astype(components.dtype))
    error /= np.asarray(model.scale)
    along = abs2(np.vecdot(components, error[..., None, :]))
    shows_along = (along > VISIBLE_SHIFT**2 * variances) & (variances > 0)
    shows_outside = abs2(error).sum(-1) > VISIBLE_SHIFT**2 * np.asarray(model.total_variance)
    return bool(shows_along.any() or shows_outside.any())


def with_exact_mean(model: PCAResult, mean: np.ndarray) -> PCAResult:
    """With this host `mean` in the place of its rounded one, if the scores need it."""
    if not (loses_digits(mean.dtype) and is_concrete(model.mean) and _rounding_shows(model, mean)):
        return model
    exact: Any = np.broadcast_to(mean, model.mean.shape).copy()
    return dataclasses.replace(model, mean=exact)


def from_numpy(model: PCAResult, stored: np.dtype) -> PCAResult:
    """On the device, from the NumPy implementation's model of data of this dtype."""
    mean = np.asarray(model.mean)
    with np.errstate(all="ignore"):
        rounded: Any = mean.astype(model.components.dtype)
    placed = jax.device_put(dataclasses.replace(model, mean=rounded, mean_remainder=None))
    return with_exact_mean(placed, mean) if loses_digits(stored) else placed


def exact_mean(mean: Any, remainder: Any) -> np.ndarray:
    """On the host, with all of its digits."""
    mean = np.asarray(mean)
    if remainder is None or mean.dtype != remainder.dtype:
        return mean
    return mean.astype(wide_dtype(mean.dtype)) + own_remainder(mean, np.asarray(remainder))


def own_remainder(mean: Any, remainder: Any) -> Any:
    """0 if this mean has not been rounded, or is another that `dataclasses.replace` put there."""
    if remainder is None or remainder.dtype != mean.dtype:
        return 0
    is_own = abs(remainder) <= epsilon(remainder.dtype) * abs(mean)
    return namespace(mean, remainder).where(is_own, remainder, 0)


@program_split_by(lambda mean, *_: leading_axes(mean, mean.ndim - 1))
def _shifted(mean: Array, remainder: Array | None, high: Array, low: Array) -> tuple[Array, Array]:
    moved, lost = two_sum(mean, high)
    return two_sum(moved, lost + low + own_remainder(mean, remainder))


def shifted(mean: Any, remainder: Any, by: Any) -> tuple[Any, Any]:
    """`mean + remainder + by`, where those may cancel, and what rounding takes from that."""
    return _shifted(mean, remainder, *split_float(by, jax.dtypes.canonicalize_dtype(by.dtype)))


def with_origin(model: PCAResult, origin: Any) -> PCAResult:
    """The model of rows from which this origin had been subtracted."""
    if origin is None:
        return model
    mean, remainder = shifted(model.mean, None, origin)
    moved = dataclasses.replace(model, mean=mean)
    if not on_host(origin):
        return moved
    if is_concrete(model.mean):
        return with_exact_mean(moved, np.asarray(model.mean) + origin)
    return dataclasses.replace(moved, mean_remainder=remainder)
