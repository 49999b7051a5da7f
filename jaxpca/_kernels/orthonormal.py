"""Orthonormal rows by Cholesky, which is all matrix products and batches on every platform."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxpca._base.control import while_loop
from jaxpca._base.floats import epsilon
from jaxpca._base.numerics import abs2, adjoint, diagonal, divide, matmul

# Two passes are the rule, and a third follows a breakdown. This only bounds the time of a fault.
_MAX_PASSES = 6


class Orthonormal(NamedTuple):
    rows: Array  # (m, d): the first j span what the first j given rows span
    lengths: Array  # (m,): of each given row's part outside the earlier ones
    exact: Array  # (): if false, the rows are only nearer to orthonormal than they were


def cholesky_qr(rows: Array) -> Orthonormal:
    """One pass, which is enough for rows that are within about 30° of orthogonal."""
    identity = jnp.eye(len(rows), dtype=rows.dtype)
    gram = matmul(rows, adjoint(rows))
    sizes = jnp.sqrt(diagonal(gram))
    inverse = divide(1, sizes)
    cosines = gram * inverse[:, None] * inverse
    exact = abs2(cosines - identity).sum() < 0.25
    # The shift lets dependent rows through.
    shift = jnp.where(exact, 0, 4 * len(rows) * epsilon(rows.dtype))
    factor = lax.linalg.cholesky(cosines + shift * identity, symmetrize_input=False)
    turn = lax.linalg.triangular_solve(factor, identity, left_side=True, lower=True) * inverse
    return Orthonormal(matmul(turn, rows), diagonal(factor) * sizes, exact)


def outside(rows: Array, basis: Array) -> Array:
    """`rows` without their parts along the orthonormal rows of `basis`."""
    return rows - matmul(matmul(rows, adjoint(basis)), basis)


def orthonormalise(rows: Array, basis: Array) -> Array:
    """Orthonormal rows that span what `rows`, of about unit length, add to those of `basis`."""

    def polish(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        rows, _, passes = state
        rows, lengths, exact = cholesky_qr(outside(rows, basis))
        # A row that lost most of its length is left with rounding errors along the basis.
        return rows, exact & (lengths > 0.5).all(), passes + 1

    start = rows, jnp.bool(False), jnp.int32(0)
    return while_loop(lambda state: ~state[1] & (state[2] < _MAX_PASSES), polish, start)[0]
