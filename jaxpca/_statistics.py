"""The centred data and the covariance, for users who want the steps."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from jaxpca import _arguments as check
from jaxpca._derivatives import moments
from jaxpca._inputs import as_rows, guarded
from jaxpca._numerics import hermitian_part, standard_promotion
from jaxpca._problem import Rows
from jaxpca._sharding import automatic, leading_axes
from jaxpca._smooth import deviations
from jaxpca._stacks import as_stack, from_stack


@jax.jit
@standard_promotion
def _center(rows: Rows) -> Array:
    def run(rows: Rows) -> Array:
        data = deviations(guarded(rows, 0), center=True)
        return jnp.where(jnp.isfinite(data.offset).all(), data.counted, jnp.nan)

    return automatic(run, leading_axes(rows.x, 2), rows)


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


@functools.partial(jax.jit, static_argnames=("center", "ddof"))
@standard_promotion
def _covariance(rows: Rows, center: bool, ddof: float) -> Array:
    def run(rows: Rows) -> Array:
        count, _, _, unit, matrix = from_stack(moments(as_stack(guarded(rows, ddof)), center))
        matrix = hermitian_part(matrix.conj() * (count / (count - ddof)) * unit[:, None] * unit)
        return jnp.where((count > ddof) & jnp.isfinite(matrix).all(), matrix, jnp.nan)

    return automatic(run, PartitionSpec(), rows)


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
    return _covariance(as_rows(x, weights, ddof), check.flag("center", center), ddof)
