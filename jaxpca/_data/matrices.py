"""Sources with no rows: matrices that are formed, or known only by their products."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from jaxpca._base import batch_last
from jaxpca._base.control import repeat
from jaxpca._base.directions import random_rows
from jaxpca._base.floats import cast, real_dtype, working_dtype
from jaxpca._base.merging import about_zero
from jaxpca._base.noise import floors_of_matrix, noise_level
from jaxpca._base.numerics import abs2, diagonal, divide, inverse_root, matmul, norms
from jaxpca._base.results import Moments
from jaxpca._data.blocks import Blocking, Scaler
from jaxpca._data.moments import stored_mean, unbiasing
from jaxpca._data.plain import Differentiable
from jaxpca._data.problem import Scatter, Signs, Source


class _Matrix(NamedTuple):
    """`S[i, j] = unit[i] * matrix[i, j] * unit[j]`, which keeps the entries far from overflow."""

    matrix: Array  # (d, d)
    unit: Array  # (d,)
    mean: Array  # (d,)
    n_samples: Array  # ()


def _scaled(multiply: Partial, scale_factor: Array, vectors: Array) -> Array:
    return multiply(vectors * scale_factor) * scale_factor


class CovarianceSource(_Matrix, Source):
    """A covariance that the package has formed."""

    __slots__ = ()

    @property
    def dtype(self) -> np.dtype:
        return self.matrix.dtype

    @property
    def sides(self) -> tuple[None, int]:
        return None, self.matrix.shape[-1]

    def measure(self, *_: Any, **__: Any) -> Scatter:
        matrix, unit, mean, count = batch_last.from_first(self)
        return Scatter(count, mean, 0 * mean, unit, batch_last.diagonal(matrix), matrix)

    def noise_floors(self, scaler: Scaler, variances: Array, n_samples: Array) -> Array:
        matrix = batch_last.from_first(self.matrix)
        inverse = inverse_root(batch_last.diagonal(matrix))
        # Rounding can make the correlations of a constant column anything.
        squares = jnp.minimum(abs2(matrix * inverse[:, None] * inverse), 1)
        correlated = jnp.maximum(squares.sum((0, 1)) / len(matrix), 1)
        return floors_of_matrix(variances, self.dtype, correlated)

    def multiplier(self, scaler: Scaler, blocking: Blocking) -> Partial:
        scale_factor = scaler.by_element().scale_factor * self.unit
        return Partial(_scaled, Partial(matmul, b=self.matrix), scale_factor)

    def differentiable(self, center: bool, ddof: float, mean: Array, unit: Array) -> Differentiable:
        ratio = self.unit / unit
        matrix = self.matrix * ratio[:, None] * ratio
        times = functools.partial(matmul, b=matrix)
        return Differentiable(times, diagonal(matrix), self.mean, self.n_samples, None)


class UncheckedSource(CovarianceSource):
    """The user's covariance, which may be slightly indefinite."""

    __slots__ = ()
    signs: Signs = "unchecked"

    def sizes(self, scatter: Scatter) -> Array:
        """A row that is too large for its variance counts by its 1-norm."""
        variances, norms = scatter.variances, batch_last.fold(abs, scatter.matrix)
        top = batch_last.largest(variances)
        limit = jnp.where(variances > 0, 2 * len(variances), noise_level(top.dtype)) * top
        return jnp.where(norms <= limit, variances, norms)


class HermitianSource(CovarianceSource):
    """A matrix with eigenvalues of any signs."""

    __slots__ = ()
    signs: Signs = "any"

    def sizes(self, scatter: Scatter) -> Array:
        return batch_last.fold(abs, scatter.matrix)


def covariance_source(moments: Moments, center: bool, ddof: float) -> CovarianceSource:
    """NaN if the count is not above `ddof`. Its mean says only how finely the rows were stored."""
    count, mean, unit, matrix = moments.count, moments.mean, abs(moments._unit), moments._matrix
    if center:
        mean = stored_mean(moments)
    else:
        unit, _, matrix = about_zero(mean, unit, diagonal(matrix), matrix)
        mean = jnp.zeros_like(mean)
    return CovarianceSource(matrix * unbiasing(moments, ddof), unit, mean, count)


def given_source(
    kind: type[CovarianceSource], a: Array, mean: Array | None = None, count: Array | None = None
) -> CovarianceSource:
    """Of the conjugates, as components are left eigenvectors inside the package."""
    d, dtype = a.shape[-1], working_dtype(a.dtype)
    return kind(
        a.astype(dtype).conj().reshape(-1, d, d),
        jnp.ones((1, d), real_dtype(dtype)),
        jnp.zeros((1, d), dtype) if mean is None else cast("mean", mean, dtype).reshape(-1, d),
        jnp.asarray(0 if count is None else count, real_dtype(dtype)).reshape(-1),
    )


def hermitian_source(a: Array) -> CovarianceSource:
    """Of matrices that are Hermitian already."""
    return given_source(HermitianSource, a)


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

    def measure(self, *_: Any, **__: Any) -> Scatter:
        """The diagonal is unknown, so the size of the operator stands in for each entry."""
        zeros, count = batch_last.from_first(self.zeros), jnp.zeros_like(self.size)
        sizes = jnp.broadcast_to(self.size, (len(zeros), len(self.size)))
        return Scatter(count, zeros, zeros, jnp.ones_like(zeros.real), sizes, None)

    def multiplier(self, scaler: Scaler, blocking: Blocking) -> Partial:
        return Partial(_scaled, self.multiply, scaler.scale_factor[0])

    def differentiable(self, center: bool, ddof: float, mean: Array, unit: Array) -> Differentiable:
        times = functools.partial(_scaled, self.multiply, 1 / unit)
        return Differentiable(times, self.zeros.real, self.zeros, jnp.zeros_like(unit), None)
