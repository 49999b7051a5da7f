"""The square root of a covariance and its inverse, whose derivatives never divide by a gap."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpca._autodiff.eigenpairs import hermitian_solve, working_covariance, zero_tangent
from jaxpca._base.batches import from_batch
from jaxpca._base.floats import power_of_two, standard_promotion
from jaxpca._base.numerics import adjoint, divide, matmul, root
from jaxpca._engine.problem import Options, Problem
from jaxpca._engine.run import decompose


class Roots(NamedTuple):
    """Functions of `A = (S + ridge) / unit²`. Their derivatives involve only each other."""

    root: Array  # R = A^(1/2)
    inverse: Array  # W, the pseudoinverse of R
    null: Array  # N, the projector onto the null space


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
@standard_promotion()
def matrix_roots(problem: Problem, ridge: Array, options: Options) -> tuple[Roots, Array, tuple]:
    """The roots, their `unit`, and the eigenpairs from which the derivative rule solves."""
    answer = from_batch(decompose(problem, options))
    unit = jnp.maximum(answer.unit, jnp.where(ridge > 0, power_of_two(root(ridge)), 0))
    roots = root(answer.variances * (answer.unit / unit) ** 2 + ridge / unit / unit)
    vectors = answer.components
    spectra = roots, divide(1, roots), roots == 0
    matrices = (matmul(adjoint(vectors) * values, vectors) for values in spectra)
    return Roots(*matrices), unit, (answer, roots)


@matrix_roots.defjvp
@standard_promotion()
def _jvp(options: Options, primals: tuple, tangents: tuple) -> tuple:
    result = matrix_roots(*primals, options)
    (r, w, null), (unit, (answer, roots)) = result[0], lax.stop_gradient(result[1:])
    vectors = answer.components
    identity = jnp.eye(len(vectors), dtype=vectors.dtype)

    def shifted(problem: Problem, ridge: Array) -> Array:
        covariance = working_covariance(from_batch(problem), answer, options)[0].times(identity)
        return covariance * (answer.unit / unit) ** 2 + ridge / unit / unit * identity

    def between(left: Array, middle: Array, right: Array) -> Array:
        return matmul(matmul(left, middle), right)

    def solve(right: Array) -> Array:
        sums = roots[:, None] + roots
        turned = between(vectors, right, adjoint(vectors)) / jnp.where(sums == 0, 1, sums)
        return between(adjoint(vectors), turned, vectors)

    # R dR + dR R = dA, where the rank is held fixed by leaving out the null block of dA.
    change = jax.jvp(shifted, primals, tangents)[1]
    dr = hermitian_solve(
        lambda z: matmul(r, z) + matmul(z, r) + between(null, z, null),
        change - between(null, change, null),
        solve,
    )
    out, back = between(w, dr, null), between(null, dr, w)
    dw = matmul(w, out) + matmul(back, w) - between(w, dr, w)
    return result, (Roots(dr, dw, -(out + back)), *zero_tangent(result[1:]))
