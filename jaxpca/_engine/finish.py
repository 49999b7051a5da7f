"""The last step: signs, which make components comparable anywhere, and NaN for bad members."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpca._base import lanes
from jaxpca._base.numerics import abs2
from jaxpca._base.results import Info
from jaxpca._base.stacks import count_members
from jaxpca._engine.problem import Decomposition, Options, Problem
from jaxpca._engine.routes import Solved, with_residual
from jaxpca._kernels.floors import natural_sizes, sign_tie_level, tie_widths


def _phase(a: Array) -> Array:
    """`conj(a) / |a|`, and 1 for 0."""
    if not jnp.iscomplexobj(a):
        return jnp.where(a < 0, -1, 1).astype(a.dtype)
    a = jnp.where(a == 0, 1, a)
    return a.conj() / abs(a)


def orient(vectors: Array) -> Array:
    """Make the largest entry of each of `(k, d, lanes)` real and positive; at a tie, the first."""
    entries = vectors.swapaxes(0, 1)
    sizes = abs2(lax.stop_gradient(entries))
    tied = sizes >= lanes.largest(sizes) * (1 - sign_tie_level(vectors.dtype))
    if not jnp.iscomplexobj(entries):
        return (entries * _phase(lanes.first_true(tied, entries))).swapaxes(0, 1)
    first = tied & (tied.cumsum(0) == 1)
    entries = entries * _phase(lanes.total(jnp.where(first, entries, 0)))
    return jnp.where(first, entries.real, entries).swapaxes(0, 1)


def align(components: Array, init: Array) -> Array:
    """Make each of `(..., k, d)` point the way its row of `init` does."""
    return components * _phase((components * init.conj()).sum(-1, keepdims=True))


def finish(solved: Solved, problem: Problem, options: Options) -> Decomposition:
    """Fix the signs, make bad members NaN and constant ones zero, and put the members first."""
    columns, spectrum, basis, _, by_scores = with_residual(solved)
    valid, idle = columns.valid, columns.idle
    converged, residual = valid & (spectrum.converged | idle), jnp.where(idle, 0, spectrum.residual)

    def or_nan(a: Array) -> Array:
        return jnp.where(valid, a, jnp.nan)

    widths = None
    if by_scores is not None:
        n, d = problem.source.sides
        natural = natural_sizes(spectrum.vectors, columns.variances)
        natural = spectrum.values[0] if n and d > n else natural  # a Gram matrix mixes all columns
        if options.signed:  # and there every value errs by roundings of the largest
            natural = 4 * lanes.largest(columns.variances)
        widths = tie_widths(abs(spectrum.values), natural, by_scores)

    assert columns.frame.offset is not None
    result = Decomposition(
        components=lanes.stored(or_nan(orient(spectrum.vectors))),
        variances=or_nan(jnp.where(idle, 0, spectrum.values)),
        total=or_nan(columns.total),
        unit=columns.unit,
        mean=or_nan(columns.frame.shift + columns.frame.offset),
        scale=or_nan(columns.scale) if options.scale else None,
        n_samples=columns.n_samples,
        info=Info(converged=converged, steps=spectrum.steps, residual=or_nan(residual)),
        basis=basis and basis._replace(values=jnp.where(idle, 0, basis.values)),
        tie_widths=widths,
        log=None if spectrum.log is None else or_nan(spectrum.log),
    )
    members, stack = count_members(problem), lanes.from_lanes(result)
    return jax.tree.map(lambda a: jnp.broadcast_to(a, (members, *a.shape[1:])), stack)
