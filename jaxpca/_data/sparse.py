"""Sparse rows. Only a pass that forms a matrix reads them in dense blocks."""

from typing import Self

import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jaxpca._base import batch_last
from jaxpca._base.batches import batch_size, each_element
from jaxpca._base.numerics import abs2
from jaxpca._base.sparse import prepared
from jaxpca._data import blocks, implicit, scatter
from jaxpca._data.blocks import Blocking, Rows, Scaler
from jaxpca._data.dense import RowSource, as_multiplier
from jaxpca._data.plain import Differentiable
from jaxpca._data.scatter import Guess

# A mean that is subtracted after a product may be this many standard deviations.
_FARTHEST = 16


class SparseSource(RowSource):
    __slots__ = ()

    def guarded(self, ddof: float | None) -> Self:
        x, weights = prepared(self.x, RowSource.guarded(self, ddof).weights)
        return self._replace(x=x, weights=weights)

    def _at_full(self, a: Array, part: Array) -> Array:
        """`a` `(d, batch)`, with `part` in the places of the dense columns."""
        a, part = batch_last.to_first((a, part))
        return batch_last.from_first(each_element(implicit.with_full, a, self.x.full, part))

    def guess(self, center: bool, blocking: Blocking) -> Guess:
        n, _, m, *_ = self.x.layout
        unit = batch_last.from_first(each_element(implicit.units, self))
        shift = jnp.zeros_like(unit, self.dtype)
        if m:
            dense = Rows(self.x.dense, self.weights)
            part = scatter.first_guess(dense, center, Blocking(False, n, m, n))
            shift, unit = self._at_full(shift, part.shift), self._at_full(unit, part.unit)
        return Guess(shift, unit, jnp.ones(batch_size(self), bool))

    def multiplier(self, scaler: Scaler, blocking: Blocking) -> Partial:
        kernel = implicit.times_covariance if blocking.implicit else blocks.times_covariance
        return as_multiplier(kernel, self, scaler, blocking)

    def products_cancel(self, scaler: Scaler, variances: Array, n_samples: Array) -> Array:
        """Weights can make more columns nearly full than there is room to hold dense."""
        far = abs2(scaler.shift * scaler.scale_factor) * n_samples > _FARTHEST**2 * variances
        return self._at_full(far, jnp.zeros((self.x.layout.full, 1), bool)).any(0)

    def differentiable(self, center: bool, ddof: float, mean: Array, unit: Array) -> Differentiable:
        return implicit.differentiable(self, center, ddof, mean, unit)
