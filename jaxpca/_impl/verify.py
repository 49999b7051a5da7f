"""The program that examines an answer."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpca._base import linalg
from jaxpca._base.control import cond
from jaxpca._base.directions import seed_of
from jaxpca._base.floats import epsilon, power_of_two, working_dtype
from jaxpca._base.noise import is_flat, stray_distance
from jaxpca._base.numerics import abs2, adjoint, diagonal, divide, root
from jaxpca._base.printing import Findings
from jaxpca._base.program import program
from jaxpca._base.results import Moments, Verification
from jaxpca._data.dense import RowSource
from jaxpca._data.plain import deviations, rough_mean
from jaxpca._impl.moments import covariance_source
from jaxpca._proof.report import Case, Standard, judge

# The largest min(n, d) whose matrix is formed and factorised: a few seconds on two CPU cores.
CERTIFIED_SIZE = 4096
BAD_INPUT = "The data or the directions hold NaN or inf, or the weights are faulty or too few."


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
def examine(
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
    findings[BAD_INPUT] = (~valid,)
    return report, findings
