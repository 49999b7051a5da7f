"""What the routes share. All is batch-last."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxpca._base import batch_last
from jaxpca._base.control import cond
from jaxpca._base.floats import epsilon
from jaxpca._base.noise import (
    OWN_RESIDUAL,
    deflation_floors,
    is_blurred,
    mixed,
    noise_level,
    resolution_level,
)
from jaxpca._base.numerics import abs2, divide
from jaxpca._data.source import Source
from jaxpca._engine.columns import Columns
from jaxpca._engine.plan import Stage
from jaxpca._engine.problem import Basis, Needs
from jaxpca._solvers.operators import Operator
from jaxpca._solvers.solver import Spectrum, Start, checked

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

    def unless_first(self, form: Callable[[], T], whole: T) -> T:
        """What `form` gives, but in the first round its counterpart for the `whole` data."""
        whole = jax.tree.map(
            lambda a: jnp.broadcast_to(a, a.shape[:-1] + self.is_active.shape), whole
        )
        return cond(self.is_later, form, whole)

    def from_retired(self, variances: Array) -> Array:
        """How much of the retired columns' `variances` the directions bring in, magnified."""
        retired = mixed(self.directions, jnp.where(self.live, 0, variances))
        reach = mixed(self.directions, self.live.astype(retired.dtype))
        return batch_last.inner(retired, reach) * self.magnification**2

    def most_mixed(self, variances: Array) -> Array:
        """A bound on the variance `s` that any of its components mixes, magnified."""
        share = jnp.where(self.live, share_left(self.directions), 0)
        return most_mixed(variances, share) * self.magnification**2 + self.from_retired(variances)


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
    k: int
    needs: Needs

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

    def floors(self, remainder: Remainder) -> Array:
        """The errors that a round sees in each live column `(d, batch)`, magnified."""
        if not self.has_rows:
            return self.own_floors * remainder.scale_factor**2
        return deflation_floors(self.columns.variances * remainder.scale_factor**2)

    def solver_noise(self, remainder: Remainder) -> Array:
        """The variance `(batch,)` that an iterative solver need not resolve."""
        if not self.has_rows:
            return jnp.zeros_like(remainder.magnification)
        return batch_last.largest(self.floors(remainder))

    def noise_in(self, vectors: Array, floors: Array) -> Array:
        """The variance under which each of these components is not resolved."""
        if not self.has_rows:
            return mixed(vectors, floors)
        # The errors of deflated rows are like a column of noise, which may mix with any other.
        return batch_last.largest(floors)

    def are_accurate(self, attempt: Attempt, start: Start) -> Array:
        """Which pairs `(k, batch)` stand clear of the solver's error."""
        values, residual = attempt.pairs.values, attempt.pairs.residual
        accurate = values > resolution_level(values.dtype) * attempt.error_scale
        if self.stage.is_relative:
            return accurate
        error = epsilon(values.dtype) * attempt.error_scale
        if self.stage.solver.iterative and start.tol is None:
            accurate &= values >= jnp.minimum(residual / OWN_RESIDUAL, 0.5) * values[0]
            error = jnp.maximum(error, 8 * residual * values[0])
        if self.needs.tie_widths:  # a derivative divides by the gaps
            last = attempt.pairs.following
            last = jnp.full_like(values[0], -jnp.inf) if last is None else last
            following = jnp.concatenate([values[1:], last[None]])
            accurate &= ~is_blurred(values, following, attempt.error_scale, error)
        return accurate

    def attempt(self, operator: Operator, start: Start) -> Attempt:
        """Run the stage's solver, on the operator whose eigenvectors are the components."""
        solver, k, basis = self.stage.solver, self.k, None
        pairs = solver(operator, self.stage.size if self.needs.basis else k, start)
        if self.needs.basis:
            basis = Basis(pairs.values, pairs.vectors)
            following = pairs.values[k] if k < len(pairs.values) else None
            pairs = pairs._replace(
                values=pairs.values[:k], vectors=pairs.vectors[:k], following=following
            )
        if not solver.measures_residual:
            pairs = checked(operator, pairs, resolution_level(pairs.values.dtype))

        def sharpened(_: Array) -> Array:
            return operator.times(pairs.vectors) * divide(1, pairs.values)[:, None]

        return Attempt(pairs, basis, pairs.values[0], sharpened)


def share_left(directions: Array) -> Array:
    """How much of each column's axis lies outside these orthonormal rows. Rounding counts as 0."""
    share = 1 - batch_last.fold(abs2, directions)
    return jnp.where(share > noise_level(share.dtype), share, 0)


def most_mixed(variances: Array, share: Array) -> Array:
    """A bound on `Σ |vⱼ|² variancesⱼ` for a unit vector with `|vⱼ|² ≤ shareⱼ`."""
    largest = batch_last.largest(jnp.where(share > 0, variances, 0))
    return jnp.minimum(batch_last.inner(variances, share), largest)


def outside(rows: Array, directions: Array) -> Array:
    """`rows` `(m, d, batch)` without their parts along these orthonormal ones."""
    overlaps = batch_last.product(rows, directions.swapaxes(0, 1).conj())
    return rows - batch_last.product(overlaps, directions)
