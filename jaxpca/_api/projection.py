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
from jaxpca._base.platforms import Platform
from jaxpca._base.program import leading_axes, program_split_by
from jaxpca._base.results import PCAResult
from jaxpca._base.stacks import in_tiles, split_axes
from jaxpca._engine.sizes import VECTOR
from jaxpca._engine.tuning import TUNING
from jaxpca._host.tiles import Tiles, aligned, round_up, tile_rows
from jaxpca._sources.rows import RowSource


class Axes(NamedTuple):
    """What a projection needs of a model."""

    components: Any  # (..., k, d)
    variances: Any  # (..., k)
    mean: Any  # (..., d)
    scale: Any  # (..., d)

    @classmethod
    def of(cls, model: PCAResult) -> Self:
        return cls(model.components, model.explained_variance, model.mean, model.scale)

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


@program_split_by(_result_spec)
def _scores(axes: Axes, rows: RowSource, *, whiten: bool) -> Array:
    x, size = rows.x, rows.x.size * rows.x.dtype.itemsize  # which an export may leave symbolic
    large = x.ndim == 2 and isinstance(size, int) and size > TUNING["cpu"].lean_bytes
    blocked = large and jax.default_backend() == "cpu" and not split_axes(x)
    scores = (_project_in_blocks if blocked else _project)(axes, rows)
    return divide(scores, axes.per_row(root(axes.variances))) if whiten else scores


@program_split_by(_result_spec)
def _samples(axes: Axes, rows: RowSource, *, whiten: bool) -> Array:
    scores = rows.x.astype(working_dtype(rows.x.dtype, axes.mean.dtype))
    if whiten:
        scores = scores * axes.per_row(root(axes.variances))
    return matmul(scores, axes.components) * axes.per_row(axes.scale) + axes.per_row(axes.mean)


def _tiles(axes: Axes, rows: RowSource, platform: Platform) -> Tiles:
    x, weights = rows.x.reshape(-1, rows.x.shape[-1]), rows.weights
    dtype = working_dtype(x.dtype, axes.mean.dtype)
    length = tile_rows(len(x), len(axes.mean) * dtype.itemsize, platform)
    return Tiles(x, None if weights is None else weights.ravel(), dtype, length, filler=0)


def _by_tile(
    name: str, program: Callable, rows: RowSource, tiles: Tiles, width: int, shows_faults: bool
) -> Array:
    """The first `width` columns of the results. A bad value in a row spoils the first of them."""
    result, sound = aligned((len(tiles.x), width), tiles.dtype), shows_faults
    for index, part in enumerate(tiles.map(program)):
        place = result[index * tiles.length :][: tiles.length]
        place[:] = part[: len(place), :width]
        sound = sound and bool(np.isfinite(part[:, 0]).all())
    inspect_values(name, rows, sound)
    return jax.device_put(result.reshape(*rows.x.shape[:-1], width))


def scores_of(axes: Axes, rows: RowSource, whiten: bool) -> Array:
    platform = host_platform(rows, axes) if axes.components.ndim == 2 else None
    if platform is None:
        return _scores(axes, inspected("x", rows), whiten=whiten)
    tiles, (k, d) = _tiles(axes, rows, platform), axes.components.shape
    # Components of zeros let one program serve many `k`. They cost little in small data.
    least = VECTOR if len(tiles.x) > tiles.length else 4 * VECTOR
    spare = max(min(round_up(max(k, least), fine=k > 4 * VECTOR), d), k)
    components, variances = (aligned((spare, *a.shape[1:]), a.dtype) for a in axes[:2])
    components[:k], variances[:k] = axes[:2]
    padded = axes._replace(components=components, variances=variances)
    program = functools.partial(_scores, padded, whiten=whiten)
    return _by_tile("x", program, rows, tiles, k, not whiten or variances[0] > 0)


def samples_of(axes: Axes, rows: RowSource, whiten: bool) -> Array:
    platform = host_platform(rows, axes) if axes.components.ndim == 2 else None
    if platform is None:
        return _samples(axes, inspected("scores", rows), whiten=whiten)
    program = functools.partial(_samples, axes, whiten=whiten)
    return _by_tile("scores", program, rows, _tiles(axes, rows, platform), len(axes.mean), True)
