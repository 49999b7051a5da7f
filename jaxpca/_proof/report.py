"""The conditions that make directions the leading principal components, and which of them fail."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxpca._base import linalg
from jaxpca._base.control import cond
from jaxpca._base.directions import are_independent, outside
from jaxpca._base.noise import noise_level
from jaxpca._base.numerics import abs2, adjoint, diagonal, divide, matmul, norms, sum_of_outer
from jaxpca._base.printing import Findings
from jaxpca._base.results import Verification
from jaxpca._proof import spectrum

# Twice what `fit` promises.
_RELATIVE_TOL = 0.02


class Case(NamedTuple):
    """Finite data and directions. Variances are in units of `unit²`."""

    y: Array  # (n, d), whose `yᴴy` is the covariance
    unit: Array
    graded: Array | bool  # whether `y` can hold variances far below the largest
    directions: Array  # (k, d)
    stated: Array | None  # (k,), the variances that a model gives them


class Standard(NamedTuple):
    """How a case is judged. It is static."""

    prove: bool  # factorise the whole covariance, or else explore it at random
    subspace: bool
    eps: float | None  # of the coarser input, or None to judge by a share of λ₁ alone


def _angle_bound(y: Array, axes: Array, values: Array, beyond: Array, rounding: Array) -> Array:
    """Davis and Kahan: a Ritz vector leaks its residual over its gap into lower eigenvectors."""
    gaps = values - beyond - rounding
    leaks = divide(norms(spectrum.times(axes, y) - values[:, None] * axes) + rounding, gaps)
    return jnp.arcsin(jnp.where(gaps[-1] > 0, jnp.minimum(norms(leaks), 1), 1))


def _is_optimal(y: Array, span: Array, ceiling: Array) -> Array:
    """A stationary subspace is the best one if no variance outside it exceeds the least inside."""
    deflated = spectrum.square(outside(y, span))
    factor = linalg.cholesky(ceiling * jnp.eye(len(deflated), dtype=y.dtype) - deflated)
    return jnp.isfinite(factor).all()


def _resolved(
    case: Case, span: Array, explored: Array | None, rough: tuple[Array, Array], eps: float
) -> tuple[Array, Array, Array]:
    """The true and the captured variances, and which ranks are known relative to themselves."""
    y, (true, captured) = case.y, rough
    clear = spectrum.reach(eps) * true[0]

    def sharpen() -> tuple[Array, Array, Array]:
        whole = y if explored is None else spectrum.graded_scores(y, explored)
        least = jnp.minimum(spectrum.least_resolved(spectrum.square(whole), eps), clear)
        inside = spectrum.sharpened(spectrum.graded_scores(y, span), captured, least)
        return spectrum.sharpened(whole, true, least), inside, least

    least = clear
    if len(span) > 1 and len(y) >= y.shape[1]:
        true, captured, least = cond(case.graded & (true[-1] < clear), sharpen, (*rough, clear))
    return true, captured, true > least


def judge(
    case: Case, tol: Array | float, seed: Array, standard: Standard
) -> tuple[Verification, Findings]:
    y, (k, d) = case.y, case.directions.shape
    span = spectrum.orthonormal(case.directions)
    scores = matmul(y, adjoint(span))
    turn, captured = linalg.eigh(sum_of_outer(scores, scores))
    axes, captured = matmul(adjoint(turn), span)[::-1], captured[::-1]
    explored = None if standard.prove else spectrum.explore(y, span, seed)
    seen = y if explored is None else matmul(y, adjoint(explored))
    leading = jnp.pad(spectrum.falling_values(spectrum.square(seen)), (0, k + 1))
    top, true = leading[0], leading[:k]

    u = axes if standard.subspace else case.directions
    scores = matmul(y, adjoint(u))
    products, covariances = sum_of_outer(scores, y), sum_of_outer(scores, scores)
    variances = diagonal(covariances)
    claimed = variances if case.stated is None else case.stated
    overlaps = matmul(u, adjoint(u))
    stretch, skew = abs(diagonal(overlaps) - 1), abs(jnp.tril(overlaps, -1)).max(1)
    errors = norms(products - claimed[:, None] * u)
    residuals = jnp.where(top > 0, divide(errors, top), jnp.where(errors > 0, jnp.inf, 0))
    couplings = divide(abs(jnp.tril(covariances, -1)).max(1), top)
    if standard.prove:
        optimal = _is_optimal(y, span, captured[-1] + tol * jnp.where(top > 0, top, 1))
    else:
        optimal = (true - captured <= 2 * tol * top).all()
    gap = divide(jnp.maximum(true.sum() - captured.sum(), 0), abs2(y).sum())
    angle = _angle_bound(y, axes, captured, leading[k], noise_level(y.dtype) / 2 * top)

    findings = Findings()
    subject = "Axis {} of the span" if standard.subspace else "Component {}"

    def require(holds: Array, otherwise: str, *figures: Array) -> None:
        findings[f"{subject} {otherwise}."] = ~holds, *figures

    def in_units(variances: Array) -> Array:
        return variances * case.unit * case.unit

    if standard.subspace:
        dependent = ~are_independent(case.directions, span)
        findings["Direction {} depends linearly on the earlier ones."] = (dependent,)
    require(stretch <= tol, "is not of unit length: its length is {:.6g}", norms(u))
    require(skew <= tol, "is not orthogonal to an earlier one: their product is {:.3g}", skew)
    words = "is not an eigenvector with the variance {:.4g}: its residual is {:.3g} of λ₁"
    require(residuals <= tol, words, in_units(claimed), residuals)
    words = "is correlated with an earlier one: their covariance is {:.3g} of λ₁"
    require(couplings <= tol, words, couplings)
    words = "is out of order: it has more variance than an earlier one"
    require(lax.cummin(variances) >= variances - tol * top, words)
    words = "is not optimal: a direction that was left out has more variance"
    require(optimal | (jnp.arange(k) != variances.argmin()), words)
    if standard.eps is not None:
        true, captured, known = _resolved(case, span, explored, (true, captured), standard.eps)
        found = captured
        if not standard.subspace:  # all three must be right, and the report shows one that is not
            for other in claimed, variances:
                found = jnp.where(abs(other - true) <= _RELATIVE_TOL * true, found, other)
        words = "has the variance {:.4g}, but the true one of its rank is {:.4g}"
        right = ~known | (abs(found - true) <= _RELATIVE_TOL * true)
        require(right, words, in_units(found), in_units(true))

    ok = ~jnp.stack([failed for failed, *_ in findings.values()]).any()
    return Verification(
        ok=ok,
        certified=ok & standard.prove,
        orthonormality=jnp.maximum(stretch, skew).max(),
        residual=residuals.max(),
        decorrelation=couplings.max(),
        optimality_gap=gap,
        angle_bound=angle if k < d else jnp.zeros_like(angle),
    ), findings
