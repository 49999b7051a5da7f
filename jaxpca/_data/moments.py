"""The arithmetic of `Moments`: their mark of precision, and their merging."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpca._base.floats import epsilon, standard_promotion, two_sum
from jaxpca._base.host import is_concrete
from jaxpca._base.merging import Part, alone, in_unit, merge
from jaxpca._base.noise import count_slack, is_far_from_zero
from jaxpca._base.numerics import divide
from jaxpca._base.results import Moments

Sum = tuple[Array, Array]  # a value, and what rounding has taken from it


def exact(a: Array) -> Sum:
    return a, jnp.zeros_like(a)


def pack_moments(count: Sum, mean: Sum, unit: Array, matrix: Sum) -> Moments:
    errors: Any = {"_count_error": count[1], "_mean_error": mean[1], "_matrix_error": matrix[1]}
    return Moments(count=count[0], mean=mean[0], _unit=unit, _matrix=matrix[0], **errors)


def from_precise_rows(moments: Moments) -> Array:
    """Whether any of their rows had more digits than the moments' dtype."""
    return moments._unit[..., 0] < 0


def stored_mean(moments: Moments) -> Array:
    """A mean that says only how finely the rows were stored, for the noise floors."""
    # Beside a mean as small as its own error, a timestamp does not look constant.
    return jnp.where(from_precise_rows(moments), epsilon(moments.mean.dtype), 1) * moments.mean


def unbiasing(moments: Moments, ddof: float) -> Array:
    """What takes their covariance to this `ddof`. It is NaN if the count is not above that."""
    count = moments.count
    enough = count * (1 - count_slack(count.dtype, count.dtype)) > ddof
    return count / jnp.where(enough, count - ddof, jnp.nan)


def of_precise_rows(moments: Moments) -> Moments:
    """Marked as those of rows that had more digits than the moments' dtype."""
    if not is_concrete(moments._unit):
        return dataclasses.replace(moments, _unit=-abs(moments._unit))
    unit = -abs(np.asarray(moments._unit))  # which is near each column's spread
    is_far = is_far_from_zero(moments.mean, unit)
    return dataclasses.replace(moments, _unit=jax.device_put(unit), _is_far=is_far)


def _added(base: Moments, other: Moments, total: Callable, greatest: Callable) -> Moments:
    """The corrections shrink as data accumulates, so each sum keeps what its rounding lost."""
    count = two_sum(base.count, base._count_error + total(other.count + other._count_error))
    heaviest, rest = (
        Part(divide(m.count, count[0]), m.mean, m._mean_error, abs(m._unit), m._matrix)
        for m in (base, other)
    )
    (_, mean, mean_error, unit, kept), change = merge(heaviest, rest, total, greatest)
    matrix = two_sum(kept, change + in_unit(base._matrix_error, heaviest, unit))
    is_precise = from_precise_rows(base) | (total(from_precise_rows(other).astype("int32")) > 0)
    return pack_moments(count, (mean, mean_error), jnp.where(is_precise, -unit, unit), matrix)


def merge_pair(a: Moments, b: Moments) -> Moments:
    """Of two `Moments` of one structure."""
    choose = functools.partial(jnp.where, a.count > b.count)
    return _added(jax.tree.map(choose, a, b), jax.tree.map(choose, b, a), alone, alone)


@standard_promotion()
def merge_along(own: Moments, axis: Hashable) -> Moments:
    """Of the moments of all devices or elements along a named axis."""
    total = functools.partial(lax.psum, axis_name=axis)

    def greatest(a: Array) -> Array:
        return lax.pmax(lax.stop_gradient(a), axis)

    index = lax.axis_index(axis)
    is_base = index == greatest(jnp.where(own.count == greatest(own.count), index, -1))
    base = jax.tree.map(lambda a: total(jnp.where(is_base, a, 0)), own)
    # The heaviest is counted as the base, so among the others it has no weight.
    count, error = (jnp.where(is_base, 0, a) for a in (own.count, own._count_error))
    return _added(base, dataclasses.replace(own, count=count, _count_error=error), total, greatest)
