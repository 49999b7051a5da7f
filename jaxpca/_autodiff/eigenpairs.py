"""The one derivative rule around all solvers.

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
from jax import Array, lax
from jax.custom_derivatives import zero_from_primal

from jaxpca._autodiff.ties import drawn_together
from jaxpca._base.batches import each_element
from jaxpca._base.control import vary_like, while_loop
from jaxpca._base.directions import outside
from jaxpca._base.floats import standard_promotion
from jaxpca._base.noise import noise_level
from jaxpca._base.numerics import abs2, adjoint, diagonal, divide, matmul
from jaxpca._data.plain import Differentiable
from jaxpca._data.problem import Basis, Decomposition, Options, Problem, Signs
from jaxpca._engine.plan import affords_basis
from jaxpca._engine.run import decompose
from jaxpca._engine.sizes import Shape

Linear = Callable[[Array], Array]


def hermitian_solve(matvec: Linear, right: Array, solve: Linear) -> Array:
    """Solve with `solve`, and differentiate as the solution of `matvec(x) = right`."""
    return lax.custom_linear_solve(
        matvec, right, lambda _, b: solve(b), lambda _, b: solve(b.conj()).conj()
    )


def _inverse(gaps: Array, widths: Array) -> Array:
    return divide(1, jnp.where(abs(gaps) > widths, gaps, 0))


def _tie_widths(answer: Decomposition) -> Array:
    assert answer.tie_widths is not None
    return lax.stop_gradient(answer.tie_widths)


def _solve_in_basis(
    right: Array, answer: Decomposition, basis: Basis, null: Array, covariance: Differentiable
) -> Array:
    """Solve `z (λⱼ - S) = rⱼ` on the complement, given all eigenpairs."""
    values, (others, vectors) = answer.variances, basis
    widths = jnp.where(null, jnp.inf, _tie_widths(answer))
    inverse = _inverse(values[:, None] - others, widths[:, None])
    if vectors.shape[1] == right.shape[1]:
        return matmul(matmul(right, adjoint(vectors)) * inverse, vectors)
    # These are the Gram matrix's, and (λ - YᴴY)⁻¹ = (I + Yᴴ (λ - Y Yᴴ)⁻¹ Y) / λ.
    assert covariance.factor is not None
    y = covariance.factor()
    inner = matmul(matmul(right, adjoint(y)), adjoint(vectors)) * inverse
    return divide(right + matmul(matmul(inner, vectors), y), values[:, None])


def _solve_by_iteration(
    right: Array, answer: Decomposition, null: Array, covariance: Linear, sides: Array
) -> Array:
    """The same by conjugate gradients, which stop along a direction that is tied with `λⱼ`."""
    size = abs(right).max(-1, keepdims=True)
    right, values, widths = divide(sides * right, size), answer.variances, _tie_widths(answer)
    target = (noise_level(values.dtype) / 8) ** 2 * abs2(right).sum(-1)

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        solution, residual, direction, active, steps = state
        image = sides * (values[:, None] * direction - covariance(direction))
        curvature, before = (image * direction.conj()).real.sum(-1), abs2(residual).sum(-1)
        active &= curvature > widths * abs2(direction).sum(-1)
        length = jnp.where(active, divide(before, curvature), 0)[:, None]
        solution, residual = solution + length * direction, residual - length * image
        after = abs2(residual).sum(-1)
        active &= after > target
        direction = residual + jnp.where(active, divide(after, before), 0)[:, None] * direction
        return solution, residual, direction, active, steps + 1

    active = (target > 0) & ~null
    start: tuple[Array, ...] = (jnp.zeros_like(right), right, right, active, jnp.int32(0))
    limit = 100 + 10 * right.shape[1]
    return size * while_loop(lambda s: s[3].any() & (s[4] < limit), step, start)[0]


def _null(values: Array, signs: Signs) -> Array:
    """A variance of 0 stays 0, and is tied with all below it."""
    return (values == 0) & (signs != "any")


def _leave_subspace(
    right: Array, answer: Decomposition, covariance: Differentiable, signs: Signs, options: Options
) -> Array:
    vectors, values = answer.components, answer.variances
    null = _null(values, signs)
    quotient = matmul(covariance.times(vectors), adjoint(vectors))
    beyond = functools.partial(outside, basis=vectors)
    # The sign of `λ - S` on the complement. By magnitude, a negative `λ` is below all the rest.
    sides = jnp.where(options.by_magnitude & (values < 0), -1, 1).astype(values.dtype)[:, None]

    def matvec(z: Array) -> Array:
        """Singular along the components. Any term there would swamp the smallest variances."""
        away = beyond(z)
        return beyond(matmul(quotient, away) - covariance.times(away))

    def deflated(z: Array) -> Array:
        """What rounding leaves along a component comes back times its variance, so it must go."""
        image = beyond(beyond(covariance.times(beyond(z))))
        if signs == "positive":
            return image
        return image + (values[:, None] - sides) * (z - beyond(z))  # `λ - S` keeps its sign there

    def solve(b: Array) -> Array:
        away = beyond(beyond(b))
        if answer.basis is None:
            return beyond(_solve_by_iteration(away, answer, null, deflated, sides))
        return beyond(_solve_in_basis(away, answer, answer.basis, null, covariance))

    return beyond(hermitian_solve(matvec, beyond(right), solve))


def _rescaled(raw: Differentiable, scale_factor: Array) -> Differentiable:
    factor = raw.factor
    return raw._replace(
        times=lambda vectors: raw.times(vectors * scale_factor) * scale_factor,
        variances=raw.variances * scale_factor**2,
        factor=factor and (lambda: factor() * lax.stop_gradient(scale_factor)),
    )


def working_covariance(
    problem: Problem, answer: Decomposition, options: Options
) -> tuple[Differentiable, Array | None]:
    """One element's working covariance and deviations, as functions of a problem near `answer`."""
    mean, scale, unit = lax.stop_gradient((answer.mean, answer.scale, answer.unit))
    in_units = functools.partial(problem.source.differentiable, options.center, options.ddof, mean)
    if problem.scale is not None:
        given = lax.stop_gradient(problem.scale)
        return _rescaled(in_units(unit * given), 1 / (problem.scale / given)), None
    if scale is None:
        return in_units(unit), None
    varies = scale != 0  # the set of constant columns is held fixed
    raw = in_units(jnp.where(varies, scale, 1))
    std = jnp.sqrt(jnp.where(varies, raw.variances, 1))
    return _rescaled(raw, jnp.where(varies, 1 / std, 0)), scale * std


