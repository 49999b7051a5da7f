"""Data, weights and directions on their way in.

Faults in host data raise an error that names them. A JAX array is never read, since that would
wait for the device: its faults become NaN inside the compiled program.
"""

import contextlib
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxpca._base.directions import are_independent
from jaxpca._base.floats import loses_digits, wide_dtype
from jaxpca._base.host import is_scipy, on_host, spans
from jaxpca._base.numerics import namespace
from jaxpca._base.results import AscentResult, Eigenpairs, Names, PCAResult
from jaxpca._input import arguments as check
from jaxpca._input.containers import Stored, as_array
from jaxpca._input.frames import index_of
from jaxpca._input.names import in_order, names_of, row_order

_SEARCHED = 2**20  # entries at a time


def in_element(index: Any, preposition: str) -> str:
    """Words that name a batch element, and none for an empty index."""
    index = tuple(map(int, index))
    return f" {preposition} batch element {index if index[1:] else index[0]}" if index else ""


def _place(index: Any) -> str:
    """Words for an index `(..., row)`."""
    return f"row {index[-1]}{in_element(index[:-1], 'of')}"


def _first_sparse_fault(x: Any, weights: Any) -> tuple[int, ...] | None:
    entries = np.flatnonzero(~np.isfinite(x.data))
    rows = np.searchsorted(x.indptr, entries, "right") - 1
    if weights is not None:
        entries, rows = entries[weights[rows] != 0], rows[weights[rows] != 0]
    return (int(rows[0]), int(x.indices[entries[0]])) if len(rows) else None


