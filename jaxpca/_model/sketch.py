"""Sketches: a few rows `B` whose `BᴴB` stands in for the covariance of many.

To merge some, their rows and the offsets of their means are stacked, and the engine keeps the
leading components of that. What it drops is positive semidefinite, and its norm is the next
variance. So no variance grows, and by Weyl's inequality none falls by more than the sum of those
norms. Frequent Directions has the same bound (Ghashami, Liberty, Phillips and Woodruff, 2016), but
also subtracts it from the variances that it keeps.
"""

import dataclasses
from collections.abc import Hashable

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxpca._autodiff.eigenpairs import leading_pairs
from jaxpca._autodiff.ties import unless_tied
from jaxpca._base import batch_last
from jaxpca._base.batches import as_batch, from_batch
from jaxpca._base.floats import power_of_two, real_dtype, two_sum
from jaxpca._base.noise import faint_level, floors_of_rows, without_noise
from jaxpca._base.numerics import abs2, adjoint, divide, matmul, root, squared_norms
from jaxpca._base.program import program, spread
from jaxpca._base.results import Moments, PCAResult, Sketch, assemble
from jaxpca._data import blocks, moments
from jaxpca._data.dense import RowSource
from jaxpca._data.matrices import hermitian_source
from jaxpca._data.plain import deviations, rough_mean
from jaxpca._data.problem import Decomposition, Hints, Options, Problem
from jaxpca._engine.sizes import Shape, choose_blocking
from jaxpca._model.fitting import as_result, pose, pose_batch


def _as_sketch(columns: Moments, rows: Array, lost: Array) -> Sketch:
    return assemble(Sketch, vars(columns) | {"_rows": rows, "_lost": lost})


def empty_sketch(d: int, rank: int, dtype: DTypeLike) -> Sketch:
    zero, zeros = jnp.zeros((), real_dtype(dtype)), moments.exact(jnp.zeros(d, dtype))
    columns = moments.pack_moments(moments.exact(zero), zeros, jnp.ones(d, zero.dtype), zeros)
    return _as_sketch(columns, jnp.zeros((rank, d), dtype), zero)


def sketch_of(rows: RowSource) -> Sketch:
    """The sketch that keeps all of these rows."""
    rows = rows._replace(x=spread(rows.x, 1))  # as the Gram matrix will need them
    origin = rough_mean(rows)
    data = deviations(rows, True, origin)
    count = data.n_samples
    shares = 1 / count if data.weights is None else divide(data.weights, count)[:, None]
    y = data.y * root(shares)
    unit = power_of_two(abs(y).max(0))
    diagonal = abs2(y / unit).sum(0).astype(y.dtype)
    mean = two_sum(origin, data.offset)
    columns = moments.pack_moments(moments.exact(count), mean, unit, moments.exact(diagonal))
    return _as_sketch(columns, y, jnp.zeros_like(count))


def _columns(sketch: Sketch) -> Moments:
    return assemble(Moments, vars(sketch))


def _components(rows: Array, hints: Hints, options: Options) -> tuple[Decomposition, Problem]:
    """Of `rowsᴴ rows`. It is divided by 1, as the rounding of another divisor would add up."""
    options = options._replace(center=False, ddof=len(rows) - 1)
    problem = pose(RowSource(rows, None), hints, options)
    return leading_pairs(problem, options), problem


def _part(part: Sketch, whole: Moments) -> tuple[Array, Array]:
    """What it adds to the rows of the whole, and to their bound."""
    share = divide(part.count, whole.count)
    offset = (part.mean - whole.mean) + (part._mean_error - whole._mean_error)
    rows = jnp.concatenate([spread(part._rows, 1), offset[None]])
    return root(share) * rows, share * part._lost


def _gram_by_blocks(rows: Array) -> Array:
    """A CPU would copy long rows twice to multiply them whole."""
    source, ones = RowSource(rows, None), jnp.ones_like(rows[0])
    blocking = choose_blocking(Shape.of_source(as_batch(source)), "cpu", "gram")
    return blocks.gram(source, blocks.Scaler(0 * ones, None, ones), blocking)


