"""A stage: measure the source, then follow a route to its eigenpairs. All is in lanes."""

import functools
from typing import cast

import jax.numpy as jnp
from jax import Array

from jaxpca._base import lanes
from jaxpca._engine.columns import describe, flattened, with_sizes
from jaxpca._engine.plan import Stage
from jaxpca._engine.problem import Options, Problem, Source
from jaxpca._engine.routes import ROUTES, Measured, Solved, Tried, of_any_signs, run_solver
from jaxpca._kernels import floors
from jaxpca._kernels.covariance.scatter import Guess, Scatter, recentred
from jaxpca._kernels.eigen.solver import Operator
from jaxpca._sources.rows import RowSource

Earlier = tuple[Guess, Measured]  # what the fast stage leaves for the careful one


def scatter_of(
    source: Source, options: Options, stage: Stage, guess: Guess
) -> tuple[Scatter, Guess]:
    formed = stage.route == "covariance" and not stage.by_qr
    scatter, guess = source.scatter(options.center, stage.blocking, not formed, guess)
    if options.scale:
        return flattened(source, scatter, stage.blocking), guess
    return scatter if options.signs == "positive" else with_sizes(scatter, options), guess


def measure(
    problem: Problem, options: Options, stage: Stage, guess: Guess
) -> tuple[Measured, Guess]:
    source = problem.source
    scatter, guess = scatter_of(source, options, stage, guess)
    (columns, matrix), factor = describe(problem, scatter, options), None
    if stage.by_qr:
        factor = cast(RowSource, source).factor(
            columns.frame, stage.blocking, stage.route == "gram"
        )
        factor = jnp.where(columns.idle, 0, factor)
        matrix = lanes.product(factor.swapaxes(0, 1).conj(), factor)
    elif stage.route == "gram":
        matrix = cast(RowSource, source).gram(columns.frame, stage.blocking)
    if matrix is not None:  # idle lanes get an easy one: LAPACK can hang on inf, and ties are slow
        spread = 1 - jnp.arange(len(matrix), dtype=columns.unit.dtype) / (2 * len(matrix))
        easy = jnp.eye(len(matrix), dtype=matrix.dtype) * spread
        matrix = jnp.where(columns.idle, easy[..., None], matrix)
    return Measured(columns, matrix, factor), guess


def _follow_route(problem: Problem, options: Options, stage: Stage, measured: Measured) -> Tried:
    """A derivative divides by gaps, so for its sake this also judges how well they are known."""
    if options.signed:
        return of_any_signs(problem, options, stage, measured)
    solved, suspect = ROUTES[stage.route](problem, options, stage, measured)
    values, following = solved.spectrum.values, solved.spectrum.following
    solved = solved._replace(spectrum=solved.spectrum._replace(following=None))
    if not options.differentiated:
        return solved, suspect
    refined = stage.route != "covariance" and stage.solver.relative
    solved = solved._replace(
        by_scores=jnp.full_like(suspect, stage.by_qr or stage.on_rows or refined)
    )
    if solved.basis is not None:
        values = solved.basis.values[: options.k + 1]
    elif following is not None:
        values = jnp.concatenate([values, following[None]])
    return solved, suspect | floors.is_blurred(values).any(0)


def quickly(problem: Problem, options: Options, stage: Stage) -> tuple[Solved, Array, Earlier]:
    """Straight through. Also gives the members that it cannot vouch for, and what it measured."""
    guess = problem.source.guess(options.center, stage.blocking)
    measured, guess = measure(problem, options, stage, guess)
    reused = stage.route == "covariance" and stage.solver.relative and guess.pending is None
    if reused:  # the careful stage would find the same
        pairs = run_solver(problem, options, stage, Operator(measured.matrix))
        measured = measured._replace(pairs=pairs)
    solved, suspect = _follow_route(problem, options, stage, measured)
    if stage.provisional:
        suspect |= ~solved.spectrum.converged
    suspect &= ~solved.columns.idle
    return solved, suspect if guess.pending is None else suspect | guess.pending, (guess, measured)


def carefully(problem: Problem, options: Options, stage: Stage, earlier: Earlier | None) -> Solved:
    """Right for any data. It goes on from an `earlier` measurement of the same route, if given."""
    guess, measured = earlier or (problem.source.guess(options.center, stage.blocking), None)
    step = functools.partial(measure, problem, options, stage)
    return _follow_route(problem, options, stage, recentred(step, guess, measured))[0]
