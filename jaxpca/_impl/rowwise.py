"""Applying a model's function to each row, by the implementation that suits the rows."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxpca._base.floats import loses_digits, working_dtype
from jaxpca._base.host import is_scipy, on_host, spans, subtract
from jaxpca._base.results import PCAResult
from jaxpca._input.chunks import default_rows
from jaxpca._input.containers import is_sparse
from jaxpca._input.device import samples_to_device
from jaxpca._input.names import names_of
from jaxpca._input.placement import padded_length
from jaxpca._input.sparse import sparse_to_device
from jaxpca._input.table import Table, as_table
from jaxpca._model.compiled import map_dense, map_sparse
from jaxpca._model.incomplete import FOR_INCOMPLETE_ROWS
from jaxpca._model.mean import shifted
from jaxpca._model.projection import Axes, RowFunction
from jaxpca._numpy.scores import map_rows

_HINT = " A model from fit_missing takes NaN as a missing entry, and impute fills those for any."


def _compiled(function: RowFunction, axes: Axes, table: Table, length: int | None = None) -> Array:
    center = function.takes != "coordinates"
    if center and on_host(table.x) and on_host(axes.mean) and loses_digits(axes.mean.dtype):
        # A mean that has kept its digits is the best origin, whatever the range of these rows.
        mean = axes.mean.astype(np.result_type(axes.mean, table.x.dtype))
        table = table._replace(x=subtract(table.x, axes.per_row(mean)))
        axes = axes._replace(mean=0 * axes.mean)
    if is_sparse(table.x):
        rows, origin = sparse_to_device(table, center, length=length, transposed=False)
    else:
        rows, origin = samples_to_device(table, center, axes.components.ndim > 2, length)
    if origin is not None:
        axes = axes._replace(mean=shifted(axes.mean, -origin))
    apply = map_sparse if is_sparse(table.x) else map_dense
    return apply(axes, rows, function=function)


def _padded(function: RowFunction, axes: Axes, table: Table) -> np.ndarray:
    """In parts that fit on any device, and whose few lengths share programs."""
    n, d = table.x.shape
    parts = []
    for rows in spans(n, n if is_scipy(table.x) else default_rows(d)):
        count = rows.stop - rows.start
        part = _compiled(function, axes, table.part(rows), padded_length(count))
        parts.append(np.asarray(part)[:count])
    return np.concatenate(parts)


def _require_valid(function: RowFunction, table: Table, name: str) -> None:
    if function.takes == "incomplete rows":
        table.require_no_inf()
    else:
        table.require_finite(name, "" if function.takes == "coordinates" else _HINT)


def on_the_host(function: RowFunction, axes: Axes, table: Table, name: str) -> np.ndarray | None:
    """The results in NumPy, for one model and host rows outside a trace. Otherwise None."""
    platform = table.host_platform(axes) if axes.components.ndim == 2 else None
    if platform is None:
        return None
    flat = table.flattened()
    if (platform == "cpu" and function.takes != "incomplete rows") or 0 in table.x.shape:
        dtype = working_dtype(table.x.dtype, axes.components.dtype, axes.mean.dtype)
        result, is_finite = map_rows(function, jax.tree.map(np.asarray, axes), *flat[:2], dtype)
        if not is_finite:
            _require_valid(function, table, name)
    else:
        _require_valid(function, table, name)
        result = _padded(function, axes, flat)
    return result.reshape(table.x.shape[:-1] + result.shape[1:])


def for_each_row(function: RowFunction, axes: Axes, table: Table, name: str = "x") -> Array:
    result = on_the_host(function, axes, table, name)
    if result is not None:
        return jax.device_put(result)
    _require_valid(function, table, name)
    return _compiled(function, axes, table)


def may_have_holes(model: PCAResult, table: Table) -> bool:
    """Whether NaN in these rows is a missing entry, and there may be one."""
    if not model.allows_missing or is_sparse(table.x) or not table.x.size:
        return False
    return not on_host(table.x) or bool(np.isnan(table.x).any())


def score_rows(function: RowFunction, model: PCAResult, table: Table, noise: Any = None) -> Array:
    """A function of samples, or its counterpart for rows with missing entries."""
    axes = Axes.of(model, noise)
    if may_have_holes(model, table):
        function, axes = FOR_INCOMPLETE_ROWS[function], axes._replace(total=model.total_variance)
    return for_each_row(function, axes, table)


def require_model(model: Any) -> None:
    if not isinstance(model, PCAResult):
        raise TypeError(f"The first argument must be a PCAResult, got {type(model).__name__}.")


def require_match(name: str, a: Any, model: PCAResult, axis: int) -> None:
    """The last axis of `a` must match this axis of the components."""
    shape = model.components.shape
    if a.shape[-1] != shape[axis]:
        raise ValueError(
            f"{name} must have {shape[axis]} entries on its last axis to match components of "
            f"shape {shape}, got shape {a.shape}."
        )
    pairs = zip(a.shape[:-2], shape[:-2], strict=False)
    if len(shape) > 2 and (a.ndim != len(shape) or any(1 != i != j != 1 for i, j in pairs)):
        raise ValueError(
            f"A batch of models of shape {shape[:-2]} needs {name} of shape "
            f"({', '.join(map(str, shape[:-2]))}, m, {shape[axis]}), got {a.shape}. Use an axis "
            "of length 1 to share the same rows between batch elements."
        )


def as_samples(model: PCAResult, x: Any, weights: Any = None) -> Table:
    """With their columns in the model's order."""
    require_model(model)
    is_one_table = model.components.ndim == 2 and len(getattr(x, "shape", ())) <= 2
    table = as_table(x, weights, sparse=is_one_table, holes=model.allows_missing)
    require_match("x", table.x, model, -1)
    return table.in_order_of(names_of(model))
