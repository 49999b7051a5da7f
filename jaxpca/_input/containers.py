"""From whatever holds the data to an array of numbers. What it is follows from its type alone."""

import array
import math
import numbers
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpca._base.host import is_scipy
from jaxpca._base.results import Eigenpairs, KernelPCAResult, Moments, PCAResult
from jaxpca._input.frames import as_frame, columns_of, is_dask, is_uniform
from jaxpca._input.names import in_order, joined, names_of

_ARRAY_PROTOCOLS = "__array__", "__array_interface__", "__array_struct__"
_NULLS = "NoneType", "NAType"  # the types of None and of pandas.NA
_NOT_IN_NUMPY = "torch.bfloat16", "torch.float8"
_TEXT = str | bytes
_NOTHING = [range(0), range(0)], np.empty((0, 0))
_RAVEL = (
    "If it is a pytree with a leading axis of samples, make rows of it with "
    "jax.vmap(lambda tree: jax.flatten_util.ravel_pytree(tree)[0])."
)
_ADVICE: dict[Any, str] = {
    Moments: "Fit it with fit_moments.",
    PCAResult: "Pass data here. A model goes first, as in transform(model, x).",
    _TEXT | os.PathLike: "Read the file first, as with np.load(path, mmap_mode='r').",
    Iterator: "Give chunks to fit_stream, or collect rows in a list.",
    Mapping: f"If its values are columns, make a data frame of it. {_RAVEL}",
    Eigenpairs: "Pass its .vectors.",
    KernelPCAResult: "Pass its .scores, or put it first, as in transform(model, kernel).",
}


def is_sparse(value: Any) -> bool:
    """Whether it is of scipy.sparse, a BCOO or a BCSR, without importing any."""
    return is_scipy(value) or hasattr(type(value), "n_batch")


def _refusal(name: str, value: Any) -> TypeError:
    if is_sparse(value):
        return TypeError(
            f"{name} is a sparse matrix, which this function does not take. Densify it with "
            ".todense(). fit, transform and the per-row scores do take one, and fit_stream takes "
            "those of scipy.sparse."
        )
    advice = "Pass the array that it holds, such as the .X of an AnnData."
    if hasattr(type(value), "todense"):
        advice = "Convert it to scipy.sparse, or densify it with .todense()."
    elif hasattr(type(value), "collect"):
        advice = "Collect it first, or give its batches to fit_stream."
    elif not jax.tree_util.all_leaves([value]) and value is not None:
        advice = _RAVEL
    advice = next((text for kind, text in _ADVICE.items() if isinstance(value, kind)), advice)
    return TypeError(f"{name} is of type {type(value).__name__}, which is not an array. {advice}")


def _is_number(kind: type) -> bool:
    converts = hasattr(kind, "__float__") or hasattr(kind, "__complex__")
    timed = issubclass(kind, np.datetime64 | np.timedelta64)
    return converts and not timed and not hasattr(kind, "__len__")


def _from_objects(name: str, a: np.ndarray, label: Any) -> np.ndarray:
    kinds = set(map(type, a.flat))
    nulls = {kind for kind in kinds if kind.__name__ in _NULLS}
    if foreign := {kind for kind in kinds - nulls if not _is_number(kind)}:
        index, entry = next(pair for pair in enumerate(a.flat) if type(pair[1]) in foreign)
        column = index % (a.shape or (1,))[-1] if label is None else label
        raise ValueError(
            f"{name} must hold numbers, but column {column!r} holds text or another object: "
            f"{entry!r}. Drop or encode that column."
        )
    if nulls:
        is_null = np.fromiter((type(entry) in nulls for entry in a.flat), bool, a.size)
        a = np.where(is_null.reshape(a.shape), np.nan, a)
    is_complex = any(issubclass(kind, complex | np.complexfloating) for kind in kinds)
    return a.astype(complex if is_complex else float)


def without_long_doubles(dtype: np.dtype) -> np.dtype:
    """It goes by size, since on some systems a long double is only a float64."""
    widest = np.dtype(complex if dtype.kind == "c" else float)
    return widest if dtype.itemsize > widest.itemsize else dtype


