"""A model's functions of rows with missing entries: what it expects, given the other entries.

The formulas take JAX arrays: one model, its centred and scaled rows `(n, d)` with 0 for a missing
entry, and a mask of the entries that are there.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpca._base import batch_last
from jaxpca._base.batches import in_local_tiles
from jaxpca._base.control import cond, repeat, zeros_for
from jaxpca._base.noise import noise_level, resolution_level
from jaxpca._base.numerics import abs2, divide, matmul, norms, root
from jaxpca._model import projection
from jaxpca._model.projection import Axes, RowFunction
from jaxpca._solvers.missing import infer, noise_of_columns

_TILE_ENTRIES = 2**22  # each row needs a k×k matrix
_CAUTION = 64  # less leaves wild fills in skewed tables, and more spoils sound ones


class Conditioned(NamedTuple):
    """What a model expects of some rows."""

    rows: Array  # (n, d), filled in
    signal: Array  # (n, k), the scores without their noise
    doubt: Array  # (k, k, n), their covariance, in each component's standard deviations
    noise: Array  # (n,), the variance of that
    # How many components the missing entries leave undetermined: `Σ var(score) / λ`.
    undetermined: Array  # (n,)
    freedom: Array  # (n,), the degrees of freedom in the row's distance from the components
    log_density: Array  # (n,), of the entries that are there, if all rows have the same noise


def _given_noise(axes: Axes, y: Array, seen: Array, most: Array, noise: Array) -> Conditioned:
    """Each row has its own `noise`, which is at most `most`."""
    variances, real = axes.variances, noise.dtype
    loadings, varies = root(variances)[:, None] * axes.components, variances > 0
    smallest = jnp.sqrt(jnp.where(varies, variances, variances.max() + ~varies.any()).min())
    deviation = jnp.maximum(root(most), noise_level(real) * smallest)
    units = noise_of_columns(deviation, norms(lax.stop_gradient(loadings.T)))

    # A component that is no more than the noise keeps a trace of signal, as we divide by that.
    signal_share = jnp.maximum(1 - divide(noise, variances[:, None]), resolution_level(real))
    prior = jnp.where(most > 0, divide(noise, most), 1) / signal_share
    found = infer(loadings / units, y / units, seen.astype(real), prior)

    unknown = 1 - (1 - prior * found.variances) / signal_share
    undetermined = jnp.where(varies[:, None], jnp.clip(unknown, 0, 1), 0).sum(0)
    entries = seen.sum(1, real)
    undetermined = jnp.where(entries < (~axes.unseen).sum(), undetermined, 0)

    distance = abs2(found.residuals).sum(1) + (prior * abs2(found.factors)).sum(0)
    volume = 2 * matmul(seen.astype(real), jnp.log(units * axes.scale))
    volume -= jnp.log(prior * batch_last.diagonal(found.whitener) ** 2).sum(0)
    parts = 2 if jnp.iscomplexobj(y) else 1  # real numbers in an entry
    return Conditioned(
        rows=jnp.where(seen, y, matmul(found.factors.T, loadings)),
        signal=found.factors.T * root(variances),
        doubt=found.covariance * jnp.where(most > 0, divide(noise, most), 1),
        noise=noise,
        undetermined=undetermined,
        freedom=jnp.maximum(entries - len(variances) + undetermined, 0),
        log_density=-parts / 2 * (distance + volume + entries * math.log(2 * math.pi / parts)),
    )


def _noise_bounds(axes: Axes) -> tuple[Array, Array]:
    """The noise is the variance that the components leave, and that difference may cancel."""
    rest, last = axes.total - axes.variances.sum(), axes.variances.min()
    error, lacking = noise_level(rest.dtype) * axes.total, jnp.maximum(axes.lacking, 1)
    most = jnp.clip((rest + error) / lacking, 0, last)
    least = jnp.clip((rest - error) / lacking, resolution_level(rest.dtype) ** 2 * most, most)
    # With all directions, any noise under the last variance gives the same model.
    is_whole = axes.lacking <= 0
    return jnp.where(is_whole, last / 2, least), jnp.where(is_whole, last / 2, most)


def _conditioned(axes: Axes, y: Array, seen: Array) -> Conditioned:
    """Beside a huge variance the model holds no digit of its noise. Each row then shows its own."""
    least, most = _noise_bounds(axes)
    given_noise = functools.partial(_given_noise, axes, y, seen, most)
    middle = jnp.full(len(y), (least + most) / 2)

    def again(index: Array, found: Conditioned) -> Conditioned:
        # The last estimate counts for half a degree of freedom, as a row may have none.
        squares = projection.Q.formula(axes, found.rows) + found.noise / 2
        shown = jnp.clip(squares / (found.freedom + 0.5), least, most)
        noise = jnp.where(index == 0, middle, shown)
        return cond((index == 0) | (most > 1.5 * least), lambda: given_noise(noise), found)

    return repeat(3, again, zeros_for(given_noise, middle))


def _column_variances(axes: Axes, found: Conditioned) -> tuple[Array, Array]:
    """`(n, d)`: those of the model, and what each row's other entries leave of them."""
    loadings, noise = root(axes.variances)[:, None] * axes.components, found.noise[:, None]
    outer = (loadings[:, None].conj() * loadings).reshape(-1, loadings.shape[1])
    of_signal = matmul(found.doubt.reshape(len(outer), -1).T.conj(), outer).real
    variances = abs2(loadings).sum(0) + noise * (1 - abs2(axes.components).sum(0))
    return variances, jnp.clip(of_signal + noise, 0, variances)


