"""Fitting NumPy data. Python calls the stages one by one, and so compiles only those that run."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpca._api.arrays import ROW_HINT, inspect_values, require_finite
from jaxpca._api.fitting import Hints, as_result, fit_rows, pose
from jaxpca._api.moments import pack_moments
from jaxpca._base import lanes
from jaxpca._base.floats import two_sum
from jaxpca._base.platforms import Target
from jaxpca._base.program import program
from jaxpca._base.results import PER_COMPONENT, Moments, PCAResult
from jaxpca._base.stacks import from_stack
from jaxpca._engine.finish import finish
from jaxpca._engine.plan import Plan, Stage, choose_plan
from jaxpca._engine.problem import Options, Problem
from jaxpca._engine.routes import Solved
from jaxpca._engine.sizes import VECTOR, Shape
from jaxpca._engine.stages import carefully, measure, quickly
from jaxpca._host.rows import HostRows
from jaxpca._host.tiles import round_up
from jaxpca._kernels import floors
from jaxpca._kernels.covariance.blocks import Blocking
from jaxpca._kernels.eigen.solver import Spectrum
from jaxpca._sources.measured import MeasuredSource
from jaxpca._sources.rows import RowSource

_NO_PASS = Blocking(False, 0, 0, 0)  # a summary has no rows, whose number would recompile a stage


def _conclude(solved: Solved, problem: Problem, k: Array, options: Options) -> PCAResult:
    """With zeros after the first `k` components, so that the residual is theirs alone."""
    spectrum, kept = solved.spectrum, jnp.arange(options.k)[:, None] < k
    values, vectors = spectrum.values, jnp.where(kept[:, None], spectrum.vectors, 0)
    spectrum = spectrum._replace(values=jnp.where(kept, values, 0), vectors=vectors)
    answer = finish(solved._replace(spectrum=spectrum), problem, options)
    return from_stack(as_result(answer, problem, options))


@program
def _quickly(
    summary: MeasuredSource, hints: Hints, k: Array, *, options: Options, stage: Stage
) -> Any:
    with jax.disable_jit():
        problem = pose(summary, hints, options)
        return _conclude(quickly(problem, options, stage)[0], problem, k, options)


@program
def _find_pairs(
    summary: MeasuredSource, hints: Hints, *, options: Options, stage: Stage
) -> tuple[Spectrum, Any]:
    with jax.disable_jit():
        solved = carefully(pose(summary, hints, options), options, stage, None)
        for_rows = solved.spectrum.vectors, solved.columns.frame
        return solved.spectrum, from_stack(lanes.from_lanes(for_rows))


@program
def _carefully(
    summary: MeasuredSource, hints: Hints, k: Array, pairs: Any, *, options: Options, stage: Stage
) -> PCAResult:
    with jax.disable_jit():
        problem = pose(summary, hints, options)
        guess = problem.source.guess(options.center, stage.blocking)
        measured = measure(problem, options, stage, guess)[0]._replace(pairs=pairs)
        return _conclude(carefully(problem, options, stage, (guess, measured)), problem, k, options)


def _plan(rows: HostRows, shape: Shape, options: Options, spare: int) -> tuple[Plan, Options]:
    """A direct solver is asked for `spare` components, so that one program serves many `k`."""
    target = Target(rows.platform, exported=False)
    plan = choose_plan(shape, options, target)
    if options.warm or (plan.fast or plan.careful).solver.iterative:
        return plan, options
    options = options._replace(k=spare)
    return choose_plan(shape, options, target), options


def _needs_repair(model: PCAResult, suspect: Any, rows: HostRows) -> bool:
    """Bad values raise here, before a repair is compiled for them."""
    if suspect and not np.isfinite(model.total_variance):
        require_finite("x", rows.x, rows.weights, ROW_HINT)
    return bool(suspect)


def _whole(rows: HostRows, hints: Hints, options: Options, skip_fast: bool) -> PCAResult:
    """For the routes that hold all rows at once, or read them again and again."""
    (n, d), k = rows.x.shape, options.k
    length, spare = max(rows.tiles.length, d) if n <= rows.tiles.length else round_up(n, True), d
    if rows.shape.size(options) < d:  # padding must leave it wide
        length, spare = min(round_up(max(n, VECTOR), fine=n > 64), d - 1), round_up(max(k, VECTOR))
        spare = spare if spare < n else length
    plan, options = _plan(rows, rows.shape._replace(n=length, on_host=False), options, spare)
    padded = rows.tiles._replace(length=length).first()
    if plan.fast and not skip_fast:
        model = fit_rows(padded, hints, options=options._replace(only="fast"))
        if not _needs_repair(model, np.asarray(model.info.steps) < 0, rows):
            return model
    return fit_rows(padded, hints, options=options._replace(only="careful"))


def _solve(rows: HostRows, hints: Hints, options: Options) -> PCAResult:
    k, d = np.int32(options.k), rows.shape.d
    plan, asked = _plan(rows, rows.shape, options, d)
    fast, careful = plan.fast, plan.careful._replace(blocking=_NO_PASS)
    first = fast or careful
    if first.route != "covariance" or first.by_qr:
        return _whole(rows, hints, options, skip_fast=False)
    if not first.solver.iterative:
        hints = hints._replace(key=None, tol=None)  # a key would only be compiled for nothing
    summary = rows.summary(options.scale)
    if fast:
        model = _quickly(summary, hints, k, options=asked, stage=fast._replace(blocking=_NO_PASS))
        shares, converged = jax.tree.map(
            np.asarray, (model.explained_variance_ratio, model.info.converged)
        )
        suspect = floors.is_tiny(shares)[k - 1] or (fast.provisional and not converged)
        if not _needs_repair(model, suspect, rows):
            return model
    if careful.on_rows:
        return _whole(rows, hints, options, skip_fast=True)
    pairs = None
    if careful.solver.relative:  # the matrix has lost digits that the rows still have
        spare = min(round_up(max(options.k, lanes.SHORT)), d)
        asked = options if options.warm or careful.solver.iterative else options._replace(k=spare)
        pairs, (vectors, frame) = _find_pairs(summary, hints, options=asked, stage=careful)
        pairs = pairs._replace(values=rows.remeasured(vectors, frame)[:, None])
    return _carefully(summary, hints, k, pairs, options=asked, stage=careful)


def fit_host(rows: HostRows, hints: Hints, options: Options) -> PCAResult:
    """Some of its fields may be in NumPy. `rows` are searched for faults only if it shows one."""
    model = _solve(rows, hints, options)
    inspect_values(
        "x", RowSource(rows.x, rows.weights), np.isfinite(model.total_variance), ROW_HINT
    )
    if len(model.components) == options.k:
        return model
    leading: dict[str, Any] = {
        name: np.asarray(getattr(model, name))[: options.k].copy() for name in PER_COMPONENT
    }
    return dataclasses.replace(model, **leading)


def on_device(model: PCAResult) -> PCAResult:
    fields = {name: a for name, a in vars(model).items() if isinstance(a, np.ndarray)}
    return dataclasses.replace(model, **jax.device_put(fields))


def moments_of(rows: HostRows) -> Moments:
    """In NumPy. After a fit by the covariance route, the rows are not read again."""
    count, shift, offset, unit, _, matrix = jax.tree.map(np.array, rows.scatter)
    with np.errstate(all="ignore"):
        mean = two_sum(shift, offset)
    return pack_moments((count, np.zeros_like(count)), mean, unit, (matrix, np.zeros_like(matrix)))
