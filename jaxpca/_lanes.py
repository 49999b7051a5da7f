"""Linear algebra across a batch held as the last axis, whose entries are called lanes.

With one problem in each lane, a step of a scalar algorithm is one vector operation on the whole
batch. A single fit is a batch of one lane, and then these helpers are ordinary products.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxpca._numerics import abs2, add_up, matmul

# Sums this short are written out term by term, which XLA fuses into one vectorised loop. Its own
# reductions would store every product first.
_UNROLL = 16


def _unrolls(a: Array) -> bool:
    return a.shape[0] <= _UNROLL and a.shape[-1] > 1


def _move(a: Array, source: int, destination: int) -> Array:
    if a.shape[source] == 1:  # XLA would copy the array for a transpose
        return jnp.expand_dims(a.squeeze(source), destination)
    return jnp.moveaxis(a, source, destination)


def to_lanes(tree: Any) -> Any:
    return jax.tree.map(lambda a: _move(a, 0, -1), tree)


def from_lanes(tree: Any) -> Any:
    return jax.tree.map(lambda a: _move(a, -1, 0), tree)


def stored(a: Array) -> Array:
    """`a`, computed once. XLA repeats cheap arithmetic in all that uses it, but not a division."""
    if a.shape[-1] == 1 or not jnp.issubdtype(a.dtype, jnp.floating):
        return a
    return a / jnp.where(a == a, 1, a)


def fold(term: Callable[..., Array], *arrays: Array) -> Array:
    """The sum over the first axis of the elementwise `term(*arrays)`."""
    if _unrolls(arrays[0]):
        return stored(add_up(term(*entries) for entries in zip(*arrays, strict=True)))
    return term(*arrays).sum(0)


def total(a: Array) -> Array:
    return fold(lambda entry: entry, a)


def inner(a: Array, b: Array) -> Array:
    return fold(jnp.multiply, a, b)


def largest(a: Array) -> Array:
    if _unrolls(a):
        return stored(jax.tree.reduce(jnp.maximum, list(a)))
    return a.max(0)


def squared_norms(rows: Array) -> Array:
    """`(m, d, lanes)` to `(m, lanes)`."""
    return fold(abs2, rows.swapaxes(0, 1))


def product(a: Array, b: Array) -> Array:
    """`(m, n, lanes)` times `(n, p, lanes)`."""
    if _unrolls(b):
        return stored(add_up(a[:, i, None] * b[i] for i in range(len(b))))
    return to_lanes(matmul(from_lanes(a), from_lanes(b)))


def diagonal(a: Array) -> Array:
    """The real diagonal `(d, lanes)` of Hermitian matrices `(d, d, lanes)`."""
    d = len(a)
    return a.reshape(d * d, -1)[:: d + 1].real


def first_true(mask: Array, values: Array) -> Array:
    """The entry of `values` at the first true entry of `mask` along the first axis."""
    if _unrolls(mask):
        found = values[-1]
        for i in reversed(range(len(mask) - 1)):
            found = jnp.where(mask[i], values[i], found)
        return stored(found)
    return jnp.take_along_axis(values, mask.argmax(0)[None], axis=0)[0]


def falling(values: Array, rows: Array, count: int) -> tuple[Array, Array]:
    """The `count` largest `values` `(m, lanes)` in order, with their `rows` `(m, d, lanes)`."""
    if not _unrolls(values):
        order = jnp.argsort(-values, axis=0)[:count]
        return jnp.take_along_axis(values, order, 0), jnp.take_along_axis(rows, order[:, None], 0)
    index = jnp.arange(len(values), dtype=values.dtype)[:, None]
    rank = add_up(
        ((other > values) | ((other == values) & (i < index))).astype(values.dtype)
        for i, other in enumerate(values)
    )
    chosen = stored(rank)[:, None] == index[:count]
    return first_true(chosen, values[:, None]), first_true(chosen[:, :, None], rows[:, None])
