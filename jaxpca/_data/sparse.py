"""Sparse rows. Only a pass that forms a matrix reads them in dense blocks.

The others subtract the mean after each product. The fullest columns are centred first, as dense
ones: see `_base.sparse`.
"""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jaxpca._base import batch_last
from jaxpca._base.batches import batch_size, each_element
from jaxpca._base.floats import power_of_two
from jaxpca._base.numerics import SHORT_STRIP, abs2, adjoint, matmul, sum_of_outer
from jaxpca._base.sparse import Sparse, prepared
from jaxpca._data import blocks
from jaxpca._data.blocks import Blocking, Rows, Scaler, standardise
from jaxpca._data.dense import Guess, RowSource, as_multiplier
from jaxpca._data.plain import Differentiable

# A mean that is subtracted after a product may be this many standard deviations.
_FARTHEST = 16


def _weigh(a: Array, weights: Array | None) -> Array:
    return a if weights is None else jnp.where(weights[:, None] == 0, 0, a * weights[:, None])


def _dense_part(x: Sparse, scaler: Scaler) -> Array:
    return standardise(x.dense, None, jax.tree.map(lambda a: a[x.full], scaler))


def _with_full(a: Array, full: Array, part: Array | int) -> Array:
    return a.at[full].set(part, unique_indices=True)


def _mean(scaler: Scaler) -> Array:
    return scaler.shift if scaler.offset is None else scaler.shift + scaler.offset


def scores(vectors: Array, x: Sparse, scaler: Scaler) -> Array:
    """`Y Vᴴ`, without weights."""
    right = adjoint(vectors)
    rest = _with_full(right * scaler.scale_factor[:, None], x.full, 0)
    found = x.by_row.times(rest) - matmul(_mean(scaler), rest)
    return found + matmul(_dense_part(x, scaler), right[x.full]) if x.layout.full else found


def _images(u: Array, x: Sparse, scaler: Scaler) -> Array:
    """`uᴴ Y`, without weights."""
    found = x.by_column.times(u.conj()) - _mean(scaler)[:, None] * u.conj().sum(0)
    found *= scaler.scale_factor[:, None]
    if x.layout.full:
        found = _with_full(found, x.full, sum_of_outer(u, _dense_part(x, scaler), SHORT_STRIP).T)
    return found.T


def _times_covariance(vectors: Array, rows: Rows, scaler: Scaler, blocking: Blocking) -> Array:
    return _images(_weigh(scores(vectors, rows.x, scaler), rows.weights), rows.x, scaler)


def _units(rows: Rows) -> Array:
    """Powers of two within a factor √n of the largest entry of each column."""
    lines = rows.x.by_column
    sizes = abs(lines.values)
    sizes = sizes if rows.weights is None else jnp.where(rows.weights[lines.minor] == 0, 0, sizes)
    return power_of_two(lines.sums(sizes) / len(rows.x) ** 0.5)


def _sums_and_squares(rows: Rows, scaler: Scaler, blocking: Any = None) -> tuple[Array, Array]:
    x, weights = rows.x, rows.weights
    lines, ones = x.by_column, jnp.ones(len(x), scaler.scale_factor.dtype)
    weights = ones if weights is None else weights
    shares, zero = weights[lines.minor], -scaler.shift * scaler.scale_factor
    y = (lines.values - lines.along_major(scaler.shift)) * lines.along_major(scaler.scale_factor)
    y = jnp.where((shares == 0) & ~(abs2(y) < jnp.inf), 0, y)
    absent = weights.sum() - lines.sums(shares)  # the weight of each column's zeros
    sums = lines.sums(y * shares) + absent * zero
    squares = lines.sums(abs2(y) * shares) + absent * abs2(zero)
    y = _dense_part(x, scaler._replace(offset=None))
    y = jnp.where((weights[:, None] == 0) & ~(abs2(y) < jnp.inf), 0, y)
    sums = _with_full(sums, x.full, (y * weights[:, None]).sum(0))
    return sums, _with_full(squares, x.full, (abs2(y) * weights[:, None]).sum(0))


class SparseSource(RowSource):
    __slots__ = ()

    def guarded(self, ddof: float | None) -> Self:
        x, weights = prepared(self.x, RowSource.guarded(self, ddof).weights)
        return self._replace(x=x, weights=weights)

    def _at_full(self, a: Array, part: Array) -> Array:
        """`a` `(d, batch)`, with `part` in the places of the dense columns."""
        a, part = batch_last.to_first((a, part))
        return batch_last.from_first(each_element(_with_full, a, self.x.full, part))

    def guess(self, center: bool, blocking: Blocking) -> Guess:
        n, _, m, *_ = self.x.layout
        unit = batch_last.from_first(each_element(_units, self))
        shift = jnp.zeros_like(unit, self.dtype)
        if m:
            part = RowSource(self.x.dense, self.weights).guess(center, Blocking(False, n, m, n))
            shift, unit = self._at_full(shift, part.shift), self._at_full(unit, part.unit)
        return Guess(shift, unit, jnp.ones(batch_size(self), bool))

    def sums_about(self, guess: Guess, blocking: Blocking, diagonal_only: bool) -> Any:
        if blocking.implicit:
            return self.run_pass(_sums_and_squares, scaler=guess.scaler, blocking=blocking)
        return super().sums_about(guess, blocking, diagonal_only)

    def multiplier(self, scaler: Scaler, blocking: Blocking) -> Partial:
        kernel = _times_covariance if blocking.implicit else blocks.times_covariance
        return as_multiplier(kernel, self, scaler, blocking)

    def products_cancel(self, scaler: Scaler, variances: Array, n_samples: Array) -> Array:
        """Weights can make more columns nearly full than there is room to hold dense."""
        far = abs2(scaler.shift * scaler.scale_factor) * n_samples > _FARTHEST**2 * variances
        return self._at_full(far, jnp.zeros((self.x.layout.full, 1), bool)).any(0)

    def differentiable(self, center: bool, ddof: float, mean: Array, unit: Array) -> Differentiable:
        x, weights = self
        count = jnp.asarray(len(x), unit.dtype) if weights is None else weights.sum()
        scale_factor = jnp.broadcast_to(1 / unit, mean.shape)
        sums, squares = _sums_and_squares(self, Scaler(mean, None, scale_factor))
        offset = sums / count if center else jnp.zeros_like(sums)
        scaler = Scaler(mean, offset * unit, scale_factor)

        def times(vectors: Array) -> Array:
            u = scores(vectors, x, scaler)
            u = u if weights is None else u * weights[:, None]
            return _images(u, x, scaler) / (count - ddof)

        variances = (squares - count * abs2(offset)) / (count - ddof)
        return Differentiable(times, variances, _mean(scaler), count, None)
