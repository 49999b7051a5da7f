"""Sparse rows. Only a pass that forms a matrix reads them in dense blocks."""

import functools
from typing import Any, Self, cast

import jax.numpy as jnp
from jax import Array

from jaxpca._base import lanes
from jaxpca._base.numerics import abs2
from jaxpca._base.sparse import Sparse, prepared
from jaxpca._base.stacks import count_members, each_member
from jaxpca._kernels.covariance import implicit, scatter
from jaxpca._kernels.covariance.blocks import Blocking, Frame, Rows
from jaxpca._kernels.covariance.scatter import Guess
from jaxpca._sources.rows import RowSource

# A mean that is subtracted after a product may be this many standard deviations.
_FARTHEST = 16


class SparseSource(RowSource):
    __slots__ = ()

    @property
    def matrix(self) -> Sparse:
        return cast(Sparse, self.x)

    def guarded(self, ddof: float | None) -> Self:
        x: Any
        x, weights = prepared(self.matrix, RowSource.guarded(self, ddof).weights)
        return self._replace(x=x, weights=weights)

    def _at_full(self, a: Array, part: Array) -> Array:
        """`a` `(d, lanes)`, with `part` in the places of the dense columns."""
        a, part = lanes.from_lanes((a, part))
        return lanes.to_lanes(each_member(implicit.with_full, a, self.matrix.full, part))

    def guess(self, center: bool, blocking: Blocking) -> Guess:
        n, _, m, *_ = self.matrix.layout
        unit = lanes.to_lanes(each_member(implicit.units, self))
        shift = jnp.zeros_like(unit, self.dtype)
        if m:
            dense = Rows(self.matrix.dense, self.weights)
            part = scatter.first_guess(dense, center, Blocking(False, n, m, n))
            shift, unit = self._at_full(shift, part.shift), self._at_full(unit, part.unit)
        return Guess(shift, unit, jnp.ones(count_members(self), bool))

    def remeasured(self, values: Array, vectors: Array, frame: Frame, blocking: Blocking) -> Array:
        if blocking.implicit:
            return self._pass(implicit.variances_along, frame, blocking, vectors)
        return RowSource.remeasured(self, values, vectors, frame, blocking)

    def cancels(self, frame: Frame, variances: Array, n_samples: Array) -> Array:
        """Weights can make more columns nearly full than there is room to hold dense."""
        far = abs2(frame.shift * frame.gain) * n_samples > _FARTHEST**2 * variances
        return self._at_full(far, jnp.zeros((self.matrix.layout.full, 1), bool)).any(0)

    times = functools.partialmethod(RowSource._for_solver, implicit.times_covariance)
    differentiable = implicit.differentiable
