"""Eigenpairs of Hermitian matrices and operators."""

from typing import Any

from jax import Array

from jaxpca._base.host import on_host
from jaxpca._base.results import Eigenpairs
from jaxpca._engine.problem import Options
from jaxpca._impl.given import solve_hermitian
from jaxpca._impl.operators import solve_function, solve_sparse
from jaxpca._impl.options import Hints, as_hints, as_options
from jaxpca._input import arguments as check
from jaxpca._input.containers import is_sparse
from jaxpca._input.device import upload
from jaxpca._input.directions import rows_in
from jaxpca._input.functions import Linear, from_scipy_operator, is_scipy_operator
from jaxpca._input.matrices import as_matrices, as_sparse_matrix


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
        Each vector points the way that its counterpart here does. With `solver="topk"`, or with a
        dense matrix, it is also a warm start.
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
        return solve_function(function, arrays, like, hints, options, sign)
    if like is not None:
        raise TypeError(f"like= is for a function, but a is of type {type(a).__name__}.")
    if is_sparse(a):
        matrix = as_sparse_matrix("a", a)
        hints, options = checked(a.shape, init)
        return solve_sparse(matrix, hints, options=options, sign=sign)
    a, names = as_matrices("a", a)
    hints, options = checked(a.shape, init, names)
    return solve_hermitian(upload("a", a) if on_host(a) else a, hints, options=options, sign=sign)
