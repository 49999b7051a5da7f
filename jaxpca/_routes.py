"""The four ways from data to eigenpairs. Each takes a stack and answers in lanes."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxpca import _blocks
from jaxpca import _lanes as lanes
from jaxpca._columns import Columns, describe
from jaxpca._control import redo_where
from jaxpca._numerics import abs2, adjoint, epsilon, matmul
from jaxpca._orthonormal import cholesky_qr
from jaxpca._problem import Basis, Options, Plan, Problem, Rows
from jaxpca._scatter import variances_along
from jaxpca._solvers.svd import graded_svd, wide_svd
from jaxpca._spectrum import (
    Eigen,
    checked,
    doubt_level,
    has_tiny,
    iterate,
    natural_sizes,
    noise_level,
    rounding_sizes,
    spectrum,
)
from jaxpca._stacks import each_member


class Answer(NamedTuple):
    columns: Columns
    eigen: Eigen  # the k components
    basis: Basis | None


def _or_stand_in(matrix: Array, columns: Columns) -> Array:
    """Give idle lanes an easy matrix: LAPACK can hang on inf, and ties slow a whole chunk."""
    easy = jnp.diag(jnp.linspace(1, 0.5, len(matrix), dtype=columns.unit.dtype))
    return lanes.stored(jnp.where(columns.idle, easy[..., None], matrix))


def _leading(eigen: Eigen, options: Options) -> tuple[Eigen, Basis | None]:
    basis = Basis(eigen.values, eigen.vectors) if options.want_basis else None
    k = options.k
    return eigen._replace(values=eigen.values[:k], vectors=eigen.vectors[:k]), basis


def _zero_below(floor: Array, values: Array, eigen: Eigen) -> Eigen:
    """`eigen` with these values, those under the floor as zeros, back in falling order."""
    values = jnp.where(values > floor, values, 0)
    values, vectors = lanes.falling(values, eigen.vectors, len(values))
    return eigen._replace(values=values, vectors=vectors)


def _remeasure(
    doubtful: Array, floor: Array, eigen: Eigen, rows: Rows, columns: Columns, plan: Plan
) -> Eigen:
    """Take doubtful variances from the scores, which have not been through a cancellation."""

    def measured() -> Eigen:
        values = variances_along(eigen.vectors, rows, columns.frame, plan.blocking)
        return _zero_below(floor, values, eigen)

    return redo_where(doubtful & ~columns.idle, measured, eigen)


def _pass(
    kernel: Callable[..., Array], rows: Rows, columns: Columns, plan: Plan, *leading: Array
) -> Array:
    """One blocked pass over each member's working rows, with the members first."""
    frame = lanes.from_lanes(columns.frame)
    return each_member(functools.partial(kernel, blocking=plan.blocking), *leading, rows, frame)


def _rows(problem: Problem) -> Rows:
    assert isinstance(problem.source, Rows)
    return problem.source


def from_covariance(problem: Problem, options: Options, plan: Plan) -> Answer:
    columns, matrix = describe(problem.source, options, plan.blocking, diagonal_only=False)
    matrix = _or_stand_in(matrix, columns)
    eigen, basis = _leading(spectrum(matrix, problem, options, plan, graded=True), options)
    if not isinstance(problem.source, Rows) or options.k == 1:
        return Answer(columns, eigen, basis)

    def examined() -> Eigen:
        sizes = rounding_sizes(matrix, eigen.values, eigen.vectors)
        doubtful = (eigen.values > 0) & (eigen.values < doubt_level(matrix.dtype) * sizes)
        floor = jnp.where(eigen.values > 0, noise_level(matrix.dtype) * sizes, jnp.inf)
        return _remeasure(lanes.largest(doubtful), floor, eigen, _rows(problem), columns, plan)

    return Answer(columns, redo_where(has_tiny(eigen.values), examined, eigen), basis)


def _straighten(images: Array, n: int) -> tuple[Array, Array]:
    """Variances and components in lanes, from the images `(members, k, d)` of Gram eigenvectors.

    QR removes what the large components leak into the small ones. Cholesky does it several times
    as fast, but only reflections complete null directions, which all `n` components include.
    """

    def by_reflections() -> tuple[Array, Array]:
        vectors, triangle = jnp.linalg.qr(adjoint(images))
        return lanes.to_lanes((abs2(jnp.diagonal(triangle, axis1=1, axis2=2)), adjoint(vectors)))

    if images.shape[1] == n:
        return by_reflections()
    vectors, lengths, exact = lanes.to_lanes(each_member(cholesky_qr, images))
    return redo_where(~exact, by_reflections, (lengths**2, vectors))


