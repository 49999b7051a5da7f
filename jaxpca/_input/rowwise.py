"""Feeding rows to a model's function, by the implementation that suits them."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpca._base.floats import loses_digits, working_dtype
from jaxpca._base.host import is_concrete, is_scipy, on_host, subtract
from jaxpca._base.program import program
from jaxpca._base.results import PCAResult
from jaxpca._input.chunks import default_rows
from jaxpca._input.containers import is_sparse
from jaxpca._input.device import samples_to_device
from jaxpca._input.names import names_of
from jaxpca._input.placement import padded_length, round_up
from jaxpca._input.table import Table, as_table, as_weights
from jaxpca._model.compiled import map_dense, map_sparse
from jaxpca._model.incomplete import FOR_INCOMPLETE_ROWS
from jaxpca._model.mean import exact_mean, shifted
from jaxpca._model.projection import Axes, RowFunction
from jaxpca._numpy.scores import map_rows

# Bytes. So small a result takes less time to fetch and send back than its cut takes to compile.
_CUT_ON_THE_HOST = 2**23
_HINT = " If NaN marks a missing entry, fill it in with impute, or use a model from fit_missing."


def require_model(model: Any) -> None:
    if not isinstance(model, PCAResult):
        raise TypeError(f"The first argument must be a PCAResult, got {type(model).__name__}.")


def require_match(name: str, a: Any, model: PCAResult | Axes, axis: int) -> None:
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
    table = as_table(x, as_held=is_one_table, holes=model.allows_missing)
    batched = model.components.ndim > 2
    table = table._replace(weights=as_weights(weights, table.x.shape[:-1], x, batched))
    require_match("x", table.x, model, -1)
    return table.in_order_of(names_of(model))


def _compiled(function: RowFunction, axes: Axes, table: Table, length: int | None = None) -> Array:
    center = function.takes != "coordinates"
    has_low_digits = axes.mean_remainder is not None or loses_digits(axes.mean.dtype)
    if center and on_host(table.x) and is_concrete(axes.mean) and has_low_digits:
        # A mean that has kept its digits is the best origin, whatever the range of these rows.
        mean = exact_mean(axes.mean, axes.mean_remainder)
        mean = mean.astype(np.result_type(mean, table.x.dtype))
        table = table._replace(x=subtract(table.x, axes.per_row(mean)))
        axes = axes._replace(mean=0 * mean.astype(axes.mean.dtype), mean_remainder=None)
    rows, origin = samples_to_device(table, center, axes.components.ndim > 2, length)
    if origin is not None:
        mean, remainder = shifted(axes.mean, axes.mean_remainder, -origin)
        axes = axes._replace(mean=mean, mean_remainder=remainder)
    apply = map_sparse if is_sparse(table.x) else map_dense
    return apply(axes, rows, function=function)


@program
def _joined(*parts: Array, shape: tuple[int, ...]) -> Array:
    """The leading rows of the parts, of which only the last is padded."""
    rows = jnp.concatenate(parts)
    return rows[: math.prod(shape)].reshape(shape + rows.shape[1:])


def _padded(function: RowFunction, axes: Axes, table: Table) -> Any:
    """In parts that fit on any device, and whose few lengths share programs."""
    shape, table = table.x.shape[:-1], table.flattened()
    n, d = table.x.shape
    size = n if is_scipy(table.x) else round_up(default_rows(d) + 1) // 2
    parts: list[Array] = []
    for start in range(0, n, size):
        part = table.part(slice(start, start + size))
        parts.append(_compiled(function, axes, part, padded_length(part.x.shape[0])))
        jax.block_until_ready(parts[-2:-1])  # so that at most two parts of the data are there
    if sum(part.nbytes for part in parts) > _CUT_ON_THE_HOST:
        return _joined(*parts, shape=shape)
    rows = np.concatenate(jax.device_get(parts))
    return rows[:n].reshape(shape + rows.shape[1:])


def by_numpy(function: RowFunction, axes: Axes, table: Table, name: str = "x") -> np.ndarray:
    """For one model and host rows, whatever the device is."""
    axes, (x, weights, _) = axes.on_host(), table.flattened()
    dtype = working_dtype(x.dtype, axes.components.dtype, axes.mean.dtype)
    result, is_finite = map_rows(function, axes, x, weights, dtype)
    if not is_finite:
        table.require_finite(name, _HINT if name == "x" else "")
    return result.reshape(table.x.shape[:-1] + result.shape[1:])


def results_of(function: RowFunction, axes: Axes, table: Table, name: str = "x") -> Any:
    """In NumPy where that spares host rows a program for their number, and else on the device."""
    platform = table.host_platform(axes) if axes.components.ndim == 2 else None
    holes = function.takes == "incomplete rows"  # which have no formula in NumPy
    if (platform == "cpu" and not holes) or (platform and 0 in table.x.shape):
        return by_numpy(function, axes, table, name)
    table = table if platform else table.loaded()
    table.require_finite(name, _HINT if name == "x" else "", holes)
    return _padded(function, axes, table) if platform else _compiled(function, axes, table)


def for_each_row(function: RowFunction, axes: Axes, table: Table, name: str = "x") -> Array:
    results = results_of(function, axes, table, name)
    return jax.device_put(results) if on_host(results) else results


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
