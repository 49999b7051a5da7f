"""Cutting host rows into tiles of a few sizes, and sending them through a compiled program."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxpca._base.floats import real_dtype
from jaxpca._base.platforms import Platform, platform_of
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
    usual = round_up(max(TUNING[platform].host_bytes // row_bytes, 1))
    rows = math.ceil(n / math.ceil(n / max(usual, round_up(deep))))
    return round_up(max(rows, min(_LEAST_BYTES // row_bytes, usual)), fine=rows > usual)


def aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Zeros that a CPU device takes without a copy."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.zeros(size + _ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


class Tiles(NamedTuple):
    """Rows in any layout and dtype, read into tiles of one `length` and `dtype`."""

    x: Any  # (n, d)
    weights: Any  # (n,)
    dtype: np.dtype
    length: int
    filler: Any = None  # a row that may fill up a tile unmasked, which saves time

    def read(self, start: int = 0, buffer: np.ndarray | None = None) -> RowSource:
        rows = slice(start, start + self.length)
        count, d = self.x[rows].shape
        x: Any = aligned((self.length, d), self.dtype) if buffer is None else buffer
        with np.errstate(all="ignore"):  # what a cast loses is judged elsewhere
            x[:count], x[count:] = self.x[rows], 0 if self.filler is None else self.filler
            if self.weights is None and self.filler is not None:
                return RowSource(x, None)
            weights: Any = np.zeros(self.length, real_dtype(self.dtype))
            weights[:count] = 1 if self.weights is None else self.weights[rows]
        return RowSource(x, weights)

    def map(self, program: Callable[[RowSource], T]) -> Iterator[T]:
        """Each tile's result, on the host. The next tile is read while the device works on one."""
        running: list[tuple[T, Any]] = []
        spare = None
        for start in range(0, len(self.x), self.length):
            tile = self.read(start, spare)
            running.append((program(tile), tile.x))
            if len(running) > 1:
                result, spare = running.pop(0)
                yield jax.tree.map(np.asarray, result)  # only now is its buffer free
        yield jax.tree.map(np.asarray, running[0][0])
