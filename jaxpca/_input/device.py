"""From a table to the rows that a compiled program takes.

32 bits cannot hold a column that is far from zero, such as a timestamp. Its origin is therefore
subtracted before the cast, which changes no variance, and the caller adds it back to the mean.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpca._base.floats import epsilon, loses_digits, split_integers, working_dtype
from jaxpca._base.host import aligned, is_concrete, is_scipy, on_host, subtract
from jaxpca._base.numerics import divide
from jaxpca._base.program import leading_axes, program_split_by
from jaxpca._data.dense import RowSource
from jaxpca._input.table import Table

_FAR = 32  # a column is far from zero if it is this many times its range away
_SAMPLE_ROWS = 5


class Placed(NamedTuple):
    rows: RowSource
    origin: Any  # (..., d) or None; in NumPy with 64 bits for host data, and else on the device


def _extremes(x: np.ndarray, weights: Any, rows: Any = ...) -> tuple[np.ndarray, np.ndarray]:
    """The least and greatest entry of each column, among these rows. NaN if none counts."""
    entries = np.moveaxis(x, -2, 0)[rows].astype(float, order="C")
    if weights is not None:
        entries[np.moveaxis(weights, -1, 0)[rows] == 0] = np.nan
    return np.fmin.reduce(entries), np.fmax.reduce(entries)


@np.errstate(all="ignore")
def far_origin(x: np.ndarray, weights: Any, scaled: bool) -> np.ndarray:
    """An entry of each column that is far from zero, and 0 for the others."""
    if x.dtype.kind == "c":
        return far_origin(x.real, weights, scaled) + 1j * far_origin(x.imag, weights, scaled)
    # Under traced weights any row may be masked, so all must agree on the origin.
    weights = np.asarray(weights) if is_concrete(weights) else None
    # A few rows show that most data sets have no such column, and only all rows that one has.
    sample = np.linspace(0, x.shape[-2] - 1, _SAMPLE_ROWS, dtype=int)
    least, greatest = _extremes(x, weights, sample)
    origin = np.zeros_like(greatest)
    candidates = ~(_FAR * (greatest - least) >= abs(greatest)).all(-1)
    if not candidates.any():
        return origin
    least, greatest = _extremes(x[candidates], None if weights is None else weights[candidates])
    is_far = _FAR * (greatest - least) < abs(greatest)
    if scaled and x.dtype.kind == "f":
        # Scaling would blow up a column that varies by rounding alone. The cast makes it constant.
        is_far &= greatest - least > 8 * epsilon(float) * abs(greatest)
    origin[candidates] = np.where(is_far, greatest, 0)
    return origin


def require_in_range(name: str, x: Any, weights: Any = None, scaled: bool = False) -> None:
    """An entry that underflows is harmless beside larger ones, unless its column is `scaled`."""
    if isinstance(weights, jax.core.Tracer):
        return
    if is_scipy(x):
        x, weights, scaled = x.data[:, None], None, False
    counted = np.isfinite(x)
    if weights is not None:
        counted &= np.asarray(weights)[..., None] != 0
    peaks = abs(x).max(-2 if scaled else (-2, -1), where=counted, initial=0)
    limits = np.finfo(np.float32)
    if ((peaks > limits.max) | ((peaks > 0) & (peaks < limits.tiny))).any():
        raise ValueError(
            f"{name} has values that are too large or too small for float32. Rescale it, or call "
            'jax.config.update("jax_enable_x64", True).'
        )


def upload(
    name: str, x: np.ndarray, weights: Any = None, scaled: bool = False, length: int | None = None
) -> Array:
    """A copy of host rows `(..., n, d)` on the device, with zeros up to `length` rows."""
    *batch, n, d = x.shape
    dtype = working_dtype(x.dtype) if loses_digits(x.dtype) else x.dtype.newbyteorder("=")
    copy = aligned((*batch, length or n, d), dtype)
    try:
        with np.errstate(all="ignore", over="raise", under="raise"):
            copy[..., :n, :] = x
    except FloatingPointError:
        require_in_range(name, x, weights, scaled)
        with np.errstate(all="ignore"):
            copy[..., :n, :] = x
    return jax.device_put(copy)


def padded_weights(weights: np.ndarray | None, n: int, length: int) -> Any:
    return np.pad(np.ones(n, bool) if weights is None else weights, (0, length - n))


@program_split_by(lambda rows: leading_axes(rows.x, rows.x.ndim - 2))
def _integer_origin(rows: RowSource) -> Array:
    """A whole number near each mean, so that the deviations from it are exact."""
    x = rows.x.astype(rows.dtype)
    if rows.weights is None:
        return jnp.round(x.mean(-2))
    weights = jax.lax.stop_gradient(rows.weights).astype(rows.dtype)[..., None]
    mean = (x * divide(weights, weights.sum(-2, keepdims=True))).sum(-2)
    return jnp.round(jnp.where(jnp.isfinite(mean), mean, 0))  # bad weights are judged later


@program_split_by(lambda x, origin: leading_axes(x, x.ndim))
def integer_deviations(x: Array, origin: Array) -> Array:
    high, low = split_integers(x)
    return (high.astype(origin.dtype) - origin[..., None, :]) + low.astype(origin.dtype)


def is_wide_integer(dtype: np.dtype) -> bool:
    """Whether it has more digits than the float that it is computed in."""
    return dtype.kind in "iu" and dtype.itemsize >= working_dtype(dtype).itemsize


def to_device(
    table: Table, center: bool, scaled: bool = False, length: int | None = None
) -> Placed:
    """Dense rows `(..., n, d)`, less an origin if they will be centred.

    One table that is on the host may be padded to a `length` with rows of weight 0.
    """
    x, weights, origin = table.x, table.weights, None
    center = center and 0 not in x.shape
    if on_host(x):
        if center and loses_digits(x.dtype) and (far := far_origin(x, weights, scaled)).any():
            with np.errstate(all="ignore"):
                x, origin = subtract(x, far[..., None, :]), far
        n, x = x.shape[-2], upload("x", x, weights, scaled, length)
        weights = weights if length is None else padded_weights(weights, n, length)
    if center and is_wide_integer(x.dtype):
        origin = _integer_origin(RowSource(x, weights))
        x = integer_deviations(x, origin)
    return Placed(RowSource(x, weights), origin)


def samples_to_device(
    table: Table, center: bool, batched: bool = False, length: int | None = None
) -> Placed:
    """As `to_device`, for samples `(..., d)` that share one origin unless they are `batched`."""
    if batched or table.x.ndim == 2:
        return to_device(table, center, length=length)
    if not on_host(table.x) and table.x.dtype.kind not in "iu":
        return Placed(RowSource(table.x, table.weights), None)
    rows, origin = to_device(table.flattened(), center)
    return Placed(RowSource(rows.x.reshape(table.x.shape), table.weights), origin)


def checked_rows(table: Table, center: bool, scaled: bool = False) -> RowSource:
    """For a function that does not return the mean."""
    table.require_finite()
    return to_device(table, center, scaled).rows
