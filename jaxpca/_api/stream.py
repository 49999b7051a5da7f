"""PCA of data that is larger than memory."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from jax import Array

from jaxpca._api.moments import absorb, init_moments, solve_moments
from jaxpca._base.extras import needs_extra
from jaxpca._base.floats import stored_rounding, wide_dtype
from jaxpca._base.host import on_host
from jaxpca._base.noise import count_slack
from jaxpca._base.results import Moments, PCAResult
from jaxpca._data.moments import of_precise_rows
from jaxpca._input import arguments as check
from jaxpca._input.arrays import require_enough
from jaxpca._input.chunks import Chunks, Parcel, default_rows, pack
from jaxpca._input.moments import require_within_rank
from jaxpca._input.names import named
from jaxpca._input.options import as_hints, as_options, as_request
from jaxpca._input.placement import require_room_for_moments, round_up
from jaxpca._model.mean import from_numpy
from jaxpca._numpy.fit import fit_scatter
from jaxpca._numpy.scatter import Scatter, empty_moments, from_moments, merged, scatter_of

_SMALLEST_PARCEL = 256  # rows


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
    counted = _progress_bar(check.flag("progress", progress), source)
    if source.shape and not rank:  # before anything is read
        require_room_for_moments(source.shape[-1], np.dtype("float32"))
    chunks = iter(source)
    first = next(chunks, None)
    if first is None:
        raise ValueError("The source is empty. A generator can be read only once.")
    d, dtype = first.x.shape[1], first.dtype
    rows, wide = rows or default_rows(d, rank), wide_dtype(dtype)
    # Bad options are refused now, and not after the whole source has been read.
    early = init if n_components else None
    k = 1 if n_components is None else n_components
    hints, options = as_hints((d, d), k, options, early, key, tol, scale, source.names)
    require_within_rank(rank, options)
    by_numpy = first.host_platform(hints) == "cpu" and options.solver == "auto" and not rank

    parcels = counted(pack(itertools.chain(iter([first]), chunks), rows, stable=bool(source.shape)))
    is_precise, first = first.is_precise, None  # so that a wide chunk is not kept to the end
    if by_numpy:
        require_room_for_moments(d, wide)
        scatter, stored = _sum_by_numpy(parcels, d, wide)
        count = np.asarray(scatter.n_samples)
    else:
        moments = _sum_compiled(parcels, init_moments(d, rank=rank, dtype=dtype), rows)
        count = np.asarray(moments.count)
    n, names = source.count, source.names
    if not n:
        raise ValueError("The source is empty: none of its chunks has a row.")
    what = "The number of rows" if weights is None and count == n else "sum(weights)"
    require_enough(count, options.ddof, count_slack(dtype, dtype), what)

    k = min(n, d, rank or d) if n_components is None else n_components
    hints, options = as_hints((n, d), k, options, init, key, tol, scale, names)
    if by_numpy:
        model = fit_scatter(scatter, stored, wide, as_request(hints, options, dtype))
        model = from_numpy(model, stored)
    else:
        moments = of_precise_rows(moments) if is_precise else moments
        model = solve_moments(moments, hints, options)
    if not np.isfinite(np.asarray(model.total_variance)):
        raise ValueError(
            f"The variance of the source is too small or too large for {dtype}. Rescale the data, "
            'or call jax.config.update("jax_enable_x64", True) and pass float64.'
        )
    return named(model, names)


def _progress_bar(shown: bool, source: Chunks) -> Callable[[Iterable[Parcel]], Iterator[Parcel]]:
    """A function that passes parcels on, and counts their rows if the bar is `shown`."""
    if not shown:
        return iter
    with needs_extra("progress", "progress=True"):
        from tqdm.auto import tqdm

    def counted(parcels: Iterable[Parcel]) -> Iterator[Parcel]:
        total = math.prod(source.shape[:-1]) if source.shape else None
        with tqdm(total=total, unit=" rows", unit_scale=True, desc="fit_stream") as bar:
            for parcel in parcels:
                yield parcel
                bar.update(len(parcel.x))

    return counted


def _require_sound(mean: Any, parcel: Parcel) -> None:
    """Only if a parcel has spoiled the mean is it searched for the cause."""
    if not np.isfinite(mean).all():
        parcel.require_finite()
        raise ValueError(f"chunk {parcel.pieces[0].chunk} has values too large for {mean.dtype}.")


def _sum_by_numpy(parcels: Iterable[Parcel], d: int, wide: np.dtype) -> tuple[Scatter, np.dtype]:
    """With the coarsest dtype that the rows had.

    There is no second pass to recover small variances, so the products are formed in 64 bits.
    """
    total, dtypes = from_moments(empty_moments(d, wide)), {np.dtype(int)}
    for parcel in parcels:
        total = merged(total, scatter_of(np.asarray(parcel.x), parcel.table.weights, wide))
        _require_sound(total.mean, parcel)
        dtypes.add(parcel.x.dtype)
    return total, max(dtypes, key=stored_rounding)


def _sum_compiled(parcels: Iterable[Parcel], moments: Moments, rows: int) -> Moments:
    running = None
    for parcel in parcels:
        length = min(max(round_up(len(parcel.x)), _SMALLEST_PARCEL), rows)
        is_short = on_host(parcel.x) and len(parcel.x) < length
        if running:  # the device has worked on that parcel while this one was read
            _require_sound(moments.mean, running)
        moments, running = absorb(moments, parcel.table, None, length if is_short else None), parcel
    if running:
        _require_sound(moments.mean, running)
    return moments
