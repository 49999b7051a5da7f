"""The one handover from the fast stage to the careful one."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpca._base.control import cond, while_loop

T = TypeVar("T")


def repair(redo: Callable[[Array | None], T], answer: T, suspect: Array, group: int) -> T:
    """Replace the suspect lanes of `answer` by those of `redo`, `group` members at a time.

    `redo` gets the members' indices, or None for all. With no suspect nothing runs, and no
    member's answer depends on which others were suspect.
    """
    members = len(suspect)
    answer = jax.tree.map(lambda a: jnp.broadcast_to(a, (*a.shape[:-1], members)), answer)

    def all_at_once() -> T:
        better = redo(None)
        if members == 1:
            return better
        return jax.tree.map(lambda new, old: jnp.where(suspect, new, old), better, answer)

    def next_group(state: tuple[T, Array]) -> tuple[T, Array]:
        marks, chosen = lax.top_k(state[1], group)
        places = jnp.where(marks > 0, chosen, members)  # those that fill up the group are dropped
        done = redo(chosen), 0
        return jax.tree.map(lambda old, new: old.at[..., places].set(new, mode="drop"), state, done)

    if members <= group:
        return cond(suspect.any(), all_at_once, answer)
    start = answer, suspect.astype(jnp.float32)
    return while_loop(lambda state: state[1].any(), next_group, start)[0]