def _truncated(whole: Moments, rows: Array, lost: Array, rank: int) -> Sketch:
    # In this unit no square overflows, and no variance has decayed out of range.
    unit = power_of_two((abs(whole._unit) * root(whole._matrix.real)).max())
    rows, options = rows / unit, Options(k=min(rank + 1, rows.shape[1]))
    gram = lax.platform_dependent(
        rows, cpu=_gram_by_blocks, default=lambda a: matmul(a, adjoint(a))
    )
    pairs = from_batch(leading_pairs(pose_batch(hermitian_source(gram.conj()), Hints()), options))

    def dropped(answer: Decomposition, is_sharp: Array | bool) -> Array:
        """The next variance, and its error unless it is right beside itself."""
        error = jnp.where(is_sharp, 0, answer.info.residual * answer.variances[0])
        return (abs(answer.variances[rank:]).sum() + error) * (answer.unit * unit) ** 2

    def by_mixing() -> tuple[Array, Array]:
        """The rows need not be orthogonal, so this takes half the time of a whole fit."""
        return matmul(pairs.components[:rank] * unit, rows), dropped(pairs, is_sharp=False)

    def by_deflation() -> tuple[Array, Array]:
        answer = from_batch(_components(rows, Hints(), options)[0])
        vectors, variances = answer.components[:rank], unless_tied(answer.variances[:rank])
        # The vectors are too long by ε/4 on average, which would add up over the updates.
        lengths = root(variances / squared_norms(vectors)) * answer.unit * unit
        return lengths[:, None] * vectors, dropped(answer, answer.info.converged)

    is_resolved = pairs.variances[rank - 1] >= faint_level(rows.dtype) * pairs.variances[0]
    kept, more = lax.cond(is_resolved, by_mixing, by_deflation)
    return _as_sketch(whole, kept, lost + more)


def merge_sketches(a: Sketch, b: Sketch) -> Sketch:
    """With the rank of the first."""
    whole = moments.merge_pair(_columns(a), _columns(b))
    rows, lost = zip(_part(a, whole), _part(b, whole), strict=True)
    return _truncated(whole, jnp.concatenate(rows), lost[0] + lost[1], a.rank)


@program
def merge_sketches_along(own: Sketch, *, axis: Hashable) -> Sketch:
    whole = moments.merge_along(_columns(own), axis)
    rows, lost = _part(own, whole)
    # After `all_gather`, JAX would not know that the rows are the same everywhere.
    is_own = jnp.arange(lax.axis_size(axis))[:, None, None] == lax.axis_index(axis)
    rows = lax.collapse(lax.psum(jnp.where(is_own, rows, 0), axis), 0, 2)
    return _truncated(whole, rows, lax.psum(lost, axis), own.rank)


def fit_sketch(sketch: Sketch, hints: Hints, options: Options) -> PCAResult:
    """Here `tol` judges the bound, so the solver works to its full accuracy."""
    factor = moments.unbiasing(sketch, options.ddof)
    offset = jnp.zeros_like(sketch.mean) if options.center else sketch.mean
    rows = jnp.concatenate([sketch._rows, offset[None]]) * root(factor)
    answer, problem = _components(rows, hints._replace(tol=None), options)

    # From the units of the data to those of the answer.
    ratio = root(factor) / answer.unit / (1 if hints.scale is None else hints.scale)
    columns = sketch._matrix.real * (sketch._unit * ratio) ** 2 + abs2(offset * ratio)
    wideness, mean = len(columns) / sketch.count, moments.stored_mean(sketch)
    floors = floors_of_rows(columns, abs2(mean * ratio), wideness, rows.dtype)
    values, vectors = batch_last.from_first((answer.variances, answer.components))
    variances = without_noise(values, vectors, floors[:, None], columns[:, None]).T

    bound = lax.stop_gradient(divide(sketch._lost * ratio.max() * ratio.max(), variances[:, 0]))
    converged = answer.info.converged & (hints.tol is None or bound <= hints.tol)
    info = dataclasses.replace(answer.info, converged=converged, residual=bound)
    total, count = columns.sum()[None], sketch.count[None]
    answer = answer._replace(variances=variances, total=total, n_samples=count, info=info)
    return from_batch(as_result(answer, problem, options))
