"""The largest eigenpairs of Hermitian matrices and operators on the host, in 64 bits.

Lanczos is tried first. It is slow where the wanted values crowd together beside a wide spectrum, as
the smallest of a Laplacian do. For a sparse matrix it then runs on `(σ - A)⁻¹`, with a shift `σ`
just above the spectrum, which pulls those values apart (Ericsson and Ruhe, 1980).
"""

from typing import Any

import numpy as np

from jaxpca._base import noise
from jaxpca._base.floats import epsilon, real_dtype, wide_dtype
from jaxpca._base.host import is_scipy, on_host
from jaxpca._base.numerics import divide, large_rows_first
from jaxpca._base.results import Eigenpairs, Info
from jaxpca._numpy import spectrum
from jaxpca._numpy.directions import lengths, orthonormal
from jaxpca._numpy.fit import Request
from jaxpca._numpy.lanczos import Effort, Pairs, Times, has_room, lanczos

_WIDTH = 2  # a product costs by the vector, so narrow blocks are quickest
_FIRST_STEPS = 20  # which show roughly where the wanted values lie
_FACTORING_COST = 20  # measured on a mesh of 40×40×40, whose factors take as long as 700 steps
_SHIFTS, _STEPS_FOR_A_SHIFT = 6, 100
# The shift's distance from the spectrum, as a share of the width of the wanted values. A closer
# one would make the first value of the inverse swamp the others.
_CLEARANCE = 1e-6
_ROUNDING = noise.residual_level(float)
Found = tuple[Pairs, Any]  # with about the largest `|λ|` of each matrix


def _with_residuals(times: Times, pairs: Pairs) -> tuple[Pairs, np.ndarray]:
    residuals = times(pairs.vectors) - pairs.values[..., None] * pairs.vectors
    return pairs._replace(residuals=lengths(residuals)), residuals


def _judged(a: Any, pairs: Pairs) -> Pairs:
    """It has converged where each value is right by the entries that its vector mixes."""
    pairs, residuals = _with_residuals(lambda vectors: vectors @ a, pairs)
    by_entry = pairs.vectors, residuals, abs(pairs.vectors) @ abs(a)
    is_right, sizes = noise.judge_eigenvalues(*(np.moveaxis(b, -1, 0) for b in by_entry))
    entries = abs(a.data if is_scipy(a) else a.reshape(*a.shape[:-2], -1))
    least = entries.min(-1, where=entries > 0, initial=np.inf, keepdims=True)
    is_null = ~is_right & noise.mixes_nothing(sizes, least)
    converged = pairs.converged & (is_right | is_null).all(-1)
    return pairs._replace(values=np.where(is_null, 0, pairs.values), converged=converged)


def _solve_dense(a: np.ndarray, k: int, by_magnitude: bool) -> Found:
    # With the large rows first, LAPACK keeps the small values of a graded matrix.
    graded, back = large_rows_first(a)
    values, columns = np.linalg.eigh(graded.mT)
    wanted = np.argsort(-abs(values) if by_magnitude else -values)[..., :k]
    vectors = np.take_along_axis(columns.mT, wanted[..., None], -2)
    vectors = np.take_along_axis(vectors, back, -1)
    pairs = Pairs(np.take_along_axis(values, wanted, -1), vectors, np.zeros(k))
    return _judged(a, pairs), abs(values).max(-1)


def _iterate(times: Times, a: Any, k: int, effort: Effort, level: float) -> Found:
    """A residual may be this `level` of its own value.

    `a` shows the shape and the dtype. A product that is not finite raises `FloatingPointError`.
    """
    norm = 0.0

    def measuring(vectors: np.ndarray) -> np.ndarray:
        nonlocal norm
        images = times(vectors)
        norm = np.maximum(norm, lengths(images).max())
        if not np.isfinite(norm):
            raise FloatingPointError
        return images

    def is_done(values: np.ndarray, residuals: np.ndarray) -> bool:
        top = max(norm, abs(values).max())
        return bool((residuals <= np.maximum(level * abs(values), effort.tol * top)).all())

    width = _WIDTH if effort.start is None else k + _WIDTH
    pairs = lanczos(measuring, a.shape[0], a.dtype, k, width, effort, is_done)
    return _with_residuals(times, pairs)[0], max(norm, abs(pairs.values).max())


def _steps_worth_a_factorisation(a: Any, k: int) -> int:
    """The factors are about dense in a block as wide as the matrix's narrowest band."""
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    places, entries = reverse_cuthill_mckee(a, symmetric_mode=True).argsort(), a.tocoo()
    reach = np.zeros(len(places))
    np.maximum.at(reach, entries.row, places[entries.row] - places[entries.col])
    step = max(k, _WIDTH) * (a.nnz + 50 * len(places))
    return _FIRST_STEPS + int(_FACTORING_COST * reach.mean() ** 3 / step)


