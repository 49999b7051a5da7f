"""Reading a source of rows as parcels of very few shapes, so that little is compiled."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxpca._api.containers import as_array, is_scipy, is_sparse
from jaxpca._api.names import in_order, names_of
from jaxpca._base.floats import working_dtype
from jaxpca._base.results import Names
from jaxpca._host.tiles import aligned, round_up
from jaxpca._sources.rows import RowSource

# Large enough to hide the cost of a call, and small enough that two in flight take little memory.
_PARCEL_BYTES = 32 * 2**20
_SMALLEST_PARCEL = 256


class Piece(NamedTuple):
    """Where a run of a parcel's rows came from."""

    chunk: int
    row: int  # within the chunk
    start: int  # within the source
    length: int
    weights: Any  # (length,) or None


class Parcel(NamedTuple):
    x: Any  # the pieces' rows, and then padding
    pieces: list[Piece]

    @property
    def length(self) -> int:
        return sum(piece.length for piece in self.pieces)

    @property
    def weights(self) -> Any:
        if self.length == len(self.x) and all(piece.weights is None for piece in self.pieces):
            return None
        parts = (np.ones(p.length, bool) if p.weights is None else p.weights for p in self.pieces)
        return np.pad(np.concatenate(list(parts)), (0, len(self.x) - self.length))


def is_sliceable(source: Any) -> bool:
    return hasattr(source, "shape") and (hasattr(source, "__getitem__") or is_sparse(source))


def default_rows(d: int, itemsize: int) -> int:
    """A multiple of 16, which keeps slices of an aligned file aligned. JAX then copies none."""
    return max(1024, _PARCEL_BYTES // (max(d, 1) * itemsize) // 16 * 16)


def _slices(source: Any, rows: int | None) -> Iterator[Any]:
    if len(source.shape) < 2:
        raise ValueError(f"The source must have shape (n, ..., d), got {tuple(source.shape)}.")
    if is_sparse(source):
        source = source.tocsr() if is_scipy(source) else as_array("The source", source)
    n, *inner, d = source.shape
    rows = rows or default_rows(d, working_dtype(np.float32).itemsize)
    step, source = max(rows // max(math.prod(inner), 1), 1), getattr(source, "iloc", source)
    return (source[start : min(start + step, n)] for start in range(0, n, step))


def _as_rows(name: str, chunk: Any) -> tuple[RowSource, Names | None]:
    """A chunk `(..., d)`, or a pair of one and its mask."""
    mask = None
    if isinstance(chunk, tuple) and len(chunk) == 2 and len(getattr(chunk[0], "shape", ())) > 1:
        chunk, mask = chunk[0], np.array(as_array(f"The mask of {name}", chunk[1]))
        if mask.dtype != bool or mask.shape != tuple(chunk.shape[:-1]):
            raise ValueError(
                f"{name} is a pair, so its second part must be a boolean mask of shape "
                f"{tuple(chunk.shape[:-1])}, got {mask.dtype} {mask.shape}. Leave labels out."
            )
    x = as_array(name, chunk.toarray() if hasattr(chunk, "toarray") else chunk)
    if x.ndim < 2 or not x.shape[-1]:
        raise ValueError(
            f"{name} must have shape (m, d) or (m, ..., d), got {x.shape}. For one row, pass "
            "row[None]."
        )
    x = x if x.ndim == 2 else x.reshape(-1, x.shape[-1])
    return RowSource(x, jax.tree.map(np.ravel, mask)), names_of(chunk)


class Chunks:
    """A source's chunks as rows of one width. An error says which chunk caused it."""

    def __init__(self, source: Any, rows: int | None, weights: np.ndarray | None) -> None:
        iterable = isinstance(source, Iterable) and not isinstance(source, str | bytes)
        if not is_sliceable(source) and not iterable:
            raise TypeError(
                "The source must be an iterable of chunks, or have a shape and row slices, got "
                f"{type(source).__name__}. Open a .npy file with np.load(path, mmap_mode='r')."
            )
        self._chunks = _slices(source, rows) if is_sliceable(source) else iter(source)
        self._weights = weights
        self.count = 0  # of the rows read so far
        self.names: Names | None = None  # of the first frame, whose order the others take

    def _weighted(self, x: Any, mask: Any) -> RowSource:
        if self._weights is None:
            return RowSource(x, mask)
        weights: Any = self._weights[self.count :][: len(x)]
        if len(weights) < len(x):
            raise ValueError(f"The source has more rows than the {len(self._weights)} weights.")
        return RowSource(x, weights if mask is None else weights * mask)

    def __iter__(self) -> Iterator[RowSource]:
        first = None
        for index in itertools.count():
            name = f"chunk {index} (from row {self.count})"
            try:
                chunk = next(self._chunks)
            except StopIteration:
                return
            except Exception as error:
                error.add_note(f"Raised while fit_stream was reading {name}.")
                raise
            (x, mask), names = _as_rows(name, chunk)
            d, dtype = first = first or (x.shape[1], working_dtype(x.dtype))
            if x.shape[1] != d:
                raise ValueError(f"{name} has {x.shape[1]} columns, but the first chunk had {d}.")
            if len(x) and working_dtype(dtype, x.dtype) != dtype:
                raise TypeError(
                    f"{name} is {x.dtype}, but the first chunk set the dtype to {dtype}. Cast the "
                    "chunks to one dtype."
                )
            self.names = self.names or names
            rows = self._weighted(in_order(name, x, names, self.names), mask)
            self.count += len(x)
            yield rows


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
    for index, (chunk, weights) in enumerate(chunks):
        usual, done = usual or len(chunk), 0
        if len(chunk) == usual > 0 and (stable or isinstance(chunk, jax.Array)):
            yield Parcel(chunk, [Piece(index, 0, start, usual, weights)])
            done = usual
        else:
            chunk = np.asarray(chunk)
        while done < len(chunk):
            length = min(len(chunk) - done, rows - filled)
            buffer[filled : filled + length] = chunk[done : done + length]
            shares = None if weights is None else weights[done : done + length]
            pieces.append(Piece(index, done, start + done, length, shares))
            filled, done = filled + length, done + length
            if filled == rows:
                yield Parcel(buffer, pieces)
                buffer, pieces, filled = aligned((rows, d), dtype), [], 0
        start += len(chunk)
    if filled:
        yield Parcel(buffer[: max(_SMALLEST_PARCEL, round_up(filled))], pieces)
