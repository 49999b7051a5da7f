"""Every noise floor and tie width, from one model of rounding.

A computed variance is a sum in which larger numbers may cancel, and it errs by a few ε of those
numbers, where ε is the machine epsilon. An eigensolver errs by ε·λ₁. The data holds more: along a
component `v`, only the columns that it mixes cancel, and their variance is `s = Σ |vⱼ|² Sⱼⱼ`. A
covariance matrix errs by ε·s, and rows by ε²·s, as their errors are squared along with them.

So each column has a noise floor, from `floors_of_rows` or `floors_of_matrix`. In every engine, the
last variances of a fit are 0 if they are not above the floors that they mix: that is `is_noise`.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxpca._base import batch_last
from jaxpca._base.floats import epsilon, power_near_root, working_dtype
from jaxpca._base.host import on_host
from jaxpca._base.numerics import AnyArray, abs2, divide, namespace

PROMISED_ERROR = 0.01  # of each variance, as a share of itself
VISIBLE_SHIFT = 1e-4  # of a standard deviation: a mean may be rounded by so much
# An iteration has resolved a pair when its residual is under this share of its own variance.
OWN_RESIDUAL = 3e-3
# Deflating 32-bit rows in 64 bits lowers their floors by this factor. The directions have only 32
# bits, and under that their scores would be too close to dependent.
SPARE_DIGITS = 1e-4
_VALUE_ERROR = 1e-5  # of an eigenvalue, as a share of the numbers that it is judged by
LOPSIDED = 0.01  # a matrix that differs from its adjoint by this share of its norm is a mistake


def noise_level(dtype: DTypeLike) -> float:
    """Below this share of the numbers that made it, a result is rounding noise."""
    return 32 * epsilon(dtype)


def rows_level(dtype: DTypeLike) -> float:
    """Below this share of `s`, a variance that comes from the rows is noise."""
    return (16 * epsilon(dtype)) ** 2


def promised_level(dtype: DTypeLike) -> float:
    """From this share of `s`, 1e-8 in float32, a variance from the rows is promised within 1%."""
    return (840 * epsilon(dtype)) ** 2


def resolution_level(dtype: DTypeLike) -> float:
    """Below this share of the numbers that made it, a result has lost half of its digits."""
    return math.sqrt(epsilon(dtype))


def residual_level(dtype: DTypeLike) -> float:
    """The residual that keeps the accuracy promise with room to spare."""
    return 2 * noise_level(dtype)


def product_level(dtype: DTypeLike) -> float:
    """The same for products that are rounded to this dtype. 16 bits are summed in more."""
    return residual_level(dtype) if jnp.finfo(dtype).bits > 16 else 2 * epsilon(dtype)


def faint_level(dtype: DTypeLike) -> float:
    """A change to a unit vector that is sure to survive rounding."""
    return 8 * noise_level(dtype)


def sign_tie_level(dtype: DTypeLike) -> float:
    """A component's squared entries are tied within this share of the largest."""
    return 32 * noise_level(dtype)


def visible_tie_level(dtype: DTypeLike) -> float:
    """Two variances of a model are tied within this share. Dividing by such a gap errs by 1%."""
    return 4 * noise_level(dtype)


def count_slack(given: DTypeLike, dtype: DTypeLike) -> float:
    """The share of a sum of weights that may be rounding, as in a softmax that sums to 1."""
    stored = given if jnp.issubdtype(given, jnp.floating) else dtype
    return max(noise_level(dtype) / 2, min(noise_level(stored) / 2, 0.02))


def is_blurred(values: Array, following: Array, error_scale: Array, error: Array) -> Array:
    """Which values an `error` mixes with the `following` ones more than a later round would."""
    is_close = values - following < 512 * error
    return is_close & (values < error_scale / 8)


def is_negative(values: Array, top: Array) -> Array:
    """Which are further below 0 than rounding takes the null variances of a covariance."""
    return values < -residual_level(values.dtype) * top


