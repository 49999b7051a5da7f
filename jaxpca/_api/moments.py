"""Mergeable means and covariances, for data that comes in pieces."""

import dataclasses
import os
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxpca._api import arguments as check
from jaxpca._api.arrays import ROW_HINT, as_rows, as_weights, cast, inspected
from jaxpca._api.containers import as_array
from jaxpca._api.names import column_order, in_order, named, names_of
from jaxpca._autodiff.scatter import scatter_of
from jaxpca._base.floats import power_of_two, real_dtype, standard_promotion, two_sum, working_dtype
from jaxpca._base.numerics import adjoint, diagonal, divide, root
from jaxpca._base.program import program
from jaxpca._base.results import Moments, Names
from jaxpca._base.stacks import as_stack, from_stack
from jaxpca._kernels.floors import count_slack
from jaxpca._sources.covariance import CovarianceSource
from jaxpca._sources.rows import RowSource

# An update and the final eigensolver hold about this many d×d arrays at once.
_MATRICES_HELD = 8
Sum = tuple[Array, Array]  # a value, and what rounding has taken from it
Data = RowSource | Moments


def memory_bytes() -> int | None:
    statistics = jax.local_devices()[0].memory_stats()
    if statistics and "bytes_limit" in statistics:
        return statistics["bytes_limit"]
    if "SC_PHYS_PAGES" in getattr(os, "sysconf_names", {}):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return None


def require_room(d: int, dtype: np.dtype) -> None:
    needed, memory = _MATRICES_HELD * d * d * dtype.itemsize, memory_bytes()
    if memory is not None and needed > memory:
        raise ValueError(
            f"Moments of {d} features need about {needed / 1e9:,.0f} GB for their {d}×{d} arrays, "
            f"and the device has {memory / 1e9:,.0f} GB of memory. Use fewer features, or fit, "
            "which forms no such array for wide data or with solver='topk'."
        )


def pack_moments(count: Sum, mean: Sum, unit: Array, matrix: Sum) -> Moments:
    errors = {"_count_error": count[1], "_mean_error": mean[1], "_matrix_error": matrix[1]}
    return Moments(count=count[0], mean=mean[0], _unit=unit, _matrix=matrix[0], **errors)


@program
def _no_moments(*, d: int, dtype: DTypeLike) -> Moments:
    shapes = ((), real_dtype(dtype)), (d, dtype), ((d, d), dtype)
    count, mean, matrix = ((jnp.zeros(*shape), jnp.zeros(*shape)) for shape in shapes)
    return pack_moments(count, mean, jnp.ones(d, real_dtype(dtype)), matrix)


def init_moments(n_features: int, /, *, dtype: DTypeLike | None = None) -> Moments:
    """The moments of no data, which every merge leaves unchanged.

    Parameters
    ----------
    n_features : int
        `d`. The state holds two d×d arrays.
    dtype : dtype, optional
        What chunks are cast to. The default is JAX's default float.

    Examples
    --------
    >>> jaxpca.init_moments(3)
    Moments(count=0, mean=[0, 0, 0])
    """
    d = check.integer("n_features", n_features, 1)
    dtype = working_dtype(float if dtype is None else dtype)
    require_room(d, dtype)
    return _no_moments(d=d, dtype=dtype)


def require_moments(value: Any, weights: Any = None) -> None:
    if not isinstance(value, Moments):
        raise TypeError(f"Expected Moments, as from init_moments, got {type(value).__name__}.")
    if value.mean.ndim != 1:
        raise ValueError(f"This is a batch of Moments of shape {value.count.shape}. Use jax.vmap.")
    if weights is not None:
        raise ValueError("Moments have no rows to weigh. Give the weights to update_moments.")


def as_data(x: Any, weights: Any, ddof: float) -> tuple[Data, tuple[int, int]]:
    """Rows or their moments, and the shape that bounds the number of components."""
    if isinstance(x, Moments):
        require_moments(x, weights)
        return x, (len(x.mean), len(x.mean))
    rows = as_rows(x, weights, ddof)
    return rows, rows.sides


