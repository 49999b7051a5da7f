"""What the fitting functions share: from checked arguments to a `PCAResult`."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpca._autodiff.eigenpairs import leading_pairs
from jaxpca._base import lanes
from jaxpca._base.floats import loses_digits, real_dtype
from jaxpca._base.numerics import divide, root
from jaxpca._base.program import leading_axes, program, program_split_by
from jaxpca._base.results import Names, PCAResult
from jaxpca._base.sparse import as_sparse
from jaxpca._base.stacks import as_stack, from_stack
from jaxpca._engine.finish import align, orient
from jaxpca._engine.plan import TOPK_STEPS
from jaxpca._engine.problem import Decomposition, Options, Problem, Source
from jaxpca._input import arguments as check
from jaxpca._input.arrays import as_optional, as_scale, cast, require_castable
from jaxpca._kernels.directions import seed_of
from jaxpca._kernels.eigen.solver import Start
from jaxpca._kernels.floors import residual_level
from jaxpca._model.mean import with_exact_mean
from jaxpca._numpy.fit import Request
from jaxpca._numpy.spectrum import Effort
from jaxpca._sources.rows import RowSource
from jaxpca._sources.sparse import SparseSource


class Hints(NamedTuple):
    """The options that may be traced, as the user gave them."""

    init: Array | None = None
    key: Array | None = None
    tol: Array | None = None
    scale: Array | None = None


def as_options(
    solver: Any, center: Any, scale: Any, ddof: Any, max_steps: Any, implementation: Any = "auto"
) -> Options:
    return Options(
        solver=check.choice("solver", solver, check.SOLVERS),
        implementation=check.choice("implementation", implementation, ("auto", "xla", "mosaic")),
        center=check.flag("center", center),
        scale=not check.is_array(scale) and check.flag("scale", scale, " Or pass a (d,) array."),
        ddof=check.static_number("ddof", ddof),
        max_steps=None if max_steps is None else check.integer("max_steps", max_steps, 1),
    )


def as_hints(
    shape: tuple[int, ...],
    n_components: Any,
    options: Options,
    init: Any,
    key: Any,
    tol: Any,
    scale: Any = False,
    names: Names | None = None,
) -> tuple[Hints, Options]:
    """Check the arguments that depend on the data's shape `(..., n, d)` and its names."""
    *batch, n, d = shape
    k = check.component_count(n_components, min(n, d))
    init = as_optional("init", init, (*batch, k, d), (k, d), *[(d,)] * (k == 1), names=names)
    scale = as_scale(scale, (*batch, d), (d,), names=names) if check.is_array(scale) else None
    hints = Hints(init, check.random_key(key), check.number("tol", tol), scale)
    return hints, options._replace(k=k, warm=init is not None, divided=scale is not None)


def as_request(hints: Hints, options: Options, dtype: np.dtype) -> Request:
    """The same options for the NumPy implementation."""
    init, key, tol, scale = hints
    if init is not None:
        require_castable("init", init, dtype)
    if key is not None and jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.key_data(key)
    effort = Effort(
        tol=residual_level(dtype) if tol is None else float(np.asarray(tol)),
        max_steps=options.max_steps or TOPK_STEPS,
        seed=() if key is None else tuple(np.asarray(key).ravel().tolist()),
    )
    return Request(
        k=options.k,
        dtype=dtype,
        center=options.center,
        scale=options.scale if scale is None else np.asarray(scale).astype(float),
        ddof=options.ddof,
        init=None if init is None else np.atleast_2d(init),
        effort=effort,
    )


def from_numpy(model: PCAResult, stored: np.dtype) -> PCAResult:
    """On the device, from the NumPy implementation's model of data of this dtype."""
    mean = np.asarray(model.mean)
    with np.errstate(all="ignore"):
        rounded: Any = mean.astype(model.components.dtype)
    placed = jax.device_put(dataclasses.replace(model, mean=rounded))
    return with_exact_mean(placed, mean) if loses_digits(stored) else placed


def pose(source: Source, hints: Hints, options: Options, batch: tuple[int, ...] = ()) -> Problem:
    """The stack of problems for a source with leading axes `batch`."""
    return pose_stack(as_stack(source.guarded(options.ddof), batch), hints)


def pose_stack(source: Source, hints: Hints) -> Problem:
    init, key, tol, scale = hints
    if init is not None:
        init = jnp.atleast_2d(cast("init", jax.lax.stop_gradient(init), source.dtype))
        init = as_stack(init, init.shape[:-2])
        # Only its direction matters, and a start that is lost must not lose the fit.
        init = jnp.where(jnp.isfinite(init), init, 0)
        init = divide(init, abs(init).max(-1, keepdims=True))
    if tol is not None:
        tol = jnp.full(1, tol, real_dtype(source.dtype))
    if scale is not None:
        scale = as_stack(scale.astype(real_dtype(source.dtype)), scale.shape[:-1])
        scale = jnp.where(((scale > 0) & (scale < jnp.inf)).all(-1, keepdims=True), scale, jnp.nan)
    return Problem(source, Start(init, seed_of(key)[None], tol), scale)


def final_components(answer: Decomposition, problem: Problem) -> Array:
    components = answer.components
    if jnp.iscomplexobj(components):
        # Already oriented. Repeating it in plain JAX gives the phase its derivative.
        components = lanes.from_lanes(orient(lanes.to_lanes(components)))
    return components if problem.start.init is None else align(components, problem.start.init)


def as_result(answer: Decomposition, problem: Problem, options: Options) -> PCAResult:
    unit, count = answer.unit[:, None], answer.n_samples
    divisor = jnp.where(count == 0, 1, count - options.ddof)
    scale = jnp.ones_like(answer.mean.real) if answer.scale is None else answer.scale
    scale = scale if problem.scale is None else scale * problem.scale
    return PCAResult(
        components=final_components(answer, problem),
        explained_variance=answer.variances * unit * unit,
        explained_variance_ratio=answer.shares,
        singular_values=root(answer.variances) * (root(divisor)[:, None] * unit),
        mean=answer.mean,
        scale=jnp.where(scale == 0, 1, scale),
        total_variance=answer.total * answer.unit * answer.unit,
        n_samples=count,
        info=answer.info,
        ddof=options.ddof,
        centered=options.center,
    )


def fit_source(
    source: Source, hints: Hints, options: Options, batch: tuple[int, ...] = ()
) -> PCAResult:
    problem = pose(source, hints, options, batch)
    return from_stack(as_result(leading_pairs(problem, options), problem, options), batch)


@program_split_by(lambda rows, hints: leading_axes(rows.x, rows.x.ndim - 2))
def fit_dense(rows: RowSource, hints: Hints, *, options: Options) -> PCAResult:
    return fit_source(rows, hints, options, rows.x.shape[:-2])


@program
def fit_sparse(rows: RowSource, hints: Hints, *, options: Options) -> PCAResult:
    matrix: Any = as_sparse(rows.x)
    return fit_source(SparseSource(matrix, rows.weights), hints, options)
