"""How far each row lies from a model, along its components and away from them."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpca._api.arrays import as_optional, require_enough
from jaxpca._api.containers import is_scipy
from jaxpca._api.narrowing import on_host
from jaxpca._api.projection import Axes, deviations, for_each_row, in_dense_blocks, white_scores
from jaxpca._api.transform import as_samples
from jaxpca._base.floats import working_dtype
from jaxpca._base.numerics import abs2, adjoint, divide, matmul, root
from jaxpca._base.program import leading_axes, program_split_by
from jaxpca._base.results import PCAResult
from jaxpca._kernels.floors import count_slack
from jaxpca._sources.rows import RowSource
from jaxpca._sources.sparse import SparseSource


def _split(axes: Axes, rows: RowSource) -> tuple[Array, Array]:
    """Each row's scores, and what they leave of it.

    Large scores leave their rounding behind, along the components. A second pass takes it back.
    """
    y, v = deviations(axes, rows), axes.components
    scores = matmul(y, adjoint(v))
    left = y - matmul(scores, v)
    missed = matmul(left, adjoint(v))
    whole = v.shape[-2] == v.shape[-1]
    return scores + missed, 0 * y if whole else left - matmul(missed, v)  # NaN stays NaN


def _lacking(axes: Axes) -> Array:
    """The number of directions besides the components."""
    return (~axes.unseen).sum(-1, axes.scale.dtype) - axes.components.shape[-2]


def _t2(axes: Axes, rows: RowSource) -> Array:
    if isinstance(rows, SparseSource):
        return abs2(white_scores(axes, rows)).sum(-1)
    return abs2(_split(axes, rows)[0] * axes.per_row(divide(1, root(axes.variances)))).sum(-1)


def _q(axes: Axes, rows: RowSource) -> Array:
    if isinstance(rows, SparseSource):
        return in_dense_blocks(_q, axes, rows)
    return abs2(_split(axes, rows)[1]).sum(-1)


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
    rows = as_samples("x", x, model, -1)
    return for_each_row(_t2, Axes.of(model), rows)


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
    rows = as_samples("x", x, model, -1)
    return for_each_row(_q, Axes.of(model), rows)


@program_split_by(lambda q, *_: leading_axes(q, q.ndim - 1))
def _mean_square(q: Array, weights: Array | None, axes: Axes, *, ddof: float) -> Array:
    directions = jnp.maximum(_lacking(axes), 1)
    rows = RowSource(q[..., None], weights).guarded(ddof)
    shares = jnp.ones(q.shape[-1], q.dtype) if rows.weights is None else rows.weights
    count = shares.sum(-1, keepdims=True)
    return (q * (shares / jnp.where(count > ddof, count - ddof, jnp.nan))).sum(-1) / directions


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
        One for each member of a batch of models.

    Examples
    --------
    >>> round(float(jaxpca.noise_variance(jaxpca.fit(x, 2), x)), 3)
    0.051
    """
    x, weights = as_samples("x", x, model, -1, weights)
    *batch, _, d = model.components.shape
    if not batch and x.ndim != 2:
        x, weights = x.reshape(-1, d), None if weights is None else weights.reshape(-1)
    if on_host(weights):
        slack = count_slack(weights.dtype, working_dtype(x.dtype))
        require_enough(weights.sum(-1, dtype=float), model.ddof, slack, "sum(weights)")
    elif weights is None and (on_host(x) or is_scipy(x) or 0 in x.shape):
        require_enough(np.array(x.shape[-2]), model.ddof, 0, "The number of rows")
    q = for_each_row(_q, Axes.of(model), RowSource(x, weights))
    return _mean_square(q, weights, Axes.of(model), ddof=model.ddof)


def _log_density(axes: Axes, rows: RowSource) -> Array:
    if isinstance(rows, SparseSource):
        return in_dense_blocks(_log_density, axes, rows)
    (scores, left), (k, d) = _split(axes, rows), axes.components.shape[-2:]
    noise = jnp.asarray(axes.noise, scores.real.dtype)[..., None]
    noise = jnp.where((noise >= 0) & (noise < jnp.inf), noise, jnp.nan)
    noise = jnp.broadcast_to(noise, (*axes.mean.shape[:-1], 1))
    variances = jnp.where(axes.variances >= noise, axes.variances, noise)
    distance = abs2(scores / axes.per_row(jnp.sqrt(variances))).sum(-1)
    volume = axes.per_row(jnp.log(variances)).sum(-1)
    volume += 2 * axes.per_row(jnp.log(axes.scale)).sum(-1)
    if k < d:
        distance += abs2(left / axes.per_row(jnp.sqrt(noise))).sum(-1)
        volume += axes.per_row(_lacking(axes)[..., None] * jnp.log(noise)).sum(-1)
    parts = 2 if jnp.iscomplexobj(scores) else 1  # real numbers in an entry
    columns = axes.per_row(~axes.unseen).sum(-1, volume.dtype)
    return -parts / 2 * (distance + volume + columns * math.log(2 * math.pi / parts))


def log_likelihood(model: PCAResult, x: Any, noise_variance: float | Array, /) -> Array:
    """The log density of each row under probabilistic PCA, in the units of `x`.

    The scaled rows are normal, with the model's variances along its components and
    `noise_variance` in every other direction. Complex rows are circular normal.

    Parameters
    ----------
    model : PCAResult
    x : (d,) or (..., d) array
        As for `transform`.
    noise_variance : float, or one for each member of a batch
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
    rows = as_samples("x", x, model, -1)
    *batch, k, d = model.components.shape
    noise = as_optional("noise_variance", noise_variance, (), tuple(batch))
    if noise is None or noise.dtype.kind in "bc":
        raise TypeError(f"noise_variance must be a real number, got {noise_variance!r}.")
    if on_host(noise) and (noise <= 0 if k < d else noise < 0).any():
        raise ValueError(
            f"noise_variance must be positive, got {noise.min()}. If the rows leave none, fit "
            "fewer components than their rank."
        )
    return for_each_row(_log_density, Axes.of(model)._replace(noise=jax.device_put(noise)), rows)