def _inverse_above(a: Any, top: float, clearance: float) -> Times:
    """Of `σ - A`, for the first shift from `top` upwards at which that is positive definite."""
    from scipy.sparse import eye_array
    from scipy.sparse.linalg import splu

    identity = eye_array(a.shape[0])
    while True:
        shifted, clearance = ((top + clearance) * identity - a).T.tocsc(), 30 * clearance
        try:
            factors = splu(shifted, "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True})
        except RuntimeError:  # it is singular
            continue
        # With no exchange of rows, the pivots have the signs of the eigenvalues.
        if (factors.perm_r == factors.perm_c).all() and (factors.U.diagonal().real > 0).all():
            return lambda vectors: factors.solve(vectors.T).T


def _by_inverse(a: Any, rough: Pairs, effort: Effort) -> Pairs:
    """Better pairs, with a shift that the `rough` ones suggest."""
    values, diagonal = rough.values, a.diagonal().real
    gershgorin = (diagonal + (abs(a).sum(1) - abs(diagonal))).max()
    top = min(gershgorin, values[0] + rough.residuals[0], 0 if values[0] <= 0 else np.inf)
    clearance = _CLEARANCE * (abs(top - values[-1]) + rough.residuals.max())
    inverse = _inverse_above(a, top, max(clearance, np.finfo(float).tiny ** 0.25))
    effort = effort._replace(tol=_ROUNDING, max_steps=min(effort.max_steps, _STEPS_FOR_A_SHIFT))
    pairs, _ = _iterate(inverse, a, len(values), effort, 1e3 * _ROUNDING)
    # One more step makes each entry of a vector accurate relative to its own row of the matrix.
    vectors = orthonormal(inverse(pairs.vectors))
    values = np.vecdot(vectors, vectors @ a).real
    order, steps = np.argsort(-values, kind="stable"), rough.steps + pairs.steps
    return _judged(a, pairs._replace(values=values[order], vectors=vectors[order], steps=steps))


def _of_matrix(a: Any, sign: int, request: Request, iterates: bool) -> Found:
    """Dense or sparse. Lanczos gives up at about the cost of the alternative."""
    a = a.astype(wide_dtype(a.dtype)) * (sign / 2)
    a = a.mT + a.conj() if on_host(a) else a.T.tocsr() + a.conj()  # its left vectors are wanted
    d, k, effort = a.shape[-1], request.k, request.effort
    steps, by_magnitude = effort.max_steps, effort.by_magnitude
    is_quicker = a.ndim == 2 and spectrum.iterates(d, k) if on_host(a) else has_room(d, k)
    if not (iterates and is_quicker):
        return _solve_dense(a if on_host(a) else a.toarray(), k, by_magnitude)
    if on_host(a):
        steps = len(a) // (8 * max(k, _WIDTH))
    elif not by_magnitude:
        steps = _steps_worth_a_factorisation(a, k)
    first = effort._replace(max_steps=min(steps, effort.max_steps))
    level = noise.residual_level(request.dtype)
    pairs, norm = _iterate(lambda vectors: vectors @ a, a, k, first, level)
    if pairs.converged and effort.tol > _ROUNDING:  # a given tolerance is the standard
        return pairs, norm
    pairs = _judged(a, pairs)
    if on_host(a) and not pairs.converged:
        return _solve_dense(a, k, by_magnitude)
    for _ in range(0 if by_magnitude else _SHIFTS):
        if pairs.converged or pairs.steps >= effort.max_steps:
            break
        pairs = _by_inverse(a, pairs, effort)
    return pairs, norm


def _of_operator(a: Any, own: np.dtype, sign: int, request: Request, iterates: bool) -> Found:
    k, effort, d = request.k, request.effort, a.shape[0]
    own = own if own.kind in "fc" else np.dtype(float)
    wide, level = wide_dtype(own), noise.residual_level(request.dtype)

    def times(vectors: np.ndarray) -> np.ndarray:
        """It copies both ways, as an operator may reuse its buffer or overwrite its vector."""
        images = [np.array(a.matvec(vector), wide) for vector in vectors.astype(own)]
        return sign * np.array(images)

    if iterates and has_room(d, k):
        tol = max(effort.tol, epsilon(own) / 8)  # no residual falls below the products' rounding
        like = np.broadcast_to(wide.type(), (d, d))
        pairs, norm = _iterate(times, like, k, effort._replace(tol=tol), level)
    else:
        matrix = times(np.eye(d))
        if not np.isfinite(matrix).all():
            raise FloatingPointError
        pairs, norm = _solve_dense(matrix, k, effort.by_magnitude)
        pairs = pairs._replace(converged=not noise.differ(matrix, matrix.T.conj()))
    # Only the true residuals show that it is not Hermitian.
    most = 2 * max(level, effort.tol, noise.product_level(own)) * norm
    return pairs._replace(converged=pairs.converged and pairs.residuals.max() <= most), norm


@np.errstate(all="ignore")
def eigenpairs_of(a: Any, own: np.dtype, sign: int, request: Request, iterates: bool) -> Eigenpairs:
    """The largest of `sign * a`, with their own signs. Its products have the dtype `own`."""
    try:
        if on_host(a) or is_scipy(a):
            pairs, norm = _of_matrix(a, sign, request, iterates)
        else:
            pairs, norm = _of_operator(a, own, sign, request, iterates)
    except FloatingPointError:
        lost = np.full((request.k, a.shape[-1]), np.nan)
        pairs, norm = Pairs(lost[:, 0], lost, lost[:, 0], converged=False), np.nan
    real = real_dtype(request.dtype)
    values = (sign * pairs.values).astype(real)
    in_range = np.isfinite(values) & ((abs(values) >= np.finfo(real).tiny) | (pairs.values == 0))
    # The vectors are rounded to the result's dtype.
    residual = divide(pairs.residuals.max(-1), np.asarray(norm)) + epsilon(real)
    fields: Any = {
        "converged": np.asarray(pairs.converged & in_range.all(-1)),
        "steps": np.full(residual.shape, pairs.steps, np.int32),
        "residual": np.asarray(residual, real),
    }
    found: Any = {"values": values, "vectors": request.oriented(pairs.vectors)}
    return Eigenpairs(**found, info=Info(**fields))
