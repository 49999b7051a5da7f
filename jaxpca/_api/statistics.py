"""The centred data and the covariance, for users who want the steps."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxpca._api import arguments as check
from jaxpca._api.arrays import as_rows
from jaxpca._api.program import leading_axes, program, program_split_by
from jaxpca._autodiff.scatter import scatter_of
from jaxpca._base.numerics import hermitian_part
from jaxpca._base.stacks import as_stack, from_stack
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
    """The covariance of the columns, as `np.cov(x, rowvar=False)`, without copying `x`.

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
