"""Dense rows, whose means and covariances take one pass and do not cancel.

A sample of rows gives a guess of each column's mean and size. The pass sums the deviations from
that guess and their products, and the leftover mean is subtracted afterwards. That is accurate
when the mean was guessed within about a standard deviation and the squares stayed far from
overflow and underflow. The sums show whether that was so, and give a better guess if not.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial
from jax.typing import DTypeLike

from jaxpca._base import batch_last
from jaxpca._base.batches import batch_size, each_element
from jaxpca._base.control import cond, traced_once, while_loop, zeros_for
from jaxpca._base.floats import power_near_root, power_of_two, real_dtype, reciprocal
from jaxpca._base.noise import count_slack, floors_of_rows, stray_distance
from jaxpca._base.numerics import abs2, divide, namespace
from jaxpca._data import blocks, plain
from jaxpca._data.blocks import Blocking, Rows, Scaler, heaviest_row, standardise
from jaxpca._data.plain import Differentiable
from jaxpca._data.problem import Scatter, Source

# The squared error of a guess, in variances, that is accepted. Rounding grows by one plus this.
GUESS_TOLERANCE = 2.0
_MAX_PASSES = 6  # one can overflow or underflow, the next finds the size, and the rest the mean


class Guess(NamedTuple):
    shift: Array  # (d, batch), near the mean
    unit: Array  # (d, batch), powers of two near the size of the entries
    # (batch,): whether a pass from this guess is still needed. None if it came from all rows.
    pending: Array | None

    @property
    def scaler(self) -> Scaler:
        return Scaler(self.shift, None, reciprocal(self.unit))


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


def _sum_together(terms: list[Array]) -> list[Array]:
    """Sum several arrays `(elements, n)` in one loop, which reads the data once."""
    zeros = [np.zeros((), term.dtype) for term in terms]
    return lax.reduce(terms, zeros, lambda a, b: list(map(jnp.add, a, b)), (1,))


def _sums_by_entry(rows: Rows, scaler: Scaler) -> tuple[Array, Array]:
    """As `blocks.sums_and_products`, for a batch of short elements. Each entry is a running sum."""
    d, y = rows.x.shape[-1], []
    for j in range(d):
        column = Scaler(scaler.shift[j, :, None], None, scaler.scale_factor[j, :, None])
        y.append(standardise(rows.x[..., j], rows.weights, column))
    pairs = [(i, j) for i in range(d) for j in range(i, d)]
    singles = y if rows.weights is None else [a * jnp.sqrt(rows.weights) for a in y]
    sums = _sum_together(singles + [y[i].conj() * y[j] for i, j in pairs])
    upper = dict(zip(pairs, sums[d:], strict=True))
    entries = [upper[i, j] if i <= j else upper[j, i].conj() for i, j in np.ndindex(d, d)]
    return jnp.stack(sums[:d]), jnp.stack(entries).reshape(d, d, -1)


def as_multiplier(kernel: Callable, rows: Rows, scaler: Scaler, blocking: Blocking) -> Partial:
    def times(rows: Rows, scaler: Scaler, vectors: Array) -> Array:
        return kernel(vectors, rows, scaler, blocking)

    return Partial(times, rows, scaler.by_element())


class RowSource(Rows, Source):
    __slots__ = ()

    @property
    def sides(self) -> tuple[int, int]:
        return self.x.shape[-2], self.x.shape[-1]

    def rank_bound(self, center: bool) -> Array | int:
        counted = self.sides[0] if self.weights is None else (self.weights != 0).sum(-1)
        return counted - center

    def guarded(self, ddof: float | None) -> Self:
        """With weights in the working dtype. If any is faulty, all of that element's are NaN."""
        if self.weights is None:
            return self
        weights = self.weights.astype(real_dtype(self.dtype))
        count = weights.sum(-1, keepdims=True)
        valid = (weights >= 0).all(-1, keepdims=True) & jnp.isfinite(count)
        if ddof is not None:
            valid &= count * (1 - count_slack(self.weights.dtype, self.dtype)) > ddof
        return self._replace(weights=jnp.where(valid, weights, jnp.nan))

    def divisors(self, n_samples: Array, ddof: float) -> tuple[Array, Array]:
        return n_samples, n_samples - ddof

    def _normalised(self) -> tuple[Self, Array, Array]:
        """The rows with a largest weight of 1, the sum of the old weights, and that of the new."""
        if self.weights is None:
            count = jnp.full(batch_size(self), self.x.shape[1], real_dtype(self.dtype))
            return self, count, count[:1]
        heaviest, count = self.weights.max(1), self.weights.sum(1)
        heaviest = jnp.where(heaviest == 0, 1, heaviest)
        mass = jnp.where(count == 0, 1, count / heaviest)
        rows = self._replace(weights=self.weights / heaviest[:, None])
        return rows, jnp.broadcast_to(count, batch_size(self)), mass

    def guess(self, center: bool, blocking: Blocking) -> Guess:
        """From `blocking.sample` evenly spaced rows."""
        (rows, count, _), (n, d), sample = self._normalised(), self.sides, blocking.sample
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
            both = jnp.stack(_sum_together([t[..., j] for t in terms for j in range(d)]))
            offset, squares = both[:d] / mass, both[d:].real / mass
        else:
            offset, squares = (term.sum(1).T / mass for term in terms)
        pivot, zero, far = pivot.T, jnp.zeros_like(offset), safe_range(squares.dtype)
        variance = squares - abs2(offset)
        shift = _shift(pivot + offset, variance, [last.T, pivot, zero]) if center else zero
        # Beside a sample, the other rows may be of any size, and their sums must not overflow.
        complete = sample == n
        least = 0 if complete else far**-0.5
        peak = jnp.maximum(abs(pivot.real), abs(pivot.imag))
        unit = power_near_root(jnp.maximum(jnp.maximum(squares, least), peak * peak))
        if rows.weights is not None:
            shift, unit = jnp.where(count == 0, 0, shift), jnp.where(count == 0, 1, unit)
        pending = None if complete else jnp.ones(len(count), bool)
        # Copies of a sum may round apart, and so choose differently. The unit involves none.
        return Guess(batch_last.once(shift), batch_last.stored(unit), pending)

    def sums_about(self, guess: Guess, blocking: Blocking, diagonal_only: bool) -> Any:
        """The weighted sums of the deviations from a guess, and of their products or squares."""
        if blocking.entrywise and not diagonal_only:
            return _sums_by_entry(self, guess.scaler)
        kernel = blocks.sums_and_squares if diagonal_only else blocks.sums_and_products
        return self.run_pass(kernel, scaler=guess.scaler, blocking=blocking)

    def one_pass(
        self, center: bool, blocking: Blocking, diagonal_only: bool, guess: Guess
    ) -> tuple[Scatter, Guess]:
        """With a better guess. An element with no weight has count 0 and zeros throughout."""
        rows, count, mass = self._normalised()
        sums, products = rows.sums_about(guess, blocking, diagonal_only)
        return from_sums(guess, count, mass, sums, products, center)

    def measure(
        self, center: bool, blocking: Blocking, diagonal_only: bool, once: bool = False
    ) -> Scatter:
        guess = self.guess(center, blocking)
        step = functools.partial(self.one_pass, center, blocking, diagonal_only)
        if once or guess.pending is None:
            found, guess = step(guess)
            return found._replace(misguessed=guess.pending)
        again = traced_once(step)
        start: Any = zeros_for(again, guess)[0], guess, jnp.int32(0)
        return while_loop(
            lambda state: state[1].pending.any() & (state[2] < _MAX_PASSES),
            lambda state: (*again(state[1]), state[2] + 1),
            start,
        )[0]

    def noise_floors(self, scaler: Scaler, variances: Array, n_samples: Array) -> Array:
        counted = self.rank_bound(center=False)
        wideness = self.sides[1] / namespace(counted).maximum(counted, 1).astype(variances.dtype)
        squared_means = abs2(scaler.shift * scaler.scale_factor * jnp.sqrt(n_samples))
        return floors_of_rows(variances, squared_means, wideness, self.dtype)

    def multiplier(self, scaler: Scaler, blocking: Blocking) -> Partial:
        return as_multiplier(blocks.times_covariance, self, scaler, blocking)

    def differentiable(self, center: bool, ddof: float, mean: Array, unit: Array) -> Differentiable:
        return plain.differentiable(self, center, ddof, mean, unit)

    def run_pass(self, kernel: Callable, *arrays: Any, scaler: Scaler, blocking: Blocking) -> Array:
        """One of the passes of `blocks` over each element. Its own `arrays` are batch-last."""
        element = functools.partial(kernel, blocking=blocking)
        batches = *batch_last.to_first(arrays), self, scaler.by_element()
        return batch_last.from_first(each_element(element, *batches))

    def have_strays(self, flat: Array, scatter: Scatter, blocking: Blocking) -> Array:
        scale_factor = divide(1, stray_distance(scatter.shift + scatter.offset))
        counted = None if self.weights is None else jnp.sign(self.weights)
        scaler = Scaler(scatter.shift, scatter.offset, scale_factor)
        run_pass = self._replace(weights=counted).run_pass
        found = functools.partial(run_pass, blocks.count_strays, scaler=scaler, blocking=blocking)
        return cond(flat.any(), lambda: flat & (found() > 0), flat)
