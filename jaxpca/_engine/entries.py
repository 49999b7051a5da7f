"""Holding each eigenvalue of a given matrix to the entries that its vector mixes.

A solver errs by ε of the largest eigenvalue, which in a stiff or graded matrix swamps the small
ones. The residuals show where that has happened, and those elements are solved again in 64 bits.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxpca._base import batch_last, noise
from jaxpca._base.batches import in_tiles, pick
from jaxpca._base.floats import allowing_64_bits, wide_dtype
from jaxpca._base.platforms import Target, has_float64
from jaxpca._data.matrices import OperatorSource
from jaxpca._data.problem import Decomposition, Options, Problem
from jaxpca._engine.fallback import redo_unresolved
from jaxpca._engine.plan import choose_plan
from jaxpca._engine.sizes import VECTOR, Shape, group_size
from jaxpca._solvers.solver import Dense, Implicit

Solve = Callable[[Shape, Options, Target, Problem], Decomposition]


def _judged(source: Any, answer: Decomposition) -> tuple[Array, Array]:
    """Which values `(k, batch)` are right, and the size of the entries that each vector mixes."""
    operator: Dense | Implicit
    if isinstance(source, OperatorSource):
        operator = Implicit(source.multiply, source.zeros)
    else:
        operator = Dense(batch_last.from_first(source.matrix))
    vectors = batch_last.from_first(answer.components)
    values = batch_last.from_first(answer.variances) * answer.unit * answer.unit
    residuals = operator.times(vectors) - values[:, None] * vectors
    bounds = abs(jax.tree.map(abs, operator).times(abs(vectors)))
    return noise.judge_eigenvalues(*(a.swapaxes(0, 1) for a in (vectors, residuals, bounds)))


def _least_entry(source: Any) -> Array:
    """Of those that are not 0. The source's first field is a matrix, or holds a sparse one."""
    leaves = [a.reshape(len(a), -1) for a in jax.tree.leaves(source[0]) if a.dtype.kind in "fc"]
    entries = abs(jnp.concatenate(leaves, 1))
    return entries.min(1, where=entries > 0, initial=jnp.inf)


def _widened(a: Array) -> Array:
    return a.astype(wide_dtype(a.dtype)) if a.dtype.kind in "fc" else a


def _in_64_bits(
    solve: Solve, options: Options, target: Target, problem: Problem, like: Decomposition
) -> Decomposition:
    problem = jax.tree.map(_widened, problem)
    answer = solve(Shape.of(problem), options, target, problem)
    # A value that underflows in the answer is not right.
    variances = answer.variances.astype(like.variances.dtype)
    is_right, sizes = _judged(problem.source, answer._replace(variances=_widened(variances)))
    is_null = ~is_right & noise.mixes_nothing(sizes, _least_entry(problem.source))
    info = dataclasses.replace(answer.info, converged=(is_right | is_null).all(0))
    answer = answer._replace(variances=jnp.where(is_null.T, 0, variances), info=info)
    if options.tie_widths:  # the derivative has only the digits of the answer
        sizes = (sizes / answer.unit / answer.unit).T.astype(variances.dtype)
        answer = answer._replace(tie_widths=noise.tie_widths(abs(variances), 4 * sizes, False))
    return jax.tree.map(lambda a, old: a.astype(old.dtype), answer, like)


def solve_by_entries(
    solve: Solve, shape: Shape, options: Options, target: Target, problem: Problem
) -> Decomposition:
    """The answer of `solve`, which has converged only where it is right by its entries."""
    answer, plan = solve(shape, options, target, problem), choose_plan(shape, options, target)
    is_iterative = plan.first.solver.iterative
    if is_iterative and problem.start.tol is not None:  # which takes the place of this standard
        return answer

    def are_right(tile: tuple) -> Array:
        return ~batch_last.any_of(~_judged(*tile)[0])

    missed = answer.info.converged & ~in_tiles(are_right, (problem.source, answer), plan.tile)
    if not has_float64(target.platform):
        info = dataclasses.replace(answer.info, converged=answer.info.converged & ~missed)
        return answer._replace(info=info)
    # The library's solver compiles soonest, and few elements need it.
    again = options if is_iterative else options._replace(solver="eigh", implementation="xla")

    def redo(chosen: Array | None) -> Decomposition:
        return _in_64_bits(solve, again, target, pick(problem, chosen), answer)

    group = group_size(shape, plan.tile, one_by_one=target.platform == "cpu" and shape.d > VECTOR)
    with allowing_64_bits():
        return redo_unresolved(redo, answer, missed, group)
