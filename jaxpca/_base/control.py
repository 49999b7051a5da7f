"""Loops and branches that also work inside `shard_map`, and under `disable_jit`.

In the first, JAX tracks which values differ between devices, and refuses a loop that starts from
zeros and ends with data, so these mark the start to match. Under the second it would unroll loops.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

T = TypeVar("T")


def varying_axes(tree: Any) -> frozenset[str]:
    """Of arrays, or of what `eval_shape` gives, which under a partly manual mesh has no type."""
    kinds = [
        a if isinstance(a, jax.ShapeDtypeStruct) else jax.typeof(a) for a in jax.tree.leaves(tree)
    ]
    marks = [kind.manual_axis_type for kind in kinds if kind.manual_axis_type]
    return frozenset(axis for mark in marks for axis in mark.varying)


def vary_like(tree: T, reference: Any) -> T:
    """Mark every array in `tree` as differing between devices wherever `reference` does."""
    axes = varying_axes(reference)

    def mark(leaf: Array) -> Array:
        missing = tuple(sorted(axes - varying_axes(leaf)))
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(mark, tree) if axes else tree


def agreed(tree: T, varying: frozenset[str]) -> T:
    """The other way, for arrays that really differ only along the `varying` axes."""
    axes = tuple(sorted(varying_axes(tree) - varying))

    def of_the_first(a: Array) -> Array:
        return lax.psum(jnp.where(lax.axis_index(axes) == 0, a, 0), axes).astype(a.dtype)

    return jax.tree.map(of_the_first, tree) if axes else tree


def _matched(start: T, step: Callable[[T], Any]) -> T:
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return start
    return vary_like(start, (start, jax.eval_shape(step, start)))


def while_loop(unfinished: Callable[[T], Array], step: Callable[[T], T], start: T) -> T:
    start = _matched(start, step)
    return lax.while_loop(unfinished, lambda state: vary_like(step(state), start), start)


@jax.disable_jit(False)
def scan(
    step: Callable[[T, Any], tuple], start: T, xs: Any, reverse: bool = False, unroll: bool = False
) -> tuple[T, Any]:
    @jax.disable_jit()
    def marked(state: T, x: Any) -> tuple[T, Any]:
        state, y = step(state, x)
        return vary_like(state, start), y

    start = _matched(start, lambda state: step(state, jax.tree.map(lambda a: a[0], xs)))
    return lax.scan(marked, start, xs, reverse=reverse, unroll=unroll)


@jax.disable_jit(False)
def repeat(times: int, step: Callable[[Array, T], T], start: T, unroll: int | bool = False) -> T:
    """`lax.fori_loop` from 0 to a static count, with an int32 counter. It has derivatives."""
    start = _matched(start, lambda state: step(jnp.int32(0), state))
    marked = jax.disable_jit()(lambda i, state: vary_like(step(i, state), start))
    return lax.fori_loop(np.int32(0), np.int32(times), marked, start, unroll=unroll)


def traced_once(function: Callable[..., T]) -> Callable[..., T]:
    """For a function that is called twice: for its shapes, and in a loop or branch."""
    return jax.disable_jit(False)(jax.jit(jax.disable_jit()(function)))


def zeros_for(function: Callable[..., T], *args: Any) -> T:
    """Zeros in the place of what `function` would return."""
    return jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), jax.eval_shape(function, *args))


def cond(needed: Array, function: Callable[[], T], otherwise: T) -> T:
    otherwise = _matched(otherwise, lambda _: function())
    return lax.cond(needed, lambda: vary_like(function(), otherwise), lambda: otherwise)
