"""The plan that a fit would follow."""

import math
from typing import Any

import jax

from jaxpca._api.fit import choose_path, padded_rows
from jaxpca._api.fitting import as_hints, as_options
from jaxpca._base.platforms import Platform, Target, platform_of
from jaxpca._base.results import Explanation
from jaxpca._engine.plan import choose_plan
from jaxpca._engine.problem import Options
from jaxpca._engine.sizes import Shape
from jaxpca._input import arguments as check
from jaxpca._input.containers import is_sparse
from jaxpca._input.placement import default_device
from jaxpca._input.table import Table, as_table
from jaxpca._numpy import plan as numpy_plan
from jaxpca._sources.rows import RowSource


def _of_numpy(table: Table, k: int) -> Explanation:
    n, d = table.x.shape
    route, solver, reason = numpy_plan.choose_plan(n, d, k, is_sparse(table.x))
    return Explanation(
        route=route,
        solver=solver,
        implementation="numpy",
        repair="deflation in 64 bits",
        reasons=("Host data on a CPU goes to BLAS and LAPACK, so nothing is compiled.", reason),
    )


def _of_program(shape: Shape, options: Options, platform: Platform, *reasons: str) -> Explanation:
    plan = choose_plan(shape, options, Target(platform, exported=False))
    first, careful = plan.fast or plan.careful, plan.careful
    return Explanation(
        route=first.route,
        solver=first.solver.name,
        implementation=plan.fusion.implementation if plan.fusion else "xla",
        repair=plan.fast and f"{careful.solver.name}, by the {careful.route} route",
        reasons=(*reasons, *plan.reasons),
    )


def explain(
    x: Any,
    /,
    n_components: int | None = None,
    *,
    platform: str | None = None,
    solver: str = "auto",
    center: bool = True,
    scale: Any = False,
    weights: Any = None,
    ddof: float = 1,
    init: Any = None,
    key: Any = None,
    tol: Any = None,
    max_steps: int | None = None,
    implementation: str = "auto",
) -> Explanation:
    """Say how `fit` or `fit_batch` would go about this data, and why. Nothing is compiled.

    Parameters
    ----------
    x : (..., n, d) array, sparse matrix or jax.ShapeDtypeStruct
        Only its shape, dtype and placement count. For `vmap(fit)`, pass the whole batch.
    platform : {"cpu", "gpu", "cuda", "rocm", "tpu"}, optional
        It need not be present. The default is the one that holds `x`, or else JAX's default.
    n_components, solver, center, scale, weights, ddof, init, key, tol, max_steps, implementation
        As for `fit`, so that a call can be copied as it is.

    Examples
    --------
    >>> jaxpca.explain(jax.ShapeDtypeStruct((8192, 2048), "float32"), 16, platform="cpu")
    route           matrix-free
    solver          topk
    implementation  xla
    repair          graded eigh, by the covariance route
    - Few components are wanted of a large matrix: 16 of 2,048.
    - Iterating on the data costs less than forming that matrix.
    """
    table = Table(x) if isinstance(x, jax.ShapeDtypeStruct) else as_table(x, sparse=True)
    x, names = table.x, table.names
    check.matrix(x, batched=True)
    options = as_options(solver, center, scale, ddof, max_steps, implementation)
    hints, options = as_hints(x.shape, n_components, options, init, key, tol, scale, names)
    if platform is None:
        placed = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
        platform = (next(iter(x.devices())) if placed else default_device()).platform
    target = platform_of(check.choice("platform", platform, ("cpu", "gpu", "cuda", "rocm", "tpu")))

    table = table._replace(weights=weights if isinstance(weights, jax.Array) else None)
    is_host_table = x.ndim == 2 and table.host_platform(hints) is not None
    *batch, n, d = x.shape
    typed: Any = jax.ShapeDtypeStruct(x.shape, table.dtype) if table.on_host or is_sparse(x) else x
    shape = Shape.of(RowSource(typed, None), math.prod(batch))._replace(sparse=is_sparse(x))
    match choose_path(table, options, target if is_host_table else None):
        case "numpy":
            return _of_numpy(table, options.k)
        case "stream":
            reason = "The data would not fit on the device, so it is streamed into its covariance."
            return _of_program(shape._replace(n=None), options, target, reason)
        case "padded":
            return _of_program(shape._replace(n=padded_rows(n, d)), options, target)
        case "as it is":
            return _of_program(shape, options, target)
