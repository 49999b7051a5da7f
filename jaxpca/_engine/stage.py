"""A stage: one pass to measure a tile of elements, a route to their eigenpairs, and the finish."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpca._base import batch_last
from jaxpca._base.batches import batch_size
from jaxpca._base.directions import orthonormalise_batch
from jaxpca._base.floats import epsilon
from jaxpca._base.noise import is_negative, mixed, residual_level, resolution_level, tie_widths
from jaxpca._base.results import Info
from jaxpca._base.signs import orient
from jaxpca._data.dense import RowSource
from jaxpca._data.problem import Basis, Decomposition, Options, Problem, Start
from jaxpca._engine.columns import Columns, describe, scaled_units, with_sizes
from jaxpca._engine.deflation import deflate
from jaxpca._engine.plan import Fusion, Stage
from jaxpca._engine.routes import CovarianceRoute, MatrixFreeRoute, Route, open_route
from jaxpca._fused import mosaic, xla
from jaxpca._fused.body import Answer, Covariance, Task, upper_triangle
from jaxpca._solvers.solver import Spectrum, checked

Solved = tuple[Spectrum, Basis | None]


def _is_in_range(values: Array, columns: Columns) -> Array:
    """Whether no variance has underflowed, in the units of the data or beside the largest."""
    tiny, unit = jnp.finfo(values.dtype).tiny, columns.unit
    underflows = (values > 0) & (values * unit * unit < tiny)
    # A column this faint may hold a variance that the working units cannot.
    is_faint = (columns.deviations > 0) & (columns.variances < tiny / epsilon(values.dtype))
    is_faint &= values[-1] < 2**10 * tiny
    return batch_last.largest(jnp.concatenate([underflows, is_faint]).astype(values.dtype)) == 0


def _tie_widths(pairs: Spectrum, route: Route) -> Array:
    values, variances = abs(pairs.values), route.columns.variances
    if route.source.signs == "any":  # every value errs by ε of the largest
        return tie_widths(values, 4 * batch_last.largest(variances), False)
    sizes = mixed(pairs.vectors, variances)
    if not route.has_rows:
        return tie_widths(values, sizes, False)
    # A solver with relative accuracy returns to the rows only for what the matrix has lost.
    from_rows = not route.stage.is_relative or values <= resolution_level(values.dtype) * sizes
    return tie_widths(values, sizes, from_rows)


def _finish(pairs: Spectrum, basis: Basis | None, route: Route, elements: int) -> Decomposition:
    """Fix the signs, make bad elements NaN and constant ones zero, and put the elements first."""
    columns, options = route.columns, route.options
    valid, idle = columns.valid, columns.idle
    axes = jnp.eye(options.k, len(columns.variances), dtype=pairs.vectors.dtype)[..., None]
    converged = valid & (pairs.converged | idle)
    if route.source.signs != "any":
        converged &= _is_in_range(pairs.values, columns)

    def or_nan(a: Array) -> Array:
        return jnp.where(valid, a, jnp.nan)

    assert columns.scaler.offset is not None
    residual = or_nan(jnp.where(idle, 0, pairs.residual))
    result = Decomposition(
        components=batch_last.stored(or_nan(jnp.where(idle, axes, orient(pairs.vectors)))),
        variances=or_nan(jnp.where(idle, 0, pairs.values)),
        total=or_nan(columns.total),
        unit=columns.unit,
        mean=or_nan(columns.scaler.shift + columns.scaler.offset),
        scale=or_nan(columns.deviations) if options.scale else None,
        n_samples=columns.n_samples,
        info=Info(converged=converged, steps=pairs.steps, residual=residual),
        basis=basis and basis._replace(values=jnp.where(idle, 0, basis.values)),
        tie_widths=_tie_widths(pairs, route) if options.tie_widths else None,
        log=None if pairs.log is None else or_nan(pairs.log),
    )
    batch = batch_last.to_first(result)
    return jax.tree.map(lambda a: jnp.broadcast_to(a, (elements, *a.shape[1:])), batch)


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
    scatter = source.measure(options.center, stage.blocking, diagonal_only, once=not stage.deflates)
    columns = describe(problem, scatter, options, stage.blocking)
    route = open_route(source, stage, columns, options)

    if stage.deflates:
        solved = deflate(route, problem)
        if source.signs == "unchecked":
            solved = _allowing_negatives(route, problem.start, solved)
        resolved = solved[0].converged
    else:
        solved, resolved = _in_one_round(route, problem.start)
    unresolved = ~resolved & ~columns.idle
    if scatter.misguessed is not None:
        unresolved |= scatter.misguessed
    answer = _finish(*solved, route, batch_size(problem))
    return answer, jnp.broadcast_to(unresolved, answer.total.shape)


def _given(problem: Problem, stage: Stage, options: Options) -> Covariance:
    """The covariances, for a kernel that does not read the rows."""
    source, blocking = problem.source, stage.blocking
    scatter = source.measure(options.center, blocking, diagonal_only=False, once=True)
    scatter = with_sizes(source, scatter, options, blocking)
    count, divisor = source.divisors(scatter.n_samples, options.ddof)
    matrix = scatter.matrix
    if source.signs != "any":
        matrix = jnp.where(np.eye(len(matrix), dtype=bool)[..., None], scatter.variances, matrix)
    matrix *= jnp.where(divisor > 0, count / divisor, jnp.nan)
    uneven = jnp.zeros_like(count) if scatter.misguessed is None else scatter.misguessed
    if source.signs == "unchecked":  # a diagonal that is no covariance's has been replaced
        uneven = (scatter.variances != batch_last.diagonal(scatter.matrix)).any(0)
    mean, unit = scatter.shift + scatter.offset, scaled_units(problem, scatter)
    upper = {at: matrix[at] for at in upper_triangle(len(matrix))}
    uneven = uneven.astype(count.dtype)
    moments = Covariance(scatter.n_samples, list(mean), list(unit), upper, uneven)
    return jax.tree.map(lambda a: jnp.broadcast_to(a, batch_size(problem)), moments)


def run_fused(problem: Problem, stage: Stage, fusion: Fusion, options: Options) -> Answer:
    """As `run_stage`."""
    source, (n, d) = problem.source, problem.source.sides
    task = Task(options, d, source.signs, has_rows=n is not None)
    backend = mosaic if fusion.implementation == "mosaic" else xla
    if fusion.reads_rows and isinstance(source, RowSource):
        return backend.run_on_rows(task, source)
    return backend.run_on_given(task, _given(problem, stage, options))
