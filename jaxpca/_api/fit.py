"""Fitting data, batches of data, a given covariance, and moments."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpca._api import arguments as check
from jaxpca._api.arrays import (
    ROW_HINT,
    as_array,
    as_optional,
    as_rows,
    cast,
    host_platform,
    inspected,
    require_finite,
    unread_rows,
)
from jaxpca._api.fitting import Hints, as_hints, as_options, fit_rows, fit_source
from jaxpca._api.host import fit_host, on_device
from jaxpca._api.moments import covariance_source, require_moments
from jaxpca._api.narrowing import narrowed
from jaxpca._base.floats import real_dtype, working_dtype
from jaxpca._base.numerics import hermitian_part
from jaxpca._base.program import program
from jaxpca._base.results import Moments, PCAResult
from jaxpca._engine.problem import Options
from jaxpca._host.rows import HostRows
from jaxpca._sources.covariance import CovarianceSource

# An entry may exceed what its two variances allow by this share of the largest variance.
_INDEFINITE_SLACK = 1e-2


def fit(
    x: Any,
    /,
    n_components: int | None = None,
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
    implementation: str = "auto",
) -> PCAResult:
    """Find the directions of largest variance.

    Parameters
    ----------
    x : (n, d) array
        Samples as rows, real or complex.
    n_components : int, optional
        How many components, `k`. The default is all `min(n, d)`.
    solver : {"auto", "eigh", "svd", "jacobi", "topk", "ascent"}
        "auto" chooses by shape, dtype and platform, and weighs compile time. See `explain`.
        "ascent" is the climb of `maximize_variance`, and uses gradients alone.
    center : bool
        Subtract the mean.
    scale : bool
        Divide each column by its standard deviation, or by its root mean square without centring.
    weights : (n,) array, optional
        Frequencies, or a boolean mask. A row of weight 0 is ignored, even if it holds NaN.
    ddof : number
        Variances are divided by `n - ddof`, where `n` is the sum of the weights. Probability,
        kernel and decayed weights want `ddof=0`.
    init : (k, d) array, optional
        A warm start for "topk" or "ascent". After one, "auto" proves its answer. With any solver,
        each component points the way its row does.
    key : JAX key, optional
        For the random directions of "topk" and "ascent". The default is one fixed key.
    tol : float, optional
        The `info.residual` at which "topk" stops. The default is 64 machine epsilons. For
        "ascent", see `maximize_variance`.
    max_steps : int, optional
        The most steps that "topk" takes, by default 1000, or "ascent" for each component, 5000.
    implementation : {"auto", "xla", "mosaic"}
        "mosaic" runs a batch of real float32 with `d` up to 16 as one kernel on an NVIDIA GPU. It
        has been compiled and simulated, but has not run on a card, so "auto" is "xla".

    Returns
    -------
    PCAResult
        With NaN components and `info.converged` false if a JAX array held bad values.

    Raises
    ------
    ValueError, TypeError
        For bad shapes and options, for bad values in host data, and where "mosaic" cannot serve.

    Examples
    --------
    >>> model = jaxpca.fit(x, 2)
    >>> [round(float(share), 3) for share in model.explained_variance_ratio]
    [0.925, 0.053]
    """
    options = as_options(solver, center, scale, ddof, max_steps, implementation)
    rows = unread_rows(x, weights, options.ddof)
    hints, options = as_hints(rows.x.shape, n_components, options, init, key, tol)
    if implementation != "mosaic" and (platform := host_platform(rows, hints)):
        held = HostRows(*rows, rows.dtype, options.center, platform)
        return on_device(fit_host(held, hints, options))
    return fit_rows(inspected("x", rows, ROW_HINT), hints, options=options)


def fit_batch(
    x: Any,
    /,
    n_components: int | None = None,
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
    implementation: str = "auto",
) -> PCAResult:
    """Fit many data sets at once. `jax.vmap` of `fit` runs the same kernels.

    Parameters
    ----------
    x : (..., n, d) array
        Pad data sets of different lengths, and give the padding a weight of 0.
    weights : (..., n) array, optional
    init : (..., k, d) or (k, d) array, optional
    n_components, solver, center, scale, ddof, key, tol, max_steps, implementation
        As for `fit`.

    Returns
    -------
    PCAResult
        Every array has the leading axes of `x`. A bad member does not affect the others.

    Examples
    --------
    >>> jaxpca.fit_batch(x.reshape(3, 50, 4), 2).components.shape
    (3, 2, 4)
    """
    options = as_options(solver, center, scale, ddof, max_steps, implementation)
    rows = as_rows(x, weights, options.ddof, batched=True)
    hints, options = as_hints(rows.x.shape, n_components, options, init, key, tol)
    return fit_rows(rows, hints, options=options)


def _impossible_entries(cov: Any, xp: Any) -> Any:
    """Where a Hermitian matrix cannot be a covariance, judged by its diagonal alone."""
    variances = xp.diagonal(cov).real
    std = xp.sqrt(xp.maximum(variances, 0))
    return ~(abs(cov) <= std[:, None] * std + _INDEFINITE_SLACK * variances.max())


@program
def _fit_covariance(
    cov: Array, mean: Array | None, count: Array | None, hints: Hints, *, options: Options
) -> PCAResult:
    dtype = working_dtype(cov.dtype)
    cov = hermitian_part(cov.astype(dtype)).conj()
    mean = jnp.zeros_like(cov[0]) if mean is None else cast("mean", mean, dtype)
    valid = ~_impossible_entries(cov, jnp).any() & jnp.isfinite(mean).all()
    if count is not None:
        valid &= (count > options.ddof) & jnp.isfinite(count)
    count = jnp.asarray(0 if count is None else count, real_dtype(dtype))
    source = CovarianceSource(jnp.where(valid, cov, jnp.nan), jnp.ones_like(mean.real), mean, count)
    return fit_source(source, hints, options)


def fit_covariance(
    cov: Any,
    /,
    n_components: int | None = None,
    *,
    mean: Any = None,
    n_samples: float | Array | None = None,
    solver: str = "auto",
    scale: bool = False,
    ddof: float = 1,
    init: Any = None,
    key: Array | None = None,
    tol: float | Array | None = None,
    max_steps: int | None = None,
    implementation: str = "auto",
) -> PCAResult:
    """Fit a covariance matrix that is already at hand.

    Parameters
    ----------
    cov : (d, d) array
        Positive semidefinite, as from `covariance` or `np.cov(x, rowvar=False)`. It is symmetrised.
        A negative eigenvalue among the first `k` is returned as 0, with `info.converged` false.
    mean : (d,) array, optional
        What `transform` will subtract. The default is zeros.
    n_samples : number, optional
        With `ddof`, it sets `singular_values`. Without it those are the roots of the variances,
        and the model's `n_samples` is 0.
    n_components, solver, scale, ddof, init, key, tol, max_steps, implementation
        As for `fit`. With no data to decompose, "svd" is the same as "eigh".

    Examples
    --------
    >>> jaxpca.fit_covariance([[2.0, 0.0], [0.0, 3.0]]).explained_variance.tolist()
    [3.0, 2.0]
    """
    cov = as_array("cov", cov)
    if cov.ndim != 2 or cov.shape[0] != cov.shape[1] or not cov.size:
        raise ValueError(
            f"cov must be square and not empty, got shape {cov.shape}. Use fit for data, and "
            "jax.vmap for many covariances."
        )
    d = len(cov)
    options = as_options(solver, True, scale, ddof, max_steps, implementation)
    require_finite("cov", cov)
    if isinstance(cov, np.ndarray):
        faults = np.argwhere(_impossible_entries(cov / 2 + cov.T.conj() / 2, np))
        if len(faults):
            raise ValueError(
                f"cov is not positive semidefinite: the entry in row {faults[0, 0]}, column "
                f"{faults[0, 1]} is impossible beside its diagonal. Use fit for data."
            )
        cov = narrowed("cov", cov)
    count = check.number("n_samples", n_samples)
    if not isinstance(n_samples, Array | None) and n_samples <= options.ddof:
        raise ValueError(f"n_samples must be above ddof={ddof}, got {n_samples}.")
    mean = as_optional("mean", mean, (d,))
    hints, options = as_hints((d, d), n_components, options, init, key, tol)
    return _fit_covariance(cov, mean, count, hints, options=options)


@program
def solve_moments(moments: Moments, hints: Hints, *, options: Options) -> PCAResult:
    """`fit_moments` without its checks."""
    return fit_source(covariance_source(moments, options.center, options.ddof), hints, options)


def fit_moments(
    moments: Moments,
    /,
    n_components: int | None = None,
    *,
    solver: str = "auto",
    center: bool = True,
    scale: bool = False,
    ddof: float = 1,
    init: Any = None,
    key: Array | None = None,
    tol: float | Array | None = None,
    max_steps: int | None = None,
) -> PCAResult:
    """The model that `fit` would give for all the rows in `moments`.

    Parameters
    ----------
    moments : Moments
    n_components : int, optional
        The default is all `d`.
    solver, center, scale, ddof, init, key, tol, max_steps
        As for `fit`. Probability, kernel and decayed weights want `ddof=0`.

    Returns
    -------
    PCAResult
        NaN, with `info.converged` false, if the count is not above `ddof`.

    Examples
    --------
    >>> moments = jaxpca.update_moments(jaxpca.init_moments(4), x)
    >>> round(float(jaxpca.fit_moments(moments, 2).explained_variance[0]), 3)
    4.228
    """
    require_moments(moments)
    options, d = as_options(solver, center, scale, ddof, max_steps), len(moments.mean)
    hints, options = as_hints((d, d), n_components, options, init, key, tol)
    return solve_moments(moments, hints, options=options)
