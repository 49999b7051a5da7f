"""Eigenpairs of Hermitian matrices and operators."""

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
from jaxpca._base.floats import epsilon, working_dtype
from jaxpca._base.host import on_host
from jaxpca._base.noise import is_asymmetric, residual_level
from jaxpca._base.numerics import adjoint, hermitian_part
from jaxpca._base.program import leading_axes, program, program_split_by
from jaxpca._base.results import Eigenpairs
from jaxpca._base.sparse import Sparse, as_sparse, prepared
from jaxpca._data.covariance import hermitian_source
from jaxpca._data.operator import OperatorSource
from jaxpca._engine.problem import Hints, Options
from jaxpca._input import arguments as check
from jaxpca._input.containers import is_sparse
from jaxpca._input.device import upload
from jaxpca._input.directions import rows_in
from jaxpca._input.functions import Linear, from_scipy_operator, is_scipy_operator
from jaxpca._input.matrices import as_matrices, as_sparse_matrix
from jaxpca._input.options import as_hints, as_options
from jaxpca._model.fitting import pairs_of


def eigenpairs(
    a: Any,
    /,
    k: int | None = None,
    *,
    which: str = "largest",
    like: Any = None,
    solver: str = "auto",
    init: Any = None,
    key: Array | None = None,
    tol: float | Array | None = None,
    max_steps: int | None = None,
    implementation: str = "auto",
) -> Eigenpairs:
    """Find eigenvalues and eigenvectors of Hermitian matrices, or of a function such as a Hessian.

    Unlike JAX's `eigh`, it is quick on large batches and its derivatives are finite at ties. In
    float32, values are within 1e-5 and residuals within 2e-5 of the largest `|λ|`.

    Parameters
    ----------
    a : (..., d, d) array, sparse matrix, SciPy LinearOperator, or function
        It may be real or complex, and its eigenvalues may have any signs. A dense or sparse matrix
        is symmetrised, so both triangles must be filled. A function `v -> Av` must be linear and
        Hermitian, and work under `jit` and `vmap`. The answer is differentiable in whatever the
        function closes over. A LinearOperator is called on the host, and has no derivatives.
    k : int, optional
        The number of pairs. The default for a matrix is all `d`. A function or a LinearOperator
        needs it, and takes the memory of about `10 * k + 20` vectors.
    which : {"largest", "smallest", "magnitude"}
        The largest values come falling, and the smallest rising. "magnitude" gives those of
        largest `|λ|`, by falling `|λ|`.
    like : array or pytree of arrays, optional
        A function needs this example of `v`, such as a model's parameters. Only its shapes, dtypes
        and shardings are read.
    solver : {"auto", "eigh", "svd", "jacobi", "topk"}
        Here "svd" is the same as "eigh". For all but a dense matrix, "auto" is "topk", and the
        direct solvers first form the dense matrix.
    init : Eigenpairs, or its vectors, optional
        Each vector points the way that its counterpart here does. With `solver="topk"`, it is
        also a warm start.
    key, tol, max_steps, implementation
        As for `fit_batch`. If a function computes in fewer than 32 bits, the default `tol` is
        twice the machine epsilon of its dtype.

    Returns
    -------
    Eigenpairs
        The vectors are rows. For a function they are a pytree like `like`, with a leading axis of
        `k`. `info.converged` is false if a function is visibly not Hermitian, or if a JAX array
        or a product holds NaN or inf.

    Examples
    --------
    >>> values = jaxpca.eigenpairs([[1.0, 2.0], [2.0, 1.0]], which="smallest").values
    >>> [round(value, 3) for value in values.tolist()]
    [-1.0, 3.0]
    >>> found = jaxpca.eigenpairs(lambda v: jnp.arange(100.0) * v, 2, like=jnp.zeros(100))
    >>> [round(value) for value in found.values.tolist()], found.vectors.shape
    ([99, 98], (2, 100))
    """
    check.choice("which", which, ("largest", "smallest", "magnitude"))
    check.choice("solver", solver, check.EIGENSOLVERS)
    options = as_options(solver, True, False, 0, max_steps, implementation)
    options = options._replace(by_magnitude=which == "magnitude")
    sign = -1 if which == "smallest" else 1

    def checked(shape: tuple[int, ...], init: Any, names: Any = None) -> tuple[Hints, Options]:
        if k is not None and check.integer("k", k, 1) > shape[-1]:
            raise ValueError(f"k must be at most d = {shape[-1]}, got {k}.")
        return as_hints(shape, k, options, init, key, tol, names=names)

    if is_scipy_operator(a):
        a, like = from_scipy_operator(a)
    if callable(a):
        if k is None or like is None:
            raise TypeError(
                "An operator needs k, and a function also needs like=, an array or a pytree with "
                "the shape of its vectors. An example is eigenpairs(hvp, 5, like=params)."
            )
        function, arrays = Linear.of(a, like)
        if init is not None:
            init = function.as_rows("init", rows_in(init), like, check.integer("k", k, 1))
        hints, options = checked((function.size, function.size), init)
        examples, structure = jax.tree.flatten(like)
        examples = [leaf if isinstance(leaf, Array) else None for leaf in examples]
        found, leaves = _program_of(function)(arrays, examples, hints, options=options, sign=sign)
        return dataclasses.replace(found, vectors=jax.tree.unflatten(structure, leaves))
    if like is not None:
        raise TypeError(f"like= is for a function, but a is of type {type(a).__name__}.")
    if is_sparse(a):
        matrix = as_sparse_matrix("a", a)
        hints, options = checked(a.shape, init)
        return _solve_sparse(matrix, hints, options=options, sign=sign)
    a, names = as_matrices("a", a)
    hints, options = checked(a.shape, init, names)
    return _solve_dense(upload("a", a) if on_host(a) else a, hints, options=options, sign=sign)


@program_split_by(lambda a, *_: leading_axes(a, a.ndim - 2))
def _solve_dense(a: Array, hints: Hints, *, options: Options, sign: int) -> Eigenpairs:
    source = hermitian_source(sign * hermitian_part(a.astype(working_dtype(a.dtype))))
    return from_batch(pairs_of(source, hints, options, sign), a.shape[:-2])


def _negated(multiply: Partial, rows: Array) -> Array:
    return -multiply(rows)


def _solve_operator(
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
def _solve_sparse(a: Any, hints: Hints, *, options: Options, sign: int) -> Eigenpairs:
    a = prepared(as_sparse(a), None)[0]
    return _solve_operator(
        Partial(_sparse_product, a), jnp.zeros(len(a), a.dtype), hints, options, sign
    )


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
        found = _solve_operator(Partial(function, arrays), zeros, hints, options, sign)
        leaves = map(_sharded_like, function.leaves_of(found.vectors), lax.stop_gradient(like))
        return dataclasses.replace(found, vectors=None), list(leaves)

    return solve