def is_asymmetric(difference: AnyArray, norm: AnyArray, tol: Any) -> AnyArray:
    """Whether the `difference` of a matrix from its adjoint is more than rounding."""
    level = resolution_level(working_dtype(norm.dtype))
    return (difference > level * norm) & (difference > 4 * tol * norm)


def differ(a: Any, b: Any) -> Any:
    """Whether matrices `(..., m, n)` differ by over `LOPSIDED` of the Frobenius norm of `a`."""
    batch = a.shape[:-2]
    a, b = (c.reshape(math.prod(batch), -1).T for c in (a, b))
    inverse = divide(1, batch_last.largest(abs(a)))  # so that no square overflows
    squares = abs2((a - b) * inverse) - LOPSIDED**2 * abs2(a * inverse)
    return batch_last.total(squares).reshape(batch) > 0


def judge_eigenvalues(vectors: Any, residuals: Any, bounds: Any) -> tuple[Any, Any]:
    """Which are right beside the entries that their vectors mix, and `|v|ᵀ|A||v|`, their size.

    The arguments are `v`, `Av - λv` and `|A||v|`, with the entries on the first axis. A residual
    within a share of its bound would be exact if the matrix's entries changed by that share (Oettli
    and Prager, 1964). What exceeds that moves the eigenvalue by no more than its length.
    """
    sizes, share = batch_last.total(abs(vectors) * bounds), _VALUE_ERROR / 2
    xp = namespace(sizes)
    excess = xp.maximum(abs(residuals) - share * bounds, 0)
    excess = xp.where(excess == 0, 0, excess / xp.maximum(sizes, xp.finfo(sizes.dtype).tiny))
    return batch_last.total(excess**2) <= share**2, sizes


def mixes_nothing(sizes: Any, least_entry: Any) -> Any:
    """Whether vectors of 64 bits lie where a matrix has only zeros, so that their values are 0."""
    return sizes <= 64 * residual_level(float) * least_entry


def is_flat(spread: Any, mean: Any, rounding: float | None = None) -> Any:
    """Whether a column's standard deviation is no more than rounding gives to a constant."""
    return spread <= stray_distance(mean, rounding) / 4


def is_far_from_zero(mean: Any, spread: Any) -> bool:
    """Whether rounding these means to 32 bits could show beside their columns' `spread`."""
    rounding = epsilon(np.float32) / 2 * abs(np.asarray(mean))
    return bool((rounding > VISIBLE_SHIFT * abs(np.asarray(spread))).any())


def stray_distance(mean: Any, rounding: float | None = None) -> Any:
    """An entry this far from the mean is no `rounding` of it, which is by default its own ε."""
    return 8 * (epsilon(mean.dtype) if rounding is None else rounding) * abs(mean)


def floors_of_rows(
    variances: AnyArray, squared_means: AnyArray, wideness: Any, dtype: DTypeLike
) -> AnyArray:
    """The noise floor of each column of rows that were stored in this dtype.

    Entries far from zero were rounded more coarsely than their spread shows. Where the `wideness`
    `d / n` is over 1, that crowds into the few directions that there are. Such entries may still
    be exact, as years are, so this part is capped.
    """
    coarse = epsilon(dtype) ** 2 * namespace(wideness).maximum(wideness, 1) * squared_means
    coarse = namespace(variances).minimum(coarse, noise_level(dtype) * variances)
    return rows_level(dtype) * variances + coarse


def floors_of_matrix(variances: Any, dtype: DTypeLike, correlated: Array | float = 1) -> Any:
    """The same for a covariance, in which each column is `correlated` with so many on average."""
    return noise_level(dtype) * correlated**0.5 * variances


def noise_of_kernel(
    values: Array, trace: Array, means: Array, weights: Array
) -> tuple[Array, Array]:
    """Which `values` `(batch, k)` of a centred kernel are noise, and whether that hides a variance.

    Its entries were rounded by the size of their columns' `means`, before those were subtracted.
    """
    entry_size = (means * weights).sum(-1, keepdims=True)
    rounding = 4 * epsilon(values.dtype) * entry_size / jnp.sqrt((weights != 0).sum(-1))[:, None]
    top = jnp.maximum(values[:, :1], -trace[:, None])
    is_noise = values <= noise_level(values.dtype) * top + rounding
    could_show = (rounding > _VALUE_ERROR * top) & (top > 0)
    return is_noise, (is_noise & could_show & (values > -rounding)).any(-1)