def aligned(data: Data, given: Names | None, wanted: Names | None) -> Any:
    """Rows or their moments, with the columns in the `wanted` order."""
    if isinstance(data, RowSource):
        return data._replace(x=in_order("x", data.x, given, wanted))
    order = column_order("the moments", given, wanted)
    return data if order is None else jax.tree.map(lambda a: a[np.ix_(*[order] * a.ndim)], data)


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
def _combine(parts: Moments, axis: Hashable | None) -> Moments:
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
def _merge(a: Moments, b: Moments) -> Moments:
    return _combine(jax.tree.map(lambda *pair: jnp.stack(pair), a, b), None)


def merge_moments(a: Moments, b: Moments, /) -> Moments:
    """The moments of two sets of rows together.

    Parameters
    ----------
    a, b : Moments
        Of the same `d` features.

    Examples
    --------
    >>> a, b = (jaxpca.update_moments(jaxpca.init_moments(4), part) for part in (x[:9], x[9:]))
    >>> float(jaxpca.merge_moments(a, b).count)
    150.0
    """
    require_moments(a)
    require_moments(b)
    if a.mean.shape != b.mean.shape:
        raise ValueError(f"Cannot merge moments of {len(a.mean)} and {len(b.mean)} features.")
    merged = _merge(a, aligned(b, b.feature_names, a.feature_names))
    return named(merged, a.feature_names or b.feature_names)


def psum_moments(moments: Moments, axis_name: Hashable, /) -> Moments:
    """Merge the moments of all devices or members along a named axis.

    Parameters
    ----------
    moments : Moments
    axis_name : name or tuple of names
        Of `jax.shard_map` or `jax.vmap`, as for `jax.lax.psum`.

    Returns
    -------
    Moments
        The same everywhere along the axis.

    Examples
    --------
    >>> def pooled(part):
    ...     return jaxpca.psum_moments(jaxpca.update_moments(jaxpca.init_moments(4), part), "parts")
    >>> jax.vmap(pooled, axis_name="parts")(x.reshape(3, 50, 4)).count.tolist()
    [150.0, 150.0, 150.0]
    """
    require_moments(moments)
    return _combine(as_stack(moments), axis_name)


@program
def absorb(moments: Moments, rows: RowSource, decay: Array | None) -> Moments:
    """`update_moments` without its checks."""
    if decay is not None:
        decay = jnp.where((decay >= 0) & (decay <= 1), decay, jnp.nan).astype(moments.count.dtype)
        count, error = moments.count * decay, moments._count_error * decay
        moments = dataclasses.replace(moments, count=count, _count_error=error)
    if not rows.x.size:
        return moments
    rows = RowSource(rows.x.reshape(-1, len(moments.mean)), jax.tree.map(jnp.ravel, rows.weights))
    if rows.dtype != moments.mean.dtype:
        rows = rows._replace(x=cast("x", rows.x, moments.mean.dtype))
    scatter = scatter_of(as_stack(rows.guarded(None)), True)
    count, shift, offset, unit, _, matrix = from_stack(scatter)
    counted, formed = ((a, jnp.zeros_like(a)) for a in (count, matrix))
    return _merge(moments, pack_moments(counted, two_sum(shift, offset), unit, formed))


def update_moments(
    moments: Moments, x: Any, /, *, weights: Any = None, decay: float | Array | None = None
) -> Moments:
    """Add a chunk of rows.

    Parameters
    ----------
    moments : Moments
    x : (..., d) array
        Every leading axis counts rows, as in `(batch, time, d)`. It may be empty or fully masked,
        and is cast to the dtype of `moments`.
    weights : (...) array, optional
        As for `fit`.
    decay : float, optional
        From 0 to 1. Multiplies the weight of all that came before. Decayed weights want `ddof=0`.

    Returns
    -------
    Moments
        NaN from here on, if a JAX array held bad values.

    Examples
    --------
    >>> jaxpca.update_moments(jaxpca.init_moments(4), x)
    Moments(count=150, mean=[5.843, 3.057, 3.758, 1.199])
    """
    require_moments(moments)
    a, names, d = as_array("x", x), names_of(x), len(moments.mean)
    if a.shape[-1:] != (d,):
        raise ValueError(
            f"x has {(a.shape or (0,))[-1]} columns, but the moments have {d} features. Its shape "
            f"is {a.shape}, and the features must be on its last axis."
        )
    rows = inspected("x", RowSource(a, as_weights(weights, a.shape[:-1])), ROW_HINT)
    rows = aligned(rows, names, moments.feature_names)
    updated = absorb(moments, rows, check.number("decay", decay, most=1))
    return named(updated, moments.feature_names or names)
