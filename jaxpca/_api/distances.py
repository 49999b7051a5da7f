"""How far each row lies from a model, along its components and away from them."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxpca._base.host import on_host, private_copy
from jaxpca._base.results import PCAResult
from jaxpca._impl.model import mean_square_per_direction
from jaxpca._impl.rowwise import as_samples, for_each_row, on_the_host
from jaxpca._input.arrays import as_optional
from jaxpca._input.containers import is_sparse
from jaxpca._model.projection import LOG_DENSITY, SPARSE_T2, T2, Axes, Q


def hotelling_t2(model: PCAResult, x: Any, /) -> Array:
    """Hotelling's T² of each row: `Σ |score|² / λ` over the components of non-zero variance.

    It is large for a row that is extreme along the components.

    Parameters
    ----------
    model : PCAResult
    x : (d,) or (..., d) array
        As for `transform`.

    Returns
    -------
    (...) array

    Examples
    --------
    >>> round(float(jaxpca.hotelling_t2(jaxpca.fit(x, 2), x).sum()) / 149, 3)
    2.0
    """
    table = as_samples(model, x)
    return for_each_row(SPARSE_T2 if is_sparse(table.x) else T2, Axes.of(model), table)


def q_residual(model: PCAResult, x: Any, /) -> Array:
    """The squared distance of each row, after scaling, from the span of the components.

    It is large for a row that breaks the model's correlations.

    Parameters
    ----------
    model : PCAResult
    x : (d,) or (..., d) array
        As for `transform`.

    Returns
    -------
    (...) array

    Examples
    --------
    >>> int(jaxpca.q_residual(jaxpca.fit(x, 2), x).argmax())
    100
    """
    table = as_samples(model, x)
    return for_each_row(Q, Axes.of(model), table)


def noise_variance(model: PCAResult, x: Any, /, *, weights: Any = None) -> Array:
    """The mean variance of `x`, after scaling, along the `d - k` directions that a model lacks.

    It is `Σ weight · q_residual / (n - ddof) / (d - k)` with the model's `ddof`, and 0 if `k = d`.

    Parameters
    ----------
    model : PCAResult
    x : (..., d) array
        As for `transform`. Usually the rows that were fitted.
    weights : (...) array, optional
        As for `fit`.

    Returns
    -------
    float array
        One for each element of a batch of models.

    Examples
    --------
    >>> round(float(jaxpca.noise_variance(jaxpca.fit(x, 2), x)), 3)
    0.051
    """
    table, axes = as_samples(model, x, weights), Axes.of(model)
    table = table.flattened() if model.components.ndim == 2 else table
    table.require_enough(model.ddof)
    q = on_the_host(Q, axes, table, "x")
    if q is None:
        return mean_square_per_direction(
            for_each_row(Q, axes, table), table.weights, axes, ddof=model.ddof
        )
    weights = np.ones(len(q)) if table.weights is None else table.weights.astype(float)
    directions = max(jax.tree.map(np.asarray, axes).lacking, 1)
    mean_square = weights @ q / (weights.sum() - model.ddof) / directions
    return jax.device_put(np.asarray(mean_square, q.dtype))


def log_likelihood(model: PCAResult, x: Any, noise_variance: float | Array, /) -> Array:
    """The log density of each row under probabilistic PCA, in the units of `x`.

    The scaled rows are normal, with the model's variances along its components and
    `noise_variance` in every other direction. Complex rows are circular normal.

    Parameters
    ----------
    model : PCAResult
    x : (d,) or (..., d) array
        As for `transform`.
    noise_variance : float, or one for each element of a batch
        Usually from `jaxpca.noise_variance`. A component's variance that is lower is raised to it.

    Returns
    -------
    (...) array
        NaN if some direction is left with no variance.

    Examples
    --------
    >>> model = jaxpca.fit(x, 2)
    >>> round(float(jaxpca.log_likelihood(model, x, jaxpca.noise_variance(model, x)).mean()), 2)
    -2.7
    """
    table = as_samples(model, x)
    *batch, k, d = model.components.shape
    noise = as_optional("noise_variance", noise_variance, (), tuple(batch))
    if noise is None or noise.dtype.kind in "bc":
        raise TypeError(f"noise_variance must be a real number, got {noise_variance!r}.")
    if on_host(noise) and (noise <= 0 if k < d else noise < 0).any():
        raise ValueError(
            f"noise_variance must be positive, got {noise.min()}. If the rows leave none, fit "
            "fewer components than their rank."
        )
    axes = Axes.of(model)._replace(noise=jax.device_put(private_copy(noise)))
    return for_each_row(LOG_DENSITY, axes, table)
