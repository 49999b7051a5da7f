"""The one loop, which finds each variance accurately relative to itself. All is batch-last.

A solver errs by a few ε of the largest variance, so it resolves only those within some decades of
that. A round keeps those pairs. The next takes their directions out of the data, and runs the same
solver on what is left. Tidy data needs one round.

Taking a direction out of large columns leaves rounding errors there, which could swamp the small
columns. So rows are deflated in 64 bits, where the platform has them. And a column is retired once
it has nothing more to give: when its axis lies within the directions that are found, or when all
that is left is under its noise floor. When no column is live, the other variances are 0.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxpca._base import batch_last
from jaxpca._base.batches import batch_size
from jaxpca._base.control import while_loop
from jaxpca._base.directions import orthonormalise_batch, random_rows
from jaxpca._base.floats import allowing_64_bits, power_near_root, real_dtype, reciprocal
from jaxpca._base.noise import is_beside_a_total, is_negative, promised_level, without_noise
from jaxpca._base.numerics import divide
from jaxpca._data.problem import Basis, Problem, Start
from jaxpca._engine.routes import Attempt, Remainder, Route, share_left
from jaxpca._solvers.solver import Spectrum

# A column that is retired with this share of its axis left costs a variance as much, at most.
_TRACE = 2e-3


class Found(NamedTuple):
    """The state of the loop."""

    # Slots for `k` pairs. Empty ones have the value 0, and complete an orthonormal set, so that
    # they can serve as the components of variances that are 0.
    pairs: Spectrum
    basis: Basis | None
    filled: Array  # (batch,), how many slots are
    live: Array  # (d, batch), the columns that are not retired

    @property
    def directions(self) -> Array:
        is_filled = _slots(self.pairs.values) < self.filled
        return jnp.where(is_filled[:, None], self.pairs.vectors, 0)


def _slots(rows: Array) -> Array:
    return jnp.arange(len(rows), dtype=jnp.int32)[:, None]


def _rolled(rows: Array, places: Array) -> Array:
    """`rows`, rolled along their first axis by each element's own number of `places`."""
    target = _slots(rows).reshape(-1, *[1] * (rows.ndim - 1))
    return jnp.take_along_axis(rows, (target - places) % len(rows), 0, mode="promise_in_bounds")


def _nothing_found(route: Route, batch: int) -> Found:
    columns, k, size = route.columns, route.options.k, route.stage.size
    live = (columns.variances > 0) & ~columns.idle
    d, real, dtype = len(live), columns.total.dtype, columns.scaler.shift.dtype
    zero, log_length = jnp.zeros(batch, jnp.int32), route.options.log_length
    pairs = Spectrum(
        values=jnp.zeros((k, batch), real),
        vectors=jnp.zeros((k, d, batch), dtype),
        converged=jnp.ones(batch, bool),
        steps=zero,
        residual=jnp.zeros(batch, real),
        log=None if log_length is None else jnp.zeros((k, 2, log_length, batch), real),
    )
    basis = None
    if route.options.basis:
        basis = Basis(jnp.zeros((size, batch), real), jnp.zeros((size, size, batch), dtype))
    return Found(pairs, basis, zero, jnp.broadcast_to(live, (d, batch)))


def _remainder(route: Route, found: Found) -> Remainder:
    is_later = batch_last.in_any(found.filled > 0)
    largest = batch_last.largest(jnp.where(found.live, route.columns.variances, 0))
    is_active = largest > 0
    return Remainder(
        is_later=is_later,
        directions=found.directions,
        variances=found.pairs.values,
        live=found.live,
        magnification=jnp.where(is_later & is_active, reciprocal(power_near_root(largest)), 1),
        is_active=is_active,
    )


def _start_of_round(route: Route, start: Start, found: Found, remainder: Remainder) -> Start:
    start = start._replace(noise=jnp.where(remainder.is_later, route.solver_noise(remainder), 0))
    if start.init is None:
        return start
    # The rows for the pairs that are still wanted come first.
    init = _rolled(batch_last.from_first(start.init), -found.filled)
    return start._replace(init=batch_last.to_first(init))


def _next_vectors(
    route: Route, found: Found, remainder: Remainder, attempt: Attempt, kept: Array
) -> Array:
    """The old vectors, then the attempt's first `kept`, and random ones, all made orthonormal."""
    old, slots = found.pairs.vectors, _slots(found.pairs.values)
    # When one round has resolved all, the solver's own vectors are the answer.
    is_tidy = (kept == route.options.k) & route.is_orthonormal
    needs_work = remainder.is_active & ~is_tidy
    new = jnp.where(is_tidy, attempt.pairs.vectors, attempt.sharpened(needs_work))
    filler = random_rows(jnp.uint32(0), remainder.is_later, old.shape[:2], old.dtype)[..., None]
    vectors = jnp.where((slots < found.filled + kept)[:, None], _rolled(new, found.filled), filler)
    vectors = jnp.where(((slots < found.filled) | ~remainder.is_active)[:, None], old, vectors)
    by_library = route.stage.solver.calls_library(route.stage.size) or not route.is_orthonormal
    return orthonormalise_batch(vectors, needs_work, by_library)


