"""Reading a source of rows as parcels of very few shapes, so that little is compiled."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxpca._api.arrays import as_array
from jaxpca._base.floats import working_dtype
from jaxpca._host.tiles import aligned, round_up

# Large enough to hide the cost of a call, and small enough that two in flight take little memory.
_PARCEL_BYTES = 32 * 2**20
_SMALLEST_PARCEL = 256


class Piece(NamedTuple):
    """Where a run of a parcel's rows came from."""

    chunk: int
    row: int  # within the chunk
    start: int  # within the source
    length: int


class Parcel(NamedTuple):
    x: Any  # the pieces' rows, and then padding
    pieces: list[Piece]


def is_sliceable(source: Any) -> bool:
    return hasattr(source, "shape") and (hasattr(source, "__getitem__") or hasattr(source, "tocsr"))


def default_rows(d: int, itemsize: int) -> int:
    """A multiple of 16, which keeps slices of an aligned file aligned. JAX then copies none."""
    return max(1024, _PARCEL_BYTES // (max(d, 1) * itemsize) // 16 * 16)


def _slices(source: Any, rows: int | None) -> Iterator[Any]:
    if len(source.shape) != 2:
        raise ValueError(
            f"The source must have shape (n, d), got {tuple(source.shape)}. For a stack of "
            "chunks, pass iter(source)."
        )
    source = source.tocsr() if hasattr(source, "tocsr") else source
    n, d = source.shape
    rows = rows or default_rows(d, working_dtype(np.float32).itemsize)
    source = getattr(source, "iloc", source)
    return (source[start : min(start + rows, n)] for start in range(0, n, rows))


def read_chunks(source: Any, rows: int | None) -> Iterator[Any]:
    """The source's chunks as arrays of one width. An error says which chunk caused it."""
    iterable = isinstance(source, Iterable) and not isinstance(source, str | bytes)
    if not is_sliceable(source) and not iterable:
        raise TypeError(
            "The source must be an iterable of chunks, or have a shape and row slices, got "
            f"{type(source).__name__}. Open a .npy file with np.load(path, mmap_mode='r')."
        )
    chunks = _slices(source, rows) if is_sliceable(source) else iter(source)
    start, first = 0, None
    for index in itertools.count():
        name = f"chunk {index} (from row {start})"
        try:
            chunk = next(chunks)
        except StopIteration:
            return
        except Exception as error:
            error.add_note(f"Raised while fit_stream was reading {name}.")
            raise
        chunk = as_array(name, chunk.toarray() if hasattr(chunk, "toarray") else chunk)
        if chunk.ndim != 2 or not chunk.shape[1]:
            raise ValueError(
                f"{name} must have shape (m, d), got {chunk.shape}. For one row, pass row[None]."
            )
        d, dtype = first = first or (chunk.shape[1], working_dtype(chunk.dtype))
        if chunk.shape[1] != d:
            raise ValueError(f"{name} has {chunk.shape[1]} columns, but the first chunk had {d}.")
        if len(chunk) and working_dtype(dtype, chunk.dtype) != dtype:
            raise TypeError(
                f"{name} is {chunk.dtype}, but the first chunk set the dtype to {dtype}. Cast the "
                "chunks to one dtype."
            )
        start += len(chunk)
        yield chunk


def pack(
    chunks: Iterable[Any], d: int, dtype: np.dtype, rows: int | None, stable: bool
) -> Iterator[Parcel]:
    """Parcels of `rows` rows, and a last one padded to a power of two.

    Chunks are copied, since a reader may reuse its buffer while the device still works on it.
    Those that are `stable`, or JAX arrays, go as they are if they are as long as the first.
    """
    rows = rows or default_rows(d, dtype.itemsize)
    buffer, pieces, filled = aligned((rows, d), dtype), [], 0
    start, usual = 0, 0
    for index, chunk in enumerate(chunks):
        usual, done = usual or len(chunk), 0
        if len(chunk) == usual > 0 and (stable or isinstance(chunk, jax.Array)):
            yield Parcel(chunk, [Piece(index, 0, start, usual)])
            done = usual
        else:
            chunk = np.asarray(chunk)
        while done < len(chunk):
            length = min(len(chunk) - done, rows - filled)
            buffer[filled : filled + length] = chunk[done : done + length]
            pieces.append(Piece(index, done, start + done, length))
            filled, done = filled + length, done + length
            if filled == rows:
                yield Parcel(buffer, pieces)
                buffer, pieces, filled = aligned((rows, d), dtype), [], 0
        start += len(chunk)
    if filled:
        yield Parcel(buffer[: max(_SMALLEST_PARCEL, round_up(filled))], pieces)
