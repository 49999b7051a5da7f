"""Matrices that are known only by their products. `source.Source` says what the methods mean."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from jaxpca._base import batch_last
from jaxpca._base.control import repeat
from jaxpca._base.directions import random_rows
from jaxpca._base.numerics import divide, norms
from jaxpca._data.blocks import Blocking, Scaler
from jaxpca._data.plain import Differentiable
from jaxpca._data.scatter import Guess, Scatter
from jaxpca._data.source import Signs, Source


def _scaled(multiply: Partial, scale_factor: Array, vectors: Array) -> Array:
    return multiply(vectors * scale_factor) * scale_factor


def probe(multiply: Partial, zeros: Array) -> tuple[Array, Array, Array]:
    """About the largest `|λ|`, the relative error of a product, and its bend, as constants.

    The first comes from two steps of the power method, which square nothing. The second is how far
    the product of a sum is from the sum of the products, whatever precision they were made in. The
    bend is the same for a vector times -2 or 0. No rounding shows in that, only nonlinearity.
    """

    def step(index: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        # The -2 comes first, as a random vector shows the largest error.
        rows, factor = divide(state[0], abs(state[0]).max()), 2 * index.astype(zeros.real.dtype) - 2
        images = multiply(jnp.concatenate([rows, rows[:1] + rows[1:], factor * rows[:1]]))
        first, second, both, scaled = divide(images, abs(images[:3]).max())
        error = divide(norms(first + second - both), norms(first) + norms(second))
        # The image of 0 is set beside that of a unit vector.
        size = norms(first) * jnp.maximum(-factor, divide(1, norms(rows[0])))
        bend = divide(norms(scaled - factor * first), size)
        return images[:2], jnp.maximum(state[1], error), jnp.fmax(state[2], bend)

    multiply, nothing = lax.stop_gradient(multiply), zeros.real[0]
    start = random_rows(jnp.uint32(0), 0, (2, len(zeros)), zeros.dtype), nothing, nothing
    rows, error, bend = repeat(2, step, start)
    return jnp.where(jnp.isfinite(rows).all(), abs(rows).max(), jnp.nan), error, bend


class _Operator(NamedTuple):
    multiply: Partial  # V ↦ V S
    zeros: Array  # (d,), which shows the size and the dtype of a vector
    size: Array  # (), from `probe`
    support: Array | None  # (d,), ones, and zeros for the places that only pad a vector


class OperatorSource(_Operator, Source):
    """A Hermitian operator, with eigenvalues of any signs."""

    __slots__ = ()
    signs: Signs = "any"

    @property
    def dtype(self) -> np.dtype:
        return self.zeros.dtype

    @property
    def sides(self) -> tuple[None, int]:
        return None, self.zeros.shape[-1]

    def guess(self, center: bool, blocking: Blocking) -> Guess:
        zeros = batch_last.from_first(self.zeros)
        return Guess(zeros, jnp.ones_like(zeros.real), None)

    def scatter(
        self, center: bool, blocking: Blocking, diagonal_only: bool, guess: Guess
    ) -> tuple[Scatter, Guess]:
        """The diagonal is unknown, so the size of the operator stands in for each entry."""
        sizes = jnp.broadcast_to(self.size, (self.sides[1], len(self.size)))
        count = jnp.zeros_like(self.size)
        return Scatter(count, guess.shift, guess.shift, guess.unit, sizes, None), guess

    def multiplier(self, scaler: Scaler, blocking: Blocking) -> Partial:
        return Partial(_scaled, self.multiply, scaler.scale_factor[0])

    def differentiable(self, center: bool, ddof: float, mean: Array, unit: Array) -> Differentiable:
        times = functools.partial(_scaled, self.multiply, 1 / unit)
        return Differentiable(times, self.zeros.real, self.zeros, jnp.zeros_like(unit), None)
