"""The conditions that make directions the leading principal components, and which of them fail."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxpca._base import linalg
from jaxpca._base.directions import are_independent, outside
from jaxpca._base.noise import noise_level
from jaxpca._base.numerics import abs2, adjoint, diagonal, divide, matmul, norms, sum_of_outer
from jaxpca._base.printing import Findings
from jaxpca._base.results import Verification
from jaxpca._proof import spectrum
from jaxpca._proof.components import Rounding, regress
from jaxpca._proof.ranks import Verdict

_UNSURE = (
    "Some variances are as small as the rounding of large columns that cancel. Only float64 can "
    "check those, and this platform has none."
)


class Case(NamedTuple):
    """Finite data and directions. Variances are in units of `unit²`."""

    y: Array  # (n, d), whose `yᴴy` is the covariance
    unit: Array
    rounding: Rounding
    directions: Array  # (k, d)
    stated: Array | None  # (k,), the variances that a model gives them
    ranks: Verdict | None  # on those, where 32 bits cannot judge them


def _angle_bound(y: Array, axes: Array, values: Array, beyond: Array, rounding: Array) -> Array:
    """Davis and Kahan: a Ritz vector leaks its residual over its gap into lower eigenvectors."""
    gaps = values - beyond - rounding
    leaks = divide(norms(spectrum.times(axes, y) - values[:, None] * axes) + rounding, gaps)
    return jnp.arcsin(jnp.where(gaps[-1] > 0, jnp.minimum(norms(leaks), 1), 1))


def judge(
    case: Case, tol: Array | float, seed: Array | None, subspace: bool, by_own_variance: bool
) -> tuple[Verification, Findings]:
    """With a `seed`, the covariance is explored at random, and otherwise it is factorised whole."""
    y, (k, d) = case.y, case.directions.shape
    span = spectrum.orthonormal(case.directions)
    scores = matmul(y, adjoint(span))
    turn, captured = linalg.eigh(sum_of_outer(scores, scores))
    axes, captured = matmul(adjoint(turn), span)[::-1], captured[::-1]
    _, rising = linalg.eigh(spectrum.square(spectrum.explored(y, span, seed)))
    leading = jnp.pad(rising[::-1], (0, k + 1))
    top, true = leading[0], leading[:k]

    u = spectrum.principal_axes(y, span) if subspace else case.directions
    scores = matmul(y, adjoint(u))
    products, covariances = sum_of_outer(scores, y), sum_of_outer(scores, scores)
    variances = diagonal(covariances)
    claimed = variances if case.stated is None else case.stated
    overlaps = matmul(u, adjoint(u))
    stretch, skew = abs(diagonal(overlaps) - 1), abs(jnp.tril(overlaps, -1)).max(1)
    errors = norms(products - claimed[:, None] * u)
    residuals = jnp.where(top > 0, divide(errors, top), jnp.where(errors > 0, jnp.inf, 0))
    couplings = divide(abs(jnp.tril(covariances, -1)).max(1), top)
    if seed is None:
        # A stationary subspace is the best one if no variance outside it exceeds the least inside.
        deflated = spectrum.square(outside(y, span))
        ceiling = captured[-1] + tol * jnp.where(top > 0, top, 1)
        factor = linalg.cholesky(ceiling * jnp.eye(len(deflated), dtype=y.dtype) - deflated)
        optimal = jnp.isfinite(factor).all()
    else:
        optimal = (true - captured <= 2 * tol * top).all()
    gap = divide(jnp.maximum(true.sum() - captured.sum(), 0), abs2(y).sum())
    angle = _angle_bound(y, axes, captured, leading[k], noise_level(y.dtype) / 2 * top)
    angles, own_conditions = regress(y, case.unit, u, case.stated, case.rounding, seed)
    angle = jnp.minimum(angle, norms(angles))  # which is the better one in mixed units

    findings = Findings()
    failures: dict[str, Array] = {}
    subject = "Axis {} of the span" if subspace else "Component {}"

    def require(holds: Array, otherwise: str, *figures: Array) -> None:
        """A component that fails one condition by two standards is named once."""
        condition = otherwise.split(":")[0]
        is_known = failures.get(condition, jnp.zeros(k, bool))
        findings[f"{subject} {otherwise}."] = ~holds & ~is_known, *figures
        failures[condition] = ~holds | is_known

    if subspace:
        dependent = ~are_independent(case.directions, span)
        findings["Direction {} depends linearly on the earlier ones."] = (dependent,)
    require(stretch <= tol, "is not of unit length: its length is {:.6g}", norms(u))
    require(skew <= tol, "is not orthogonal to an earlier one: their product is {:.3g}", skew)
    if by_own_variance:
        for condition in own_conditions:
            require(*condition)
    if case.ranks is not None:
        words = "has the wrong variance: the model states {:.4g}, and that of its rank is {:.4g}"
        figures = (a * case.unit * case.unit for a in (claimed, case.ranks.true))
        require(~case.ranks.is_wrong, words, *figures)
        findings[_UNSURE] = (case.ranks.is_unsure,)
    words = "is not an eigenvector: with the variance {:.4g}, its residual is {:.3g} of λ₁"
    require(residuals <= tol, words, claimed * case.unit * case.unit, residuals)
    words = "is correlated with earlier ones: a covariance is {:.3g} of λ₁"
    require(couplings <= tol, words, couplings)
    words = "is out of order: it has more variance than an earlier one"
    require(lax.cummin(variances) >= variances - tol * top, words)
    words = "is not optimal: a direction that was left out has more variance"
    require(optimal | (jnp.arange(k) != variances.argmin()), words)

    ok = ~jnp.concatenate([jnp.atleast_1d(failed) for failed, *_ in findings.values()]).any()
    return Verification(
        ok=ok,
        certified=ok & (seed is None),
        orthonormality=jnp.maximum(stretch, skew).max(),
        residual=residuals.max(),
        decorrelation=couplings.max(),
        optimality_gap=gap,
        angle_bound=angle if k < d else jnp.zeros_like(angle),
        component_angles=angles,
    ), findings
