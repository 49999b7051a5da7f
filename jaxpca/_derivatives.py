"""The derivative rules. They use a solver's answer and never look inside the solver.

Differentiating `V S = Λ V` splits the change of each component in two. Inside the kept subspace it
turns towards component `j` by `(V dS Vᴴ)ᵢⱼ / (λᵢ - λⱼ)`, taken as 0 at a tie. Outside, it moves by
the solution `Z` of `(V S Vᴴ) Z - Z S = V dS` on the complement. That equation mentions no discarded
eigenvector, so ties among them are harmless, and as a `custom_linear_solve` it is differentiated
again as an equation, which makes higher orders right too.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpca._control import vary_like, while_loop
from jaxpca._decompose import decompose, measure, task_of
from jaxpca._numerics import abs2, adjoint, diagonal, divide, matmul, standard_promotion
from jaxpca._problem import Basis, Decomposition, Options, Problem, Rows, Source
from jaxpca._scatter import Scatter
from jaxpca._select import affords_basis
from jaxpca._smooth import Operator, Statistics, deviations, operator
from jaxpca._spectrum import doubt_level, noise_level
from jaxpca._stacks import each_member

Linear = Callable[[Array], Array]


def zero_tangent(tree: Any) -> Any:
    def zero(a: Array) -> Any:
        inexact = jnp.issubdtype(a.dtype, jnp.inexact)
        return jnp.zeros_like(a) if inexact else np.zeros(a.shape, jax.dtypes.float0)

    return jax.tree.map(zero, tree)


def hermitian_solve(matvec: Linear, right: Array, solve: Linear) -> Array:
    """Solve with `solve`, and differentiate as the solution of `matvec(x) = right`."""
    return lax.custom_linear_solve(
        matvec, right, lambda _, b: solve(b), lambda _, b: solve(b.conj()).conj()
    )


def _tie_widths(values: Array) -> Array:
    """Gaps under which each variance is tied with another: its own uncertainty."""
    return noise_level(values.dtype) * jnp.minimum(values[0], values / doubt_level(values.dtype))


def _inverse(gaps: Array, widths: Array) -> Array:
    apart = abs(gaps) > widths
    return jnp.where(apart, 1 / jnp.where(apart, gaps, 1), 0)


def _solve_in_basis(right: Array, values: Array, basis: Basis, covariance: Operator) -> Array:
    """Solve `z (λⱼ - S) = rⱼ` on the complement, given all eigenpairs."""
    others, vectors = basis.values[len(values) :], basis.vectors[len(values) :]
    widths = jnp.where(values > 0, _tie_widths(values), jnp.inf)  # zero is tied with all below it
    inverse = _inverse(values[:, None] - others, widths[:, None])
    if vectors.shape[1] == right.shape[1]:
        return matmul(matmul(right, adjoint(vectors)) * inverse, vectors)
    # These are the Gram matrix's, and (λ - YᴴY)⁻¹ = (I + Yᴴ (λ - Y Yᴴ)⁻¹ Y) / λ.
    assert covariance.factor is not None
    y = covariance.factor()
    inner = matmul(matmul(right, adjoint(y)), adjoint(vectors)) * inverse
    return divide(right + matmul(matmul(inner, vectors), y), values[:, None])


def _solve_by_iteration(right: Array, values: Array, covariance: Linear) -> Array:
    """The same by conjugate gradients, which stop along a direction that is tied with `λⱼ`."""
    size = abs(right).max(-1, keepdims=True)
    right, widths = divide(right, size), _tie_widths(values)
    target = (noise_level(values.dtype) / 8) ** 2 * abs2(right).sum(-1)

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        solution, residual, direction, active, steps = state
        image = values[:, None] * direction - covariance(direction)
        curvature, before = (image * direction.conj()).real.sum(-1), abs2(residual).sum(-1)
        active &= curvature > widths * abs2(direction).sum(-1)
        length = jnp.where(active, divide(before, curvature), 0)[:, None]
        solution, residual = solution + length * direction, residual - length * image
        after = abs2(residual).sum(-1)
        active &= after > target
        direction = residual + jnp.where(active, divide(after, before), 0)[:, None] * direction
        return solution, residual, direction, active, steps + 1

    active = (target > 0) & (values > 0)
    start: tuple[Array, ...] = (jnp.zeros_like(right), right, right, active, jnp.int32(0))
    limit = 100 + 10 * right.shape[1]
    return size * while_loop(lambda s: s[3].any() & (s[4] < limit), step, start)[0]


def _leave_subspace(right: Array, answer: Decomposition, covariance: Operator) -> Array:
    vectors, values = answer.components, answer.variances
    quotient = matmul(covariance.apply(vectors), adjoint(vectors))

    def outside(z: Array) -> Array:
        return z - matmul(matmul(z, adjoint(vectors)), vectors)

    def matvec(z: Array) -> Array:
        away = outside(z)
        return outside(matmul(quotient, away) - covariance.apply(away)) + (z - away)

    def solve(b: Array) -> Array:
        away = outside(b)
        if answer.basis is not None:
            solution = _solve_in_basis(away, values, answer.basis, covariance)
        else:
            solution = _solve_by_iteration(
                outside(away), values, lambda z: outside(covariance.apply(z))
            )
        return outside(solution) + (b - away)

    return outside(hermitian_solve(matvec, outside(right), solve))


def local_operator(answer: Decomposition, options: Options) -> Callable[[Source], Operator]:
    """One member's working covariance as a function of its source, near `answer`."""
    mean, scale, unit = lax.stop_gradient((answer.mean, answer.scale, answer.unit))
    return lambda source: operator(source, options, mean, scale, unit)


