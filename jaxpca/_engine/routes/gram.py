"""The route through the n×n Gram matrix `Y Yᴴ` of wide data."""

import dataclasses
import functools

import jax.numpy as jnp
from jax import Array

from jaxpca._base import batch_last
from jaxpca._base.numerics import divide, root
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

    def _remaining(self, remainder: Remainder) -> Array:
        def from_rows() -> Array:
            scaler, blocking = self.columns.scaler, self.stage.deflated_blocking
            taken_out = remainder.directions, remainder.scale_factor
            return self.rows.run_pass(
                blocks.deflated_gram, *taken_out, scaler=scaler, blocking=blocking
            )

        return remainder.unless_first(from_rows, self.matrix)

    def solve(self, remainder: Remainder | None, start: Start) -> Attempt:
        run_pass = functools.partial(
            self.rows.run_pass, scaler=self.columns.scaler, blocking=self.stage.blocking
        )
        if remainder is None:
            matrix, is_active = self.matrix, ~self.columns.idle
        else:
            matrix, is_active = self._remaining(remainder), remainder.is_active
        if start.init is not None and self.stage.solver.iterative:
            init = run_pass(blocks.to_sample_space, batch_last.from_first(start.init))
            start = start._replace(init=batch_last.to_first(jnp.where(is_active, init, 0)))
        attempt = self.attempt(Dense(jnp.where(is_active, matrix, 0)), start)

        # For an eigenvector `u`, the component is `u R / √λ`. That is a step of the power method.
        pairs = attempt.pairs
        coefficients = pairs.vectors * divide(1, root(pairs.values))[:, None]
        components = run_pass(blocks.to_feature_space, coefficients)
        if remainder is not None:
            components = outside(components, remainder.directions) * remainder.scale_factor
        pairs = pairs._replace(vectors=components)
        return attempt._replace(pairs=pairs, sharpened=lambda _: components)
