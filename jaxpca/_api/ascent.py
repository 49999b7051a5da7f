"""Principal components as the maximisers of projected variance."""

from typing import Any

import numpy as np
from jax import Array

from jaxpca._base.floats import working_dtype
from jaxpca._base.host import on_host
from jaxpca._base.noise import noise_level
from jaxpca._base.results import AscentResult
from jaxpca._impl.ascent import climb, take_step
from jaxpca._impl.options import as_hints, as_options
from jaxpca._input import arguments as check
from jaxpca._input.arrays import as_directions, require_finite
from jaxpca._input.device import checked_rows
from jaxpca._input.table import as_data_set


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
    scale: Any = False,
    weights: Any = None,
    ddof: float = 1,
) -> AscentResult:
    """Find principal components by gradient ascent on the unit sphere, with no eigensolver.

    Each component maximises the projected variance orthogonally to the earlier ones, and climbs
    until its gradient is small beside its own variance. `fit(x, k, solver="ascent")` is the same
    climb, and returns a whole model.

    Parameters
    ----------
    x : (n, d) array
    n_components : int
    method : {"conjugate", "gradient"}
        "conjugate" takes conjugate directions with an exact line search, and "gradient" is plain
        steepest ascent.
    step_size : float, optional
        With "gradient", a step is `step_size * gradient / rest`, where `rest` is the variance that
        the earlier components leave. By default the size adapts, so that no step lowers the
        objective.
    init : (k, d) array, optional
        The directions to start from. A random direction is mixed in, so that a start on a lesser
        eigenvector is not taken for the maximum. Each component points the way that its row does.
    key : JAX key, optional
        It seeds the random directions. The default is one fixed key.
    tol : float, optional
        The bound on `info.residual`. The default is 1e-5 in float32 and 1e-10 in float64, and
        `info.converged` then also means that each variance is within 1% of itself, wherever `fit`
        promises that.
    max_steps : int, optional
        The most steps for each component. The default is 5000.
    history : bool
        Whether to record the objective and the residual at every step.
    center, scale, weights, ddof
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
    options = as_options("ascent", center, scale, ddof, max_steps)
    options = options._replace(method=method, history=check.flag("history", history))
    table = as_data_set(x, weights, options.ddof)
    shape, names = table.x.shape, table.names
    hints, options = as_hints(shape, n_components, options, init, key, tol, scale, names)
    rows = checked_rows(table, options.center, options.scale)
    return climb(rows, step_size, hints, options=options)


def ascent_step(
    directions: Any,
    x: Any,
    /,
    step_size: float | Array,
    *,
    center: bool = True,
    weights: Any = None,
    ddof: float = 1,
) -> Array:
    """One step up the projected variance of these rows, for minibatches and loops of your own.

    Each direction moves along its gradient, less the parts along itself and the earlier directions.
    Gram-Schmidt then makes them orthonormal again. Over minibatches, with a step size that falls,
    they tend to the principal components in order.

    Parameters
    ----------
    directions : (d,) or (k, d) array
        They must be linearly independent, as random ones are. They are first made orthonormal.
    x : (n, d) array
    step_size : float
        A direction moves by `step_size * gradient / rest`, where `rest` is the variance of `x` that
        the earlier directions leave. For the first, that is the total variance. It may be traced.
    center, weights, ddof
        As for `fit`. The mean is that of these rows.

    Returns
    -------
    array of the shape of `directions`
        The rows are orthonormal. They are all NaN if a JAX array held bad values.

    Examples
    --------
    >>> u = np.eye(2, 4)
    >>> for _ in range(300):
    ...     u = jaxpca.ascent_step(u, x, 1.0)
    >>> bool(jaxpca.verify(u, x).ok)
    True
    """
    ddof, center = check.static_number("ddof", ddof), check.flag("center", center)
    table = as_data_set(x, weights, ddof)
    directions = as_directions(directions, table.x.shape[1], table.names, orthonormal=True)
    require_finite("directions", directions)
    if on_host(directions):
        lines = np.atleast_2d(directions).astype(complex)
        lines /= np.maximum(abs(lines).max(-1, keepdims=True), np.finfo(float).tiny)
        if np.linalg.matrix_rank(lines, noise_level(working_dtype(directions.dtype))) < len(lines):
            raise ValueError("directions must be linearly independent. Start from random ones.")
    if step_size is None:
        raise TypeError("step_size must be a number, got None.")
    size = check.number("step_size", step_size)
    return take_step(directions, checked_rows(table, center), size, center=center, ddof=ddof)
