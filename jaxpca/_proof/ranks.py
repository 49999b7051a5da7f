"""A model's variances beside the true ones of the same ranks, from an SVD in 64 bits.

Where large columns cancel, as a total and its parts do, their rounding in 32 bits is as large as
real variances. No check in 32 bits can then tell one from the other.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxpca._base import batch_last, linalg
from jaxpca._base.batches import absorbs_vmap, batch_size, each_element
from jaxpca._base.control import cond
from jaxpca._base.floats import allowing_64_bits, wide_dtype
from jaxpca._base.noise import PROMISED_ERROR, is_beside_a_total, promised_level, rows_level
from jaxpca._base.numerics import abs2, adjoint, matmul
from jaxpca._base.platforms import Target, by_platform, has_float64
from jaxpca._data.blocks import Rows
from jaxpca._data.plain import deviations

# These are shares of the largest variance.
_SMALL = 1e-6  # the checks in 32 bits see every error above this
_NULL = 1e-24  # the SVD cannot tell a variance under this from 0


class Claim(NamedTuple):
    """The variances that a model states for some rows."""

    rows: Rows
    scale_factor: Array  # (d,), which takes the centred rows to the units of the variances
    column_variances: Array  # (d,)
    directions: Array  # (k, d)
    stated: Array  # (k,)


class Verdict(NamedTuple):
    true: Array  # (k,), the variance of each rank, if it was computed
    is_wrong: Array  # (k,)
    is_unsure: Array  # (), for lack of 64 bits


def _true_pairs(claim: Claim, center: bool, ddof: float, whole: bool) -> tuple[Array, Array]:
    """The `k` leading ones of the `whole` data, or else of the span of the directions."""
    (x, weights), k = claim.rows, len(claim.stated)
    weights = None if weights is None else weights.astype(jnp.float64)
    data = deviations(Rows(x.astype(wide_dtype(x.dtype)), weights), center)
    y = data.counted * jnp.sqrt(data.shares(ddof)) * claim.scale_factor
    y = y if whole else matmul(y, adjoint(claim.directions))
    # LAPACK can hang on inf, and a GPU would form a d×d basis for a wide matrix.
    y = jnp.pad(jnp.where(jnp.isfinite(y), y, 0), ((0, max(k - len(y), 0)), (0, 0)))
    if len(y) >= y.shape[1]:
        _, singular, vectors = linalg.svd(linalg.triangle(y))
    else:
        columns, singular, _ = linalg.svd(adjoint(y))
        vectors = adjoint(columns)
    return singular[:k] ** 2, vectors[:k] if whole else matmul(vectors, claim.directions)


def _compare(center: bool, ddof: float, whole: bool, claim: Claim) -> Verdict:
    stated, (true, vectors) = claim.stated, _true_pairs(claim, center, ddof, whole)
    mixed = matmul(abs2(vectors), claim.column_variances)
    is_null = true <= _NULL * true[0]
    is_promised = ~is_null & (true >= promised_level(stated.dtype) * mixed)

    # A variance that is under the noise may be left out, which moves the later ones up.
    left_out = jnp.cumsum(true < 16 * rows_level(stated.dtype) * mixed)
    moved_by = jnp.arange(len(true))[:, None] - jnp.arange(len(true))
    is_in_reach = (moved_by >= 0) & (moved_by <= left_out[:, None])
    is_close = abs(stated - true[:, None]) <= PROMISED_ERROR * true[:, None]
    is_stated = (is_in_reach & is_close).any(1)
    is_wrong = (is_promised & ~is_stated) | (is_null & (stated > 1e4 * _NULL * true[0]))
    return Verdict(true.astype(stated.dtype), is_wrong, jnp.array(False))


@absorbs_vmap
def check_ranks(claims: Claim, center: bool, ddof: float, whole: bool) -> Verdict:
    """For a batch of claims in 32 bits."""
    elements, k = batch_size(claims), claims.stated.shape[-1]

    def passed() -> Verdict:
        true = jnp.zeros((elements, k), claims.stated.dtype)
        return Verdict(true, jnp.zeros((elements, k), bool), jnp.zeros(elements, bool))

    def on_platform(target: Target, claims: Claim) -> Verdict:
        if not has_float64(target.platform):
            pairs = claims.stated, claims.directions, claims.column_variances
            is_unsure = is_beside_a_total(*batch_last.from_first(pairs))
            return passed()._replace(is_unsure=jnp.broadcast_to(is_unsure, elements))
        compare = functools.partial(_compare, center, ddof, whole)
        has_small = (claims.stated.min(1) <= _SMALL * claims.stated.max(1)).any()
        with allowing_64_bits():
            return cond(has_small, lambda: each_element(compare, claims), passed())

    return by_platform(on_platform, claims, jax.eval_shape(passed))
