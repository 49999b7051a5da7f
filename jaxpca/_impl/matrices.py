"""The programs that centre data, and form its covariance and functions of that."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxpca._autodiff.eigenpairs import leading_pairs
from jaxpca._autodiff.roots import matrix_roots
from jaxpca._autodiff.scatter import scatter_of
from jaxpca._autodiff.ties import unless_tied
from jaxpca._base.batches import as_batch, from_batch
from jaxpca._base.floats import real_dtype
from jaxpca._base.numerics import divide, hermitian_part, matmul, root
from jaxpca._base.program import leading_axes, program, program_split_by
from jaxpca._base.results import Moments
from jaxpca._data.dense import RowSource
from jaxpca._data.plain import deviations
from jaxpca._data.source import Source
from jaxpca._engine.problem import Options
from jaxpca._impl.fitting import pose
from jaxpca._impl.moments import covariance_source
from jaxpca._impl.options import Hints


@program_split_by(lambda rows: leading_axes(rows.x, 2))
def centred_rows(rows: RowSource) -> Array:
    data = deviations(rows.guarded(0), center=True)
    return jnp.where(jnp.isfinite(data.offset).all(), data.counted, jnp.nan)


@program
def form_covariance(data: RowSource | Moments, *, center: bool, ddof: float) -> Array:
    if isinstance(data, Moments):
        matrix, unit, _, count = covariance_source(data, center, ddof)
    else:
        count, _, _, unit, _, matrix = from_batch(scatter_of(as_batch(data.guarded(ddof)), center))
        matrix *= count / (count - ddof)
    matrix = hermitian_part(matrix.conj() * unit[:, None] * unit)
    return jnp.where((count > ddof) & jnp.isfinite(matrix).all(), matrix, jnp.nan)


def _source(data: RowSource | Moments, options: Options) -> Source:
    if isinstance(data, Moments):
        return covariance_source(data, options.center, options.ddof)
    return data


@program
def form_projector(data: RowSource | Moments, hints: Hints, *, options: Options) -> Array:
    problem = pose(_source(data, options), hints, options)
    answer = from_batch(leading_pairs(problem, options, rotates=False))
    # There is no `info` here to say that a solver ran out of steps.
    components = jnp.where(answer.info.converged, answer.components, jnp.nan)
    return matmul(components.T, components.conj())


@program
def form_whitening_matrix(
    data: RowSource | Moments, ridge: Array, hints: Hints, *, options: Options
) -> Array:
    if isinstance(data, RowSource) and (missing := options.k - len(data.x)) > 0:
        # All d directions are needed, and rows of weight 0 make room for them.
        weights = jnp.ones(len(data.x), bool) if data.weights is None else data.weights
        data = RowSource(jnp.pad(data.x, ((0, missing), (0, 0))), jnp.pad(weights, (0, missing)))
    if isinstance(data, Moments):
        # Empty moments hold zeros. With enough rows, those are a covariance.
        is_empty = (data.count == 0) & (ridge > 0)
        data = dataclasses.replace(
            data, count=jnp.where(is_empty, 2 * options.ddof + 1, data.count)
        )
    problem = pose(_source(data, options), hints, options)
    ridge = jnp.asarray(ridge, real_dtype(problem.source.dtype))
    roots, unit, (answer, _) = matrix_roots(problem, jnp.where(ridge >= 0, ridge, jnp.nan), options)
    return jnp.where(answer.info.converged, hermitian_part(roots.inverse).conj() / unit, jnp.nan)


@program_split_by(lambda components, *_: leading_axes(components, components.ndim - 2))
def whitening_of_model(
    components: Array, variances: Array, converged: Array, ridge: Array
) -> Array:
    (k, d), ridge = components.shape[-2:], jnp.asarray(ridge, variances.dtype)
    along = divide(1, root(unless_tied(variances) + ridge))
    matrix = matmul(components.mT * along[..., None, :], components.conj())
    if k < d:
        others = jnp.eye(d, dtype=matrix.dtype) - matmul(components.mT, components.conj())
        matrix += others * divide(1, root(ridge))
    return jnp.where(converged[..., None, None] & (ridge >= 0), hermitian_part(matrix), jnp.nan)
