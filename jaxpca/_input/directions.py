"""Sets of directions on their way in, as arrays or as the results that hold them."""

from typing import Any

import numpy as np

from jaxpca._base.directions import are_independent
from jaxpca._base.floats import loses_digits, wide_dtype
from jaxpca._base.host import on_host
from jaxpca._base.results import AscentResult, Eigenpairs, PCAResult
from jaxpca._input.arrays import require_finite
from jaxpca._input.containers import as_array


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