def from_gram(problem: Problem, options: Options, plan: Plan) -> Answer:
    rows = _rows(problem)
    columns, _ = describe(rows, options, plan.blocking, diagonal_only=True)
    gram = _or_stand_in(lanes.to_lanes(_pass(_blocks.gram, rows, columns, plan)), columns)
    if plan.solver == "topk" and problem.init is not None:
        init = _pass(_blocks.to_sample_space, rows, columns, plan, problem.init)
        problem = problem._replace(init=jnp.where(columns.idle[:, None, None], 0, init))
    eigen, basis = _leading(spectrum(gram, problem, options, plan, graded=False), options)
    images = _pass(_blocks.to_feature_space, rows, columns, plan, lanes.from_lanes(eigen.vectors))
    values, vectors = _straighten(jnp.where(columns.idle[:, None, None], 0, images), len(gram))
    eigen = eigen._replace(vectors=vectors)
    return Answer(columns, _zero_below(noise_level(rows.dtype) * values[0], values, eigen), basis)


def from_svd(problem: Problem, options: Options, plan: Plan) -> Answer:
    rows, k = _rows(problem), options.k
    n, d = rows.x.shape[1:]
    columns, _ = describe(rows, options, plan.blocking, diagonal_only=True)
    idle = columns.idle[:, None, None]
    counted = n if rows.weights is None else (rows.weights != 0).sum(1)
    rank = jnp.minimum((columns.variances > 0).sum(0), counted - int(options.center))
    if d > n:
        y = each_member(_blocks.working_rows, rows, lanes.from_lanes(columns.frame))
        gram, values, left, vectors = wide_svd(jnp.where(idle, 0, y), k, plan.svd)
        eigen, basis = _leading(checked(gram, values, left), options)
        eigen = eigen._replace(vectors=vectors)
    else:
        factor = jnp.where(idle, 0, _pass(_blocks.triangular_factor, rows, columns, plan))
        values, vectors = graded_svd(factor, jnp.minimum(rank, k), plan.svd)
        matrix = lanes.to_lanes(matmul(adjoint(factor), factor))
        eigen, basis = _leading(checked(matrix, values, vectors), options)

    # The SVD's noise is in the singular values. The data's own rounding grows with its mean.
    noise, top = noise_level(rows.dtype), eigen.values[0]
    natural = natural_sizes(eigen.vectors, columns.variances)
    mean = columns.frame.shift * columns.frame.gain * jnp.sqrt(columns.n_samples)
    stored = natural_sizes(eigen.vectors, abs2(2 * epsilon(rows.dtype) * mean))
    floor = noise**2 * (top if d > n else jnp.minimum(top, d * natural))
    floor += jnp.minimum(stored, noise * jnp.minimum(top, natural))
    floor = jnp.where(jnp.arange(k)[:, None] < rank, floor, jnp.inf)
    return Answer(columns, _zero_below(floor, eigen.values, eigen), basis)


def matrix_free(problem: Problem, options: Options, plan: Plan) -> Answer:
    rows = _rows(problem)
    n, d = rows.x.shape[1:]
    columns, _ = describe(rows, options, plan.blocking, diagonal_only=True)

    def apply(vectors: Array, rows: Rows, frame: _blocks.Frame, idle: Array) -> Array:
        return jnp.where(idle, 0, _blocks.times_covariance(vectors, rows, frame, plan.blocking))

    frame = lanes.from_lanes(columns.frame)
    eigen = iterate(apply, frame.shift, (rows, frame, columns.idle), problem, options.k, plan)

    noise, top = noise_level(rows.dtype), eigen.values[0]
    tiny = has_tiny(eigen.values)
    if d > n:
        eigen = _zero_below(noise * top, eigen.values, eigen)
        unresolved = jnp.zeros_like(eigen.converged)
    else:
        natural = jnp.minimum(top, natural_sizes(eigen.vectors, columns.variances))
        floor = noise * jnp.maximum(natural, noise * top)
        eigen = _remeasure(tiny, floor, eigen, rows, columns, plan)
        # A residual bounds a variance's error, and "auto" promises 1% of each.
        unresolved = ((eigen.values > 0) & (eigen.residual * top > 0.01 * eigen.values)).any(0)
    if options.solver == "auto":
        eigen = eigen._replace(converged=eigen.converged & ~unresolved)
    answer = Answer(columns, eigen, None)
    if not plan.fallback:
        return answer
    exact = plan._replace(solver="eigh", fallback=False)
    route = from_gram if d > n else from_covariance
    needed = ~eigen.converged | (tiny & (d <= n))
    return redo_where(needed, lambda: route(problem, options, exact), answer)


ROUTES = {
    "covariance": from_covariance,
    "gram": from_gram,
    "svd": from_svd,
    "matrix-free": matrix_free,
}
