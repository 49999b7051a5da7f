"""From a host matrix or a SciPy `LinearOperator` to its `Eigenpairs` in NumPy."""

from typing import Any

import numpy as np

from jaxpca._base import noise
from jaxpca._base.floats import epsilon, real_dtype, wide_dtype
from jaxpca._base.host import is_scipy, on_host
from jaxpca._base.numerics import divide
from jaxpca._base.results import Eigenpairs, Info
from jaxpca._base.signs import orient, pointing_like, usable
from jaxpca._numpy import plan
from jaxpca._numpy.eigenpairs import iterate, solve_dense, solve_matrix
from jaxpca._numpy.fit import Request
from jaxpca._numpy.lanczos import Pairs, has_room


def product_dtype(operator: Any) -> np.dtype:
    """What an operator returns. It may state no dtype, or a real one for complex products."""
    return np.asarray(operator.matvec(np.ones(operator.shape[1], operator.dtype))).dtype


def _of_operator(operator: Any, sign: int, request: Request, iterates: bool) -> tuple[Pairs, Any]:
    k, effort, d, own = request.k, request.effort, operator.shape[0], product_dtype(operator)
    own = own if own.kind in "fc" else np.dtype(float)
    wide, level = wide_dtype(own), noise.residual_level(request.dtype)

    def times(vectors: np.ndarray) -> np.ndarray:
        """It copies both ways, as an operator may reuse its buffer or overwrite its vector."""
        images = [np.array(operator.matvec(vector), wide) for vector in vectors.astype(own)]
        return sign * np.array(images)

    if iterates and has_room(d, k):
        tol = max(effort.tol, epsilon(own) / 8)  # no residual falls below the products' rounding
        like = np.broadcast_to(wide.type(), (d, d))
        pairs, norm = iterate(times, like, k, effort._replace(tol=tol), level)
    else:
        matrix = times(np.eye(d))
        if not np.isfinite(matrix).all():
            raise FloatingPointError
        pairs, norm = solve_dense(matrix, k, effort.by_magnitude)
        pairs = pairs._replace(converged=not noise.differ(matrix, matrix.T.conj()))
    # Only the true residuals show that it is not Hermitian.
    most = 2 * max(level, effort.tol, noise.product_level(own)) * norm
    return pairs._replace(converged=pairs.converged and pairs.residuals.max() <= most), norm


def _of_matrix(a: Any, sign: int, request: Request, iterates: bool) -> tuple[Pairs, Any]:
    a = a.astype(wide_dtype(a.dtype)) * (sign / 2)
    a = (a.swapaxes(-1, -2) if on_host(a) else a.T) + a.conj()  # whose left eigenvectors are wanted
    d, k = a.shape[-1], request.k
    is_quicker = a.ndim == 2 and plan.iterates(d, k) if on_host(a) else has_room(d, k)
    if not (iterates and is_quicker):
        return solve_dense(a if on_host(a) else a.toarray(), k, request.effort.by_magnitude)
    a = a if on_host(a) else a.tocsr()
    return solve_matrix(a, k, request.effort, noise.residual_level(request.dtype))


@np.errstate(all="ignore")
def eigenpairs_of(a: Any, sign: int, request: Request, iterates: bool) -> Eigenpairs:
    """The largest of `sign * a`, with their own signs."""
    solve = _of_matrix if on_host(a) or is_scipy(a) else _of_operator
    try:
        pairs, norm = solve(a, sign, request, iterates)
    except FloatingPointError:
        lost = np.full((request.k, a.shape[-1]), np.nan)
        pairs, norm = Pairs(lost[:, 0], lost, lost[:, 0], converged=False), np.nan
    real = real_dtype(request.dtype)
    values = (sign * pairs.values).astype(real)
    vectors = orient(pairs.vectors.reshape(-1, a.shape[-1]).astype(request.dtype))
    vectors = vectors.reshape(pairs.vectors.shape)
    if request.init is not None:
        vectors = pointing_like(vectors, usable(request.init))
    in_range = np.isfinite(values) & ((abs(values) >= np.finfo(real).tiny) | (pairs.values == 0))
    # The vectors are rounded to the result's dtype.
    residual = divide(pairs.residuals.max(-1), np.asarray(norm)) + epsilon(real)
    fields: Any = {
        "converged": np.asarray(pairs.converged & in_range.all(-1)),
        "steps": np.full(residual.shape, pairs.steps, np.int32),
        "residual": np.asarray(residual, real),
    }
    found: Any = {"values": values, "vectors": vectors}
    return Eigenpairs(**found, info=Info(**fields))
