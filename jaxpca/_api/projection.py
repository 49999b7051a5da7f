"""From samples to scores and back, for arrays on the device and on the host."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from jaxpca._api.arrays import host_platform, inspect_values, inspected
from jaxpca._base.floats import standard_promotion, working_dtype
from jaxpca._base.numerics import adjoint, divide, matmul, root
from jaxpca._base.program import leading_axes, program
from jaxpca._base.results import PCAResult
from jaxpca._base.stacks import in_tiles, split_axes
from jaxpca._engine.sizes import VECTOR
from jaxpca._engine.tuning import MB, TUNING
from jaxpca._host.tiles import Tiles, aligned, tile_rows
from jaxpca._sources.rows import RowSource

# Small host data is projected on this many components, so that one program serves every smaller k.
_SPARE = 64


class Axes(NamedTuple):
    """What a projection needs of a model."""

    components: Any  # (..., k, d)
    variances: Any  # (..., k)
    mean: Any  # (..., d)
    scale: Any  # (..., d)

    @classmethod
    def of(cls, model: PCAResult) -> Self:
        return cls(model.components, model.explained_variance, model.mean, model.scale)

    def padded(self, k: int) -> Self:
        """In NumPy, with components of zeros up to `k`."""
        components, variances = (np.zeros((k, *a.shape[1:]), a.dtype) for a in self[:2])
        components[: len(self.components)], variances[: len(self.components)] = self[:2]
        return self._replace(components=components, variances=variances)

    def per_row(self, field: Array) -> Array:
        """A field `(..., d)` with an axis for the rows, if the model is a batch."""
        return field[..., None, :] if self.components.ndim > 2 else field


def _result_spec(axes: Axes, rows: RowSource) -> PartitionSpec:
    spec = leading_axes(rows.x, rows.x.ndim - 1)
    return spec if any(spec) else leading_axes(axes.components, axes.components.ndim - 2)


def _project(axes: Axes, rows: RowSource) -> Array:
    x, weights = rows
    y = x.astype(working_dtype(x.dtype, axes.mean.dtype)) - axes.per_row(axes.mean)
    if weights is not None:
        y = jnp.where(weights[..., None] == 0, 0, y)
        y = jnp.where(weights[..., None] >= 0, y, jnp.nan)
    return matmul(y * axes.per_row(1 / axes.scale), adjoint(axes.components))


@jax.custom_jvp
def _project_in_blocks(axes: Axes, rows: RowSource) -> Array:
    """On a CPU, a centred copy of large data costs more than its product does."""
    block = max(TUNING["cpu"].block_bytes // (rows.sides[1] * rows.dtype.itemsize), 4 * VECTOR)
    with standard_promotion():
        return in_tiles(lambda read: _project(axes, read(None)), rows, block)


_project_in_blocks.defjvp(standard_promotion()(functools.partial(jax.jvp, _project)))


def _scores(axes: Axes, rows: RowSource, *, whiten: bool) -> Array:
    x, size = rows.x, rows.x.size * rows.x.dtype.itemsize  # which an export may leave symbolic
    large = x.ndim == 2 and isinstance(size, int) and size > TUNING["cpu"].lean_bytes
    blocked = large and jax.default_backend() == "cpu" and not split_axes(x)
    scores = (_project_in_blocks if blocked else _project)(axes, rows)
    return divide(scores, axes.per_row(root(axes.variances))) if whiten else scores


def _samples(axes: Axes, rows: RowSource, *, whiten: bool) -> Array:
    scores = rows.x.astype(working_dtype(rows.x.dtype, axes.mean.dtype))
    if whiten:
        scores = scores * axes.per_row(root(axes.variances))
    return matmul(scores, axes.components) * axes.per_row(axes.scale) + axes.per_row(axes.mean)


_PROGRAMS = {function: program(function, _result_spec) for function in (_scores, _samples)}


def _apply(function: Callable, name: str, axes: Axes, rows: RowSource, whiten: bool) -> Array:
    platform = host_platform(rows, axes) if axes.components.ndim == 2 else None
    if platform is None:
        return _PROGRAMS[function](axes, inspected(name, rows), whiten=whiten)
    (k, d), dtype = axes.components.shape, working_dtype(rows.x.dtype, axes.mean.dtype)
    x, weights = rows.x.reshape(-1, rows.x.shape[-1]), rows.weights
    length = tile_rows(len(x), d * dtype.itemsize, platform)
    tiles = Tiles(x, None if weights is None else weights.ravel(), dtype, length, filler=0)
    result, sound = aligned((len(x), k if function is _scores else d), dtype), True
    if function is _scores:
        if length * d * dtype.itemsize <= MB and k < min(d, _SPARE):
            axes = axes.padded(min(d, _SPARE))
        sound = k > 0 and (not whiten or bool(np.asarray(axes.variances)[0] > 0))
    parts = tiles.map(function, {"axes": axes}, tiles.block(platform, 4 * VECTOR), whiten=whiten)
    for index, blocks in enumerate(parts):
        part, place = blocks.reshape(length, -1), result[index * length :][:length]
        place[:] = part[: len(place), : result.shape[1]]
        sound = sound and bool(np.isfinite(part[:, :1]).all())  # a bad value spoils its whole row
    inspect_values(name, rows, sound)
    return jax.device_put(result.reshape(*rows.x.shape[:-1], result.shape[1]))


scores_of = functools.partial(_apply, _scores, "x")
samples_of = functools.partial(_apply, _samples, "scores")
