"""The leading eigenpairs of one operator, by thick-restart block Lanczos.

A step extends the kept Ritz vectors by a few Krylov blocks grown from their residuals, and keeps
the best vectors of the larger space. The block holds the k wanted vectors and some random guards.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxpca._control import repeat, while_loop
from jaxpca._numerics import (
    abs2,
    adjoint,
    divide,
    epsilon,
    hermitian_part,
    matmul,
    noise,
    norms,
    real_dtype,
    unit_rows,
)
from jaxpca._orthonormal import orthonormalise, outside
from jaxpca._problem import Krylov
from jaxpca._solvers.eigh import eigh

# Products are carried through restarts by linear combination. They are recomputed this often,
# and before the solver stops, so that the residual it reports is the true one.
_REFRESH = 12
# The guards look for a missed eigenvalue at least this much above the k-th.
_MISSED = 1.1
# They may stop when they hold less of one than this share of what a typical start would have grown.
_UNLUCKY_START = 0.25


class Ritz(NamedTuple):
    values: Array  # (keep,), falling
    vectors: Array  # (keep, d): orthonormal rows, then zero rows for empty places
    products: Array  # (keep, d)
    steps: Array


def _stirred(rows: Array, random: Array) -> Array:
    """Unit rows with faint noise, which becomes the new direction where a row adds too little."""
    return unit_rows(rows) + 256 * epsilon(rows.dtype) * random


def topk(
    apply: Callable[[Array], Array],
    like: Array,
    init: Array | None,
    seed: Array,
    tol: Array,
    k: int,
    shape: Krylov,
) -> tuple[Array, Array, Array, Array, Array]:
    """Values `(k,)`, vectors `(k, d)`, residual, steps and convergence, for `apply(V) = V S`.

    `like` is any vector of the operator's size and dtype.
    """
    block, keep, depth, max_steps = shape
    d, dtype, eps = len(like), like.dtype, epsilon(like.dtype)

    def residuals(ritz: Ritz) -> Array:
        return (ritz.products - ritz.values[:, None] * ritz.vectors)[:block]

    def residual(ritz: Ritz) -> Array:
        return divide(norms(residuals(ritz))[:k].max(), ritz.values.max())

    def nothing_missed(ritz: Ritz) -> Array:
        """Whether a larger eigenvalue would by now have shown in the best guard.

        The guard's residual over its distance from that value bounds how much of it the guard
        holds, and each Krylov block multiplies that share as a Chebyshev polynomial grows.
        """
        top, guard = ritz.values.max(), ritz.values[k]
        distance = _MISSED * ritz.values[k - 1] - guard
        ratio = distance / jnp.maximum(guard, eps * top)
        growth = jnp.cosh(jnp.minimum(ritz.steps * depth * jnp.arccosh(1 + 2 * abs(ratio)), 30))
        share = jnp.minimum(_UNLUCKY_START * growth / math.sqrt(d), 0.5)
        bound = jnp.where(top > 0, jnp.maximum(share * distance, tol * top), 0)
        return (ritz.steps > 0) & (norms(residuals(ritz))[k] <= bound)

    def converged(ritz: Ritz) -> Array:
        return (residual(ritz) <= tol) & nothing_missed(ritz)

    def unfinished(ritz: Ritz) -> Array:
        return ~converged(ritz) & (ritz.steps < max_steps) & jnp.isfinite(ritz.values[0])

    def step(ritz: Ritz) -> Ritz:
        def extend(index: Array, space: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            basis, products, last = space
            random = noise(seed, 1 + ritz.steps * depth + index, (block, d), dtype)
            # The noise must be faint beside what is new in the rows, as all of a residual is.
            new = last if depth == 1 else outside(last, basis)
            rows = orthonormalise(_stirred(new, random), basis)
            last = apply(rows)
            at = keep + index * block
            basis = lax.dynamic_update_slice_in_dim(basis, rows, at, 0)
            return basis, lax.dynamic_update_slice_in_dim(products, last, at, 0), last

        room = ((0, depth * block), (0, 0))
        space = jnp.pad(ritz.vectors, room), jnp.pad(ritz.products, room), residuals(ritz)
        basis, products, _ = repeat(depth, extend, space)
        projected = hermitian_part(matmul(products, adjoint(basis)))
        # Empty places get a negative value, which sorts them below every true one.
        penalty = jnp.where(abs2(basis).sum(-1) < 0.5, abs(projected).max() + eps**2, 0)
        values, turn = eigh(projected - jnp.diag(penalty), keep)
        return Ritz(values, matmul(turn, basis), matmul(turn, products), ritz.steps + 1)

    def restart(rows: Array, steps: Array) -> Ritz:
        rows = orthonormalise(rows)
        products = apply(rows)
        values = (products * rows.conj()).real.sum(-1)
        room = ((0, keep - block), (0, 0))
        return Ritz(jnp.pad(values, room[0]), jnp.pad(rows, room), jnp.pad(products, room), steps)

    def run(state: tuple[Ritz, Array]) -> tuple[Ritz, Array]:
        """Recompute the products, and go on for a while if they show that there is more to do."""
        first = state[0].steps
        ritz = while_loop(
            lambda ritz: unfinished(ritz) & (ritz.steps < first + _REFRESH),
            step,
            restart(state[0].vectors[:block], first),
        )
        return ritz, ritz.steps > first

    random = noise(seed, 0, (block, d), dtype)
    start = random if init is None else jnp.concatenate([_stirred(init, random[:k]), random[k:]])
    start = jnp.pad(start, ((0, keep - block), (0, 0)))
    ritz = Ritz(jnp.zeros(keep, real_dtype(dtype)), start, jnp.zeros_like(start), jnp.int32(0))
    ritz = while_loop(lambda state: state[1], run, (ritz, jnp.bool(True)))[0]
    return ritz.values[:k], ritz.vectors[:k], residual(ritz), ritz.steps, converged(ritz)
