"""Fitting each group of rows, as an element of a batch.

Groups of about one size are padded to it. Others are each reduced to d rows with their covariance.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpca._api.fit import fit_dense
from jaxpca._autodiff.eigenpairs import leading_pairs
from jaxpca._base.batches import as_batch, from_batch
from jaxpca._base.floats import real_dtype
from jaxpca._base.host import is_concrete
from jaxpca._base.noise import count_slack
from jaxpca._base.numerics import divide, root
from jaxpca._base.program import program
from jaxpca._base.results import PCAResult
from jaxpca._data import groups
from jaxpca._data.covariance import CovarianceSource
from jaxpca._data.dense import RowSource
from jaxpca._data.triangles import triangles
from jaxpca._engine.problem import Hints, Options
from jaxpca._input import arguments as check
from jaxpca._input.arrays import as_weights
from jaxpca._input.labels import as_labels, counted_rows, groups_to_device
from jaxpca._input.names import named
from jaxpca._input.options import as_hints, as_options
from jaxpca._input.placement import round_up
from jaxpca._input.table import as_table
from jaxpca._model.fitting import as_result, pose_batch, voided
from jaxpca._model.mean import with_origin

_MOST_PADDED = 3  # times the rows


def fit_groups(
    x: Any,
    labels: Any,
    /,
    n_components: int | None = None,
    *,
    n_groups: int | None = None,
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
    """Fit one model to each group of rows, such as each class, cluster or voxel.

    Each group is centred on its own mean, and is fitted as accurately as `fit` would fit it. The
    groups may have any sizes, and the time hardly depends on their number.

    Parameters
    ----------
    x : (n, d) array or data frame
    labels : (n,) array of integers
        The group of each row, counted from 0, in any order. A negative label leaves its row out,
        even if that holds NaN. A Series is aligned with a frame's rows by its index.
    n_components : int, optional
        The default is `min(n, d)`. A group of lower rank gets variances of 0 for the rest.
    n_groups : int, optional
        The default is the largest label plus 1. It must be given if the labels are traced.
    init : (n_groups, k, d) or (k, d) array, optional
    scale : bool, (n_groups, d) or (d,) array
    solver, center, weights, ddof, key, tol, max_steps
        As for `fit`.

    Returns
    -------
    PCAResult
        A batch of `n_groups` models, of which `models[i]` is one. A group with too few rows is NaN
        and has `info.converged` false. It does not affect the others.

    Raises
    ------
    ValueError
        For bad values in host data, and for a host label of `n_groups` or more. Such a label in a
        JAX array makes all models NaN.

    Examples
    --------
    >>> species = np.repeat([0, 1, 2], 50)
    >>> models = jaxpca.fit_groups(x, species, 2)
    >>> models.components.shape, round(float(models[2].explained_variance[0]), 3)
    ((3, 2, 4), 0.695)
    """
    options = as_options(solver, center, scale, ddof, max_steps)
    table = as_table(x)
    check.matrix(table.x)
    (n, d), names = table.x.shape, table.names
    labels, n_groups = as_labels(labels, n_groups, n, x)
    table = counted_rows(table._replace(weights=as_weights(weights, (n,), x)), labels)
    hints, options = as_hints((n_groups, n, d), n_components, options, init, key, tol, scale, names)
    if not isinstance(labels, Array):
        table.require_finite()
    rows, origin = groups_to_device(table, labels, n_groups, options.center, options.scale)
    places = _padded_places(labels, n_groups, d, options.k)
    if places is None:
        models = _fit_reduced(rows, labels, hints, n_groups=n_groups, options=options)
    else:
        batch, count = _padded(rows, jax.device_put(places), ddof=options.ddof)
        models = dataclasses.replace(fit_dense(batch, hints, options=options), n_samples=count)
    return named(with_origin(models, origin), names)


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
    constants = as_batch(lax.stop_gradient((blocks, spread, is_valid)))
    factors, is_found = from_batch(triangles(constants, options.center))

    # An invalid group is solved as if it were constant, so that no NaN reaches a gradient.
    varies = jnp.broadcast_to(is_valid[:, None], spread.unit.shape)
    if options.scale:
        varies &= ~groups.flat_columns(lax.stop_gradient(spread), add)
    correction = jnp.where(is_valid, divide(count, count - options.ddof), 0)[:, None]
    factors *= lax.stop_gradient(root(d * correction))[:, None]
    factors = jnp.where(varies[:, None], factors, 0)
    matrix = jnp.where(varies[:, None] & varies[..., None], spread.matrix, 0)
    matrix *= correction[..., None]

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


def _padded_places(labels: Any, n_groups: int, d: int, k: int) -> np.ndarray | None:
    """The rows of each group, and then places past the end. None if that is too much padding."""
    if not is_concrete(labels) or np.asarray(labels).max() >= n_groups:
        return None
    keys = np.maximum(np.asarray(labels, np.int64), -1) + 1
    sizes = np.bincount(keys, minlength=n_groups + 1)  # first, of the rows that are left out
    n, length = len(labels), round_up(max(int(sizes[1:].max()), k), fine=True)
    if n_groups * length > max(_MOST_PADDED * n, n_groups * d):
        return None
    # Sorting the labels with their places in the low bits is twice as fast as `argsort`.
    order = np.sort(keys << 32 | np.arange(n)).astype(np.int32)
    places = np.full((n_groups, length), n, np.int32)
    places[np.arange(length) < sizes[1:, None]] = order[sizes[0] :]
    return places
