"""Principal components as the maximisers of projected variance."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from jaxpca import _arguments as check
from jaxpca import _lanes as lanes
from jaxpca._blocks import working_rows
from jaxpca._columns import describe
from jaxpca._core import Start, as_options, as_question, final_components, info_of, pose
from jaxpca._decompose import conclude, task_of
from jaxpca._derivatives import decomposition_tangent, zero_tangent
from jaxpca._inputs import as_rows
from jaxpca._numerics import abs2, divide, matmul, noise, real_dtype, standard_promotion
from jaxpca._platforms import by_platform
from jaxpca._problem import Decomposition, Options, Problem, Rows
from jaxpca._results import AscentResult, History
from jaxpca._routes import Answer
from jaxpca._select import ascent_forms_covariance, choose_blocking
from jaxpca._sharding import automatic
from jaxpca._solvers.sphere import ascend
from jaxpca._spectrum import Eigen, natural_sizes, noise_level, residual_norms
from jaxpca._stacks import from_stack

# The length of the random direction added to a given start. It must be large enough that a missed
# direction, which gets about 1/√d of it, keeps the residual above the tolerance.
_JOLT = 0.5
_MAX_STEPS = 5000


class Method(NamedTuple):
    name: str
    history: bool


def _starts(problem: Problem, k: int, like: Array) -> Array:
    random = noise(problem.seed[0], 0, (k, len(like)), like.dtype)
    if problem.init is None:
        return random
    init = problem.init[0]
    random /= jnp.linalg.norm(random, axis=1, keepdims=True)
    return divide(init, jnp.linalg.norm(init, axis=1, keepdims=True)) + _JOLT * random


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
@standard_promotion
def _climb(
    problem: Problem, step_size: Array | None, options: Options, method: Method
) -> tuple[Decomposition, History | None]:
    rows, task = problem.source, task_of(problem.source, 1)
    assert isinstance(rows, Rows)
    formed = ascent_forms_covariance(task, options.k)
    columns, matrix = by_platform(
        functools.partial(choose_blocking, task),
        lambda blocking, rows: describe(rows, options, blocking, diagonal_only=not formed),
        rows,
    )
    total, idle = columns.total[0], columns.idle[0]
    if formed:
        covariance = jnp.where(idle, 0, matrix[..., 0] / total)
    else:
        frame = from_stack(lanes.from_lanes(columns.frame))
        frame = frame._replace(gain=frame.gain / jnp.sqrt(total))
        y = jnp.where(idle, 0, working_rows(from_stack(rows), frame))

    def objective(u: Array) -> Array:
        """The share of the total variance that lies along `u`."""
        if formed:
            return (matmul(u, covariance) * u.conj()).real.sum()
        return abs2(matmul(y, u.conj())).sum()

    default_tol = 1e-5 if real_dtype(task.dtype) == jnp.float32 else 1e-10
    tol = jnp.asarray(default_tol, total.dtype) if problem.tol is None else problem.tol[0]
    tops, steps, log = ascend(
        objective,
        jnp.where(idle, 0, columns.variances[:, 0] / total),
        _starts(problem, options.k, columns.frame.shift[:, 0]),
        method=method.name,
        step_size=step_size,
        tol=tol,
        max_steps=options.max_steps or _MAX_STEPS,
        record=method.history,
    )

    values, vectors = tops.value[:, None] * total, tops.u[..., None]
    residual = residual_norms(tops.gradient[..., None] * total / 2, values, vectors).max(0)
    natural, level = natural_sizes(vectors, columns.variances), noise_level(task.dtype)
    floor = level * jnp.clip(natural, 4 * level * values.max(), values.max())
    values, vectors = lanes.falling(jnp.where(values > floor, values, 0), vectors, options.k)
    eigen = Eigen(values, vectors, residual, steps.max()[None], residual <= tol)
    answer = conclude(Answer(columns, eigen, None), problem, options)
    if log is None:
        return answer, None
    objectives = log[:, 0] * answer.total * answer.unit * answer.unit
    return answer, History(
        objective=objectives, residual=jnp.where(columns.valid, log[:, 1], jnp.nan)
    )


@_climb.defjvp
@standard_promotion
def _climb_jvp(options: Options, method: Method, primals: tuple, tangents: tuple) -> tuple:
    answer, history = _climb(*primals, options, method)
    tangent = decomposition_tangent(options, primals[0].source, tangents[0].source, answer)
    return (answer, history), (tangent, zero_tangent(history))


@functools.partial(jax.jit, static_argnames=("options", "method"))
@standard_promotion
def _maximize(
    rows: Rows, step_size: Array | None, start: Start, options: Options, method: Method
) -> AscentResult:
    def run(rows: Rows, step_size: Array | None, start: Start) -> AscentResult:
        problem = pose(rows, start, options)
        step_size = None if step_size is None else jnp.asarray(step_size, real_dtype(rows.dtype))
        answer, history = _climb(problem, step_size, options, method)
        return AscentResult(
            components=final_components(answer, problem)[0],
            explained_variance=answer.variances[0] * answer.unit * answer.unit,
            explained_variance_ratio=divide(answer.variances[0], answer.total),
            info=from_stack(info_of(answer)),
            history=history,
        )

    return automatic(run, PartitionSpec(), rows, step_size, start)


def maximize_variance(
    x: Any,
    /,
    n_components: int = 1,
    *,
    method: str = "conjugate",
    step_size: float | Array | None = None,
    init: Any = None,
    key: Array | None = None,
    tol: float | Array | None = None,
    max_steps: int | None = None,
    history: bool = False,
    center: bool = True,
    weights: Any = None,
    ddof: float = 1,
) -> AscentResult:
    """Find principal components by gradient ascent on the unit sphere, with no eigensolver.

    Each component maximises the projected variance orthogonally to the earlier ones.

    Parameters
    ----------
    x : (n, d) array
    n_components : int
    method : {"conjugate", "gradient"}
        Conjugate directions with an exact line search, or plain steepest ascent.
    step_size : float, optional
        For "gradient": multiplies the gradient divided by the total variance. The default adapts
        to the objective and never lowers it.
    init : (k, d) array, optional
        Where to start. A random direction is mixed in, so that a start on a lesser eigenvector is
        not taken for the maximum. Each component points the way its row does.
    key : JAX key, optional
        For the random directions. The default is one fixed key.
    tol : float, optional
        The bound on `info.residual`. The default is 1e-5 in float32 and 1e-10 in float64.
    max_steps : int, optional
        For each component. The default is 5000.
    history : bool
        Record the objective and the residual at every step.
    center, weights, ddof
        As for `fit`.

    Returns
    -------
    AscentResult

    Examples
    --------
    >>> ascent = jaxpca.maximize_variance(x, 2)
    >>> np.allclose(ascent.components, jaxpca.fit(x, 2).components, atol=1e-3)
    True
    """
    how = Method(
        check.choice("method", method, ("conjugate", "gradient")), check.flag("history", history)
    )
    step_size = check.number("step_size", step_size, positive=True)
    if step_size is not None and method == "conjugate":
        raise ValueError(
            'step_size needs method="gradient": "conjugate" searches its line exactly.'
        )
    options = as_options("topk", center, False, ddof, max_steps)
    rows = as_rows(x, weights, options.ddof)
    start, options = as_question(rows.x.shape, n_components, options, init, key, tol)
    return _maximize(rows, step_size, start, options, how)
