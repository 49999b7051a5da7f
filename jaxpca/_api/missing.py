"""Data with missing entries: its model, and the entries that a model expects."""

import dataclasses
from typing import Any

import numpy as np
from jax import Array

from jaxpca._base.results import PCAResult
from jaxpca._impl.missing import fill_in, fit_table
from jaxpca._impl.options import as_hints, as_options
from jaxpca._impl.rowwise import require_match, require_model
from jaxpca._input.arrays import require_enough
from jaxpca._input.names import named
from jaxpca._input.table import as_data_set, as_table


def fit_missing(
    x: Any,
    /,
    n_components: int,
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
) -> PCAResult:
    """Fit data with missing entries, by a probabilistic PCA model of the other entries.

    `transform` and the per-row scores take incomplete rows with the model that it returns.
    With nothing missing it is `fit`. A row with no value is ignored. A column with none gets zero
    loadings and a NaN mean, and `transform` passes over it.

    Parameters
    ----------
    x : (n, d) array or data frame
        NaN, a null or a mask marks a missing entry. Use `jax.vmap` for a batch.
    n_components : int
        The rank of the model. Unlike in `fit`, it has an effect on every component.
    solver, init, key
        As for `fit`, which gives the start from rows filled with the columns' means.
    center, scale, weights, ddof
        As for `fit`. `scale=True` divides by the deviation of the entries that a column has.
    tol : float, optional
        It stops when a step moves no component, nor the mean or the noise, by more than this share
        of its own size. That is `info.residual`. The default is 9e-5 in float32, 4e-9 in float64.
    max_steps : int, optional
        The default is 1000.

    Examples
    --------
    >>> holed = np.where(np.arange(600).reshape(150, 4) % 7, x, np.nan)
    >>> round(float(jaxpca.fit_missing(holed, 2).explained_variance[0]), 1)
    4.2
    """
    options = as_options(solver, center, scale, ddof, max_steps)
    table = as_data_set(x, weights, options.ddof, holes=True)
    x, weights, names = table
    if n_components is None:
        raise TypeError("n_components must be an integer: it is the rank that fills the holes.")
    hints, options = as_hints(x.shape, n_components, options, init, key, tol, scale, names)
    if table.on_host:
        count = (~np.isnan(x).all(1) * (1 if weights is None else weights)).sum(dtype=float)
        require_enough(count, options.ddof, 0, "The count of rows that have a value")
    table.require_no_inf()
    model = dataclasses.replace(fit_table(table, hints, options), allows_missing=True)
    return named(model, names)


def impute(model: PCAResult, x: Any, /) -> Array:
    """Fill each missing entry with the value that a model expects, given the rest of its row.

    Parameters
    ----------
    model : PCAResult
        It may come from `fit_missing`, or from any other fit.
    x : (d,) or (..., d) array or data frame
        As for `transform`. NaN, a null or a mask marks a missing entry.

    Returns
    -------
    array
        It is `x` with the missing entries filled in. A frame's columns stay in their own order.
        A row with no value gets the mean, and a column in which the fit found none stays NaN.

    Examples
    --------
    >>> round(float(jaxpca.impute(jaxpca.fit(x, 2), [5.1, 3.5, np.nan, 0.2])[2]), 1)
    1.6
    """
    require_model(model)
    table = as_table(x, holes=True)
    require_match("x", table.x, model, -1)
    return fill_in(model, table)
