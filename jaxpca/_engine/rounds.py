"""A round of the loop, as far as all routes share it. All is batch-last."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpca._base import batch_last, linalg, noise
from jaxpca._base.control import cond
from jaxpca._base.directions import whitener
from jaxpca._base.floats import epsilon, real_dtype
from jaxpca._base.numerics import abs2, divide, inverse_root
from jaxpca._data.blocks import Scaler
from jaxpca._data.dense import Guess, RowSource
from jaxpca._data.problem import Basis, Options, Source, Start
from jaxpca._engine.columns import Columns
from jaxpca._engine.plan import Stage
from jaxpca._solvers.solver import Implicit, Operator, Solver, Spectrum, checked, leading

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
        return most_mixed(variances, share) * self.magnification**2 + self.from_retired(variances)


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

    def _run(self, solver: Solver, operator: Operator, start: Start) -> tuple[Spectrum, Any]:
        """Its `k` leading pairs with their residual, and the `Basis` if that is needed."""
        k, by_magnitude = self.options.k, self.options.by_magnitude and not solver.iterative
        count = self.stage.size if self.options.basis or by_magnitude else k
        pairs = solver(operator, count, start)
        if by_magnitude:
            order = jnp.argsort(-abs(pairs.values), 0)
            vectors = jnp.take_along_axis(pairs.vectors, order[:, None], 0)
            values = jnp.take_along_axis(pairs.values, order, 0)
            pairs = pairs._replace(values=values, vectors=vectors)
        basis = Basis(pairs.values, pairs.vectors) if self.options.basis else None
        pairs = leading(pairs, k)
        if not solver.measures_residual:
            pairs = checked(operator, pairs, noise.resolution_level(pairs.values.dtype))
        return pairs, basis

    def attempt(self, operator: Operator, start: Start) -> Attempt:
        """Run the stage's solver, on the operator whose eigenvectors are the components."""
        pairs, basis = self._run(self.stage.solver, operator, start)
        if direct := self.stage.direct:
            is_needed = ~pairs.converged
            pairs = batch_last.redone(
                is_needed, lambda: self._run(direct, operator, start)[0], pairs
            )

        def sharpened(_: Array) -> Array:
            return operator.times(pairs.vectors) * divide(1, pairs.values)[:, None]

        return Attempt(pairs, basis, pairs.values[0], sharpened)


def share_left(directions: Array) -> Array:
    """How much of each column's axis lies outside these orthonormal rows. Rounding counts as 0."""
    share = 1 - batch_last.fold(abs2, directions)
    return jnp.where(share > noise.noise_level(share.dtype), share, 0)


def most_mixed(variances: Array, share: Array) -> Array:
    """A bound on `Σ |vⱼ|² variancesⱼ` for a unit vector with `|vⱼ|² ≤ shareⱼ`."""
    largest = batch_last.largest(jnp.where(share > 0, variances, 0))
    return jnp.minimum(batch_last.inner(variances, share), largest)
