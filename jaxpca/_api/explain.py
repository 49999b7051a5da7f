"""The plan that a fit would follow."""

from typing import Any

import jax

from jaxpca._api import arguments as check
from jaxpca._api.containers import as_array, is_sparse
from jaxpca._api.fitting import as_hints, as_options
from jaxpca._api.narrowing import on_host
from jaxpca._base.platforms import Target, platform_of
from jaxpca._base.results import Explanation
from jaxpca._engine.plan import choose_plan
from jaxpca._engine.sizes import Shape
from jaxpca._sources.rows import RowSource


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
    sparse = is_sparse(x)
    x = jax.ShapeDtypeStruct(x.shape, x.dtype) if sparse else x
    x = x if isinstance(x, jax.ShapeDtypeStruct) else as_array("x", x)
    check.matrix(x, batched=True)
    options = as_options(solver, center, scale, ddof, max_steps, implementation)
    options = as_hints(x.shape, n_components, options, init, key, tol, scale)[1]
    if platform is None:
        placed = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
        platform = next(iter(x.devices())).platform if placed else jax.default_backend()
    check.choice("platform", platform, ("cpu", "gpu", "cuda", "rocm", "tpu"))
    shape = Shape.of(RowSource(x, None), x.size // (x.shape[-2] * x.shape[-1]))
    shape = shape._replace(on_host=on_host(x) and x.ndim == 2, sparse=sparse)
    plan = choose_plan(shape, options, Target(platform_of(platform), exported=False))
    first, careful = plan.fast or plan.careful, plan.careful
    return Explanation(
        route=first.route,
        solver=first.solver.name,
        implementation=plan.fusion.implementation if plan.fusion else "xla",
        repair=plan.fast and f"{careful.solver.name}, by the {careful.route} route",
        reasons=plan.reasons,
    )
