"""A model's functions of each row: its scores, the way back, and its distances from the model."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxpca._base.host import on_host, private_copy
from jaxpca._base.numerics import divide, namespace
from jaxpca._base.program import leading_axes, program
from jaxpca._base.results import KernelPCAResult, PCAResult
from jaxpca._data.dense import RowSource
from jaxpca._input import arguments as check
from jaxpca._input import rowwise
from jaxpca._input.containers import is_sparse
from jaxpca._input.names import names_of
from jaxpca._input.table import as_optional, as_table, as_weights
from jaxpca._model import projection
from jaxpca._model.incomplete import Q_AND_FREEDOM
from jaxpca._model.projection import Axes


def transform(
    model: PCAResult | KernelPCAResult, x: Any, /, *, whiten: bool = False, weights: Any = None
) -> Array:
    """The scores of samples: `((x - mean) / scale) @ components.conj().T`.

    Parameters
    ----------
    model : PCAResult or KernelPCAResult
    x : (d,) or (..., d) array, data frame or sparse matrix
        For a batch of models, `(..., m, d)` with as many axes as `model.components`. A frame or
        a Series is aligned with `model.feature_names`. For a model from `fit_missing`, dense rows
        may have missing entries, and get the scores that it expects, given their other entries.
        For a model from `fit_kernel`, `x` is the kernel of the new rows with the `n` training
        rows, of shape `(..., m, n)` and not centred.
    whiten : bool
        Whether to scale the scores to unit variance. Along a component of no variance they are 0.
    weights : (...) array, optional
        A row of weight 0 gives zeros, even if it holds NaN. Other weights have no effect.

    Returns
    -------
    (..., k) array

    Examples
    --------
    >>> scores = jaxpca.transform(jaxpca.fit(x, 2), x, whiten=True)
    >>> scores.shape, round(float(scores[:, 0].var(ddof=1)), 3)
    ((150, 2), 1.0)
    """
    whiten = check.flag("whiten", whiten)
    if isinstance(model, KernelPCAResult):
        return _score_kernel(model, x, weights, whiten)
    function = projection.WHITE_SCORES if whiten else projection.SCORES
    return rowwise.score_rows(function, model, rowwise.as_samples(model, x, weights))


def inverse_transform(model: PCAResult, scores: Any, /, *, whiten: bool = False) -> Array:
    """The samples that have these scores: `(scores @ components) * scale + mean`.

    Parameters
    ----------
    model : PCAResult
    scores : (k,) or (..., k) array
    whiten : bool
        Whether the scores were whitened.

    Returns
    -------
    (..., d) array

    Examples
    --------
    >>> model = jaxpca.fit(x)
    >>> np.allclose(jaxpca.inverse_transform(model, jaxpca.transform(model, x)), x, atol=1e-4)
    True
    """
    rowwise.require_model(model)
    table = as_table(scores, name="scores")
    rowwise.require_match("scores", table.x, model, -2)
    function = projection.SAMPLES_OF_WHITE if check.flag("whiten", whiten) else projection.SAMPLES
    return rowwise.for_each_row(function, Axes.of(model), table, "scores")


def hotelling_t2(model: PCAResult, x: Any, /) -> Array:
    """Hotelling's T² of each row: `Σ |score|² / λ` over the components of non-zero variance.

    It is large for a row that is extreme along the components.

    Parameters
    ----------
    model : PCAResult
    x : (d,) or (..., d) array
        As for `transform`. The result has the shape `(...)`.

    Examples
    --------
    >>> round(float(jaxpca.hotelling_t2(jaxpca.fit(x, 2), x).sum()) / 149, 3)
    2.0
    """
    table = rowwise.as_samples(model, x)
    function = projection.SPARSE_T2 if is_sparse(table.x) else projection.T2
    return rowwise.score_rows(function, model, table)


def q_residual(model: PCAResult, x: Any, /) -> Array:
    """The squared distance of each row, after scaling, from the span of the components.

    It is large for a row that breaks the model's correlations.

    Parameters
    ----------
    model : PCAResult
    x : (d,) or (..., d) array
        As for `transform`. The result has the shape `(...)`.

    Examples
    --------
    >>> int(jaxpca.q_residual(jaxpca.fit(x, 2), x).argmax())
    100
    """
    return rowwise.score_rows(projection.Q, model, rowwise.as_samples(model, x))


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
    table = rowwise.as_samples(model, x, weights)
    table = table.flattened() if model.components.ndim == 2 else table
    table.require_enough(model.ddof)
    function, axes = projection.Q, Axes.of(model)
    if rowwise.may_have_holes(model, table):
        function, axes = Q_AND_FREEDOM, axes._replace(total=model.total_variance)
    figures = rowwise.results_of(function, axes, table)
    if not on_host(figures):
        return _pooled_on_device(figures, table.weights, axes, ddof=model.ddof)
    noise = _pooled(figures.astype(float), table.weights, axes.on_host(), ddof=model.ddof)
    return jax.device_put(np.asarray(noise, figures.dtype))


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
    table = rowwise.as_samples(model, x)
    *batch, k, d = model.components.shape
    noise = as_optional("noise_variance", noise_variance, (), tuple(batch))
    if noise is None or noise.dtype.kind in "bc":
        raise TypeError(f"noise_variance must be a real number, got {noise_variance!r}.")
    if on_host(noise) and (noise <= 0 if k < d else noise < 0).any():
        raise ValueError(
            f"noise_variance must be positive, got {noise.min()}. If the rows leave none, fit "
            "fewer components than their rank."
        )
    return rowwise.score_rows(
        projection.LOG_DENSITY, model, table, jax.device_put(private_copy(noise))
    )


def _score_kernel(model: KernelPCAResult, kernel: Any, weights: Any, whiten: bool) -> Array:
    """The training rows take the place of the columns, and the coefficients that of components."""
    *batch, n = model.kernel_mean.shape
    table = as_table(kernel, name="kernel")
    if table.x.shape[-1] != n:
        raise ValueError(
            f"A kernel model takes the kernel of the new rows with its {n} training rows, of "
            f"shape (m, {n}), got {table.x.shape}."
        )
    ones = np.ones(model.kernel_mean.shape, model.explained_variance.dtype)
    fields = model.coefficients, model.explained_variance, model.kernel_mean, ones
    axes = Axes(*fields, mean_remainder=model.mean_remainder)
    rowwise.require_match("kernel", table.x, axes, -1)
    weights = as_weights(weights, table.x.shape[:-1], kernel, bool(batch))
    table = table._replace(weights=weights).in_order_of(names_of(model), "kernel")
    return rowwise.for_each_row(
        projection.kernel_scores(model.centered, whiten), axes, table, "kernel"
    )


def _pooled(figures: Any, weights: Any, axes: Axes, *, ddof: float) -> Any:
    """`figures` is each row's `Q`, and for incomplete rows also its degrees of freedom."""
    xp = namespace(figures)
    if weights is None:
        weights = xp.ones(figures.shape[axes.mean.ndim - 1], figures.dtype)
    elif xp is np:
        weights = weights.astype(float)
    else:
        weights = RowSource(figures, weights).guarded(ddof).weights
    count = weights.sum(-1, keepdims=True)
    q, freedom = figures, axes.lacking
    if axes.total is not None:
        q, freedom = figures[..., 0], (figures[..., 1] * (weights / count)).sum(-1)
    squares = (q * (weights / xp.where(count > ddof, count - ddof, xp.nan))).sum(-1)
    return squares * divide(1, xp.maximum(freedom, 0))


_pooled_on_device = program(_pooled, lambda q, _, axes: leading_axes(q, axes.mean.ndim - 1))
