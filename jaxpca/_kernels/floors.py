"""Every noise floor and tie width, from one model of rounding.

A computed variance is a sum in which larger numbers may cancel, and it errs by a few roundings of
those numbers. They are never larger than λ₁. A method with relative accuracy brings them down to
the component's natural size: the variance that it would have if the columns were uncorrelated.
"""

import math

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxpca._base import lanes
from jaxpca._base.floats import epsilon, power_near_root
from jaxpca._base.numerics import abs2, divide, root


def noise_level(dtype: DTypeLike) -> float:
    """Below this share of the numbers that made it, a result is rounding noise."""
    return 32 * epsilon(dtype)


def doubt_level(dtype: DTypeLike) -> float:
    """Below this share of the numbers that made it, a result has lost half of its digits."""
    return math.sqrt(epsilon(dtype))


def residual_level(dtype: DTypeLike) -> float:
    """The residual that keeps the accuracy promise with room to spare."""
    return 2 * noise_level(dtype)


def faint_level(dtype: DTypeLike) -> float:
    """A change to a unit vector that is sure to survive rounding."""
    return 8 * noise_level(dtype)


def score_level(dtype: DTypeLike, columns: int) -> float:
    """The error of a score, as a share of the root of its natural size. Each column adds to it."""
    return noise_level(dtype) * math.sqrt(max(columns, 4)) / 16


def sign_tie_level(dtype: DTypeLike) -> float:
    """A component's squared entries are tied within this share of the largest."""
    return 32 * noise_level(dtype)


def count_slack(given: DTypeLike, dtype: DTypeLike) -> float:
    """The share of a sum of weights that may be rounding, as in a softmax that sums to 1."""
    stored = given if jnp.issubdtype(given, jnp.floating) else dtype
    return max(noise_level(dtype) / 2, min(noise_level(stored) / 2, 0.02))


def is_tiny(values: Array) -> Array:
    """Which of these falling values are too small for a solver that errs by roundings of λ₁."""
    return values < doubt_level(values.dtype) * values[0]


def is_blurred(values: Array) -> Array:
    """Which of them, but the last, such a solver mixes with the next more than it need."""
    close = values[:-1] - values[1:] < 16 * noise_level(values.dtype) * values[0]
    return close & (values[:-1] < values[0] / 8)


def is_negative(values: Array, top: Array) -> Array:
    """Which are further below 0 than rounding takes the null variances of a covariance."""
    return values < -residual_level(values.dtype) * top


def is_flat(spread: Array, mean: Array) -> Array:
    """Whether a column's standard deviation is no more than rounding gives to a constant."""
    return spread <= 2 * epsilon(spread.dtype) * abs(mean)


def stray_distance(mean: Array) -> Array:
    """An entry this far from the mean is no rounding of it, however flat its column is."""
    return 8 * epsilon(mean.dtype) * abs(mean)


def column_sizes(variances: Array) -> Array:
    """The columns' variances `Sⱼⱼ`, in lanes. A constant one counts as the least that varies."""
    return jnp.maximum(variances, -lanes.largest(jnp.where(variances > 0, -variances, -1)))


def natural_sizes(vectors: Array, sizes: Array) -> Array:
    """`Σⱼ |vⱼ|² Sⱼⱼ` in lanes, given the `column_sizes`."""
    return lanes.fold(lambda v, own: abs2(v) * own, vectors.swapaxes(0, 1), sizes[:, None])


def absolute_floor(values: Array) -> Array:
    """The variance under which `values` are noise, for a method that errs by roundings of λ₁."""
    return noise_level(values.dtype) * lanes.largest(values)


def relative_floor(natural: Array) -> Array:
    """The same for each component, from a method with relative accuracy."""
    return noise_level(natural.dtype) * natural


def formed_floor(values: Array, natural: Array, matrix: Array) -> Array:
    """The same from a formed covariance, whose entries' errors add up where columns correlate."""
    inverse = divide(1, root(lanes.diagonal(matrix)))
    crowding = abs2(matrix * inverse[:, None] * inverse).sum((0, 1)) / len(matrix)
    return jnp.minimum(relative_floor(natural) * crowding, absolute_floor(values))


def iterative_floor(values: Array, natural: Array) -> Array:
    """The same where vectors stop at a residual, and so keep its square of λ₁ in their variance."""
    left = residual_level(values.dtype) ** 2 * lanes.largest(values)
    return jnp.maximum(relative_floor(natural), left)


def unsquared_floor(values: Array, natural: Array, columns: int, means: Array) -> Array:
    """The same for data that is never squared, so that its singular values bear the noise.

    The data's own rounding then shows, which follows the natural sizes of the squared `means`.
    """
    squared = jnp.minimum(relative_floor(natural) * columns, absolute_floor(values))
    stored = jnp.minimum((2 * epsilon(values.dtype)) ** 2 * means, relative_floor(natural))
    return noise_level(values.dtype) * squared + stored


def tie_widths(values: Array, natural: Array, by_scores: Array | None) -> Array:
    """The gaps under which each variance cannot be told from another.

    A formed matrix errs by roundings of the natural size, and scores by roundings of its root.
    """
    if by_scores is not None:
        natural = jnp.where(by_scores, power_near_root(natural) * power_near_root(values), natural)
    return noise_level(values.dtype) * (values + natural / 16)
