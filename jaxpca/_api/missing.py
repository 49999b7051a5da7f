"""Data with missing entries: its model, and the entries that a model expects."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpca._api.fit import fit_by_numpy
from jaxpca._autodiff.fixed_point import as_fixed_point
from jaxpca._base.floats import power_of_two, real_dtype, working_dtype
from jaxpca._base.host import on_host
from jaxpca._base.noise import resolution_level
from jaxpca._base.numerics import divide, matmul, namespace, root
from jaxpca._base.program import leading_axes, program, program_split_by, spread
from jaxpca._base.results import Info, PCAResult
from jaxpca._base.signs import pointing_like, usable
from jaxpca._data.dense import RowSource
from jaxpca._data.problem import Hints, Options
from jaxpca._input.device import to_device
from jaxpca._input.names import column_order, named, names_of
from jaxpca._input.options import as_hints, as_options
from jaxpca._input.placement import padded_rows
from jaxpca._input.rowwise import require_match, require_model, results_of
from jaxpca._input.table import as_data_set, as_table, require_enough
from jaxpca._model.fitting import fit_source
from jaxpca._model.incomplete import FILLS
from jaxpca._model.mean import with_origin
from jaxpca._model.projection import Axes, uncentred
from jaxpca._solvers import missing
from jaxpca._solvers.missing import Factors, Incomplete

_MAX_STEPS = 1000


def fit_missing(
    x: Any,
    /,
    n_components: int,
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
) -> PCAResult:
    """Fit data with missing entries, by a probabilistic PCA model of the other entries.

    `transform` and the per-row scores take incomplete rows with the model that it returns.
    With nothing missing it is `fit`. A row with no value is ignored. A column with none gets zero
    loadings and a NaN mean, and `transform` passes over it.

    Parameters
    ----------
    x : (n, d) array or data frame
        NaN, a null or a mask marks a missing entry. Use `jax.vmap` for a batch.
    n_components : int
        The rank of the model. Unlike in `fit`, it has an effect on every component.
    solver, init, key
        As for `fit`, which gives the start from rows filled with the columns' means.
    center, scale, weights, ddof
        As for `fit`. `scale=True` divides by the deviation of the entries that a column has.
    tol : float, optional
        It stops when a step moves no component, nor the mean or the noise, by more than this share
        of its own size. That is `info.residual`. The default is 9e-5 in float32, 4e-9 in float64.
    max_steps : int, optional
        The default is 1000.

    Examples
    --------
    >>> holed = np.where(np.arange(600).reshape(150, 4) % 7, x, np.nan)
    >>> round(float(jaxpca.fit_missing(holed, 2).explained_variance[0]), 1)
    4.2
    """
    options = as_options(solver, center, scale, ddof, max_steps)
    table = as_data_set(x, weights, options.ddof, holes=True)
    x, weights, names = table
    if n_components is None:
        raise TypeError("n_components must be an integer: it is the rank that fills the holes.")
    hints, options = as_hints(x.shape, n_components, options, init, key, tol, scale, names)
    if table.on_host:
        count = (~np.isnan(x).all(1) * (1 if weights is None else weights)).sum(dtype=float)
        require_enough(count, options.ddof, 0, "The count of rows that have a value")
    table.require_finite(holes=True)
    platform = table.host_platform(hints)
    if platform == "cpu" and options.solver == "auto" and not np.isnan(x).any():
        model = fit_by_numpy(table, hints._replace(tol=None), options._replace(max_steps=None))
    else:
        length = None if platform is None else padded_rows(*x.shape)
        rows, origin = to_device(table, options.center, options.scale, length)
        model = with_origin(_fit_incomplete(rows, hints, options=options), origin)
    return named(dataclasses.replace(model, allows_missing=True), names)


def impute(model: PCAResult, x: Any, /) -> Array:
    """Fill each missing entry with the value that a model expects, given the rest of its row.

    Parameters
    ----------
    model : PCAResult
        It may come from `fit_missing`, or from any other fit.
    x : (d,) or (..., d) array or data frame
        As for `transform`. NaN, a null or a mask marks a missing entry.

    Returns
    -------
    array
        It is `x` with the missing entries filled in. A frame's columns stay in their own order.
        A row with no value gets the mean, and a column in which the fit found none stays NaN.

    Examples
    --------
    >>> round(float(jaxpca.impute(jaxpca.fit(x, 2), [5.1, 3.5, np.nan, 0.2])[2]), 1)
    1.6
    """
    require_model(model)
    table = as_table(x, holes=True)
    require_match("x", table.x, model, -1)
    axes = Axes.of(model)._replace(total=model.total_variance)
    # With `ddof=0` the weights may be no frequencies, and then their sum counts no rows.
    if model.allows_missing and model.ddof > 0:
        axes = axes._replace(n_samples=model.n_samples)
    order = column_order("x", table.names, names_of(model))
    if order is not None:
        names = "components", "mean", "mean_remainder", "scale"
        fields = {name: getattr(axes, name) for name in names}
        axes = axes._replace(**jax.tree.map(lambda a: a[..., order.argsort()], fields))
    if not table.x.size:
        return jnp.asarray(table.x, working_dtype(table.x.dtype, model.components.dtype))
    fills = results_of(FILLS, axes, table)
    if not on_host(fills):
        return _put_in_on_device(table.x, fills, axes)
    filled = _put_in(table.x, fills, axes.on_host())
    return jax.device_put(filled.astype(fills.dtype))


def _mean_filled(x: Array, seen: Array, weights: Array, center: bool) -> Array:
    """The pivot is an entry of its column, so a constant column stays exactly constant."""
    if not center:
        return jnp.where(seen, x, 0)
    shares = seen * weights[:, None]
    pivot = jnp.take_along_axis(jnp.where(seen, x, 0), shares.argmax(0)[None], 0)
    shares = divide(shares, shares.sum(0))
    return jnp.where(seen, x, pivot + (shares * (jnp.where(seen, x, pivot) - pivot)).sum(0))


def _as_model(found: Factors, data: Incomplete, rough: PCAResult, unit: Array) -> PCAResult:
    """The eigenpairs of `WᴴW + noise`, in the place of those of the `rough` model."""
    k, count, columns = len(rough.components), rough.n_samples, data.seen.max(0).sum()
    w = jnp.pad(found.signal, ((0, k - len(found.signal)), (0, 0)))
    axes = fit_source(RowSource(w, None), Hints(), Options(k, "svd", center=False, ddof=k - 1))

    # A noise under the rounding of every column is none, and so is a component that small.
    least = 8 * data.least_noise
    noise = jnp.where(found.noise > least, found.noise**2, 0)
    signal = jnp.where(axes.explained_variance > least**2, axes.explained_variance, 0)
    # As in `fit`, the other directions lack the noise that the components have taken up.
    rest = noise * (1 - found.fitted_share)
    is_factor = np.arange(k) < jnp.minimum(len(found.signal), columns - 1)
    variances = jnp.where(is_factor, signal + noise, signal + rest)
    variances = jnp.where(np.arange(k) < columns, variances, 0)
    total = variances.sum() + jnp.maximum(columns - k, 0) * rest
    correction = count / (count - rough.ddof)
    return dataclasses.replace(
        rough,
        components=axes.components,
        explained_variance=variances * correction * unit * unit,
        explained_variance_ratio=divide(variances, total),
        singular_values=root(variances) * (root(count) * unit),
        mean=rough.mean + found.mean * unit * rough.scale,
        total_variance=total * correction * unit * unit,
    )


def _most_likely(
    data: Incomplete, start: Factors, idle: Array, tol: Any, options: Options
) -> tuple[Factors, Info]:
    real, most = data.seen.dtype, jnp.where(idle, 0, options.max_steps or _MAX_STEPS)
    tol = lax.stop_gradient(jnp.asarray(resolution_level(real) / 4 if tol is None else tol, real))
    constants = lax.stop_gradient((data, start))
    found, steps, residual = missing.iterate(*constants, tol, most, options.center)
    step = functools.partial(missing.step, center=options.center)
    found = as_fixed_point(step, data, found, tol, most)
    return found, Info(converged=residual <= tol, steps=steps, residual=residual)


def _rough_fit(x: Array, seen: Array, weights: Array, hints: Hints, options: Options) -> tuple:
    """The fit of mean-filled rows, and the same with the scale of the entries that are seen."""
    filled = RowSource(_mean_filled(x, seen, weights, options.center), weights)
    model = fit_source(filled, hints._replace(tol=None), options._replace(max_steps=None))
    if not options.scale:
        return model, model
    # Filling has shrunk each column that varies.
    share = matmul(weights / model.n_samples, seen.astype(model.scale.dtype))
    varies = (filled.x != model.mean).any(0, where=seen)
    return model, dataclasses.replace(model, scale=model.scale / root(jnp.where(varies, share, 1)))


@program
def _fit_incomplete(rows: RowSource, hints: Hints, *, options: Options) -> PCAResult:
    x, real = spread(rows.x.astype(rows.dtype), 0), real_dtype(rows.dtype)
    weights = jnp.ones(len(x), real) if rows.weights is None else rows.weights.astype(real)
    seen = ~jnp.isnan(x) & (weights != 0)[:, None]
    # A row with no value does not count. A faulty weight stays, and spoils the fit.
    weights = jnp.where(seen.any(1) | ~(weights > 0), weights, 0)
    present = seen.any(0)
    of_filled, rough = _rough_fit(x, seen, weights, hints, options)

    # With no hole to fill or no variance, the fit of the filled rows is the answer.
    is_complete = (seen == ((weights != 0)[:, None] & present)).all()
    idle = is_complete | ~(rough.total_variance > 0)
    y = jnp.where(seen, jnp.where(seen, x, 0) - rough.mean, 0) / rough.scale
    unit = power_of_two(root(rough.total_variance))
    data = Incomplete.of(y / unit, seen.astype(real), weights)
    # With one direction left to the noise, the model already allows any covariance.
    k = max(min(options.k, x.shape[1] - 1), 1)
    start = missing.first_guess(rough.components[:k], root(rough.explained_variance[0]) / unit)
    found, info = _most_likely(data, start, idle, hints.tol, options)
    model = dataclasses.replace(_as_model(found, data, rough, unit), info=info)
    if hints.init is not None:
        components = pointing_like(model.components, usable(jnp.atleast_2d(hints.init)))
        model = dataclasses.replace(model, components=components)
    model = jax.tree.map(functools.partial(jnp.where, idle), of_filled, model)

    # A column with no value has no loadings and no mean.
    is_unseen = ~present & (model.explained_variance[:, None] > 0)
    components = jnp.where(is_unseen, 0, model.components)
    mean = jnp.where(present, model.mean, np.nan)
    return dataclasses.replace(model, components=components, mean=mean)


def _put_in(x: Any, fills: Any, axes: Axes) -> Any:
    xp = namespace(x, fills)
    return xp.where(xp.isnan(x), uncentred(axes, fills), x)


_put_in_on_device = program_split_by(lambda x, fills, _: leading_axes(x, x.ndim))(_put_in)
