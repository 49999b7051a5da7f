"""The fast stage as one fused kernel, which gives finished answers."""

from typing import cast

import jax.numpy as jnp
from jax import Array

from jaxpca._base import lanes
from jaxpca._base.floats import power_of_two
from jaxpca._base.numerics import divide, root
from jaxpca._base.results import Info
from jaxpca._engine.columns import scaled_units
from jaxpca._engine.plan import Fusion, Stage
from jaxpca._engine.problem import Basis, Decomposition, Options, Problem
from jaxpca._engine.stages import scatter_of
from jaxpca._kernels import floors
from jaxpca._kernels.covariance.scatter import Scatter
from jaxpca._kernels.eigen.solver import least_norm
from jaxpca._kernels.fused import mosaic, xla
from jaxpca._kernels.fused.body import Answer, Task
from jaxpca._sources.rows import RowSource


def _fit_shifted(task: Task, scatter: Scatter) -> Answer:
    """The body takes covariances, so it gets `S + σI`, with `σ` above every `|λ|`.

    `σ` is at most 5 times the largest, which leaves the promise room for up to 16 columns.
    """
    size = power_of_two(root(lanes.largest(scatter.variances)))
    matrix = scatter.matrix / size / size
    shift, norm = 1.25 * root(lanes.total(lanes.squared_norms(matrix))), least_norm(matrix)
    positive = scatter._replace(matrix=matrix, variances=lanes.diagonal(matrix) + shift)
    found = mosaic.fit_scatter(task, positive, jnp.ones_like(size), None)

    def lowered(values: Array) -> Array:
        return values * found.unit[:, None] ** 2 - shift[:, None]

    top, values = found.variances[:, 0] * found.unit**2, lowered(found.variances)
    return found._replace(
        variances=values,
        unit=size,
        residual=divide(found.residual * top, jnp.maximum(norm, abs(values).max(1))) + 0 * top,
        basis_values=lowered(found.basis_values) if task.want_basis else None,
        tie_widths=found.tie_widths * found.unit[:, None] ** 2 / 4 if task.differentiated else None,
    )


def at_once(
    problem: Problem, options: Options, stage: Stage, fusion: Fusion
) -> tuple[Decomposition, Array]:
    """Also gives the members that it cannot vouch for."""
    source, d = problem.source, problem.source.sides[1]
    task = Task(d, *(getattr(options, name) for name in Task._fields[1:]))
    if fusion.implementation == "xla":
        found = xla.fit_rows(task, fusion.platform, cast(RowSource, source))
    elif fusion.reads_rows:
        found = mosaic.fit_rows(task, cast(RowSource, source))
    else:
        guess = source.guess(options.center, stage.blocking)
        scatter, guess = scatter_of(source, options, stage, guess)
        scatter = scatter._replace(unit=scaled_units(problem, scatter))
        count, divisor = source.divisors(scatter.n_samples, options.ddof)
        correction = jnp.where(divisor > 0, count / divisor, jnp.nan)
        if options.signs == "any":
            found = _fit_shifted(task, scatter)
        else:
            found = mosaic.fit_scatter(task, scatter, correction, guess.pending)
        if options.signs == "doubtful":  # the body would take a negative variance for noise
            negative = found.residual > floors.residual_level(found.residual.dtype) / 2
            negative |= (scatter.variances != lanes.diagonal(scatter.matrix)).any(0)
            found = found._replace(suspect=found.suspect.astype(bool) | negative)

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
    return answer, found.suspect.astype(bool)
