"""Arrays on their way in.

Faults in host data raise an error that names them. A JAX array is never read, since that would
wait for the device: its faults become NaN inside the compiled program.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxpca._api import arguments as check
from jaxpca._api.containers import as_array, is_scipy
from jaxpca._api.narrowing import narrowed, none_or_on_host, on_host, sampled_rows
from jaxpca._base.floats import working_dtype
from jaxpca._base.platforms import Platform
from jaxpca._host.tiles import eager_platform
from jaxpca._kernels.floors import count_slack
from jaxpca._sources.rows import RowSource

ROW_HINT = " For missing entries use fit_missing, or give the row a weight of 0."


def _place(index: np.ndarray) -> str:
    """Words for an index `(..., row)`."""
    *member, row = map(int, index)
    if not member:
        return f"row {row}"
    return f"row {row} of member {member[0] if len(member) == 1 else tuple(member)}"


def require_finite(name: str, a: Any, weights: Any = None, hint: str = "") -> None:
    """Refuse host data with NaN or inf in a row that counts."""
    if not on_host(a) or a.dtype.kind in "biu" or not none_or_on_host(weights):
        return
    with np.errstate(all="ignore"):
        if np.isfinite(a.sum()):  # one quick pass in the usual case
            return
    faults = ~np.isfinite(np.atleast_2d(a))
    if weights is not None:
        faults &= (weights != 0)[..., None]
    if faults.any():
        index = np.argwhere(faults)[0]
        cause = "NaN" if np.isnan(np.atleast_2d(a)[tuple(index)]) else "inf"
        raise ValueError(f"{name} has {cause} in {_place(index[:-1])}, column {index[-1]}.{hint}")


def require_enough(counts: np.ndarray, ddof: float, rounding: float, what: str) -> None:
    short = counts * (1 - rounding) <= ddof
    if short.any():
        index = tuple(map(int, np.argwhere(np.atleast_1d(short))[0]))
        member = f" in member {index[0] if len(index) == 1 else index}" if short.ndim else ""
        count = np.atleast_1d(counts)[index]
        fix = "Probability, kernel and decayed weights want ddof=0. " if ddof and count else ""
        raise ValueError(
            f"{what} is {count:.7g}{member}, which must be above ddof={ddof}. {fix}"
            "Otherwise pass more rows that count."
        )


def as_weights(weights: Any, shape: tuple[int, ...]) -> Any:
    if weights is None:
        return None
    weights = as_array("weights", weights)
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


def unread_rows(x: Any, weights: Any, ddof: float, *, batched: bool = False) -> RowSource:
    """Checked in all but the data's values."""
    x = as_array("x", x)
    return RowSource(x, weights_for(x, weights, ddof, batched))


def weights_for(x: Any, weights: Any, ddof: float, batched: bool = False) -> Any:
    """Checks the shape of `x` too, and that enough of its rows count."""
    check.matrix(x, batched=batched)
    weights = as_weights(weights, x.shape[:-1])
    if on_host(weights):
        share = count_slack(weights.dtype, working_dtype(x.dtype))
        require_enough(weights.sum(-1, dtype=float), ddof, share, "sum(weights)")
    elif weights is None and (on_host(x) or is_scipy(x)):
        require_enough(np.array(x.shape[-2]), ddof, 0, "The number of rows")
    return weights


def inspected(name: str, rows: RowSource, hint: str = "") -> RowSource:
    """With the values of host data checked, and cast if JAX would cast them."""
    require_finite(name, *rows, hint)
    return rows._replace(x=narrowed(name, *rows))


def as_rows(x: Any, weights: Any, ddof: float, *, batched: bool = False) -> RowSource:
    return inspected("x", unread_rows(x, weights, ddof, batched=batched), ROW_HINT)


def host_platform(rows: RowSource, *others: Any) -> Platform | None:
    """Where these rows would go a tile at a time, or None if they cannot."""
    held = on_host(rows.x) and rows.x.size and none_or_on_host(rows.weights)
    return eager_platform(others) if held else None


def inspect_values(name: str, rows: RowSource, sound: Any, hint: str = "") -> None:
    """Check host data after its use. If the result was `sound`, a sample of rows is enough."""
    if not sound:
        inspected(name, rows, hint)
    elif rows.x.ndim == 2:
        narrowed(name, *jax.tree.map(lambda a: a[sampled_rows(*rows.sides)], rows))
    else:
        narrowed(name, *rows)


def as_optional(name: str, value: Any, *shapes: tuple[int, ...]) -> Any:
    """An optional small argument of one of these shapes."""
    if value is None:
        return None
    value = as_array(name, value)
    check.shape(name, value, *shapes)
    require_finite(name, value)
    return value.astype(float) if on_host(value) and value.dtype.kind in "iu" else value


def as_scale(value: Any, *shapes: tuple[int, ...]) -> Any:
    scale = as_optional("scale", value, *shapes)
    if scale.dtype.kind in "bc":
        raise TypeError(f"scale must be True, False or positive real numbers, got {scale.dtype}.")
    if on_host(scale) and (scale <= 0).any():
        index = np.argwhere(scale <= 0)[0]
        raise ValueError(
            f"scale must be positive, got {scale[tuple(index)]} for column {index[-1]}. Use 1 for "
            "a constant column."
        )
    return narrowed("scale", scale)


def as_directions(value: Any, d: int, *, orthonormal: bool = False) -> Any:
    """One direction or several, for data with `d` columns. They may have to be `orthonormal`."""
    value = as_array("directions", value)
    if value.ndim not in (1, 2) or value.shape[-1] != d or not value.size:
        raise ValueError(
            f"directions must have shape ({d},) or (k, {d}), one to a row, got {value.shape}. "
            "Transpose eigenvectors that are columns, and use jax.vmap for a batch."
        )
    if orthonormal and value.size > d * d:
        raise ValueError(f"At most d = {d} directions can be orthonormal, got {len(value)}.")
    return value


def cast(name: str, a: Array, dtype: DTypeLike) -> Array:
    if jnp.iscomplexobj(a) and not jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError(f"{name} is complex but the data is real. Make the data complex too.")
    return a.astype(dtype)
