"""The route that forms no matrix, and deflates before and after each product."""

import dataclasses
import functools

import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from jaxpca._base import batch_last
from jaxpca._base.control import cond
from jaxpca._base.noise import SPARE_DIGITS, floors_of_matrix, rows_level
from jaxpca._base.numerics import adjoint, matmul
from jaxpca._data.blocks import Blocking, Scaler
from jaxpca._data.dense import RowSource
from jaxpca._engine.routes.route import Attempt, Regression, Remainder, Route
from jaxpca._solvers.operators import Implicit
from jaxpca._solvers.solver import Start


def _unless_idle(multiply: Partial, is_idle: Array, vectors: Array) -> Array:
    """A bad element's NaN must not reach LAPACK."""
    return jnp.where(is_idle, 0, multiply(vectors))


def _deflated(
    multiply: Partial, to_scores: Array, loadings: Array, scale_factor: Array, vectors: Array
) -> Array:
    """`V RᴴR` for `R = (Y - Y AᴴZ) · scale_factor`, in the dtype of `A` and `Z`."""
    rows = vectors.astype(loadings.dtype) * scale_factor
    rows = multiply(rows - matmul(matmul(rows, adjoint(loadings)), to_scores))
    rows = rows - matmul(matmul(rows, adjoint(to_scores)), loadings)
    return (rows * scale_factor).astype(vectors.dtype)


def _by_round(is_later: Array, later: Partial, first: Partial, vectors: Array) -> Array:
    return lax.cond(is_later, lambda: later(vectors), lambda: first(vectors))


@dataclasses.dataclass(frozen=True)
class MatrixFreeRoute(Route):
    def _multiplier(self, scaler: Scaler, blocking: Blocking) -> Partial:
        return Partial(_unless_idle, self.source.multiplier(scaler, blocking), self.columns.idle)

    def whole(self) -> Implicit:
        scaler = self.columns.scaler
        like = batch_last.to_first(scaler.shift)
        return Implicit(self._multiplier(scaler, self.stage.blocking), like, self.source.support)

    def _remaining(self, remainder: Remainder) -> Implicit:
        rows, (whole, like, _) = self.source, self.whole()
        scale_factor = batch_last.to_first(remainder.scale_factor)
        if not isinstance(rows, RowSource):
            directions = batch_last.to_first(remainder.directions)
            return Implicit(Partial(_deflated, whole, directions, directions, scale_factor), like)
        nothing = self.widened(remainder.directions)
        unused = Regression(self.widened(self.columns.scaler), nothing, nothing)
        regression = functools.partial(self.regression, rows, remainder)
        scaler, *taken_out = remainder.unless_first(regression, unused)
        multiply = self._multiplier(scaler, self.stage.deflated_blocking)
        later = Partial(_deflated, multiply, *batch_last.to_first(taken_out), scale_factor)
        return Implicit(Partial(_by_round, remainder.is_later[None], later, whole), like)

    def solver_noise(self, remainder: Remainder) -> Array:
        """Each product has errors of its own, also from the retired columns."""
        variances, dtype = self.columns.variances, self.source.dtype
        if not self.has_rows:
            return floors_of_matrix(remainder.most_mixed(variances), dtype)
        retired = rows_level(dtype) * remainder.from_retired(variances)
        retired *= SPARE_DIGITS if self.has_spare_digits else 1
        return super().solver_noise(remainder) + retired

    def solve(self, remainder: Remainder | None, start: Start) -> Attempt:
        columns = self.columns
        operator = self.whole() if remainder is None else self._remaining(remainder)
        attempt = self.attempt(operator, start)
        pairs = attempt.pairs

        def sharpened(needed: Array) -> Array:
            """This costs a pass over the data, which tidy data is spared."""
            return cond(batch_last.in_any(needed), lambda: attempt.sharpened(needed), pairs.vectors)

        cancels = self.source.products_cancel(columns.scaler, columns.variances, columns.n_samples)
        pairs = pairs._replace(converged=pairs.converged & jnp.logical_not(cancels))
        return attempt._replace(pairs=pairs, sharpened=sharpened)
