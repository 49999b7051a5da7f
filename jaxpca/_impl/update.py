"""Adding rows to moments, by NumPy or by the compiled program."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpca._autodiff.scatter import scatter_of
from jaxpca._base.batches import as_batch, from_batch
from jaxpca._base.floats import split_float, two_sum
from jaxpca._base.host import is_scipy, spans
from jaxpca._base.program import program
from jaxpca._base.results import Moments
from jaxpca._data.dense import RowSource
from jaxpca._impl.moments import Sum, merged, pack_moments
from jaxpca._input import placement
from jaxpca._input.arrays import cast
from jaxpca._input.chunks import default_rows
from jaxpca._input.device import require_in_range, samples_to_device
from jaxpca._input.table import Table
from jaxpca._numpy import scatter as host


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
    scatter = scatter_of(as_batch(rows.guarded(None)), True)
    count, shift, offset, unit, _, matrix = from_batch(scatter)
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


def update_compiled(moments: Moments, table: Table, decay: Array | None, padded: bool) -> Moments:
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


def update_by_numpy(moments: Moments, table: Table, decay: Array | None) -> Moments:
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
    updated = host.to_moments(host.merge(earlier, added), dtype)
    signed: Any = np.copysign(updated._unit, np.asarray(moments._unit))
    return jax.device_put(dataclasses.replace(updated, _unit=signed))
