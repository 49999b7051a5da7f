"""Eigenpairs from the SVD of a factor, which keeps small variances accurate in mixed units."""

import jax.numpy as jnp
from jax import Array, lax

from jaxpca import _lanes as lanes
from jaxpca._control import redo_where
from jaxpca._numerics import abs2, adjoint, diagonal, divide, epsilon, matmul, root

# Divide and conquer is accurate to a few roundings of the largest singular value, which is 0.1%
# of one that is this many roundings large.
_RESOLVED = 4096
# Columns this much smaller than the largest are graded, and QR iteration resolves them better.
_GRADED = 1e-2


def _svd(factor: Array, method: str) -> tuple[Array, Array, Array]:
    algorithm = lax.linalg.SvdAlgorithm.QR if method == "qr" else None
    left, singular, right = lax.linalg.svd(factor, full_matrices=False, algorithm=algorithm)
    return left, singular, right


def graded_svd(factor: Array, needed: Array | int, method: str) -> tuple[Array, Array]:
    """All eigenpairs of `FᴴF` for square factors `(members, d, d)`, in lanes and falling order.

    With the columns in falling order of size, the triangular factor is graded from its top left
    corner, and its small singular values survive the reduction to bidiagonal form. The first
    `needed` of them are to be accurate relative to themselves.
    """
    sizes = abs2(factor).sum(-2)
    order = jnp.argsort(-sizes, axis=-1)[:, None]
    triangle = jnp.linalg.qr(jnp.take_along_axis(factor, order, axis=-1), mode="r")
    singular, rows = lanes.to_lanes(_svd(triangle, method)[1:])
    if method == "adaptive":
        wanted = jnp.arange(len(singular))[:, None] < needed
        blurred = wanted & (singular < _RESOLVED * epsilon(factor.dtype) * singular[0])
        graded = (sizes > 0) & (sizes < _GRADED**2 * sizes.max(-1, keepdims=True))
        singular, rows = redo_where(
            blurred.any(0) & graded.any(-1),
            lambda: lanes.to_lanes(_svd(triangle, "qr")[1:]),
            (singular, rows),
        )
    return singular**2, jnp.take_along_axis(rows, lanes.to_lanes(jnp.argsort(order)), axis=1)


def wide_svd(y: Array, k: int, method: str) -> tuple[Array, Array, Array, Array]:
    """For `(members, n, d)`, `d > n`: `Y Yᴴ`, its eigenpairs, and `k` eigenvectors of `YᴴY`."""
    span, triangle = jnp.linalg.qr(adjoint(y))
    left, singular, right = _svd(adjoint(triangle), method)
    gram = matmul(adjoint(triangle), triangle)
    return lanes.to_lanes((gram, singular**2, adjoint(left), matmul(right[:, :k], adjoint(span))))


def factorise(matrix: Array, noise: float) -> tuple[Array, Array]:
    """Factors with `FᴴF = S` for covariances `(members, d, d)`, and their ranks.

    Cholesky would fail on singular input. The eigenvectors of the correlation matrix, where all
    columns are of one size, cannot, and there a null direction is plain to see.
    """
    std = root(diagonal(matrix))[:, None]
    values, columns = jnp.linalg.eigh(divide(divide(matrix, std), std.mT), symmetrize_input=False)
    rows = adjoint(columns) * std
    variances = values * abs2(rows).sum(-1)
    null = (values <= noise * values[:, -1:]) & (variances <= noise * variances.max(-1)[:, None])
    factor = jnp.where(null, 0, root(values))[..., None] * rows
    return factor[:, ::-1], (~null).sum(-1)  # zero rows that come last stay exactly zero in QR
