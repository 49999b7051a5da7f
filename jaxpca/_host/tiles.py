"""Cutting host rows into tiles of a few sizes, and sending them through a compiled program."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpca._base.control import scan
from jaxpca._base.floats import real_dtype
from jaxpca._base.platforms import Platform, platform_of
from jaxpca._base.program import program
from jaxpca._engine.tuning import TUNING
from jaxpca._sources.rows import RowSource

T = TypeVar("T")

_LEAST_BYTES = 2**15  # a smaller tile would be no quicker
_ALIGNMENT = 64  # bytes; a CPU computes on such an array where it lies


@jax.jit
def _probe() -> jax.Array:
    return jnp.zeros((), bool)


def eager_platform(*arguments: Any) -> Platform | None:
    """Where programs run now. None under a trace or a mesh, or if `arguments` lie elsewhere."""
    arrays = [_probe(), *(a for a in jax.tree.leaves(arguments) if isinstance(a, jax.Array))]
    if any(isinstance(a, jax.core.Tracer) for a in arrays):
        return None
    device, *others = {device for a in arrays for device in a.devices()}
    meshed = not jax.sharding.get_abstract_mesh().empty
    return None if others or meshed else platform_of(device.platform)


def round_up(count: int, fine: bool = False) -> int:
    """To a power of two or, if `fine`, to one of four sizes in each doubling."""
    step = 1 << max((count - 1).bit_length() - 3 * fine, 0)
    return -(-count // step) * step


def tile_rows(n: int, row_bytes: int, platform: Platform, deep: int = 1) -> int:
    """The length of the tiles for `n` rows. They grow to `deep` rows however large that is."""
    usual = round_up(TUNING[platform].host_bytes // (2 * row_bytes) + 1)
    rows = math.ceil(n / math.ceil(n / max(usual, round_up(deep))))
    return round_up(max(rows, min(_LEAST_BYTES // row_bytes, usual)), fine=rows > usual)


def aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Zeros that a CPU device takes without a copy."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.zeros(size + _ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


class Window(NamedTuple):
    """A tile inside slightly more memory, which begins at an aligned address."""

    memory: Any  # (length + margin, d)
    start: Any  # the entry at which the tile begins
    weights: Any


def _margin(d: int, dtype: np.dtype) -> int:
    return -(-_ALIGNMENT // (d * dtype.itemsize))


@program
def _on_window(
    window: Window, arrays: dict, *, function: Callable, block: int, static: tuple
) -> Any:
    memory, start, weights = window
    d = memory.shape[1]
    count = (len(memory) - _margin(d, memory.dtype)) // block

    def step(start: jax.Array, weights: Any) -> tuple[jax.Array, Any]:
        x = lax.dynamic_slice_in_dim(memory.ravel(), start, block * d).reshape(block, d)
        return start + block * d, function(rows=RowSource(x, weights), **arrays, **dict(static))

    return scan(step, start, None if weights is None else weights.reshape(count, block), count)[1]


class Tiles(NamedTuple):
    """Rows in any layout and dtype, read into tiles of one `length` and `dtype`."""

    x: Any  # (n, d)
    weights: Any  # (n,) or None
    dtype: np.dtype
    length: int
    filler: Any = None  # a row that may fill up a tile unmasked, which saves time

    @np.errstate(all="ignore")  # what a cast loses is judged elsewhere
    def _weights(self, start: int) -> Any:
        if self.weights is None and self.filler is not None:
            return None
        weights = np.zeros(self.length, real_dtype(self.dtype))
        count = min(self.length, len(self.x) - start)
        weights[:count] = 1 if self.weights is None else self.weights[start : start + count]
        return weights

    @np.errstate(all="ignore")
    def _copy(self, start: int, buffer: np.ndarray) -> Any:
        part = self.x[start : start + self.length]
        buffer[: len(part)], buffer[len(part) :] = part, 0 if self.filler is None else self.filler
        return buffer

    def block(self, platform: Platform, deep: int = 1) -> int:
        """The rows that are centred at a time: no fewer than `deep`, and a divisor of the tile."""
        rows = TUNING[platform].block_bytes // (self.x.shape[1] * self.dtype.itemsize)
        rows = round_up(max(rows, deep))
        return self.length if self.length % rows else rows

    def first(self) -> RowSource:
        buffer = aligned((self.length, self.x.shape[1]), self.dtype)
        return RowSource(self._copy(0, buffer), self._weights(0))

    def _windows(self) -> Iterator[Window]:
        """Where they lie if the device can take them so, and else in two buffers by turns."""
        x, d, size = self.x, self.x.shape[1], self.dtype.itemsize
        shape = self.length + _margin(d, self.dtype), d
        buffers = itertools.cycle(aligned(shape, self.dtype) for _ in range(2))
        usable = x.dtype == self.dtype and x.flags.c_contiguous and x.ctypes.data % size == 0
        for start in range(0, len(x), self.length):
            early = (x.ctypes.data + start * d * size) % _ALIGNMENT // size
            if usable and early <= start * d and start <= len(x) - shape[0]:
                memory = x.reshape(-1)[start * d - early :][: shape[0] * d].reshape(shape)
            else:
                memory, early = self._copy(start, next(buffers)), 0
            yield Window(memory, np.int32(early), self._weights(start))

    def map(
        self, function: Callable[..., T], arrays: dict[str, Any], block: int, **static: Any
    ) -> Iterator[T]:
        """`function(rows=tile, **arrays, **static)` of each tile, in NumPy.

        It is called on `block` rows at a time, and the first axis of a result counts the blocks.
        The next tile is read while the device works on one.
        """
        running: list[T] = []
        for window in self._windows():
            running.append(
                _on_window(
                    window, arrays, function=function, block=block, static=(*static.items(),)
                )
            )
            if len(running) > 1:  # waiting frees the buffer that is filled next
                yield jax.tree.map(np.asarray, running.pop(0))
        yield jax.tree.map(np.asarray, running[0])
