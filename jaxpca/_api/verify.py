"""An independent check of any answer."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpca._base import linalg, results
from jaxpca._base.batches import as_batch, from_batch
from jaxpca._base.directions import seed_of
from jaxpca._base.floats import epsilon, near_one, power_of_two, real_dtype, working_dtype
from jaxpca._base.noise import floors_of_rows, is_flat, noise_level, promised_level, stray_distance
from jaxpca._base.numerics import abs2, adjoint, diagonal, divide, root
from jaxpca._base.printing import Findings
from jaxpca._base.program import program, spread
from jaxpca._base.results import AscentResult, Moments, PCAResult, Verification
from jaxpca._data.dense import RowSource
from jaxpca._data.matrices import covariance_source
from jaxpca._data.plain import deviations, rough_mean
from jaxpca._input import arguments as check
from jaxpca._input.moments import as_data
from jaxpca._input.names import names_of
from jaxpca._input.table import as_directions
from jaxpca._proof.components import Rounding
from jaxpca._proof.ranks import Claim, check_ranks
from jaxpca._proof.report import Case, judge

# The largest min(n, d) whose matrix is formed and factorised: a few seconds on two CPU cores.
CERTIFIED_SIZE = 4096
_BAD_INPUT = "The data or the directions hold NaN or inf, or the weights are faulty or too few."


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
        the directions are in single precision, and otherwise 1e-9. By default each component must
        also be right beside its own variance, wherever `fit` promises that variance.
    key : JAX key, optional
        It seeds the random probes that are used when `min(n, d)` is above 4096.
    center, ddof : optional
        The defaults are a `PCAResult`'s own, and otherwise True and 1.
    weights : (n,) array, optional
    subspace : bool
        Whether to judge only the span of the directions, which then need only be linearly
        independent. The report's figures are those of the principal axes within that span.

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
    if isinstance(model_or_directions, results.Eigenpairs | results.KernelPCAResult):
        raise TypeError(
            "verify takes a PCAResult, an AscentResult or an array of directions, and the data. It "
            f"got {type(model_or_directions).__name__}, whose .info says how accurate it is. To "
            "check the eigenpairs of a covariance against its data, pass their .vectors."
        )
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
    report, findings = _examine(*arrays, center=center, ddof=ddof, prove=prove, subspace=subspace)
    object.__setattr__(report, "_findings", findings)
    return report


def _left_out(flat: Array, scale: Array) -> Array:
    """A scaled model leaves out the columns that vary by rounding, and gives them the scale 1."""
    return flat & (scale == 1) & (scale != 1).any()


def _from_rows(rows: RowSource, scale: Array | None, center: bool, ddof: float) -> tuple:
    """`y`, whose `yᴴy` is the covariance, the mean, and the `matrix_error` of `Rounding`."""
    rows = rows.guarded(ddof)
    data = deviations(rows, center, unit=scale)
    y, mean = data.counted * jnp.sqrt(data.shares(ddof)), rough_mean(rows) * center
    if scale is not None:
        flat = abs(data.counted).max(0) <= stray_distance(mean)
        y, mean = jnp.where(_left_out(flat, scale), 0, y), mean / scale
    return y, mean, jnp.zeros((), y.real.dtype)


def _from_moments(moments: Moments, scale: Array | None, center: bool, ddof: float) -> tuple:
    """The same with `d` rows, from a factor of the correlations, which have no units."""
    matrix, unit, mean, _ = covariance_source(moments, center, ddof)
    own = root(diagonal(matrix))
    std, inverse = unit * own, divide(1, own)
    if scale is not None:
        std = jnp.where(_left_out(is_flat(std, mean), scale), 0, std / scale)
    correlations = matrix * inverse[:, None] * inverse
    correlations = jnp.where(jnp.isfinite(correlations), correlations, 0) + jnp.diag(own == 0)
    vectors, values = linalg.eigh(correlations)
    # Cholesky's factor is the more accurate. A singular matrix has none, and its null variances
    # come out at any size up to the noise.
    eps = epsilon(values.dtype)
    is_definite = values[0] > 64 * eps * values[-1]
    factor = jnp.where(is_definite, linalg.cholesky(correlations), vectors * root(values))
    error = jnp.where(is_definite, eps, noise_level(values.dtype) * values[-1])
    return adjoint(factor) * std, jnp.zeros_like(mean), error


@program
def _examine(
    *arrays: Any, center: bool, ddof: float, prove: bool, subspace: bool
) -> tuple[Verification, Findings]:
    u, stated, scale, data, tol, key = lax.stop_gradient(arrays)
    given = working_dtype(u.dtype), data.mean.dtype if isinstance(data, Moments) else data.dtype
    dtype, coarser = working_dtype(*given), max(given, key=epsilon)
    by_own_variance = tol is None  # or else by a share of λ₁ alone
    tol = (3e-5 if epsilon(coarser) > 1e-10 else 1e-9) if tol is None else tol
    if isinstance(data, Moments):
        y, mean, matrix_error = _from_moments(data, scale, center, ddof)
    else:
        data = data._replace(x=spread(data.x, int(data.x.shape[1] > len(data.x))))
        y, mean, matrix_error = _from_rows(
            data._replace(x=data.x.astype(dtype)), scale, center, ddof
        )
    y, u = y.astype(dtype), jnp.atleast_2d(u).astype(dtype)
    if subspace:
        u = near_one(u)
    unit, valid = power_of_two(abs(y).max()), jnp.isfinite(y).all() & jnp.isfinite(abs2(u).sum())
    stated = None if stated is None or subspace else stated / unit / unit
    y, mean = jnp.where(valid, y / unit, 0), jnp.where(valid, mean / unit, 0)
    variances = abs2(y).sum(0)
    floors = floors_of_rows(variances, abs2(mean), len(mean) / len(y), coarser)
    # `fit` may leave out a variance that it does not promise, and we must see one that it does.
    floors += (promised_level(coarser) / 16 + matrix_error) * variances
    u, ranks = jnp.where(valid, u, 0), None
    has_32_bit_rows = isinstance(data, RowSource) and real_dtype(coarser) == jnp.float32
    if has_32_bit_rows and stated is not None and by_own_variance:
        scale_factor = jnp.where(variances > 0, 1 / unit / (1 if scale is None else scale), 0)
        claim = Claim(data.guarded(ddof), scale_factor, variances, u, stated.astype(jnp.float32))
        ranks = from_batch(check_ranks(as_batch(claim), center, ddof, prove))
    case = Case(y, unit, Rounding(noise_level(coarser), matrix_error, floors), u, stated, ranks)
    report, findings = judge(case, tol, None if prove else seed_of(key), subspace, by_own_variance)
    report, findings = jax.tree.map(
        lambda a: a & valid if a.dtype == bool else jnp.where(valid, a, jnp.nan), (report, findings)
    )
    findings[_BAD_INPUT] = (~valid,)
    return report, findings
