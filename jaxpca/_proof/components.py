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
from jaxpca._base.noise import PROMISED_ERROR, noise_level
from jaxpca._base.numerics import abs2, adjoint, divide, matmul, norms, root, sum_of_outer
from jaxpca._proof import spectrum

# The error that is allowed in a component's residual and rank, as a share of its own variance.
_TOLERANCE = 5e-3
# Where it holds `(k,)`, what to say where it does not, and the figures for those words.
Condition = tuple[Array, str, *tuple[Array, ...]]
_NOT_AS_STATED = "has the variance {:.4g}, but the model states {:.4g}"
_CORRELATED = "is correlated with earlier ones: it owes them a variance of {:.4g}"
_NO_EIGENVECTOR = "is not an eigenvector: its residual is {:.3g} of its own variance"
_OUT_OF_ORDER = "is out of order: it has the variance {:.4g}, and an earlier one {:.4g}"
_SKIPS = "is not optimal: it has the variance {:.4g}, and a direction that was left out {:.4g}"


class Rounding(NamedTuple):
    """What the data cannot show. Variances are in the units of the rows."""

    level: float  # a column is known to this share of its standard deviation,
    matrix_error: Array  # and a covariance to this share of its columns' variance, or 0 for rows
    floors: Array  # (d,), the variance in each column that may be no more than noise


class Scores(NamedTuple):
    """What each component's scores show. All are `(k,)`."""

    variances: Array
    claimed: Array  # the variances that a model states, or else those
    mixed: Array  # the variance of the columns that the component mixes
    noise: Array  # the same of their floors
    is_resolved: Array  # whether the variance is above that, and is not claimed to be 0
    borrowed: Array  # for one that is not: what the earlier scores explain of it


def _measure(y: Array, u: Array, scores: Array, stated: Array | None, rounding: Rounding) -> Scores:
    variances, noise = abs2(scores).sum(0), matmul(abs2(u), rounding.floors)
    unexplained = abs2(jnp.diagonal(linalg.qr(scores, mode="r")))
    is_resolved = (unexplained > noise) & (stated is None or stated > 0)
    # A null direction is not exactly orthogonal to the others, and so has a trace of their scores.
    trace = (8 * rounding.level) ** 2 * variances.max()
    own = jnp.where(is_resolved, variances, unexplained)
    return Scores(
        variances=own,
        claimed=own if stated is None else stated,
        mixed=matmul(abs2(u), abs2(y).sum(0)),
        noise=noise,
        is_resolved=is_resolved,
        borrowed=variances - unexplained - trace,
    )


def _share_left(u: Array, is_resolved: Array) -> Array:
    """`(k, d)`: how much of each column's axis lies outside the first so many components."""
    share = 1 - jnp.cumsum(jnp.where(is_resolved[:, None], abs2(u), 0), 0)
    return jnp.where(share > noise_level(u.dtype), share, 0)


def _with_scores(y: Array, u: Array, scores: Scores, rounding: Rounding) -> tuple[Array, Array]:
    """The variance whose rounding each column holds after the regression, and its floor."""
    level, most = rounding.level, 4 * scores.claimed
    # The rounding of a score reaches every column of its component. It is at most the score.
    columns = abs2(y).sum(0) + matmul(jnp.minimum(scores.mixed, most / level**2), abs2(u))
    floors = rounding.floors + matmul(jnp.minimum(scores.noise, most), abs2(u))
    # The rounding of large columns that depend on each other mixes with any variance as small as
    # itself, which may then be 0. It cannot hide one to which small columns owe 1% of theirs.
    dependent = (_share_left(u, scores.is_resolved)[-1] * columns).max()
    may_be_zero = jnp.minimum(columns / 100, (level / 8) ** 2 * dependent)
    return columns, floors + jnp.where(scores.claimed.min() > 0, 0, may_be_zero)


def _coefficients(y: Array, scores: Array, is_resolved: Array) -> tuple[Array, Array]:
    """Those of each resolved score, made orthonormal to the earlier ones, and what they leave."""
    order = jnp.argsort(~is_resolved, stable=True)
    basis = linalg.qr(scores[:, order])[0][:, jnp.argsort(order)] * is_resolved
    coefficients = sum_of_outer(basis, y)
    left = y - matmul(basis, coefficients)
    missed = sum_of_outer(basis, left)  # which is the error of the long sums above
    return coefficients + missed, left - matmul(basis, missed)


