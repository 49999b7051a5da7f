"""The body as plain JAX, vectorised across the batch and arranged so that XLA makes few kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpca._base import batch_last
from jaxpca._base.batches import batch_size
from jaxpca._base.control import traced_once, vary_like, while_loop
from jaxpca._base.platforms import is_for_a_cpu
from jaxpca._data.blocks import Rows
from jaxpca._fused import body
from jaxpca._fused.backend import Backend, Reduction, Row, Vector, combined
from jaxpca._fused.body import Covariance

T = TypeVar("T")
U = TypeVar("U")

MAX_COLUMNS = 4  # with more, XLA splits a sweep into many kernels
# By the number of columns. These leave under one element in 10,000 unsettled, for the fallback.
_SWEEPS = {1: 0, 2: 1, 3: 4, 4: 4}


def _twice(tree: T) -> T:
    return jax.tree.map(lambda a: lax.broadcast(a, (2,)), tree)


def _either_copy(tree: T) -> T:
    """Of arrays that hold each batch element twice, all in one kernel.

    XLA's CPU compiler gives each result a kernel of its own, which computes all that it shares
    with the others again. Only a reduction may have several results, so this is written as one.
    LLVM then sees that the copies are equal, and computes one.
    """
    leaves, structure = jax.tree.flatten(tree)
    operands = vary_like([jnp.ones(leaves[0].shape, bool), *leaves], leaves)
    starts = vary_like([np.zeros((), a.dtype) for a in operands], leaves)

    def last(a: Vector, b: Vector) -> Vector:
        return [lax.select(b[0], new, old) for old, new in zip(a, b, strict=True)]

    return jax.tree.unflatten(structure, lax.reduce(operands, starts, last, (0,))[1:])


class Plain(Backend):
    def __init__(self, d: int = 0, rows: Sequence[Row] = ()) -> None:
        """A fused fit gives its `d`, and the `rows` that it is to read."""
        self.on_cpu, self.weighted = is_for_a_cpu(), bool(rows) and rows[0][1] is not None
        self.sweeps = _SWEEPS.get(d)
        self.rows = self.readable(rows)

    def readable(self, values: T) -> T:
        """As a stage that is fused must find them."""
        return _twice(values) if self.on_cpu else values

    def fold(self, term: Callable[[Vector, Any], Vector], reductions: list[Reduction]) -> Vector:
        return combined(reductions, (term(*row) for row in self.rows))

    def until(self, going: Callable[[T], Array], step: Callable[[T], T], state: T) -> T:
        kernel = functools.partial(self.fuse, step)
        if self.sweeps is None:
            return while_loop(lambda state: batch_last.in_any(going(state)), kernel, state)
        # A loop would copy every value in each turn, and on a GPU all sweeps fit in one kernel.
        return self.repeat(self.sweeps, traced_once(kernel) if self.on_cpu else step, state)

    def once(self, value: Array) -> Array:
        return -batch_last.once(-value)  # the sign is the division's one user

    def fuse(self, stage: Callable[[T], U], values: T) -> U:
        if self.on_cpu:
            return _either_copy(stage(_twice(values)))
        # Left alone, XLA would cut the kernel where far more values have to be stored.
        return lax.optimization_barrier(stage(values))


def run_on_rows(task: body.Task, rows: Rows) -> body.Answer:
    """With the elements first."""
    elements, (n, d) = batch_size(rows), rows.x.shape[1:]

    def entries(a: Array) -> Vector:
        flat = jnp.broadcast_to(a.astype(rows.dtype).reshape(len(a), -1), (elements, a[0].size))
        return list(jnp.unstack(flat, axis=1))

    x = entries(rows.x)
    weights = [None] * n if rows.weights is None else entries(rows.weights)
    unrolled = [(x[i * d : (i + 1) * d], weight) for i, weight in enumerate(weights)]
    return _stacked(task, body.solve_rows(Plain(d, unrolled), task))


def run_on_given(task: body.Task, moments: Covariance) -> body.Answer:
    backend = Plain(task.d)
    return _stacked(task, body.solve_covariance(backend, task, lambda: backend.readable(moments)))


def _stacked(task: body.Task, answer: body.Answer) -> body.Answer:
    def stacked(like: jax.ShapeDtypeStruct, field: Vector) -> Array:
        return jnp.stack(field, 1).reshape(-1, *like.shape)

    return jax.tree.map(stacked, task.like, answer)
