"""Eigenpairs of formed matrices, in lanes: a fast solver first, and a careful one where needed.

The fast solvers err by a few roundings of the largest eigenvalue. That is enough unless a wanted
eigenvalue is tiny, as it is for columns in mixed units or data of low rank.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxpca import _lanes as lanes
from jaxpca._control import redo_where
from jaxpca._numerics import abs2, adjoint, divide, epsilon, matmul
from jaxpca._problem import Options, Plan, Problem
from jaxpca._solvers.eigh import eigh
from jaxpca._solvers.jacobi import jacobi
from jaxpca._solvers.svd import factorise, graded_svd
from jaxpca._solvers.topk import topk
from jaxpca._solvers.tridiagonal import tridiagonal
from jaxpca._stacks import each_member


def noise_level(dtype: jnp.dtype) -> float:
    """Below this share of the numbers that made it, a variance is rounding noise."""
    return 32 * epsilon(dtype)


def doubt_level(dtype: jnp.dtype) -> float:
    """Below this share of the numbers that made it, a variance has lost half of its digits."""
    return math.sqrt(epsilon(dtype))


def default_tol(dtype: jnp.dtype) -> float:
    """The residual that keeps the accuracy promise with room to spare."""
    return 64 * epsilon(dtype)


def has_tiny(values: Array) -> Array:
    """Whether the last of these falling values is too small for a fast solver to resolve."""
    return values[-1] < doubt_level(values.dtype) * values[0]


class Eigen(NamedTuple):
    values: Array  # (m, lanes), falling
    vectors: Array  # (m, d, lanes)
    residual: Array  # (lanes,)
    steps: Array  # (lanes,)
    converged: Array  # (lanes,)


def residual_norms(products: Array, values: Array, vectors: Array) -> Array:
    """`‖vS - λv‖ / λ₁` for each vector, given `products = V S`."""
    norms = jnp.sqrt(lanes.squared_norms(products - values[:, None] * vectors))
    return divide(norms, lanes.largest(values))


def checked(
    matrix: Array, values: Array, vectors: Array, steps: Array | int = 0, tol: float | None = None
) -> Eigen:
    """A direct solver's answer with its residual, which only an indefinite matrix leaves large."""
    residual = lanes.largest(residual_norms(lanes.product(vectors, matrix), values, vectors))
    converged = residual <= (doubt_level(matrix.dtype) if tol is None else tol)
    steps = jnp.broadcast_to(steps, residual.shape).astype(jnp.int32)
    return Eigen(values, vectors, residual, steps, converged)


def natural_sizes(vectors: Array, variances: Array) -> Array:
    """`Σⱼ |vⱼ|² Sⱼⱼ`: the variance along each vector if the columns were uncorrelated."""
    return lanes.fold(lambda v, own: abs2(v) * own, vectors.swapaxes(0, 1), variances[:, None])


def rounding_sizes(matrix: Array, values: Array, vectors: Array) -> Array:
    """The size of the numbers that cancel in each eigenvalue, which its rounding error follows.

    This tells a null direction from one that is only small. Errors add up over correlated columns,
    so the natural size is multiplied by a lower bound on the correlations' largest eigenvalue.
    """
    variances = lanes.diagonal(matrix)
    inverse = divide(1, jnp.sqrt(variances))
    squares = lanes.total(lanes.squared_norms(matrix * inverse[:, None] * inverse))
    sizes = squares / len(matrix) * natural_sizes(vectors, variances)
    return jnp.minimum(sizes, lanes.largest(values))


def iterate(
    apply: Callable[..., Array], like: Array, operands: tuple, problem: Problem, k: int, plan: Plan
) -> Eigen:
    """Run the top-k solver on `apply(vectors, *operands)` for each member."""
    krylov = plan.krylov
    assert krylov is not None
    tol = jnp.full(1, default_tol(like.dtype)) if problem.tol is None else problem.tol

    def solve(like: Array, operands: tuple, init: Array | None, seed: Array, tol: Array) -> Eigen:
        return Eigen(*topk(lambda v: apply(v, *operands), like, init, seed, tol, k, krylov))

    eigen = lanes.to_lanes(each_member(solve, like, operands, problem.init, problem.seed, tol))
    values, vectors = lanes.falling(eigen.values, eigen.vectors, k)
    return eigen._replace(values=values, vectors=vectors)


def _times(vectors: Array, matrix: Array) -> Array:
    """`V S`, with both operands read along their rows, which is twice as fast on a CPU."""
    return matmul(vectors, adjoint(matrix))


def spectrum(matrix: Array, problem: Problem, options: Options, plan: Plan, graded: bool) -> Eigen:
    """The leading eigenpairs. If `graded`, small ones are accurate and null ones exactly 0."""
    count = len(matrix) if options.want_basis else options.k
    members = lanes.from_lanes(matrix)

    def settle(values: Array, vectors: Array, steps: Array | int = 0) -> Eigen:
        if graded:
            floor = noise_level(matrix.dtype) * rounding_sizes(matrix, values, vectors)
            values = jnp.where(values > floor, values, 0)
        return checked(matrix, *lanes.falling(values, vectors, count), steps)

    def by_library() -> Eigen:
        return checked(matrix, *lanes.to_lanes(eigh(members, count, plan.eigh_by_qr)))

    def carefully() -> Eigen:
        if plan.careful == "jacobi":
            return settle(*jacobi(matrix))
        factor, rank = factorise(members, noise_level(matrix.dtype))
        values, vectors = graded_svd(factor, jnp.minimum(rank, options.k), plan.svd)
        return settle(jnp.where(jnp.arange(len(matrix))[:, None] < rank, values, 0), vectors)

    if plan.solver == "jacobi":
        return settle(*jacobi(matrix))
    if plan.solver == "topk":
        eigen = iterate(_times, members[:, 0], (members,), problem, count, plan)
    elif plan.solver == "tridiagonal":
        values, vectors, complete = tridiagonal(matrix, count, plan.library_reduction)
        eigen = checked(matrix, values, vectors, tol=default_tol(matrix.dtype))
        eigen = eigen._replace(converged=eigen.converged & complete)
    else:
        eigen = by_library()

    if plan.fallback and plan.careful == "svd":
        eigen = redo_where(~eigen.converged, by_library, eigen)
    needs = [~eigen.converged] if plan.fallback and plan.careful == "jacobi" else []
    if graded and options.k > 1:
        needs.append(has_tiny(eigen.values[: options.k]))
    return redo_where(needs[0] | needs[-1], carefully, eigen) if needs else eigen