def _member_tangent(
    options: Options, source: Source, change: Source, answer: Decomposition
) -> tuple[Array, Array, Statistics]:
    vectors, values = answer.components, answer.variances
    covariance_of = local_operator(answer, options)

    def observe(source: Source) -> tuple[Array, Statistics]:
        covariance = covariance_of(source)
        return covariance.apply(vectors), covariance.statistics

    pushed, statistics = jax.jvp(observe, (source,), (change,))[1]
    coupling = matmul(pushed, adjoint(vectors))
    moved = jnp.zeros_like(pushed)
    if options.rotate and len(vectors) > 1:
        widths = lax.stop_gradient(_tie_widths(values))
        inverse = _inverse(values[:, None] - values, jnp.maximum(widths[:, None], widths))
        moved += matmul(coupling * inverse, vectors)
    if len(vectors) < vectors.shape[1]:
        moved += _leave_subspace(pushed, answer, covariance_of(source))
    return moved, jnp.where(values == 0, 0, diagonal(coupling)), statistics


def decomposition_tangent(
    options: Options, source: Source, change: Source, answer: Decomposition
) -> Decomposition:
    """How a stack's `answer` moves when its `source` moves by `change`."""
    moved, variances, statistics = each_member(
        functools.partial(_member_tangent, options), source, change, answer
    )
    tangent = zero_tangent(answer)._replace(components=moved, variances=variances)
    return vary_like(tangent._replace(**statistics._asdict()), answer)


def with_basis(problem: Problem, options: Options) -> Options:
    """The options that also fetch what the derivative needs."""
    task = task_of(problem.source, 1)
    return options._replace(want_basis=options.k < task.d and affords_basis(task, options))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def eigenpairs(problem: Problem, options: Options) -> Decomposition:
    """The one boundary around the solvers, for a stack."""
    return decompose(problem, options)


@eigenpairs.defjvp
@standard_promotion
def _eigenpairs_jvp(
    options: Options, primals: tuple[Problem], tangents: tuple[Problem]
) -> tuple[Decomposition, Decomposition]:
    (problem,), (change,) = primals, tangents
    answer = eigenpairs(problem, with_basis(problem, options))
    tangent = decomposition_tangent(options, problem.source, change.source, answer)
    if options.want_basis:
        return answer, tangent
    return answer._replace(basis=None), tangent._replace(basis=None)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def moments(rows: Rows, center: bool) -> Scatter:
    """The moments of a stack, with the members first. `shift` and `unit` count as constants."""
    return measure(rows, center)


@moments.defjvp
@standard_promotion
def _moments_jvp(
    center: bool, primals: tuple[Rows], tangents: tuple[Rows]
) -> tuple[Scatter, Scatter]:
    def member(rows: Rows, change: Rows, shift: Array, unit: Array) -> tuple[Array, Array, Array]:
        def observe(rows: Rows) -> tuple[Array, Array, Array]:
            data = deviations(rows, center, shift, unit)
            return data.n_samples, data.offset * unit, divide(data.scatter(), data.n_samples)

        return jax.jvp(observe, (rows,), (change,))[1]

    answer = moments(primals[0], center)
    constants = lax.stop_gradient((answer.shift, answer.unit))
    count, offset, matrix = each_member(member, primals[0], tangents[0], *constants)
    tangent = zero_tangent(answer)._replace(n_samples=count, offset=offset, matrix=matrix)
    return answer, vary_like(tangent, answer)
