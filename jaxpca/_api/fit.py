"""Fitting data and batches of data, and the plan that a fit would follow."""

import dataclasses
import math
from typing import Any, Literal

import jax
from jax import Array

from jaxpca._base.platforms import Platform, Target, backend_of, default_device, platform_of
from jaxpca._base.program import leading_axes, program, program_split_by, sharded_like
from jaxpca._base.results import Explanation, PCAResult
from jaxpca._base.sparse import as_sparse
from jaxpca._data.dense import RowSource
from jaxpca._data.problem import Hints, Options
from jaxpca._data.sparse import SparseSource
from jaxpca._engine.plan import Plan, choose_plan
from jaxpca._engine.sizes import Shape
from jaxpca._input import arguments as check
from jaxpca._input.containers import is_sparse
from jaxpca._input.device import to_device
from jaxpca._input.names import named
from jaxpca._input.options import as_hints, as_options, as_request
from jaxpca._input.placement import has_room, padded_rows, require_room
from jaxpca._input.table import Table, as_data_set, as_table
from jaxpca._model.fitting import fit_source
from jaxpca._model.mean import from_numpy, with_origin
from jaxpca._numpy import spectrum
from jaxpca._numpy.fit import fit_rows

_COPIES_OF_ROWS = 3  # that a compiled fit may hold
_COPIES_OF_COMPONENTS = 8  # about, that a solver holds
Path = Literal["numpy", "padded", "as it is"]
_BY_NUMPY = "Host data on a CPU, or too large for the device, goes to LAPACK with no compiling."


def fit(
    x: Any,
    /,
    n_components: int | None = None,
    *,
    solver: str = "auto",
    center: bool = True,
    scale: Any = False,
    weights: Any = None,
    ddof: float = 1,
    init: Any = None,
    key: Array | None = None,
    tol: float | Array | None = None,
    max_steps: int | None = None,
    implementation: str = "auto",
) -> PCAResult:
    """Find the directions of largest variance.

    Parameters
    ----------
    x : (n, d) array, data frame or sparse matrix
        Each row is a sample, real or complex. If entries are missing, use `fit_missing`. An array
        of h5py, zarr, dask or xarray is read in blocks.
    n_components : int, optional
        The number of components, `k`. The default is all `min(n, d)`.
    solver : {"auto", "eigh", "svd", "jacobi", "topk", "ascent"}
        "auto" chooses by the shape, the dtype and the platform, and `explain` shows its choice.
        "ascent" is the gradient ascent of `maximize_variance`.
    center : bool
        Whether to subtract the mean of each column.
    scale : bool or (d,) array
        True divides each column by its standard deviation, or with `center=False` by its root mean
        square. An array holds positive numbers to divide the columns by, and may be traced. A
        Series is aligned with a frame's columns by name.
    weights : (n,) array, optional
        They say how many times each row counts, and may be a boolean mask. A row of weight 0 is
        ignored, even if it holds NaN. A Series is aligned with a frame's rows by its index.
    ddof : number
        Variances are divided by `n - ddof`, where `n` is the sum of the weights. Pass `ddof=0` if
        the weights are not counts, as with probabilities, kernel weights and exponential decay.
    init : PCAResult or (k, d) array, optional
        With any solver, each component gets the sign that makes it point like its counterpart
        here. "topk" and "ascent" also start from it. "auto" does not, as a start could hide a
        larger variance.
    key : JAX key, optional
        It seeds the random directions of "topk" and "ascent". The default is one fixed key.
    tol : float, optional
        The `info.residual` at which "topk" stops. The default is 64 machine epsilons. For
        "ascent", see `maximize_variance`.
    max_steps : int, optional
        The most steps of an iterative solver. By default "topk" takes up to 1000 in each round of
        deflation, and "ascent" up to 5000 in each climb to a component.
    implementation : {"auto", "numpy", "xla", "mosaic"}
        With "auto" and the default solver, host data on a CPU is fitted by BLAS and LAPACK, and
        nothing is compiled. "numpy" does that whatever the device is, and "xla" sends the data
        through the compiled program, as a JAX array goes.
        "mosaic" runs a batch of real float32 with `d` up to 16 as one kernel on an NVIDIA GPU. It
        has been compiled and simulated, but has not run on a card, so "auto" never takes it.

    Returns
    -------
    PCAResult
        If a JAX array held NaN, inf or faulty weights, it is NaN and `info.converged` is false.

    Raises
    ------
    ValueError, TypeError
        If a shape or an option is wrong, if host data holds bad values, or if "mosaic" does not
        support the problem.

    Examples
    --------
    >>> model = jaxpca.fit(x, 2)
    >>> [round(float(share), 3) for share in model.explained_variance_ratio]
    [0.925, 0.053]
    """
    options = as_options(solver, center, scale, ddof, max_steps, implementation, by_numpy=True)
    table = as_data_set(x, weights, options.ddof, as_held=True)
    shape, names = table.x.shape, table.names
    hints, options = as_hints(shape, n_components, options, init, key, tol, scale, names)
    if is_sparse(table.x):
        _require_sparse_solver(table, options)
    path = _choose_path(table, options, table.host_platform(hints))
    if path == "numpy":
        return named(fit_by_numpy(table, hints, options), names)
    length = padded_rows(*shape) if path == "padded" else None
    return named(_fit_compiled(table, hints, options, length), names)


