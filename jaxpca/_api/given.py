"""Fitting covariances that are already at hand."""

from typing import Any

import numpy as np
from jax import Array

from jaxpca._base.host import on_host
from jaxpca._base.results import PCAResult
from jaxpca._impl.given import require_covariance, solve_covariance
from jaxpca._impl.options import as_hints, as_options
from jaxpca._input import arguments as check
from jaxpca._input.arrays import as_optional
from jaxpca._input.device import upload
from jaxpca._input.matrices import as_matrices
from jaxpca._input.names import named
from jaxpca._model.mean import with_exact_mean


def fit_covariance(
    cov: Any,
    /,
    n_components: int | None = None,
    *,
    mean: Any = None,
    n_samples: float | Array | None = None,
    solver: str = "auto",
    scale: Any = False,
    ddof: float = 1,
    init: Any = None,
    key: Array | None = None,
    tol: float | Array | None = None,
    max_steps: int | None = None,
    implementation: str = "auto",
) -> PCAResult:
    """Fit covariance matrices that are already at hand.

    Parameters
    ----------
    cov : (..., d, d) array or data frame
        It may come from `covariance` or `np.cov(x, rowvar=False)`. It is symmetrised. It may
        have negative eigenvalues down to a tenth of the largest. If one is among the first `k`, it
        is returned as 0 with its eigenvector, and `info.converged` is false.
    mean : (..., d) or (d,) array, optional
        The mean that `transform` will subtract. The default is zeros.
    n_samples : number or (...) array, optional
        With `ddof`, it sets `singular_values`. Without it those are the roots of the variances,
        and the model's `n_samples` is 0.
    n_components, solver, scale, ddof, init, key, tol, max_steps, implementation
        As for `fit_batch`. With no data to decompose, "svd" is the same as "eigh".

    Examples
    --------
    >>> jaxpca.fit_covariance([[2.0, 0.0], [0.0, 3.0]]).explained_variance.tolist()
    [3.0, 2.0]
    """
    options = as_options(solver, True, scale, ddof, max_steps, implementation)
    cov, names = as_matrices("cov", cov)
    if on_host(cov):
        require_covariance(cov)
    *batch, _, d = cov.shape
    if check.is_array(n_samples):
        count = as_optional("n_samples", n_samples, tuple(batch))
    else:
        count = check.number("n_samples", n_samples)
    given = count if check.is_array(n_samples) else n_samples
    if not isinstance(given, Array | None) and np.min(given) <= options.ddof:
        raise ValueError(f"n_samples must be above ddof={ddof}, got {np.min(given)}.")
    mean = as_optional("mean", mean, (*batch, d), (d,), names=names)
    hints, options = as_hints(cov.shape, n_components, options, init, key, tol, scale, names)
    placed = upload("cov", cov, scaled=options.scale) if on_host(cov) else cov
    model = solve_covariance(placed, mean, count, hints, options=options)
    if on_host(cov) and on_host(mean):
        model = with_exact_mean(model, mean)
    return named(model, names)
