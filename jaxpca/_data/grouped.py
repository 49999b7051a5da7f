"""The rows of one table in groups, and short blocks of rows that each lie within one group."""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpca._base.control import scan
from jaxpca._base.floats import power_of_two
from jaxpca._base.numerics import SHORT_STRIP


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

    def most_blocks(self, length: int) -> int:
        return self.shape[1] // length + len(self.first)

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
