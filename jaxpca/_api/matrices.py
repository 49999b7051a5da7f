"""The centred data, its covariance, and functions of that which stay smooth through ties."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxpca._api import arguments as check
from jaxpca._api.arrays import as_rows
from jaxpca._api.fitting import Hints, as_hints, as_options, pose
from jaxpca._autodiff.eigenpairs import eigenpairs
from jaxpca._autodiff.roots import matrix_roots
from jaxpca._autodiff.scatter import scatter_of
from jaxpca._base.floats import real_dtype
from jaxpca._base.numerics import hermitian_part, matmul
from jaxpca._base.program import leading_axes, program, program_split_by
from jaxpca._base.stacks import as_stack, from_stack
from jaxpca._engine.problem import Options
from jaxpca._kernels.covariance.plain import deviations
from jaxpca._sources.rows import RowSource


@program_split_by(lambda rows: leading_axes(rows.x, 2))
def _center(rows: RowSource) -> Array:
    data = deviations(rows.guarded(0), center=True)
    return jnp.where(jnp.isfinite(data.offset).all(), data.counted, jnp.nan)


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
    return _center(as_rows(x, weights, 0))


@program
def _covariance(rows: RowSource, *, center: bool, ddof: float) -> Array:
    count, _, _, unit, _, matrix = from_stack(scatter_of(as_stack(rows.guarded(ddof)), center))
    matrix = hermitian_part(matrix.conj() * (count / (count - ddof)) * unit[:, None] * unit)
    return jnp.where((count > ddof) & jnp.isfinite(matrix).all(), matrix, jnp.nan)


def covariance(x: Any, /, *, center: bool = True, weights: Any = None, ddof: float = 1) -> Array:
    """The covariance of the columns, as `np.cov(x, rowvar=False)`. Large data is not copied.

    Parameters
    ----------
    x : (n, d) array
    center, weights, ddof
        As for `fit`. Probability, kernel and decayed weights want `ddof=0`.

    Returns
    -------
    (d, d) array

    Examples
    --------
    >>> jaxpca.covariance([[1.0, 10.0], [3.0, 30.0]]).tolist()
    [[2.0, 20.0], [20.0, 200.0]]
    """
    ddof = check.static_number("ddof", ddof)
    return _covariance(as_rows(x, weights, ddof), center=check.flag("center", center), ddof=ddof)


@program
def _projector(rows: RowSource, hints: Hints, *, options: Options) -> Array:
    answer = from_stack(eigenpairs(pose(rows, hints, options), options))
    # There is no `info` here to say that a solver ran out of steps.
    components = jnp.where(answer.info.converged, answer.components, jnp.nan)
    return matmul(components.T, components.conj())


def projector(
    x: Any,
    /,
    n_components: int,
    *,
    solver: str = "auto",
    center: bool = True,
    scale: bool = False,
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
    x : (n, d) array
    n_components, solver, center, scale, weights, ddof, init, key, tol, max_steps
        As for `fit`.

    Returns
    -------
    (d, d) array
        All NaN where `fit` would report `info.converged` false.

    Examples
    --------
    >>> round(float(jnp.trace(jaxpca.projector(x, 2))), 3)
    2.0
    """
    options = as_options(solver, center, scale, ddof, max_steps)._replace(rotate=False)
    rows = as_rows(x, weights, options.ddof)
    hints, options = as_hints(rows.x.shape, n_components, options, init, key, tol)
    return _projector(rows, hints, options=options)


@program
def _whitening_matrix(rows: RowSource, ridge: Array, *, options: Options) -> Array:
    n, d = rows.sides
    if n < d:  # all d directions are needed, and rows of weight 0 make room for them
        weights = jnp.ones(n, bool) if rows.weights is None else rows.weights
        rows = RowSource(jnp.pad(rows.x, ((0, d - n), (0, 0))), jnp.pad(weights, (0, d - n)))
    ridge = jnp.asarray(ridge, real_dtype(rows.dtype))
    ridge = jnp.where(ridge >= 0, ridge, jnp.nan)
    roots, unit, (answer, _) = matrix_roots(pose(rows, (None, None, None), options), ridge, options)
    return jnp.where(answer.info.converged, hermitian_part(roots.inverse).conj() / unit, jnp.nan)


def whitening_matrix(
    x: Any,
    /,
    *,
    ridge: float | Array = 0.0,
    solver: str = "auto",
    center: bool = True,
    scale: bool = False,
    weights: Any = None,
    ddof: float = 1,
) -> Array:
    """The ZCA whitening matrix `W = (C + ridge·I)^(-1/2)`. `center(x) @ W.T` is white.

    Its derivative stays accurate through exact and near ties, as in data that is already white.

    Parameters
    ----------
    x : (n, d) array
    ridge : float
        Added to every variance. With 0, null directions map to zero.
    solver, center, scale, weights, ddof
        As for `fit`. With `scale=True`, `C` is the correlation matrix, and `W` applies to
        standardised data.

    Returns
    -------
    (d, d) array
        All NaN where `fit` would report `info.converged` false.

    Examples
    --------
    >>> white = jaxpca.center(x) @ jaxpca.whitening_matrix(x)
    >>> np.allclose(jaxpca.covariance(white), np.eye(4), atol=1e-2)
    True
    """
    options = as_options(solver, center, scale, ddof, None)
    rows = as_rows(x, weights, options.ddof)
    ridge = check.number("ridge", 0.0 if ridge is None else ridge)
    return _whitening_matrix(rows, ridge, options=options._replace(k=rows.x.shape[1]))
