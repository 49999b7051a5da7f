"""Groups of rows, each an element of a batch. `problem.Source` says what the methods mean.

The rows are sorted by group, and read in short blocks that each lie within one. A pass treats those
as a batch of tables, and adds up their results by groups. Its time therefore follows the number of
rows, however uneven the groups are.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from jaxpca._base import batch_last
from jaxpca._base.batches import ELEMENTS, absorbs_vmap, as_batch, each_element, from_batch, pick
from jaxpca._base.control import scan, traced_once, while_loop, zeros_for
from jaxpca._base.floats import power_of_two, real_dtype, reciprocal
from jaxpca._base.numerics import SHORT_STRIP, abs2, adjoint, matmul, sum_of_outer
from jaxpca._data import blocks, plain
from jaxpca._data.blocks import Blocking, Scaler
from jaxpca._data.dense import Guess, RowSource, as_multiplier, from_sums
from jaxpca._data.plain import Differentiable
from jaxpca._data.problem import Scatter


def _by_counting(keys: Array, starts: Array) -> Array:
    """A CPU runs this loop in a small fraction of the time of its sort."""

    def take_a_place(state: tuple, key: Array) -> tuple[tuple, Array]:
        """It first marks the last place as taken. Reading before writing would copy `free`."""
        free, last_key, place = state
        free = lax.dynamic_update_slice(free, place + 1, [last_key], allow_negative_indices=False)
        place = lax.dynamic_slice(free, [key], [1], allow_negative_indices=False)
        return (free, key, place), place[0]

    places = scan(take_a_place, (starts, jnp.int32(0), starts[:1] - 1), keys)[1]
    return jnp.zeros_like(keys).at[places].set(lax.iota("int32", len(keys)))


def _by_sorting(keys: Array, starts: Array) -> Array:
    return lax.sort((keys, lax.iota("int32", len(keys))), num_keys=1)[1]


def _starts(counts: Array) -> Array:
    return counts.cumsum(dtype="int32") - counts


class Grouped(NamedTuple):
    """A batch of groups, which share their first two arrays."""

    table: Array  # (1, n, d)
    order: Array  # (1, n), of the rows: group by group, and in each those of weight 0 last
    first: Array  # (groups,), a place in that order
    counted: Array  # (groups,), the rows whose weight is not 0
    size: Array  # (groups,), all rows
    weight_unit: Array  # (groups,), a power of two near the largest weight

    @classmethod
    def of(cls, x: Array, weights: Array, labels: Array, n_groups: int) -> Self:
        """`labels` has `n_groups` for a row that is left out."""
        keys = 2 * labels + (weights == 0)
        counts = jax.ops.segment_sum(jnp.ones_like(keys), keys, 2 * n_groups + 2)
        starts = _starts(counts)
        order = lax.platform_dependent(keys, starts, cpu=_by_counting, default=_by_sorting)
        counted, uncounted = counts[:-2:2], counts[1:-2:2]
        unit = power_of_two(jax.ops.segment_max(lax.stop_gradient(weights), labels, n_groups))
        return cls(x[None], order[None], starts[:-2:2], counted, counted + uncounted, unit)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.table.shape

    @property
    def dtype(self) -> np.dtype:
        return self.table.dtype

    def count_blocks(self, length: int) -> Array:
        return -(-self.counted // length)

    def blocks(self, index: Array, length: int) -> tuple[Array, Array]:
        """The group of each of these blocks, and its places there. Any past the end are padding."""
        starts = _starts(self.count_blocks(length))
        owners = jnp.searchsorted(starts, index, "right").astype("int32") - 1
        return owners, (index - starts[owners])[:, None] * length + lax.iota("int32", length)


def block_length(mean_size: int, d: int) -> int:
    """A group pads its last block, and each block has a d×d product. This keeps both small."""
    return min(-(-mean_size // 2), max(d, SHORT_STRIP))


def sum_by_groups(terms: Array, owners: Array, n_groups: int) -> Array:
    """For rising `owners`. One running sum would lose digits in a large group, so it has strips."""
    strip = max(math.isqrt(len(owners)), SHORT_STRIP // 4)
    if len(owners) > strip:
        slots = owners + lax.iota("int32", len(owners)) // strip
        terms = jax.ops.segment_sum(terms, slots, n_groups + len(owners) // strip)
        owners = jnp.zeros(len(terms), "int32").at[slots].set(owners)
    return jax.ops.segment_sum(terms, owners, n_groups)


class GroupSource(RowSource):
    """Its `x` is `Grouped`, and its `weights` are those of the whole table."""

    __slots__ = ()

    @classmethod
    def of(cls, rows: RowSource, labels: Array, n_groups: int) -> Self:
        real = real_dtype(rows.dtype)
        if rows.weights is None:
            return cls(Grouped.of(rows.x, jnp.ones_like(labels, real), labels, n_groups), None)
        weights = jnp.where(rows.weights >= 0, rows.weights.astype(real), jnp.nan)
        return cls(Grouped.of(rows.x, weights, labels, n_groups), weights[None])

    def rank_bound(self, center: bool) -> Array:
        return self.x.counted - center

    def _rows_at(self, owners: Array, places: Array) -> RowSource:
        """A table for each of these groups. Places past the end of its group have no weight."""
        groups = self.x
        taken = groups.order[0].at[groups.first[owners, None] + places].get(mode="clip")
        weights = (places < groups.counted[owners, None]).astype(real_dtype(self.dtype))
        if self.weights is not None:
            weights = jnp.where(weights == 0, 0, self.weights[0].at[taken].get(mode="clip"))
        return RowSource(groups.table[0].at[taken].get(mode="clip"), weights)

    def padded(self, length: int) -> RowSource:
        """The groups as a batch of tables, in which a longer one is cut short."""
        return self._rows_at(lax.iota("int32", len(self.x.first)), lax.iota("int32", length))

    def add_up(self, term: Callable[..., Any], batches: tuple, blocking: Blocking) -> Any:
        """The sums of `term(rows, *parts)`, which gets some blocks and their groups' `batches`."""

        @traced_once
        def part(start: Array) -> Any:
            owners, places = self.x.blocks(
                start + lax.iota("int32", blocking.blocks), blocking.rows
            )
            terms = term(self._rows_at(owners, places), *pick(batches, owners))
            return jax.tree.map(lambda a: sum_by_groups(a, owners, len(self.x.first)), terms)

        def step(state: tuple) -> tuple:
            start, sums, lost = state
            return start + blocking.blocks, *blocks.compensated(sums, lost, part(start))

        zero, end = zeros_for(part, jnp.int32(0)), self.x.count_blocks(blocking.rows).sum()
        return while_loop(lambda state: state[0] < end, step, (jnp.int32(0), zero, zero))[1]

    def guess(self, center: bool, blocking: Blocking) -> Guess:
        """The sample lacks one of these evenly spaced rows, so that it counts as incomplete."""
        shares = lax.iota("float32", blocking.sample + 1) / (blocking.sample + 1)
        places = (shares * self.x.counted[:, None]).astype("int32")
        rows = self._rows_at(lax.iota("int32", len(places)), places)
        return rows.guess(center, blocking)

    def one_pass(
        self, center: bool, blocking: Blocking, diagonal_only: bool, guess: Guess
    ) -> tuple[Scatter, Guess]:
        def term(rows: RowSource, guess: Guess, unit: Array) -> tuple:
            assert rows.weights is not None
            weights = rows.weights * reciprocal(unit)[:, None]
            rows, guess = rows._replace(weights=weights), batch_last.from_first(guess)
            sums = rows.sums_about(guess, blocking, diagonal_only)
            return weights.sum(1), batch_last.to_first(sums)

        batches = batch_last.to_first(guess._replace(pending=None)), self.x.weight_unit
        mass, (sums, products) = batch_last.from_first(self.add_up(term, batches, blocking))
        count, mass = mass * self.x.weight_unit, jnp.where(mass == 0, 1, mass)
        return from_sums(guess, count, mass, sums, products, center)

    def run_pass(self, kernel: Callable, *arrays: Any, scaler: Scaler, blocking: Blocking) -> Array:
        """Only for a pass that sums over the rows."""
        batch = batch_last.to_first(arrays), self, scaler.by_element()
        return batch_last.from_first(_summed_pass(batch, kernel, blocking))

    def multiplier(self, scaler: Scaler, blocking: Blocking) -> Partial:
        def times(vectors: Array, group: Self, scaler: Scaler, blocking: Blocking) -> Array:
            batch = as_batch(((vectors,), group, scaler))
            return from_batch(_summed_pass(batch, blocks.times_covariance, blocking))

        return as_multiplier(times, self, scaler, blocking)

    def differentiable(self, center: bool, ddof: float, mean: Array, unit: Array) -> Differentiable:
        """All groups compute together, by collectives over the batch, and each takes its own."""
        of_all = functools.partial(lax.all_gather, axis_name=ELEMENTS)
        # A row of weight 0 is read too, for the sake of its weight's gradient.
        groups = as_batch(self.x)._replace(first=of_all(self.x.first), counted=of_all(self.x.size))
        (n, d), n_groups = self.sides, len(groups.first)
        length = block_length(-(-n // n_groups), d)
        owners, places = groups.blocks(lax.iota("int32", n // length + n_groups), length)
        rows = GroupSource(groups, as_batch(self.weights))._rows_at(owners, places)

        def by_block(own: Array) -> Array:
            return of_all(own)[owners]

        def own_sum(terms: Array) -> Array:
            return sum_by_groups(terms, owners, n_groups)[lax.axis_index(ELEMENTS)]

        # The NaN of a bad group must reach no gradient, nor any through its padding.
        is_smooth = (places < groups.counted[owners, None]) & by_block(jnp.isfinite(mean[:1]))
        assert rows.weights is not None
        x = jnp.where(is_smooth[..., None], rows.x, 0)
        rows = RowSource(x, jnp.where(is_smooth, rows.weights, 0))
        deviations: Callable = jax.vmap(plain.deviations, (0, None, 0, 0))
        y, weights, counts, _ = deviations(rows, center, by_block(mean), by_block(unit))
        weights, count = weights[..., None], own_sum(counts)
        offset = own_sum((weights * y).sum(1)) / count if center else jnp.zeros_like(mean)
        y -= by_block(offset)[:, None]

        def times(vectors: Array) -> Array:
            scores = weights * matmul(y, adjoint(by_block(vectors)))
            return own_sum(sum_of_outer(scores, y)) / (count - ddof)

        variances = own_sum((weights * abs2(y)).sum(1)) / (count - ddof)
        return Differentiable(times, variances, mean + offset * unit, count, None)


@absorbs_vmap
def _summed_pass(batch: tuple, kernel: Callable, blocking: Blocking) -> Array:
    arrays, groups, scaler = batch

    def term(rows: RowSource, arrays: tuple, scaler: Scaler) -> Array:
        return each_element(functools.partial(kernel, blocking=blocking), *arrays, rows, scaler)

    return groups.add_up(term, (arrays, scaler), blocking)
