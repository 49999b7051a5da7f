"""The programs that fit incomplete rows, and fill them in."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpca._autodiff.fixed_point import as_fixed_point
from jaxpca._base.floats import power_of_two, real_dtype, working_dtype
from jaxpca._base.host import on_host
from jaxpca._base.noise import resolution_level
from jaxpca._base.numerics import divide, matmul, namespace, root
from jaxpca._base.program import leading_axes, program, program_split_by
from jaxpca._base.results import Info, PCAResult
from jaxpca._data.dense import RowSource
from jaxpca._engine.finish import align
from jaxpca._engine.problem import Options
from jaxpca._impl.fitting import fit_source
from jaxpca._impl.options import Hints
from jaxpca._impl.paths import fit_by_numpy, padded_rows
from jaxpca._impl.rowwise import results_of
from jaxpca._input.device import to_device
from jaxpca._input.names import column_order, names_of
from jaxpca._input.table import Table
from jaxpca._model.incomplete import FILLS
from jaxpca._model.mean import with_origin
from jaxpca._model.projection import Axes, uncentred
from jaxpca._solvers import missing
from jaxpca._solvers.missing import Factors, Incomplete

_MAX_STEPS = 1000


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


@program
def fit_incomplete(rows: RowSource, hints: Hints, *, options: Options) -> PCAResult:
    x, real = rows.x.astype(rows.dtype), real_dtype(rows.dtype)
    weights = jnp.ones(len(x), real) if rows.weights is None else rows.weights.astype(real)
    seen = ~jnp.isnan(x) & (weights != 0)[:, None]
    weights, present = jnp.where(seen.any(1) | ~(weights > 0), weights, 0), seen.any(0)
    complete = (seen == ((weights != 0)[:, None] & present)).all()

    filled = RowSource(_mean_filled(x, seen, weights, options.center), weights)
    exact = fit_source(filled, hints._replace(tol=None), options._replace(max_steps=None))
    shares, rough = weights / exact.n_samples, exact
    if options.scale:  # filling has shrunk each column that varies
        share = matmul(shares, seen.astype(real))
        varies = (filled.x != exact.mean).any(0, where=seen)
        rough = dataclasses.replace(exact, scale=exact.scale / root(jnp.where(varies, share, 1)))
    y = jnp.where(seen, filled.x - rough.mean, 0) / rough.scale
    unit = power_of_two(root(rough.total_variance))
    data = Incomplete.of(y / unit, seen.astype(real), weights)

    # With one direction left to the noise, the model already allows any covariance.
    k = max(min(options.k, x.shape[1] - 1), 1)
    start = missing.first_guess(rough.components[:k], root(rough.explained_variance[0]) / unit)
    idle = complete | ~(rough.total_variance > 0)
    found, info = _most_likely(data, start, idle, hints.tol, options)
    model = dataclasses.replace(_as_model(found, data, rough, unit), info=info)
    if hints.init is not None:
        init = jnp.atleast_2d(lax.stop_gradient(hints.init))
        model = dataclasses.replace(model, components=align(model.components, jnp.nan_to_num(init)))
    model = jax.tree.map(functools.partial(jnp.where, idle), exact, model)
    unseen = ~present & (model.explained_variance[:, None] > 0)
    model = dataclasses.replace(model, components=jnp.where(unseen, 0, model.components))
    return dataclasses.replace(model, mean=jnp.where(present, model.mean, np.nan))


def fit_table(table: Table, hints: Hints, options: Options) -> PCAResult:
    """Host tables of any length share a few programs, and a complete one needs none of them."""
    platform = table.host_platform(hints)
    if platform == "cpu" and options.solver == "auto" and not np.isnan(table.x).any():
        return fit_by_numpy(table, hints._replace(tol=None), options._replace(max_steps=None))
    length = None if platform is None else padded_rows(*table.x.shape)
    rows, origin = to_device(table, options.center, options.scale, length)
    return with_origin(fit_incomplete(rows, hints, options=options), origin)


def _put_in(x: Any, fills: Any, axes: Axes) -> Any:
    xp = namespace(x, fills)
    return xp.where(xp.isnan(x), uncentred(axes, fills), x)


_put_in_on_device = program_split_by(lambda x, fills, _: leading_axes(fills, x.ndim - 1))(_put_in)


def fill_in(model: PCAResult, table: Table) -> Array:
    """The rows with their missing entries filled, and their columns in their own order."""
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
