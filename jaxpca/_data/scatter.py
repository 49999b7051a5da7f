"""Means and covariances of a batch of data sets, in one pass and without cancellation.

A sample of rows gives a guess of each column's mean and size. The pass sums the deviations from
that guess and their products, and the leftover mean is subtracted afterwards. That is accurate
when the mean was guessed within about a standard deviation and the squares stayed far from
overflow and underflow. The sums show whether that was so, and give a better guess if not.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxpca._base import batch_last
from jaxpca._base.batches import batch_size, each_element
from jaxpca._base.control import traced_once, while_loop, zeros_for
from jaxpca._base.floats import power_near_root, power_of_two, real_dtype, reciprocal
from jaxpca._base.numerics import abs2
from jaxpca._data import blocks, entrywise, implicit
from jaxpca._data.blocks import Blocking, Rows, Scaler, heaviest_row

T = TypeVar("T")

# The squared error of a guess, in variances, that is accepted. Rounding grows by one plus this.
GUESS_TOLERANCE = 2.0
MAX_PASSES = 6  # one can overflow or underflow, the next finds the size, and the rest the mean


class Guess(NamedTuple):
    shift: Array  # (d, batch), near the mean
    unit: Array  # (d, batch), powers of two near the size of the entries
    # (batch,): whether a pass from this guess is still needed. None if it came from all rows.
    pending: Array | None


class Scatter(NamedTuple):
    """Weighted statistics, in batch-last layout. The mean is `shift + offset`."""

    n_samples: Array  # (batch,)
    shift: Array  # (d, batch)
    offset: Array  # (d, batch)
    unit: Array  # (d, batch), powers of two
    variances: Array  # (d, batch), with ddof=0 and in `unit`s
    matrix: Any  # (d, d, batch), the covariance of which they are the diagonal, or None


def _normalised(rows: Rows) -> tuple[Rows, Array, Array]:
    """The rows with a largest weight of 1, the sum of the old weights, and that of the new."""
    if rows.weights is None:
        count = jnp.full(batch_size(rows), rows.x.shape[1], real_dtype(rows.dtype))
        return rows, count, count[:1]
    heaviest, count = rows.weights.max(1), rows.weights.sum(1)
    heaviest = jnp.where(heaviest == 0, 1, heaviest)
    mass = jnp.where(count == 0, 1, count / heaviest)
    rows = rows._replace(weights=rows.weights / heaviest[:, None])
    return rows, jnp.broadcast_to(count, batch_size(rows)), mass


def safe_range(dtype: DTypeLike) -> float:
    """A mean square is safe, from overflow and underflow, within this factor of 1."""
    return 2.0 ** (jnp.finfo(dtype).maxexp // 2)


def _shift(mean: Array, variance: Array, backgrounds: list[Array]) -> Array:
    """The mean, or a background that is close to it.

    Sparse data less its mean has long runs of equal terms, whose rounding errors do not cancel.
    Less its background it has zeros.
    """
    shift, near = mean, jnp.where(jnp.isfinite(variance), variance / 8, 0)
    for background in backgrounds:
        shift = jnp.where(abs2(background - mean) < near, background, shift)
    return shift


def first_guess(rows: Rows, center: bool, blocking: Blocking) -> Guess:
    """From `blocking.sample` evenly spaced rows."""
    (n, d), (rows, count, _), sample = rows.x.shape[1:], _normalised(rows), blocking.sample
    pivot = each_element(functools.partial(heaviest_row, by_sum=sample == n > 64), rows)
    taken = slice(n // sample // 2, n // sample * sample, n // sample)
    x = rows.x[:, taken].astype(rows.dtype)
    y, last, mass = x - pivot[:, None], x[:, -1], jnp.full(1, sample, count.dtype)
    terms = [y, abs2(y)]
    if rows.weights is not None:
        weights = rows.weights[:, taken, None]
        terms = [jnp.where(weights == 0, 0, term * weights) for term in terms]
        last = jnp.where(weights[:, -1] == 0, 0, last)
        mass = weights.sum((1, 2)) + 1  # the pivot counts too
    if blocking.entrywise:
        both = jnp.stack(entrywise.sum_together([t[..., j] for t in terms for j in range(d)]))
        offset, squares = both[:d] / mass, both[d:].real / mass
    else:
        offset, squares = (term.sum(1).T / mass for term in terms)
    pivot, zero, far = pivot.T, jnp.zeros_like(offset), safe_range(squares.dtype)
    variance = squares - abs2(offset)
    shift = _shift(pivot + offset, variance, [last.T, pivot, zero]) if center else zero
    # Beside a sample, the other rows may be of any size, and their plain sums must not overflow.
    complete = sample == n
    least = 0 if complete else far**-0.5
    peak = jnp.maximum(abs(pivot.real), abs(pivot.imag))
    unit = power_near_root(jnp.maximum(jnp.maximum(squares, least), peak * peak))
    if rows.weights is not None:
        shift, unit = jnp.where(count == 0, 0, shift), jnp.where(count == 0, 1, unit)
    pending = None if complete else jnp.ones(len(count), bool)
    # Copies of a sum may round differently, and so choose differently. The unit involves none.
    return Guess(batch_last.once(shift), batch_last.stored(unit), pending)


def sums_about(guess: Guess, rows: Rows, blocking: Blocking, diagonal_only: bool) -> tuple:
    """The weighted sums of the deviations from a guess, and of their products or squares."""
    scaler = Scaler(guess.shift, None, reciprocal(guess.unit))
    if blocking.entrywise and not diagonal_only:
        return entrywise.sums_and_products(rows, scaler)
    diagonal = implicit.sums_and_squares if blocking.implicit else blocks.sums_and_squares
    kernel = diagonal if diagonal_only else blocks.sums_and_products
    element = functools.partial(kernel, blocking=blocking)
    return batch_last.from_first(each_element(element, rows, scaler.by_element()))


def measure(
    rows: Rows, center: bool, blocking: Blocking, diagonal_only: bool, guess: Guess
) -> tuple[Scatter, Guess]:
    """One pass, and a better guess. An element with no weight has count 0 and zeros throughout."""
    rows, count, mass = _normalised(rows)
    sums, products = sums_about(guess, rows, blocking, diagonal_only)
    return from_sums(guess, count, mass, sums, products, center)


def from_sums(
    guess: Guess, count: Array, mass: Array, sums: Array, products: Array, center: bool
) -> tuple[Scatter, Guess]:
    """The weights in these sums add up to `mass`, and the true ones to `count`."""
    diagonal_only = products.ndim == sums.ndim
    offset = sums / mass if center else jnp.zeros_like(sums)
    squares = (products if diagonal_only else batch_last.diagonal(products)) / mass
    variances = squares - abs2(offset)
    matrix = None if diagonal_only else products / mass - offset.conj()[:, None] * offset
    scatter = Scatter(count, guess.shift, offset * guess.unit, guess.unit, variances, matrix)
    if guess.pending is None:
        return scatter, guess
    unit = _safe_unit(guess.unit, sums, squares)
    off = abs2(offset) > GUESS_TOLERANCE * variances
    shift = guess.shift + jnp.where(off & jnp.isfinite(squares), scatter.offset, 0)
    return scatter, Guess(shift, unit, batch_last.any_of(off | (unit != guess.unit)))


def _safe_unit(unit: Array, sums: Array, squares: Array) -> Array:
    """Each column's `unit`, or a better one if its mean `squares` were not safe."""
    far, least = safe_range(unit.dtype), jnp.finfo(unit.dtype).tiny
    # The plain sums are not finite if the data is not, and 0 if it is constant.
    unsafe = jnp.isfinite(sums) & ~((squares < far) & (squares > 1 / far))
    unsafe &= (sums != 0) | (squares != 0)
    size = jnp.where(jnp.isfinite(squares), jnp.maximum(jnp.sqrt(squares), 1 / far), far)
    return jnp.where(unsafe, power_of_two(jnp.maximum(unit * size, least)), unit)


def recentred(step: Callable[[Guess], tuple[T, Guess]], guess: Guess) -> T:
    """Iterate a measurement until its guess was good."""
    if guess.pending is None:
        return step(guess)[0]
    step = traced_once(step)
    start: Any = zeros_for(step, guess)[0], guess, jnp.int32(0)
    return while_loop(
        lambda state: state[1].pending.any() & (state[2] < MAX_PASSES),
        lambda state: (*step(state[1]), state[2] + 1),
        start,
    )[0]
