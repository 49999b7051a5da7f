"""Data that comes in pieces: mergeable means and covariances, and streams larger than memory."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxpca._autodiff.scatter import scatter_of
from jaxpca._base import floats
from jaxpca._base.batches import as_batch, from_batch
from jaxpca._base.extras import needs_extra
from jaxpca._base.host import is_concrete, is_scipy, on_host, spans
from jaxpca._base.noise import count_slack
from jaxpca._base.program import program
from jaxpca._base.results import Moments, PCAResult, Sketch
from jaxpca._data.dense import RowSource
from jaxpca._data.matrices import covariance_source
from jaxpca._data.moments import Sum, exact, merge_along, merge_pair, of_precise_rows, pack_moments
from jaxpca._data.problem import Hints, Options
from jaxpca._input import arguments as check
from jaxpca._input import placement
from jaxpca._input.chunks import Chunks, default_rows, pack
from jaxpca._input.device import require_in_range, samples_to_device
from jaxpca._input.moments import bare, in_order_of, rank_of, require_moments, require_within_rank
from jaxpca._input.names import joined, named, names_of
from jaxpca._input.options import as_hints, as_options, as_request
from jaxpca._input.table import Table, as_table, require_enough
from jaxpca._model import sketch
from jaxpca._model.fitting import fit_source
from jaxpca._model.mean import exact_mean, from_numpy, with_exact_mean
from jaxpca._numpy import scatter as host
from jaxpca._numpy.fit import fit_scatter

_SMALLEST_PARCEL = 256  # rows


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
    merge: Any = sketch.merge_sketches_along if isinstance(moments, Sketch) else merge_along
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
    return named(_solve_moments(moments, hints, options), names)


def _moments_of(rows: RowSource) -> Moments:
    count, shift, offset, unit, _, matrix, _ = from_batch(scatter_of(as_batch(rows), True))
    return pack_moments(exact(count), floats.two_sum(shift, offset), unit, exact(matrix))


@program
def _absorb_rows(
    moments: Moments, rows: RowSource, origin: Sum | None, decay: Array | None
) -> Moments:
    if decay is not None:
        decay = jnp.where((decay >= 0) & (decay <= 1), decay, jnp.nan).astype(moments.count.dtype)
        count, error = moments.count * decay, moments._count_error * decay
        moments = dataclasses.replace(moments, count=count, _count_error=error)
    if not rows.x.size:
        return moments
    rows = RowSource(rows.x.reshape(-1, len(moments.mean)), jax.tree.map(jnp.ravel, rows.weights))
    if rows.dtype != moments.mean.dtype:
        rows = rows._replace(x=floats.cast("x", rows.x, moments.mean.dtype))
    added = (sketch.sketch_of if isinstance(moments, Sketch) else _moments_of)(rows.guarded(None))
    if origin is not None:
        high, error = floats.two_sum(origin[0].astype(rows.dtype), added.mean)
        mean, error = floats.two_sum(high, error + origin[1].astype(rows.dtype) + added._mean_error)
        added = dataclasses.replace(added, mean=mean, _mean_error=error)
    return _merged(moments, added)


def _absorb(
    moments: Moments, table: Table, decay: Array | None = None, length: int | None = None
) -> Moments:
    """Add dense rows by the compiled program. Host rows may be padded to a `length`."""
    rows, origin = samples_to_device(table, center=True, length=length)
    if origin is not None:
        origin = floats.split_float(origin, table.dtype)
    return _absorb_rows(moments, rows, origin, decay)


def _update_compiled(moments: Moments, table: Table, decay: Array | None, padded: bool) -> Moments:
    table.require_finite()
    if not (padded or is_scipy(table.x)) or 0 in table.x.shape:
        return _absorb(moments, table, decay)
    table = table.flattened()
    n, d = table.x.shape
    for rows in spans(n, default_rows(d, rank_of(moments))):
        part = table.part(rows)
        part = part._replace(x=part.x.toarray()) if is_scipy(part.x) else part
        length = placement.padded_length(len(part.x)) if padded else None
        moments, decay = _absorb(moments, part, decay, length), None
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
    return sketch.empty_sketch(d, rank, dtype) if rank else host.empty_moments(d, dtype, jnp)


@program
def _merged(a: Any, b: Any) -> Moments:
    return sketch.merge_sketches(a, b) if isinstance(a, Sketch) else merge_pair(a, b)


@program
def _solve(moments: Moments, hints: Hints, *, options: Options) -> PCAResult:
    if isinstance(moments, Sketch):
        model = sketch.fit_sketch(moments, hints, options)
    else:
        model = fit_source(covariance_source(moments, options.center, options.ddof), hints, options)
    if not options.center:
        return model
    return dataclasses.replace(model, mean=jnp.where(jnp.isnan(model.mean), np.nan, moments.mean))


def _solve_moments(moments: Moments, hints: Hints, options: Options) -> PCAResult:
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


def fit_stream(
    source: Any,
    /,
    n_components: int | None = None,
    *,
    rank: int | None = None,
    chunk_rows: int | None = None,
    progress: bool = False,
    solver: str = "auto",
    center: bool = True,
    scale: Any = False,
    weights: Any = None,
    ddof: float = 1,
    init: Any = None,
    key: Array | None = None,
    tol: float | Array | None = None,
    max_steps: int | None = None,
) -> PCAResult:
    """Fit data that is read once, a chunk at a time. It keeps only the mean and covariance.

    Parameters
    ----------
    source : iterable of (m, ..., d) chunks, or an (n, ..., d) object with row slices
        It may be a generator, an `np.memmap`, an h5py or zarr array, or a `scipy.sparse` matrix.
        All axes but the last are pooled as rows. A chunk may be a pair `(x, mask)`, with a boolean
        for each row.
    n_components : int, optional
        The default is all `min(n, d)`, or the `rank` if that is fewer.
    rank : int, optional
        Keep a `Sketch` of so many directions, and no d×d matrix. `fit_moments` says how it errs.
    chunk_rows : int, optional
        The number of rows that are taken at a time. The default makes about 32 MB. With a `rank`,
        it is at most 128, or just over the rank.
    progress : bool
        Whether to show a progress bar, which needs the extra `progress`.
    weights : (n, ...) array, optional
        There must be one for each row of the whole source.
    solver, center, scale, ddof, init, key, tol, max_steps
        As for `fit`.

    Raises
    ------
    ValueError
        If a chunk is bad, in which case the message gives its position. It is also raised if the
        source is empty, if a variance overflows, or if d×d arrays would not fit in memory.

    Examples
    --------
    >>> model = jaxpca.fit_stream((x[i : i + 40] for i in range(0, 150, 40)), 2)
    >>> np.allclose(model.components, jaxpca.fit(x, 2).components, atol=1e-4)
    True
    """
    options = as_options(solver, center, scale, ddof, max_steps)
    rows = None if chunk_rows is None else check.integer("chunk_rows", chunk_rows, 1)
    rank = None if rank is None else check.integer("rank", rank, 1)
    source = Chunks(source, rows, rank, weights)
    if check.flag("progress", progress):
        with needs_extra("progress", "progress=True"):
            from tqdm.auto import tqdm
    if source.shape and not rank:  # before anything is read
        placement.require_room_for_moments(source.shape[-1], np.dtype("float32"))
    chunks = iter(source)
    first = next(chunks, None)
    if first is None:
        raise ValueError("The source is empty. A generator can be read only once.")
    d, dtype = first.x.shape[1], first.dtype
    rows, wide = rows or default_rows(d, rank), floats.wide_dtype(dtype)
    # Bad options are refused now, and not after the whole source has been read.
    early = init if n_components else None
    k = 1 if n_components is None else n_components
    hints, options = as_hints((d, d), k, options, early, key, tol, scale, source.names)
    require_within_rank(rank, options)
    by_numpy = first.host_platform(hints) == "cpu" and options.solver == "auto" and not rank

    parcels = pack(itertools.chain(iter([first]), chunks), rows, stable=bool(source.shape))
    parcels = _counted(parcels, tqdm, source.shape) if progress else parcels
    is_precise, first = first.is_precise, None  # so that a wide chunk is not kept to the end
    if by_numpy:
        placement.require_room_for_moments(d, wide)
        nothing = host.from_moments(host.empty_moments(d, wide))
        scatter = _summed(source, parcels, _add_by_numpy, nothing)
        count = np.asarray(scatter.n_samples)
    else:
        add = functools.partial(_add_compiled, rows)
        moments = _summed(source, parcels, add, init_moments(d, rank=rank, dtype=dtype))
        count = np.asarray(moments.count)
    n, names = source.count, source.names
    if not n:
        raise ValueError("The source is empty: none of its chunks has a row.")
    what = "The number of rows" if weights is None and count == n else "sum(weights)"
    require_enough(count, options.ddof, count_slack(dtype, dtype), what)

    k = min(n, d, rank or d) if n_components is None else n_components
    hints, options = as_hints((n, d), k, options, init, key, tol, scale, names)
    if by_numpy:
        stored = max(source.dtypes, key=floats.stored_rounding)
        model = fit_scatter(scatter, stored, wide, as_request(hints, options, dtype))
        model = from_numpy(model, stored)
    else:
        moments = of_precise_rows(moments) if is_precise else moments
        model = _solve_moments(moments, hints, options)
    if not np.isfinite(np.asarray(model.total_variance)):
        raise ValueError(
            f"The variance of the source is too small or too large for {dtype}. Rescale the data, "
            'or call jax.config.update("jax_enable_x64", True) and pass float64.'
        )
    return named(model, names)


def _counted(parcels: Iterable[Table], tqdm: Any, shape: tuple | None) -> Iterator[Table]:
    total = math.prod(shape[:-1]) if shape else None
    with tqdm(total=total, unit=" rows", unit_scale=True, desc="fit_stream") as bar:
        for parcel in parcels:
            yield parcel
            bar.update(len(parcel.x))


def _summed(source: Chunks, parcels: Iterable[Table], add: Callable, total: Any) -> Any:
    """Only if a parcel has spoiled the mean is it searched for the cause."""
    start, running = 0, None
    for parcel in itertools.chain(parcels, [None]):
        if running:  # a device has worked on that parcel while this one was read
            if not np.isfinite(total.mean).all():
                source.refuse(running, start, total.mean.dtype)
            start += len(running.x)
        total, running = add(total, parcel) if parcel else total, parcel
    return total


def _add_by_numpy(total: host.Scatter, parcel: Table) -> host.Scatter:
    """There is no second pass to recover small variances, so the products are formed in 64 bits."""
    added = host.scatter_of(np.asarray(parcel.x), parcel.weights, total.mean.dtype)
    return host.merged(total, added)


def _add_compiled(rows: int, moments: Moments, parcel: Table) -> Moments:
    length = min(max(placement.round_up(len(parcel.x)), _SMALLEST_PARCEL), rows)
    is_short = on_host(parcel.x) and len(parcel.x) < length
    return _absorb(moments, parcel, None, length if is_short else None)
