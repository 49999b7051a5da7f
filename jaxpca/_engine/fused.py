"""The first stage as one fused kernel."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpca._base import batch_last
from jaxpca._base.noise import noise_level
from jaxpca._base.results import Info
from jaxpca._data.dense import RowSource
from jaxpca._engine.columns import scaled_units, with_sizes
from jaxpca._engine.plan import Fusion, Stage
from jaxpca._engine.problem import Basis, Decomposition, Options, Problem
from jaxpca._fused import mosaic, xla
from jaxpca._fused.body import Task
from jaxpca._fused.moments import Given


def _given(problem: Problem, stage: Stage, options: Options) -> Given:
    """The covariances, for a kernel that does not read the rows."""
    source, blocking = problem.source, stage.blocking
    guess = source.guess(options.center, blocking)
    scatter, guess = source.scatter(options.center, blocking, False, guess)
    scatter = with_sizes(source, scatter, options, blocking)
    count, divisor = source.divisors(scatter.n_samples, options.ddof)
    matrix = scatter.matrix
    if source.signs != "any":
        matrix = jnp.where(np.eye(len(matrix), dtype=bool)[..., None], scatter.variances, matrix)
    matrix *= jnp.where(divisor > 0, count / divisor, jnp.nan)
    uneven = jnp.zeros_like(count) if guess.pending is None else guess.pending
    if source.signs == "unchecked":  # a diagonal that is no covariance's has been replaced
        uneven = (scatter.variances != batch_last.diagonal(scatter.matrix)).any(0)
    mean, unit = scatter.shift + scatter.offset, scaled_units(problem, scatter)
    return Given(scatter.n_samples[None], mean, unit, matrix, uneven[None].astype(count.dtype))


def run_fused(
    problem: Problem, stage: Stage, fusion: Fusion, options: Options
) -> tuple[Decomposition, Array]:
    """As `run_stage`."""
    source, (n, d) = problem.source, problem.source.sides
    task = Task(
        d=d,
        k=options.k,
        center=options.center,
        scale=options.scale,
        ddof=options.ddof,
        tie_widths=options.tie_widths,
        basis=options.basis,
        signed=source.signs == "any",
        has_rows=n is not None,
        platform=fusion.platform,
    )
    backend = mosaic if fusion.implementation == "mosaic" else xla
    if fusion.reads_rows and isinstance(source, RowSource):
        found = backend.run_on_rows(task, source)
    else:
        found = backend.run_on_given(task, _given(problem, stage, options))
    unresolved = found.unresolved.astype(bool)
    if source.signs == "unchecked":  # the body takes a negative variance for noise
        unresolved |= found.residual > noise_level(found.residual.dtype)
    basis = None
    if options.basis:
        is_other = np.arange(d)[:, None] >= options.k
        basis = Basis(found.basis_values, jnp.where(is_other, found.basis_vectors, 0))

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
        basis=basis,
        tie_widths=found.tie_widths,
    )
    return answer, unresolved
