"""Exact PCA of data that is larger than memory."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxpca._api import arguments as check
from jaxpca._api.arrays import as_weights, require_enough
from jaxpca._api.chunks import Chunks, Parcel, is_sliceable, pack
from jaxpca._api.containers import as_array
from jaxpca._api.fit import solve_moments
from jaxpca._api.fitting import as_hints, as_options
from jaxpca._api.moments import absorb, init_moments
from jaxpca._api.names import named
from jaxpca._api.narrowing import narrowed_together
from jaxpca._base.extras import needs_extra
from jaxpca._base.floats import working_dtype
from jaxpca._base.results import Moments, PCAResult
from jaxpca._kernels.floors import count_slack
from jaxpca._sources.rows import RowSource


@contextlib.contextmanager
def _progress_bar(shown: bool, total: int | None) -> Iterator[Callable[[int], Any]]:
    if not shown:
        yield lambda rows: None
        return
    with needs_extra("progress", "progress=True"):
        from tqdm.auto import tqdm
    with tqdm(total=total, unit=" rows", unit_scale=True, desc="fit_stream") as bar:
        yield bar.update


def _require_sound(moments: Moments, parcel: Parcel) -> None:
    """Wait for a parcel, and only if it spoiled the moments, search it for the cause."""
    if np.isfinite(moments.mean).all():
        return
    x, weights = np.asarray(parcel.x), parcel.weights
    faults = np.argwhere(~np.isfinite(x) & (True if weights is None else weights[:, None] != 0))
    if not len(faults):
        raise ValueError(f"chunk {parcel.pieces[0].chunk} has values too large for {x.dtype}.")
    row, column = faults[0]
    cause = "NaN" if np.isnan(x[row, column]) else "inf"
    for piece in parcel.pieces:
        if row < piece.length:
            raise ValueError(
                f"chunk {piece.chunk} has {cause} in its row {piece.row + row}, column {column} "
                f"(row {piece.start + row} of the source). Remove or impute it, or give the row a "
                "weight of 0."
            )
        row -= piece.length


def _read_moments(
    source: Any, weights: Any, chunk_rows: int | None, progress: bool, on_width: Callable
) -> tuple[Moments, Chunks]:
    """The moments of a source, and its spent reader. `on_width` hears `d` before any work."""
    shape = tuple(source.shape) if is_sliceable(source) and len(source.shape) > 1 else None
    if shape and shape[-1]:
        on_width(shape[-1])
        jax.eval_shape(lambda: init_moments(shape[-1], dtype=np.float32))  # before reading
    if weights is not None:
        weights = np.asarray(as_array("weights", weights))
        weights = as_weights(weights, shape[:-1] if shape else weights.shape).ravel()
    with _progress_bar(progress, math.prod(shape[:-1]) if shape else None) as advance:
        read = Chunks(source, chunk_rows, weights)
        chunks = narrowed_together(read)
        first = next(chunks, None)
        if first is None:
            raise ValueError("The source is empty. A generator can be read only once.")
        d, dtype = first[0].shape[1], working_dtype(first[0].dtype)
        on_width(d)
        moments, running = init_moments(d, dtype=dtype), None
        for parcel in pack(itertools.chain([first], chunks), d, dtype, chunk_rows, bool(shape)):
            # The device works on one parcel while the next is read.
            updated = absorb(moments, RowSource(parcel.x, parcel.weights), None)
            if running:
                _require_sound(moments, running)
            moments, running = updated, parcel
            advance(parcel.length)
    if running is None:
        raise ValueError("The source is empty: none of its chunks has a row.")
    _require_sound(moments, running)
    if weights is not None and len(weights) != read.count:
        raise ValueError(f"The source has {read.count} rows, but there are {len(weights)} weights.")
    return moments, read


def fit_stream(
    source: Any,
    /,
    n_components: int | None = None,
    *,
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
    """Fit data that is read once, a chunk at a time. The answer is that of `fit`.

    Parameters
    ----------
    source : iterable of (m, ..., d) chunks, or an (n, ..., d) object with row slices
        Such as a generator, `np.memmap`, an h5py or zarr array, or a `scipy.sparse` matrix. Every
        leading axis counts rows. A chunk may be a tuple `(x, mask)`, with a boolean for each row.
    n_components : int, optional
        The default is all `min(n, d)`.
    chunk_rows : int, optional
        Rows sent to the device at a time. The default is about 32 MB.
    progress : bool
        Show a bar. Needs the extra `progress`.
    weights : (n, ...) array, optional
        One for each row of the whole source.
    solver, center, scale, ddof, init, key, tol, max_steps
        As for `fit`.

    Raises
    ------
    ValueError
        For a bad chunk, with its position; an empty source; a variance that overflows; or a `d`
        too large for d×d arrays.

    Examples
    --------
    >>> model = jaxpca.fit_stream((x[i : i + 40] for i in range(0, 150, 40)), 2)
    >>> np.allclose(model.components, jaxpca.fit(x, 2).components, atol=1e-4)
    True
    """
    options = as_options(solver, center, scale, ddof, max_steps)
    rows = None if chunk_rows is None else check.integer("chunk_rows", chunk_rows, 1)

    def check_early(d: int) -> None:
        as_hints((d, d), n_components, options, init if n_components else None, key, tol, scale)

    progress = check.flag("progress", progress)
    moments, read = _read_moments(source, weights, rows, progress, check_early)
    count, n = np.asarray(moments.count), read.count
    what = "The number of rows" if weights is None and count == n else "sum(weights)"
    require_enough(count, options.ddof, count_slack(count.dtype, count.dtype), what)
    hints, options = as_hints((n, len(moments.mean)), n_components, options, init, key, tol, scale)
    model = solve_moments(moments, hints, options=options)
    if not np.isfinite(model.total_variance):
        raise ValueError(
            f"The variance of the source is too large for {count.dtype}. Rescale the data, or "
            'call jax.config.update("jax_enable_x64", True) and pass float64.'
        )
    return named(model, read.names)
