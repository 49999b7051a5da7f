"""What the fitting functions share: from checked arguments to a `PCAResult`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxpca import _arguments as check
from jaxpca import _lanes as lanes
from jaxpca._derivatives import eigenpairs
from jaxpca._inputs import as_optional, cast, guarded
from jaxpca._numerics import divide, real_dtype, root, seed_of
from jaxpca._problem import Decomposition, Options, Problem, Rows, Source, shape_of
from jaxpca._results import Info, PCAResult
from jaxpca._signs import align, orient
from jaxpca._stacks import as_stack, from_stack


class Start(NamedTuple):
    """The array arguments of the iterative solvers, as the user gave them."""

    init: Array | None = None
    key: Array | None = None
    tol: Array | None = None


def as_options(solver: Any, center: Any, scale: Any, ddof: Any, max_steps: Any) -> Options:
    return Options(
        solver=check.choice("solver", solver, check.SOLVERS),
        center=check.flag("center", center),
        scale=check.flag("scale", scale),
        ddof=check.static_number("ddof", ddof),
        max_steps=None if max_steps is None else check.integer("max_steps", max_steps, 1),
    )


def as_question(
    shape: tuple[int, ...], n_components: Any, options: Options, init: Any, key: Any, tol: Any
) -> tuple[Start, Options]:
    """Check the arguments that depend on the data's shape `(..., n, d)`."""
    *batch, n, d = shape
    k = check.component_count(n_components, min(n, d))
    init = as_optional("init", init, (*batch, k, d), (k, d), *[(d,)] * (k == 1))
    return Start(init, check.random_key(key), check.number("tol", tol)), options._replace(k=k)


def pose(source: Source, start: Start, options: Options, batch: tuple[int, ...] = ()) -> Problem:
    """The stack of problems for a source with leading axes `batch`."""
    if isinstance(source, Rows):
        source = guarded(source, options.ddof)
    init, tol = start.init, start.tol
    if init is not None:
        init = jnp.atleast_2d(cast("init", jax.lax.stop_gradient(init), source.dtype))
        init = as_stack(init, init.shape[:-2])
        # Only its direction matters, and a start that is lost must not lose the fit.
        init = jnp.where(jnp.isfinite(init), init, 0)
        init = divide(init, abs(init).max(-1, keepdims=True))
    if tol is not None:
        tol = jnp.full(1, tol, real_dtype(source.dtype))
    return Problem(as_stack(source, batch), init, seed_of(start.key)[None], tol)


def final_components(answer: Decomposition, problem: Problem) -> Array:
    components = answer.components
    if jnp.iscomplexobj(components):
        # Already oriented. Repeating it in plain JAX gives the phase its derivative.
        components = lanes.from_lanes(orient(lanes.to_lanes(components)))
    return components if problem.init is None else align(components, problem.init)


def info_of(answer: Decomposition) -> Info:
    return Info(converged=answer.converged, steps=answer.steps, residual=answer.residual)


def fit_source(
    source: Source, start: Start, options: Options, batch: tuple[int, ...] = ()
) -> PCAResult:
    problem = pose(source, start, options, batch)
    answer = eigenpairs(problem, options)
    unit, count = answer.unit[:, None], answer.n_samples
    if count is None:
        count = jnp.full_like(answer.unit, shape_of(source)[0] or 0)
    divisor = jnp.where(count == 0, 1, count - options.ddof)
    result = PCAResult(
        components=final_components(answer, problem),
        explained_variance=answer.variances * unit * unit,
        explained_variance_ratio=divide(answer.variances, answer.total[:, None]),
        singular_values=root(answer.variances) * (root(divisor)[:, None] * unit),
        mean=answer.mean,
        scale=jnp.ones_like(answer.mean.real) if answer.scale is None else answer.scale,
        total_variance=answer.total * answer.unit * answer.unit,
        n_samples=count,
        info=info_of(answer),
        ddof=options.ddof,
        centered=options.center,
    )
    return from_stack(result, batch)
