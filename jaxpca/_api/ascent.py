"""Principal components as the maximisers of projected variance."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxpca._api import arguments as check
from jaxpca._api.arrays import as_rows
from jaxpca._api.fitting import Hints, as_hints, as_options, final_components, pose
from jaxpca._autodiff.eigenpairs import decomposition_tangent, zero_tangent
from jaxpca._base.floats import real_dtype, standard_promotion
from jaxpca._base.program import program
from jaxpca._base.results import AscentResult
from jaxpca._base.stacks import from_stack
from jaxpca._engine.ascent import climb
from jaxpca._engine.problem import Options
from jaxpca._sources.rows import RowSource

_climb = jax.custom_jvp(standard_promotion()(climb), nondiff_argnums=(2, 3))


@_climb.defjvp
@standard_promotion()
def _climb_jvp(options: Options, record: bool, primals: tuple, tangents: tuple) -> tuple:
    answer, history = _climb(*primals, options, record)
    tangent = decomposition_tangent(options, primals[0].source, tangents[0].source, answer)
    return (answer, history), (tangent, zero_tangent(history))


@program
def _maximize(
    rows: RowSource, step_size: Array | None, hints: Hints, *, options: Options, record: bool
) -> AscentResult:
    problem = pose(rows, hints, options)
    step_size = None if step_size is None else jnp.asarray(step_size, real_dtype(rows.dtype))
    answer, history = _climb(problem, step_size, options, record)
    return AscentResult(
        components=final_components(answer, problem)[0],
        explained_variance=answer.variances[0] * answer.unit * answer.unit,
        explained_variance_ratio=answer.shares[0],
        info=from_stack(answer.info),
        history=history,
    )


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

    Examples
    --------
    >>> ascent = jaxpca.maximize_variance(x, 2)
    >>> np.allclose(ascent.components, jaxpca.fit(x, 2).components, atol=1e-3)
    True
    """
    check.choice("method", method, ("conjugate", "gradient"))
    step_size = check.number("step_size", step_size, positive=True)
    if step_size is not None and method == "conjugate":
        raise ValueError('step_size needs method="gradient": "conjugate" finds the best step.')
    options = as_options("auto", center, False, ddof, max_steps)._replace(solver=method)
    rows = as_rows(x, weights, options.ddof)
    hints, options = as_hints(rows.x.shape, n_components, options, init, key, tol)
    return _maximize(rows, step_size, hints, options=options, record=check.flag("history", history))
