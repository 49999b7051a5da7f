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
    working_dtype,
)
from jaxpca._base.noise import count_slack
from jaxpca._base.numerics import adjoint, diagonal, divide, root
from jaxpca._base.printing import is_concrete
from jaxpca._base.program import program
from jaxpca._base.results import Moments, Names, PCAResult
from jaxpca._data.covariance import CovarianceSource
from jaxpca._data.dense import RowSource
from jaxpca._engine.problem import Needs, Options
from jaxpca._impl.fitting import fit_source, from_numpy
from jaxpca._impl.on_demand import fit_on_demand
from jaxpca._impl.options import Hints, as_request
from jaxpca._input import placement
from jaxpca._input.device import checked_rows
from jaxpca._input.names import column_order, joined, names_of
from jaxpca._input.table import as_data_set
from jaxpca._model.mean import with_exact_mean
from jaxpca._numpy import scatter as host
from jaxpca._numpy.fit import fit_scatter

Sum = tuple[Array, Array]  # a value, and what rounding has taken from it


def pack_moments(count: Sum, mean: Sum, unit: Array, matrix: Sum) -> Moments:
    errors = {"_count_error": count[1], "_mean_error": mean[1], "_matrix_error": matrix[1]}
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


def of_precise_rows(moments: Moments, *causes: bool) -> Moments:
    """The same new moments, marked if any cause holds. Like names, that is no part of the tree."""
    if any(causes):
        object.__setattr__(moments, "_precise_rows", True)
    return moments


def _has_exact_mean(moments: Moments, center: bool) -> bool:
    return center and moments._precise_rows and is_concrete(moments.mean)


def _near_zero(moments: Moments) -> Moments:
    """With a mean as small as its own error, beside which a timestamp does not look constant."""
    mean: Any = np.asarray(moments.mean) * epsilon(moments.mean.dtype)
    return dataclasses.replace(moments, mean=mean, _mean_error=0 * mean)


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
        held = in_order_of(x, names)
        held = _near_zero(held) if _has_exact_mean(x, center) else held
        return Data(held, x.mean.shape * 2, joined(names, names_of(x)))
    table = as_data_set(x, weights, ddof).in_order_of(names)
    return Data(checked_rows(table, center, scaled), table.x.shape, table.names)


def covariance_source(moments: Moments, center: bool, ddof: float) -> CovarianceSource:
    """NaN if the count is not above `ddof`."""
    count, mean, unit, matrix = moments.count, moments.mean, moments._unit, moments._matrix
    if not center:
        unit = power_of_two(jnp.maximum(unit * root(diagonal(matrix)), abs(mean)))
        ratio, offset = moments._unit / unit, mean / unit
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

    spread = jnp.maximum(parts._unit * root(diagonal(parts._matrix)), abs(apart - move))
    unit = power_of_two(greatest(root(share) * spread))
    ratio = jnp.where(share == 0, 0, parts._unit / unit)[:, None]
    matrix, error = (a * ratio.mT * ratio for a in (parts._matrix, parts._matrix_error))
    base_matrix, base_error, between = base(matrix), base(error), ((apart - move) / unit)[:, None]
    within = (matrix - base_matrix) + (error - base_error)
    change = total(share[:, None] * within + share[:, None] * adjoint(between) * between)
    return pack_moments(count, mean, unit, two_sum(base_matrix, change + base_error))


@program
def merged(a: Moments, b: Moments) -> Moments:
    """`merge_moments` without its checks."""
    return combine(jax.tree.map(lambda *pair: jnp.stack(pair), a, b), None)


@program
def _solve(moments: Moments, hints: Hints, *, options: Options, needs: Needs) -> PCAResult:
    source = covariance_source(moments, options.center, options.ddof)
    return fit_source(source, hints, options, needs)


def solve_moments(moments: Moments, hints: Hints, options: Options) -> PCAResult:
    """`fit_moments` without its checks."""
    if _has_exact_mean(moments, options.center):
        model = solve_moments(_near_zero(moments), hints, options)
        mean = np.asarray(moments.mean)
        exact = mean.astype(np.result_type(mean, float)) + np.asarray(moments._mean_error)
        return with_exact_mean(dataclasses.replace(model, mean=moments.mean), exact)
    dtype = moments.mean.dtype
    if placement.eager_platform(moments, hints) == "cpu" and options.solver == "auto":
        request = as_request(hints, options, working_dtype(dtype))
        model = fit_scatter(host.from_moments(moments), dtype, dtype, request)
        return from_numpy(model, working_dtype(dtype))
    return fit_on_demand(_solve, moments, hints, options=options)