def _element_tangent(
    options: Options, rotates: bool, problem: Problem, change: Problem, answer: Decomposition
) -> dict[str, Any]:
    vectors, values, signs = answer.components, answer.variances, problem.source.signs

    def observe(problem: Problem) -> tuple[Array, dict[str, Any]]:
        (times, variances, mean, count, _), scale = working_covariance(problem, answer, options)
        rest = {"total": variances.sum(), "mean": mean, "scale": scale, "n_samples": count}
        return times(vectors), rest

    pushed, rest = jax.jvp(observe, (problem,), (change,))[1]
    coupling = matmul(pushed, adjoint(vectors))
    moved = jnp.zeros_like(pushed)
    if rotates and len(vectors) > 1:
        widths = _tie_widths(answer)
        inverse = _inverse(values[:, None] - values, jnp.maximum(widths[:, None], widths))
        moved += matmul(coupling * inverse, vectors)
    if len(vectors) < vectors.shape[1]:
        covariance = working_covariance(problem, answer, options)[0]
        moved += _leave_subspace(pushed, answer, covariance, signs, options)
    grown = jnp.where(_null(values, signs), 0, diagonal(coupling))
    return {"components": moved, "variances": grown, **rest}


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def leading_pairs(problem: Problem, options: Options, rotates: bool = True) -> Decomposition:
    """The one differentiable boundary around the solvers, for a batch.

    Unless it `rotates`, the derivative leaves out how the components turn towards each other.
    """
    return decompose(problem, options)


@leading_pairs.defjvp
@standard_promotion()
def _pairs_jvp(options: Options, rotates: bool, primals: tuple, tangents: tuple) -> tuple:
    (problem,), (change,) = primals, tangents
    shape = Shape.of(problem)
    basis = options.k < shape.d and affords_basis(shape, options)
    answer = leading_pairs(problem, options._replace(tie_widths=True, basis=basis), rotates)
    element_tangent = functools.partial(_element_tangent, options, rotates)
    moved = each_element(element_tangent, problem, change, answer)
    tangent = vary_like(zero_from_primal(answer)._replace(**moved), answer)
    if options.tie_widths:  # the caller is this rule, for a derivative of higher order
        return answer, tangent
    if problem.source.signs != "any":
        answer = answer._replace(variances=drawn_together(answer.variances, _tie_widths(answer)))
    return tuple(part._replace(basis=None, tie_widths=None) for part in (answer, tangent))
