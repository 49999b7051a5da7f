"""The forward computations on a batch. Neither is differentiable: see `_autodiff`."""

from functools import partial
from typing import Any

import jax
from jax.custom_batching import sequential_vmap

from jaxpca._base import batch_last
from jaxpca._base.batches import absorbs_vmap, batch_size, in_tiles, pick
from jaxpca._base.floats import real_dtype
from jaxpca._base.platforms import Target, by_platform
from jaxpca._base.program import replicated, spread
from jaxpca._data.dense import RowSource
from jaxpca._data.groups import GroupSource
from jaxpca._data.problem import Decomposition, Options, Problem, Scatter, answer_like
from jaxpca._engine.entries import solve_by_entries
from jaxpca._engine.fallback import redo_unresolved
from jaxpca._engine.plan import choose_plan
from jaxpca._engine.sizes import VECTOR, Shape, choose_blocking, tile_size
from jaxpca._engine.stage import run_fused, run_stage


def _laid_out(source: Any, is_wide: bool) -> Any:
    """With one table split along the sums of its matrix, so that each device adds up a part."""
    if type(source) is not RowSource or batch_size(source) > 1:
        return source
    return source._replace(x=spread(source.x, 2 if is_wide else 1))


def _follow_plan(shape: Shape, options: Options, target: Target, problem: Problem) -> Decomposition:
    plan = choose_plan(shape, options, target)
    fallback = plan.fallback
    if plan.first.route != "matrix-free":
        problem = problem._replace(source=_laid_out(problem.source, plan.first.size < shape.d))

    def first_stage(tile: Problem) -> tuple[Decomposition, jax.Array]:
        if plan.fusion:
            return run_fused(tile, plan.first, plan.fusion, options)
        return run_stage(tile, plan.first, options)

    answer, unresolved = in_tiles(first_stage, problem, plan.tile)
    if plan.first.route == "covariance" and shape.elements == 1:
        answer = jax.tree.map(replicated, answer)  # or what uses it would split its small steps
    if fallback is None:
        return answer

    def redo(chosen: jax.Array | None) -> Decomposition:
        return run_stage(pick(problem, chosen), fallback, options)[0]

    return redo_unresolved(redo, answer, unresolved, plan.group)


def _by_length(shape: Shape, options: Options, target: Target, problem: Problem) -> Decomposition:
    """Wide groups are padded to a usual length, and then the longer ones are solved again."""
    groups: Any = problem.source
    n, d = groups.sides
    usual = min(shape.usual_length(options), n)
    if not shape.is_wide_at(usual):
        return _follow_plan(shape, options, target, problem)

    def padded(length: int, part: Any) -> Decomposition:
        own = shape._replace(elements=batch_size(part), n=length, grouped=False)
        return _follow_plan(own, options, target, part._replace(source=part.source.padded(length)))

    def redo(chosen: jax.Array | None) -> Decomposition:
        part = pick(problem, chosen)
        if shape.is_wide_at(n):
            return padded(n, part)
        return _follow_plan(shape._replace(elements=batch_size(part), n=d), options, target, part)

    # Padding doubles the rows, so a quarter of the groups at a time hold half of the table.
    answer = in_tiles(partial(padded, usual), problem, -(-shape.elements // 4))
    if usual == n:
        return answer
    group = min(max(n // (8 * d), 1), VECTOR)
    return redo_unresolved(redo, answer, groups.x.counted > usual, group)


def _for_each(shape: Shape, like: Any) -> Any:
    return jax.tree.map(lambda a: a.update(shape=(shape.elements, *a.shape)), like)


def _decompose(problem: Problem, options: Options) -> Decomposition:
    shape = Shape.of(problem)
    follow = _by_length if shape.grouped else _follow_plan
    if options.by_entries:
        follow = partial(solve_by_entries, follow)
    like = answer_like(options, shape.d, shape.size(options), shape.dtype)
    return by_platform(partial(follow, shape, options), problem, _for_each(shape, like))


def decompose(problem: Problem, options: Options) -> Decomposition:
    """The leading eigenpairs of each element's covariance."""
    if isinstance(problem.source, GroupSource):  # a larger batch would copy the table for each
        return sequential_vmap(partial(_decompose, options=options))(problem)
    return absorbs_vmap(_decompose)(problem, options)


@absorbs_vmap
def measure_scatter(rows: RowSource, center: bool) -> Scatter:
    """Each element's mean and covariance, with the elements first."""
    shape = Shape.of_source(rows)

    def on_platform(target: Target, rows: RowSource) -> Scatter:
        blocking = choose_blocking(shape, target.platform, "covariance")
        rows = _laid_out(rows, is_wide=False)

        def measure(tile: RowSource) -> Scatter:
            return batch_last.to_first(tile.measure(center, blocking, diagonal_only=False))

        return in_tiles(measure, rows, tile_size(shape, target.platform, calls_library=False))

    array: Any = jax.ShapeDtypeStruct
    d, real = shape.d, real_dtype(shape.dtype)
    mean, own = array((d,), shape.dtype), array((d,), real)
    like = Scatter(array((), real), mean, mean, own, own, array((d, d), shape.dtype))
    return by_platform(on_platform, rows, _for_each(shape, like))
