"""Data frames of pandas, polars and Arrow, read through narwhals, and the labels of any data."""

import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxpca._base.results import Names


def _is_plain(kind: Any) -> bool:
    return (kind.is_float() or kind.is_integer()) and "128" not in kind.__name__


def is_uniform(frame: Any) -> bool:
    """Whether all columns hold one type of float or integer, and so convert at once."""
    kinds = {type(dtype) for dtype in frame.schema.values()}
    return len(kinds) <= 1 and all(map(_is_plain, kinds))


def columns_of(frame: Any) -> Iterator[np.ndarray]:
    import narwhals.stable.v2 as nw

    for column in frame.iter_columns():
        wide = column.dtype.is_numeric() and not _is_plain(type(column.dtype))
        yield (column.cast(nw.Float64) if wide else column).to_numpy()


def _name(label: Any) -> Any:
    """Text, a number or a tuple of those, all of which a file can keep."""
    if isinstance(label, tuple):
        return tuple(map(_name, label))
    label = label.item() if isinstance(label, np.number | np.str_) else label
    return label if isinstance(label, str | int | float) and label == label else str(label)


def is_dask(value: Any) -> bool:
    return hasattr(type(value), "__dask_graph__")


def as_sparse_columns(value: Any) -> Any:
    """The SciPy matrix of a pandas frame that stores only the entries that are not 0, or None."""
    if not hasattr(type(value), "sparse") or value.ndim != 2 or 0 in value.shape:
        return None
    kinds = list(value.dtypes)
    fills = [getattr(kind, "fill_value", None) for kind in kinds]
    if not all(isinstance(fill, numbers.Number | np.bool) and fill == 0 for fill in fills):
        return None
    common = np.result_type(*{kind.subtype for kind in kinds})  # pandas would mix into objects
    if common.kind == "O":
        return None
    return value.astype(type(kinds[0])(common, common.type(0))).sparse.to_coo()


def index_of(value: Any, axis: int = 0) -> Any:
    """The labels along an axis of an xarray or of pandas' or dask's rows or columns, or None."""
    kind = type(value)
    if hasattr(kind, "indexes") and hasattr(kind, "dims"):
        return value.indexes.get(value.dims[axis]) if hasattr(kind, "ndim") and value.ndim else None
    if not (hasattr(kind, "iloc") or (is_dask(value) and hasattr(kind, "index"))):
        return None
    if axis and value.ndim == 2:
        return value.columns
    return value.index.compute() if is_dask(value) else value.index


def as_frame(value: Any) -> Any:
    """Narwhals' view of a frame, or None."""
    if not hasattr(type(value), "columns") or is_dask(value):
        return None
    import narwhals.stable.v2 as nw

    if nw.dependencies.is_pandas_like_dataframe(value):  # whose names may repeat
        numbered = value.copy(deep=False)  # `set_axis` would copy the data in pandas 2
        numbered.columns = range(value.shape[1])
        return nw.from_native(numbered)
    table = nw.from_native(value, pass_through=True)
    if table is value and hasattr(value, "column_names") and hasattr(value, "__arrow_c_stream__"):
        table = nw.from_arrow(value, backend="pyarrow")  # a record batch
    return table if hasattr(table, "iter_columns") else None


def labels_of(value: Any, axis: int) -> Names | None:
    """Of the rows (axis 0) or the columns (axis -1) of a frame, a Series or an xarray."""
    index = index_of(value, axis)
    if index is None and axis and (frame := as_frame(value)) is not None:
        index = frame.columns
    return None if index is None else tuple(map(_name, index))