def _append(
    route: Route, found: Found, remainder: Remainder, attempt: Attempt, kept: Array
) -> Found:
    """Put each element's first `kept` pairs of the attempt into its next slots."""
    old, new, filled, active = found.pairs, attempt.pairs, found.filled, remainder.is_active
    slots, unit = _slots(old.values), reciprocal(remainder.magnification**2)
    is_new = (slots >= filled) & (slots < filled + kept)
    # Rounding must not put the two halves of a tie that rounds share in the wrong order.
    ceiling = jnp.where(filled > 0, _rolled(old.values, 1 - filled)[0], jnp.inf)
    values = jnp.where(is_new, jnp.clip(_rolled(new.values, filled) * unit, 0, ceiling), old.values)
    # The attempt's residuals are shares of its own largest value.
    share = divide(new.values[0] * unit, values[0])
    pairs = Spectrum(
        values=values,
        vectors=_next_vectors(route, found, remainder, attempt, kept),
        converged=old.converged & (new.converged | ~active),
        steps=jnp.maximum(old.steps, jnp.where(active, new.steps, 0)),
        residual=jnp.maximum(old.residual, jnp.where(active, new.residual * share, 0)),
    )
    if old.log is not None and new.log is not None:
        log = _rolled(new.log * jnp.stack([unit, share])[:, None], filled)
        pairs = pairs._replace(log=jnp.where(is_new[:, None, None], log, old.log))
    basis = attempt.basis and attempt.basis.beyond(kept)
    if basis:
        basis = basis._replace(values=basis.values * unit)
        basis = jax.tree.map(lambda new, old: jnp.where(active, new, old), basis, found.basis)
    return Found(pairs, basis, filled + kept, found.live)


def _count_leading(marks: Array) -> Array:
    """How many of `(k, batch)` are true before the first that is not."""
    places = jnp.where(marks, len(marks), _slots(marks)).astype(jnp.float32)
    return -batch_last.largest(-places).astype(jnp.int32)


def _is_solved(
    route: Route, found: Found, remainder: Remainder, pairs: Spectrum, start: Start, noise: Array
) -> Array:
    """Whether the solver has done its part, given the `noise` in its first value."""
    top = pairs.values[0]
    # It need not converge on what is plainly noise.
    is_solved = pairs.converged | (16 * top * (1 + pairs.residual) < noise)
    if start.tol is not None:  # which is a share of the largest variance of all
        error = pairs.residual * top / remainder.magnification**2
        is_solved |= remainder.is_later & (error <= start.tol * found.pairs.values[0])
    if route.source.signs == "unchecked":  # a negative eigenvalue would be taken for noise
        is_solved &= remainder.is_later | ~is_negative(pairs.values[-1], top)
    return is_solved


def _is_all_noise(route: Route, top: Array, noise: Array) -> Array:
    """The floors of very many large columns can be above a promised variance, which is no noise."""
    return (top <= noise) & (not route.has_rows or top < promised_level(top.dtype))


def _retire(route: Route, found: Found, is_stuck: Array, top: Array, floors: Array) -> Found:
    """A round that `is_stuck` has resolved nothing, so its `top` value bounds all that is left."""
    most = jnp.minimum(route.options.k, route.source.rank_bound(route.options.center))
    is_complete = found.filled >= most
    # Noise tilts the directions, so a spent column can leave a trace of its axis in other columns.
    is_exhausted = share_left(found.directions) <= jnp.where(is_stuck, _TRACE, 0)
    is_spent = is_stuck & (2 * floors >= top)  # at least one is, so the loop ends
    return found._replace(live=found.live & ~(is_complete | is_exhausted | is_spent))


def _one_round(route: Route, start: Start, found: Found) -> Found:
    """Solve what is left, keep the leading pairs that are resolved, and retire columns."""
    remainder = _remainder(route, found)
    start = _start_of_round(route, start, found, remainder)
    attempt = route.solve(remainder, start)

    pairs, floors = attempt.pairs, route.floors(remainder)
    noise = jnp.broadcast_to(route.noise_in(pairs.vectors, floors), pairs.values.shape)
    resolved = _count_leading((pairs.values > noise) & route.are_accurate(attempt, start))
    is_stuck, top = resolved == 0, pairs.values[0]
    converged = _is_solved(route, found, remainder, pairs, start, noise[0])
    converged &= ~is_stuck | _is_all_noise(route, top, noise[0])

    # Where a round has failed, its whole answer stands, and says so.
    k = route.options.k
    kept = jnp.minimum(jnp.where(converged, resolved, k), k - found.filled)
    attempt = attempt._replace(pairs=pairs._replace(converged=converged))
    found = _append(route, found, remainder, attempt, jnp.where(remainder.is_active, kept, 0))
    return _retire(route, found, is_stuck, top, floors)


def deflate(route: Route, problem: Problem) -> tuple[Spectrum, Basis | None]:
    """The `k` leading pairs of each element."""
    with allowing_64_bits():
        found = while_loop(
            lambda found: batch_last.in_any(found.live.ravel()),
            lambda found: _one_round(route, problem.start, found),
            _nothing_found(route, batch_size(problem)),
        )
    pairs = found.pairs
    if route.has_rows and real_dtype(route.stage.deflated_dtype) == jnp.float32:
        is_unsure = is_beside_a_total(pairs.values, pairs.vectors, route.columns.variances)
        pairs = pairs._replace(converged=pairs.converged & ~is_unsure)
    values = without_noise(pairs.values, pairs.vectors, route.own_floors, route.columns.variances)
    return pairs._replace(values=values), found.basis
