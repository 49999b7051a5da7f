"""Fitting data, batches of data, and moments."""

from typing import Any

from jax import Array

from jaxpca._api.arrays import (
    ROW_HINT,
    as_rows,
    host_platform,
    inspected,
    unread_rows,
    weights_for,
)
from jaxpca._api.containers import is_sparse
from jaxpca._api.fitting import Hints, as_hints, as_options, fit_rows, fit_source
from jaxpca._api.host import fit_host, on_device
from jaxpca._api.moments import covariance_source, require_moments
from jaxpca._api.names import named, names_of
from jaxpca._api.sparse import fit_sparse
from jaxpca._base.program import program
from jaxpca._base.results import Moments, PCAResult
from jaxpca._engine.problem import Options
from jaxpca._host.rows import HostRows


def fit(
    x: Any,
    /,
    n_components: int | None = None,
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
    implementation: str = "auto",
) -> PCAResult:
    """Find the directions of largest variance.

    Parameters
    ----------
    x : (n, d) array, data frame or sparse matrix
        Samples as rows, real or complex. For missing entries, see `fit_missing`.
    n_components : int, optional
        How many components, `k`. The default is all `min(n, d)`.
    solver : {"auto", "eigh", "svd", "jacobi", "topk", "ascent"}
        "auto" chooses by shape, dtype and platform, and weighs compile time. See `explain`.
        "ascent" is the climb of `maximize_variance`, and uses gradients alone.
    center : bool
        Subtract the mean.
    scale : bool or (d,) array
        Divide each column by its standard deviation, or by its root mean square without centring.
        An array holds positive numbers to divide them by, and may be traced.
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
    if is_sparse(x):
        weights = weights_for(x, weights, options.ddof)
        hints, options = as_hints(x.shape, n_components, options, init, key, tol, scale)
        return fit_sparse(x, weights, hints, options)
    rows = unread_rows(x, weights, options.ddof)
    hints, options = as_hints(rows.x.shape, n_components, options, init, key, tol, scale)
    if implementation != "mosaic" and (platform := host_platform(rows, hints)):
        held = HostRows(*rows, rows.dtype, options.center, platform)
        return named(on_device(fit_host(held, hints, options)), names_of(x))
    return named(fit_rows(inspected("x", rows, ROW_HINT), hints, options=options), names_of(x))


def fit_batch(
    x: Any,
    /,
    n_components: int | None = None,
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
    implementation: str = "auto",
) -> PCAResult:
    """Fit many data sets at once. `jax.vmap` of `fit` runs the same kernels.

    Parameters
    ----------
    x : (..., n, d) array
        Pad data sets of different lengths, and give the padding a weight of 0.
    weights : (..., n) array, optional
    init : (..., k, d) or (k, d) array, optional
    scale : bool, (..., d) or (d,) array
    n_components, solver, center, ddof, key, tol, max_steps, implementation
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
    hints, options = as_hints(rows.x.shape, n_components, options, init, key, tol, scale)
    return named(fit_rows(rows, hints, options=options), names_of(x))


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
    scale: Any = False,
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
    hints, options = as_hints((d, d), n_components, options, init, key, tol, scale)
    return named(solve_moments(moments, hints, options=options), moments.feature_names)
