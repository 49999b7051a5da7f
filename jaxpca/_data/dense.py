"""Dense rows. `source.Source` says what the methods mean."""

import functools
from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jaxpca._base import batch_last
from jaxpca._base.batches import each_element
from jaxpca._base.control import cond
from jaxpca._base.floats import real_dtype
from jaxpca._base.noise import count_slack, floors_of_rows, stray_distance
from jaxpca._base.numerics import abs2, divide, namespace
from jaxpca._data import blocks, plain, scatter
from jaxpca._data.blocks import Blocking, Rows, Scaler
from jaxpca._data.plain import Differentiable
from jaxpca._data.scatter import Guess, Scatter
from jaxpca._data.source import Source


def as_multiplier(kernel: Callable, rows: Rows, scaler: Scaler, blocking: Blocking) -> Partial:
    def times(rows: Rows, scaler: Scaler, vectors: Array) -> Array:
        return kernel(vectors, rows, scaler, blocking)

    return Partial(times, rows, scaler.by_element())


class RowSource(Rows, Source):
    __slots__ = ()

    @property
    def sides(self) -> tuple[int, int]:
        return self.x.shape[-2], self.x.shape[-1]

    def rank_bound(self, center: bool) -> Array | int:
        counted = self.sides[0] if self.weights is None else (self.weights != 0).sum(-1)
        return counted - center

    def guarded(self, ddof: float | None) -> Self:
        """With weights in the working dtype. If any is faulty, all of that element's are NaN."""
        if self.weights is None:
            return self
        weights = self.weights.astype(real_dtype(self.dtype))
        count = weights.sum(-1, keepdims=True)
        valid = (weights >= 0).all(-1, keepdims=True) & jnp.isfinite(count)
        if ddof is not None:
            valid &= count * (1 - count_slack(self.weights.dtype, self.dtype)) > ddof
        return self._replace(weights=jnp.where(valid, weights, jnp.nan))

    def divisors(self, n_samples: Array, ddof: float) -> tuple[Array, Array]:
        return n_samples, n_samples - ddof

    def guess(self, center: bool, blocking: Blocking) -> Guess:
        return scatter.first_guess(self, center, blocking)

    def scatter(
        self, center: bool, blocking: Blocking, diagonal_only: bool, guess: Guess
    ) -> tuple[Scatter, Guess]:
        return scatter.measure(self, center, blocking, diagonal_only, guess)

    def noise_floors(self, scaler: Scaler, variances: Array, n_samples: Array) -> Array:
        counted = self.rank_bound(center=False)
        wideness = self.sides[1] / namespace(counted).maximum(counted, 1).astype(variances.dtype)
        squared_means = abs2(scaler.shift * scaler.scale_factor * jnp.sqrt(n_samples))
        return floors_of_rows(variances, squared_means, wideness, self.dtype)

    def multiplier(self, scaler: Scaler, blocking: Blocking) -> Partial:
        return as_multiplier(blocks.times_covariance, self, scaler, blocking)

    def differentiable(self, center: bool, ddof: float, mean: Array, unit: Array) -> Differentiable:
        return plain.differentiable(self, center, ddof, mean, unit)

    def run_pass(self, kernel: Callable, *arrays: Any, scaler: Scaler, blocking: Blocking) -> Array:
        """One of the passes of `blocks` over each element. Its own `arrays` are batch-last."""
        element = functools.partial(kernel, blocking=blocking)
        batches = *batch_last.to_first(arrays), self, scaler.by_element()
        return batch_last.from_first(each_element(element, *batches))

    def have_strays(self, flat: Array, scatter: Scatter, blocking: Blocking) -> Array:
        scale_factor = divide(1, stray_distance(scatter.shift + scatter.offset))
        counted = None if self.weights is None else jnp.sign(self.weights)
        scaler = Scaler(scatter.shift, scatter.offset, scale_factor)
        run_pass = self._replace(weights=counted).run_pass
        found = functools.partial(run_pass, blocks.count_strays, scaler=scaler, blocking=blocking)
        return cond(flat.any(), lambda: flat & (found() > 0), flat)
