"""The routes: the matrix that a round solves, and how deflation changes it. All is batch-last."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from jaxpca._base import batch_last, linalg, noise
from jaxpca._base.control import cond, repeat
from jaxpca._base.directions import whitener
from jaxpca._base.floats import epsilon, real_dtype
from jaxpca._base.noise import SPARE_DIGITS, floors_of_matrix, mixed, resolution_level, rows_level
from jaxpca._base.numerics import abs2, adjoint, divide, inverse_root, matmul
from jaxpca._data import blocks
from jaxpca._data.blocks import Blocking, Scaler
from jaxpca._data.dense import Guess, RowSource
from jaxpca._data.problem import Basis, Options, Source, Start
from jaxpca._engine.columns import Columns
from jaxpca._engine.plan import Stage
from jaxpca._solvers.solver import Dense, Factored, Implicit, Operator, Spectrum

T = TypeVar("T")


class Remainder(NamedTuple):
    """What a round solves: the data without the directions that are found, in its live columns."""

    is_later: Array  # (), whether any element has found a direction yet
    directions: Array  # (k, d, batch), orthonormal rows and then zero rows
    variances: Array  # (k, batch), along them
    live: Array  # (d, batch)
    magnification: Array  # (batch,), a power of two that brings the largest live column near 1
    is_active: Array  # (batch,), whether any column is live

    @property
    def scale_factor(self) -> Array:
        return jnp.where(self.live, self.magnification, 0)

    @property
    def white_directions(self) -> Array:
        """Scaled so that their scores have a variance of about 1."""
        return self.directions * inverse_root(self.variances)[:, None]

    def unless_first(self, form: Callable[[], T], whole: T) -> T:
        """What `form` gives, but in the first round its counterpart for the `whole` data."""
        whole = jax.tree.map(
            lambda a: jnp.broadcast_to(a, a.shape[:-1] + self.is_active.shape), whole
        )
        return cond(self.is_later, form, whole)

    def from_retired(self, variances: Array) -> Array:
        """How much of the retired columns' `variances` the directions bring in, magnified."""
        retired = noise.mixed(self.directions, jnp.where(self.live, 0, variances))
        reach = noise.mixed(self.directions, self.live.astype(retired.dtype))
        return batch_last.inner(retired, reach) * self.magnification**2

    def most_mixed(self, variances: Array) -> Array:
        """A bound on the variance `s` that any of its components mixes, magnified."""
        share = jnp.where(self.live, share_left(self.directions), 0)
        return _most_mixed(variances, share) * self.magnification**2 + self.from_retired(variances)


class Regression(NamedTuple):
    """What takes some directions out of the rows `Y`: it leaves `Y - Y AᴴZ`.

    Projecting them out would leave a trace of their scores, as large as their own errors, which
    would pass for a small variance. Regressing on their scores leaves none.
    """

    scaler: Scaler  # which gives `Y`
    to_scores: Array  # (k, d, batch), `A`: the scores `Y Aᴴ` are orthonormal, or 0
    loadings: Array  # (k, d, batch), `Z`: the covariance of those scores with the columns


class Attempt(NamedTuple):
    """The `k` leading pairs of a remainder, in its magnified units."""

    pairs: Spectrum  # whose vectors are components, of about unit length
    basis: Basis | None
    error_scale: Array  # (batch,): the values err by a few ε of this
    # The components after a step of the power method, in the elements that are marked. That makes
    # each entry accurate relative to its own column, which deflation needs.
    sharpened: Callable[[Array], Array]


