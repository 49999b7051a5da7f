"""The variance objective and its relatives, in plain JAX, to drop into any loss."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpca._base.floats import working_dtype
from jaxpca._base.host import private_copy
from jaxpca._base.numerics import abs2, adjoint, matmul
from jaxpca._base.program import program
from jaxpca._input import arguments as check
from jaxpca._input.arrays import as_directions, as_optional, require_finite
from jaxpca._input.containers import as_array
from jaxpca._input.device import checked_rows
from jaxpca._input.table import as_data_set
from jaxpca._kernels.covariance.plain import deviations
from jaxpca._kernels.directions import outside
from jaxpca._sources.rows import RowSource


@program
def _variance(u: Array, rows: RowSource, *, left_out: bool, center: bool, ddof: float) -> Array:
    """Along the directions `u`, or else what they leave out."""
    data = deviations(rows.guarded(ddof), center)
    u = jnp.atleast_2d(u).astype(working_dtype(u.dtype, rows.dtype))
    part = outside(data.y, u) if left_out else matmul(data.y, adjoint(u))
    return (data.shares(ddof) * abs2(part)).sum()


def _evaluate(u: Any, x: Any, center: Any, weights: Any, ddof: Any, left_out: bool) -> Array:
    ddof, center = check.static_number("ddof", ddof), check.flag("center", center)
    table = as_data_set(x, weights, ddof)
    u = as_directions(u, table.x.shape[1], table.names)
    require_finite("directions", u)
    return _variance(u, checked_rows(table, center), left_out=left_out, center=center, ddof=ddof)


def projection_variance(
    directions: Any, x: Any, /, *, center: bool = True, weights: Any = None, ddof: float = 1
) -> Array:
    """The variance of the data along the directions, `Σⱼ uⱼᵀCuⱼ`.

    Parameters
    ----------
    directions : (d,) or (k, d) array
        Used as they are, without normalising.
    x : (n, d) array
    center, weights, ddof
        As for `fit`.

    Returns
    -------
    float array

    Examples
    --------
    >>> round(float(jaxpca.projection_variance([1.0, 0.0, 0.0, 0.0], x)), 3)
    0.686
    """
    return _evaluate(directions, x, center, weights, ddof, left_out=False)


def reconstruction_error(
    directions: Any, x: Any, /, *, center: bool = True, weights: Any = None, ddof: float = 1
) -> Array:
    """The variance that the directions leave out, `‖Y - YUᵀU‖² / (n - ddof)` for centred rows `Y`.

    It is computed from the residuals, so it stays accurate when it is a tiny share of the total.

    Parameters
    ----------
    directions : (d,) or (k, d) array
        Used as they are, without normalising.
    x : (n, d) array
    center, weights, ddof
        As for `fit`.

    Returns
    -------
    float array

    Examples
    --------
    >>> round(float(jaxpca.reconstruction_error(jaxpca.fit(x, 2).components, x)), 3)
    0.102
    """
    return _evaluate(directions, x, center, weights, ddof, left_out=True)


@program
def _less_constraints(variance: Array, directions: Array, multipliers: Array) -> Array:
    u = jnp.atleast_2d(directions).astype(working_dtype(directions.dtype, variance.dtype))
    excess = matmul(u, adjoint(u)) - jnp.eye(len(u), dtype=u.dtype)
    excess = excess if multipliers.ndim == 2 else jnp.diagonal(excess)
    return variance - (multipliers * excess).sum().real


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

    Returns
    -------
    float array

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
