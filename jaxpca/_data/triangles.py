"""The triangle of each group's QR factorisation: d rows with the group's covariance.

A covariance holds only half the digits of its rows, and the triangle holds them all. It comes from
shifted Cholesky QR (Fukaya, Kannan, Nakatsukasa, Yamamoto and Yanagisawa, 2020): factorise the
covariance, and if that is ill-conditioned, whiten the rows by the factor and go on with theirs.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpca._base import batch_last, linalg
from jaxpca._base.batches import absorbs_vmap, each_element
from jaxpca._base.control import cond, repeat, while_loop
from jaxpca._base.floats import allowing_64_bits, epsilon, wide_dtype
from jaxpca._base.numerics import abs2, adjoint, diagonal, divide, matmul, root
from jaxpca._base.platforms import Target, by_platform, has_float64
from jaxpca._data.groups import Adder, Blocks, Spread, measure, weighted_products

_ACROSS_THE_BATCH = 16  # columns; a library call for each of such matrices costs more than it does
_BIAS = 1e-3  # of any variance, that the shift may leave
_MAX_PASSES = 8  # two are the most that data needs, and the others follow a breakdown


class _Pass(NamedTuple):
    """The centred rows are `y @ triangle`, and `matrix` is the covariance of `y`."""

    y: Array
    matrix: Array
    triangle: Array
    shift: Array  # (groups,), which lets a singular matrix through
    bias: Array  # (groups,), the product of the shifts so far
    is_unfinished: Array
    passes: Array


def _product(a: Array, b: Array) -> Array:
    return batch_last.to_first(batch_last.product(*batch_last.from_first((a, b))))


def _block_product(y: Array, matrices: Array) -> Array:
    if y.shape[1] == 1:  # a library would be called for each row
        return (y.mT * matrices).sum(1, keepdims=True)
    return matmul(y, matrices)


def _cholesky(matrices: Array) -> tuple[Array, Array]:
    """The upper factors and their inverses, with NaN where a matrix has none."""
    d = matrices.shape[-1]
    identity = jnp.broadcast_to(jnp.eye(d, dtype=matrices.dtype), matrices.shape)
    if d > _ACROSS_THE_BATCH:
        upper = adjoint(linalg.cholesky(matrices))
        return upper, linalg.triangular_solve(upper, identity, left_side=True)
    places = lax.iota("int32", d)[:, None, None]

    def eliminate(j: Array, a: Array) -> Array:
        row = a[j] * lax.rsqrt(a[j, j].real)
        below = jnp.where(places > j, row[:d, None].conj() * row, 0)
        return jnp.where(places == j, row, a - below)

    # The steps that turn a matrix into its factor turn the identity into the inverse's adjoint.
    both = batch_last.from_first(jnp.concatenate([matrices, identity], -1))
    both = batch_last.to_first(repeat(d, eliminate, both))
    return jnp.triu(both[..., :d]), adjoint(both[..., d:])


def _refined(spread: Spread, add: Adder, is_valid: Array, passes: int) -> tuple[Array, Array]:
    y, weights, groups = spread.centred
    eps, identity = epsilon(y.dtype), jnp.eye(y.shape[-1], dtype=y.dtype)

    def one_pass(state: _Pass) -> _Pass:
        sizes = root(diagonal(state.matrix))
        inverse_sizes = divide(1, sizes)
        correlations = state.matrix * inverse_sizes[:, None] * inverse_sizes[..., None]
        correlations = jnp.where(identity == 1, 1 + state.shift[:, None, None], correlations)
        upper, inverse = _cholesky(correlations)
        precision = abs2(inverse).sum((1, 2))  # at least 1 over the least eigenvalue
        has_failed = ~jnp.isfinite(precision)
        upper = jnp.where(has_failed[:, None, None], identity, upper)
        inverse = jnp.where(has_failed[:, None, None], identity, inverse)

        factor = upper * sizes[:, None]
        bias = jnp.where(has_failed, state.bias, state.bias * state.shift)
        is_found = ~has_failed & ((state.shift * precision < _BIAS) | (bias <= 32 * eps**2))
        is_unfinished = is_valid & ~is_found

        def whitened() -> tuple[Array, Array]:
            whitening = (inverse_sizes[..., None] * inverse)[groups]
            y = _block_product(state.y, whitening)
            # An inverse is less exact than a triangular solve. One step of refinement mends that.
            y += _block_product(state.y - _block_product(y, factor[groups]), whitening)
            sums = add(weighted_products(y, weights))
            return y, divide(sums, spread.n_samples[:, None, None])

        goes_on = is_unfinished.any() & (state.passes + 1 < passes)
        y, matrix = cond(goes_on, whitened, (state.y, state.matrix))
        triangle = _product(factor, state.triangle)
        shift = jnp.where(has_failed, 16 * state.shift, state.shift)
        return _Pass(y, matrix, triangle, shift, bias, is_unfinished, state.passes + 1)

    matrix = jnp.where(is_valid[:, None, None], spread.matrix, 0)
    ones, triangle = jnp.ones_like(spread.n_samples), jnp.broadcast_to(identity, matrix.shape)
    start = _Pass(y, matrix, triangle, 4 * eps * ones, ones, ones > 0, jnp.int32(0))
    end = while_loop(lambda s: s.is_unfinished.any() & (s.passes < passes), one_pass, start)
    return end.triangle * spread.unit[:, None], ~end.is_unfinished


def _in_64_bits(blocks: Blocks, add: Adder, is_valid: Array, center: bool) -> tuple[Array, Array]:
    """Beside a total and its parts, the rounding of 32 bits is as large as real variances."""
    x, weights = blocks.x.astype(wide_dtype(blocks.x.dtype)), blocks.weights.astype("float64")
    spread = measure(Blocks(x, weights, blocks.groups), add, center)
    factor, is_found = _refined(spread, add, is_valid, _MAX_PASSES)
    # With the large columns first, they have no entries in the rows of the small ones. Rounding
    # the triangle then leaves the small variances as they are.
    order = jnp.argsort(-abs2(factor).sum(1, keepdims=True))
    factor = linalg.qr(jnp.take_along_axis(factor, order, 2), mode="r")
    factor = jnp.take_along_axis(factor, jnp.argsort(order), 2)
    return factor.astype(blocks.x.dtype), is_found


@absorbs_vmap
def triangles(batch: tuple[Blocks, Spread, Array], center: bool) -> tuple[Array, Array]:
    """`R` `(groups, d, d)` with `RᴴR` equal to each valid covariance, and whether it was found."""

    def find(target: Target, blocks: Blocks, spread: Spread, is_valid: Array) -> tuple:
        add = Adder.of(blocks.groups, len(is_valid))
        if not has_float64(target.platform) or blocks.weights.dtype == np.float64:
            return _refined(spread, add, is_valid, _MAX_PASSES)
        first = _refined(spread, add, is_valid, 1)
        with allowing_64_bits():
            return cond(~first[1].all(), lambda: _in_64_bits(blocks, add, is_valid, center), first)

    def on_platform(target: Target, batch: tuple) -> tuple:
        return each_element(functools.partial(find, target), *batch)

    like = batch[1].matrix, batch[2]
    return by_platform(on_platform, batch, jax.eval_shape(lambda: like))
