"""Batches: trees of arrays whose first axis counts independent problems, the batch elements.

Every kernel takes a batch, and a single fit is a batch of one. An array whose first axis is 1 is
shared by all elements, so that many weightings of one data set do not copy the data.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxpca._base.control import repeat, traced_once
from jaxpca._base.floats import standard_promotion
from jaxpca._base.program import shard_count, split_axes

T = TypeVar("T")
U = TypeVar("U")
ELEMENTS = "jaxpca_elements"  # the name of the axis in `each_element`


def batch_size(batch: Any) -> int:
    sizes = {leaf.shape[0] for leaf in jax.tree.leaves(batch)} - {1}
    return sizes.pop() if sizes else 1


def as_batch(tree: T, batch_shape: tuple[int, ...] = ()) -> T:
    """Flatten the leading axes of every array, of this shape, into one."""
    return jax.tree.map(
        lambda a: a.reshape(math.prod(batch_shape), *a.shape[len(batch_shape) :]), tree
    )


def from_batch(batch: T, batch_shape: tuple[int, ...] = ()) -> T:
    return jax.tree.map(lambda a: a.reshape(*batch_shape, *a.shape[1:]), batch)


def each_element(function: Callable[..., U], *batches: Any) -> U:
    """Map a function of one element over batches."""
    if batch_size(batches) == 1:
        return as_batch(function(*from_batch(batches)))
    leaves, structure = jax.tree.flatten(batches)
    axes = [None if leaf.shape[0] == 1 else 0 for leaf in leaves]
    leaves = [leaf[0] if leaf.shape[0] == 1 else leaf for leaf in leaves]

    def element(*parts: Array) -> U:
        return function(*jax.tree.unflatten(structure, parts))

    return jax.vmap(element, axes, axis_name=ELEMENTS)(*leaves)


def pick(batch: T, chosen: Array | None) -> T:
    """The chosen elements, or all for None. One past the end is all zeros, and so idle."""
    if chosen is None:
        return batch
    return jax.tree.map(lambda a: a if len(a) == 1 else a.take(chosen, 0, fill_value=0), batch)


def in_tiles(function: Callable[[T], U], batch: T, tile: int) -> U:
    """Apply a function to `tile` elements at a time. The last tile may overlap."""
    elements = batch_size(batch)
    if elements <= tile:
        return function(batch)

    @traced_once
    def run(start: Array) -> U:
        cut = functools.partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=tile)
        return function(jax.tree.map(lambda a: a if len(a) == 1 else cut(a), batch))

    def step(index: Array, results: U) -> U:
        start = jnp.minimum(index * tile, elements - tile)
        write = functools.partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return jax.tree.map(write, results, run(start))

    shapes = jax.eval_shape(run, jnp.int32(0))
    empty = jax.tree.map(lambda a: jnp.zeros((elements, *a.shape[1:]), a.dtype), shapes)
    return repeat(-(-elements // tile), step, empty)


def on_each_device(function: Callable[[T], U], batch: T, least: int = 1) -> U:
    """Give each device its share of the elements, padded with zeros to at `least` so many."""
    first, elements = jax.tree.leaves(batch)[0], batch_size(batch)
    mesh, axes, devices = jax.typeof(first).sharding.mesh, split_axes(first), shard_count(first)
    padding = max(-(-elements // devices), least) * devices - elements

    def padded(a: Array) -> Array:
        a = jnp.broadcast_to(a, (elements, *a.shape[1:]))
        return jnp.pad(a, [(0, padding)] + [(0, 0)] * (a.ndim - 1)) if padding else a

    if axes:
        split = jax.P(axes)
        function = jax.shard_map(
            function, mesh=mesh, in_specs=split, out_specs=split, axis_names=set(axes)
        )
    return jax.tree.map(lambda a: a[:elements], function(jax.tree.map(padded, batch)))


def in_local_tiles(function: Callable[[T], U], rows: T, tile: int) -> U:
    """As `in_tiles`, but a tile takes as many of each shard, and so leaves all on their devices."""
    first = jax.tree.leaves(rows)[0]
    n, shards = len(first), math.gcd(len(first), shard_count(first))
    if shards == 1 or n <= tile:
        return in_tiles(function, rows, tile)

    def shards_second(a: Array) -> Array:
        return a.reshape(shards, -1, *a.shape[1:]).swapaxes(0, 1)

    def shards_joined(a: Array) -> Array:
        return lax.collapse(a.swapaxes(0, 1), 0, 2)

    def of_runs(runs: T) -> U:
        return jax.tree.map(shards_second, function(jax.tree.map(shards_joined, runs)))

    results = in_tiles(of_runs, jax.tree.map(shards_second, rows), max(tile // shards, 2))
    return jax.tree.map(shards_joined, results)


def absorbs_vmap(function: Callable[..., U]) -> Callable[..., U]:
    """Make `vmap` of `function(batch, *static)` call it once, on a larger batch."""

    def rule(static: tuple, size: int, batched: list[Any], batch: Any) -> tuple[U, Any]:
        def first_slice(leaf: Array, mapped: bool) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(leaf.shape[mapped:], leaf.dtype)

        def merge(leaf: Array, mapped: bool) -> Array:
            if not mapped and len(leaf) == 1:
                return leaf
            return as_batch(
                jnp.broadcast_to(leaf, batch_shape + leaf.shape[mapped + 1 :]), batch_shape
            )

        slices = jax.tree.map(first_slice, batch, batched[0])
        batch_shape = (size, batch_size(slices))
        if size == 0:
            shapes = jax.eval_shape(lambda empty: absorbing(empty, *static), slices)
            results = jax.tree.map(lambda a: jnp.zeros((0, *a.shape), a.dtype), shapes)
        else:
            results = from_batch(
                absorbing(jax.tree.map(merge, batch, batched[0]), *static), batch_shape
            )
        return results, jax.tree.map(lambda _: True, results)

    @functools.wraps(function)
    def absorbing(batch: Any, *static: Any) -> U:
        bound = custom_vmap(standard_promotion()(lambda s: function(s, *static)))
        bound.def_vmap(functools.partial(rule, static))
        return bound(batch)

    return absorbing
