"""The programs for the eigenpairs of functions and of sparse matrices."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from jaxpca._base.batches import as_batch, from_batch, split_axes
from jaxpca._base.floats import epsilon
from jaxpca._base.noise import is_asymmetric, residual_level
from jaxpca._base.numerics import adjoint, hermitian_part
from jaxpca._base.program import program, program_split_by
from jaxpca._base.results import Eigenpairs
from jaxpca._base.sparse import Sparse, as_sparse, prepared
from jaxpca._data.operator import OperatorSource
from jaxpca._engine.problem import Options
from jaxpca._impl.given import hermitian_source, pairs_of
from jaxpca._impl.options import Hints
from jaxpca._input.functions import Linear


def _negated(multiply: Partial, rows: Array) -> Array:
    return -multiply(rows)


def _solve(
    multiply: Partial, zeros: Array, hints: Hints, options: Options, sign: int
) -> Eigenpairs:
    # An iteration would span a small space, and take more products than it has dimensions.
    if options.solver in ("auto", "topk") and len(zeros) > 4 * options.k + 32:
        multiply = multiply if sign > 0 else Partial(_negated, multiply)
        operator = as_batch(OperatorSource(multiply, zeros))
        return from_batch(pairs_of(operator, hints, options, sign))
    matrix = multiply(jnp.eye(len(zeros), dtype=zeros.dtype)).T
    source = hermitian_source(sign * hermitian_part(matrix))
    found = from_batch(pairs_of(source, hints, options, sign))
    tol = residual_level(zeros.dtype) if hints.tol is None else hints.tol
    is_skewed = is_asymmetric(abs(matrix - adjoint(matrix)).max(), abs(matrix).max(), tol)
    info = dataclasses.replace(found.info, converged=found.info.converged & ~is_skewed)
    return dataclasses.replace(found, info=info)


def _sparse_product(a: Sparse, rows: Array) -> Array:
    """With the Hermitian part of `a`."""
    return (a.by_row.times(rows.T).T + adjoint(a.by_column.times(adjoint(rows)))) / 2


@program
def solve_sparse(a: Any, hints: Hints, *, options: Options, sign: int) -> Eigenpairs:
    a = prepared(as_sparse(a), None)[0]
    return _solve(Partial(_sparse_product, a), jnp.zeros(len(a), a.dtype), hints, options, sign)


def _sharded_like(vectors: Array, example: Array | None) -> Array:
    """Under automatic partitioning, only the compiler knows how the example is split."""
    if example is None or not split_axes(example):
        return vectors
    # It splits the operands of an elementwise operation alike, if they have the same shape.
    never = lax.optimization_barrier(jnp.array(False))
    return lax.map(lambda vector: jnp.where(never, example.astype(vector.dtype), vector), vectors)


@functools.lru_cache(maxsize=8)  # a program that is dropped frees what was compiled for it
def _program_of(function: Linear) -> Callable[..., Any]:
    @program_split_by(lambda *_: (jax.P(), function.specs))
    def solve(arrays: list, like: list, hints: Hints, *, options: Options, sign: int) -> tuple:
        if hints.tol is None and function.rounding > epsilon(function.dtype):
            # No residual falls below the rounding of the products.
            tol = max(2 * function.rounding, residual_level(np.float32))
            hints = hints._replace(tol=jnp.asarray(tol))
        zeros = jnp.zeros(function.size, function.dtype)
        found = _solve(Partial(function, arrays), zeros, hints, options, sign)
        leaves = map(_sharded_like, function.leaves_of(found.vectors), lax.stop_gradient(like))
        return dataclasses.replace(found, vectors=None), list(leaves)

    return solve


def solve_function(
    function: Linear, arrays: list, like: Any, hints: Hints, options: Options, sign: int
) -> Eigenpairs:
    examples, structure = jax.tree.flatten(like)
    examples = [a if isinstance(a, Array) else None for a in examples]
    found, leaves = _program_of(function)(arrays, examples, hints, options=options, sign=sign)
    return dataclasses.replace(found, vectors=jax.tree.unflatten(structure, leaves))
