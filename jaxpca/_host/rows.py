"""The passes over host rows: the usual kernels on each tile, and a sum in 64 bits."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxpca._base import lanes
from jaxpca._base.floats import real_dtype
from jaxpca._base.platforms import Platform
from jaxpca._base.program import program
from jaxpca._base.stacks import as_stack, from_stack
from jaxpca._engine.sizes import Shape, choose_blocking
from jaxpca._engine.tuning import MB
from jaxpca._host.tiles import Tiles, tile_rows
from jaxpca._kernels import floors
from jaxpca._kernels.covariance import blocks, scatter
from jaxpca._kernels.covariance.blocks import Blocking, Frame
from jaxpca._kernels.covariance.scatter import Guess, Scatter
from jaxpca._sources.measured import MeasuredSource
from jaxpca._sources.rows import RowSource


@program
def _at_once(tile: RowSource, *, center: bool, blocking: Blocking) -> Scatter:
    with jax.disable_jit():
        rows = as_stack(tile)
        step = functools.partial(rows.scatter, center, blocking, False)
        return from_stack(lanes.from_lanes(scatter.recentred(step, rows.guess(center, blocking))))


@program
def _guess(sample: RowSource, *, center: bool) -> Guess:
    with jax.disable_jit():
        n, d = sample.sides
        return as_stack(sample).guess(center, Blocking(False, n, d, n), partial=True)


@program
def _summarise(totals: Any, guess: Guess, *, center: bool) -> tuple[Scatter, Guess]:
    with jax.disable_jit():
        sums, products, count, mass = lanes.to_lanes(as_stack(totals))
        found, guess = scatter.summarise(sums, products, count, mass, guess, center)
        return from_stack(lanes.from_lanes(found)), guess


class HostRows:
    """One data set in NumPy. Its methods mean what those of `RowSource` do, for one member."""

    def __init__(
        self, x: Any, weights: Any, dtype: np.dtype, center: bool, platform: Platform
    ) -> None:
        self.x, self.weights, self.center, self.platform = x, weights, center, platform
        n, d = x.shape
        self.shape = Shape(1, n, d, dtype, sharded=False, on_host=True)
        # A tile must be deep enough to pay for adding up its product.
        length = tile_rows(n, d * dtype.itemsize, platform, deep=2 * d)
        self.tiles = Tiles(x, weights, dtype, length)
        tile = self.shape._replace(n=length, partial=n > length)
        self._blocking = choose_blocking(tile, platform, "covariance")

    def _total(self, kernel: Callable, tiles: Tiles, frame: Frame, **vectors: Array) -> Any:
        block = tiles.block(self.platform, deep=max(1024, 2 * self.shape.d))
        blocking = self._blocking._replace(rows=block)
        parts = tiles.map(kernel, {"frame": frame, **vectors}, block, blocking=blocking)
        first = next(parts)
        with np.errstate(all="ignore"):  # a sum that overflows asks for a better guess
            total = jax.tree.map(lambda a: a.sum(0, np.result_type(a, float)), first)
            for part in parts:
                jax.tree.map(lambda a, b: [np.add(a, c, out=a) for c in b], total, part)
            return jax.tree.map(lambda a, like: a.astype(like.dtype), total, first)

    def _sample(self, shares: Any) -> RowSource:
        """The heaviest row and evenly spaced ones, as many whatever `n` is."""
        n, d = self.x.shape
        count = max(16, min(1024, MB // (4 * d)))
        taken = np.arange(count) * n // count
        if shares is not None:
            taken[0] = shares.argmax()
            shares = shares[taken]
        return Tiles(self.x[taken], shares, self.shape.dtype, count).first()

    @functools.cached_property
    def scatter(self) -> Scatter:
        if len(self.x) <= self.tiles.length:
            return _at_once(self.tiles.first(), center=self.center, blocking=self._blocking)
        shares, count, mass = None, len(self.x), len(self.x)
        if self.weights is not None:
            heaviest, count = float(self.weights.max()) or 1, self.weights.sum(dtype=float)
            shares, mass = np.divide(self.weights, heaviest, dtype=float), count / heaviest or 1
        with np.errstate(over="ignore"):
            sizes = np.array([count, mass], real_dtype(self.shape.dtype))
        guess = _guess(self._sample(shares), center=self.center)
        for _ in range(scatter.MAX_PASSES):
            shift, unit = jax.tree.map(lambda a: np.asarray(a)[:, 0], guess[:2])
            tiles = self.tiles._replace(weights=shares, filler=shift)  # which deviates by 0
            sums = self._total(blocks.sums_and_products, tiles, Frame(shift, None, 1 / unit))
            found, guess = _summarise((*sums, *sizes), guess, center=self.center)
            if not np.asarray(guess.pending).any():
                break
        return found

    def summary(self, scale: bool) -> MeasuredSource:
        """With `scale`, columns that look flat are read again for entries that stray."""
        strays = np.zeros(self.shape.d, bool)
        if scale:
            _, shift, offset, unit, variances, _ = jax.tree.map(np.asarray, self.scatter)
            with np.errstate(all="ignore"):
                flat = (variances > 0) & floors.is_flat(unit * np.sqrt(variances), shift + offset)
                gain: Any = np.where(flat, 1 / floors.stray_distance(shift + offset), 0)
            if flat.any():
                counted = None if self.weights is None else self.weights != 0
                tiles = self.tiles._replace(weights=counted)
                strays = self._total(blocks.count_strays, tiles, Frame(shift, offset, gain)) > 0
        return MeasuredSource(self.scatter, strays)

    def remeasured(self, vectors: Array, frame: Frame) -> Any:
        return self._total(blocks.variances_along, self.tiles, frame, vectors=vectors)
