"""The centred data, its covariance, and functions of that which stay smooth through ties."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxpca._api.fitting import Hints, as_hints, as_options, pose
from jaxpca._api.moments import as_data, covariance_source
from jaxpca._autodiff.eigenpairs import leading_pairs
from jaxpca._autodiff.roots import matrix_roots
from jaxpca._autodiff.scatter import scatter_of
from jaxpca._base.floats import real_dtype
from jaxpca._base.numerics import hermitian_part, matmul
from jaxpca._base.program import leading_axes, program, program_split_by
from jaxpca._base.results import Moments
from jaxpca._base.stacks import as_stack, from_stack
from jaxpca._engine.problem import Options, Source
from jaxpca._input import arguments as check
from jaxpca._input.device import checked_rows
from jaxpca._input.table import as_data_set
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
    return _center(checked_rows(as_data_set(x, weights, 0), center=True))


@program
def _covariance(data: RowSource | Moments, *, center: bool, ddof: float) -> Array:
    if isinstance(data, Moments):
        matrix, unit, _, count = covariance_source(data, center, ddof)
    else:
        count, _, _, unit, _, matrix = from_stack(scatter_of(as_stack(data.guarded(ddof)), center))
        matrix *= count / (count - ddof)
    matrix = hermitian_part(matrix.conj() * unit[:, None] * unit)
    return jnp.where((count > ddof) & jnp.isfinite(matrix).all(), matrix, jnp.nan)


def covariance(x: Any, /, *, center: bool = True, weights: Any = None, ddof: float = 1) -> Array:
    """The covariance of the columns, as `np.cov(x, rowvar=False)`. A large JAX array is not copied.

    Parameters
    ----------
    x : (n, d) array or Moments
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
    ddof, center = check.static_number("ddof", ddof), check.flag("center", center)
    return _covariance(as_data(x, weights, ddof, center).held, center=center, ddof=ddof)


def _source(data: RowSource | Moments, options: Options) -> Source:
    if isinstance(data, Moments):
        return covariance_source(data, options.center, options.ddof)
    return data


@program
def _projector(data: RowSource | Moments, hints: Hints, *, options: Options) -> Array:
    answer = from_stack(leading_pairs(pose(_source(data, options), hints, options), options))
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
        All NaN where `fit` would report `info.converged` false.

    Examples
    --------
    >>> round(float(jnp.trace(jaxpca.projector(x, 2))), 3)
    2.0
    """
    options = as_options(solver, center, scale, ddof, max_steps)._replace(rotate=False)
    data, shape, names = as_data(x, weights, options.ddof, options.center, options.scale)
    hints, options = as_hints(shape, n_components, options, init, key, tol, scale, names)
    return _projector(data, hints, options=options)


@program
def _whitening_matrix(
    data: RowSource | Moments, ridge: Array, hints: Hints, *, options: Options
) -> Array:
    if isinstance(data, RowSource) and (missing := options.k - len(data.x)) > 0:
        # All d directions are needed, and rows of weight 0 make room for them.
        weights = jnp.ones(len(data.x), bool) if data.weights is None else data.weights
        data = RowSource(jnp.pad(data.x, ((0, missing), (0, 0))), jnp.pad(weights, (0, missing)))
    problem = pose(_source(data, options), hints, options)
    ridge = jnp.asarray(ridge, real_dtype(problem.source.dtype))
    roots, unit, (answer, _) = matrix_roots(problem, jnp.where(ridge >= 0, ridge, jnp.nan), options)
    return jnp.where(answer.info.converged, hermitian_part(roots.inverse).conj() / unit, jnp.nan)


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
    x : (n, d) array or Moments
    ridge : float
        Added to every variance. With 0, null directions map to zero.
    solver, center, scale, weights, ddof
        As for `fit`. With a `scale`, `C` is the covariance of the scaled columns, and `W` applies
        to those.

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
    data, (_, d), names = as_data(x, weights, options.ddof, options.center, options.scale)
    hints, options = as_hints((d, d), d, options, None, None, None, scale, names)
    ridge = check.number("ridge", 0.0 if ridge is None else ridge)
    return _whitening_matrix(data, ridge, hints, options=options)
