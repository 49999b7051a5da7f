"""The cast of 64-bit host data to 32 bits, with a warning where it does visible damage."""

import sys
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxpca._base.floats import working_dtype

# A cast to 32 bits is visible once it moves a column by this share of its standard deviation.
_VISIBLE_DAMAGE = 1e-3
_DAMAGE_SAMPLE = 2**16  # entries


def on_host(a: Any) -> bool:
    return isinstance(a, np.ndarray)


def none_or_on_host(weights: Any) -> bool:
    """Whether Python can tell which rows count, without waiting for a device."""
    return weights is None or on_host(weights)


def warn(message: str) -> None:
    """Warn at the first caller outside this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "jaxpca":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)


def _is_narrowed(a: Any) -> bool:
    return on_host(a) and jax.dtypes.canonicalize_dtype(a.dtype) != a.dtype


def _sample_rows(d: int) -> int:
    return max(64, _DAMAGE_SAMPLE // d)


def sampled_rows(n: int, d: int) -> slice:
    """Those by which the damage is judged."""
    return slice(None, None, max(1, n // _sample_rows(d)))


def narrowed(name: str, a: Any, weights: Any = None) -> Any:
    """Host data cast to 32 bits if JAX would do so, with a warning if that does visible damage."""
    if not _is_narrowed(a):
        return a
    with np.errstate(all="ignore"):
        cast = a.astype(working_dtype(a.dtype))
        if a.size and _damaged(np.atleast_2d(a), np.atleast_2d(cast), weights):
            warn(
                f"{name} is {a.dtype}, and computing in {cast.dtype} visibly changes it. Call "
                'jax.config.update("jax_enable_x64", True), or centre and rescale it first.'
            )
    return cast


def _damaged(a: np.ndarray, cast: np.ndarray, weights: Any) -> bool:
    if not np.isfinite(cast.sum()) and (np.isfinite(a) & ~np.isfinite(cast)).any():
        counted = (weights != 0)[..., None] if on_host(weights) else True
        if (np.isfinite(a) & ~np.isfinite(cast) & counted).any():
            return True
    n, d = a.shape[-2:]
    rows = sampled_rows(n, d)
    members = slice(None, None, max(1, a.size // max(_DAMAGE_SAMPLE, n * d)))
    a, cast = (b.reshape(-1, n, d)[members, rows] for b in (a, cast))
    counted = np.isfinite(cast)
    if on_host(weights):
        counted &= weights.reshape(-1, n, 1)[members, rows] != 0
    # Differences from one counted row are exact in a constant column, and for large integers.
    first = counted.argmax(1)[:, None]
    exact, rounded = (b - np.take_along_axis(b, first, 1) for b in (a, cast))
    if a.dtype.kind == "u":
        exact = exact.astype(np.int64)
    spread = np.where(counted, abs(exact), 0).max(1)
    error = np.where(counted, abs(rounded - exact), 0).max(1)
    # A column that varies only by float64's own rounding is constant.
    varies = spread > 16 * np.finfo(float).eps * np.where(counted, abs(cast), 0).max(1)
    return bool(((varies | (a.dtype.kind in "iu")) & (error > 4 * _VISIBLE_DAMAGE * spread)).any())


def narrowed_together(chunks: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    """A stream's rows, cast, with their weights. The damage is judged at its end, by a sample."""
    sample: list[np.ndarray] = []
    kept, stride = 0, 1
    for chunk, weights in chunks:
        if _is_narrowed(chunk):
            counted = np.arange(len(chunk)) if weights is None else np.flatnonzero(weights)
            taken = counted[-kept % stride :: stride]
            if len(taken):
                sample.append(chunk[taken])
            kept += len(counted)
            while kept > 2 * stride * _sample_rows(chunk.shape[1]):
                sample, stride = [np.concatenate(sample)[::2]], 2 * stride
            try:
                with np.errstate(over="raise"):
                    chunk = chunk.astype(working_dtype(chunk.dtype))
            except FloatingPointError:  # the stream may end at this chunk, for its inf
                chunk = narrowed("A chunk", chunk, weights)
        yield chunk, weights
    if sample:
        narrowed("The source", np.concatenate(sample))
