"""Making, merging and solving moments."""

import dataclasses
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpca._base.floats import (
    epsilon,
    power_of_two,
    standard_promotion,
    two_sum,
    wide_dtype,
    working_dtype,
)
from jaxpca._base.noise import count_slack, is_far_from_zero
from jaxpca._base.numerics import adjoint, diagonal, divide, root
from jaxpca._base.printing import is_concrete
from jaxpca._base.program import program
from jaxpca._base.results import Moments, Names, PCAResult
from jaxpca._data.covariance import CovarianceSource
from jaxpca._data.dense import RowSource
from jaxpca._engine.problem import Options
from jaxpca._impl.fitting import fit_source, from_numpy
from jaxpca._impl.options import Hints, as_request
from jaxpca._input import placement
from jaxpca._input.device import checked_rows
from jaxpca._input.names import column_order, joined, names_of
from jaxpca._input.table import as_data_set
from jaxpca._model.mean import exact_mean, with_exact_mean
from jaxpca._numpy import scatter as host
from jaxpca._numpy.fit import fit_scatter

Sum = tuple[Array, Array]  # a value, and what rounding has taken from it


def pack_moments(count: Sum, mean: Sum, unit: Array, matrix: Sum) -> Moments:
    errors: Any = {"_count_error": count[1], "_mean_error": mean[1], "_matrix_error": matrix[1]}
    return Moments(count=count[0], mean=mean[0], _unit=unit, _matrix=matrix[0], **errors)


@program
def _zeros(*, d: int, dtype: np.dtype) -> Moments:
    return host.empty_moments(d, dtype, jnp)


def no_moments(d: int, dtype: np.dtype) -> Moments:
    if placement.eager_platform() == "cpu":
        return jax.device_put(host.empty_moments(d, dtype))
    return _zeros(d=d, dtype=dtype)


def require_moments(value: Any, weights: Any = None) -> None:
    if not isinstance(value, Moments):
        raise TypeError(f"Expected Moments, as from init_moments, got {type(value).__name__}.")
    if value.mean.ndim != 1:
        raise ValueError(f"This is a batch of Moments of shape {value.count.shape}. Use jax.vmap.")
    if weights is not None:
        raise ValueError("Moments hold no rows to weight. Give the weights to update_moments.")


def in_order_of(moments: Moments, wanted: Names | None) -> Moments:
    order = column_order("the moments", names_of(moments), wanted)
    if order is None:
        return moments
    return jax.tree.map(lambda a: a[np.ix_(*[order] * a.ndim)], moments)


def _from_precise_rows(moments: Moments) -> Array:
    """Whether any of their rows had more digits than the moments' dtype."""
    return moments._unit[..., 0] < 0


def of_precise_rows(moments: Moments) -> Moments:
    """Marked as those of rows that had more digits than the moments' dtype."""
    if not is_concrete(moments._unit):
        return dataclasses.replace(moments, _unit=-abs(moments._unit))
    unit = -abs(np.asarray(moments._unit))  # which is near each column's spread
    is_far = is_far_from_zero(moments.mean, unit)
    return dataclasses.replace(moments, _unit=jax.device_put(unit), _is_far=is_far)


def bare(moments: Moments) -> Moments:
    """With the structure that all moments share, so that they share programs too."""
    if moments._is_far or names_of(moments):
        return dataclasses.replace(moments, feature_names=None, _is_far=False)
    return moments


class Data(NamedTuple):
    """Rows or their moments, for a function that takes either."""

    held: RowSource | Moments
    shape: tuple[int, ...]  # which bounds the number of components
    names: Names | None


def as_data(
    x: Any,
    weights: Any,
    ddof: float,
    center: bool,
    scaled: bool = False,
    names: Names | None = None,
) -> Data:
    """With the columns in the order of `names`."""
    if isinstance(x, Moments):
        require_moments(x, weights)
        return Data(bare(in_order_of(x, names)), x.mean.shape * 2, joined(names, names_of(x)))
    table = as_data_set(x, weights, ddof).in_order_of(names)
    return Data(checked_rows(table, center, scaled), table.x.shape, table.names)


