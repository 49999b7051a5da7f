"""A model's functions of each row, as compiled programs."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpca._autodiff.ties import unless_tied
from jaxpca._base.batches import in_tiles
from jaxpca._base.floats import standard_promotion, working_dtype
from jaxpca._base.numerics import adjoint, matmul
from jaxpca._base.platforms import default_device
from jaxpca._base.program import leading_axes, program, program_split_by, split_axes
from jaxpca._base.sparse import as_sparse, prepared
from jaxpca._data import sparse
from jaxpca._data.blocks import Scaler
from jaxpca._data.dense import RowSource
from jaxpca._engine.sizes import VECTOR
from jaxpca._engine.tuning import TUNING
from jaxpca._model.projection import Axes, RowFunction


def _result_spec(axes: Axes, rows: RowSource, *, function: RowFunction) -> jax.P:
    """As the rows are sharded or else the models, and samples also as the model's columns are."""
    if function.gives == "samples" and function.takes != "coordinates":
        return leading_axes(rows.x, rows.x.ndim)
    *batch, _, columns = leading_axes(axes.components, axes.components.ndim)
    spec = leading_axes(rows.x, rows.x.ndim - 1)
    spec = spec if any(spec) or not batch else jax.P(*batch, None)
    is_free = set(jax.tree.leaves(columns)).isdisjoint(jax.tree.leaves(tuple(spec)))
    return jax.P(*spec, columns) if function.gives == "samples" and is_free else spec


def _guarded(function: RowFunction, axes: Axes) -> Axes:
    """Scores turn with the components of a tie, so they are not smooth there, and need no guard."""
    if function.gives == "scores" or function.takes == "coordinates":
        return axes
    return axes._replace(variances=unless_tied(axes.variances))


def _masked(y: Array, weights: Array | None) -> Array:
    if weights is None:
        return y
    return jnp.where(weights[..., None] >= 0, jnp.where(weights[..., None] == 0, 0, y), jnp.nan)


def _apply(function: RowFunction, axes: Axes, rows: RowSource) -> Array:
    y = rows.x.astype(working_dtype(rows.x.dtype, axes.mean.dtype))
    if function.takes == "coordinates":
        return function.formula(axes, y)
    seen = ~axes.per_row(axes.unseen)
    if function.takes == "incomplete rows":
        seen &= ~jnp.isnan(y)
    y = jnp.where(seen, y - axes.per_row(axes.mean) - axes.low_digits, 0)
    y = _masked(y, rows.weights) * axes.per_row(1 / axes.scale)
    if function.takes == "incomplete rows":
        return function.formula(axes, (y, seen))
    if function.takes == "scores":
        y = matmul(y, adjoint(axes.components))
    return function.formula(axes, y)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
@standard_promotion()
def _in_blocks(function: RowFunction, axes: Axes, rows: RowSource) -> Array:
    """On a CPU, a centred copy of large data costs more than its product does."""
    row_bytes = axes.components.shape[-1] * rows.dtype.itemsize
    block = max(TUNING["cpu"].block_bytes // row_bytes, 4 * VECTOR)
    return in_tiles(functools.partial(_apply, function, axes), rows, block)


@_in_blocks.defjvp
@standard_promotion()
def _in_blocks_jvp(function: RowFunction, primals: tuple, tangents: tuple) -> tuple:
    return jax.jvp(functools.partial(_apply, function), primals, tangents)


@program_split_by(_result_spec)
def map_dense(axes: Axes, rows: RowSource, *, function: RowFunction) -> Array:
    axes = _guarded(function, axes)
    x, size = rows.x, rows.x.size * rows.x.dtype.itemsize  # which an export may leave symbolic
    large = x.ndim == 2 and isinstance(size, int) and size > TUNING["cpu"].unblocked_bytes
    blocked = large and default_device().platform == "cpu" and not split_axes(x)
    return _in_blocks(function, axes, rows) if blocked else _apply(function, axes, rows)


@program
def map_sparse(axes: Axes, rows: RowSource, *, function: RowFunction) -> Array:
    axes = _guarded(function, axes)
    matrix, weights = prepared(as_sparse(rows.x), rows.weights)
    dtype, (n, d) = working_dtype(matrix.dtype, axes.mean.dtype), matrix.shape
    if function.takes == "scores":
        offset = jnp.zeros_like(axes.mean) + axes.low_digits
        scaler = Scaler(jnp.where(axes.unseen, 0, axes.mean), offset, 1 / axes.scale)
        scores = sparse.scores(axes.components.astype(dtype), matrix, scaler)
        return function.formula(axes, _masked(scores, weights))
    size = min(n, max(TUNING["cpu"].block_bytes // (d * matrix.dtype.itemsize), VECTOR))

    @jax.checkpoint
    def of_dense_block(start: Array) -> Array:
        shares = None if weights is None else weights.at[start + jnp.arange(size)].get(mode="clip")
        block: Any = matrix.block(start, size, 0)
        return _apply(function, axes, RowSource(block, shares))

    return jax.lax.map(of_dense_block, jnp.arange(0, n, size, np.int32)).ravel()[:n]
