"""The leading eigenpairs of an operator, by thick-restart block Lanczos (Wu and Simon).

A step extends the kept Ritz vectors by a few Krylov blocks grown from their residuals, and keeps
the best vectors of the larger space. A wide block holds the k wanted vectors and, as oversampling,
a few random ones. A narrow block needs fewer products, but finds only as many copies of a repeated
eigenvalue as it has vectors. Where there may be more, it starts again beside those that it has.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpca._base import batch_last
from jaxpca._base.batches import each_element
from jaxpca._base.control import while_loop
from jaxpca._base.directions import orthonormalise, outside, random_rows, unit_rows
from jaxpca._base.floats import epsilon, real_dtype
from jaxpca._base.noise import faint_level, is_asymmetric, residual_level
from jaxpca._base.numerics import abs2, adjoint, divide, hermitian_part, matmul, norms, root
from jaxpca._base.program import spread
from jaxpca._data.problem import Start
from jaxpca._solvers.solver import Dense, Implicit, Solver, Spectrum, eigh

MAX_STEPS = 1000
# Products are carried through steps by linear combination. They are recomputed this often, and
# before a covariance's iteration stops unless they are fresh, so that its residual is the true one.
_REFRESH, _FRESH = 12, 4
# Steps of over two wide blocks keep mixing rough vectors into a tie that outnumbers a block. From
# this age until the refresh, a step takes one.
_POLISH = 9
# The oversampling vectors look for a missed variance at least this much above the k-th.
_MISSED = 1.1
# They may stop when they hold less of one than this share of what a typical start would have grown.
_UNLUCKY_START = 0.25
_PATIENCE = 32  # steps
_TIE = 20  # tolerances; one converged vector can stand for several eigenvalues that are so close

Times = Callable[[Array], Array]  # V ↦ V S
Draw = Callable[[Array | int, int], Array]  # from a stream and a count to random rows
Wanted = Literal["variances", "largest", "magnitude"]  # the last two are of any signs


class Ritz(NamedTuple):
    values: Array  # (keep,), the most wanted first
    vectors: Array  # (keep, d): orthonormal rows, then zero rows for empty places
    products: Array  # (keep, d)
    seeds: Array  # (width, d), what the next block grows from
    errors: Array  # (watched,), the norms of the leading residuals
    steps: Array
    age: Array  # steps since the products were recomputed
    # These two stay 0 for variances.
    lowest: Array  # of the Ritz values so far
    asymmetry: Array  # the largest entry of `P - Pᴴ`, for the projected matrix `P`


class Progress(NamedTuple):
    ritz: Ritz
    residual: Array
    converged: Array
    finished: Array
    starts: Array  # how many random blocks the space has grown from
    started_at: Array  # the step at which the last of them came in


@dataclasses.dataclass(frozen=True)
class Lanczos(Solver):
    name = "topk"
    iterative = True
    measures_residual = True
    width: int  # vectors in a block
    keep: int  # Ritz vectors that survive a step
    depth: int  # blocks added in a step
    max_steps: int
    wanted: Wanted = "variances"

    def supports(self, size: int, dtype: np.dtype) -> bool:
        return self.depth > 0 and self.keep + self.depth * self.width <= size

    def __call__(self, operator: Dense | Implicit, count: int, start: Start) -> Spectrum:
        element = functools.partial(self._element, count)
        implicit = operator.implicit() if isinstance(operator, Dense) else operator
        return batch_last.from_first(each_element(element, implicit, start))

    def _is_narrow(self, k: int) -> bool:
        return self.width <= k

    def _watched(self, k: int) -> int:
        """How many leading pairs have their residuals measured."""
        return k + self.width if self._is_narrow(k) else self.width

    def _merits(self, values: Array) -> Array:
        return abs(values) if self.wanted == "magnitude" else values

    def _norm(self, ritz: Ritz) -> Array:
        """The largest `|λ|` that has been seen."""
        if self.wanted == "variances":
            return ritz.values[0]
        return jnp.maximum(abs(ritz.values[0]), -ritz.lowest)

    def _nothing_missed(self, ritz: Ritz, k: int, steps: Array, tol: Array | float) -> Array:
        """Whether a larger eigenvalue would by now have shown in the best oversampling vector.

        That vector's residual over its distance from that value bounds how much of it the vector
        holds, and each Krylov block multiplies that share as a Chebyshev polynomial grows.
        """
        norm, (last, extra) = self._norm(ritz), self._merits(ritz.values[k - 1 : k + 1])
        distance = (_MISSED * last if self.wanted == "variances" else last) - extra
        unwanted_range = 2 * extra if self.wanted == "magnitude" else extra - ritz.lowest
        unwanted_range = jnp.maximum(unwanted_range, epsilon(norm.dtype) * norm)
        rate = jnp.arccosh(1 + 2 * abs(distance / unwanted_range))
        growth = jnp.cosh(jnp.minimum(steps * self.depth * rate, 30))
        share = jnp.minimum(_UNLUCKY_START * growth / math.sqrt(ritz.vectors.shape[1]), 0.5)
        bound = jnp.where(norm > 0, jnp.maximum(share * distance, tol * norm), 0)
        return (steps > 0) & (ritz.errors[k] <= bound)

    def _may_lack_copies(self, ritz: Ritz, k: int, starts: Array, tol: Array | float) -> Array:
        """Whether a value above the k-th has shown as many copies as narrow blocks could find."""
        values, error = ritz.values[:k], tol * self._norm(ritz)
        copies = (abs(values[:, None] - values) <= _TIE * error).sum(1)
        is_above = self._merits(values) > self._merits(values[-1]) + error
        return (is_above & (copies >= starts * self.width)).any()

    def _blocks_in_step(self, k: int, ritz: Ritz, anew: Array) -> Array:
        """The first step takes one block, and a refresh as many as hold the watched vectors."""
        if self._is_narrow(k):
            watched = jnp.where(ritz.steps > 0, -(-self._watched(k) // self.width), 1)
            return jnp.where(anew, watched, self.depth)
        return jnp.where(anew | ((self.depth > 2) & (ritz.age >= _POLISH)), 1, self.depth)

    def _extended(
        self, times: Times, draw: Draw, k: int, ritz: Ritz, anew: Array
    ) -> tuple[Array, Array]:
        """The basis of a step, and its products. With `anew` it is only the watched vectors."""
        width, keep, depth = self.width, self.keep, self.depth
        dtype, is_narrow = ritz.vectors.dtype, self._is_narrow(k)
        is_refresh = anew & (ritz.steps > 0)

        def grow(rows: Array, basis: Array, index: Array | int) -> tuple[Array, Array]:
            # A faint random part becomes the new direction where a row adds too little. It also
            # stays in the residuals, of which a narrow block corrects only a few in a step.
            random = draw(1 + ritz.steps * depth + index, len(rows))
            faint = jnp.where(is_refresh, 0, faint_level(dtype) / (32 if is_narrow else 1))
            rows = orthonormalise(unit_rows(rows) + faint * random, basis)
            return rows, times(rows)

        def extend(space: tuple[Array, ...]) -> tuple[Array, ...]:
            basis, products, last, index = space
            rows = outside(last, basis)
            if is_narrow:
                old = lax.dynamic_slice_in_dim(ritz.vectors, index * width, width)
                rows = jnp.where(anew, old, rows)
            rows, last = grow(rows, basis, index)
            at = keep + index * width
            basis = lax.dynamic_update_slice_in_dim(basis, rows, at, 0)
            return basis, lax.dynamic_update_slice_in_dim(products, last, at, 0), last, index + 1

        basis, products = (jnp.where(anew, 0, a) for a in (ritz.vectors, ritz.products))
        seeds = jnp.where(anew, ritz.vectors[:width], ritz.seeds)
        if depth == 1:
            rows, last = grow(seeds, basis, 0)
            return jnp.concatenate([basis, rows]), jnp.concatenate([products, last])
        room = ((0, depth * width), (0, 0))
        space: tuple = jnp.pad(basis, room), jnp.pad(products, room), seeds, jnp.int32(0)
        blocks = self._blocks_in_step(k, ritz, anew)
        return while_loop(lambda space: space[3] < blocks, extend, space)[:2]

    def _best_in(self, projected: Array, is_empty: Array) -> tuple[Array, Array, Array]:
        """The Ritz values to keep, their coordinates, and the lowest of all."""
        # Empty places get a negative value, which sorts them below every true one.
        bound = abs(projected).max() + epsilon(projected.dtype) ** 2
        if self.wanted != "variances":
            bound *= 2 * len(projected)
        empty = np.eye(len(projected), dtype=bound.dtype) * is_empty
        values, rotation = eigh(hermitian_part(projected) - bound * empty, len(projected))
        if self.wanted == "variances":
            return values[: self.keep], rotation[: self.keep], jnp.zeros_like(bound)
        is_true = values > -0.75 * bound
        order = lax.top_k(jnp.where(is_true, self._merits(values), -bound), self.keep)[1]
        return values[order], rotation[order], jnp.where(is_true, values, jnp.inf).min()

    def _step(
        self, times: Times, draw: Draw, k: int, tol: Array | float, ritz: Ritz, anew: Array
    ) -> Ritz:
        """Extend the space, keep its best vectors, and choose the residuals to grow from next."""
        basis, products = self._extended(times, draw, k, ritz, anew)
        projected = matmul(products, adjoint(basis))
        values, rotation, lowest = self._best_in(projected, abs2(basis).sum(-1) < 0.5)
        vectors, products = matmul(rotation, basis), matmul(rotation, products)
        seeds = (products - values[:, None] * vectors)[: self._watched(k)]
        steps, age = ritz.steps + ~anew, jnp.where(anew, 0, ritz.age + 1)
        found = Ritz(values, vectors, products, seeds, norms(seeds), steps, age, *ritz[-2:])
        if self.wanted != "variances":
            lowest = jnp.where(ritz.steps == 0, lowest, jnp.minimum(lowest, ritz.lowest))
            asymmetry = abs(projected - adjoint(projected)).max()
            found = found._replace(lowest=lowest, asymmetry=asymmetry)
        if self._is_narrow(k):
            # First come the wanted pairs that are furthest from the goal, and then the others.
            excess = found.errors - tol * self._norm(found)
            chosen = lax.top_k(jnp.where(np.arange(len(excess)) < k, excess, 0), self.width)[1]
            chosen_values = values[chosen, None]
            found = found._replace(seeds=products[chosen] - chosen_values * vectors[chosen])
        return found

    def _started_again(self, state: Progress, k: int, is_needed: Array) -> Progress:
        """With only the wanted pairs, and zeros for seeds, from which random ones grow."""
        ritz = state.ritz
        is_dropped = is_needed & (np.arange(self.keep) >= k)[:, None]
        ritz = ritz._replace(
            vectors=jnp.where(is_dropped, 0, ritz.vectors),
            products=jnp.where(is_dropped, 0, ritz.products),
            seeds=jnp.where(is_needed, 0, ritz.seeds),
            age=jnp.where(is_needed, 0, ritz.age),
        )
        started_at = jnp.where(is_needed, ritz.steps, state.started_at)
        return state._replace(ritz=ritz, starts=state.starts + is_needed, started_at=started_at)

    def _advance(self, times: Times, draw: Draw, start: Start, k: int, state: Progress) -> Progress:
        """One step, and whether to stop. A finished state goes on only to refresh its products."""
        real = state.residual.dtype
        tol = residual_level(real) if start.tol is None else start.tol
        anew = state.finished | (state.ritz.age >= _REFRESH)
        ritz = self._step(times, draw, k, tol, state.ritz, anew)
        norm, goal = self._norm(ritz), tol
        residual = divide(ritz.errors[:k].max(), norm)
        if start.noise is not None:
            # No residual falls below the errors of the products. Those are usually far under
            # their bound, so the goal rises to it only as the steps go by.
            bound = root(divide(start.noise, norm)) / 8
            goal = jnp.maximum(tol, bound * jnp.minimum(ritz.steps / _PATIENCE, 1).astype(real))
        steps = ritz.steps - state.started_at
        converged = (residual <= goal) & self._nothing_missed(ritz, k, steps, goal)
        hopeless = (ritz.steps >= self.max_steps) | ~jnp.isfinite(ritz.values[0])
        if self.wanted != "variances":
            is_skewed = (ritz.steps > 0) & is_asymmetric(ritz.asymmetry, norm, tol)
            converged, hopeless = converged & ~is_skewed, hopeless | is_skewed
        state = state._replace(ritz=ritz, residual=residual)
        if self._is_narrow(k):
            lacks_copies = converged & self._may_lack_copies(ritz, k, state.starts, tol)
            state = self._started_again(state, k, lacks_copies)
            converged &= ~lacks_copies
        return state._replace(converged=converged, finished=converged | hopeless)

    def _element(self, k: int, operator: Implicit, start: Start) -> Spectrum:
        times, like, support = operator

        def draw(stream: Array | int, count: int) -> Array:
            rows = random_rows(start.seed, stream, (count, len(like)), like.dtype)
            return rows if support is None else spread(rows * support, 1)

        vectors = draw(0, self.keep)
        if start.init is not None:
            vectors = vectors.at[:k].set(start.init)
        values, zeros = jnp.zeros(self.keep, real_dtype(like.dtype)), jnp.zeros_like(vectors)
        zero, one, stale = jnp.array([0, 1, _REFRESH], np.int32)
        seeds, errors, nothing = zeros[: self.width], values[: self._watched(k)], values[0]
        ritz = Ritz(values, vectors, zeros, seeds, errors, zero, stale, nothing, nothing)
        state = Progress(ritz, nothing, jnp.array(False), jnp.array(True), one, zero)

        # Only deflation needs residuals that are right far below the norm.
        fresh = _FRESH if self.wanted == "variances" else _REFRESH - 1
        advance = functools.partial(self._advance, times, draw, start, k)
        state = while_loop(lambda s: ~s.finished | (s.ritz.age > fresh), advance, state)
        values, vectors, steps = state.ritz.values, state.ritz.vectors, state.ritz.steps
        return Spectrum(values[:k], vectors[:k], state.converged, steps, state.residual, values[k])
