"""Adding rows to moments, by NumPy or by the compiled program."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpca._api.moments import Sum, merged, of_precise_rows, pack_moments, require_moments
from jaxpca._autodiff.scatter import scatter_of
from jaxpca._base.floats import split_float, two_sum
from jaxpca._base.host import is_scipy, spans
from jaxpca._base.program import program
from jaxpca._base.results import Moments
from jaxpca._base.stacks import as_stack, from_stack
from jaxpca._input import arguments as check
from jaxpca._input import placement
from jaxpca._input.arrays import cast, require_castable
from jaxpca._input.chunks import default_rows
from jaxpca._input.device import require_in_range, samples_to_device
from jaxpca._input.names import named, names_of
from jaxpca._input.table import Table, as_table
from jaxpca._numpy import scatter as host
from jaxpca._sources.rows import RowSource


@program
def _absorb(moments: Moments, rows: RowSource, origin: Sum | None, decay: Array | None) -> Moments:
    if decay is not None:
        decay = jnp.where((decay >= 0) & (decay <= 1), decay, jnp.nan).astype(moments.count.dtype)
        count, error = moments.count * decay, moments._count_error * decay
        moments = dataclasses.replace(moments, count=count, _count_error=error)
    if not rows.x.size:
        return moments
    rows = RowSource(rows.x.reshape(-1, len(moments.mean)), jax.tree.map(jnp.ravel, rows.weights))
    if rows.dtype != moments.mean.dtype:
        rows = rows._replace(x=cast("x", rows.x, moments.mean.dtype))
    scatter = scatter_of(as_stack(rows.guarded(None)), True)
    count, shift, offset, unit, _, matrix = from_stack(scatter)
    counted, formed = ((a, jnp.zeros_like(a)) for a in (count, matrix))
    mean = two_sum(shift, offset)
    if origin is not None:
        high, error = two_sum(origin[0].astype(shift.dtype), mean[0])
        mean = two_sum(high, error + origin[1].astype(shift.dtype) + mean[1])
    return merged(moments, pack_moments(counted, mean, unit, formed))


def absorb(
    moments: Moments, table: Table, decay: Array | None = None, length: int | None = None
) -> Moments:
    """Add dense rows by the compiled program. Host rows may be padded to a `length`."""
    rows, origin = samples_to_device(table, center=True, length=length)
    if origin is not None:
        origin = split_float(origin, table.dtype)
    return _absorb(moments, rows, origin, decay)


def _update_compiled(moments: Moments, table: Table, decay: Array | None, padded: bool) -> Moments:
    table.require_finite()
    if not (padded or is_scipy(table.x)) or 0 in table.x.shape:
        return absorb(moments, table, decay)
    table = table.flattened()
    n, d = table.x.shape
    for rows in spans(n, default_rows(d)):
        part = table.part(rows)
        part = part._replace(x=part.x.toarray()) if is_scipy(part.x) else part
        length = placement.padded_length(len(part.x)) if padded else None
        moments, decay = absorb(moments, part, decay, length), None
    return moments


def _update_by_numpy(moments: Moments, table: Table, decay: Array | None) -> Moments:
    dtype, (x, weights, _) = moments.mean.dtype, table.flattened()
    added = host.scatter_of(x, weights, dtype)
    limits = np.finfo(dtype)
    # Bad values and those out of range show in the deviations, so only then is there a search.
    if not limits.tiny < added.deviations.max() < limits.max:
        table.require_finite()
        if limits.bits == 32:
            require_in_range("x", x, weights)
    kept = 1.0 if decay is None else float(np.asarray(decay))
    earlier = host.from_moments(moments, kept if 0 <= kept <= 1 else np.nan)
    return jax.device_put(host.to_moments(host.merge(earlier, added), dtype))


def update_moments(
    moments: Moments, x: Any, /, *, weights: Any = None, decay: float | Array | None = None
) -> Moments:
    """Add a chunk of rows.

    Parameters
    ----------
    moments : Moments
    x : (..., d) array, data frame or `scipy.sparse` matrix
        Every leading axis counts rows, as in `(batch, time, d)`. It may be empty or fully masked.
        The moments keep their own dtype.
    weights : (...) array, optional
        As for `fit`.
    decay : float, optional
        From 0 to 1. Multiplies the weight of all that came before. Decayed weights want `ddof=0`.

    Returns
    -------
    Moments
        NaN from here on, if a JAX array held bad values.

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
        updated = _update_by_numpy(moments, table, decay)
    else:
        updated = _update_compiled(moments, table, decay, padded=platform is not None)
    return named(of_precise_rows(updated, moments._precise_rows, table.is_precise), table.names)
