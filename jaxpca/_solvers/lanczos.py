"""The leading eigenpairs of an operator, by thick-restart block Lanczos (Wu and Simon).

A step extends the kept Ritz vectors by a few Krylov blocks grown from their residuals, and keeps
the best vectors of the larger space. A block holds the k wanted vectors and, as oversampling, a
few random ones.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpca._base import batch_last
from jaxpca._base.batches import each_element
from jaxpca._base.control import while_loop
from jaxpca._base.directions import orthonormalise, outside, random_rows, unit_rows
from jaxpca._base.floats import epsilon, real_dtype
from jaxpca._base.noise import faint_level, residual_level
from jaxpca._base.numerics import abs2, adjoint, divide, hermitian_part, matmul, norms, root
from jaxpca._solvers.library import eigh
from jaxpca._solvers.operators import Dense, Implicit
from jaxpca._solvers.solver import Solver, Spectrum, Start

MAX_STEPS = 1000
# Products are carried through steps by linear combination. They are recomputed this often, and
# before the solver stops unless they are fresh, so that the residual it reports is the true one.
_REFRESH, _FRESH = 12, 4
# Steps of over two blocks keep mixing rough vectors into a tie that outnumbers a block. From this
# age until the refresh, a step takes one.
_POLISH = 9
# The oversampling vectors look for a missed eigenvalue at least this much above the k-th.
_MISSED = 1.1
# They may stop when they hold less of one than this share of what a typical start would have grown.
_UNLUCKY_START = 0.25
_PATIENCE = 32  # steps

Times = Callable[[Array], Array]  # V ↦ V S


class Ritz(NamedTuple):
    values: Array  # (keep,), falling
    vectors: Array  # (keep, d): orthonormal rows, then zero rows for empty places
    products: Array  # (keep, d)
    seeds: Array  # (width, d), what the next block grows from
    errors: Array  # (width,), the norms of the residuals
    steps: Array
    age: Array  # steps since the products were recomputed


@dataclasses.dataclass(frozen=True)
class Lanczos(Solver):
    name = "topk"
    iterative = True
    measures_residual = True
    indefinite = False
    width: int  # vectors in a block
    keep: int  # Ritz vectors that survive a step
    depth: int  # blocks added in a step
    max_steps: int

    def supports(self, size: int, dtype: np.dtype) -> bool:
        return self.depth > 0 and self.keep + self.depth * self.width <= size

    def __call__(self, operator: Dense | Implicit, count: int, start: Start) -> Spectrum:
        element = functools.partial(self._element, count)
        return batch_last.from_first(each_element(element, operator.implicit(), start))

    def _nothing_missed(self, ritz: Ritz, k: int, tol: Array | float) -> Array:
        """Whether a larger eigenvalue would by now have shown in the best oversampling vector.

        That vector's residual over its distance from that value bounds how much of it the vector
        holds, and each Krylov block multiplies that share as a Chebyshev polynomial grows.
        """
        top, extra = ritz.values[0], ritz.values[k]
        distance = _MISSED * ritz.values[k - 1] - extra
        rate = jnp.arccosh(1 + 2 * abs(distance / jnp.maximum(extra, epsilon(top.dtype) * top)))
        growth = jnp.cosh(jnp.minimum(ritz.steps * self.depth * rate, 30))
        share = jnp.minimum(_UNLUCKY_START * growth / math.sqrt(ritz.vectors.shape[1]), 0.5)
        bound = jnp.where(top > 0, jnp.maximum(share * distance, tol * top), 0)
        return (ritz.steps > 0) & (ritz.errors[k] <= bound)

    def _step(self, times: Times, seed: Array, ritz: Ritz, anew: Array) -> Ritz:
        """With `anew`, the space is only the leading vectors, whose products are so recomputed."""
        width, keep, depth = self.width, self.keep, self.depth
        dtype = ritz.vectors.dtype

        def grow(rows: Array, basis: Array, index: Array | int) -> tuple[Array, Array]:
            # A faint random part becomes the new direction where a row adds too little.
            random = random_rows(seed, 1 + ritz.steps * depth + index, rows.shape, dtype)
            faint = jnp.where(anew & (ritz.steps > 0), 0, faint_level(dtype))
            rows = orthonormalise(unit_rows(rows) + faint * random, basis)
            return rows, times(rows)

        def extend(space: tuple[Array, ...]) -> tuple[Array, ...]:
            basis, products, last, index = space
            rows, last = grow(outside(last, basis), basis, index)
            at = keep + index * width
            basis = lax.dynamic_update_slice_in_dim(basis, rows, at, 0)
            return basis, lax.dynamic_update_slice_in_dim(products, last, at, 0), last, index + 1

        basis, products = (jnp.where(anew, 0, a) for a in (ritz.vectors, ritz.products))
        seeds = jnp.where(anew, ritz.vectors[:width], ritz.seeds)
        if depth == 1:
            rows, last = grow(seeds, basis, 0)
            basis, products = jnp.concatenate([basis, rows]), jnp.concatenate([products, last])
        else:
            room = ((0, depth * width), (0, 0))
            space: tuple = jnp.pad(basis, room), jnp.pad(products, room), seeds, jnp.int32(0)
            blocks = jnp.where(anew | ((depth > 2) & (ritz.age >= _POLISH)), 1, depth)
            basis, products, *_ = while_loop(lambda space: space[3] < blocks, extend, space)

        projected = hermitian_part(matmul(products, adjoint(basis)))
        # Empty places get a negative value, which sorts them below every true one.
        below = abs(projected).max() + epsilon(dtype) ** 2
        empty = np.eye(len(basis), dtype=below.dtype) * (abs2(basis).sum(-1) < 0.5)
        values, rotation = eigh(projected - below * empty, keep)
        vectors, products = matmul(rotation, basis), matmul(rotation, products)
        seeds = (products - values[:, None] * vectors)[:width]
        steps, age = ritz.steps + ~anew, jnp.where(anew, 0, ritz.age + 1)
        return Ritz(values, vectors, products, seeds, norms(seeds), steps, age)

    def _element(self, k: int, operator: Implicit, start: Start) -> Spectrum:
        (times, like), noise = operator, start.noise
        dtype, real = like.dtype, real_dtype(like.dtype)
        tol = residual_level(dtype) if start.tol is None else start.tol

        def step(state: tuple[Ritz, Array, Array, Array]) -> tuple[Ritz, Array, Array, Array]:
            ritz, _, _, finished = state
            ritz = self._step(times, start.seed, ritz, finished | (ritz.age >= _REFRESH))
            residual = divide(ritz.errors[:k].max(), ritz.values[0])
            goal = tol
            if noise is not None:
                # No residual falls below the errors of the products. Those are usually far under
                # their bound, so the goal rises to it only as the steps go by.
                bound = root(divide(noise, ritz.values[0])) / 8
                goal = jnp.maximum(tol, bound * jnp.minimum(ritz.steps / _PATIENCE, 1).astype(real))
            converged = (residual <= goal) & self._nothing_missed(ritz, k, goal)
            hopeless = (ritz.steps >= self.max_steps) | ~jnp.isfinite(ritz.values[0])
            return ritz, residual, converged, converged | hopeless

        vectors = random_rows(start.seed, 0, (self.keep, len(like)), dtype)
        if start.init is not None:
            vectors = vectors.at[:k].set(start.init)
        values, zero = jnp.zeros(self.keep, real), jnp.zeros_like(vectors)
        steps, age = np.array([0, _REFRESH], np.int32)
        ritz = Ritz(values, vectors, zero, zero[: self.width], values[: self.width], steps, age)
        state: Any = ritz, values[0], False, True
        ritz, residual, converged, _ = while_loop(
            lambda s: ~s[3] | (s[0].age > _FRESH), step, state
        )
        values, vectors = ritz.values, ritz.vectors
        return Spectrum(values[:k], vectors[:k], converged, ritz.steps, residual, values[k])