def _numbers(name: str, a: np.ndarray, label: Any = None) -> np.ndarray:
    """In a dtype of numbers, with NaN for a null. `label` is that of a frame's column."""
    if a.dtype.names:
        raise TypeError(f"{name} is a structured array. Make a data frame of it.")
    if a.dtype.kind in "USTMm":  # its first entry is enough to refuse it
        a = a.flat[:1].astype(str).astype(object) if a.size else np.empty(a.shape)
    if a.dtype.kind == "O":
        return _from_objects(name, a, label)
    return a.astype(without_long_doubles(a.dtype), copy=False)


def _from_frame(name: str, frame: Any, value: Any) -> np.ndarray:
    if not all(frame.shape):
        return np.empty(frame.shape)
    if is_uniform(frame):
        return _numbers(name, frame.to_numpy())
    columns = []
    for label, column in zip(names_of(value) or (), columns_of(frame), strict=True):
        flat = column if column.ndim == 1 else np.fromiter([column[0].tolist()], object)
        columns.append(_numbers(name, flat, label))
    return np.stack(columns).T


def _opened(name: str, items: Sequence, holes: bool) -> Sequence:
    """With arrays for the containers in it, which NumPy would open blindly."""
    plain = int | float | complex | _TEXT | np.generic
    closed = {
        kind
        for kind in set(map(type, items))
        if not (issubclass(kind, plain) or kind is np.ndarray or kind.__name__ in _NULLS)
    }
    if not closed:
        return items
    first, parts = names_of(items), []
    for item in items:
        if isinstance(item, list | tuple):
            item = _opened(name, item, holes)
        elif type(item) in closed and hasattr(type(item), "__len__"):
            names = names_of(item)
            item = in_order(name, as_array(name, item, holes), names, first)
            first = joined(first, names)
        parts.append(item)
    return parts


def _from_sequence(name: str, items: Sequence, holes: bool) -> Any:
    items = _opened(name, items, holes)
    try:
        a = np.asarray(items)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(items)
    except ValueError as error:
        raise ValueError(
            f"The rows of {name} differ in length. Pad a ragged batch and mask it with weights. "
            f"{_RAVEL}"
        ) from error
    return _numbers(name, np.array(items, object) if a.dtype.kind in "US" else a)


def as_array(name: str, value: Any, holes: bool = False) -> Any:
    """A JAX array as it is, and anything else in NumPy. With `holes`, a masked entry is NaN."""
    if isinstance(value, jax.Array):
        return value
    if type(value) is np.ndarray or isinstance(value, memoryview | array.array):
        return _numbers(name, np.asarray(value))
    if is_dask(value):  # whose conversion to NumPy would drop a mask
        value = value.compute()
    if (frame := as_frame(value)) is not None:
        return _from_frame(name, frame, value)
    if isinstance(value, Sequence) and not isinstance(value, _TEXT):
        return _from_sequence(name, value, holes)
    readable = any(hasattr(value, protocol) for protocol in _ARRAY_PROTOCOLS)
    if hasattr(type(value), "todense") or not (readable or _is_number(type(value))):
        raise _refusal(name, value)
    if getattr(value, "requires_grad", False):  # a PyTorch tensor
        value = value.detach()
    if str(getattr(value, "dtype", "")).startswith(_NOT_IN_NUMPY):
        value = value.float()
    a = np.asanyarray(value)
    data = _numbers(name, np.asarray(a))
    if not np.ma.is_masked(a):
        return data
    if not holes:
        raise ValueError(
            f"{name} is a masked array, and its mask would be lost. Use fit_missing and its model, "
            "or pass its data and mask whole rows with weights=~np.ma.getmaskarray(x).any(axis=-1)."
        )
    return np.where(np.ma.getmask(a), np.nan, data)


def is_stored(value: Any) -> bool:
    """Whether it is a table to be read in slices. One that lies in memory offers `__dlpack__`."""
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
    """A table of h5py, zarr, dask, xarray or the like, which is indexed by rows and columns.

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
