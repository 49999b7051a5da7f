"""The route through a factor `F` with `FᴴF = S`: the centred rows, or the triangle of their QR."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxpca._engine.routes.route import Attempt, Remainder, Route, outside
from jaxpca._solvers.operators import Factored
from jaxpca._solvers.solver import Start


@dataclasses.dataclass(frozen=True)
class FactorRoute(Route):
    factor: Array  # (m, d, batch)

    def solve(self, remainder: Remainder | None, start: Start) -> Attempt:
        if remainder is None:
            return self.attempt(Factored(jnp.where(self.columns.idle, 0, self.factor)), start)
        # The second projection removes what the rounding of the first has left.
        rest = outside(outside(self.factor, remainder.directions), remainder.directions)
        rest *= remainder.magnification
        return self.attempt(Factored(jnp.where(remainder.live, rest, 0)), start)
