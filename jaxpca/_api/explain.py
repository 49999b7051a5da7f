"""The plan that a fit would follow."""

import math
from typing import Any

import jax

from jaxpca._api.fit import choose_path
from jaxpca._base.platforms import Target, backend_of, default_device, platform_of
from jaxpca._base.results import Explanation
from jaxpca._data.dense import RowSource
from jaxpca._engine.plan import Plan, choose_plan
from jaxpca._engine.sizes import Shape
from jaxpca._input import arguments as check
from jaxpca._input.containers import is_sparse
from jaxpca._input.options import as_hints, as_options
from jaxpca._input.placement import padded_rows
from jaxpca._input.table import Table, as_table
from jaxpca._numpy import spectrum

_BY_NUMPY = "Host data on a CPU, or too large for the device, goes to LAPACK with no compiling."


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
    repair          deflation, and eigh if topk fails
    - Few components are wanted of a large matrix: 16 of 2,048.
    - Iterating on the data costs less than forming a matrix.
    """
    table = Table(x) if isinstance(x, jax.ShapeDtypeStruct) else as_table(x, as_held=True)
    x, names = table.x, table.names
    check.matrix(x, batched=True)
    options = as_options(solver, center, scale, ddof, max_steps, implementation, by_numpy=True)
    hints, options = as_hints(x.shape, n_components, options, init, key, tol, scale, names)
    if platform is None:
        placed = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
        platform = backend_of(next(iter(x.devices())) if placed else default_device())
    target = platform_of(check.choice("platform", platform, ("cpu", "gpu", "cuda", "rocm", "tpu")))

    table = table._replace(weights=weights if isinstance(weights, jax.Array) else None)
    is_host_table = x.ndim == 2 and table.host_platform(hints) is not None
    path = choose_path(table, options, target if is_host_table else None)
    *batch, n, d = x.shape
    if path == "numpy":
        route, solver, reason = spectrum.choose_plan(x, options.k)
        return Explanation(
            route=route,
            solver=solver,
            implementation="numpy",
            repair="deflation in 64 bits",
            reasons=(_BY_NUMPY, reason),
        )
    typed: Any = jax.ShapeDtypeStruct(x.shape, table.dtype) if table.on_host or is_sparse(x) else x
    shape = Shape.of_source(RowSource(typed, None))._replace(
        elements=math.prod(batch),
        n=padded_rows(n, d) if path == "padded" else n,
        sparse=is_sparse(x),
        may_cancel=is_sparse(x) and weights is not None and not table.on_host,
        divided=hints.scale is not None,
    )
    plan = choose_plan(shape, options, Target(target, exported=False))
    return Explanation(
        route=plan.first.route,
        solver=plan.first.solver.name,
        implementation=plan.fusion.implementation if plan.fusion else "xla",
        repair=_later_rounds(plan),
        reasons=plan.reasons,
    )


def _later_rounds(plan: Plan) -> str:
    first, fallback = plan.first, plan.fallback
    if fallback is None:
        return "deflation, and eigh if topk fails" if first.direct else "deflation"
    if first.deflates:
        return f"deflation, and {fallback.solver.name} if {first.solver.name} fails"
    return f"deflation with {fallback.solver.name}"
