"""An independent check of any answer. It shares no solver and no tuned kernel with `fit`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpca._api import arguments as check
from jaxpca._api.arrays import as_directions, as_rows
from jaxpca._base import linalg
from jaxpca._base.control import repeat
from jaxpca._base.floats import epsilon, power_of_two, working_dtype
from jaxpca._base.numerics import abs2, adjoint, diagonal, divide, matmul, norms, sum_of_outer
from jaxpca._base.program import program
from jaxpca._base.results import AscentResult, PCAResult, Verification
from jaxpca._kernels.covariance.plain import deviations, rough_mean
from jaxpca._kernels.directions import outside, random_rows, seed_of, unit_rows
from jaxpca._kernels.floors import faint_level, noise_level, stray_distance

# The largest min(n, d) whose matrix is formed and factorised: a few seconds on two CPU cores.
CERTIFIED_SIZE = 4096
# Above it, a Krylov space of this many blocks of this many random vectors gives estimates.
_DEPTH, _PROBES = 24, 8


def _square(y: Array) -> Array:
    """The covariance or the Gram matrix, whichever is smaller. Their spectra agree."""
    y = y if y.shape[1] <= len(y) else adjoint(y)
    return sum_of_outer(y, y)


def _times(vectors: Array, y: Array) -> Array:
    return sum_of_outer(matmul(y, adjoint(vectors)), y)


def _orthonormal(rows: Array) -> Array:
    return adjoint(linalg.qr(adjoint(rows))[0])


def _explore(y: Array, span: Array, seed: Array) -> Array:
    """Orthonormal rows: `span`, then a Krylov space of the covariance grown from random rows."""
    k, d = span.shape
    probes = min(_PROBES, d - k)
    if not probes:
        return span

    def extend(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        basis, block = state
        block = unit_rows(block)
        block += faint_level(y.dtype) * random_rows(seed, index, block.shape, y.dtype)
        for _ in range(3):
            block = _orthonormal(outside(block, basis))
        basis = lax.dynamic_update_slice_in_dim(basis, block, k + index * probes, 0)
        return basis, _times(block, y)

    depth = min(_DEPTH, (d - k) // probes)
    start = jnp.pad(span, ((0, depth * probes), (0, 0))), jnp.zeros((probes, d), y.dtype)
    return repeat(depth, extend, start)[0]


def _angle_bound(y: Array, span: Array, beyond: Array, rounding: Array) -> Array:
    """Davis and Kahan: a Ritz vector leaks its residual over its gap into lower eigenvectors."""
    products = _times(span, y)
    turn, values = linalg.eigh(matmul(products, adjoint(span)), symmetrize_input=True)
    residuals = matmul(adjoint(turn), products) - values[:, None] * matmul(adjoint(turn), span)
    gaps = values - beyond - rounding
    leaks = divide(norms(residuals) + rounding, gaps)
    return jnp.arcsin(jnp.where(gaps[0] > 0, jnp.minimum(norms(leaks), 1), 1))


def _report(
    y: Array, u: Array, stated: Array | None, tol: Array, seed: Array, prove: bool
) -> Verification:
    k, d = u.shape
    span = _orthonormal(u)
    scores = matmul(y, adjoint(span))
    captured = linalg.eigh(sum_of_outer(scores, scores))[1]
    if prove:
        leading = linalg.eigh(_square(y))[1]
    else:
        explored = matmul(y, adjoint(_explore(y, span, seed)))
        leading = linalg.eigh(_square(explored))[1]
    leading = jnp.pad(leading[::-1], (0, k + 1))
    top = leading[0]

    products = _times(u, y)
    covariances = matmul(products, adjoint(u))
    variances = diagonal(covariances)
    claimed = variances if stated is None else stated
    orthonormality = abs(matmul(u, adjoint(u)) - jnp.eye(k, dtype=top.dtype)).max()
    error = norms(products - claimed[:, None] * u).max()
    residual = jnp.where(top > 0, divide(error, top), jnp.where(error > 0, jnp.inf, 0))
    decorrelation = divide(abs(covariances - jnp.diag(variances)).max(), top)
    ordered = (lax.cummin(variances) >= variances - tol * top).all()

    # A stationary subspace is the best one if no variance outside it exceeds the least inside.
    ceiling = captured[0] + tol * jnp.where(top > 0, top, 1)
    if prove:
        deflated = _square(outside(y, span))
        factor = linalg.cholesky(ceiling * jnp.eye(len(deflated), dtype=y.dtype) - deflated)
        optimal = jnp.isfinite(factor).all()
    else:
        optimal = (leading[:k] - captured[::-1] <= 2 * tol * top).all()
    ok = optimal & ordered & (jnp.stack([orthonormality, residual, decorrelation]) <= tol).all()
    angle = _angle_bound(y, span, leading[k], noise_level(y.dtype) / 2 * top)
    return Verification(
        ok=ok,
        certified=ok & prove,
        orthonormality=orthonormality,
        residual=residual,
        decorrelation=decorrelation,
        optimality_gap=divide(jnp.maximum(leading[:k].sum() - captured.sum(), 0), abs2(y).sum()),
        angle_bound=angle if k < d else jnp.zeros_like(angle),
    )


@program
def _verify(*arrays: Any, center: bool, ddof: float, prove: bool) -> Verification:
    u, stated, scale, rows, tol, key = lax.stop_gradient(arrays)
    dtype = working_dtype(u.dtype, rows.dtype)
    if tol is None:
        tol = 3e-5 if max(epsilon(working_dtype(u.dtype)), epsilon(rows.dtype)) > 1e-10 else 1e-9
    rows = rows._replace(x=rows.x.astype(dtype)).guarded(ddof)
    data = deviations(rows, center, unit=scale)
    y = data.counted * jnp.sqrt(data.shares(ddof))
    if scale is not None and center:  # a scaled model leaves out columns that vary by rounding
        flat = abs(data.counted).max(0) <= stray_distance(rough_mean(rows))
        y = jnp.where(flat & (scale == 1) & (scale != 1).any(), 0, y)
    u, unit = jnp.atleast_2d(u).astype(dtype), power_of_two(abs(y).max())
    stated = None if stated is None else stated / unit / unit
    valid = jnp.isfinite(y).all() & jnp.isfinite(abs2(u).sum())
    y, u = jnp.where(valid, y / unit, 0), jnp.where(valid, u, 0)
    report = _report(y, u, stated, tol, seed_of(key), prove)
    return jax.tree.map(
        lambda a: a & valid if a.dtype == bool else jnp.where(valid, a, jnp.nan), report
    )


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
) -> Verification:
    """Check that directions from any library are the leading principal components of `x`.

    Parameters
    ----------
    model_or_directions : PCAResult, AscentResult, or a (d,) or (k, d) array
        A model's `scale` is applied and its variances are checked too.
    x : (n, d) array
    tol : float, optional
        The error allowed, as a share of the largest variance. The default is 3e-5 if the data or
        the directions are in single precision, and otherwise 1e-9.
    key : JAX key, optional
        For the random probes that are used when `min(n, d)` is above 4096.
    center, ddof : optional
        The defaults are a `PCAResult`'s own, and otherwise True and 1.
    weights : (n,) array, optional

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
        scale = directions.scale
    if isinstance(directions, PCAResult | AscentResult):
        stated = directions.explained_variance
        directions = directions.components
    ddof = check.static_number("ddof", 1 if ddof is None else ddof)
    rows = as_rows(x, weights, ddof)
    n, d = rows.x.shape
    directions = as_directions(directions, d)
    if directions.ndim == 2 and len(directions) > d:
        raise ValueError(f"At most d = {d} directions can be orthonormal, got {len(directions)}.")
    arrays = directions, stated, scale, rows, check.number("tol", tol), check.random_key(key)
    center = check.flag("center", True if center is None else center)
    return _verify(*arrays, center=center, ddof=ddof, prove=min(n, d) <= CERTIFIED_SIZE)
