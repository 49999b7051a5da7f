"""Rows that belong to groups: cutting them into blocks, and each group's mean and covariance.

All is plain JAX, and so differentiable. Arrays of the groups have those on their first axis.
"""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpca._base.floats import power_of_two
from jaxpca._base.noise import is_flat, stray_distance
from jaxpca._base.numerics import abs2, diagonal, divide, root, sum_of_outer
from jaxpca._data.blocks import Rows

_UNSORTED_UP_TO = 4  # columns; adding up so few products costs less than sorting the rows
_LONGEST_BLOCK = 256
_GOLDEN = np.uint32(2654435769)  # 2³² over the golden ratio, whose multiples spread evenly


class Blocks(NamedTuple):
    """Blocks of rows, each within one group. Padding has a weight of 0."""

    x: Array  # (blocks, length, d)
    weights: Array  # (blocks, length)
    groups: Array  # (blocks,)


def in_blocks(rows: Rows, labels: Array, n_groups: int) -> Blocks:
    """`labels` has `n_groups` for a row that is left out."""
    (x, weights), (n, d) = rows, rows.x.shape
    assert weights is not None
    weights = jnp.where(labels < n_groups, weights, 0)
    # Each group pads one block, and each block has a d×d product. This length keeps both small.
    mean_size = n // n_groups
    length = min(max(mean_size // 4, min(d, mean_size)), _LONGEST_BLOCK)
    if d <= _UNSORTED_UP_TO or length <= 1:
        return Blocks(x[:, None], weights[:, None], jnp.minimum(labels, n_groups - 1))

    order = lax.sort((labels, lax.iota("int32", n)), num_keys=1)[1]
    sizes = jax.ops.segment_sum(jnp.ones_like(labels), labels, n_groups)
    counts = -(-sizes // length)  # of blocks
    index = lax.iota("int32", n // length + n_groups)
    groups = jnp.minimum(jnp.searchsorted(counts.cumsum(), index, "right"), n_groups - 1)
    first_block, first_row = (counts.cumsum() - counts)[groups], (sizes.cumsum() - sizes)[groups]
    places = (index - first_block)[:, None] * length + lax.iota("int32", length)
    taken = order.at[first_row[:, None] + places].get(mode="clip")
    return Blocks(x[taken], jnp.where(places < sizes[groups, None], weights[taken], 0), groups)


class Adder(NamedTuple):
    """Adds up a term for each block, by groups.

    One running sum would lose digits in a large group, so a group of m blocks has √m of them.
    """

    slots: Array  # (blocks,), the running sum that each block goes to
    groups: Array  # (slots,), the group of each running sum
    n_groups: int

    @classmethod
    def of(cls, groups: Array, n_groups: int) -> Self:
        sizes = jax.ops.segment_sum(jnp.ones_like(groups), groups, n_groups)
        counts = 1 + jnp.sqrt(sizes // _LONGEST_BLOCK * _LONGEST_BLOCK).astype("int32")
        total = n_groups + len(groups) // math.isqrt(_LONGEST_BLOCK) + 1
        total = min(total, n_groups + math.isqrt(n_groups * len(groups)) + 1)
        first, count = jnp.stack([counts.cumsum() - counts, counts], 1)[groups].T
        spread = (lax.iota("uint32", len(groups)) * _GOLDEN) >> 16
        slots = first + (spread * count.astype("uint32") >> 16).astype("int32")
        owners = jnp.searchsorted(counts.cumsum(), lax.iota("int32", total), "right")
        return cls(slots, owners, n_groups)

    def __call__(self, terms: Array) -> Array:
        running = jax.ops.segment_sum(terms, self.slots, len(self.groups))
        return jax.ops.segment_sum(running, self.groups, self.n_groups, indices_are_sorted=True)


class Spread(NamedTuple):
    """The groups' statistics."""

    n_samples: Array  # (groups,)
    mean: Array  # (groups, d)
    unit: Array  # (groups, d), powers of two
    matrix: Array  # (groups, d, d), the covariance with ddof=0, in `unit`s
    centred: Blocks  # in `unit`s


def weighted_products(y: Array, weights: Array) -> Array:
    """`Σ w yᴴ y` in each block."""
    weighted = y * weights[..., None]
    if y.shape[1] == 1:  # a library would be called for each row
        return weighted.conj().mT * y
    return sum_of_outer(weighted, y)


def _origin_and_unit(blocks: Blocks, add: Adder, center: bool) -> tuple[Array, Array]:
    """Near each group's mean and its columns' sizes. The first is exact in a constant column."""
    x, weights, groups = blocks
    counts = (weights != 0)[..., None]
    pivot = jnp.zeros((add.n_groups, x.shape[-1]), x.dtype)
    if center:
        places = jnp.where(weights != 0, lax.iota("int32", weights.size).reshape(weights.shape), 0)
        last = jnp.zeros(add.n_groups, "int32").at[groups].max(places.max(1))
        pivot = x.reshape(weights.size, -1)[last]
    y = jnp.where(counts, (x - pivot[groups, None]) * weights[..., None], 0)
    sums = add(jnp.concatenate([y, abs(y), weights[..., None]], -1).sum(1))
    offset, size = jnp.split(divide(sums[:, :-1], sums[:, -1:].real), 2, 1)
    return pivot + offset * center, power_of_two(size.real)


def measure(blocks: Blocks, add: Adder, center: bool) -> Spread:
    x, weights, groups = blocks
    origin, unit = _origin_and_unit(lax.stop_gradient(blocks), add, center)
    y = (x - origin[groups, None]) * (1 / unit)[groups, None]
    # A row of weight 0 is kept if it is tame, for the sake of its weight's gradient.
    usable = (weights != 0) | (abs2(y) < jnp.finfo(y.dtype).max / 2**20).all(-1)
    y, weights = jnp.where(usable[..., None], y, 0), jnp.where(usable, weights, 0)

    # With a column of ones, the products also hold the count and the sums.
    with_ones = jnp.pad(y, ((0, 0), (0, 0), (0, 1)), constant_values=1)
    sums = add(weighted_products(with_ones, weights))
    n_samples = sums[:, -1, -1].real
    moments = divide(sums, n_samples[:, None, None])
    offset = moments[:, -1, :-1] * center
    matrix = moments[:, :-1, :-1] - offset.conj()[:, :, None] * offset[:, None]
    centred = Blocks(y - offset[groups, None], weights, groups)
    return Spread(n_samples, origin + offset * unit, unit, matrix, centred)


def flat_columns(spread: Spread, add: Adder) -> Array:
    """Those `(groups, d)` that vary by rounding alone."""
    y, weights, groups = spread.centred
    limit = stray_distance(spread.mean) / spread.unit
    strays = ((abs(y) > limit[groups, None]) & (weights != 0)[..., None]).sum(1)
    return is_flat(spread.unit * root(diagonal(spread.matrix)), spread.mean) & (add(strays) == 0)
