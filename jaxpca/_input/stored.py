"""Tables that are read a slice at a time, such as those of h5py, zarr, dask and xarray."""

import math
import numbers
from typing import Any

import numpy as np

from jaxpca._input.containers import as_array

_NOTHING = [range(0), range(0)], np.empty((0, 0))


def is_stored(value: Any) -> bool:
    """Whether it is such a table. An array that lies in memory offers `__dlpack__`."""
    kind, shape = type(value), getattr(value, "shape", ())
    if not hasattr(kind, "__getitem__") or hasattr(kind, "__dlpack__") or hasattr(kind, "todense"):
        return False
    has_rows = len(shape) == 2 and all(isinstance(n, numbers.Integral) and n for n in shape)
    return has_rows and isinstance(getattr(value, "dtype", None), np.dtype)


def _whole_chunks(wanted: range, chunks: Any, length: int) -> range:
    """`chunks` has the length of each chunk along this axis, or one length for all."""
    edges = np.cumsum([0, *chunks]) if np.ndim(chunks) else np.r_[0:length:chunks, length]
    return range(edges[edges <= wanted.start][-1], edges[edges >= wanted.stop][0])


class Stored:
    """It is indexed as an array is, by rows and columns.

    To give any entry, a source must unpack or compute that entry's whole chunk. So whole chunks are
    read, and the last of them are held for the next slice.
    """

    ndim = 2

    def __init__(
        self, name: str, source: Any, holes: bool, order: np.ndarray | None = None
    ) -> None:
        self._name, self._source, self._holes, self._order = name, source, holes, order
        self._region, self._held = _NOTHING
        self.shape = tuple(map(int, source.shape))
        self.dtype = self[:1].dtype  # a source may unpack its numbers to another than it states
        self.size = math.prod(self.shape)
        self.nbytes = self.size * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def _read(self, rows: range, columns: range) -> np.ndarray:
        pairs = zip((rows, columns), self._region, strict=True)
        if not all(part.start in held and part.stop <= held.stop for part, held in pairs):
            self._region, self._held = _NOTHING  # to make room
            region = [rows, columns]
            if chunks := getattr(self._source, "chunks", None):
                region = list(map(_whole_chunks, region, chunks, self.shape))
            key = tuple(slice(part.start, part.stop) for part in region)
            self._region, self._held = region, as_array(self._name, self._source[key], self._holes)
        top, left = rows.start - self._region[0].start, columns.start - self._region[1].start
        return self._held[top : top + len(rows), left : left + len(columns)]

    def __getitem__(self, key: Any) -> Any:
        rows, columns = key if isinstance(key, tuple) else (key, slice(None))
        if rows is Ellipsis:
            return Stored(self._name, self._source, self._holes, columns)
        if not isinstance(rows, slice):
            # A view would keep its whole chunk.
            return np.concatenate([self[row : row + 1, columns].copy() for row in rows])
        n, d = self.shape
        if self._order is None and isinstance(columns, slice):
            return self._read(range(n)[rows], range(d)[columns])
        columns = columns if self._order is None else self._order[columns]
        first = columns.min()
        return self._read(range(n)[rows], range(first, columns.max() + 1))[:, columns - first]
