"""The derivative of an iteration's limit, which does not depend on the way there."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpca._base.control import while_loop
from jaxpca._base.floats import standard_promotion
from jaxpca._base.numerics import abs2

T = TypeVar("T")


def _size(tree: Any) -> Array:
    return jnp.sqrt(sum(abs2(a).sum() for a in jax.tree.leaves(tree)))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def as_fixed_point(
    step: Callable[[Any, T], T], data: Any, limit: T, tol: Array, max_steps: Array
) -> T:
    """`limit`, differentiated in `data` as the solution of `step(data, x) = x`."""
    return limit


@as_fixed_point.defjvp
@standard_promotion()
def _jvp(step: Callable[[Any, T], T], primals: tuple, tangents: tuple) -> tuple[T, T]:
    """The linear equation is solved by the same iteration, so it converges as fast as that did."""
    data, _, tol, max_steps = primals
    limit = as_fixed_point(step, *primals)

    def iterate(times: Callable[[T], T], right: T) -> T:
        largest = jnp.stack([abs(a).max() for a in jax.tree.leaves(right)]).max()
        unit = jnp.where(largest > 0, largest, 1)
        right = jax.tree.map(lambda a: a / unit, right)

        def advance(state: tuple[T, Array, Array]) -> tuple[T, Array, Array]:
            left = jax.tree.map(jnp.subtract, right, times(state[0]))
            return jax.tree.map(jnp.add, state[0], left), _size(left), state[2] + 1

        def unfinished(state: tuple[T, Array, Array]) -> Array:
            return (state[1] > tol * _size(state[0])) & (state[2] < max_steps)

        found = while_loop(unfinished, advance, (right, _size(right), jnp.int32(0)))[0]
        return jax.tree.map(lambda a: a * unit, found)

    def left_side(change: T) -> T:
        stepped = jax.jvp(functools.partial(step, data), (limit,), (change,))[1]
        return jax.tree.map(jnp.subtract, change, stepped)

    pushed = jax.jvp(lambda data: step(data, limit), (data,), tangents[:1])[1]
    return limit, lax.custom_linear_solve(left_side, pushed, iterate, iterate)
