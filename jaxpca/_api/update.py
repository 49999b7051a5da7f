"""Adding rows to moments."""

import dataclasses
from typing import Any

from jax import Array

from jaxpca._base.host import is_scipy
from jaxpca._base.results import Moments
from jaxpca._impl.moments import bare, of_precise_rows, require_moments
from jaxpca._impl.update import update_by_numpy, update_compiled
from jaxpca._input import arguments as check
from jaxpca._input.arrays import require_castable
from jaxpca._input.names import named, names_of
from jaxpca._input.table import as_table


def update_moments(
    moments: Moments, x: Any, /, *, weights: Any = None, decay: float | Array | None = None
) -> Moments:
    """Add a chunk of rows.

    Parameters
    ----------
    moments : Moments
    x : (..., d) array, data frame or `scipy.sparse` matrix
        All axes but the last are rows, as in `(batch, time, d)`. It may be empty or fully masked.
        The moments keep their own dtype.
    weights : (...) array, optional
        As for `fit`.
    decay : float, optional
        A factor from 0 to 1, which multiplies the weights of all earlier rows. Those are then no
        counts, so read the moments with `ddof=0`.

    Returns
    -------
    Moments
        If a JAX array held bad values, they are NaN, and later updates leave them so.

    Examples
    --------
    >>> jaxpca.update_moments(jaxpca.init_moments(4), x)
    Moments(count=150, mean=[5.843, 3.057, 3.758, 1.199])
    """
    require_moments(moments)
    table, d = as_table(x, weights, sparse=is_scipy(x)), len(moments.mean)
    if table.x.shape[-1] != d:
        raise ValueError(
            f"x has {table.x.shape[-1]} columns, but the moments have {d} features. Its shape "
            f"is {table.x.shape}, and the features must be on its last axis."
        )
    require_castable("x", table.x, moments.mean.dtype)
    table, decay = table.in_order_of(names_of(moments)), check.number("decay", decay, most=1)
    platform = table.host_platform(moments, decay)
    if platform == "cpu":
        updated = update_by_numpy(moments, table, decay)
    else:
        updated = update_compiled(bare(moments), table, decay, padded=platform is not None)
    if moments._is_far:
        updated = dataclasses.replace(updated, _is_far=True)
    return named(of_precise_rows(updated) if table.is_precise else updated, table.names)
