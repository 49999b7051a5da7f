"""The four routes: the matrix that a round solves, and how deflation changes it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from jaxpca._base import batch_last
from jaxpca._base.control import cond, repeat
from jaxpca._base.noise import SPARE_DIGITS, floors_of_matrix, mixed, resolution_level, rows_level
from jaxpca._base.numerics import abs2, adjoint, inverse_root, matmul
from jaxpca._data import blocks
from jaxpca._data.blocks import Blocking, Scaler
from jaxpca._data.dense import RowSource
from jaxpca._data.problem import Options, Start
from jaxpca._engine.columns import Columns
from jaxpca._engine.plan import Stage
from jaxpca._engine.rounds import Attempt, Regression, Remainder, Route, most_mixed, share_left
from jaxpca._solvers.solver import Dense, Factored, Implicit, Spectrum


def _projected(matrix: Array, directions: Array) -> Array:
    """`P S P`, where `P` projects the directions out."""

    def one_side(_: Array, matrix: Array) -> Array:
        return batch_last.outside(matrix, directions).swapaxes(0, 1).conj()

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
    """Through the d×d covariance."""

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


@dataclasses.dataclass(frozen=True)
class GramRoute(Route):
    """Through the n×n Gram matrix `Y Yᴴ` of wide data."""

    is_orthonormal = False
    matrix: Array  # (n, n, batch)
    source: RowSource

    def _run_wide(self, kernel: Callable, *arrays: Array) -> Array:
        scaler, blocking = self.widened(self.columns.scaler), self.stage.deflated_blocking
        return self.source.run_pass(kernel, *arrays, scaler=scaler, blocking=blocking)

    def _remaining(self, remainder: Remainder) -> tuple[Array, Array]:
        """The Gram matrix of the remainder, and the orthonormal scores that it lacks."""
        scores = self._run_wide(blocks.to_sample_space, self.widened(remainder.white_directions))
        # The error of the mean would pass for a variance, so a constant counts as a score too.
        weights = self.source.weights
        ones = jnp.ones_like(scores[0]) * (1 if weights is None else jnp.sqrt(weights).T)
        scores = self.orthonormal(jnp.concatenate([self.options.center * ones[None], scores]))
        return self._run_wide(blocks.deflated_gram, scores, remainder.scale_factor), scores

    def solve(self, remainder: Remainder | None, start: Start) -> Attempt:
        run_pass = functools.partial(
            self.source.run_pass, scaler=self.columns.scaler, blocking=self.stage.blocking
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
            beyond = batch_last.outside(self.widened(coefficients), scores)
            return self._run_wide(blocks.to_feature_space, beyond)

        if remainder is None:
            components = of_the_whole()
        else:
            components = lax.cond(remainder.is_later, of_the_remainder, of_the_whole)
            components = jnp.where(remainder.live, components * remainder.magnification, 0)
        pairs = pairs._replace(vectors=components)
        return attempt._replace(pairs=pairs, sharpened=lambda _: components)


def _factor(rows: RowSource, stage: Stage, scaler: Scaler) -> Array:
    is_tall_svd = stage.solver.name == "svd" and stage.size == rows.sides[1]
    kernel = blocks.small_factor if is_tall_svd else blocks.working_rows
    return rows.run_pass(kernel, scaler=scaler, blocking=stage.blocking)


@dataclasses.dataclass(frozen=True)
class FactorRoute(Route):
    """Through a factor `F` with `FᴴF = S`: the centred rows, or the triangle of their QR."""

    factor: Array  # (m, d, batch)
    source: RowSource

    def _remaining(self, remainder: Remainder) -> Array:
        """The factor's columns, regressed on its scores along the directions."""
        columns = _factor(self.source, self.stage, self.exact_scaler(self.source)).swapaxes(0, 1)
        directions = self.widened(remainder.white_directions)
        scores = self.orthonormal(batch_last.product(directions.conj(), columns))
        rest = batch_last.outside(columns, scores).swapaxes(0, 1) * remainder.magnification
        return rest.astype(self.source.dtype)

    def solve(self, remainder: Remainder | None, start: Start) -> Attempt:
        if remainder is None:
            return self.attempt(Factored(jnp.where(self.columns.idle, 0, self.factor)), start)
        factor = remainder.unless_first(lambda: self._remaining(remainder), self.factor)
        return self.attempt(Factored(jnp.where(remainder.live, factor, 0)), start)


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
    """It forms no matrix, and deflates before and after each product."""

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


def open_route(source: Any, stage: Stage, columns: Columns, options: Options) -> Route:
    """Form whatever the route solves in its first round."""
    common, scaler = (source, stage, columns, options), columns.scaler
    if stage.route == "matrix-free":
        return MatrixFreeRoute(*common)
    if columns.matrix is not None:
        return CovarianceRoute(*common, columns.matrix)
    if stage.route == "factor":
        return FactorRoute(*common, _factor(source, stage, scaler))
    return GramRoute(*common, source.run_pass(blocks.gram, scaler=scaler, blocking=stage.blocking))