def fit_batch(
    x: Any,
    /,
    n_components: int | None = None,
    *,
    solver: str = "auto",
    center: bool = True,
    scale: Any = False,
    weights: Any = None,
    ddof: float = 1,
    init: Any = None,
    key: Array | None = None,
    tol: float | Array | None = None,
    max_steps: int | None = None,
    implementation: str = "auto",
) -> PCAResult:
    """Fit many data sets at once. `jax.vmap` of `fit` runs the same kernels.

    Parameters
    ----------
    x : (..., n, d) array
        Pad data sets of different lengths, and give the padding a weight of 0.
    weights : (..., n) or (n,) array, optional
        They are broadcast over the batch.
    init : (..., k, d) or (k, d) array, optional
    scale : bool, (..., d) or (d,) array
    n_components, solver, center, ddof, key, tol, max_steps, implementation
        As for `fit`.

    Returns
    -------
    PCAResult
        Every array has the leading axes of `x`, and `models[i]` is one model. An element with too
        few rows is NaN and has `info.converged` false, as is one with bad values in a JAX array.
        It does not affect the others.

    Examples
    --------
    >>> jaxpca.fit_batch(x.reshape(3, 50, 4), 2).components.shape
    (3, 2, 4)
    """
    options = as_options(solver, center, scale, ddof, max_steps, implementation)
    table = as_data_set(x, weights, options.ddof, batched=True)
    shape, names = table.x.shape, table.names
    hints, options = as_hints(shape, n_components, options, init, key, tol, scale, names)
    return named(_fit_compiled(table, hints, options), names)


def _choose_path(table: Table, options: Options, platform: Platform | None) -> Path:
    """How one data set is fitted. `platform` is its `host_platform`."""
    if options.implementation == "numpy":
        if platform is None or options.solver != "auto":
            raise ValueError(
                'implementation="numpy" needs one table of host data, outside jit, and '
                'solver="auto". Pass implementation="auto".'
            )
        return "numpy"
    if platform is None or options.implementation != "auto":
        return "as it is"
    if platform == "cpu" and options.solver == "auto":
        return "numpy"
    needed = _COPIES_OF_ROWS * table.x.size * table.dtype.itemsize
    return "numpy" if not is_sparse(table.x) and not has_room(needed) else "padded"


def _require_sparse_solver(table: Table, options: Options) -> None:
    n, d = table.x.shape
    if options.solver == "ascent" or (options.solver == "svd" and d > n):
        raise ValueError(
            f"solver={options.solver!r} would hold this sparse matrix dense. Use another solver, "
            "or densify it with .todense()."
        )
    needed = _COPIES_OF_COMPONENTS * options.k * d * table.dtype.itemsize
    what = f"{options.k:,} components of {d:,} columns are dense, and"
    require_room(needed, what, "Lower n_components.")


def fit_by_numpy(table: Table, hints: Hints, options: Options) -> PCAResult:
    model = fit_rows(table.x, table.weights, as_request(hints, options, table.dtype))
    if not model.info.converged:  # only now is a search for NaN and inf worth its pass
        table.require_finite()
    return from_numpy(model, table.x.dtype)


def _fit_compiled(
    table: Table, hints: Hints, options: Options, length: int | None = None
) -> PCAResult:
    table = table.loaded()
    table.require_finite()
    rows, origin = to_device(table, options.center, options.scale, length)
    solve = _fit_sparse if is_sparse(table.x) else _fit_dense
    return with_origin(solve(rows, hints, options=options), origin)


def _model_specs(rows: RowSource, hints: Hints, *, options: Options) -> PCAResult:
    """A model is sharded as its batch is, and as the columns are."""
    *batch, _, columns = leading_axes(rows.x, rows.x.ndim)
    specs: Any = {field.name: jax.P(*batch) for field in dataclasses.fields(PCAResult)[:9]}
    specs["components"] = jax.P(*batch, None, columns)
    specs["mean"] = specs["scale"] = jax.P(*batch, columns)
    return PCAResult(**specs, ddof=options.ddof, centered=options.center)


@program_split_by(_model_specs)
def _fit_dense(rows: RowSource, hints: Hints, *, options: Options) -> PCAResult:
    model = fit_source(rows, hints, options, rows.x.shape[:-2])
    components = sharded_like(model.components, rows.x[..., :1, :])
    return dataclasses.replace(model, components=components)


@program
def _fit_sparse(rows: RowSource, hints: Hints, *, options: Options) -> PCAResult:
    return fit_source(SparseSource(as_sparse(rows.x), rows.weights), hints, options)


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
    path = _choose_path(table, options, target if is_host_table else None)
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
