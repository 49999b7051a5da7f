"""Eigenpairs with relative accuracy, from a factor and repeated calls of the library's `eigh`.

For `S = FᴴF` and nearly right vectors `V`, the scores `F Vᴴ` give `B = V S Vᴴ` with little
cancellation, so `B` shows which vectors are right relative to their own eigenvalue. `eigh` of the
others resolves a few more orders of magnitude, while first-order rotations take the large vectors
out of the small ones, much as in Ogita and Aishima's iterative refinement.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxpca._base import lanes, linalg
from jaxpca._base.control import while_loop
from jaxpca._base.floats import epsilon
from jaxpca._base.numerics import adjoint, diagonal, divide, matmul, root
from jaxpca._base.stacks import each_member
from jaxpca._kernels.eigen.library import eigh
from jaxpca._kernels.eigen.solver import Operator, Solver, Spectrum, Start, direct
from jaxpca._kernels.floors import (
    column_sizes,
    doubt_level,
    is_blurred,
    is_negative,
    is_tiny,
    natural_sizes,
    noise_level,
    score_level,
)

# A round gains about three digits in float32, and eight in float64, so this spans all exponents.
_MAX_ROUNDS = 64


class Refining(NamedTuple):
    vectors: Array  # (d, d)
    projected: Array  # (d, d), B
    settled: Array  # how many of the first vectors are right
    rounds: Array


def _natural(vectors: Array, sizes: Array) -> Array:
    return natural_sizes(vectors[..., None], sizes[:, None])[:, 0]


def _rotate(state: Refining, identity: Array) -> Array:
    vectors, b, settled, _ = state
    own, unsettled = diagonal(b), jnp.arange(len(b)) >= settled
    among, sums = unsettled[:, None] & unsettled, own[:, None] + own
    angles = divide(b, sums) * divide(own[:, None] - own, sums)
    # A larger angle lies between vectors that are only noise, and is no rotation to first order.
    angles = jnp.where(among | (abs(angles) > doubt_level(b.dtype) / 4), 0, angles)
    # The settled vectors get an eigenvalue above all others, which keeps them first.
    rest = jnp.where(among, divide(b, 2 * lanes.summed(jnp.where(unsettled, own, 0))), identity)
    turn = jnp.where(among, eigh(rest, len(b))[1], identity)
    return matmul(turn, matmul(identity + angles, vectors))


def _count_settled(b: Array, natural: Array) -> Array:
    """A vector is right if it would hardly turn towards a later one, and holds no earlier one."""
    index, tol = jnp.arange(len(b), dtype=jnp.int32), doubt_level(b.dtype) / 8
    size, error = jnp.sqrt(jnp.stack([diagonal(b), natural]))
    noise = score_level(b.dtype, len(b)) * (error[:, None] * size + size[:, None] * error)
    # With twice the noise, a pair that passes one way and is too far to rotate passes the other.
    holding = 16 * tol * size[:, None] * size + 2 * noise
    own = diagonal(b)[:, None]
    turning = tol * jnp.minimum(own, 16 * abs(own - own.T)) + noise_level(b.dtype) / 4 * own + noise
    allowed = jnp.where(index > index[:, None], turning, holding)
    wrong = (abs(b) > allowed) & (index != index[:, None])
    return jnp.where(wrong, index[:, None], len(b)).min()


def _by_scores(factor: Array, vectors: Array) -> Array:
    scores = matmul(factor, adjoint(vectors))
    return matmul(adjoint(scores), scores)


def _refine(project: Callable, sizes: Array, start: Refining, identity: Array) -> tuple[Array, ...]:
    """One member's eigenvalues and vectors, and whether all have settled."""
    lift = 2.0 ** (jnp.finfo(sizes.dtype).maxexp // 4)  # the smallest entries must not underflow

    def step(state: Refining) -> Refining:
        vectors = _rotate(state, identity)
        b = project(vectors * lift)
        settled = _count_settled(b, _natural(vectors, sizes) * lift**2)
        return Refining(vectors, b, settled, state.rounds + 1)

    end = while_loop(lambda s: (s.settled < len(sizes)) & (s.rounds < _MAX_ROUNDS), step, start)
    values = diagonal(end.projected) * jnp.where(end.rounds > 0, lift**-2, 1).astype(sizes.dtype)
    return values, end.vectors, end.settled == len(sizes)


def _resume(values: Array, vectors: Array, needed: Array) -> Refining:
    """Start from a library's answer, and do nothing unless that is `needed`."""
    settled = jnp.where(needed, len(values) - 1, len(values)).astype(jnp.int32)
    return Refining(vectors, jnp.diag(values).astype(vectors.dtype), settled, jnp.int32(0))


def _factorise(matrix: Array, needed: Array) -> tuple[Array, Array]:
    """`F` with `FᴴF = S + δ diag(S)`, and `δ`, which is about the least that Cholesky accepts."""
    std, identity = root(diagonal(matrix)), jnp.eye(len(matrix), dtype=matrix.dtype)
    correlations = jnp.where(identity == 1, 1, divide(divide(matrix, std), std[:, None]))

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        shift = jnp.where(state[1] < 0, 0, jnp.maximum(4 * state[1], 2 * epsilon(std.dtype)))
        lower = linalg.cholesky(correlations + shift * identity)
        return lower, shift, jnp.isnan(lower[-1, -1]) & jnp.isfinite(4 * shift)

    start = identity, jnp.asarray(-1, std.dtype), needed
    lower, shift, _ = while_loop(lambda state: state[2], attempt, start)
    return adjoint(lower) * std, jnp.maximum(shift, 0)


@dataclasses.dataclass(frozen=True)
class Graded(Solver):
    name = "graded eigh"
    relative = True
    indefinite = False
    # Whether the larger vectors give way where two overlap by roundings. A derivative projects them
    # out of the small ones, whose scores the least trace of them would swamp.
    polished: bool = False
    doubtful: bool = False  # whether `S` may have no factor, and then keeps the library's answer

    def _member(self, count: int, operator: Operator, sizes: Array) -> tuple:
        matrix, factor, project = operator.matrix, operator.factor, operator.project
        identity = jnp.eye(len(matrix), dtype=matrix.dtype)
        if factor is not None:
            start = Refining(identity, matrix, jnp.int32(0), jnp.int32(0))
            return _refine(functools.partial(_by_scores, factor), sizes, start, identity)
        values, vectors = eigh(matrix, len(matrix))
        needed = is_tiny(values)[count - 1] | is_blurred(values)[:count].any()
        if project is not None:
            return _refine(project, sizes, _resume(values, vectors, needed), identity)
        if self.doubtful:
            lost = (diagonal(matrix) <= 0) & (abs(matrix) > epsilon(values.dtype) * values[0])
            needed &= ~is_negative(values[-1], values[0]) & ~lost.any()
        factor, shift = _factorise(matrix, needed)
        if self.doubtful:
            needed &= shift <= doubt_level(shift.dtype)
            shift = jnp.where(needed, shift, 0)
        project, start = functools.partial(_by_scores, factor), _resume(values, vectors, needed)
        values, vectors, settled = _refine(project, sizes, start, identity)
        return values - shift * _natural(vectors, diagonal(matrix)), vectors, settled

    def __call__(self, operator: Operator, count: int, start: Start) -> Spectrum:
        member = functools.partial(self._member, count)
        sizes = column_sizes(lanes.diagonal(operator.matrix))
        matrix, factor, sizes = lanes.from_lanes((operator.matrix, operator.factor, sizes))
        stack = Operator(matrix, factor, project=operator.project)
        values, vectors, settled = each_member(member, stack, sizes)
        if self.polished:
            vectors -= matmul(jnp.triu(matmul(vectors, adjoint(vectors)), 1), vectors)
        return direct(*lanes.to_lanes((values, vectors, settled)))


@dataclasses.dataclass(frozen=True)
class Svd(Graded):
    """From the library's SVD of a factor, which is never squared.

    Sorting the columns by size keeps most small singular values (Drmač, "Algorithm 977"), but not
    below a cluster of large ones, so the answer is refined if it has any.
    """

    name = "svd"
    by_qr: bool = False

    def _member(self, count: int, operator: Operator, sizes: Array) -> tuple:
        factor = operator.factor
        assert factor is not None
        index, order = jnp.arange(len(sizes)), lax.top_k(sizes, len(sizes))[1]
        places = lanes.summed(jnp.where(order[:, None] == index, index[:, None], 0))
        triangle = linalg.qr(factor.take(order, 1, mode="clip"), mode="r")
        algorithm = lax.linalg.SvdAlgorithm.QR if self.by_qr else None
        # As left vectors, the small components keep the digits of their entries in large columns.
        left, singular, _ = linalg.svd(adjoint(triangle), algorithm=algorithm)
        vectors = adjoint(left).take(places, 1, mode="clip")
        start = _resume(singular**2, vectors, is_tiny(singular)[count - 1])
        identity = jnp.eye(len(sizes), dtype=factor.dtype)
        project = operator.project or functools.partial(_by_scores, factor)
        return _refine(project, sizes, start, identity)
