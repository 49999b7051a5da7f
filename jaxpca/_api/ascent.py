"""Principal components as the maximisers of projected variance, and steps that climb to them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpca._autodiff.eigenpairs import leading_pairs
from jaxpca._base.batches import from_batch
from jaxpca._base.directions import are_independent, orthonormalise_at_once, outside, unit_rows
from jaxpca._base.floats import cast, near_one, power_of_two, working_dtype
from jaxpca._base.host import private_copy
from jaxpca._base.numerics import abs2, adjoint, divide, matmul, sum_of_outer
from jaxpca._base.program import leading_axes, program, program_split_by, sharded_like
from jaxpca._base.results import AscentResult, History
from jaxpca._base.signs import pointing_like
from jaxpca._data.blocks import heaviest_row
from jaxpca._data.dense import RowSource
from jaxpca._data.plain import deviations
from jaxpca._data.problem import Hints, Options
from jaxpca._input import arguments as check
from jaxpca._input.containers import as_array
from jaxpca._input.device import checked_rows
from jaxpca._input.names import in_order, names_of
from jaxpca._input.options import as_hints, as_options
from jaxpca._input.table import as_data_set, as_directions, as_optional, as_rows, require_full_rank
from jaxpca._model.fitting import as_result, pose
from jaxpca._solvers import sphere
from jaxpca._solvers.ascent import MAX_STEPS


def projection_variance(
    directions: Any, x: Any, /, *, center: bool = True, weights: Any = None, ddof: float = 1
) -> Array:
    """The variance of the data along the directions, the scalar `Σⱼ uⱼᵀCuⱼ`.

    Parameters
    ----------
    directions : (d,) or (k, d) array
        They are used as they are, and are not normalised.
    x : (n, d) array
    center, weights, ddof
        As for `fit`.

    Examples
    --------
    >>> round(float(jaxpca.projection_variance([1.0, 0.0, 0.0, 0.0], x)), 3)
    0.686
    """
    directions, rows, options = _checked(directions, x, center, weights, ddof)
    return _variance(directions, rows, left_out=False, **options)


def reconstruction_error(
    directions: Any, x: Any, /, *, center: bool = True, weights: Any = None, ddof: float = 1
) -> Array:
    """The variance that the directions leave out, `‖Y - YUᵀU‖² / (n - ddof)` for centred rows `Y`.

    It is computed from the residuals, so it stays accurate when it is a tiny share of the total.

    Parameters
    ----------
    directions, x, center, weights, ddof
        As for `projection_variance`.

    Examples
    --------
    >>> round(float(jaxpca.reconstruction_error(jaxpca.fit(x, 2).components, x)), 3)
    0.102
    """
    directions, rows, options = _checked(directions, x, center, weights, ddof)
    return _variance(directions, rows, left_out=True, **options)


def lagrangian(
    directions: Any,
    multipliers: Any,
    x: Any,
    /,
    *,
    center: bool = True,
    weights: Any = None,
    ddof: float = 1,
) -> Array:
    """`uᵀCu - λ(uᵀu - 1)`, or for several directions `tr(UCUᵀ) - tr(Λ(UUᵀ - I))`.

    Its gradient vanishes where the directions are eigenvectors and `Λ = UCUᵀ`.

    Parameters
    ----------
    directions : (d,) or (k, d) array
    multipliers : scalar, (k,) or (k, k) array
        `Λ`, or its diagonal.
    x : (n, d) array
    center, weights, ddof
        As for `fit`.

    Examples
    --------
    >>> model = jaxpca.fit(x, 2)
    >>> slope = jax.grad(jaxpca.lagrangian)(model.components, model.explained_variance, x)
    >>> bool(abs(slope).max() < 1e-4)
    True
    """
    variance = projection_variance(directions, x, center=center, weights=weights, ddof=ddof)
    directions = as_array("directions", directions)
    k = len(directions) if directions.ndim == 2 else 1
    multipliers = as_optional("multipliers", as_array("multipliers", multipliers), (), (k,), (k, k))
    if isinstance(multipliers, np.ndarray) and multipliers.dtype.kind == "f":
        multipliers = multipliers.astype(variance.dtype)
    return _less_constraints(variance, directions, jax.device_put(private_copy(multipliers)))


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
        The most steps of each climb to a component. The default is 5000.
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
    log_length = (options.max_steps or MAX_STEPS) if check.flag("history", history) else None
    options = options._replace(method=method, log_length=log_length)
    table = as_data_set(x, weights, options.ddof)
    shape, names = table.x.shape, table.names
    hints, options = as_hints(shape, n_components, options, init, key, tol, scale, names)
    rows = checked_rows(table, options.center, options.scale)
    return _climb(rows, hints._replace(step_size=step_size), options=options)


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
    directions, rows, options = _checked(directions, x, center, weights, ddof, orthonormal=True)
    require_full_rank("directions", directions)
    if step_size is None:
        raise TypeError("step_size must be a number, got None.")
    return _take_step(directions, rows, check.number("step_size", step_size), **options)


@program
def _variance(u: Array, rows: RowSource, *, left_out: bool, center: bool, ddof: float) -> Array:
    """Along the directions `u`, or else what they leave out."""
    data = deviations(rows.guarded(ddof), center)
    u = jnp.atleast_2d(u).astype(working_dtype(u.dtype, rows.dtype))
    part = outside(data.y, u) if left_out else matmul(data.y, adjoint(u))
    return (data.shares(ddof) * abs2(part)).sum()


def _checked(u: Any, x: Any, center: Any, weights: Any, ddof: Any, **how: bool) -> tuple:
    """The directions, the rows on the device, and the static options."""
    ddof, center = check.static_number("ddof", ddof), check.flag("center", center)
    table = as_data_set(x, weights, ddof)
    u = as_directions(u, table.x.shape[1], table.names, **how)
    u = as_optional("directions", u, u.shape)  # which must be finite
    return u, checked_rows(table, center), {"center": center, "ddof": ddof}


@program
def _less_constraints(variance: Array, directions: Array, multipliers: Array) -> Array:
    u = jnp.atleast_2d(directions).astype(working_dtype(directions.dtype, variance.dtype))
    excess = matmul(u, adjoint(u)) - jnp.eye(len(u), dtype=u.dtype)
    excess = excess if multipliers.ndim == 2 else jnp.diagonal(excess)
    return variance - (multipliers * excess).sum().real


@program
def _climb(rows: RowSource, hints: Hints, *, options: Options) -> AscentResult:
    problem = pose(rows, hints, options)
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
def _take_step(
    directions: Array, rows: RowSource, size: Array, *, center: bool, ddof: float
) -> Array:
    data = deviations(rows.guarded(ddof), center)
    unit = power_of_two(abs(data.counted).max())
    y, shares = data.y / unit, data.shares(ddof)

    def objective(u: Array) -> Array:
        return (shares * abs2(matmul(y, adjoint(u)))).sum()

    given = near_one(jnp.atleast_2d(directions).astype(working_dtype(directions.dtype, rows.dtype)))
    u = sphere.retract(given)
    size = jnp.where(size >= 0, size, jnp.nan).astype(unit.dtype)
    # The variance that the earlier directions leave. A difference from the total would cancel.
    along = (shares * abs2(matmul(y, adjoint(u)))).sum(0)
    left = lax.cumsum(along, reverse=True) + (shares * abs2(outside(y, u))).sum()
    moved = sphere.retract(u + size * divide(sphere.visit(objective, u).slope, left[:, None]))
    # Of a dependent row, Gram-Schmidt leaves only rounding, which may lie along the earlier rows.
    added = u - matmul(jnp.tril(matmul(u, adjoint(u)), -1), u)
    sound = jnp.isfinite(moved).all() & are_independent(given, added, directions.dtype).all()
    return jnp.where(sound, moved, jnp.nan).reshape(directions.shape)


def power_step(directions: Any, x: Any, /, *, center: bool = True, weights: Any = None) -> Array:
    """Move directions towards the principal components, by one step of orthogonal iteration.

    It multiplies them by the covariance and makes them orthonormal again, in two products with the
    data and with no loop. That suits an optimiser that refreshes a subspace in every step. Repeated
    steps converge to the components, each at the rate of the next variance over its own.

    Parameters
    ----------
    directions : PCAResult, or (..., k, d) or (k, d) array
        They need not be orthonormal or independent. Start from random ones.
    x : (..., n, d) array or data frame
    center, weights
        As for `fit_batch`.

    Returns
    -------
    (..., k, d) array
        Orthonormal rows, each of which points the way that it did. Constant data leaves them as
        they were. They are NaN if a JAX array holds bad values.

    Examples
    --------
    >>> directions = np.eye(4)[:2]
    >>> for _ in range(20):
    ...     directions = jaxpca.power_step(directions, x)
    >>> np.allclose(directions, jaxpca.fit(x, 2).components, atol=1e-4)
    True
    """
    center, table = check.flag("center", center), as_data_set(x, weights, 0, batched=True)
    rows, (*batch, _, d) = as_rows("directions", directions), table.x.shape
    check.shape("directions", rows, (*batch, rows.shape[-2], d), (rows.shape[-2], d))
    rows = in_order("directions", rows, names_of(directions), table.names)
    return _power_steps(rows, checked_rows(table, center), center=center)


def _one_power_step(center: bool, directions: Array, rows: RowSource) -> Array:
    directions = near_one(cast("directions", directions, rows.dtype))
    # One row serves as the origin. The mean is then taken from the scores, which are far fewer.
    rows = rows.guarded(None)
    y, weights, *_ = deviations(rows, center, lax.stop_gradient(heaviest_row(rows)))
    scores = deviations(RowSource(matmul(y, adjoint(directions)), weights), center).y
    scores = scores if weights is None else scores * near_one(weights)[:, None]
    images = sum_of_outer(near_one(scores, axis=None), y)
    images = jnp.where(images.any(1, keepdims=True), near_one(images), directions)
    moved = orthonormalise_at_once(unit_rows(images))
    return sharded_like(pointing_like(moved, directions), rows.x[0])


def _directions_spec(directions: Array, rows: RowSource) -> jax.P:
    *batch, _, columns = leading_axes(rows.x, rows.x.ndim)
    return jax.P(*batch, None, columns)


@program_split_by(_directions_spec)
def _power_steps(directions: Array, rows: RowSource, *, center: bool) -> Array:
    step, batch = functools.partial(_one_power_step, center), rows.x.shape[:-2]
    for _ in batch:
        step = jax.vmap(step)
    return step(jnp.broadcast_to(directions, batch + directions.shape[-2:]), rows)
