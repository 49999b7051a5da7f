"""A stage: one pass to measure a tile of elements, and then a route to their eigenpairs."""

import functools

import jax.numpy as jnp
from jax import Array

from jaxpca._base import batch_last
from jaxpca._base.directions import orthonormalise_batch
from jaxpca._base.noise import is_negative, residual_level
from jaxpca._data import blocks
from jaxpca._data.blocks import Scaler
from jaxpca._data.dense import RowSource
from jaxpca._data.scatter import recentred
from jaxpca._data.source import Source
from jaxpca._engine.columns import Columns, describe
from jaxpca._engine.deflation import deflate
from jaxpca._engine.finish import finish
from jaxpca._engine.plan import Stage
from jaxpca._engine.problem import Basis, Decomposition, Options, Problem
from jaxpca._engine.routes.covariance import CovarianceRoute
from jaxpca._engine.routes.factor import FactorRoute
from jaxpca._engine.routes.gram import GramRoute
from jaxpca._engine.routes.matrix_free import MatrixFreeRoute
from jaxpca._engine.routes.route import Route
from jaxpca._solvers.library import Svd
from jaxpca._solvers.solver import Spectrum, Start, checked

Solved = tuple[Spectrum, Basis | None]


def _open_route(source: Source, stage: Stage, columns: Columns, options: Options) -> Route:
    """Form whatever the route solves in its first round."""
    common = source, stage, columns, options
    if stage.route == "matrix-free":
        return MatrixFreeRoute(*common)
    if columns.matrix is not None:
        return CovarianceRoute(*common, columns.matrix)
    assert isinstance(source, RowSource), "only rows have a Gram matrix or a factor"
    run_pass = functools.partial(source.run_pass, blocking=stage.blocking)
    if stage.route == "gram":
        return GramRoute(*common, run_pass(blocks.gram, scaler=columns.scaler), source)
    is_tall_svd = isinstance(stage.solver, Svd) and stage.size == source.sides[1]

    def form(scaler: Scaler) -> Array:
        return run_pass(blocks.small_factor if is_tall_svd else blocks.working_rows, scaler=scaler)

    return FactorRoute(*common, form(columns.scaler), source, form)


def _in_one_round(route: Route, start: Start) -> tuple[Solved, Array]:
    """The solver's own answer, and whether that resolves each element."""
    attempt = route.solve(None, start)
    pairs, basis = attempt.pairs._replace(following=None), attempt.basis
    resolved = pairs.converged
    if route.source.signs != "any":
        resolved &= route.are_accurate(attempt, start).all(0)
    if not route.is_orthonormal:
        pairs = pairs._replace(vectors=orthonormalise_batch(pairs.vectors, resolved))
    return (pairs, basis and basis.beyond(route.options.k)), resolved


def _allowing_negatives(route: Route, start: Start, deflated: Solved) -> Solved:
    """Deflation takes negative eigenvalues for noise. Where that shows, one round answers."""
    assert isinstance(route, CovarianceRoute | MatrixFreeRoute)
    tol = residual_level(route.source.dtype)
    is_indefinite = ~checked(route.whole(), deflated[0], tol).converged

    def as_it_is() -> Solved:
        pairs, basis = _in_one_round(route, start)[0]
        is_noise = ~is_negative(-abs(pairs.values), pairs.values[0])
        return pairs._replace(values=jnp.where(is_noise, 0, pairs.values)), basis

    return batch_last.redone(is_indefinite, as_it_is, deflated)


def run_stage(problem: Problem, stage: Stage, options: Options) -> tuple[Decomposition, Array]:
    """The finished answers, and a mark on each element that the stage has not resolved."""
    source = problem.source
    if options.solver == "auto":  # a start could hide a larger variance, so it sets only the signs
        problem = problem._replace(start=problem.start._replace(init=None))
    diagonal_only = stage.route != "covariance"
    measure = functools.partial(source.scatter, options.center, stage.blocking, diagonal_only)
    guess = source.guess(options.center, stage.blocking)
    if stage.deflates:
        scatter, misguessed = recentred(measure, guess), None
    else:
        scatter, (_, _, misguessed) = measure(guess)
    columns = describe(problem, scatter, options, stage.blocking)
    route = _open_route(source, stage, columns, options)

    if stage.deflates:
        solved = deflate(route, problem)
        if source.signs == "unchecked":
            solved = _allowing_negatives(route, problem.start, solved)
        resolved = solved[0].converged
    else:
        solved, resolved = _in_one_round(route, problem.start)
    unresolved = ~resolved & ~columns.idle
    if misguessed is not None:
        unresolved |= misguessed
    answer = finish(*solved, columns, problem, stage, options)
    return answer, jnp.broadcast_to(unresolved, answer.total.shape)
