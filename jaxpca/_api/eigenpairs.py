"""Eigenpairs of Hermitian matrices and operators."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxpca._base.batches import as_batch, from_batch
from jaxpca._base.control import agreed, varying_axes
from jaxpca._base.directions import PROBES, is_lopsided, random_rows
from jaxpca._base.floats import loses_digits, working_dtype
from jaxpca._base.host import is_concrete, is_scipy, on_host
from jaxpca._base.noise import differ, is_asymmetric, product_level, residual_level
from jaxpca._base.numerics import adjoint, hermitian_part
from jaxpca._base.platforms import default_device, platform_of
from jaxpca._base.program import leading_axes, program, program_split_by, spread_rows
from jaxpca._base.results import Eigenpairs
from jaxpca._base.sparse import Sparse, as_sparse, prepared
from jaxpca._data.matrices import OperatorSource, hermitian_source, probe
from jaxpca._data.problem import Hints, Options
from jaxpca._input import arguments as check
from jaxpca._input.containers import is_sparse
from jaxpca._input.device import require_in_range, to_device, upload
from jaxpca._input.functions import Linear
from jaxpca._input.matrices import as_any_matrix, is_scipy_operator
from jaxpca._input.options import as_hints, as_options, as_request
from jaxpca._input.placement import require_room_for_squares
from jaxpca._input.table import Table, rows_in
from jaxpca._model.fitting import flagged, pairs_of
from jaxpca._numpy.eigenpairs import eigenpairs_of
from jaxpca._solvers.lanczos import MAX_STEPS

_RESIDUAL_IN_ROUNDINGS = 8
_NOT_LINEAR = 0.05  # a product that errs by this share is no rounded one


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
    float32, values are within 1e-5 of the largest `|λ|`. The manual's "Accuracy" has finer bounds.

    Parameters
    ----------
    a : (..., d, d) array, sparse matrix, SciPy LinearOperator, or function
        It may be real or complex, and its eigenvalues may have any signs. A dense or sparse matrix
        is symmetrised, and may differ from its adjoint by 1% of its norm. A function `v -> Av` must
        be linear and Hermitian, and work under `jit` and `vmap`. The answer is differentiable in
        whatever the function closes over. A LinearOperator is solved on the host, and so are
        SciPy's sparse matrices and NumPy's float64 if the device is a CPU.
    k : int, optional
        The number of pairs. The default for a dense matrix is all `d`. Anything else needs it, and
        takes the memory of about `10 * k + 20` vectors.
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
        As for `fit_batch`. If a function's products have fewer digits than its vectors, as in
        bfloat16 or TF32, the default `tol` follows their error. An iteration that is given a `tol`
        is held to that alone. On the host, the default `max_steps` is `1000 + 10 * d`.

    Returns
    -------
    Eigenpairs
        The vectors are rows. For a function they are a pytree like `like`, with a leading axis of
        `k`. `info.converged` is false if a JAX array or an operator is visibly not Hermitian, if
        a function is visibly not linear, or if such an array or a product holds NaN or inf.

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
        with jax.ensure_compile_time_eval():  # so that a number stays known under `jit`
            return as_hints(shape, k, options, init, key, tol, names=names)

    if callable(a) and not is_scipy_operator(a):
        if k is None or like is None:
            raise TypeError(
                "A function needs k, and also like=, an array or a pytree with the shape of its "
                "vectors. An example is eigenpairs(hvp, 5, like=params)."
            )
        function, arrays = Linear.of(a, like)
        hints, options = checked((function.size, function.size), None)
        if not _iterates(function.size, options):  # a matrix that is formed must have no padding
            function = dataclasses.replace(function, shards=1)
        start = None if init is None else function.start_from(rows_in(init), like, options.k)
        examples, structure = jax.tree.flatten(like)
        examples = [leaf if isinstance(leaf, Array) else None for leaf in examples]
        solve = _program_of(function)
        found, leaves = solve(arrays, examples, start, hints, options=options, sign=sign)
        return dataclasses.replace(found, vectors=jax.tree.unflatten(structure, leaves))
    if like is not None and not is_scipy_operator(a):
        raise TypeError(f"like= is for a function, but a is of type {type(a).__name__}.")
    is_implicit = is_sparse(a) or is_scipy_operator(a)
    if k is None and is_implicit:
        raise TypeError(
            "A sparse matrix or an operator needs k, as all of its eigenvectors would be a dense "
            "matrix. To get those, pass k=a.shape[0]."
        )
    options = options._replace(by_entries=True)
    a, names = as_any_matrix("a", a)
    hints, options = checked(a.shape, init, names)
    if is_implicit and not _iterates(d := a.shape[-1], options):
        advice = "Lower k, and use the solver 'auto' or 'topk'."
        require_room_for_squares(d, np.dtype("float32"), f"The dense {d}×{d} arrays", advice)
    if _stays_on_host(a, hints, options):
        return jax.device_put(_solve_on_host(a, hints, options, sign))
    if is_sparse(a):
        rows, _ = to_device(Table(a), center=False)
        return _solve_sparse(rows.x, hints, options=options, sign=sign)
    return _solve_dense(upload("a", a) if on_host(a) else a, hints, options=options, sign=sign)


def _iterates(d: int, options: Options) -> bool:
    """Or else the iteration would span a small space, with more products than it has dimensions."""
    return options.solver in ("auto", "topk") and d > 4 * options.k + 32


def _stays_on_host(a: Any, hints: Hints, options: Options) -> bool:
    is_known = all(map(is_concrete, jax.tree.leaves(hints)))
    if is_scipy_operator(a):
        if not is_known:
            raise TypeError("A LinearOperator is solved on the host, so no option may be traced.")
        return True
    if not is_known or platform_of(default_device().platform) != "cpu":
        return False
    has_more_digits = on_host(a) and loses_digits(a.dtype) and options.solver == "auto"
    return options.implementation == "auto" and (is_scipy(a) or has_more_digits)


def _solve_on_host(a: Any, hints: Hints, options: Options, sign: int) -> Eigenpairs:
    d, own = a.shape[-1], a.dtype
    if is_scipy_operator(a):  # which may state no dtype, or a real one for complex products
        own = np.asarray(a.matvec(np.ones(d, own))).dtype
    elif loses_digits(own):
        require_in_range("a", a)
    with jax.ensure_compile_time_eval():
        request = as_request(hints, options, working_dtype(own))
    effort = request.effort._replace(
        tol=residual_level(float) if hints.tol is None else request.effort.tol,
        max_steps=options.max_steps or MAX_STEPS + 10 * d,
        by_magnitude=options.by_magnitude,
        start=request.init if options.solver == "topk" else None,
    )
    return eigenpairs_of(a, own, sign, request._replace(effort=effort), _iterates(d, options))


@program_split_by(lambda a, *_: leading_axes(a, a.ndim - 2))
def _solve_dense(a: Array, hints: Hints, *, options: Options, sign: int) -> Eigenpairs:
    a = spread_rows(a.astype(working_dtype(a.dtype)))
    found = pairs_of(hermitian_source(sign * hermitian_part(a)), hints, options, sign)
    return flagged(from_batch(found, a.shape[:-2]), is_lopsided(a))


def _solve_operator(
    multiply: Partial,
    zeros: Array,
    support: Array | None,
    hints: Hints,
    options: Options,
    sign: int,
) -> Eigenpairs:
    size, rounding, bend = probe(multiply, zeros)
    tol = residual_level(zeros.dtype) if hints.tol is None else hints.tol
    is_bent = bend > jnp.maximum(tol, rounding / 4)
    if hints.tol is None and not options.by_entries:  # no residual falls below the rounding
        coarse = jnp.minimum(_RESIDUAL_IN_ROUNDINGS * rounding, product_level(jnp.bfloat16))
        tol = jnp.where((rounding > tol) & (rounding < _NOT_LINEAR), coarse, tol)
        hints = hints._replace(tol=tol)
    if _iterates(len(zeros), options):
        multiply = multiply if sign > 0 else Partial(lambda times, rows: -times(rows), multiply)
        operator = as_batch(OperatorSource(multiply, zeros, size, support))
        return flagged(from_batch(pairs_of(operator, hints, options, sign)), is_bent)
    matrix = multiply(jnp.eye(len(zeros), dtype=zeros.dtype)).T
    source = hermitian_source(sign * hermitian_part(matrix))
    found = from_batch(pairs_of(source, hints, options, sign))
    difference, peak = abs(matrix - adjoint(matrix)).max(), abs(matrix).max()
    return flagged(found, is_bent | is_asymmetric(difference, peak, tol))


def _sparse_product(a: Sparse, rows: Array) -> Array:
    """With the Hermitian part of `a`."""
    return (a.by_row.times(rows.T).T + adjoint(a.by_column.times(adjoint(rows)))) / 2


@program
def _solve_sparse(a: Any, hints: Hints, *, options: Options, sign: int) -> Eigenpairs:
    a = prepared(as_sparse(a), None)[0]
    zeros = jnp.zeros(len(a), a.dtype)
    found = _solve_operator(Partial(_sparse_product, a), zeros, None, hints, options, sign)
    # Products with random vectors have about the lengths of the matrices' Frobenius norms.
    columns = random_rows(jnp.uint32(0), 0, (PROBES, len(a)), a.dtype).T
    images, of_adjoint = a.by_row.times(columns), a.by_column.times(columns).conj()
    return flagged(found, differ(images, of_adjoint))


@functools.lru_cache(maxsize=8)  # a program that is dropped frees what was compiled for it
def _program_of(function: Linear) -> Callable[..., Any]:
    @program_split_by(lambda *_: (jax.P(), function.specs))
    def solve(
        arrays: list, like: list, start: list | None, hints: Hints, *, options: Options, sign: int
    ) -> tuple:
        hints = hints if start is None else hints._replace(init=function.rows_of(start))
        support = function.support(like)
        zeros, multiply = jnp.zeros_like(support), Partial(function, arrays, like)
        padding = support if function.shards > 1 else None
        found = _solve_operator(multiply, zeros, padding, hints, options, sign)
        found = agreed(found, varying_axes(function.types))
        return dataclasses.replace(found, vectors=None), function.leaves_of(found.vectors, like)

    return solve
