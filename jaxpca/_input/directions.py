"""Sets of directions on their way in, as arrays or as the results that hold them."""

from typing import Any

import numpy as np

from jaxpca._base.directions import are_independent
from jaxpca._base.floats import loses_digits, wide_dtype
from jaxpca._base.host import on_host
from jaxpca._base.results import AscentResult, Eigenpairs, PCAResult
from jaxpca._input.arrays import require_finite
from jaxpca._input.containers import as_array
from jaxpca._input.names import in_order, names_of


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


def as_bases(
    first: tuple[str, Any], second: tuple[str, Any], within_first: bool = False
) -> tuple[Any, Any]:
    """Two named arguments as rows `(..., k, d)`, with their columns in the order of the first.

    Their batch axes must broadcast together, or to those of the first.
    """
    a, b = as_rows(*first), as_rows(*second)
    pairs = list(zip(a.shape[-3::-1], b.shape[-3::-1], strict=False))
    do_match = all(j in (1, i) or (i == 1 and not within_first) for i, j in pairs)
    if a.shape[-1] != b.shape[-1] or not do_match or (within_first and b.ndim > a.ndim):
        raise ValueError(
            f"{first[0]} has directions of shape {a.shape}, and {second[0]} of shape {b.shape}. "
            "They must have the same number of columns, and batch axes that broadcast."
        )
    return a, in_order(second[0], b, names_of(second[1]), names_of(first[1]))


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
