"""The route through the d×d covariance."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxpca._base import batch_last
from jaxpca._base.control import cond, repeat
from jaxpca._base.noise import mixed, resolution_level
from jaxpca._base.numerics import abs2
from jaxpca._data import blocks
from jaxpca._data.dense import RowSource
from jaxpca._engine.routes.route import Attempt, Remainder, Route, most_mixed, outside, share_left
from jaxpca._solvers.operators import Dense
from jaxpca._solvers.solver import Spectrum, Start


def _projected(matrix: Array, directions: Array) -> Array:
    """`P S P`, where `P` projects the directions out."""

    def one_side(_: Array, matrix: Array) -> Array:
        return outside(matrix, directions).swapaxes(0, 1).conj()

    # Each side is done twice, as the first time leaves ε of the variances that it takes out.
    matrix = repeat(4, one_side, matrix)
    return (matrix + matrix.swapaxes(0, 1).conj()) / 2


def _hidden_scale(operator: Dense, pairs: Spectrum) -> Array:
    """The error scale of a solver with relative accuracy, which only the forming sets.

    A variance that has cancelled in the matrix is unknown, and may be larger than later ones. So
    may one outside the pairs.
    """
    sizes = mixed(pairs.vectors, operator.diagonal)
    has_cancelled = pairs.values <= resolution_level(sizes.dtype) * sizes
    beyond = most_mixed(operator.diagonal, share_left(pairs.vectors))
    return jnp.maximum(batch_last.largest(jnp.where(has_cancelled, sizes, 0)), beyond)


@dataclasses.dataclass(frozen=True)
class CovarianceRoute(Route):
    matrix: Array  # (d, d, batch)

    def whole(self) -> Dense:
        """With zeros in the idle elements, as LAPACK can hang on inf."""
        matrix = jnp.where(self.columns.idle, 0, self.matrix)
        if self.source.signs != "any":
            return Dense(matrix)
        return Dense(matrix, norm=jnp.sqrt(batch_last.largest(batch_last.fold(abs2, matrix))))

    def _from_matrix(self, remainder: Remainder) -> Array:
        matrix = _projected(self.matrix, remainder.directions) * remainder.magnification**2
        return jnp.where(remainder.live[:, None] & remainder.live, matrix, 0)

    def _from_rows(self, rows: RowSource, remainder: Remainder) -> Array:
        scaler, to_scores, loadings = self.regression(rows, remainder)
        taken_out = to_scores, loadings, remainder.magnification
        kernel, blocking = blocks.deflated_covariance, self.stage.deflated_blocking
        matrix = rows.run_pass(kernel, taken_out, scaler=scaler, blocking=blocking)
        # Clearing the columns that are far under their floors spares an iteration a flat spectrum.
        floors = self.lowered(self.own_floors * remainder.magnification**2, remainder)
        holds = remainder.live & (8 * batch_last.diagonal(matrix) > floors)
        return jnp.where(holds[:, None] & holds, matrix, 0)

    def _remaining(self, remainder: Remainder) -> tuple[Array, Array]:
        """The covariance of the remainder, and the size of the numbers that cancelled in it."""
        rows, nothing = self.source, jnp.zeros_like(remainder.magnification)
        if not isinstance(rows, RowSource):  # the noise floors account for all that has cancelled
            return self._from_matrix(remainder), nothing
        if not self.stage.reuses_matrix:
            return self._from_rows(rows, remainder), nothing
        # Mixed units alone lose no digits of the matrix, so the rows are read again only if
        # nothing would be resolved without them.
        matrix = self._from_matrix(remainder)
        cancelled = remainder.most_mixed(self.columns.variances)
        largest = batch_last.largest(batch_last.diagonal(matrix))
        is_lost = batch_last.in_any(largest <= 2 * resolution_level(matrix.dtype) * cancelled)
        matrix = cond(is_lost, lambda: self._from_rows(rows, remainder), matrix)
        return matrix, jnp.where(is_lost, 0, cancelled)

    def solve(self, remainder: Remainder | None, start: Start) -> Attempt:
        if remainder is None:
            return self.attempt(self.whole(), start)
        first = self.whole().matrix, jnp.zeros_like(remainder.magnification)
        matrix, cancelled = remainder.unless_first(lambda: self._remaining(remainder), first)
        attempt = self.attempt(Dense(matrix), start)
        if not self.stage.is_relative:
            error_scale = jnp.maximum(attempt.error_scale, cancelled)
        elif self.has_rows:
            error_scale = _hidden_scale(Dense(matrix), attempt.pairs)
        else:
            error_scale = cancelled
        return attempt._replace(error_scale=error_scale)
