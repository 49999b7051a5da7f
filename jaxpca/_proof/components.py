"""Each component by its own variance and gap, however small that variance is beside the largest.

We regress the columns of the data on the components' scores. That errs by ε of each column alone,
whereas a product with the covariance errs by ε·λ₁. For true components, the coefficients of a
score are the component itself, and what the scores leave has no more variance than the last one.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxpca._base import linalg
from jaxpca._base.directions import outside
from jaxpca._base.noise import noise_level
from jaxpca._base.numerics import abs2, adjoint, divide, matmul, norms, root, sum_of_outer
from jaxpca._proof import spectrum

# The error that is allowed in a component's residual and rank, as a share of its own variance.
TOLERANCE = 5e-3


class Rounding(NamedTuple):
    """What the data cannot show. Variances are in the units of the rows."""

    level: float  # a column is known to this share of its standard deviation,
    matrix_error: Array  # and a covariance to this share of its columns' variance, or 0 for rows
    floors: Array  # (d,), the variance in each column that may be no more than noise


class Regression(NamedTuple):
    """All are `(k,)`."""

    variances: Array  # of the scores
    borrowed: Array  # the part of them that the earlier scores explain
    slack: Array  # the error that rounding may leave in those two
    residuals: Array  # beyond rounding, as shares of the component's own variance
    angles: Array  # bounds on the angles to the true components
    skipped: Array  # (), the most variance outside the components, or 0 if that is allowed


def _coefficients(y: Array, scores: Array, is_resolved: Array) -> tuple[Array, Array]:
    """Those of each resolved score, made orthonormal to the earlier ones, and what they leave."""
    order = jnp.argsort(~is_resolved, stable=True)
    basis = linalg.qr(scores[:, order])[0][:, jnp.argsort(order)] * is_resolved
    coefficients = sum_of_outer(basis, y)
    left = y - matmul(basis, coefficients)
    missed = sum_of_outer(basis, left)  # which is the error of the long sums above
    return coefficients + missed, left - matmul(basis, missed)


def _before(values: Array, first: Array | float) -> Array:
    return jnp.pad(values[:-1], (1, 0), constant_values=first)


def _after(values: Array) -> Array:
    return jnp.pad(values[1:], (0, 1))


def _angle_bounds(
    u: Array, errors: Array, least: Array, most: Array, beyond: Array, rounding: Array
) -> Array:
    """Davis and Kahan's bound, for each component less its regression on the earlier ones.

    The data is a matrix with exactly these components, times `I + uᴴ errors`. That factor moves
    each standard deviation only relative to itself (Eisenstat and Ipsen, 1995), from between
    `least` and `most`. `beyond` bounds those outside the components.
    """
    residuals = norms(errors)
    earlier_errors = _before(jnp.sqrt(jnp.cumsum(residuals**2)), 0)
    later_errors = _after(jnp.sqrt(lax.cumsum((most * residuals) ** 2, reverse=True)))
    shrinkage = jnp.maximum(1 - earlier_errors, 0)
    above = _before(lax.cummin(least), 2 * most[0]) * shrinkage
    below = jnp.maximum(_after(lax.cummax(most, reverse=True)), beyond) + later_errors
    gaps = jnp.minimum(divide(above, least) ** 2 - 1, 1 - divide(below, least) ** 2) - 2 * rounding

    # The regression itself has moved each component by this much.
    moved = divide(norms(matmul(u, adjoint(errors))), shrinkage)
    sines = divide(residuals + moved + rounding, gaps * (1 - moved)) + moved
    return jnp.arcsin(jnp.where((gaps > 0) & (moved < 1), jnp.minimum(sines, 1), 1))


def regress(
    y: Array, u: Array, stated: Array | None, rounding: Rounding, seed: Array | None
) -> Regression:
    """With a `seed`, the variance outside the components is explored at random."""
    level, matrix_error, floors = rounding
    y = jnp.pad(y, ((0, max(len(u) - len(y), 0)), (0, 0)))
    scores, shares = matmul(y, adjoint(u)), abs2(u)
    columns, variances = abs2(y).sum(0), abs2(scores).sum(0)
    mixed, noise = matmul(shares, columns), matmul(shares, floors)
    unexplained = abs2(jnp.diagonal(linalg.qr(scores, mode="r")))
    is_resolved = (unexplained > noise) & (stated is None or stated > 0)
    # A null direction is not exactly orthogonal to the others, and so has a trace of theirs.
    trace = jnp.where(is_resolved, 0, (8 * level) ** 2 * variances.max())
    borrowed = variances - unexplained - trace
    variances = jnp.where(is_resolved, variances, unexplained)
    claimed = variances if stated is None else stated

    # The rounding of a score reaches every column of its component. It is at most the score.
    columns += matmul(jnp.minimum(mixed, 4 * claimed / level**2), shares)
    floors += matmul(jnp.minimum(noise, 4 * claimed), shares)

    share_left = 1 - jnp.cumsum(jnp.where(is_resolved[:, None], shares, 0), 0)
    share_left = jnp.where(share_left > noise_level(y.dtype), share_left, 0)
    # The rounding of large columns that depend on each other mixes with any variance as small as
    # itself, which may then be 0. It cannot hide one to which small columns owe 1% of theirs.
    may_be_zero = jnp.minimum(columns / 100, level**2 * (share_left[-1] * columns).max())
    floors += jnp.where(claimed.min() > 0, 0, may_be_zero)

    coefficients, left = _coefficients(y, scores, is_resolved)
    sizes = (coefficients * u.conj()).sum(1)
    errors = jnp.where(is_resolved[:, None], divide(coefficients, sizes[:, None]) - u, 0)
    sizes = abs(sizes)
    relative_level = level + matrix_error * divide(root(mixed), sizes)
    allowed = divide(relative_level, sizes)[:, None] * root(columns)
    errors *= jnp.maximum(1 - divide(allowed, abs(errors)), 0)

    # A variance of 0 claims that nothing is left, so its direction stays in what is left.
    left = outside(left, jnp.where(claimed[:, None] > 0, u, 0))
    slack = level / 2 * root(mixed) * root(variances) + 2 * matrix_error * mixed
    slack += jnp.where(is_resolved & (variances > 8 * noise), 0, noise)
    last = claimed.argmin()
    ceiling = (1 + TOLERANCE) * claimed[last] + jnp.where(is_resolved, slack, 0)[last]
    scale_factor = divide(1, root(ceiling + floors))
    excess, direction = spectrum.leading_pair(left * scale_factor, seed)
    direction *= scale_factor / jnp.maximum(abs(direction * scale_factor).max(), 1)
    skipped = divide(abs2(matmul(left, direction.conj())).sum(), abs2(direction).sum())

    beyond = root(excess * (ceiling + matmul(share_left[-1], floors)))
    conditions = divide(matmul(share_left, columns), sizes**2) + lax.cummax(divide(mixed, sizes**2))
    skew = norms(matmul(u, adjoint(u)) - jnp.eye(len(u), dtype=u.dtype))
    turned = 2 * level * jnp.sqrt(conditions) + matrix_error * conditions + skew
    most = jnp.where(is_resolved, sizes, root(variances + noise))
    return Regression(
        variances=variances,
        borrowed=jnp.where(is_resolved, variances - sizes**2, borrowed),
        slack=slack,
        residuals=norms(errors),
        angles=_angle_bounds(u, errors, sizes, most, beyond, turned),
        skipped=jnp.where(excess > 1, skipped, 0),
    )
