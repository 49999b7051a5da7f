"""Matrices that are already formed. `source.Source` says what the methods mean."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxpca._base import batch_last
from jaxpca._base.floats import cast, real_dtype, working_dtype
from jaxpca._base.merging import about_zero
from jaxpca._base.noise import floors_of_matrix, noise_level
from jaxpca._base.numerics import abs2, diagonal, inverse_root, matmul
from jaxpca._base.results import Moments
from jaxpca._data.blocks import Blocking, Scaler
from jaxpca._data.moments import stored_mean, unbiasing
from jaxpca._data.plain import Differentiable
from jaxpca._data.scatter import Guess, Scatter
from jaxpca._data.source import Signs, Source


class _Matrix(NamedTuple):
    """`S[i, j] = unit[i] * matrix[i, j] * unit[j]`, which keeps the entries far from overflow."""

    matrix: Array  # (d, d)
    unit: Array  # (d,)
    mean: Array  # (d,)
    n_samples: Array  # ()


def _times(matrix: Array, scale_factor: Array, vectors: Array) -> Array:
    return matmul(vectors * scale_factor, matrix) * scale_factor


class CovarianceSource(_Matrix, Source):
    """A covariance that the package has formed."""

    __slots__ = ()

    @property
    def dtype(self) -> np.dtype:
        return self.matrix.dtype

    @property
    def sides(self) -> tuple[None, int]:
        return None, self.matrix.shape[-1]

    def guess(self, center: bool, blocking: Blocking) -> Guess:
        return batch_last.from_first(Guess(self.mean, self.unit, None))

    def scatter(
        self, center: bool, blocking: Blocking, diagonal_only: bool, guess: Guess
    ) -> tuple[Scatter, Guess]:
        matrix, unit, mean, count = batch_last.from_first(self)
        return Scatter(count, mean, 0 * mean, unit, batch_last.diagonal(matrix), matrix), guess

    def noise_floors(self, scaler: Scaler, variances: Array, n_samples: Array) -> Array:
        matrix = batch_last.from_first(self.matrix)
        inverse = inverse_root(batch_last.diagonal(matrix))
        # Rounding can make the correlations of a constant column anything.
        squares = jnp.minimum(abs2(matrix * inverse[:, None] * inverse), 1)
        correlated = jnp.maximum(squares.sum((0, 1)) / len(matrix), 1)
        return floors_of_matrix(variances, self.dtype, correlated)

    def multiplier(self, scaler: Scaler, blocking: Blocking) -> Partial:
        return Partial(_times, self.matrix, scaler.by_element().scale_factor * self.unit)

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
