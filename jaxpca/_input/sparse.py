"""From a sparse matrix to the rows that a compiled program takes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpca._base import sparse
from jaxpca._base.floats import loses_digits, split_integers, wide_dtype, working_dtype
from jaxpca._base.host import aligned, is_scipy, subtract
from jaxpca._base.program import program
from jaxpca._data.dense import RowSource
from jaxpca._input import device
from jaxpca._input.placement import round_up
from jaxpca._input.table import Table

_COARSE = 2**20  # fewer entries are padded to a power of two


def _without_masked_rows(x: Any, weights: np.ndarray | None) -> Any:
    if weights is None or weights.all():
        return x
    x = x.copy()
    x.data[np.repeat(weights == 0, np.diff(x.indptr))] = 0
    x.eliminate_zeros()
    return x


def _less_origin(table: Table, scaled: bool) -> tuple[Any, np.ndarray | None]:
    """Only a column with no zero can be far from zero."""
    x, weights = table.x, table.weights
    counted = np.count_nonzero(weights) if table.on_host and weights is not None else x.shape[0]
    full = np.flatnonzero(np.bincount(x.indices, minlength=x.shape[1]) == max(counted, 1))
    origin = np.zeros(x.shape[1], wide_dtype(x.dtype))
    origin[full] = device.far_origin(x[:, full].toarray(), weights, scaled)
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
    high, low = split_integers(x.data)
    values = (high.astype(dtype) - origin.at[columns].get(mode="clip")) + low.astype(dtype)
    return type(x)((values, x.indices), shape=x.shape), origin


def _count_full_columns(x: Any, weights: np.ndarray | None) -> int:
    weights = np.ones(x.shape[0]) if weights is None else weights
    counts = np.bincount(x.indices, np.repeat(weights, np.diff(x.indptr)), x.shape[1])
    return int(np.count_nonzero(counts > sparse.FULL * weights.sum(dtype=float)))


def _lines(x: Any, count: int, size: int) -> sparse.Compressed:
    """Of a CSR or CSC matrix, padded to `count` lines and `size` entries."""
    starts = np.pad(x.indptr.astype(np.int32), (0, count + 1 - len(x.indptr)), "edge")
    major = np.repeat(np.arange(count + 1, dtype=np.int32), np.diff(starts, append=size))
    minor, values = aligned((size,), np.dtype("int32")), aligned((size,), working_dtype(x.dtype))
    minor[: x.nnz], values[: x.nnz] = x.indices, x.data
    return jax.device_put(sparse.Compressed(major, minor, values, starts))


@np.errstate(all="ignore")
def sparse_to_device(
    table: Table, center: bool, scaled: bool = False, length: int | None = None, *, transposed: bool
) -> device.Placed:
    """As `to_device`. A BCOO or a BCSR is there already."""
    x, weights = table.x, table.weights
    origin: Any = None
    if not is_scipy(x):
        if center and device.is_wide_integer(x.dtype):
            x, origin = _less_integer_origin(x, weights)
        return device.Placed(RowSource(x, weights), origin)
    if table.on_host:
        x = _without_masked_rows(x, weights)
    if center and loses_digits(x.dtype):
        x, origin = _less_origin(table._replace(x=x), scaled)
    if table.on_host and loses_digits(x.dtype):
        device.require_in_range("x", x)

    (n, d), size = x.shape, round_up(max(x.nnz + 1, 2**10), fine=x.nnz > _COARSE)
    if max(size, length or n, d) >= 2**31 - 2**24:
        raise ValueError(f"x has {x.nnz:,} entries, too many for 32-bit indices. Use fit_stream.")
    room, holds_all_full = sparse.most_full(size, n, d), weights is None
    if table.on_host:
        full = _count_full_columns(x, weights)
        room = min(room, round_up(full) if full else 0)
        holds_all_full = full <= room
    by_row, across = _lines(x, length or n, size), sparse.depth_for(np.diff(x.indptr).max())
    by_column, down = None, 0
    if transposed:
        columns = x.tocsc()
        by_column, down = _lines(columns, d, size), sparse.depth_for(np.diff(columns.indptr).max())
    layout = sparse.Layout(length or n, d, room, (across, down), table.on_host, holds_all_full)
    matrix: Any = sparse.Sparse(by_row, by_column, layout)
    weights = weights if length is None else device.padded_weights(weights, n, length)
    return device.Placed(RowSource(matrix, weights), origin)
