"""scipy.sparse, BCOO and BCSR on their way into a program, and their fit."""

from typing import Any

import numpy as np

from jaxpca._api.containers import is_scipy
from jaxpca._api.fitting import Hints, fit_source
from jaxpca._api.moments import memory_bytes
from jaxpca._api.narrowing import narrowed, none_or_on_host, sampled_rows
from jaxpca._base.floats import working_dtype
from jaxpca._base.program import program
from jaxpca._base.results import PCAResult
from jaxpca._base.sparse import FULL, Layout, Lines, Sparse, depth_for, from_coordinates, most_full
from jaxpca._engine.problem import Options
from jaxpca._host.tiles import aligned, round_up
from jaxpca._sources.sparse import SparseSource

_COARSE = 2**20  # fewer entries are padded to a power of two
_COPIES = 8  # of the components, about, that a solver holds


def padded_rows(n: int) -> int:
    """So that few programs serve all row counts."""
    return round_up(n, fine=n > 2**12)


def _canonical(x: Any, weights: Any) -> Any:
    """CSR, with nothing repeated and no entry in a row of weight 0. The caller's stays as it is."""
    x = x.tocsr()
    if not x.has_canonical_format or len(x.data) != x.nnz:
        x = x.copy()
        x.sum_duplicates()
        x.prune()
    if weights is not None and not weights.all():
        x = x.copy()
        x.data[np.repeat(weights == 0, np.diff(x.indptr))] = 0
        x.eliminate_zeros()
    return x


def _require_finite(x: Any) -> None:
    for first in np.flatnonzero(~np.isfinite(x.data))[:1]:
        cause, row = "NaN" if np.isnan(x.data[first]) else "inf", (x.indptr <= first).sum() - 1
        raise ValueError(
            f"x has {cause} in row {row}, column {x.indices[first]}. Remove or impute it, or give "
            "the row a weight of 0."
        )


def _full_columns(x: Any, columns: Any, weights: Any) -> np.ndarray:
    if weights is None and columns is not None:
        return np.flatnonzero(np.diff(columns.indptr) > FULL * x.shape[0])
    weights = np.ones(x.shape[0]) if weights is None else weights
    counts = np.bincount(x.indices, np.repeat(weights, np.diff(x.indptr)), x.shape[1])
    return np.flatnonzero(counts > FULL * weights.sum(dtype=float))


def _judge_cast(x: Any, full: np.ndarray, weights: Any) -> None:
    """It shows only in a column without zeros, or else by overflow."""
    sample = sampled_rows(x.shape[0], max(len(full), 1))
    narrowed("x", x[sample][:, full].toarray(), None if weights is None else weights[sample])
    narrowed("x", np.array([[0], [abs(x.data).max(initial=0)]], x.dtype))


@np.errstate(all="ignore")
def _lines(x: Any, count: int, size: int) -> Lines:
    """Of a CSR or CSC matrix, padded to `count` lines and `size` entries."""
    starts = np.pad(x.indptr.astype(np.int32), (0, count + 1 - len(x.indptr)), "edge")
    owners = np.repeat(np.arange(count + 1, dtype=np.int32), np.diff(starts, append=size))
    places, values = aligned((size,), np.dtype("int32")), aligned((size,), working_dtype(x.dtype))
    places[: x.nnz], values[: x.nnz] = x.indices, x.data
    return Lines(owners, places, values, starts)


def from_scipy(x: Any, weights: Any, n: int, transposed: bool) -> Sparse:
    """Checked, cast and padded to `n` rows. Weights on the device are not read."""
    known = none_or_on_host(weights)
    x = _canonical(x, weights if known else None)
    d, size = x.shape[1], round_up(max(x.nnz + 1, 2**10), fine=x.nnz > _COARSE)
    if max(size, n, d) >= 2**31 - 2**24:
        raise ValueError(f"x has {x.nnz:,} entries, too many for 32-bit indices. Use fit_stream.")
    columns, room = x.tocsc() if transposed else None, most_full(size, x.shape[0], d)
    if known:
        _require_finite(x)
        full = _full_columns(x, columns, weights)
        room = min(room, round_up(len(full)) if len(full) else 0)
        if working_dtype(x.dtype).itemsize < x.dtype.itemsize:
            _judge_cast(x, full[:room], weights)
    by_row, by_column = _lines(x, n, size), None if columns is None else _lines(columns, d, size)
    across, down = (depth_for(np.diff(a.starts).max()) if a else 0 for a in (by_row, by_column))
    return Sparse(by_row, by_column, Layout(n, d, room, (across, down), tame=known))


def as_sparse(x: Any) -> Sparse:
    """Inside a program, of what `from_scipy` made or of a BCOO or a BCSR."""
    if isinstance(x, Sparse):
        return x
    x = x.to_bcoo() if hasattr(x, "to_bcoo") else x
    x = x.update_layout(n_batch=0, n_dense=0) if x.n_batch or x.n_dense else x
    rows, columns = x.indices.astype("int32").T
    return from_coordinates(rows, columns, x.data, *x.shape)


@program
def _fit(x: Any, weights: Any, hints: Hints, *, options: Options) -> PCAResult:
    return fit_source(SparseSource(as_sparse(x), weights), hints, options)  # type: ignore[arg-type]


def fit_sparse(x: Any, weights: Any, hints: Hints, options: Options) -> PCAResult:
    n, d = x.shape
    if options.solver == "ascent" or (options.solver == "svd" and d > n):
        raise ValueError(
            f"solver={options.solver!r} would hold this sparse matrix dense. Use another solver, "
            "or densify it with .todense()."
        )
    needed, memory = _COPIES * options.k * d * working_dtype(x.dtype).itemsize, memory_bytes()
    if memory is not None and needed > memory:
        raise ValueError(
            f"{options.k:,} components of {d:,} columns are dense, and need about "
            f"{needed / 1e9:,.0f} GB of the device's {memory / 1e9:,.0f}. Lower n_components."
        )
    if not is_scipy(x):
        return _fit(x, weights, hints, options=options)
    length = padded_rows(n) if n >= d and none_or_on_host(weights) else n
    held = from_scipy(x, weights, length, transposed=True)
    if none_or_on_host(weights):
        weights = np.pad(np.ones(n, bool) if weights is None else weights, (0, length - n))
    return _fit(held, weights, hints, options=options)
