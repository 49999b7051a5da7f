"""Smooth functions of the covariance, whose derivatives never divide by a gap inside them."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxpca import _arguments as check
from jaxpca._core import Start, as_options, as_question, pose
from jaxpca._decompose import decompose
from jaxpca._derivatives import eigenpairs, hermitian_solve, local_operator, zero_tangent
from jaxpca._inputs import as_rows
from jaxpca._numerics import (
    adjoint,
    divide,
    hermitian_part,
    matmul,
    power_of_two,
    real_dtype,
    root,
    standard_promotion,
)
from jaxpca._problem import Decomposition, Options, Problem, Rows
from jaxpca._sharding import automatic
from jaxpca._stacks import from_stack


@functools.partial(jax.jit, static_argnames="options")
@standard_promotion
def _projector(rows: Rows, start: Start, options: Options) -> Array:
    def run(rows: Rows, start: Start) -> Array:
        answer = from_stack(eigenpairs(pose(rows, start, options), options))
        # There is no `info` here to say that a solver ran out of steps.
        components = jnp.where(answer.converged, answer.components, jnp.nan)
        return matmul(components.T, components.conj())

    return automatic(run, PartitionSpec(), rows, start)


def projector(
    x: Any,
    /,
    n_components: int,
    *,
    solver: str = "auto",
    center: bool = True,
    scale: bool = False,
    weights: Any = None,
    ddof: float = 1,
    init: Any = None,
    key: Array | None = None,
    tol: float | Array | None = None,
    max_steps: int | None = None,
) -> Array:
    """The orthogonal projector onto the principal subspace.

    Its derivative stays accurate through exact and near ties among the kept components.

    Parameters
    ----------
    x : (n, d) array
    n_components, solver, center, scale, weights, ddof, init, key, tol, max_steps
        As for `fit`.

    Returns
    -------
    (d, d) array
        All NaN where `fit` would report `info.converged` false.

    Examples
    --------
    >>> round(float(jnp.trace(jaxpca.projector(x, 2))), 3)
    2.0
    """
    options = as_options(solver, center, scale, ddof, max_steps)._replace(rotate=False)
    rows = as_rows(x, weights, options.ddof)
    return _projector(rows, *as_question(rows.x.shape, n_components, options, init, key, tol))


class Roots(NamedTuple):
    """Functions of `A = (S + ridge) / unit²`. Their derivatives involve only each other."""

    root: Array  # R = A^(1/2)
    inverse: Array  # W, the pseudoinverse of R
    null: Array  # N, the projector onto the null space


class Eigenbasis(NamedTuple):
    answer: Decomposition
    roots: Array  # the eigenvalues of R
    unit: Array


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
@standard_promotion
def _roots(problem: Problem, ridge: Array, options: Options) -> tuple[Roots, Eigenbasis]:
    answer = from_stack(decompose(problem, options))
    unit = jnp.maximum(answer.unit, jnp.where(ridge > 0, power_of_two(root(ridge)), 0))
    roots = root(answer.variances * (answer.unit / unit) ** 2 + ridge / unit / unit)
    vectors = answer.components
    matrices = (
        matmul(adjoint(vectors) * values, vectors)
        for values in (roots, divide(1, roots), roots == 0)
    )
    return Roots(*matrices), Eigenbasis(answer, roots, unit)


@_roots.defjvp
@standard_promotion
def _roots_jvp(options: Options, primals: tuple, tangents: tuple) -> tuple:
    (r, w, null), basis = result = _roots(*primals, options)
    answer, roots, unit = lax.stop_gradient(basis)
    vectors = answer.components
    identity = jnp.eye(len(vectors), dtype=vectors.dtype)

    def shifted(problem_source: Rows, ridge: Array) -> Array:
        covariance = local_operator(answer, options)(from_stack(problem_source)).apply(identity)
        return covariance * (answer.unit / unit) ** 2 + ridge / unit / unit * identity

    def between(left: Array, middle: Array, right: Array) -> Array:
        return matmul(matmul(left, middle), right)

    def solve(right: Array) -> Array:
        sums = roots[:, None] + roots
        turned = between(vectors, right, adjoint(vectors)) / jnp.where(sums == 0, 1, sums)
        return between(adjoint(vectors), turned, vectors)

    # R dR + dR R = dA, where the rank is held fixed by leaving out the null block of dA.
    change = jax.jvp(shifted, (primals[0].source, primals[1]), (tangents[0].source, tangents[1]))[1]
    dr = hermitian_solve(
        lambda z: matmul(r, z) + matmul(z, r) + between(null, z, null),
        change - between(null, change, null),
        solve,
    )
    out, back = between(w, dr, null), between(null, dr, w)
    dw = matmul(w, out) + matmul(back, w) - between(w, dr, w)
    return result, (Roots(dr, dw, -(out + back)), zero_tangent(basis))


@functools.partial(jax.jit, static_argnames="options")
@standard_promotion
def _whitening_matrix(rows: Rows, ridge: Array, options: Options) -> Array:
    def run(rows: Rows, ridge: Array) -> Array:
        n, d = rows.x.shape
        if n < d:  # all d directions are needed, and rows of weight 0 make room for them
            weights = jnp.ones(n, bool) if rows.weights is None else rows.weights
            rows = Rows(jnp.pad(rows.x, ((0, d - n), (0, 0))), jnp.pad(weights, (0, d - n)))
        ridge = jnp.asarray(ridge, real_dtype(rows.dtype))
        ridge = jnp.where(ridge >= 0, ridge, jnp.nan)
        roots, basis = _roots(pose(rows, Start(), options), ridge, options)
        return hermitian_part(roots.inverse).conj() / basis.unit

    return automatic(run, PartitionSpec(), rows, ridge)


def whitening_matrix(
    x: Any,
    /,
    *,
    ridge: float | Array = 0.0,
    solver: str = "auto",
    center: bool = True,
    scale: bool = False,
    weights: Any = None,
    ddof: float = 1,
) -> Array:
    """The ZCA whitening matrix `W = (C + ridge·I)^(-1/2)`. `center(x) @ W.T` is white.

    Its derivative stays accurate through exact and near ties, as in data that is already white.

    Parameters
    ----------
    x : (n, d) array
    ridge : float
        Added to every variance. With 0, null directions map to zero.
    solver, center, scale, weights, ddof
        As for `fit`. With `scale=True`, `C` is the correlation matrix, and `W` applies to
        standardised data.

    Returns
    -------
    (d, d) array

    Examples
    --------
    >>> white = jaxpca.center(x) @ jaxpca.whitening_matrix(x)
    >>> np.allclose(jaxpca.covariance(white), np.eye(4), atol=1e-2)
    True
    """
    options = as_options(solver, center, scale, ddof, None)
    rows = as_rows(x, weights, options.ddof)
    ridge = check.number("ridge", 0.0 if ridge is None else ridge)
    return _whitening_matrix(rows, ridge, options._replace(k=rows.x.shape[1]))
