"""Solving again only those elements of a batch that the first stage has left unresolved."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpca._base import batch_last
from jaxpca._base.control import cond, while_loop

T = TypeVar("T")


def redo_unresolved(
    redo: Callable[[Array | None], T], answer: T, unresolved: Array, group: int
) -> T:
    """Replace the unresolved elements of `answer` by those of `redo`, `group` elements at a time.

    `redo` gets their indices, or None for all. If none is unresolved, nothing runs. Groups have a
    fixed size, so no element's answer depends on which others were unresolved.
    """
    elements = len(unresolved)

    def merge(new: Array, old: Array) -> Array:
        return jnp.where(unresolved.reshape(-1, *[1] * (old.ndim - 1)), new, old)

    def all_at_once() -> T:
        return jax.tree.map(merge, redo(None), answer)

    def by_groups() -> T:
        # Their indices in order. The rest of the queue lies past the end, where writes are dropped.
        queue = jnp.where(unresolved, jnp.arange(elements, dtype=jnp.int32), elements)
        queue = jnp.pad(lax.sort(queue, is_stable=False), (0, group), constant_values=elements)

        def is_unfinished(state: tuple[T, Array]) -> Array:
            return queue[state[1]] < elements

        def next_group(state: tuple[T, Array]) -> tuple[T, Array]:
            answer, start = state
            indices = lax.dynamic_slice_in_dim(queue, start, group)
            redone = redo(indices)

            def replace(old: Array, new: Array) -> Array:
                return old.at[indices].set(new, mode="drop")

            return jax.tree.map(replace, answer, redone), start + group

        return while_loop(is_unfinished, next_group, (answer, jnp.int32(0)))[0]

    solve_again = all_at_once if elements <= group else by_groups
    return cond(batch_last.in_any(unresolved), solve_again, answer)
