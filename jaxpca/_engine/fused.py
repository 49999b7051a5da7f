"""The fast stage as one fused kernel, which gives finished answers."""

from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpca._base import lanes
from jaxpca._base.results import Info
from jaxpca._engine.columns import scaled_units
from jaxpca._engine.plan import Fusion, Stage
from jaxpca._engine.problem import Basis, Decomposition, Options, Problem
from jaxpca._engine.stages import scatter_of
from jaxpca._kernels import floors
from jaxpca._kernels.fused import mosaic, xla
from jaxpca._kernels.fused.body import Task
from jaxpca._kernels.fused.moments import Given
from jaxpca._sources.rows import RowSource


def _given(problem: Problem, options: Options, stage: Stage) -> Given:
    source = problem.source
    guess = source.guess(options.center, stage.blocking)
    scatter, guess = scatter_of(source, options, stage, guess)
    count, divisor = source.divisors(scatter.n_samples, options.ddof)
    matrix = scatter.matrix
    if not options.signed:
        matrix = jnp.where(np.eye(len(matrix), dtype=bool)[..., None], scatter.variances, matrix)
    matrix *= jnp.where(divisor > 0, count / divisor, jnp.nan)
    uneven = jnp.zeros_like(count) if guess.pending is None else guess.pending
    if options.signs == "doubtful":  # a diagonal that is no covariance's has been replaced
        uneven = (scatter.variances != lanes.diagonal(scatter.matrix)).any(0)
    mean, unit = scatter.shift + scatter.offset, scaled_units(problem, scatter)
    return Given(scatter.n_samples[None], mean, unit, matrix, uneven[None].astype(count.dtype))


def at_once(
    problem: Problem, options: Options, stage: Stage, fusion: Fusion
) -> tuple[Decomposition, Array]:
    """Also gives the members that it cannot vouch for."""
    task = Task(problem.source.sides[1], *(getattr(options, name) for name in Task._fields[1:]))
    by_xla = fusion.implementation == "xla"
    if fusion.reads_rows:
        rows = cast(RowSource, problem.source)
        found = xla.fit_rows(task, fusion.platform, rows) if by_xla else mosaic.fit_rows(task, rows)
    else:
        given = _given(problem, options, stage)
        found = (
            xla.fit_given(task, fusion.platform, given) if by_xla else mosaic.fit_given(task, given)
        )
    suspect = found.suspect.astype(bool)
    if options.signs == "doubtful":  # the body takes a negative variance for noise
        suspect |= found.residual > floors.noise_level(found.residual.dtype)

    converged, steps = found.converged.astype(bool), found.sweeps.astype("int32")
    answer = Decomposition(
        components=found.components,
        variances=found.variances,
        total=found.total,
        unit=found.unit,
        mean=found.mean,
        scale=found.scale,
        n_samples=found.n_samples,
        info=Info(converged=converged, steps=steps, residual=found.residual),
        basis=Basis(found.basis_values, found.basis_vectors) if options.want_basis else None,
        tie_widths=found.tie_widths,
    )
    return answer, suspect