@np.errstate(all="ignore")
def first_fault(a: Any, weights: Any, allows_nan: bool = False) -> tuple[int, ...] | None:
    """The index of the first NaN or inf of host rows `(..., n, d)`, in a row that counts."""
    if is_scipy(a):
        return _first_sparse_fault(a, weights)
    if a.dtype.kind in "biu" or not a.size:
        return None
    for part in spans(len(a), _SEARCHED * len(a) // a.size):
        entries = a[part]
        if np.isfinite(entries.sum()):  # one quick pass in the usual case
            continue
        faults = np.isinf(entries) if allows_nan else ~np.isfinite(entries)
        if weights is not None:
            faults &= (weights[part] != 0)[..., None]
        if faults.any():
            first, *others = np.unravel_index(faults.argmax(), faults.shape)
            return part.start + first, *others
    return None


def require_finite(
    name: str, a: Any, weights: Any = None, hint: str = "", allows_nan: bool = False
) -> None:
    """Refuse host data with NaN or inf in a row that counts."""
    if not (on_host(a) or is_scipy(a) or isinstance(a, Stored)):
        return
    if a.ndim < 2:
        a, weights = np.atleast_2d(a), None if weights is None else np.atleast_1d(weights)
    if index := first_fault(a, weights, allows_nan):
        entry = a[[index[0]]][0, index[1]] if isinstance(a, Stored) else a[index]
        cause = "NaN" if np.isnan(entry) else "inf"
        raise ValueError(f"{name} has {cause} in {_place(index[:-1])}, column {index[-1]}.{hint}")


def require_enough(counts: np.ndarray, ddof: float, rounding: float, what: str) -> None:
    """In a batch, an element with too few rows becomes NaN, and stops none that has enough."""
    if counts.size and (counts * (1 - rounding) <= ddof).all():
        count = counts.max()
        whose = " at most, in any batch element" if counts.ndim else ""
        fix = "Pass ddof=0 if the weights are not counts. " if ddof and count else ""
        raise ValueError(
            f"{what} is {count:.7g}{whose}, which must be above ddof={ddof}. {fix}"
            "A variance needs more rows, or more weight, than ddof."
        )


def in_row_order(name: str, value: Any, rows: Any) -> Any:
    """A number for each row, aligned with the index of a frame or of each frame in a list."""
    if isinstance(value, list | tuple) and names_of(value) is not None:
        are_paired = isinstance(rows, list | tuple) and len(rows) == len(value)
        pairs = zip(value, rows if are_paired else [None] * len(value), strict=True)
        return as_array(name, [in_row_order(name, *pair) for pair in pairs])
    numbers = as_array(name, value)
    order = row_order(name, index_of(value), index_of(rows))
    return numbers if order is None else numbers[order]


def as_weights(
    weights: Any, shape: tuple[int, ...], rows: Any = None, batched: bool = False
) -> Any:
    """`rows` is the data as the caller holds it. A batch's elements may share their weights."""
    if weights is None:
        return None
    weights = in_row_order("weights", weights, rows)
    if batched and weights.shape != shape and weights.shape[-1:] == shape[-1:]:
        with contextlib.suppress(ValueError):  # the check below has the clearer words
            weights = namespace(weights).broadcast_to(weights, shape)
    check.shape("weights, one for each row,", weights, shape)
    if jnp.issubdtype(weights.dtype, jnp.complexfloating):
        raise TypeError(f"weights must be real, got {weights.dtype}.")
    if not on_host(weights):
        return weights
    with np.errstate(invalid="ignore"):
        faults = np.atleast_1d(~((weights >= 0) & np.isfinite(weights)))
    if faults.any():
        index = np.argwhere(faults)[0]
        raise ValueError(
            f"weights must be finite and not negative, got {np.atleast_1d(weights)[tuple(index)]} "
            f"for {_place(index)}. Use 0 to leave a row out."
        )
    return weights.astype(float) if weights.dtype.kind in "iu" else weights


def _by_name(name: str, value: Any, names: Names | None) -> Any:
    """An array whose last axis, if it is labelled, is in the order of the data's `names`."""
    return in_order(name, as_array(name, value), names_of(value), names)


def as_optional(name: str, value: Any, *shapes: tuple[int, ...], names: Names | None = None) -> Any:
    """An optional small argument of one of these shapes."""
    if value is None:
        return None
    value = _by_name(name, value, names)
    check.shape(name, value, *shapes)
    require_finite(name, value)
    return value.astype(float) if on_host(value) and value.dtype.kind in "iu" else value


def as_scale(value: Any, *shapes: tuple[int, ...], names: Names | None) -> Any:
    scale = as_optional("scale", value, *shapes, names=names)
    if scale.dtype.kind in "bc":
        raise TypeError(f"scale must be True, False or positive real numbers, got {scale.dtype}.")
    if on_host(scale) and (scale <= 0).any():
        index = np.argwhere(scale <= 0)[0]
        raise ValueError(
            f"scale must be positive, got {scale[tuple(index)]} for column {index[-1]}. Use 1 for "
            "a constant column."
        )
    return scale


def as_directions(value: Any, d: int, names: Names | None, *, orthonormal: bool = False) -> Any:
    """One direction or several, for data with `d` columns. They may have to be `orthonormal`."""
    value = _by_name("directions", value, names)
    if value.ndim not in (1, 2) or value.shape[-1] != d or not value.size:
        raise ValueError(
            f"directions must have shape ({d},) or (k, {d}), one to a row, got {value.shape}. "
            "Transpose eigenvectors that are columns, and use jax.vmap for a batch."
        )
    if orthonormal and value.size > d * d:
        raise ValueError(f"At most d = {d} directions can be orthonormal, got {len(value)}.")
    return value


def rows_in(value: Any) -> Any:
    """The directions that a result holds. Anything else is returned as it is."""
    if isinstance(value, PCAResult | AscentResult):
        return value.components
    return value.vectors if isinstance(value, Eigenpairs) else value


def as_rows(name: str, value: Any) -> Any:
    rows = as_array(name, rows_in(value))
    if rows.ndim == 0 or 0 in rows.shape[-2:]:
        raise ValueError(f"{name} must be a model or have the shape (..., k, d), got {rows.shape}.")
    rows = rows[None] if rows.ndim == 1 else rows
    require_finite(name, rows)
    if rows.shape[-2] > rows.shape[-1]:
        raise ValueError(
            f"{name} has {rows.shape[-2]} rows of only {rows.shape[-1]} entries. Directions are "
            "rows here, so transpose them if they are columns."
        )
    if on_host(rows) and loses_digits(rows.dtype):  # only their directions matter
        rows = rows / abs(rows).max(-1, keepdims=True).clip(np.finfo(float).tiny)
    return rows


def require_independent(name: str, rows: Any) -> None:
    if not on_host(rows) or not rows.size:
        return
    wide = np.atleast_2d(rows).astype(wide_dtype(rows.dtype))
    faults = np.argwhere(~are_independent(wide, np.linalg.qr(wide.mT).Q.mT, rows.dtype))
    if len(faults):
        raise ValueError(
            f"The rows of {name} are not linearly independent: row {faults[0][-1]} adds no "
            "direction to those before it. Leave it out."
        )
