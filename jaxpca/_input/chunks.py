"""Reading a source of rows as parcels of very few shapes, so that little is compiled."""

import array
import bisect
import itertools
import math
import numbers
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import jax
import numpy as np

from jaxpca._base.floats import working_dtype
from jaxpca._base.host import is_scipy
from jaxpca._base.results import Names
from jaxpca._input.containers import as_array, is_sparse
from jaxpca._input.frames import index_of, is_dask
from jaxpca._input.names import row_order
from jaxpca._input.table import Table, as_table, as_weights, first_fault

# Large enough to hide the cost of a call, and small enough that two in flight take little memory.
_PARCEL_BYTES = 32 * 2**20


def is_sliceable(source: Any) -> bool:
    return hasattr(source, "shape") and (hasattr(source, "__getitem__") or is_sparse(source))


def default_rows(d: int, rank: int | None = None) -> int:
    """A sketch is quickest with about as many rows as its `rank`, once it has more than that."""
    rows = _PARCEL_BYTES // (max(d, 1) * 4)
    return max(1024, rows) if rank is None else max(rank + 1, min(rows, 128))


def _slices(source: Any, rows: int | None, rank: int | None) -> Iterator[Any]:
    if len(source.shape) < 2:
        raise ValueError(f"The source must have shape (n, ..., d), got {tuple(source.shape)}.")
    if is_sparse(source):
        source = source.tocsr() if is_scipy(source) else as_array("The source", source)
    n, *inner, d = source.shape
    rows = rows or default_rows(d, rank)
    step, source = max(rows // max(math.prod(inner), 1), 1), getattr(source, "iloc", source)
    return (source[start : min(start + step, n)] for start in range(0, n, step))


def _partitions(source: Any) -> Iterator[Any]:
    """Of a dask array or frame whose length is not known, as after a filter."""
    count = source.numblocks[0] if hasattr(type(source), "numblocks") else source.npartitions
    return (source.partitions[index].compute() for index in range(count))


def _split_pair(name: str, chunk: Any) -> tuple[Any, np.ndarray | None]:
    """The data of a chunk, and its mask. A PyTorch DataLoader gives its tuples as lists."""
    has_parts = isinstance(chunk, tuple | list) and len(chunk) > 1
    if not has_parts or len(getattr(chunk[0], "shape", ())) < 2:
        return chunk, None
    data, shape = chunk[0], tuple(chunk[0].shape[:-1])
    mask = as_array(f"The mask of {name}", chunk[1])
    if len(chunk) > 2 or mask.dtype != bool or mask.shape != shape:
        raise ValueError(
            f"{name} has {len(chunk)} parts, so they must be the data and a boolean mask of shape "
            f"{shape}, but the second is {mask.dtype} {mask.shape}. If it is a mask of zeros and "
            "ones, convert it with .astype(bool). Leave labels out, and stack the parts if all of "
            "them are data."
        )
    return data, np.array(as_weights(chunk[1], shape, data)).ravel()


def _as_rows(name: str, data: Any) -> Table:
    table = as_table(data.toarray() if hasattr(data, "toarray") else data, name=name)
    if table.x.ndim < 2 or not table.x.shape[-1]:
        raise ValueError(
            f"{name} must have shape (m, d) or (m, ..., d), got {table.x.shape}. For one row, pass "
            "row[None]."
        )
    return table.flattened()


class Chunks:
    """A source's chunks as tables of one width. An error says which chunk caused it."""

    def __init__(self, source: Any, rows: int | None, rank: int | None, weights: Any) -> None:
        iterable = isinstance(source, Iterable) and not isinstance(source, str | bytes)
        if not is_sliceable(source) and not iterable:
            raise TypeError(
                "The source must be an iterable of chunks, or have a shape and row slices, got "
                f"{type(source).__name__}. Open a .npy file with np.load(path, mmap_mode='r')."
            )
        if is_dask(source) and not isinstance(source.shape[0], numbers.Integral):
            source = _partitions(source)
        self._chunks = _slices(source, rows, rank) if is_sliceable(source) else iter(source)
        self.shape = tuple(source.shape) if is_sliceable(source) else None
        self.count = 0  # of the rows read so far
        self._starts = array.array("q")  # the first row of each chunk
        self.dtypes: set[np.dtype] = set()  # of those that had rows
        self.names: Names | None = None  # of the first frame, whose order the others take
        self._weights: Any = None
        self._index = None if self.shape else index_of(weights)  # which each chunk is aligned with
        if weights is not None:
            shape = self.shape[:-1] if self.shape else as_array("weights", weights).shape
            self._weights = np.ravel(np.asarray(as_weights(weights, shape, source)))

    def _weights_of(self, data: Any, length: int, mask: np.ndarray | None) -> np.ndarray | None:
        if self._weights is None:
            return mask
        order = row_order("weights", self._index, index_of(data))
        weights = self._weights[self.count :][:length] if order is None else self._weights[order]
        if len(weights) < length:
            raise ValueError(f"The source has more rows than the {len(self._weights)} weights.")
        return weights if mask is None else weights * mask

    def refuse(self, parcel: Table, start: int, dtype: np.dtype) -> NoReturn:
        """Say why these rows, which begin at row `start`, have spoiled the mean."""
        x = np.asarray(parcel.x)
        row, column = first_fault(x, parcel.weights) or (0, None)
        chunk = bisect.bisect_right(self._starts, start + row) - 1
        if column is None:
            raise ValueError(f"chunk {chunk} has values too large for {dtype}.")
        raise ValueError(
            f"chunk {chunk} has {'NaN' if np.isnan(x[row, column]) else 'inf'} in its row "
            f"{start + row - self._starts[chunk]}, column {column} (row {start + row} of the "
            "source). Remove or impute it, or give the row a weight of 0."
        )

    def __iter__(self) -> Iterator[Table]:
        first = None
        for index in itertools.count():
            name = f"chunk {index} (from row {self.count})"
            try:
                chunk = next(self._chunks)
            except StopIteration:
                break
            except Exception as error:
                error.add_note(f"Raised while fit_stream was reading {name}.")
                raise
            data, mask = _split_pair(name, chunk)
            table = _as_rows(name, data).in_order_of(self.names, name)
            x = table.x
            d, dtype = first = first or (x.shape[1], table.dtype)
            if x.shape[1] != d:
                raise ValueError(f"{name} has {x.shape[1]} columns, but the first chunk had {d}.")
            if len(x) and working_dtype(dtype, x.dtype) != dtype:
                raise TypeError(
                    f"{name} is {x.dtype}, but the first chunk set the dtype to {dtype}. Cast the "
                    "chunks to one dtype."
                )
            weights = self._weights_of(data, len(x), mask)
            self._starts.append(self.count)
            self.dtypes |= {x.dtype} if len(x) else set()
            self.names, self.count = table.names, self.count + len(x)
            yield Table(x, weights)
        if self.count and self._weights is not None and len(self._weights) != self.count:
            raise ValueError(
                f"The source has {self.count} rows, but there are {len(self._weights)} weights."
            )


def pack(chunks: Iterable[Table], rows: int, stable: bool) -> Iterator[Table]:
    """The same rows in order, as parcels of up to `rows` rows of one dtype.

    Chunks are copied, since a reader may refill its buffer. Those that are `stable`, or JAX
    arrays, go as they are if they are as long as the first.
    """
    buffer = shares = np.empty(0)
    usual = filled = 0

    def flushed() -> Iterator[Table]:
        nonlocal filled
        if filled:
            yield Table(buffer[:filled], None if (shares[:filled] == 1).all() else shares[:filled])
        filled = 0

    for chunk, weights, _ in chunks:
        usual, done = usual or len(chunk), 0
        if len(chunk) == usual > 0 and (stable or isinstance(chunk, jax.Array)):
            yield from flushed()
            yield Table(chunk, weights)
            continue
        chunk = np.asarray(chunk)
        while done < len(chunk):
            if filled == rows or chunk.dtype != buffer.dtype:
                yield from flushed()
            if not filled:
                buffer, shares = np.empty((rows, chunk.shape[1]), chunk.dtype), np.ones(rows)
            length = min(len(chunk) - done, rows - filled)
            buffer[filled : filled + length] = chunk[done : done + length]
            if weights is not None:
                shares[filled : filled + length] = weights[done : done + length]
            filled, done = filled + length, done + length
    yield from flushed()
