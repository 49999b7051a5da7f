"""The route that forms no matrix, and projects before and after each product."""

import dataclasses

import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jaxpca._base import batch_last
from jaxpca._base.control import cond
from jaxpca._base.directions import outside
from jaxpca._base.noise import floors_of_matrix, rows_level
from jaxpca._engine.routes.route import Attempt, Remainder, Route
from jaxpca._solvers.operators import Implicit
from jaxpca._solvers.solver import Start


def _unless_idle(multiply: Partial, is_idle: Array, vectors: Array) -> Array:
    """A bad element's NaN must not reach LAPACK."""
    return jnp.where(is_idle, 0, multiply(vectors))


def _deflated(multiply: Partial, directions: Array, scale_factor: Array, vectors: Array) -> Array:
    return outside(multiply(outside(vectors * scale_factor, directions)), directions) * scale_factor


@dataclasses.dataclass(frozen=True)
class MatrixFreeRoute(Route):
    def whole(self) -> Implicit:
        multiply = self.source.multiplier(self.columns.scaler, self.stage.blocking)
        like = batch_last.to_first(self.columns.scaler.shift)
        return Implicit(Partial(_unless_idle, multiply, self.columns.idle), like)

    def solver_noise(self, remainder: Remainder) -> Array:
        """Each product has errors of its own, also from the retired columns."""
        variances, dtype = self.columns.variances, self.source.dtype
        if not self.has_rows:
            return floors_of_matrix(remainder.most_mixed(variances), dtype)
        retired = rows_level(dtype) * remainder.from_retired(variances)
        return super().solver_noise(remainder) + retired

    def solve(self, remainder: Remainder | None, start: Start) -> Attempt:
        operator, columns = self.whole(), self.columns
        if remainder is not None:
            taken_out = batch_last.to_first((remainder.directions, remainder.scale_factor))
            multiply = Partial(_deflated, operator.multiply, *taken_out)
            operator = Implicit(multiply, operator.like)
        attempt = self.attempt(operator, start)
        pairs = attempt.pairs

        def sharpened(needed: Array) -> Array:
            """This costs a pass over the data, which tidy data is spared."""
            return cond(batch_last.in_any(needed), lambda: attempt.sharpened(needed), pairs.vectors)

        cancels = self.source.products_cancel(columns.scaler, columns.variances, columns.n_samples)
        pairs = pairs._replace(converged=pairs.converged & jnp.logical_not(cancels))
        return attempt._replace(pairs=pairs, sharpened=sharpened)