@dataclasses.dataclass(frozen=True)
class Route:
    is_orthonormal: ClassVar[bool] = True  # whether the components of an attempt are
    source: Source
    stage: Stage
    columns: Columns
    options: Options

    def solve(self, remainder: Remainder | None, start: Start) -> Attempt:
        """Of a remainder, or for None, of the whole data."""
        raise NotImplementedError

    @property
    def has_rows(self) -> bool:
        return self.source.sides[0] is not None

    @property
    def own_floors(self) -> Array:
        """The noise floor of each column `(d, batch)`, as the source holds it."""
        columns = self.columns
        return self.source.noise_floors(columns.scaler, columns.variances, columns.n_samples)

    @property
    def has_spare_digits(self) -> bool:
        """Whether the later rounds deflate in more bits than the solver has."""
        return self.stage.deflated_dtype != self.source.dtype

    def widened(self, tree: T) -> T:
        """In the precision of the later rounds."""
        real = real_dtype(self.stage.deflated_dtype)
        return jax.tree.map(lambda a: a.astype(jnp.promote_types(a.dtype, real)), tree)

    def exact_scaler(self, rows: RowSource) -> Scaler:
        """Widened, and with the mean to all of its digits. Its error would pass for a variance."""
        scaler = self.widened(self.columns.scaler)
        guess = Guess(scaler.shift, jnp.ones_like(scaler.scale_factor), None)
        found, _ = rows.one_pass(self.options.center, self.stage.deflated_blocking, True, guess)
        return scaler._replace(offset=found.offset)

    def _whitener(self, gram: Array) -> Array:
        """What makes rows with these inner products orthonormal. Zero rows stay 0."""
        identity = np.eye(len(gram), dtype=gram.dtype)
        gram = gram + identity[..., None] * (batch_last.diagonal(gram) == 0)
        if not self.stage.solver.calls_library(self.stage.size):
            return whitener(gram, raised=False)
        factor = linalg.cholesky(batch_last.to_first(gram))
        return batch_last.from_first(linalg.lower_inverse(factor))

    def orthonormal(self, scores: Array) -> Array:
        """Rows `(m, n, batch)` with the same span, if these are far from dependent."""
        gram = batch_last.product(scores, scores.swapaxes(0, 1).conj())
        return batch_last.product(self._whitener(gram), scores)

    def regression(self, rows: RowSource, remainder: Remainder) -> Regression:
        """Of the columns on the scores along the directions that are found."""
        scaler = self.exact_scaler(rows)
        multiply = rows.multiplier(scaler, self.stage.deflated_blocking)
        directions = self.widened(remainder.white_directions)
        products = Implicit(multiply, batch_last.to_first(scaler.shift)).times(directions)
        whiten = self._whitener(batch_last.product(products, directions.swapaxes(0, 1).conj()))
        to_scores = batch_last.product(whiten, directions)
        return Regression(scaler, to_scores, batch_last.product(whiten, products))

    def lowered(self, floors: Array, remainder: Remainder) -> Array:
        """These magnified floors, as far as they hold in this round."""
        if not self.has_spare_digits:
            return floors
        return noise.lowered_floors(floors, self.columns.variances * remainder.scale_factor**2)

    def floors(self, remainder: Remainder) -> Array:
        """The errors that a round sees in each live column `(d, batch)`, magnified."""
        if not self.has_rows:
            return self.own_floors * remainder.scale_factor**2
        floors = noise.deflation_floors(self.columns.variances * remainder.scale_factor**2)
        return self.lowered(floors, remainder)

    def solver_noise(self, remainder: Remainder) -> Array:
        """The variance `(batch,)` that an iterative solver need not resolve."""
        if not self.has_rows:
            return jnp.zeros_like(remainder.magnification)
        return batch_last.largest(self.floors(remainder))

    def noise_in(self, vectors: Array, floors: Array) -> Array:
        """The variance under which each of these components is not resolved."""
        if not self.has_rows:
            return noise.mixed(vectors, floors)
        # The errors of deflated rows are like a column of noise, which may mix with any other.
        return batch_last.largest(floors)

    def are_accurate(self, attempt: Attempt, start: Start) -> Array:
        """Which pairs `(k, batch)` stand clear of the solver's error."""
        values, residual = attempt.pairs.values, attempt.pairs.residual
        accurate = values > noise.resolution_level(values.dtype) * attempt.error_scale
        if self.stage.is_relative:
            return accurate
        error = epsilon(values.dtype) * attempt.error_scale
        if self.stage.solver.iterative and start.tol is None:
            least = jnp.clip(residual / noise.OWN_RESIDUAL, self.stage.solver.least_share, 0.5)
            accurate &= values >= least * values[0]
            error = jnp.maximum(error, 8 * residual * values[0])
        if self.options.tie_widths:  # a derivative divides by the gaps
            last = attempt.pairs.following
            last = jnp.full_like(values[0], -jnp.inf) if last is None else last
            following = jnp.concatenate([values[1:], last[None]])
            accurate &= ~noise.is_blurred(values, following, attempt.error_scale, error)
        return accurate

    def attempt(self, operator: Operator, start: Start) -> Attempt:
        """Run the stage's solver, on the operator whose eigenvectors are the components."""
        request = operator, self.stage.size, self.options, start
        pairs, basis = self.stage.solver.answer(*request)
        if direct := self.stage.direct:
            pairs = batch_last.redone(~pairs.converged, lambda: direct.answer(*request)[0], pairs)

        def sharpened(_: Array) -> Array:
            return operator.times(pairs.vectors) * divide(1, pairs.values)[:, None]

        return Attempt(pairs, basis, pairs.values[0], sharpened)


def share_left(directions: Array) -> Array:
    """How much of each column's axis lies outside these orthonormal rows. Rounding counts as 0."""
    share = 1 - batch_last.fold(abs2, directions)
    return jnp.where(share > noise.noise_level(share.dtype), share, 0)


def _most_mixed(variances: Array, share: Array) -> Array:
    """A bound on `Σ |vⱼ|² variancesⱼ` for a unit vector with `|vⱼ|² ≤ shareⱼ`."""
    largest = batch_last.largest(jnp.where(share > 0, variances, 0))
    return jnp.minimum(batch_last.inner(variances, share), largest)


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
    beyond = _most_mixed(operator.diagonal, share_left(pairs.vectors))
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
