"""The programs that fit incomplete rows, and fill them in."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpca._autodiff.fixed_point import as_fixed_point
from jaxpca._base.floats import epsilon, power_of_two, real_dtype, working_dtype
from jaxpca._base.noise import resolution_level
from jaxpca._base.numerics import divide, matmul, root
from jaxpca._base.program import leading_axes, program, program_split_by
from jaxpca._base.results import Info, PCAResult
from jaxpca._data.dense import RowSource
from jaxpca._engine.finish import align
from jaxpca._engine.problem import Options
from jaxpca._engine.sizes import even_size
from jaxpca._engine.tuning import MB
from jaxpca._impl.fitting import fit_source
from jaxpca._impl.options import Hints
from jaxpca._input.table import Table
from jaxpca._model.projection import Axes
from jaxpca._solvers import missing
from jaxpca._solvers.missing import Factors, Incomplete

_MAX_STEPS = 1000


def require_no_inf(table: Table) -> None:
    if table.on_host and np.isinf(table.x).any():
        table._replace(x=np.where(np.isnan(table.x), 0, table.x)).require_finite(hint="")


def _mean_filled(x: Array, seen: Array, weights: Array, center: bool) -> Array:
    """The pivot is an entry of its column, so a constant column stays exactly constant."""
    if not center:
        return jnp.where(seen, x, 0)
    shares = seen * weights[:, None]
    pivot = jnp.take_along_axis(jnp.where(seen, x, 0), shares.argmax(0)[None], 0)
    shares = divide(shares, shares.sum(0))
    return jnp.where(seen, x, pivot + (shares * (jnp.where(seen, x, pivot) - pivot)).sum(0))


def _as_model(found: Factors, rough: PCAResult, unit: Array, present: Array) -> PCAResult:
    """The eigenpairs of `WᴴW + noise`, in the place of those of the `rough` model."""
    k, count = len(rough.components), rough.n_samples
    w = jnp.pad(found.loadings, ((0, k - len(found.loadings)), (0, 0)))
    axes = fit_source(RowSource(w, None), Hints(), Options(k, "svd", center=False, ddof=k - 1))
    least = 2 * missing.least_spread(present)
    noise = jnp.where(found.spread > least, found.spread**2, 0)
    own = jnp.where(axes.explained_variance > least**2, axes.explained_variance, 0)
    variances = jnp.where(np.arange(k) < present.sum(), own + noise, 0)
    total, correction = own.sum() + present.sum() * noise, count / (count - rough.ddof)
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
    found, steps, residual = missing.solve(*constants, tol, most, options.center)
    found = as_fixed_point(functools.partial(missing.step, data, options.center), found, tol, most)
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
    data = Incomplete(y / unit, seen.astype(real), shares)

    # With one direction left to the noise, the model already allows any covariance.
    k = max(min(options.k, x.shape[1] - 1), 1)
    start = missing.first_guess(rough.components[:k], root(rough.explained_variance[:k]) / unit)
    idle = complete | ~(rough.total_variance > 0)
    found, info = _most_likely(data, start, idle, hints.tol, options)
    model = dataclasses.replace(_as_model(found, rough, unit, present.astype(real)), info=info)
    if hints.init is not None:
        init = jnp.atleast_2d(lax.stop_gradient(hints.init))
        model = dataclasses.replace(model, components=align(model.components, jnp.nan_to_num(init)))
    model = jax.tree.map(functools.partial(jnp.where, idle), exact, model)
    unseen = ~present & (model.explained_variance[:, None] > 0)
    model = dataclasses.replace(model, components=jnp.where(unseen, 0, model.components))
    return dataclasses.replace(model, mean=jnp.where(present, model.mean, np.nan))


def _filled(axes: Axes, total: Array, x: Array) -> Array:
    """One model's, for rows `(n, d)`."""
    (k, d), present = axes.components.shape, ~axes.unseen
    unit = power_of_two(root(total))
    variances, total, lacking = axes.variances / unit / unit, total / unit / unit, present.sum() - k
    # The noise is a difference, and where that cancels it is taken to be the rounding.
    rest = jnp.maximum(total - variances.sum(), 2 * epsilon(total.dtype) * total)
    least = jnp.where(variances > 0, variances, 1).min()
    noise = jnp.minimum(rest / jnp.maximum(lacking, 1), least)
    # With all directions, the model is the same if the last is taken for the noise.
    noise = jnp.where((lacking <= 0) & (variances[-1] > 0), least, noise)
    loadings = root(variances - noise)[:, None] * axes.components
    model = Factors(jnp.zeros(d, x.dtype), loadings, jnp.sqrt(noise + (total == 0)))
    mean, size = jnp.where(present, axes.mean, 0), axes.scale * unit

    def fill(x: Array) -> Array:
        seen = ~jnp.isnan(x) & present
        y = (jnp.where(seen, x, mean) - mean) * (1 / size)
        z = missing.posterior(model, y, seen.astype(total.dtype))[0]
        return jnp.where(jnp.isnan(x) & present, mean + matmul(z.T, loadings) * size, x)

    length = even_size(len(x), max(4 * MB // (k * k + d), 1))  # each row needs a k×k matrix
    blocks = jnp.pad(x, ((0, -len(x) % length), (0, 0))).reshape(-1, length, d)
    return lax.map(fill, blocks).reshape(-1, d)[: len(x)]


@program_split_by(lambda axes, total, x: leading_axes(x, x.ndim - 1))
def fill_in(axes: Axes, total: Array, x: Array) -> Array:
    x = x.astype(working_dtype(x.dtype, axes.mean.dtype))
    if not x.size:
        return x
    if axes.mean.ndim == 1:
        return _filled(axes, total, x.reshape(-1, x.shape[-1])).reshape(x.shape)
    signature = "(k,d),(k),(d),(d),(),(n,d)->(n,d)"
    each = jnp.vectorize(lambda *a: _filled(Axes(*a[:4]), *a[4:]), signature=signature)
    return each(*axes[:4], total, x)


@program_split_by(lambda x, *_: leading_axes(x, x.ndim - 1))
def restore_origin(x: Array, filled: Array, origin: Array) -> Array:
    """The entries of `x`, and where it has none, those that were filled in less an origin."""
    origin = origin if origin.ndim == 1 else origin[..., None, :]
    return jnp.where(jnp.isnan(x), filled + origin, x.astype(filled.dtype))
