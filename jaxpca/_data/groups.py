"""Rows that belong to groups: cutting them into blocks, and each group's mean and covariance.

All is plain JAX, and so differentiable. Arrays of the groups have those on their first axis.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpca._base.floats import power_of_two, reciprocal
from jaxpca._base.noise import is_flat, stray_distance
from jaxpca._base.numerics import abs2, diagonal, divide, root, sum_of_outer
from jaxpca._data.blocks import Rows

_UNSORTED_UP_TO = 4  # columns; adding up so few products costs less than sorting the rows
_LONGEST_BLOCK = _SHORT_SUM = 256  # terms
_GOLDEN = np.uint32(2654435769)  # 2³² over the golden ratio, whose multiples spread evenly


class Blocks(NamedTuple):
    """Blocks of rows, each within one group. Padding has a weight of 0."""

    x: Array  # (blocks, length, d)
    weights: Array  # (blocks, length)
    groups: Array  # (blocks,)


def _owners(counts: Array, length: int) -> Array:
    """The group of each of `length` places, if they take so many in turn and the last the rest."""
    return jnp.repeat(lax.iota("int32", len(counts)), counts, total_repeat_length=length)


def _of_each(table: Array, groups: Array) -> Array:
    return table.at[groups].get(mode="promise_in_bounds", wrap_negative_indices=False)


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
    groups = _owners(counts, len(index))
    first_block, first_row = (counts.cumsum() - counts)[groups], (sizes.cumsum() - sizes)[groups]
    places = (index - first_block)[:, None] * length + lax.iota("int32", length)
    taken = order.at[first_row[:, None] + places].get(mode="clip")
    return Blocks(x[taken], jnp.where(places < sizes[groups, None], weights[taken], 0), groups)


class Adder(NamedTuple):
    """Adds up a term for each block, by groups.

    One running sum would lose digits in a large group, so a group of m blocks has up to √m.
    """

    slots: Array  # (blocks,), the running sum that each block goes to
    groups: Array  # (slots,), the group of each running sum
    n_groups: int

    @classmethod
    def of(cls, groups: Array, n_groups: int) -> Self:
        sizes = jax.ops.segment_sum(jnp.ones_like(groups), groups, n_groups)
        counts = 1 + jnp.minimum(sizes // _SHORT_SUM, jnp.sqrt(sizes).astype("int32"))
        first, count = _of_each(jnp.stack([counts.cumsum() - counts, counts], 1), groups).T
        fractions = (lax.iota("uint32", len(groups)) * _GOLDEN) >> 16  # of 2¹⁶
        slots = first + (fractions * count.astype("uint32") >> 16).astype("int32")
        return cls(slots, _owners(counts, n_groups + len(groups) // _SHORT_SUM), n_groups)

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


def _origin_and_unit(
    blocks: Blocks, add: Adder, n_samples: Array, center: bool
) -> tuple[Array, Array]:
    """Near each group's mean and its columns' sizes. The first is exact in a constant column."""
    x, weights, groups = blocks
    counts = (weights != 0)[..., None]
    pivot = jnp.zeros((add.n_groups, x.shape[-1]), x.dtype)
    if center:
        places = jnp.where(weights != 0, lax.iota("int32", weights.size).reshape(weights.shape), 0)
        last = jnp.zeros(add.n_groups, "int32").at[groups].max(places.max(1))
        pivot = x.reshape(weights.size, -1)[last]
    y = jnp.where(counts, (x - _of_each(pivot, groups)[:, None]) * weights[..., None], 0)
    offset, size = (divide(add(a.sum(1)), n_samples[:, None]) for a in (y, abs(y)))
    return pivot + offset * center, power_of_two(size)


def measure(blocks: Blocks, add: Adder, center: bool) -> Spread:
    x, weights, groups = blocks
    rough_count = add(lax.stop_gradient(weights).sum(1))
    origin, unit = _origin_and_unit(lax.stop_gradient(blocks), add, rough_count, center)
    y = (x - _of_each(origin, groups)[:, None]) * _of_each(reciprocal(unit), groups)[:, None]
    # A row of weight 0 is kept if it is tame, for the sake of its weight's gradient.
    usable = (weights != 0) | (abs2(y) < jnp.finfo(y.dtype).max / 2**20).all(-1)
    y, weights = jnp.where(usable[..., None], y, 0), jnp.where(usable, weights, 0)

    n_samples = add(weights.sum(1))
    offset = divide(add((y * weights[..., None]).sum(1)), n_samples[:, None]) * center
    matrix = divide(add(weighted_products(y, weights)), n_samples[:, None, None])
    matrix -= offset.conj()[:, :, None] * offset[:, None]
    centred = Blocks(y - _of_each(offset, groups)[:, None], weights, groups)
    return Spread(n_samples, origin + offset * unit, unit, matrix, centred)


def flat_columns(spread: Spread, add: Adder) -> Array:
    """Those `(groups, d)` that vary by rounding alone."""
    y, weights, groups = spread.centred
    limit = stray_distance(spread.mean) / spread.unit
    strays = ((abs(y) > limit[groups, None]) & (weights != 0)[..., None]).sum(1)
    return is_flat(spread.unit * root(diagonal(spread.matrix)), spread.mean) & (add(strays) == 0)
