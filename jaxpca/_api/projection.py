"""A model's functions of each row, for arrays on the device and on the host."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from jaxpca._api.arrays import host_platform, inspect_values, inspected
from jaxpca._api.containers import is_scipy, is_sparse
from jaxpca._api.narrowing import none_or_on_host
from jaxpca._api.sparse import as_sparse, from_scipy, padded_rows
from jaxpca._base.floats import real_dtype, standard_promotion, working_dtype
from jaxpca._base.numerics import adjoint, divide, matmul, root
from jaxpca._base.program import leading_axes, program, program_split_by
from jaxpca._base.results import PCAResult
from jaxpca._base.sparse import prepared
from jaxpca._base.stacks import in_tiles, split_axes
from jaxpca._engine.sizes import VECTOR
from jaxpca._engine.tuning import MB, TUNING
from jaxpca._host.tiles import Tiles, aligned, eager_platform, tile_rows
from jaxpca._kernels.covariance import implicit
from jaxpca._kernels.covariance.blocks import Frame
from jaxpca._sources.rows import RowSource
from jaxpca._sources.sparse import SparseSource

# Small host data is projected on this many components, so that one program serves every smaller k.
_SPARE = 64


class Axes(NamedTuple):
    """What a projection needs of a model."""

    components: Any  # (..., k, d)
    variances: Any  # (..., k)
    mean: Any  # (..., d)
    scale: Any  # (..., d)
    noise: Any = None  # (...), the variance in every other direction

    @classmethod
    def of(cls, model: PCAResult) -> Self:
        return cls(model.components, model.explained_variance, model.mean, model.scale)

    @property
    def unseen(self) -> Array:
        """The columns in which `fit_missing` found no value. A failed model has none."""
        return jnp.isnan(self.mean) & ~jnp.isnan(self.variances).any(-1, keepdims=True)

    def padded(self, k: int) -> Self:
        """In NumPy, with components of zeros up to `k`."""
        components, variances = (np.zeros((k, *a.shape[1:]), a.dtype) for a in self[:2])
        components[: len(self.components)], variances[: len(self.components)] = self[:2]
        return self._replace(components=components, variances=variances)

    def per_row(self, field: Array) -> Array:
        """A field `(..., d)` with an axis for the rows, if the model is a batch."""
        return field[..., None, :] if self.components.ndim > 2 else field


OfRows = Callable[[Axes, RowSource], Array]


def _result_spec(axes: Axes, rows: RowSource) -> PartitionSpec:
    spec = leading_axes(rows.x, rows.x.ndim - 1)
    return spec if any(spec) else leading_axes(axes.components, axes.components.ndim - 2)


def _masked(y: Array, weights: Array | None) -> Array:
    if weights is None:
        return y
    return jnp.where(weights[..., None] >= 0, jnp.where(weights[..., None] == 0, 0, y), jnp.nan)


def deviations(axes: Axes, rows: RowSource) -> Array:
    """Centred and scaled, and zeros in a row of weight 0 and in a column that the model lacks."""
    x, weights = rows
    y = x.astype(working_dtype(x.dtype, axes.mean.dtype)) - axes.per_row(axes.mean)
    y = jnp.where(axes.per_row(axes.unseen), 0, y)
    return _masked(y, weights) * axes.per_row(1 / axes.scale)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
@standard_promotion()
def _in_blocks(function: OfRows, axes: Axes, rows: RowSource) -> Array:
    """On a CPU, a centred copy of large data costs more than its product does."""
    row_bytes = axes.components.shape[-1] * rows.dtype.itemsize
    block = max(TUNING["cpu"].block_bytes // row_bytes, 4 * VECTOR)
    return in_tiles(lambda read: function(axes, read(None)), rows, block)


_in_blocks.defjvp(standard_promotion()(lambda *arguments: jax.jvp(*arguments)))


@program_split_by(_result_spec)
def _on_device(axes: Axes, rows: RowSource, *, function: OfRows) -> Array:
    x, size = rows.x, rows.x.size * rows.x.dtype.itemsize  # which an export may leave symbolic
    large = x.ndim == 2 and isinstance(size, int) and size > TUNING["cpu"].lean_bytes
    blocked = large and jax.default_backend() == "cpu" and not split_axes(x)
    return _in_blocks(function, axes, rows) if blocked else function(axes, rows)


def _scores(axes: Axes, rows: RowSource) -> Array:
    if not isinstance(rows, SparseSource):
        return matmul(deviations(axes, rows), adjoint(axes.components))
    vectors = axes.components.astype(working_dtype(rows.x.dtype, axes.mean.dtype))
    frame = Frame(jnp.where(axes.unseen, 0, axes.mean), None, 1 / axes.scale)
    return _masked(implicit.scores(vectors, rows.matrix, frame), rows.weights)


def white_scores(axes: Axes, rows: RowSource) -> Array:
    return divide(_scores(axes, rows), axes.per_row(root(axes.variances)))


def _samples(axes: Axes, rows: RowSource) -> Array:
    scores = rows.x.astype(working_dtype(rows.x.dtype, axes.mean.dtype))
    return matmul(scores, axes.components) * axes.per_row(axes.scale) + axes.per_row(axes.mean)


def _samples_of_white(axes: Axes, rows: RowSource) -> Array:
    scores = rows.x.astype(working_dtype(rows.x.dtype, axes.mean.dtype))
    return _samples(axes, rows._replace(x=scores * axes.per_row(root(axes.variances))))


def in_dense_blocks(function: OfRows, axes: Axes, rows: SparseSource) -> Array:
    """For a function that needs every entry of a sparse row."""
    (n, d), weights = rows.sides, rows.weights
    size = min(n, max(TUNING["cpu"].block_bytes // (d * rows.dtype.itemsize), VECTOR))

    @jax.checkpoint
    def step(start: Array) -> Array:
        shares = None if weights is None else weights.at[start + jnp.arange(size)].get(mode="clip")
        return function(axes, RowSource(rows.matrix.block(start, size, 0), shares))

    return jax.lax.map(step, jnp.arange(0, n, size, np.int32)).ravel()[:n]


@program
def _on_sparse(axes: Axes, x: Any, weights: Any, *, function: OfRows) -> Array:
    return function(axes, SparseSource._make(prepared(as_sparse(x), weights)))


def _for_sparse_rows(function: OfRows, axes: Axes, x: Any, weights: Any) -> Array:
    if not is_scipy(x):
        return _on_sparse(axes, x, weights, function=function)
    n, eager = x.shape[0], none_or_on_host(weights) and eager_platform(axes)
    held = from_scipy(x, weights, padded_rows(n) if eager else n, transposed=False)
    if not eager:
        return _on_sparse(axes, held, weights, function=function)
    weights = None if weights is None else np.pad(weights, (0, len(held) - n))
    return jax.device_put(np.asarray(_on_sparse(axes, held, weights, function=function))[:n])


def for_each_row(
    function: OfRows, axes: Axes, rows: RowSource, width: int | None = None, name: str = "x"
) -> Array:
    """`function` gives each row `width` numbers, or one real number if that is None."""
    if is_sparse(rows.x):
        return _for_sparse_rows(function, axes, *rows)
    platform = host_platform(rows, axes) if axes.components.ndim == 2 else None
    if platform is None:
        return _on_device(axes, inspected(name, rows), function=function)
    (k, d), dtype = axes.components.shape, working_dtype(rows.x.dtype, axes.mean.dtype)
    x, weights = rows.x.reshape(-1, rows.x.shape[-1]), rows.weights
    length = tile_rows(len(x), d * dtype.itemsize, platform)
    tiles = Tiles(x, None if weights is None else weights.ravel(), dtype, length, filler=0)
    tail = () if width is None else (width,)
    result = aligned((len(x), math.prod(tail)), dtype if tail else real_dtype(dtype))
    # A bad value spoils its whole row of results, unless the first component counts for nothing.
    sound = k > 0 and (function is not white_scores or bool(np.asarray(axes.variances)[0] > 0))
    small = length * d * dtype.itemsize <= MB
    if function in (_scores, white_scores) and small and k < min(d, _SPARE):
        axes = axes.padded(min(d, _SPARE))
    parts = tiles.map(function, {"axes": axes}, tiles.block(platform, 4 * VECTOR))
    for index, blocks in enumerate(parts):
        part, place = blocks.reshape(length, -1), result[index * length :][:length]
        place[:] = part[: len(place), : result.shape[1]]
        sound = sound and bool(np.isfinite(part[:, :1]).all())
    inspect_values(name, rows, sound)
    return jax.device_put(result.reshape(rows.x.shape[:-1] + tail))


def scores_of(axes: Axes, rows: RowSource, whiten: bool) -> Array:
    return for_each_row(white_scores if whiten else _scores, axes, rows, axes.components.shape[-2])


def samples_of(axes: Axes, rows: RowSource, whiten: bool) -> Array:
    function = _samples_of_white if whiten else _samples
    return for_each_row(function, axes, rows, axes.components.shape[-1], "scores")
