"""Fitting each group of rows, as an element of a batch."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpca._autodiff.eigenpairs import leading_pairs
from jaxpca._base.noise import count_slack
from jaxpca._base.program import program
from jaxpca._base.results import PCAResult
from jaxpca._data.dense import RowSource
from jaxpca._data.groups import GroupSource
from jaxpca._engine.problem import Hints, Options
from jaxpca._input import arguments as check
from jaxpca._input.arrays import as_weights
from jaxpca._input.labels import as_labels, counted_rows, groups_to_device
from jaxpca._input.names import named
from jaxpca._input.options import as_hints, as_options
from jaxpca._input.placement import padded_rows
from jaxpca._input.table import as_table
from jaxpca._model.fitting import as_result, pose_batch, voided
from jaxpca._model.mean import with_origin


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
        The default is the largest label plus 1, which may be at most `n`. It must be given if the
        labels are traced.
    init : (n_groups, k, d) or (k, d) array, optional
    scale : bool, (n_groups, d) or (d,) array
    solver, center, weights, ddof, key, tol, max_steps
        As for `fit`. Unless the groups are wide, "svd" is the same as "eigh".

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
    length = None
    if not isinstance(labels, Array):
        table.require_finite()
        length = padded_rows(n, d) if table.host_platform(hints) else None
    rows, origin = groups_to_device(table, labels, n_groups, options.center, options.scale, length)
    if length:
        labels = np.pad(labels, (0, length - n), constant_values=-1)
    models = _fit(rows, labels, hints, n_groups=n_groups, options=options)
    return named(with_origin(models, origin), names)


@program
def _fit(
    rows: RowSource, labels: Array, hints: Hints, *, n_groups: int, options: Options
) -> PCAResult:
    # Labels are often constants of a user's `jit`, which XLA would sort for minutes as it compiles.
    labels = lax.optimization_barrier(labels)
    has_stray_label = (labels >= n_groups).any()
    labels = jnp.where((labels < 0) | (labels >= n_groups), n_groups, labels.astype("int32"))
    # The derivative of groups is a collective over their batch, which a single one does not have.
    groups = GroupSource.of(rows, labels, n_groups)
    problem = pose_batch(groups if n_groups > 1 else groups.padded(len(labels)), hints)
    models = as_result(leading_pairs(problem, options), problem, options)
    slack = count_slack(rows.dtype if rows.weights is None else rows.weights.dtype, rows.dtype)
    return voided(models, (models.n_samples * (1 - slack) > options.ddof) & ~has_stray_label)
