"""An independent check of any answer."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpca._api.moments import as_data, covariance_source
from jaxpca._base import linalg
from jaxpca._base.control import cond
from jaxpca._base.floats import epsilon, power_of_two, working_dtype
from jaxpca._base.numerics import abs2, adjoint, diagonal, divide, root
from jaxpca._base.printing import Findings
from jaxpca._base.program import program
from jaxpca._base.results import AscentResult, Moments, PCAResult, Verification
from jaxpca._input import arguments as check
from jaxpca._input.arrays import as_directions
from jaxpca._input.names import names_of
from jaxpca._kernels.covariance.plain import deviations, rough_mean
from jaxpca._kernels.directions import seed_of
from jaxpca._kernels.floors import is_flat, stray_distance
from jaxpca._proof.report import Case, Standard, judge
from jaxpca._sources.rows import RowSource

# The largest min(n, d) whose matrix is formed and factorised: a few seconds on two CPU cores.
CERTIFIED_SIZE = 4096
_BAD_INPUT = "The data or the directions hold NaN or inf, or the weights are faulty or too few."


def _left_out(flat: Array, scale: Array) -> Array:
    """A scaled model leaves out the columns that vary by rounding, and gives them the scale 1."""
    return flat & (scale == 1) & (scale != 1).any()


def _from_rows(rows: RowSource, scale: Array | None, center: bool, ddof: float) -> Array:
    rows = rows.guarded(ddof)
    data = deviations(rows, center, unit=scale)
    y = data.counted * jnp.sqrt(data.shares(ddof))
    if scale is None or not center:
        return y
    flat = abs(data.counted).max(0) <= stray_distance(rough_mean(rows))
    return jnp.where(_left_out(flat, scale), 0, y)


def _from_moments(
    moments: Moments, scale: Array | None, center: bool, ddof: float
) -> tuple[Array, Array]:
    """`d` rows with the same covariance, and whether they keep its small variances.

    Cholesky's do. Where it fails, the matrix is singular to within rounding, and `eigh` serves.
    """
    matrix, unit, mean, _ = covariance_source(moments, center, ddof)
    own = root(diagonal(matrix))
    std, inverse = unit * own, divide(1, own)
    if scale is not None:
        std = jnp.where(_left_out(is_flat(std, mean), scale), 0, std / scale)
    correlations = matrix * inverse[:, None] * inverse
    correlations = jnp.where(jnp.isfinite(correlations), correlations, 0)
    lower = linalg.cholesky(correlations + jnp.diag(own == 0))

    def by_eigh() -> Array:
        size = power_of_two(std.max())
        ratio = jnp.where(jnp.isfinite(std).all(), std / size, 0)
        vectors, values = linalg.eigh(correlations * ratio[:, None] * ratio)
        return adjoint(vectors * root(values)) * size * jnp.sign(std)

    definite = jnp.isfinite(lower).all()
    return cond(~definite, by_eigh, adjoint(lower) * std), definite


@program
def _verify(
    *arrays: Any, center: bool, ddof: float, prove: bool, subspace: bool
) -> tuple[Verification, Findings]:
    u, stated, scale, data, tol, key = lax.stop_gradient(arrays)
    given = working_dtype(u.dtype), data.mean.dtype if isinstance(data, Moments) else data.dtype
    dtype, eps = working_dtype(*given), max(map(epsilon, given))
    standard = Standard(prove, subspace, eps if tol is None else None)
    tol = (3e-5 if eps > 1e-10 else 1e-9) if tol is None else tol
    graded: Array | bool = True
    if isinstance(data, Moments):
        y, graded = _from_moments(data, scale, center, ddof)
    else:
        y = _from_rows(data._replace(x=data.x.astype(dtype)), scale, center, ddof)
    y, u = y.astype(dtype), jnp.atleast_2d(u).astype(dtype)
    if subspace:
        u /= power_of_two(abs(u).max(-1, keepdims=True))
    unit, valid = power_of_two(abs(y).max()), jnp.isfinite(y).all() & jnp.isfinite(abs2(u).sum())
    stated = None if stated is None or subspace else stated / unit / unit
    case = Case(jnp.where(valid, y / unit, 0), unit, graded, jnp.where(valid, u, 0), stated)
    report, findings = judge(case, tol, seed_of(key), standard)
    report, findings = jax.tree.map(
        lambda a: a & valid if a.dtype == bool else jnp.where(valid, a, jnp.nan), (report, findings)
    )
    findings[_BAD_INPUT] = (~valid,)
    return report, findings


def verify(
    model_or_directions: Any,
    x: Any,
    /,
    *,
    tol: float | Array | None = None,
    key: Array | None = None,
    center: bool | None = None,
    weights: Any = None,
    ddof: float | None = None,
    subspace: bool = False,
) -> Verification:
    """Check that directions from any library are the leading principal components of `x`.

    Parameters
    ----------
    model_or_directions : PCAResult, AscentResult, or a (d,) or (k, d) array
        A model's `scale` is applied and its variances are checked too.
    x : (n, d) array or Moments
    tol : float, optional
        The error allowed, as a share of the largest variance. The default is 3e-5 if the data or
        the directions are in single precision, and otherwise 1e-9. By default each variance must
        also be within 2% of the true one of its rank, wherever `fit` promises 1%.
    key : JAX key, optional
        For the random probes that are used when `min(n, d)` is above 4096.
    center, ddof : optional
        The defaults are a `PCAResult`'s own, and otherwise True and 1.
    weights : (n,) array, optional
    subspace : bool
        Judge only the span of the directions, which need only be linearly independent. The
        report's figures are then those of the principal axes within that span.

    Returns
    -------
    Verification
        Print it to read which condition failed, and for which component.

    Examples
    --------
    >>> first, second = jaxpca.fit(x, 2).components
    >>> bool(jaxpca.verify(first, x).ok), bool(jaxpca.verify(second, x).ok)
    (True, False)
    """
    directions, stated, scale = model_or_directions, None, None
    if isinstance(directions, PCAResult):
        center = directions.centered if center is None else center
        ddof = directions.ddof if ddof is None else ddof
    if isinstance(directions, PCAResult | AscentResult):
        stated, scale = directions.explained_variance, directions.scale
        directions = directions.components
    ddof = check.static_number("ddof", 1 if ddof is None else ddof)
    center = check.flag("center", True if center is None else center)
    scaled = scale is not None
    data, (n, d), names = as_data(x, weights, ddof, center, scaled, names_of(model_or_directions))
    prove = isinstance(data, Moments) or min(n, d) <= CERTIFIED_SIZE
    directions = as_directions(directions, d, names, orthonormal=True)
    arrays = directions, stated, scale, data, check.number("tol", tol), check.random_key(key)
    subspace = check.flag("subspace", subspace)
    report, findings = _verify(*arrays, center=center, ddof=ddof, prove=prove, subspace=subspace)
    object.__setattr__(report, "_findings", findings)
    return report