def covariance_source(moments: Moments, center: bool, ddof: float) -> CovarianceSource:
    """NaN if the count is not above `ddof`. Its mean says only how finely the rows were stored."""
    count, mean, unit, matrix = moments.count, moments.mean, abs(moments._unit), moments._matrix
    if center:
        # Beside a mean as small as its own error, a timestamp does not look constant.
        mean = jnp.where(_from_precise_rows(moments), epsilon(mean.dtype) * mean, mean)
    else:
        unit = power_of_two(jnp.maximum(unit * root(diagonal(matrix)), abs(mean)))
        ratio, offset = abs(moments._unit) / unit, mean / unit
        matrix = matrix * ratio[:, None] * ratio + offset.conj()[:, None] * offset
        mean = jnp.zeros_like(mean)
    enough = count * (1 - count_slack(count.dtype, count.dtype)) > ddof
    matrix *= count / jnp.where(enough, count - ddof, jnp.nan)
    return CovarianceSource(matrix, unit, mean, count)


@standard_promotion()
def combine(parts: Moments, axis: Hashable | None) -> Moments:
    """The one merge formula, over the first axis of `parts` and over a named axis if given.

    The result is the heaviest part plus a correction from each of the others. The corrections
    shrink as data accumulates, so each sum keeps what its rounding lost.
    """

    def total(a: Array) -> Array:
        return a.sum(0) if axis is None else lax.psum(a.sum(0), axis)

    def greatest(a: Array) -> Array:
        a = lax.stop_gradient(a).max(0)
        return a if axis is None else lax.pmax(a, axis)

    index = jnp.arange(len(parts.count)) if axis is None else lax.axis_index(axis)[None]
    heaviest = index == greatest(jnp.where(parts.count == greatest(parts.count), index, -1))

    def base(a: Array) -> Array:
        return total(jnp.where(heaviest.reshape(-1, *[1] * (a.ndim - 1)), a, 0))

    rest = total(jnp.where(heaviest, 0, parts.count) + parts._count_error)
    count = two_sum(base(parts.count), rest)
    share = divide(parts.count, count[0])[:, None]

    base_mean, base_mean_error = base(parts.mean), base(parts._mean_error)
    apart = (parts.mean - base_mean) + (parts._mean_error - base_mean_error)
    apart = jnp.where(share == 0, 0, apart)
    move = total(share * apart)
    mean = two_sum(base_mean, move + base_mean_error)

    spread = jnp.maximum(abs(parts._unit) * root(diagonal(parts._matrix)), abs(apart - move))
    unit = power_of_two(greatest(root(share) * spread))
    ratio = jnp.where(share == 0, 0, abs(parts._unit) / unit)[:, None]
    matrix, error = (a * ratio.mT * ratio for a in (parts._matrix, parts._matrix_error))
    base_matrix, base_error, between = base(matrix), base(error), ((apart - move) / unit)[:, None]
    within = (matrix - base_matrix) + (error - base_error)
    change = total(share[:, None] * within + share[:, None] * adjoint(between) * between)
    unit = jnp.where(total(_from_precise_rows(parts).astype("int32")) > 0, -unit, unit)
    return pack_moments(count, mean, unit, two_sum(base_matrix, change + base_error))


@program
def merged(a: Moments, b: Moments) -> Moments:
    """`merge_moments` of `bare` moments, without its checks."""
    return combine(jax.tree.map(lambda *pair: jnp.stack(pair), a, b), None)


@program
def _solve(moments: Moments, hints: Hints, *, options: Options) -> PCAResult:
    source = covariance_source(moments, options.center, options.ddof)
    model = fit_source(source, hints, options)
    if not options.center:
        return model
    return dataclasses.replace(model, mean=jnp.where(jnp.isnan(model.mean), np.nan, moments.mean))


def solve_moments(moments: Moments, hints: Hints, options: Options) -> PCAResult:
    """`fit_moments` without its checks."""
    dtype = moments.mean.dtype
    if placement.eager_platform(moments, hints) == "cpu" and options.solver == "auto":
        is_precise = np.asarray(moments._unit)[0] < 0
        stored = wide_dtype(dtype) if is_precise else dtype
        request = as_request(hints, options, working_dtype(dtype))
        model = fit_scatter(host.from_moments(moments), stored, dtype, request)
        return from_numpy(model, stored if is_precise else working_dtype(dtype))
    model = _solve(bare(moments), hints, options=options)
    if not (options.center and moments._is_far):
        return model
    if not is_concrete(model.mean):
        return dataclasses.replace(model, mean_remainder=moments._mean_error)
    return with_exact_mean(model, exact_mean(model.mean, moments._mean_error))
