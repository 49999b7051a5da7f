"""The forward computations on a stack. Neither is differentiable: see `_autodiff`."""

from functools import partial
from typing import Any

import jax
import numpy as np

from jaxpca._base import lanes
from jaxpca._base.floats import real_dtype
from jaxpca._base.platforms import Target, by_platform
from jaxpca._base.results import Info
from jaxpca._base.stacks import Picker, absorbs_vmap, count_members, in_tiles, pick
from jaxpca._engine.finish import finish
from jaxpca._engine.fused import at_once
from jaxpca._engine.plan import Plan, choose_plan
from jaxpca._engine.problem import Basis, Decomposition, Options, Problem
from jaxpca._engine.repair import repair
from jaxpca._engine.routes import Solved, with_residual
from jaxpca._engine.sizes import Shape, choose_blocking, tile_size
from jaxpca._engine.stages import carefully, quickly
from jaxpca._kernels.covariance.scatter import Scatter, recentred
from jaxpca._kernels.eigen.ascent import MAX_STEPS
from jaxpca._sources.rows import RowSource


def solve(options: Options, plan: Plan, read: Picker[Problem]) -> Decomposition:
    """One tile of members, from the source to the finished answer."""
    problem = read(None)

    def afresh(chosen: jax.Array | None) -> Decomposition:
        part = problem if chosen is None else read(chosen)
        return finish(carefully(part, options, plan.careful, None), part, options)

    if plan.fast is None:
        return afresh(None)
    if plan.fusion:
        return repair(afresh, *at_once(problem, options, plan.fast, plan.fusion), plan.group, 0)
    solved, suspect, measured = quickly(problem, options, plan.fast)

    def redo(chosen: jax.Array | None) -> Solved:
        same_route = plan.fast and plan.fast.route == plan.careful.route
        earlier = pick(measured, chosen, axis=-1) if same_route else None
        better = carefully(read(chosen), options, plan.careful, earlier)
        return with_residual(better) if solved.matrix is None else better

    return finish(repair(redo, solved, suspect, plan.group, -1), problem, options)


def _array(shape: Shape, dtype: Any, *axes: int) -> Any:
    return jax.ShapeDtypeStruct((shape.members, *axes), dtype)


def _run_plan(shape: Shape, options: Options, target: Target, problem: Problem) -> Any:
    plan = choose_plan(shape, options, target)
    return in_tiles(partial(solve, options, plan), problem, plan.tile)


@absorbs_vmap
def decompose(problem: Problem, options: Options) -> Decomposition:
    """The leading eigenpairs of each member's covariance."""
    shape = Shape.of(problem.source, count_members(problem))
    own, real = (partial(_array, shape, dtype) for dtype in (shape.dtype, real_dtype(shape.dtype)))
    k, d, size = options.k, shape.d, shape.size(options)
    info = Info(converged=_array(shape, bool), steps=_array(shape, np.int32), residual=real())
    basis = Basis(real(size), own(size, size)) if options.want_basis else None
    scale = real(d) if options.scale else None
    like = Decomposition(own(k, d), real(k), real(), real(), own(d), scale, real(), info, basis)
    like = like._replace(tie_widths=real(k) if options.differentiated else None)
    like = like._replace(
        log=real(k, 2, options.max_steps or MAX_STEPS) if options.history else None
    )
    return by_platform(partial(_run_plan, shape, options), problem, like)


@absorbs_vmap
def measure_scatter(rows: RowSource, center: bool) -> Scatter:
    """Each member's mean and covariance, with the members first."""
    shape = Shape.of(rows, count_members(rows))

    def on_platform(target: Target, rows: RowSource) -> Scatter:
        blocking = choose_blocking(shape, target.platform, "covariance")

        def tile(read: Picker[RowSource]) -> Scatter:
            step = partial(read(None).scatter, center, blocking, False)
            return lanes.from_lanes(recentred(step, read(None).guess(center, blocking)))

        return in_tiles(tile, rows, tile_size(shape, target.platform, calls_library=False))

    d, real = shape.d, real_dtype(shape.dtype)
    mean, own = _array(shape, shape.dtype, d), _array(shape, real, d)
    matrix = _array(shape, shape.dtype, d, d)
    like = Scatter(_array(shape, real), mean, mean, own, own, matrix)
    return by_platform(on_platform, rows, like)
