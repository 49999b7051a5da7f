"""The factors of incomplete rows under probabilistic PCA: a small least-squares problem for each.

A row is `z W + noise`, and `z` is normal. Here every column has been divided by the deviation of
its noise. The rows are the last axis of all k×k matrices.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxpca._base import batch_last
from jaxpca._base.batches import in_local_tiles
from jaxpca._base.control import cond, repeat, scan
from jaxpca._base.directions import whitener
from jaxpca._base.noise import noise_level, resolution_level
from jaxpca._base.numerics import abs2, adjoint, matmul

_TILE_ENTRIES = 2**20  # of the k×d arrays that ill-conditioned rows need


class Posterior(NamedTuple):
    factors: Array  # (k, n), the expected `z`
    whitener: Array  # (k, k, n), a lower triangle `M`: the covariance of `z` is `MᴴM`
    residuals: Array  # (n, d), and 0 where an entry is missing

    @property
    def variances(self) -> Array:
        """Of each factor, `(k, n)`."""
        return batch_last.fold(abs2, self.whitener)

    @property
    def covariance(self) -> Array:
        return inverse_from(self.whitener)


def noise_of_columns(noise: Array, deviations: Array) -> Array:
    """The deviation of each column's noise: the model's, and the rounding of the column itself.

    Without the second, the rounding of a timestamp would pass for signal beside small columns.
    """
    return jnp.hypot(noise, noise_level(noise.dtype) * lax.stop_gradient(deviations))


def _product(a: Array, b: Array) -> Array:
    return batch_last.from_first(matmul(*batch_last.to_first((a, b))))


def inverse_from(whitener: Array) -> Array:
    return _product(whitener.swapaxes(0, 1).conj(), whitener)


def solve(whitener: Array, right: Array) -> Array:
    """`G⁻¹ right` for columns `(k, batch)`, given the `whitener` of each `G`."""
    white = batch_last.inner(whitener.swapaxes(0, 1), right[:, None])
    return batch_last.inner(whitener.conj(), white[:, None])


def masked_sums(outer: Array, mask: Array) -> Array:
    """Sums of `(k, k, m)` under each column of `mask` `(m, batch)`."""
    return matmul(outer.reshape(-1, len(mask)), mask).reshape(*outer.shape[:2], -1)


def _sharpened(rough: Array, loadings: Array, seen: Array, prior: Array) -> Array:
    """A better whitener, from the Gram matrix of the loadings that the `rough` one has whitened.

    This is a pass of Cholesky QR. It squares only the ill-conditioning that is left.
    """

    def gram_of(tile: tuple[Array, Array, Array]) -> Array:
        rough, seen, prior = tile
        white = matmul(rough, loadings) * seen[:, None]
        return matmul(white, adjoint(white)) + matmul(rough * prior[:, None], adjoint(rough))

    rough = lax.stop_gradient(rough)  # the product below does not depend on it
    tile = max(_TILE_ENTRIES // loadings.size, 2)
    rows = batch_last.to_first(rough), seen, prior.T
    gram = batch_last.from_first(in_local_tiles(gram_of, rows, tile))
    return _product(whitener(gram), rough)


def infer(loadings: Array, y: Array, seen: Array, prior: Array) -> Posterior:
    """`seen` has a 1 for each entry of `y`. `prior` `(k, n)` is the precision of the factors."""
    identity = jnp.eye(len(loadings), dtype=seen.dtype)[..., None]
    gram = masked_sums(loadings[:, None] * loadings.conj(), seen.T) + prior * identity
    rough = whitener(gram)

    # A row that lacks a large column can leave its factor to far smaller ones.
    condition = batch_last.diagonal(gram) * batch_last.fold(abs2, rough)
    # One pass is enough, unless the first factor has hardly a digit right.
    limits = jnp.array([resolution_level(seen.dtype), 2 * noise_level(seen.dtype)], seen.dtype)

    def sharpen(found: Array, limit: Array) -> tuple[Array, None]:
        is_needed = (4 * limit * condition > 1).any()
        return cond(is_needed, lambda: _sharpened(found, loadings, seen, prior), found), None

    found = scan(sharpen, rough, limits)[0]

    def refine(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        factors, residuals = state
        slope = matmul(loadings, adjoint(residuals)) - prior * factors.conj()
        factors = factors + solve(found, slope).conj()
        return factors, (y - matmul(factors.T, loadings)) * seen

    factors, residuals = repeat(4, refine, (jnp.zeros_like(found[0]), y * seen))
    return Posterior(factors, found, residuals)
