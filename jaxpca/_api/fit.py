"""Fitting data, and batches of data."""

from typing import Any

from jax import Array

from jaxpca._api.stream import fit_stream
from jaxpca._base.results import PCAResult
from jaxpca._impl.options import as_hints, as_options
from jaxpca._impl.paths import (
    as_keywords,
    choose_path,
    fit_by_numpy,
    fit_compiled,
    may_have_lost_variance,
    padded_rows,
    require_sparse_solver,
)
from jaxpca._input.containers import is_sparse
from jaxpca._input.names import named
from jaxpca._input.table import as_data_set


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
        Each row is a sample, real or complex. If entries are missing, use `fit_missing`.
    n_components : int, optional
        The number of components, `k`. The default is all `min(n, d)`.
    solver : {"auto", "eigh", "svd", "jacobi", "topk", "ascent"}
        "auto" chooses by the shape, the dtype and the platform, and `explain` shows its choice.
        "ascent" is the gradient ascent of `maximize_variance`.
    center : bool
        Whether to subtract the mean of each column.
    scale : bool or (d,) array
        True divides each column by its standard deviation, or with `center=False` by its root mean
        square. An array holds positive numbers to divide the columns by, and may be traced. A
        Series is aligned with a frame's columns by name.
    weights : (n,) array, optional
        They say how many times each row counts, and may be a boolean mask. A row of weight 0 is
        ignored, even if it holds NaN. A Series is aligned with a frame's rows by its index.
    ddof : number
        Variances are divided by `n - ddof`, where `n` is the sum of the weights. Pass `ddof=0` if
        the weights are not counts, as with probabilities, kernel weights and exponential decay.
    init : PCAResult or (k, d) array, optional
        With any solver, each component gets the sign that makes it point like its counterpart
        here. "topk" and "ascent" also start from it. If "auto" does so, it then proves that the
        start has hidden no larger variance.
    key : JAX key, optional
        It seeds the random directions of "topk" and "ascent". The default is one fixed key.
    tol : float, optional
        The `info.residual` at which "topk" stops. The default is 64 machine epsilons. For
        "ascent", see `maximize_variance`.
    max_steps : int, optional
        The most steps of an iterative solver. By default "topk" takes up to 1000 in each round of
        deflation, and "ascent" up to 5000 for each component.
    implementation : {"auto", "xla", "mosaic"}
        With "auto" and the default solver, host data on a CPU is fitted by BLAS and LAPACK, and
        nothing is compiled. "xla" sends it through the compiled program, as a JAX array goes.
        "mosaic" runs a batch of real float32 with `d` up to 16 as one kernel on an NVIDIA GPU. It
        has been compiled and simulated, but has not run on a card, so "auto" never takes it.

    Returns
    -------
    PCAResult
        If a JAX array held NaN, inf or faulty weights, it is NaN and `info.converged` is false.

    Raises
    ------
    ValueError, TypeError
        If a shape or an option is wrong, if host data holds bad values, or if "mosaic" does not
        support the problem.

    Examples
    --------
    >>> model = jaxpca.fit(x, 2)
    >>> [round(float(share), 3) for share in model.explained_variance_ratio]
    [0.925, 0.053]
    """
    options = as_options(solver, center, scale, ddof, max_steps, implementation)
    table = as_data_set(x, weights, options.ddof, sparse=True)
    shape, names = table.x.shape, table.names
    hints, options = as_hints(shape, n_components, options, init, key, tol, scale, names)
    if is_sparse(table.x):
        require_sparse_solver(table, options)
    match choose_path(table, options, table.host_platform(hints)):
        case "numpy":
            model = fit_by_numpy(table, hints, options)
        case "stream":
            model = fit_stream(
                table.x, options.k, weights=table.weights, **as_keywords(hints, options)
            )
            if options.solver == "auto" and may_have_lost_variance(model):
                model = fit_by_numpy(table, hints, options)
        case "padded":
            model = fit_compiled(table, hints, options, padded_rows(*shape))
        case "as it is":
            model = fit_compiled(table, hints, options)
    return named(model, names)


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
    weights : (..., n) or (n,) array, optional
        They are broadcast over the batch.
    init : (..., k, d) or (k, d) array, optional
    scale : bool, (..., d) or (d,) array
    n_components, solver, center, ddof, key, tol, max_steps, implementation
        As for `fit`.

    Returns
    -------
    PCAResult
        Every array has the leading axes of `x`, and `models[i]` is one model. An element with too
        few rows is NaN and has `info.converged` false, as is one with bad values in a JAX array.
        It does not affect the others.

    Examples
    --------
    >>> jaxpca.fit_batch(x.reshape(3, 50, 4), 2).components.shape
    (3, 2, 4)
    """
    options = as_options(solver, center, scale, ddof, max_steps, implementation)
    table = as_data_set(x, weights, options.ddof, batched=True)
    shape, names = table.x.shape, table.names
    hints, options = as_hints(shape, n_components, options, init, key, tol, scale, names)
    return named(fit_compiled(table, hints, options), names)
