"""Linear algebra in batch-last layout, where the batch is the last axis of every array.

A step of a scalar algorithm is then one vector operation on the whole batch. A single fit is a
batch of one, for which these helpers are ordinary sums and products.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpca._base import numerics
from jaxpca._base.control import cond
from jaxpca._base.host import on_host
from jaxpca._base.numerics import abs2, add_up, matmul
from jaxpca._base.platforms import is_for_a_cpu
from jaxpca._base.program import split_axes

T = TypeVar("T")

# Across a batch, sums this short are written out term by term, which XLA fuses into one vectorised
# loop. Its own reductions would store every product first, and take several kernels if longer,
SHORT = 32
_LIBRARY_SIZE = 4096  # unless the array is so large that a library takes over


def unrolls(a: Array) -> bool:
    """Whether a sum over the first axis is written out."""
    return a.shape[0] <= SHORT and a.shape[-1] > 1


def _reduce(reduction: Callable[..., Array], a: Array, neutral: float) -> Array:
    """Over the first axis. XLA spends several kernels on a long axis, but one on two short ones."""
    if len(a) <= SHORT or len(a) > SHORT**2 or a.size >= _LIBRARY_SIZE:
        return reduction(a, 0)
    padding = [(0, -len(a) % SHORT, 0)] + [(0, 0, 0)] * (a.ndim - 1)
    a = lax.pad(a, jnp.asarray(neutral, a.dtype), padding)
    return reduction(lax.optimization_barrier(a.reshape(-1, SHORT, *a.shape[1:])), (0, 1))


def _move(a: Array, source: int, destination: int) -> Array:
    if a.shape[source] == 1:  # XLA would copy the array for a transpose
        return jnp.expand_dims(a.squeeze(source), destination)
    return jnp.moveaxis(a, source, destination)


def from_first(tree: Any) -> Any:
    return jax.tree.map(lambda a: _move(a, 0, -1), tree)


def to_first(tree: Any) -> Any:
    return jax.tree.map(lambda a: _move(a, -1, 0), tree)


def once(a: Array) -> Array:
    """`a`, computed once. XLA repeats cheap arithmetic in all that uses it, but not a division."""
    return a / lax.select(a == a, lax.full_like(a, 1), a)


def stored(a: Array) -> Array:
    """`once`, where that saves time. An accelerator's compiler makes fewer kernels without it."""
    is_cpu_batch = a.shape[-1] > 1 and is_for_a_cpu()
    return once(a) if is_cpu_batch and jnp.issubdtype(a.dtype, jnp.floating) else a


def fold(term: Callable[..., Array], *arrays: Array) -> Array:
    """The sum over the first axis of the elementwise `term(*arrays)`."""
    if unrolls(arrays[0]):
        return stored(add_up(term(*entries) for entries in zip(*arrays, strict=True)))
    return _reduce(jnp.sum, term(*arrays), 0)


def total(a: Any) -> Any:
    return a.sum(0) if on_host(a) else fold(lambda entry: entry, a)


def inner(a: Array, b: Array) -> Array:
    return fold(jnp.multiply, a, b)


def largest(a: Any) -> Any:
    """Along the first axis. Like `first_true`, it also serves NumPy, and a fused kernel's lists."""
    if isinstance(a, list):
        return functools.reduce(lax.max, a)
    if on_host(a):
        return a.max(0)
    return stored(largest(list(a))) if unrolls(a) else _reduce(jnp.max, a, -jnp.inf)


def squared_norms(rows: Array) -> Array:
    """`(m, d, batch)` to `(m, batch)`."""
    return fold(abs2, rows.swapaxes(0, 1))


def product(a: Array, b: Array) -> Array:
    """`(m, n, batch)` times `(n, p, batch)`."""
    if unrolls(b):
        return stored(add_up(a[:, i, None] * b[i] for i in range(len(b))))
    return from_first(matmul(to_first(a), to_first(b)))


def outside(rows: Array, directions: Array) -> Array:
    """`rows` `(m, d, batch)` without their parts along these orthonormal ones."""
    overlaps = product(rows, directions.swapaxes(0, 1).conj())
    return rows - product(overlaps, directions)


def diagonal(a: Array) -> Array:
    """The real diagonal `(d, batch)` of Hermitian matrices `(d, d, batch)`."""
    d = len(a)
    if split_axes(a) and a.shape[-1] == 1:
        return numerics.diagonal(a[..., 0])[:, None]
    return a.reshape(d * d, -1)[:: d + 1].real


def first_true(mask: Any, values: Any) -> Any:
    """The entry of `values` at the first true entry of `mask` along the first axis."""
    if isinstance(values, list):
        *entries, found = values
        for chosen, entry in reversed(list(zip(mask, entries, strict=False))):
            found = lax.select(chosen, entry, found)
        return found
    if on_host(values):
        return np.take_along_axis(values, mask.argmax(0)[None], 0)[0]
    mask, values = jnp.broadcast_arrays(mask, values)
    if unrolls(mask):
        return stored(first_true(list(mask), list(values)))

    def earlier(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        return lax.min(a[0], b[0]), lax.select(a[0] < b[0], a[1], b[1])

    last = np.int32(len(mask))
    places = jnp.where(mask, lax.broadcasted_iota(jnp.int32, mask.shape, 0), last)
    return lax.reduce((places, values), (last, np.zeros((), values.dtype)), earlier, (0,))[1]


def any_of(mask: Array) -> Array:
    """Along the first axis, in one kernel where `any` takes four."""
    return first_true(mask, mask)


def in_any(mask: Array) -> Array:
    """Whether any element is true."""
    return any_of(mask[:, None])[0]


def redone(needed: Array, redo: Callable[[], T], tree: T) -> T:
    """`tree`, with what `redo` gives in the elements where that is `needed`, if there are any."""

    def merged() -> T:
        return jax.tree.map(functools.partial(jnp.where, needed), redo(), tree)

    return cond(in_any(needed), redo if len(needed) == 1 else merged, tree)


def ranks(values: Array) -> Array:
    """The place of each of `(m, batch)` in falling order, as a float. Ties keep their order.

    They must be stored: computed twice, one might round differently and come out ahead of itself.
    """

    def ahead(other: Array, place: Array) -> Array:
        return ((other > values) | ((other == values) & (place < index))).astype(values.dtype)

    index = jnp.arange(len(values), dtype=values.dtype)[:, None]
    return fold(ahead, values[:, None], index[:, None])


def falling(values: Array, rows: Array, count: int) -> tuple[Array, Array]:
    """The `count` largest `values` `(m, batch)` in order, with their `rows` `(m, d, batch)`."""
    if not unrolls(values):
        values, order = from_first(lax.top_k(to_first(values), count))
        return values, jnp.take_along_axis(rows, order[:, None], 0, mode="promise_in_bounds")
    chosen = ranks(once(values))[:, None] == jnp.arange(count, dtype=values.dtype)[:, None]
    return first_true(chosen, values[:, None]), first_true(chosen[:, :, None], rows[:, None])
