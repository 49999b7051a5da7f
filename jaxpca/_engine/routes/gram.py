"""The route through the n×n Gram matrix `Y Yᴴ` of wide data."""

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxpca._base import batch_last
from jaxpca._base.numerics import inverse_root
from jaxpca._data import blocks
from jaxpca._data.dense import RowSource
from jaxpca._engine.routes.route import Attempt, Remainder, Route, outside
from jaxpca._solvers.operators import Dense
from jaxpca._solvers.solver import Start


@dataclasses.dataclass(frozen=True)
class GramRoute(Route):
    is_orthonormal = False
    matrix: Array  # (n, n, batch)
    rows: RowSource

    def _run_wide(self, kernel: Callable, *arrays: Array) -> Array:
        scaler, blocking = self.widened(self.columns.scaler), self.stage.deflated_blocking
        return self.rows.run_pass(kernel, *arrays, scaler=scaler, blocking=blocking)

    def _remaining(self, remainder: Remainder) -> tuple[Array, Array]:
        """The Gram matrix of the remainder, and the orthonormal scores that it lacks."""
        scores = self._run_wide(blocks.to_sample_space, self.widened(remainder.white_directions))
        # The error of the mean would pass for a variance, so a constant counts as a score too.
        weights = self.rows.weights
        ones = jnp.ones_like(scores[0]) * (1 if weights is None else jnp.sqrt(weights).T)
        scores = self.orthonormal(jnp.concatenate([self.options.center * ones[None], scores]))
        return self._run_wide(blocks.deflated_gram, scores, remainder.scale_factor), scores

    def solve(self, remainder: Remainder | None, start: Start) -> Attempt:
        run_pass = functools.partial(
            self.rows.run_pass, scaler=self.columns.scaler, blocking=self.stage.blocking
        )
        matrix, is_active = self.matrix, ~self.columns.idle
        if remainder is not None:
            scores = jnp.zeros((self.options.k + 1, len(matrix), 1), self.stage.deflated_dtype)
            remaining = functools.partial(self._remaining, remainder)
            matrix, scores = remainder.unless_first(remaining, (matrix, scores))
            is_active = remainder.is_active
        if start.init is not None and self.stage.solver.iterative:
            init = run_pass(blocks.to_sample_space, batch_last.from_first(start.init))
            start = start._replace(init=batch_last.to_first(jnp.where(is_active, init, 0)))
        attempt = self.attempt(Dense(jnp.where(is_active, matrix, 0)), start)

        # For an eigenvector `u`, the component is `u R / √λ`. That is a step of the power method.
        pairs = attempt.pairs
        coefficients = pairs.vectors * inverse_root(pairs.values)[:, None]

        def of_the_whole() -> Array:
            return run_pass(blocks.to_feature_space, coefficients)

        def of_the_remainder() -> Array:
            beyond = outside(self.widened(coefficients), scores)
            return self._run_wide(blocks.to_feature_space, beyond)

        if remainder is None:
            components = of_the_whole()
        else:
            components = lax.cond(remainder.is_later, of_the_remainder, of_the_whole)
            components = jnp.where(remainder.live, components * remainder.magnification, 0)
        pairs = pairs._replace(vectors=components)
        return attempt._replace(pairs=pairs, sharpened=lambda _: components)
