"""The labels that put rows into groups, on their way in."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpca._base.floats import loses_digits, wide_dtype
from jaxpca._base.host import is_concrete, on_host, subtract
from jaxpca._base.numerics import namespace
from jaxpca._input import arguments as check
from jaxpca._input.arrays import in_row_order
from jaxpca._input.containers import as_array
from jaxpca._input.device import Placed, integer_deviations, is_wide_integer, to_device
from jaxpca._input.frames import index_of
from jaxpca._input.table import Table

_ENCODE = "Encode other labels first, as with np.unique(labels, return_inverse=True)[1]."


def as_labels(labels: Any, n_groups: Any, n: int, rows: Any) -> tuple[Any, int]:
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


def counted_rows(table: Table, labels: Any) -> Table:
    """With a weight of 0 for each row that is left out."""
    if not is_concrete(labels) or not table.on_host or labels.min() >= 0:
        return table
    is_in = np.asarray(labels) >= 0
    return table._replace(weights=is_in if table.weights is None else table.weights * is_in)


def groups_to_device(
    table: Table, labels: Any, n_groups: int, center: bool, scaled: bool, length: int | None
) -> Placed:
    """As `to_device`, with an origin for each group: one of its own rows."""
    x, weights, _ = table
    is_precise = table.on_host and is_concrete(labels) and loses_digits(x.dtype)
    if not center or not (is_precise or (not on_host(x) and is_wide_integer(x.dtype))):
        return to_device(table, center, scaled, length)
    xp = namespace(x)
    labels = xp.asarray(labels)
    counts = (labels >= 0) & (True if weights is None else xp.asarray(weights) != 0)
    places = xp.where(counts, labels, n_groups)  # the last place takes the rows that do not count
    if is_precise:
        origin = np.zeros((n_groups + 1, x.shape[1]), wide_dtype(x.dtype))
        origin[places] = x
        with np.errstate(all="ignore"):
            table = table._replace(x=subtract(x, origin[places]))
        return Placed(to_device(table, False, scaled, length).rows, origin[:-1])
    peaks = jax.ops.segment_max(x, places, n_groups).astype(table.dtype)
    deviations = integer_deviations(x[:, None], jnp.take(peaks, labels, 0, mode="clip"))[:, 0]
    return Placed(to_device(table._replace(x=deviations), False).rows, peaks)
