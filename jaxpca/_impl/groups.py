"""The program that fits each group of rows, as a batch."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from jaxpca._autodiff.eigenpairs import leading_pairs
from jaxpca._base.floats import real_dtype
from jaxpca._base.noise import count_slack
from jaxpca._base.numerics import divide, root
from jaxpca._base.program import program
from jaxpca._base.results import PCAResult
from jaxpca._data import groups
from jaxpca._data.covariance import CovarianceSource
from jaxpca._data.dense import RowSource
from jaxpca._data.triangles import triangles
from jaxpca._engine.problem import Needs, Options
from jaxpca._impl.fitting import as_result, pose_batch, voided
from jaxpca._impl.options import Hints


def _checked_weights(rows: RowSource) -> Array:
    """In the working dtype, with NaN for a faulty one."""
    real = real_dtype(rows.dtype)
    if rows.weights is None:
        return jnp.ones(len(rows.x), real)
    return jnp.where(rows.weights >= 0, rows.weights.astype(real), jnp.nan)


@program
def fit_by_labels(
    rows: RowSource, labels: Array, hints: Hints, *, n_groups: int, options: Options, needs: Needs
) -> PCAResult:
    d, given = rows.x.shape[1], rows.dtype if rows.weights is None else rows.weights.dtype
    has_stray_label = (labels >= n_groups).any()
    labels = jnp.where((labels < 0) | (labels >= n_groups), n_groups, labels.astype("int32"))
    rows = RowSource(rows.x.astype(rows.dtype), _checked_weights(rows))
    blocks = groups.in_blocks(rows, labels, n_groups)
    add = groups.Adder.of(blocks.groups, n_groups)
    spread = groups.measure(blocks, add, options.center)

    count = spread.n_samples
    is_valid = count * (1 - count_slack(given, rows.dtype)) > options.ddof
    is_valid &= jnp.isfinite(spread.matrix).all((1, 2)) & ~has_stray_label
    factors, is_found = triangles(lax.stop_gradient(spread), add, is_valid)

    # An invalid group is solved as if it were constant, so that no NaN reaches a gradient.
    varies = jnp.broadcast_to(is_valid[:, None], spread.unit.shape)
    if options.scale:
        varies &= ~groups.flat_columns(lax.stop_gradient(spread), add)
    correction = jnp.where(is_valid, divide(count, count - options.ddof), 0)[:, None]
    factors = factors * (spread.unit * lax.stop_gradient(root(d * correction)))[:, None]
    factors = jnp.where(varies[:, None], factors, 0)
    matrix = (
        jnp.where(varies[:, None] & varies[..., None], spread.matrix, 0) * correction[..., None]
    )

    # The triangles give the values, with all the digits of the rows. The matrices are smooth
    # where a group is singular, and give the derivatives.
    problem = pose_batch(RowSource(factors, None), hints)
    problem = problem._replace(smooth=CovarianceSource(matrix, spread.unit, 0 * spread.mean, count))
    answer = leading_pairs(problem, options._replace(center=False, ddof=0), needs)
    info = dataclasses.replace(answer.info, converged=answer.info.converged & is_found)
    answer = answer._replace(mean=spread.mean, n_samples=count, info=info)
    return voided(as_result(answer, problem, options), is_valid)