def _angle_bounds(
    u: Array, errors: Array, least: Array, most: Array, beyond: Array, rounding: Array
) -> Array:
    """Davis and Kahan's bound, for each component less its regression on the earlier ones.

    The data is a matrix with exactly these components, times `I + uᴴ errors`. That factor moves
    each standard deviation only relative to itself (Eisenstat and Ipsen, 1995), from between
    `least` and `most`. `beyond` bounds those outside the components.
    """
    residuals = norms(errors)
    earlier_errors = jnp.sqrt(jnp.cumulative_sum(residuals[:-1] ** 2, include_initial=True))
    later_errors = jnp.sqrt(lax.cumsum(jnp.append((most * residuals)[1:], 0) ** 2, reverse=True))
    shrinkage = jnp.maximum(1 - earlier_errors, 0)
    above = jnp.append(2 * most[0], lax.cummin(least)[:-1]) * shrinkage
    below = lax.cummax(jnp.append(most[1:], beyond), reverse=True) + later_errors
    gaps = jnp.minimum(divide(above, least) ** 2 - 1, 1 - divide(below, least) ** 2) - 2 * rounding

    # The regression itself has moved each component by this much.
    moved = divide(norms(matmul(u, adjoint(errors))), shrinkage)
    sines = divide(residuals + moved + rounding, gaps * (1 - moved)) + moved
    return jnp.arcsin(jnp.where((gaps > 0) & (moved < 1), jnp.minimum(sines, 1), 1))


def _most_left(left: Array, allowed: Array, seed: Array | None) -> tuple[Array, Array]:
    """The largest ratio of a variance to what its columns are `allowed`, and that variance."""
    scale_factor = divide(1, root(allowed))
    ratio, direction = spectrum.leading_pair(left * scale_factor, seed)
    direction *= scale_factor
    direction = divide(direction, abs(direction).max())
    return ratio, divide(abs2(matmul(left, direction.conj())).sum(), abs2(direction).sum())


def regress(
    y: Array, unit: Array, u: Array, stated: Array | None, rounding: Rounding, seed: Array | None
) -> tuple[Array, list[Condition]]:
    """Bounds on the angles to the true components, and the conditions on each one's own scale.

    With a `seed`, the variance outside the components is explored at random.
    """
    level, matrix_error, _ = rounding
    y = jnp.pad(y, ((0, max(len(u) - len(y), 0)), (0, 0)))
    projected = matmul(y, adjoint(u))
    scores = _measure(y, u, projected, stated, rounding)
    variances, claimed, mixed, noise, is_resolved, _ = scores
    columns, floors = _with_scores(y, u, scores, rounding)
    coefficients, left = _coefficients(y, projected, is_resolved)

    # How far the coefficients are from the components, less what rounding allows in each column.
    along = (coefficients * u.conj()).sum(1)
    errors = jnp.where(is_resolved[:, None], divide(coefficients, along[:, None]) - u, 0)
    deviations = abs(along)
    own_level = level + matrix_error * divide(root(mixed), deviations)
    allowed = divide(own_level, deviations)[:, None] * root(columns)
    errors *= jnp.maximum(1 - divide(allowed, abs(errors)), 0)

    slack = level / 2 * root(mixed) * root(variances) + 2 * matrix_error * mixed
    slack += jnp.where(is_resolved & (variances > 8 * noise), 0, noise)

    # What is left. A variance of 0 claims that nothing is, so its direction is not taken out.
    left, last = outside(left, jnp.where(claimed[:, None] > 0, u, 0)), claimed.argmin()
    ceiling = (1 + _TOLERANCE) * claimed[last] + jnp.where(is_resolved, slack, 0)[last]
    ratio, skipped = _most_left(left, ceiling + floors, seed)

    # The rounding that was allowed can itself turn a component, by more where columns cancel in it.
    share_left, own = _share_left(u, is_resolved), deviations**2
    conditions = divide(matmul(share_left, columns), own) + lax.cummax(divide(mixed, own))
    skew = norms(matmul(u, adjoint(u)) - jnp.eye(len(u), dtype=u.dtype))
    turned = 2 * level * jnp.sqrt(conditions) + matrix_error * conditions + skew
    most = jnp.where(is_resolved, deviations, root(variances + noise))
    beyond = root(ratio * (ceiling + matmul(share_left[-1], floors)))
    angles = _angle_bounds(u, errors, deviations, most, beyond, turned)

    def in_units(variances: Array) -> Array:
        return jnp.broadcast_to(variances * unit * unit, claimed.shape)

    # A stated 0 is judged by what the components leave out.
    margin, residuals = PROMISED_ERROR * variances + slack, norms(errors)
    is_as_stated = (abs(claimed - variances) <= margin) | (claimed == 0)
    borrowed = jnp.where(is_resolved, variances - own, scores.borrowed)
    is_in_order = claimed - slack <= lax.cummin((1 + _TOLERANCE) * claimed + slack)
    is_optimal = (ratio <= 1) | (jnp.arange(len(u)) != last)
    return angles, [
        (is_as_stated, _NOT_AS_STATED, in_units(variances), in_units(claimed)),
        (borrowed <= margin, _CORRELATED, in_units(borrowed)),
        (residuals <= _TOLERANCE, _NO_EIGENVECTOR, residuals),
        (is_in_order, _OUT_OF_ORDER, in_units(claimed), in_units(lax.cummin(claimed))),
        (is_optimal, _SKIPS, in_units(claimed), in_units(skipped)),
    ]
