"""Fitting each group of rows, as an element of a batch.

Groups of about one size are padded to it. Others are each reduced to d rows with their covariance.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpca._autodiff.eigenpairs import leading_pairs
from jaxpca._base.floats import real_dtype
from jaxpca._base.noise import count_slack
from jaxpca._base.numerics import divide, root
from jaxpca._base.printing import is_concrete
from jaxpca._base.program import program
from jaxpca._base.results import PCAResult
from jaxpca._data import groups
from jaxpca._data.covariance import CovarianceSource
from jaxpca._data.dense import RowSource
from jaxpca._data.triangles import triangles
from jaxpca._engine.problem import Options
from jaxpca._impl.fitting import as_result, fit_dense, pose_batch, voided
from jaxpca._impl.options import Hints
from jaxpca._input.placement import round_up

_MOST_PADDED = 3  # times the rows


def _checked_weights(rows: RowSource) -> Array:
    """In the working dtype, with NaN for a faulty one."""
    real = real_dtype(rows.dtype)
    if rows.weights is None:
        return jnp.ones(len(rows.x), real)
    return jnp.where(rows.weights >= 0, rows.weights.astype(real), jnp.nan)


@program
def _fit_reduced(
    rows: RowSource, labels: Array, hints: Hints, *, n_groups: int, options: Options
) -> PCAResult:
    d, given = rows.x.shape[1], rows.dtype if rows.weights is None else rows.weights.dtype
    # Labels are often constants of a user's `jit`, which XLA would sort for minutes as it compiles.
    labels = lax.optimization_barrier(labels)
    has_stray_label = (labels >= n_groups).any()
    labels = jnp.where((labels < 0) | (labels >= n_groups), n_groups, labels.astype("int32"))
    rows = RowSource(rows.x.astype(rows.dtype), _checked_weights(rows))
    blocks = groups.in_blocks(rows, labels, n_groups)
    add = groups.Adder.of(blocks.groups, n_groups)
    spread = groups.measure(blocks, add, options.center)

    count = spread.n_samples
    is_valid = count * (1 - count_slack(given, rows.dtype)) > options.ddof
    is_valid &= jnp.isfinite(spread.matrix).all((1, 2)) & ~has_stray_label
    factors, is_found = triangles(lax.stop_gradient(spread), add, is_valid)

    # An invalid group is solved as if it were constant, so that no NaN reaches a gradient.
    varies = jnp.broadcast_to(is_valid[:, None], spread.unit.shape)
    if options.scale:
        varies &= ~groups.flat_columns(lax.stop_gradient(spread), add)
    correction = jnp.where(is_valid, divide(count, count - options.ddof), 0)[:, None]
    factors = factors * (spread.unit * lax.stop_gradient(root(d * correction)))[:, None]
    factors = jnp.where(varies[:, None], factors, 0)
    matrix = (
        jnp.where(varies[:, None] & varies[..., None], spread.matrix, 0) * correction[..., None]
    )

    # The triangles give the values, with all the digits of the rows. The matrices are smooth
    # where a group is singular, and give the derivatives.
    problem = pose_batch(RowSource(factors, None), hints)
    problem = problem._replace(smooth=CovarianceSource(matrix, spread.unit, 0 * spread.mean, count))
    answer = leading_pairs(problem, options._replace(center=False, ddof=0))
    info = dataclasses.replace(answer.info, converged=answer.info.converged & is_found)
    # A triangle has d rows however few its group has, so the engine cannot bound its rank.
    rank = add((blocks.weights != 0).sum(1)) - options.center
    variances = jnp.where(jnp.arange(options.k) < rank[:, None], answer.variances, 0)
    answer = answer._replace(variances=variances, mean=spread.mean, n_samples=count, info=info)
    return voided(as_result(answer, problem, options), is_valid)


@program
def _padded(rows: RowSource, places: Array, *, ddof: float) -> tuple[RowSource, Array]:
    """The groups as a batch, and their counts."""
    x = rows.x.at[places].get(mode="clip")
    if rows.weights is None:
        weights = places < len(rows.x)
    else:
        weights = rows.weights.at[places].get(mode="fill", fill_value=0)
    # The NaN of a group with too few rows must not reach the gradient, nor any through its padding.
    count = weights.sum(-1, dtype=real_dtype(rows.dtype))
    is_smooth = (count[:, None] > ddof) & (places < len(rows.x))
    x = jnp.where(is_smooth[..., None], x, lax.stop_gradient(x))
    return RowSource(x, jnp.where(is_smooth, weights, lax.stop_gradient(weights))), count


def _padded_places(labels: np.ndarray, n_groups: int, d: int, k: int) -> np.ndarray | None:
    """The rows of each group, and then places past the end. None if that is too much padding."""
    if labels.max() >= n_groups:
        return None
    keys = np.maximum(labels.astype(np.int64), -1) + 1
    sizes = np.bincount(keys, minlength=n_groups + 1)  # first, of the rows that are left out
    n, length = len(labels), round_up(max(int(sizes[1:].max()), k), fine=True)
    if n_groups * length > max(_MOST_PADDED * n, n_groups * d):
        return None
    # Sorting the labels with their places in the low bits is twice as fast as `argsort`.
    order = np.sort(keys << 32 | np.arange(n)).astype(np.int32)
    places = np.full((n_groups, length), n, np.int32)
    places[np.arange(length) < sizes[1:, None]] = order[sizes[0] :]
    return places


def fit_by_labels(
    rows: RowSource, labels: Any, n_groups: int, hints: Hints, options: Options
) -> PCAResult:
    places = None
    if is_concrete(labels):
        places = _padded_places(np.asarray(labels), n_groups, rows.x.shape[1], options.k)
    if places is None:
        return _fit_reduced(rows, labels, hints, n_groups=n_groups, options=options)
    batch, count = _padded(rows, jax.device_put(places), ddof=options.ddof)
    models = fit_dense(batch, hints, options=options)
    return dataclasses.replace(models, n_samples=count)
