"""Fitting each group of rows, as an element of a batch."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpca._autodiff.eigenpairs import leading_pairs
from jaxpca._base.floats import loses_digits, wide_dtype
from jaxpca._base.host import is_concrete, on_host, subtract
from jaxpca._base.noise import count_slack
from jaxpca._base.numerics import namespace
from jaxpca._base.program import program
from jaxpca._base.results import PCAResult
from jaxpca._data.dense import RowSource
from jaxpca._data.groups import GroupSource
from jaxpca._data.problem import Hints, Options
from jaxpca._input import arguments as check
from jaxpca._input.containers import as_array
from jaxpca._input.device import Placed, integer_deviations, is_wide_integer, to_device
from jaxpca._input.frames import index_of
from jaxpca._input.names import named
from jaxpca._input.options import as_hints, as_options
from jaxpca._input.placement import padded_rows
from jaxpca._input.table import Table, as_table, as_weights, in_row_order
from jaxpca._model.fitting import as_result, pose_batch, voided
from jaxpca._model.mean import with_origin

_ENCODE = "Encode other labels first, as with np.unique(labels, return_inverse=True)[1]."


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
    labels, n_groups = _as_labels(labels, n_groups, n, x)
    table = table._replace(weights=as_weights(weights, (n,), x))
    if is_concrete(labels) and table.on_host and labels.min() < 0:  # those rows may hold anything
        is_in = np.asarray(labels) >= 0
        table = table._replace(weights=is_in if weights is None else table.weights * is_in)
    hints, options = as_hints((n_groups, n, d), n_components, options, init, key, tol, scale, names)
    length = None
    if not isinstance(labels, Array):
        table.require_finite()
        length = padded_rows(n, d) if table.host_platform(hints) else None
    rows, origin = _to_device(table, labels, n_groups, options, length)
    if length:
        labels = np.pad(labels, (0, length - n), constant_values=-1)
    models = _fit(rows, labels, hints, n_groups=n_groups, options=options)
    return named(with_origin(models, origin), names)


def _as_labels(labels: Any, n_groups: Any, n: int, rows: Any) -> tuple[Any, int]:
    """A label for each of `n` rows, and the number of groups. `rows` is the caller's data."""
    try:
        numbers = as_array("labels", labels)
    except ValueError as error:
        raise ValueError(f"labels must be one integer for each row. {_ENCODE}") from error
    if numbers.dtype.kind not in "iub":
        raise TypeError(f"labels must be integers, got {numbers.dtype}. {_ENCODE}")
    labels = numbers if index_of(labels) is None else in_row_order("labels", labels, rows)
    check.shape("labels, one for each row,", labels, (n,))
    if n_groups is None:
        if not is_concrete(labels):
            raise TypeError("n_groups must be given when the labels are traced, as it sets shapes.")
        n_groups = int(np.asarray(labels).max()) + 1
        if n_groups < 1:
            raise ValueError("All labels are negative, which leaves every row out.")
        if n_groups > n:
            raise ValueError(
                f"labels has {n_groups - 1:,}, but there are only {n:,} rows, so most groups would "
                f"be empty. Labels count from 0. {_ENCODE} Or pass n_groups."
            )
    n_groups = check.integer("n_groups", n_groups, 1)
    if n_groups >= 2**30 - 1:
        raise ValueError(f"There cannot be {n_groups:,} groups. {_ENCODE}")
    if not on_host(labels):
        return labels.astype("int32") if labels.dtype.itemsize < 4 else labels, n_groups
    if labels.max() >= n_groups:
        raise ValueError(
            f"labels has {labels.max()} in row {labels.argmax()}, but n_groups is {n_groups}. "
            "Labels count from 0, and a negative one leaves its row out."
        )
    return np.maximum(labels.astype(np.int64), -1).astype(np.int32), n_groups


def _to_device(table: Table, labels: Any, n_groups: int, options: Options, length: Any) -> Placed:
    """As `to_device`, with an origin for each group: one of its own rows."""
    x, weights, _ = table
    is_precise = table.on_host and is_concrete(labels) and loses_digits(x.dtype)
    if not options.center or not (is_precise or (not on_host(x) and is_wide_integer(x.dtype))):
        return to_device(table, options.center, options.scale, length)
    xp = namespace(x)
    labels = xp.asarray(labels)
    counts = (labels >= 0) & (True if weights is None else xp.asarray(weights) != 0)
    places = xp.where(counts, labels, n_groups)  # the last place takes the rows that do not count
    if is_precise:
        origin = np.zeros((n_groups + 1, x.shape[1]), wide_dtype(x.dtype))
        origin[places] = x
        with np.errstate(all="ignore"):
            table = table._replace(x=subtract(x, origin[places]))
        return to_device(table, False, options.scale, length)[0], origin[:-1]
    peaks = jax.ops.segment_max(x, places, n_groups).astype(table.dtype)
    deviations = integer_deviations(x[:, None], jnp.take(peaks, labels, 0, mode="clip"))[:, 0]
    return RowSource(deviations, weights), peaks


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
