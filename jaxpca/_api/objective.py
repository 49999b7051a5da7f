"""The variance objective and its relatives, in plain JAX, to drop into any loss."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxpca._base.host import private_copy
from jaxpca._impl.objective import evaluate_variance, less_constraints
from jaxpca._input.arrays import as_optional
from jaxpca._input.containers import as_array


def projection_variance(
    directions: Any, x: Any, /, *, center: bool = True, weights: Any = None, ddof: float = 1
) -> Array:
    """The variance of the data along the directions, `Σⱼ uⱼᵀCuⱼ`.

    Parameters
    ----------
    directions : (d,) or (k, d) array
        They are used as they are, and are not normalised.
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
    return evaluate_variance(directions, x, center, weights, ddof, left_out=False)


def reconstruction_error(
    directions: Any, x: Any, /, *, center: bool = True, weights: Any = None, ddof: float = 1
) -> Array:
    """The variance that the directions leave out, `‖Y - YUᵀU‖² / (n - ddof)` for centred rows `Y`.

    It is computed from the residuals, so it stays accurate when it is a tiny share of the total.

    Parameters
    ----------
    directions : (d,) or (k, d) array
        They are used as they are, and are not normalised.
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
    return evaluate_variance(directions, x, center, weights, ddof, left_out=True)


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
    return less_constraints(variance, directions, jax.device_put(private_copy(multipliers)))
