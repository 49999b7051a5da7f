"""The forward computations on a stack. Neither is differentiable: see `_autodiff`."""

import functools

import jax
import numpy as np

from jaxpca._base import lanes
from jaxpca._base.control import enclosed
from jaxpca._base.numerics import real_dtype
from jaxpca._base.platforms import Platform, by_platform
from jaxpca._base.stacks import absorbs_vmap, count_members, in_tiles
from jaxpca._engine.finish import finish
from jaxpca._engine.plan import Plan, choose_plan
from jaxpca._engine.problem import Basis, Decomposition, Options, Problem
from jaxpca._engine.repair import Take, repair
from jaxpca._engine.routes import Solved, carefully, quickly, with_residual
from jaxpca._engine.sizes import Shape, choose_blocking, tile_size
from jaxpca._kernels.covariance.scatter import Scatter, recentred
from jaxpca._sources.rows import RowSource


def solve(options: Options, plan: Plan, problem: Problem) -> Decomposition:
    """One tile of members, from the source to the finished answer."""
    if plan.fast is None:
        return finish(carefully(problem, options, plan.careful), problem, options)
    solved, suspect, measured = quickly(problem, options, plan.fast)

    def redo(take: Take) -> Solved:
        if plan.careful.route != plan.fast.route:
            return with_residual(carefully(take(problem, 0), options, plan.careful))
        return carefully(take(problem, 0), options, plan.careful, take(measured, -1))

    return finish(repair(redo, solved, suspect, plan.group), problem, options)


def _array(shape: Shape, dtype: np.dtype | type, *axes: int) -> jax.Array:
    return jax.ShapeDtypeStruct((shape.members, *axes), dtype)  # type: ignore[return-value]


def _decomposition_like(shape: Shape, options: Options) -> Decomposition:
    own, real = (
        functools.partial(_array, shape, t) for t in (shape.dtype, real_dtype(shape.dtype))
    )
    k, d, size = options.k, shape.d, shape.size(options)
    return Decomposition(
        *(own(k, d), real(k), real(), real(), own(d), real(d) if options.scale else None, real()),
        *(_array(shape, bool), _array(shape, np.int32), real()),
        Basis(real(size), own(size, size)) if options.want_basis else None,
    )


def decompose(problem: Problem, options: Options) -> Decomposition:
    """The leading eigenpairs of each member's covariance."""

    @absorbs_vmap
    def on_stack(problem: Problem) -> Decomposition:
        shape = Shape.of(problem.source, count_members(problem))

        def on_platform(platform: Platform, problem: Problem) -> Decomposition:
            plan = choose_plan(shape, options, platform)
            tile = functools.partial(solve, options, plan)
            return enclosed(tile, problem) if plan.enclosed else in_tiles(tile, problem, plan.tile)

        return by_platform(on_platform, problem, _decomposition_like(shape, options))

    return on_stack(problem)


def measure_scatter(rows: RowSource, center: bool, diagonal_only: bool = False) -> Scatter:
    """Each member's mean and covariance, with the members first."""

    @absorbs_vmap
    def on_stack(rows: RowSource) -> Scatter:
        shape = Shape.of(rows, count_members(rows))

        def on_platform(platform: Platform, rows: RowSource) -> Scatter:
            blocking = choose_blocking(shape, platform, "covariance")

            def tile(rows: RowSource) -> Scatter:
                guess = rows.guess(center, blocking)
                return lanes.from_lanes(
                    recentred(lambda g: rows.scatter(g, center, blocking, diagonal_only), guess)
                )

            return in_tiles(tile, rows, tile_size(shape, platform, calls_library=False))

        d, real = shape.d, real_dtype(shape.dtype)
        mean, own = _array(shape, shape.dtype, d), _array(shape, real, d)
        matrix = None if diagonal_only else _array(shape, shape.dtype, d, d)
        like = Scatter(_array(shape, real), mean, mean, own, own, matrix)
        return by_platform(on_platform, rows, like)

    return on_stack(rows)
