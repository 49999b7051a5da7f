"""The programs of the ascent: the whole climb, and one step."""

import jax.numpy as jnp
from jax import Array, lax

from jaxpca._autodiff.eigenpairs import leading_pairs
from jaxpca._base.batches import from_batch
from jaxpca._base.directions import are_independent, outside
from jaxpca._base.floats import power_of_two, real_dtype, working_dtype
from jaxpca._base.numerics import abs2, adjoint, divide, matmul
from jaxpca._base.program import program
from jaxpca._base.results import AscentResult, History
from jaxpca._data.dense import RowSource
from jaxpca._data.plain import deviations
from jaxpca._engine.problem import Options
from jaxpca._impl.fitting import as_result, pose
from jaxpca._impl.options import Hints
from jaxpca._solvers import sphere


@program
def climb(
    rows: RowSource, step_size: Array | None, hints: Hints, *, options: Options
) -> AscentResult:
    problem = pose(rows, hints, options)
    if step_size is not None:
        step_size = jnp.full(1, step_size, real_dtype(rows.dtype))
        problem = problem._replace(start=problem.start._replace(step_size=step_size))
    answer = leading_pairs(problem, options)
    model, history = from_batch(as_result(answer, problem, options)), None
    if answer.log is not None:
        variances, residuals = answer.log[0].swapaxes(0, 1)
        history = History(objective=variances * answer.unit * answer.unit, residual=residuals)
    return AscentResult(
        components=model.components,
        explained_variance=model.explained_variance,
        explained_variance_ratio=model.explained_variance_ratio,
        info=model.info,
        history=history,
        scale=model.scale if options.scale or hints.scale is not None else None,
    )


@program
def take_step(
    directions: Array, rows: RowSource, size: Array, *, center: bool, ddof: float
) -> Array:
    data = deviations(rows.guarded(ddof), center)
    unit = power_of_two(abs(data.counted).max())
    y, shares = data.y / unit, data.shares(ddof)

    def objective(u: Array) -> Array:
        return (shares * abs2(matmul(y, adjoint(u)))).sum()

    given = jnp.atleast_2d(directions).astype(working_dtype(directions.dtype, rows.dtype))
    u = sphere.retract(given / power_of_two(abs(given).max(-1, keepdims=True)))
    size = jnp.where(size >= 0, size, jnp.nan).astype(unit.dtype)
    # The variance that the earlier directions leave. A difference from the total would cancel.
    along = (shares * abs2(matmul(y, adjoint(u)))).sum(0)
    left = lax.cumsum(along, reverse=True) + (shares * abs2(outside(y, u))).sum()
    moved = sphere.retract(u + size * divide(sphere.visit(objective, u).slope, left[:, None]))
    sound = jnp.isfinite(moved).all() & are_independent(given, u).all()
    return jnp.where(sound, moved, jnp.nan).reshape(directions.shape)
