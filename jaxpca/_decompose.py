"""The forward computations on a stack: choose a plan, run it chunk by chunk, and tidy up."""

import functools

import jax
import jax.numpy as jnp

from jaxpca import _lanes as lanes
from jaxpca._control import enclosed
from jaxpca._platforms import by_platform
from jaxpca._problem import (
    Blocking,
    Decomposition,
    Options,
    Plan,
    Problem,
    Rows,
    Source,
    shape_of,
)
from jaxpca._routes import ROUTES, Answer
from jaxpca._scatter import Scatter, scatter
from jaxpca._select import Task, choose_blocking, choose_plan
from jaxpca._sharding import is_sharded
from jaxpca._signs import orient
from jaxpca._stacks import absorbs_vmap, count_members, in_chunks


def task_of(source: Source, members: int) -> Task:
    return Task(members, *shape_of(source), source.dtype, is_sharded(source))


def conclude(answer: Answer, problem: Problem, options: Options) -> Decomposition:
    """Fix the signs, make bad members NaN and constant ones zero, and put the members first."""
    columns, eigen, basis = answer
    valid, idle = columns.valid, columns.idle
    unweighted = isinstance(problem.source, Rows) and problem.source.weights is None

    def or_nan(a: jax.Array) -> jax.Array:
        return jnp.where(valid, a, jnp.nan)

    assert columns.frame.offset is not None
    result = Decomposition(
        components=lanes.stored(or_nan(orient(eigen.vectors))),
        variances=or_nan(jnp.where(idle, 0, eigen.values)),
        total=or_nan(columns.total),
        unit=columns.unit,
        mean=or_nan(columns.frame.shift + columns.frame.offset),
        scale=or_nan(columns.scale) if options.scale else None,
        n_samples=None if unweighted else columns.n_samples,
        converged=valid & (eigen.converged | idle),
        steps=eigen.steps,
        residual=or_nan(jnp.where(idle, 0, eigen.residual)),
        basis=basis and basis._replace(values=jnp.where(idle, 0, basis.values)),
    )
    members = count_members(problem)
    return jax.tree.map(
        lambda a: jnp.broadcast_to(a, (members, *a.shape[1:])), lanes.from_lanes(result)
    )


def decompose(problem: Problem, options: Options) -> Decomposition:
    """The leading eigenpairs of each member's covariance. Not differentiable."""

    def run(plan: Plan, problem: Problem) -> Decomposition:
        def chunk(part: Problem) -> Decomposition:
            return conclude(ROUTES[plan.route](part, options, plan), part, options)

        if plan.enclosed:
            return enclosed(lambda: chunk(problem))
        return in_chunks(chunk, problem, plan.chunk)

    @absorbs_vmap
    def solve(problem: Problem) -> Decomposition:
        task = task_of(problem.source, count_members(problem))
        return by_platform(functools.partial(choose_plan, task, options), run, problem)

    return solve(problem)


def measure(rows: Rows, center: bool) -> Scatter:
    """Each member's moments, with the members first. Not differentiable."""

    def run(blocking: Blocking, rows: Rows) -> Scatter:
        return lanes.from_lanes(scatter(rows, center, blocking))

    @absorbs_vmap
    def solve(rows: Rows) -> Scatter:
        task = task_of(rows, count_members(rows))
        return by_platform(functools.partial(choose_blocking, task), run, rows)

    return solve(rows)
