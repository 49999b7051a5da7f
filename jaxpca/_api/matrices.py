"""The centred data, its covariance, and functions of that which stay smooth through ties."""

from typing import Any

from jax import Array

from jaxpca._base.results import PCAResult
from jaxpca._engine.problem import Options
from jaxpca._impl.matrices import (
    centred_rows,
    form_covariance,
    form_projector,
    form_whitening_matrix,
    whitening_of_model,
)
from jaxpca._impl.moments import as_data
from jaxpca._impl.options import as_hints, as_options
from jaxpca._input import arguments as check
from jaxpca._input.device import checked_rows
from jaxpca._input.table import as_data_set


def center(x: Any, /, *, weights: Any = None) -> Array:
    """Subtract the mean of each column, accurately however far it is from zero.

    Parameters
    ----------
    x : (n, d) array
    weights : (n,) array, optional
        As for `fit`. A row of weight 0 is returned as zeros.

    Returns
    -------
    (n, d) array

    Examples
    --------
    >>> jaxpca.center([[1.0, 10.0], [3.0, 30.0]]).tolist()
    [[-1.0, -10.0], [1.0, 10.0]]
    """
    return centred_rows(checked_rows(as_data_set(x, weights, 0), center=True))


def covariance(x: Any, /, *, center: bool = True, weights: Any = None, ddof: float = 1) -> Array:
    """The covariance of the columns, as `np.cov(x, rowvar=False)`. A large JAX array is not copied.

    Parameters
    ----------
    x : (n, d) array or Moments
    center, weights, ddof
        As for `fit`. Pass `ddof=0` if the weights are not counts.

    Returns
    -------
    (d, d) array

    Examples
    --------
    >>> jaxpca.covariance([[1.0, 10.0], [3.0, 30.0]]).tolist()
    [[2.0, 20.0], [20.0, 200.0]]
    """
    ddof, center = check.static_number("ddof", ddof), check.flag("center", center)
    return form_covariance(as_data(x, weights, ddof, center).held, center=center, ddof=ddof)


def projector(
    x: Any,
    /,
    n_components: int,
    *,
    solver: str = "auto",
    center: bool = True,
    scale: Any = False,
    weights: Any = None,
    ddof: float = 1,
    init: Any = None,
    key: Array | None = None,
    tol: float | Array | None = None,
    max_steps: int | None = None,
) -> Array:
    """The orthogonal projector onto the principal subspace.

    Its derivative stays accurate through exact and near ties among the kept components.

    Parameters
    ----------
    x : (n, d) array or Moments
    n_components, solver, center, scale, weights, ddof, init, key, tol, max_steps
        As for `fit`.

    Returns
    -------
    (d, d) array
        It is all NaN if `fit` would report `info.converged` false.

    Examples
    --------
    >>> round(float(jnp.trace(jaxpca.projector(x, 2))), 3)
    2.0
    """
    options = as_options(solver, center, scale, ddof, max_steps)
    data, shape, names = as_data(x, weights, options.ddof, options.center, options.scale)
    hints, options = as_hints(shape, n_components, options, init, key, tol, scale, names)
    return form_projector(data, hints, options=options)


def whitening_matrix(
    x: Any,
    /,
    *,
    ridge: float | Array = 0.0,
    solver: str = "auto",
    center: bool = True,
    scale: Any = False,
    weights: Any = None,
    ddof: float = 1,
) -> Array:
    """The ZCA whitening matrix `W = (C + ridge·I)^(-1/2)`. `center(x) @ W.T` is white.

    Its derivative stays accurate through exact and near ties, as in data that is already white.

    Parameters
    ----------
    x : (n, d) array, Moments or PCAResult
        A model, or a batch of them, stands for the covariance that its components span. Its own
        scaling applies, and the derivative is that of its components. Moments that have seen no
        rows stand for a covariance of 0, if the `ridge` is positive.
    ridge : float
        It is added to every variance. With 0, directions of no variance map to zero.
    solver, center, scale, weights, ddof
        As for `fit`. With a `scale`, `C` is the covariance of the scaled columns, and `W` applies
        to those.

    Returns
    -------
    (d, d) array
        It is all NaN if `fit` would report `info.converged` false.

    Examples
    --------
    >>> white = jaxpca.center(x) @ jaxpca.whitening_matrix(x)
    >>> np.allclose(jaxpca.covariance(white), np.eye(4), atol=1e-2)
    True
    """
    options = as_options(solver, center, scale, ddof, None)
    ridge = check.number("ridge", 0.0 if ridge is None else ridge)
    if isinstance(x, PCAResult):
        if weights is not None or scale is not False or options != Options():
            raise TypeError("A model is fitted already, so ridge is the only option that it takes.")
        return whitening_of_model(x.components, x.explained_variance, x.info.converged, ridge)
    data, (_, d), names = as_data(x, weights, options.ddof, options.center, options.scale)
    hints, options = as_hints((d, d), d, options, None, None, None, scale, names)
    return form_whitening_matrix(data, ridge, hints, options=options)
