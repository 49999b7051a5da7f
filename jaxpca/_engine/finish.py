"""The last step: signs, which make components comparable anywhere, and NaN for bad elements."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxpca._base import batch_last
from jaxpca._base.batches import batch_size
from jaxpca._base.floats import epsilon
from jaxpca._base.noise import mixed, resolution_level, tie_widths
from jaxpca._base.results import Info
from jaxpca._base.signs import orient
from jaxpca._data.source import Source
from jaxpca._engine.columns import Columns
from jaxpca._engine.plan import Stage
from jaxpca._engine.problem import Basis, Decomposition, Options, Problem
from jaxpca._solvers.solver import Spectrum


def _is_in_range(values: Array, columns: Columns) -> Array:
    """Whether no variance has underflowed, in the units of the data or beside the largest."""
    tiny, unit = jnp.finfo(values.dtype).tiny, columns.unit
    underflows = (values > 0) & (values * unit * unit < tiny)
    # A column this faint may hold a variance that the working units cannot.
    is_faint = (columns.deviations > 0) & (columns.variances < tiny / epsilon(values.dtype))
    is_faint &= values[-1] < 2**10 * tiny
    return batch_last.largest(jnp.concatenate([underflows, is_faint]).astype(values.dtype)) == 0


def _tie_widths(pairs: Spectrum, columns: Columns, source: Source, stage: Stage) -> Array:
    if source.signs == "any":  # every value errs by ε of the largest
        return tie_widths(abs(pairs.values), 4 * batch_last.largest(columns.variances), False)
    values, sizes = abs(pairs.values), mixed(pairs.vectors, columns.variances)
    if source.sides[0] is None:
        return tie_widths(values, sizes, False)
    # A solver with relative accuracy returns to the rows only for what the matrix has lost.
    from_rows = not stage.is_relative or values <= resolution_level(values.dtype) * sizes
    return tie_widths(values, sizes, from_rows)


def finish(
    pairs: Spectrum,
    basis: Basis | None,
    columns: Columns,
    problem: Problem,
    stage: Stage,
    options: Options,
) -> Decomposition:
    """Fix the signs, make bad elements NaN and constant ones zero, and put the elements first."""
    valid, idle = columns.valid, columns.idle
    axes = jnp.eye(options.k, len(columns.variances), dtype=pairs.vectors.dtype)[..., None]
    converged = valid & (pairs.converged | idle)
    if problem.source.signs != "any":
        converged &= _is_in_range(pairs.values, columns)

    def or_nan(a: Array) -> Array:
        return jnp.where(valid, a, jnp.nan)

    assert columns.scaler.offset is not None
    residual = or_nan(jnp.where(idle, 0, pairs.residual))
    widths = _tie_widths(pairs, columns, problem.source, stage) if options.tie_widths else None
    result = Decomposition(
        components=batch_last.stored(or_nan(jnp.where(idle, axes, orient(pairs.vectors)))),
        variances=or_nan(jnp.where(idle, 0, pairs.values)),
        total=or_nan(columns.total),
        unit=columns.unit,
        mean=or_nan(columns.scaler.shift + columns.scaler.offset),
        scale=or_nan(columns.deviations) if options.scale else None,
        n_samples=columns.n_samples,
        info=Info(converged=converged, steps=pairs.steps, residual=residual),
        basis=basis and basis._replace(values=jnp.where(idle, 0, basis.values)),
        tie_widths=widths,
        log=None if pairs.log is None else or_nan(pairs.log),
    )
    elements, batch = batch_size(problem), batch_last.to_first(result)
    return jax.tree.map(lambda a: jnp.broadcast_to(a, (elements, *a.shape[1:])), batch)