def deflation_floors(variances: Array) -> Array:
    """The errors that deflating the rows leaves in columns of these variances `(d, batch)`.

    A direction that is taken out with an error of ε leaves ε² of its own variance behind, and that
    may be the variance of all the large columns together.
    """
    large_columns = divide(batch_last.total(variances), batch_last.largest(variances))
    return rows_level(variances.dtype) * (1 + large_columns / 8) * variances


def lowered_floors(floors: Array, variances: Array) -> Array:
    """The `floors` of rows that are deflated with digits to spare, given the live `variances`.

    What large columns leave under their floors is then no error of ours, and it may be shared with
    the smallest column. So it is resolved for as long as it could matter to that one.
    """
    least = -batch_last.largest(-jnp.where(variances > 0, variances, jnp.inf))
    return jnp.clip(3e-3 * least, SPARE_DIGITS * floors, floors)


def is_beside_a_total(values: Array, vectors: Array, variances: Array) -> Array:
    """Whether any of `values` `(m, batch)` is as small as the rounding of columns that cancel.

    Without digits to spare, that rounding may pass for such a variance, or change one.
    """
    sizes = mixed(vectors, variances)
    has_cancelled = values < resolution_level(values.dtype) * sizes
    outside = 1 - batch_last.fold(abs2, vectors)
    left_out = jnp.where(outside > noise_level(values.dtype), outside * variances, 0)
    cancelled = batch_last.largest(jnp.concatenate([jnp.where(has_cancelled, sizes, 0), left_out]))
    return ((values > 0) & (values < 4 * rows_level(values.dtype) * cancelled)).any(0)


def is_noise(values: Any, mixed_floors: Any, mixed_precisions: Any = None) -> Any:
    """The rule, given `Σⱼ |vⱼ|² floorⱼ` and `Σⱼ |vⱼ|² / Sⱼⱼ` for each component.

    The second spares a variance to which small columns owe 1% of theirs. Its component may have
    picked up a trace of large columns, whose floors then say nothing about it. Only deflation
    resolves such a variance, so a single round leaves the second out.
    """
    is_under = values <= mixed_floors
    return is_under if mixed_precisions is None else is_under & (values * mixed_precisions < 0.01)


def without_noise(values: Any, vectors: Any, floors: Any, variances: Any) -> Any:
    """The falling `values` that deflation has found, with 0 for the last ones if they are noise."""
    marks = is_noise(values, mixed(vectors, floors), mixed(vectors, divide(1, variances)))
    places = np.arange(len(values), dtype=values.dtype).reshape(-1, *[1] * (values.ndim - 1))
    xp = namespace(values)
    return xp.where(places <= batch_last.largest(xp.where(marks, -1, places)), values, 0)


def mixed(vectors: Any, per_column: Any) -> Any:
    """`Σⱼ |vⱼ|² aⱼ` for `vectors` `(m, d, batch)` and `a` `(d, batch)`. NumPy has no batch axis."""
    if on_host(vectors):
        return np.einsum("md,md,d->m", vectors, vectors.conj(), per_column).real
    return batch_last.fold(lambda v, a: abs2(v) * a, vectors.swapaxes(0, 1), per_column[:, None])


def tie_widths(values: Array, mixed_variances: Array, from_rows: Array | bool) -> Array:
    """The gaps under which each variance cannot be told from another.

    A formed matrix errs by ε·s, and a variance that came `from_rows` by ε·√(s·λ).
    """
    if from_rows is not False:
        of_rows = power_near_root(mixed_variances) * power_near_root(values)
        mixed_variances = jnp.where(from_rows, of_rows, mixed_variances)
    return noise_level(values.dtype) * (values + mixed_variances / 16)
