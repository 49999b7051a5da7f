"""How far each row lies from a model, along its components and away from them."""

from typing import Any

import jax
from jax import Array

from jaxpca._base.host import on_host, private_copy
from jaxpca._base.results import PCAResult
from jaxpca._impl.noise import pooled_noise
from jaxpca._impl.rowwise import as_samples, score_rows
from jaxpca._input.arrays import as_optional
from jaxpca._input.containers import is_sparse
from jaxpca._model.projection import LOG_DENSITY, SPARSE_T2, T2, Q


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
    return score_rows(SPARSE_T2 if is_sparse(table.x) else T2, model, table)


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
    return score_rows(Q, model, as_samples(model, x))


def noise_variance(model: PCAResult, x: Any, /, *, weights: Any = None) -> Array:
    """The mean variance of `x`, after scaling, along the `d - k` directions that a model lacks.

    It is `Σ weight · q_residual / (n - ddof) / (d - k)` with the model's `ddof`, and 0 if `k = d`.
    Rows with missing entries count by the degrees of freedom that their other entries have.

    Parameters
    ----------
    model : PCAResult
    x : (..., d) array
        As for `transform`. These are usually the rows that were fitted.
    weights : (...) array, optional
        As for `fit`.

    Returns
    -------
    float array
        A batch of models gets one for each element.

    Examples
    --------
    >>> round(float(jaxpca.noise_variance(jaxpca.fit(x, 2), x)), 3)
    0.051
    """
    table = as_samples(model, x, weights)
    table = table.flattened() if model.components.ndim == 2 else table
    table.require_enough(model.ddof)
    return pooled_noise(model, table)


def log_likelihood(model: PCAResult, x: Any, noise_variance: float | Array, /) -> Array:
    """The log density of each row under probabilistic PCA, in the units of `x`.

    The scaled rows are normal, with the model's variances along its components and
    `noise_variance` in every other direction. Complex rows are circular normal. For a row with
    missing entries it is the density of its other entries.

    Parameters
    ----------
    model : PCAResult
    x : (d,) or (..., d) array
        As for `transform`.
    noise_variance : float, or one for each element of a batch
        It usually comes from `jaxpca.noise_variance`. If a component's variance is lower, that is
        raised to it.

    Returns
    -------
    (...) array
        It is NaN if some direction is left with no variance.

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
    return score_rows(LOG_DENSITY, model, table, jax.device_put(private_copy(noise)))