def _fills(axes: Axes, y: Array, seen: Array) -> Array:
    found = _conditioned(axes, y, seen)
    if axes.n_samples is None:
        return matmul(found.signal, axes.components)
    # From fewer rows than columns, even noise gives components of about this variance. It predicts
    # nothing, so its share of each is left out (Josse and Husson, 2012).
    rows = jnp.maximum(axes.n_samples - len(axes.components) - 1, 1)
    spurious = found.noise[:, None] * jnp.maximum((~axes.unseen).sum() / rows - 1, 0)
    reliability = jnp.maximum(1 - divide(spurious, axes.variances), 0)
    fills = matmul(found.signal * reliability, axes.components)
    # An outlier can hold a component alone, and nothing then checks its fill. So a fill shrinks as
    # it comes to outweigh its whole column, unless the rest of its row leaves no doubt of it.
    variances, unexplained = _column_variances(axes, found)
    leverage = jnp.minimum(divide(abs2(fills), variances * axes.n_samples), 1)
    return fills / (1 + _CAUTION * leverage**2 * divide(unexplained, variances))


def _scores(axes: Axes, y: Array, seen: Array) -> Array:
    return matmul(_conditioned(axes, y, seen).rows, axes.components.conj().T)


def _white_scores(axes: Axes, y: Array, seen: Array) -> Array:
    return projection.WHITE_SCORES.formula(axes, _scores(axes, y, seen))


def _t2(axes: Axes, y: Array, seen: Array) -> Array:
    found = _conditioned(axes, y, seen)
    return projection.T2.formula(axes, found.rows) + found.undetermined


def _q(axes: Axes, y: Array, seen: Array) -> Array:
    found = _conditioned(axes, y, seen)
    unseen_freedom = jnp.maximum(axes.lacking - found.freedom, 0)
    return projection.Q.formula(axes, found.rows) + found.noise * unseen_freedom


def _q_and_freedom(axes: Axes, y: Array, seen: Array) -> Array:
    found = _conditioned(axes, y, seen)
    return jnp.stack([projection.Q.formula(axes, found.rows), found.freedom], -1)


def _log_density(axes: Axes, y: Array, seen: Array) -> Array:
    noise = axes.noise.astype(axes.variances.dtype)
    noise = jnp.where(axes.lacking > 0, noise, jnp.maximum(noise, axes.variances.min() / 2))
    found = _given_noise(axes, y, seen, noise, jnp.full(len(y), noise))
    # The formula for complete rows is exact, and knows which models have no density.
    complete = projection.LOG_DENSITY.formula(axes, found.rows)
    is_incomplete = (~seen & ~axes.unseen).any(1) & ~jnp.isnan(complete)
    return jnp.where(is_incomplete, found.log_density, complete)


def _on_any_rows(formula: Callable[..., Array], axes: Axes, rows: tuple[Array, Array]) -> Array:
    """For rows `(..., d)`, or a batch of models with rows `(..., m, d)`."""
    *batch, k, d = axes.components.shape
    y, seen = rows
    if not batch:
        rows = y.reshape(-1, d), seen.reshape(-1, d)
        tile = max(_TILE_ENTRIES // (k * k + d), 2)
        result = in_local_tiles(lambda part: formula(axes, *part), rows, tile)
        return result.reshape(y.shape[:-1] + result.shape[1:])
    axes = jax.tree.map(lambda a: jnp.broadcast_to(a, (len(y), *a.shape[1:])), axes)
    return jax.vmap(functools.partial(_on_any_rows, formula))(axes, rows)


def _function(formula: Callable[..., Array], gives: projection.Gives) -> RowFunction:
    return RowFunction(functools.partial(_on_any_rows, formula), "incomplete rows", gives)


FILLS = _function(_fills, "samples")  # centred and scaled, and for every entry
Q_AND_FREEDOM = _function(_q_and_freedom, "two numbers")
# The counterpart of each function of complete rows.
FOR_INCOMPLETE_ROWS = {
    projection.SCORES: _function(_scores, "scores"),
    projection.WHITE_SCORES: _function(_white_scores, "scores"),
    projection.T2: _function(_t2, "number"),
    projection.Q: _function(_q, "number"),
    projection.LOG_DENSITY: _function(_log_density, "number"),
}
