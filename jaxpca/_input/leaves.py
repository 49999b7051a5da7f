"""Vectors that are pytrees, as the rows that a solver takes.

Leaves that are simply joined end to end would each lie on few devices, and be gathered on the way.
So each leaf is cut along one axis into a share for every device, and a row has the first share of
all leaves, then the second, and so on. Zeros pad a leaf that does not split evenly.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpca._base.meshes import spread


class _Cut(NamedTuple):
    """Of one leaf. The axes are those of several vectors, which come first."""

    shape: tuple[int, ...]
    shards: int

    @property
    def sides(self) -> tuple[int, ...]:
        return self.shape or (1,)

    @property
    def axis(self) -> int:
        even = [axis for axis, side in enumerate(self.sides) if side % self.shards == 0]
        return 1 + (even[0] if even else int(np.argmax(self.sides)))

    @property
    def padded(self) -> list[int]:
        """The sides, with that of the `axis` first and padded."""
        sides = list(self.sides)
        length = sides.pop(self.axis - 1)
        return [length + -length % self.shards, *sides]

    def into_shares(self, leaf: Array) -> Array:
        leaf = jnp.moveaxis(spread(leaf.reshape(len(leaf), *self.sides), self.axis), self.axis, 1)
        padding = [(0, 0), (0, self.padded[0] - leaf.shape[1])] + [(0, 0)] * (leaf.ndim - 2)
        return jnp.pad(leaf, padding).reshape(len(leaf), self.shards, -1)

    def from_shares(self, shares: Array) -> Array:
        leaf = shares.reshape(len(shares), *self.padded)[:, : self.sides[self.axis - 1]]
        return spread(jnp.moveaxis(leaf, 1, self.axis), self.axis).reshape(len(leaf), *self.shape)


def as_rows(leaves: Sequence[Array], shards: int) -> Array:
    """Of the leaves of `m` vectors, which have one dtype."""
    shares = [_Cut(leaf.shape[1:], shards).into_shares(leaf) for leaf in leaves]
    return spread(lax.collapse(jnp.concatenate(shares, 2), 1), 1)


def as_leaves(rows: Array, shapes: Sequence[tuple[int, ...]], shards: int) -> list[Array]:
    cuts = [_Cut(shape, shards) for shape in shapes]
    edges = np.cumsum([math.prod(cut.padded) // shards for cut in cuts[:-1]], dtype=int)
    shares = jnp.split(spread(rows, 1).reshape(len(rows), shards, -1), edges, 2)
    return list(map(_Cut.from_shares, cuts, shares))
