"""Passes over one member's sparse data, whose mean is subtracted after each product.

The fullest columns are centred first, as dense ones. See `_base.sparse`.
"""

from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array

from jaxpca._base.floats import power_of_two
from jaxpca._base.numerics import abs2, adjoint, matmul
from jaxpca._base.sparse import Sparse
from jaxpca._kernels.covariance import blocks
from jaxpca._kernels.covariance.blocks import SHORT_STRIP, Blocking, Frame, Rows, standardise
from jaxpca._kernels.covariance.plain import Differentiable


def _matrix(rows: Rows) -> Sparse:
    return cast(Sparse, rows.x)


def _weigh(a: Array, weights: Array | None) -> Array:
    return a if weights is None else jnp.where(weights[:, None] == 0, 0, a * weights[:, None])


def _dense_part(x: Sparse, frame: Frame) -> Array:
    return standardise(x.dense, None, jax.tree.map(lambda a: a[x.full], frame))


def with_full(a: Array, full: Array, part: Array | int) -> Array:
    return a.at[full].set(part, unique_indices=True)


def _mean(frame: Frame) -> Array:
    return frame.shift if frame.offset is None else frame.shift + frame.offset


def scores(vectors: Array, x: Sparse, frame: Frame) -> Array:
    """`Y Vᴴ`, without weights."""
    right = adjoint(vectors)
    rest = with_full(right * frame.gain[:, None], x.full, 0)
    found = x.by_row.times(rest) - matmul(_mean(frame), rest)
    return found + matmul(_dense_part(x, frame), right[x.full]) if x.layout.full else found


def _images(u: Array, x: Sparse, frame: Frame) -> Array:
    """`uᴴ Y`, without weights."""
    found = x.by_column.times(u.conj()) - _mean(frame)[:, None] * u.conj().sum(0)
    found *= frame.gain[:, None]
    if x.layout.full:
        found = with_full(found, x.full, blocks.cross(u, _dense_part(x, frame), SHORT_STRIP).T)
    return found.T


def times_covariance(vectors: Array, rows: Rows, frame: Frame, blocking: Blocking) -> Array:
    x = _matrix(rows)
    return _images(_weigh(scores(vectors, x, frame), rows.weights), x, frame)


def variances_along(vectors: Array, rows: Rows, frame: Frame, blocking: Blocking) -> Array:
    return _weigh(abs2(scores(vectors, _matrix(rows), frame)), rows.weights).sum(0)


def units(rows: Rows) -> Array:
    """Powers of two within a factor √n of the largest entry of each column."""
    lines = _matrix(rows).by_column
    sizes = abs(lines.values)
    sizes = sizes if rows.weights is None else jnp.where(rows.weights[lines.places] == 0, 0, sizes)
    return power_of_two(lines.sums(sizes) / len(rows.x) ** 0.5)


def sums_and_squares(rows: Rows, frame: Frame, blocking: Any = None) -> tuple[Array, Array]:
    x, weights = _matrix(rows), rows.weights
    lines, ones = x.by_column, jnp.ones(len(x), frame.gain.dtype)
    weights = ones if weights is None else weights
    shares, zero = weights[lines.places], -frame.shift * frame.gain
    y = (lines.values - lines.of_owner(frame.shift)) * lines.of_owner(frame.gain)
    y = jnp.where((shares == 0) & ~(abs2(y) < jnp.inf), 0, y)
    absent = weights.sum() - lines.sums(shares)  # the weight of each column's zeros
    sums = lines.sums(y * shares) + absent * zero
    squares = lines.sums(abs2(y) * shares) + absent * abs2(zero)
    y = _dense_part(x, frame._replace(offset=None))
    y = jnp.where((weights[:, None] == 0) & ~(abs2(y) < jnp.inf), 0, y)
    return (
        with_full(sums, x.full, (y * weights[:, None]).sum(0)),
        with_full(squares, x.full, (abs2(y) * weights[:, None]).sum(0)),
    )


def differentiable(
    rows: Rows, center: bool, ddof: float, mean: Array, unit: Array
) -> Differentiable:
    """As `plain.differentiable`."""
    x, weights = _matrix(rows), rows.weights
    count = jnp.asarray(len(x), unit.dtype) if weights is None else weights.sum()
    gain = jnp.broadcast_to(1 / unit, mean.shape)
    sums, squares = sums_and_squares(rows, Frame(mean, None, gain))
    offset = sums / count if center else jnp.zeros_like(sums)
    frame = Frame(mean, offset * unit, gain)

    def times(vectors: Array) -> Array:
        u = scores(vectors, x, frame)
        return _images(u if weights is None else u * weights[:, None], x, frame) / (count - ddof)

    variances = (squares - count * abs2(offset)) / (count - ddof)
    return Differentiable(times, variances, _mean(frame), count, None)
