"""Mergeable means and covariances, for data that comes in pieces."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxpca._autodiff.scatter import scatter_of
from jaxpca._base import floats
from jaxpca._base.batches import as_batch, from_batch
from jaxpca._base.host import is_concrete, is_scipy, spans
from jaxpca._base.program import program
from jaxpca._base.results import Moments, PCAResult, Sketch
from jaxpca._data.covariance import covariance_source
from jaxpca._data.dense import RowSource
from jaxpca._data.moments import Sum, exact, merge_along, merge_pair, of_precise_rows, pack_moments
from jaxpca._engine.problem import Hints, Options
from jaxpca._input import arguments as check
from jaxpca._input import placement
from jaxpca._input.chunks import default_rows
from jaxpca._input.device import require_in_range, samples_to_device
from jaxpca._input.moments import bare, in_order_of, rank_of, require_moments, require_within_rank
from jaxpca._input.names import joined, named, names_of
from jaxpca._input.options import as_hints, as_options, as_request
from jaxpca._input.table import Table, as_table
from jaxpca._model.fitting import fit_source
from jaxpca._model.mean import exact_mean, from_numpy, with_exact_mean
from jaxpca._model.sketch import (
    empty_sketch,
    fit_sketch,
    merge_sketches,
    merge_sketches_along,
    sketch_of,
)
from jaxpca._numpy import scatter as host
from jaxpca._numpy.fit import fit_scatter


def init_moments(
    n_features: int, /, *, rank: int | None = None, dtype: DTypeLike | None = None
) -> Moments:
    """Make the moments of no rows, to which `update_moments` adds.

    Parameters
    ----------
    n_features : int
        The number of columns, `d`. The moments hold two d×d arrays.
    rank : int, optional
        Make a `Sketch` instead, which holds only so many directions, or `d` if that is fewer.
        Take a few times the number of components that you want.
    dtype : dtype, optional
        The dtype of the moments. The default is JAX's default float.

    Examples
    --------
    >>> jaxpca.init_moments(3)
    Moments(count=0, mean=[0, 0, 0])
    """
    d = check.integer("n_features", n_features, 1)
    dtype = floats.working_dtype(float if dtype is None else dtype)
    if rank is not None:
        return _zeros(d=d, rank=min(check.integer("rank", rank, 1), d), dtype=dtype)
    placement.require_room_for_moments(d, dtype)
    if placement.eager_platform() == "cpu":
        return jax.device_put(host.empty_moments(d, dtype))
    return _zeros(d=d, rank=None, dtype=dtype)


def update_moments(
    moments: Moments,
    x: Any,
    /,
    *,
    weights: Any = None,
    decay: float | Array | None = None,
    axis_name: Hashable | None = None,
) -> Moments:
    """Add a chunk of rows.

    Parameters
    ----------
    moments : Moments or Sketch
    x : (..., d) array, data frame or `scipy.sparse` matrix
        All axes but the last are rows, as in `(batch, time, d)`. It may be empty or fully masked.
        The moments keep their own dtype.
    weights : (...) array, optional
        As for `fit`.
    decay : float, optional
        A factor from 0 to 1, which multiplies the weights of all earlier rows. Those are then no
        counts, so read the moments with `ddof=0`.
    axis_name : name or tuple of names, optional
        An axis of `jax.shard_map` or `jax.vmap`. Each device then adds the rows of all, so moments
        that were equal on all devices stay equal, and count each row once.

    Returns
    -------
    Moments
        If a JAX array held bad values, they are NaN, and later updates leave them so.

    Examples
    --------
    >>> jaxpca.update_moments(jaxpca.init_moments(4), x)
    Moments(count=150, mean=[5.843, 3.057, 3.758, 1.199])
    """
    require_moments(moments)
    d, rank = len(moments.mean), rank_of(moments)
    if axis_name is not None:
        none = named(_zeros(d=d, rank=rank, dtype=moments.mean.dtype), names_of(moments))
        added = psum_moments(update_moments(none, x, weights=weights), axis_name)
        return merge_moments(update_moments(moments, added.mean[None][:0], decay=decay), added)
    table = as_table(x, weights, as_held=is_scipy(x))
    if table.x.shape[-1] != d:
        raise ValueError(
            f"x has {table.x.shape[-1]} columns, but the moments have {d} features. Its shape "
            f"is {table.x.shape}, and the features must be on its last axis."
        )
    floats.require_castable("x", table.x, moments.mean.dtype)
    table, decay = table.in_order_of(names_of(moments)), check.number("decay", decay, most=1)
    platform = table.host_platform(moments, decay)
    if platform == "cpu" and rank is None:
        updated = _update_by_numpy(moments, table, decay)
    else:
        updated = _update_compiled(bare(moments), table, decay, padded=platform is not None)
    if moments._is_far:
        updated = dataclasses.replace(updated, _is_far=True)
    return named(of_precise_rows(updated) if table.is_precise else updated, table.names)


def merge_moments(a: Moments, b: Moments, /) -> Moments:
    """The moments of two sets of rows together.

    Parameters
    ----------
    a, b : Moments or Sketch
        They must be of one kind, with the same `d` features. Two sketches get the rank of `a`.

    Examples
    --------
    >>> a, b = (jaxpca.update_moments(jaxpca.init_moments(4), part) for part in (x[:9], x[9:]))
    >>> float(jaxpca.merge_moments(a, b).count)
    150.0
    """
    require_moments(a)
    require_moments(b)
    if type(a) is not type(b):
        raise TypeError("Cannot merge a Sketch with whole Moments. Give both a rank, or neither.")
    if a.mean.shape != b.mean.shape:
        raise ValueError(f"Cannot merge moments of {len(a.mean)} and {len(b.mean)} features.")
    both = _merged(bare(a), bare(in_order_of(b, names_of(a))))
    # A traced merge keeps the structure of `a`, so that a `scan` can carry it.
    both = dataclasses.replace(both, _is_far=a._is_far or (b._is_far and is_concrete(both.mean)))
    return named(both, joined(names_of(a), names_of(b)))


def psum_moments(moments: Moments, axis_name: Hashable, /) -> Moments:
    """Merge the moments of all devices or elements along a named axis.

    Parameters
    ----------
    moments : Moments or Sketch
    axis_name : name or tuple of names
        An axis of `jax.shard_map` or `jax.vmap`, as for `jax.lax.psum`.

    Returns
    -------
    Moments
        They are the same everywhere along the axis.

    Examples
    --------
    >>> def pooled(part):
    ...     return jaxpca.psum_moments(jaxpca.update_moments(jaxpca.init_moments(4), part), "parts")
    >>> jax.vmap(pooled, axis_name="parts")(x.reshape(3, 50, 4)).count.tolist()
    [150.0, 150.0, 150.0]
    """
    require_moments(moments)
    merge: Any = merge_sketches_along if isinstance(moments, Sketch) else merge_along
    pooled = merge(moments, axis=axis_name)
    return jax.tree.unflatten(jax.tree.structure(moments), jax.tree.leaves(pooled))


def fit_moments(
    moments: Moments,
    /,
    n_components: int | None = None,
    *,
    solver: str = "auto",
    center: bool = True,
    scale: Any = False,
    ddof: float = 1,
    init: Any = None,
    key: Array | None = None,
    tol: float | Array | None = None,
    max_steps: int | None = None,
) -> PCAResult:
    """The model of all the rows in `moments`, from their mean and covariance.

    Parameters
    ----------
    moments : Moments or Sketch
        No variance from a sketch is too large, and none is too small by more than
        `info.residual·λ₁`. `info.converged` is false if that residual exceeds a given `tol`.
    n_components : int, optional
        The default is all `d`, or the rank of a sketch.
    solver, center, scale, ddof, init, key, tol, max_steps
        As for `fit`. Pass `ddof=0` if the weights are not counts, as after a decay.

    Returns
    -------
    PCAResult
        It is NaN, with `info.converged` false, if the count is not above `ddof`.

    Examples
    --------
    >>> moments = jaxpca.update_moments(jaxpca.init_moments(4), x)
    >>> round(float(jaxpca.fit_moments(moments, 2).explained_variance[0]), 3)
    4.228
    """
    require_moments(moments)
    options, d = as_options(solver, center, scale, ddof, max_steps), len(moments.mean)
    names, rank = names_of(moments), rank_of(moments)
    k = rank if n_components is None else n_components
    hints, options = as_hints((d, d), k, options, init, key, tol, scale, names)
    require_within_rank(rank, options)
    return named(solve_moments(moments, hints, options), names)


def _moments_of(rows: RowSource) -> Moments:
    count, shift, offset, unit, _, matrix = from_batch(scatter_of(as_batch(rows), True))
    return pack_moments(exact(count), floats.two_sum(shift, offset), unit, exact(matrix))


@program
def _absorb(moments: Moments, rows: RowSource, origin: Sum | None, decay: Array | None) -> Moments:
    if decay is not None:
        decay = jnp.where((decay >= 0) & (decay <= 1), decay, jnp.nan).astype(moments.count.dtype)
        count, error = moments.count * decay, moments._count_error * decay
        moments = dataclasses.replace(moments, count=count, _count_error=error)
    if not rows.x.size:
        return moments
    rows = RowSource(rows.x.reshape(-1, len(moments.mean)), jax.tree.map(jnp.ravel, rows.weights))
    if rows.dtype != moments.mean.dtype:
        rows = rows._replace(x=floats.cast("x", rows.x, moments.mean.dtype))
    added = (sketch_of if isinstance(moments, Sketch) else _moments_of)(rows.guarded(None))
    if origin is not None:
        high, error = floats.two_sum(origin[0].astype(rows.dtype), added.mean)
        mean, error = floats.two_sum(high, error + origin[1].astype(rows.dtype) + added._mean_error)
        added = dataclasses.replace(added, mean=mean, _mean_error=error)
    return _merged(moments, added)


def absorb(
    moments: Moments, table: Table, decay: Array | None = None, length: int | None = None
) -> Moments:
    """Add dense rows by the compiled program. Host rows may be padded to a `length`."""
    rows, origin = samples_to_device(table, center=True, length=length)
    if origin is not None:
        origin = floats.split_float(origin, table.dtype)
    return _absorb(moments, rows, origin, decay)


def _update_compiled(moments: Moments, table: Table, decay: Array | None, padded: bool) -> Moments:
    table.require_finite()
    if not (padded or is_scipy(table.x)) or 0 in table.x.shape:
        return absorb(moments, table, decay)
    table = table.flattened()
    n, d = table.x.shape
    for rows in spans(n, default_rows(d, rank_of(moments))):
        part = table.part(rows)
        part = part._replace(x=part.x.toarray()) if is_scipy(part.x) else part
        length = placement.padded_length(len(part.x)) if padded else None
        moments, decay = absorb(moments, part, decay, length), None
    return moments


def _update_by_numpy(moments: Moments, table: Table, decay: Array | None) -> Moments:
    dtype, (x, weights, _) = moments.mean.dtype, table.flattened()
    added = host.scatter_of(x, weights, dtype)
    limits = np.finfo(dtype)
    # Bad values and those out of range show in the deviations, so only then is there a search.
    if not limits.tiny < added.deviations.max() < limits.max:
        table.require_finite()
        if limits.bits == 32:
            require_in_range("x", x, weights)
    kept = 1.0 if decay is None else float(np.asarray(decay))
    earlier = host.from_moments(moments, kept if 0 <= kept <= 1 else np.nan)
    updated = host.to_moments(host.merged(earlier, added), dtype)
    signed: Any = np.copysign(updated._unit, np.asarray(moments._unit))
    return jax.device_put(dataclasses.replace(updated, _unit=signed))


@program
def _zeros(*, d: int, rank: int | None, dtype: np.dtype) -> Moments:
    return empty_sketch(d, rank, dtype) if rank else host.empty_moments(d, dtype, jnp)


@program
def _merged(a: Any, b: Any) -> Moments:
    return merge_sketches(a, b) if isinstance(a, Sketch) else merge_pair(a, b)


@program
def _solve(moments: Moments, hints: Hints, *, options: Options) -> PCAResult:
    if isinstance(moments, Sketch):
        model = fit_sketch(moments, hints, options)
    else:
        model = fit_source(covariance_source(moments, options.center, options.ddof), hints, options)
    if not options.center:
        return model
    return dataclasses.replace(model, mean=jnp.where(jnp.isnan(model.mean), np.nan, moments.mean))


def solve_moments(moments: Moments, hints: Hints, options: Options) -> PCAResult:
    """`fit_moments` without its checks."""
    dtype, suits_numpy = moments.mean.dtype, options.solver == "auto" and not rank_of(moments)
    if suits_numpy and placement.eager_platform(moments, hints) == "cpu":
        is_precise = np.asarray(moments._unit)[0] < 0
        stored = floats.wide_dtype(dtype) if is_precise else dtype
        request = as_request(hints, options, floats.working_dtype(dtype))
        model = fit_scatter(host.from_moments(moments), stored, dtype, request)
        return from_numpy(model, stored if is_precise else floats.working_dtype(dtype))
    model = _solve(bare(moments), hints, options=options)
    if not (options.center and moments._is_far):
        return model
    if not is_concrete(model.mean):
        return dataclasses.replace(model, mean_remainder=moments._mean_error)
    return with_exact_mean(model, exact_mean(model.mean, moments._mean_error))
