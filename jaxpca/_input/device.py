"""From a table to the rows that a compiled program takes.

32 bits cannot hold a column that is far from zero, such as a timestamp. Its origin is therefore
subtracted before the cast, which changes no variance, and the caller adds it back to the mean.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpca._base import sparse
from jaxpca._base.floats import epsilon, loses_digits, split_integers, wide_dtype, working_dtype
from jaxpca._base.host import aligned, is_concrete, is_scipy, on_host, subtract
from jaxpca._base.numerics import divide
from jaxpca._base.program import leading_axes, program, program_split_by
from jaxpca._data.dense import RowSource
from jaxpca._input.containers import is_sparse
from jaxpca._input.placement import round_up
from jaxpca._input.table import Table

_FAR = 32  # a column is far from zero if it is this many times its range away
_SAMPLE_ROWS = 5
_COARSE = 2**20  # fewer entries of a sparse matrix are padded to a power of two
Placed = tuple[RowSource, Any]  # with an origin `(..., d)` or None, in NumPy for host data


def _extremes(x: np.ndarray, weights: Any, rows: Any = ...) -> tuple[np.ndarray, np.ndarray]:
    """The least and greatest entry of each column, among these rows. NaN if none counts."""
    entries = np.moveaxis(x, -2, 0)[rows].astype(float, order="C")
    if weights is not None:
        entries[np.moveaxis(weights, -1, 0)[rows] == 0] = np.nan
    return np.fmin.reduce(entries), np.fmax.reduce(entries)


@np.errstate(all="ignore")
def far_origin(x: np.ndarray, weights: Any, scaled: bool) -> np.ndarray:
    """An entry of each column that is far from zero, and 0 for the others."""
    if x.dtype.kind == "c":
        return far_origin(x.real, weights, scaled) + 1j * far_origin(x.imag, weights, scaled)
    # Under traced weights any row may be masked, so all must agree on the origin.
    weights = np.asarray(weights) if is_concrete(weights) else None
    # A few rows show that most data sets have no such column, and only all rows that one has.
    sample = np.linspace(0, x.shape[-2] - 1, _SAMPLE_ROWS, dtype=int)
    least, greatest = _extremes(x, weights, sample)
    origin = np.zeros_like(greatest)
    candidates = ~(_FAR * (greatest - least) >= abs(greatest)).all(-1)
    if not candidates.any():
        return origin
    least, greatest = _extremes(x[candidates], None if weights is None else weights[candidates])
    is_far = _FAR * (greatest - least) < abs(greatest)
    if scaled and x.dtype.kind == "f":
        # Scaling would blow up a column that varies by rounding alone. The cast makes it constant.
        is_far &= greatest - least > 8 * epsilon(float) * abs(greatest)
    origin[candidates] = np.where(is_far, greatest, 0)
    return origin


def require_in_range(name: str, x: Any, weights: Any = None, scaled: bool = False) -> None:
    """An entry that underflows is harmless beside larger ones, unless its column is `scaled`."""
    if isinstance(weights, jax.core.Tracer):
        return
    if is_scipy(x):
        x, weights, scaled = x.data[:, None], None, False
    counted = np.isfinite(x)
    if weights is not None:
        counted &= np.asarray(weights)[..., None] != 0
    peaks = abs(x).max(-2 if scaled else (-2, -1), where=counted, initial=0)
    limits = np.finfo(np.float32)
    if ((peaks > limits.max) | ((peaks > 0) & (peaks < limits.tiny))).any():
        raise ValueError(
            f"{name} has values that are too large or too small for float32. Rescale it, or call "
            'jax.config.update("jax_enable_x64", True).'
        )


def upload(
    name: str, x: np.ndarray, weights: Any = None, scaled: bool = False, length: int | None = None
) -> Array:
    """A copy of host rows `(..., n, d)` on the device, with zeros up to `length` rows."""
    *batch, n, d = x.shape
    dtype = working_dtype(x.dtype) if loses_digits(x.dtype) else x.dtype.newbyteorder("=")
    copy = aligned((*batch, length or n, d), dtype)
    with np.errstate(all="ignore", over="call", under="call"):  # only then is there a search
        np.seterrcall(lambda *_: require_in_range(name, x, weights, scaled))
        copy[..., :n, :] = x
    return jax.device_put(copy)


def _padded(weights: Any, n: int, length: int | None) -> Any:
    if length is None:
        return weights
    return np.pad(np.ones(n, bool) if weights is None else weights, (0, length - n))


@program_split_by(lambda rows: leading_axes(rows.x, rows.x.ndim - 2))
def _integer_origin(rows: RowSource) -> Array:
    """A whole number near each mean, so that the deviations from it are exact."""
    x = rows.x.astype(rows.dtype)
    if rows.weights is None:
        return jnp.round(x.mean(-2))
    weights = jax.lax.stop_gradient(rows.weights).astype(rows.dtype)[..., None]
    mean = (x * divide(weights, weights.sum(-2, keepdims=True))).sum(-2)
    return jnp.round(jnp.where(jnp.isfinite(mean), mean, 0))  # bad weights are judged later


@program_split_by(lambda x, origin: leading_axes(x, x.ndim))
def integer_deviations(x: Array, origin: Array) -> Array:
    high, low = split_integers(x)
    return (high.astype(origin.dtype) - origin[..., None, :]) + low.astype(origin.dtype)


def is_wide_integer(dtype: np.dtype) -> bool:
    """Whether it has more digits than the float that it is computed in."""
    return dtype.kind in "iu" and dtype.itemsize >= working_dtype(dtype).itemsize


def _less_origin(x: Any, weights: Any, scaled: bool) -> tuple[Any, np.ndarray | None]:
    """Only a column with no zero can be far from zero."""
    counted = np.count_nonzero(weights) if on_host(weights) else x.shape[0]
    full = np.flatnonzero(np.bincount(x.indices, minlength=x.shape[1]) == max(counted, 1))
    origin = np.zeros(x.shape[1], wide_dtype(x.dtype))
    origin[full] = far_origin(x[:, full].toarray(), weights, scaled)
    if not origin.any():
        return x, None
    return type(x)((subtract(x.data, origin[x.indices]), x.indices, x.indptr), x.shape), origin


@program
def _less_integer_origin(x: Any, weights: Array | None) -> tuple[Any, Array]:
    """The same for a BCOO or a BCSR of integers, which becomes one of floats."""
    x = sparse.as_coordinates(x)
    x, (n, d), dtype = x.sum_duplicates(x.nse), x.shape, working_dtype(x.dtype)
    rows, columns = x.indices.T
    counts_row = jnp.ones(n, bool) if weights is None else weights != 0
    counted = jnp.where(counts_row.at[rows].get(mode="clip"), columns, d)  # which drops the others
    counts = jax.ops.segment_sum(jnp.ones_like(columns, "int32"), counted, d)
    least = jax.ops.segment_min(x.data, counted, d).astype(dtype)
    greatest = jax.ops.segment_max(x.data, counted, d).astype(dtype)
    is_far = (counts == counts_row.sum()) & (greatest - least < abs(greatest))
    origin = jnp.where(is_far, greatest, 0)
    values = integer_deviations(x.data[None], origin.at[columns].get(mode="clip"))[0]
    return type(x)((values, x.indices), shape=x.shape), origin


def _lines(x: Any, count: int, size: int) -> sparse.Compressed:
    """Of a CSR or CSC matrix, padded to `count` lines and `size` entries."""
    starts = np.pad(x.indptr.astype(np.int32), (0, count + 1 - len(x.indptr)), "edge")
    major = np.repeat(np.arange(count + 1, dtype=np.int32), np.diff(starts, append=size))
    minor, values = aligned((size,), np.dtype("int32")), aligned((size,), working_dtype(x.dtype))
    minor[: x.nnz], values[: x.nnz] = x.indices, x.data
    return jax.device_put(sparse.Compressed(major, minor, values, starts))


@np.errstate(all="ignore")
def _sparse(table: Table, center: bool, scaled: bool, length: int | None, by_both: bool) -> Placed:
    """A BCOO or a BCSR is on the device already."""
    x, weights = table.x, table.weights
    origin: Any = None
    if not is_scipy(x):
        if center and is_wide_integer(x.dtype):
            x, origin = _less_integer_origin(x, weights)
        return RowSource(x, weights), origin
    if on_host(weights) and not weights.all():  # masked rows may hold anything
        x = x.copy()
        x.data[np.repeat(weights == 0, np.diff(x.indptr))] = 0
        x.eliminate_zeros()
    if center and loses_digits(x.dtype):
        x, origin = _less_origin(x, weights, scaled)
    if table.on_host and loses_digits(x.dtype):
        require_in_range("x", x)

    (n, d), size = x.shape, round_up(max(x.nnz + 1, 2**10), fine=x.nnz > _COARSE)
    if max(size, length or n, d) >= 2**31 - 2**24:
        raise ValueError(f"x has {x.nnz:,} entries, too many for 32-bit indices. Use fit_stream.")
    room, holds_all_full = sparse.most_full(size, n, d), weights is None
    if table.on_host:
        shares = np.ones(n) if weights is None else weights
        counts = np.bincount(x.indices, np.repeat(shares, np.diff(x.indptr)), d)
        full = int(np.count_nonzero(counts > sparse.FULL * shares.sum(dtype=float)))
        room = min(room, round_up(full) if full else 0)
        holds_all_full = full <= room
    by_row, across = _lines(x, length or n, size), sparse.depth_for(np.diff(x.indptr).max())
    by_column, down = None, 0
    if by_both:
        columns = x.tocsc()
        by_column, down = _lines(columns, d, size), sparse.depth_for(np.diff(columns.indptr).max())
    layout = sparse.Layout(length or n, d, room, (across, down), table.on_host, holds_all_full)
    matrix: Any = sparse.Sparse(by_row, by_column, layout)
    return RowSource(matrix, _padded(weights, n, length)), origin


def to_device(
    table: Table,
    center: bool,
    scaled: bool = False,
    length: int | None = None,
    by_both: bool = True,
) -> Placed:
    """Rows `(..., n, d)`, less an origin if they will be centred.

    One table that is on the host may be padded to a `length` with rows of weight 0. A sparse one is
    stored `by_both` rows and columns, or by rows alone.
    """
    if is_sparse(table.x):
        return _sparse(table, center, scaled, length, by_both)
    x, weights, origin = table.x, table.weights, None
    center = center and 0 not in x.shape
    if on_host(x):
        if center and loses_digits(x.dtype) and (far := far_origin(x, weights, scaled)).any():
            with np.errstate(all="ignore"):
                x, origin = subtract(x, far[..., None, :]), far
        n, x = x.shape[-2], upload("x", x, weights, scaled, length)
        weights = _padded(weights, n, length)
    if center and is_wide_integer(x.dtype):
        origin = _integer_origin(RowSource(x, weights))
        x = integer_deviations(x, origin)
    return RowSource(x, weights), origin


def samples_to_device(
    table: Table, center: bool, batched: bool = False, length: int | None = None
) -> Placed:
    """As `to_device`, for samples `(..., d)` that share one origin unless they are `batched`."""
    if batched or table.x.ndim == 2:
        return to_device(table, center, length=length, by_both=False)
    if not on_host(table.x) and table.x.dtype.kind not in "iu":
        return RowSource(table.x, table.weights), None
    rows, origin = to_device(table.flattened(), center)
    return RowSource(rows.x.reshape(table.x.shape), table.weights), origin


def checked_rows(table: Table, center: bool, scaled: bool = False) -> RowSource:
    """For a function that does not return the mean."""
    table.require_finite()
    return to_device(table, center, scaled)[0]
