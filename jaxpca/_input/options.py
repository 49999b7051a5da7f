"""From the keywords of a fit to the options of either implementation."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpca._base.floats import require_castable
from jaxpca._base.noise import residual_level
from jaxpca._base.results import Names, PCAResult
from jaxpca._base.signs import usable
from jaxpca._data.problem import Hints, Options
from jaxpca._input import arguments as check
from jaxpca._input.names import in_order, names_of
from jaxpca._input.table import as_optional, as_scale, rows_in
from jaxpca._numpy.fit import Request
from jaxpca._numpy.lanczos import Effort
from jaxpca._solvers.lanczos import MAX_STEPS


def as_options(
    solver: Any,
    center: Any,
    scale: Any,
    ddof: Any,
    max_steps: Any,
    implementation: Any = "auto",
    by_numpy: bool = False,
) -> Options:
    """Only a function that can go `by_numpy` takes that as an implementation."""
    implementations = ["auto", "xla", "mosaic"] + ["numpy"] * by_numpy
    return Options(
        solver=check.choice("solver", solver, check.SOLVERS),
        implementation=check.choice("implementation", implementation, implementations),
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
    if isinstance(init, PCAResult) and names is not None:
        init = in_order("init", init.components, names_of(init), names)
    init = as_optional(
        "init", rows_in(init), (*batch, k, d), (k, d), *[(d,)] * (k == 1), names=names
    )
    scale = as_scale(scale, (*batch, d), (d,), names=names) if check.is_array(scale) else None
    hints = Hints(init, check.random_key(key), check.number("tol", tol), scale)
    return hints, options._replace(k=k)


def as_request(hints: Hints, options: Options, dtype: np.dtype) -> Request:
    """The same options for the NumPy implementation."""
    init, key, tol, scale, _ = hints
    if init is not None:
        require_castable("init", init, dtype)
    if key is not None and jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.key_data(key)
    effort = Effort(
        tol=residual_level(dtype) if tol is None else float(np.asarray(tol)),
        max_steps=options.max_steps or MAX_STEPS,
        seed=() if key is None else tuple(np.asarray(key).ravel().tolist()),
    )
    return Request(
        k=options.k,
        dtype=dtype,
        center=options.center,
        scale=options.scale if scale is None else np.asarray(scale).astype(float),
        ddof=options.ddof,
        init=None if init is None else usable(np.atleast_2d(init)),
        effort=effort,
    )
