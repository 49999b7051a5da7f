"""Arrays in the host's memory."""

import math
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxpca._base.floats import split_integers

_ALIGNMENT = 64  # bytes; a CPU device computes on such an array where it lies


def on_host(a: Any) -> bool:
    return isinstance(a, np.ndarray)


def is_concrete(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray | np.generic | Array)
    return is_array and not isinstance(value, jax.core.Tracer)


def is_scipy(value: Any) -> bool:
    """Whether it is of `scipy.sparse`."""
    return hasattr(type(value), "tocsr")


def aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Zeros that a CPU device takes without a copy."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.zeros(size + _ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def private_copy(a: Any) -> Any:
    """A copy of a NumPy array that a device may keep. Anything else is returned as it is."""
    if not on_host(a):
        return a
    copy = aligned(a.shape, a.dtype.newbyteorder("="))
    copy[...] = a
    return copy


def subtract(x: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """`x - origin` as a new array of the origin's dtype, with all the digits of 64-bit integers."""
    if x.dtype.kind in "iu" and abs(origin).max(initial=0) > 2**52:
        high, low = split_integers(x)
        return subtract(high.astype(origin.dtype), origin) + low
    return np.subtract(x, origin, dtype=origin.dtype, order="C", casting="unsafe")


def spans(length: int, most: int) -> list[slice]:
    """The fewest nearly equal slices of at most `most` entries that cover `length`."""
    count = -(-length // max(most, 1))
    return [slice(i * length // count, (i + 1) * length // count) for i in range(count)]
