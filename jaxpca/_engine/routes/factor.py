"""The route through a factor `F` with `FᴴF = S`: the centred rows, or the triangle of their QR."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxpca._base import batch_last
from jaxpca._data.blocks import Scaler
from jaxpca._data.dense import RowSource
from jaxpca._engine.routes.route import Attempt, Remainder, Route, outside
from jaxpca._solvers.operators import Factored
from jaxpca._solvers.solver import Start


@dataclasses.dataclass(frozen=True)
class FactorRoute(Route):
    factor: Array  # (m, d, batch)
    rows: RowSource
    form: Callable[[Scaler], Array]  # which makes the factor of the rows that a scaler gives

    def _remaining(self, remainder: Remainder) -> Array:
        """The factor's columns, regressed on its scores along the directions."""
        columns = self.form(self.exact_scaler(self.rows)).swapaxes(0, 1)
        directions = self.widened(remainder.white_directions)
        scores = self.orthonormal(batch_last.product(directions.conj(), columns))
        rest = outside(columns, scores).swapaxes(0, 1) * remainder.magnification
        return rest.astype(self.source.dtype)

    def solve(self, remainder: Remainder | None, start: Start) -> Attempt:
        if remainder is None:
            return self.attempt(Factored(jnp.where(self.columns.idle, 0, self.factor)), start)
        factor = remainder.unless_first(lambda: self._remaining(remainder), self.factor)
        return self.attempt(Factored(jnp.where(remainder.live, factor, 0)), start)
