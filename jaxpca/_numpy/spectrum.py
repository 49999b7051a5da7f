"""The leading variances of standardised rows, each accurate relative to itself.

A solver errs by a few ε of the largest variance, so it resolves only those within some decades
of that. Deflation keeps those pairs, takes their directions out of the rows, and runs the same
solver on what is left. Tidy data needs one round.
"""

import contextlib
import dataclasses
from typing import Any

import numpy as np
import scipy.linalg

from jaxpca._base.floats import epsilon
from jaxpca._base.host import is_scipy
from jaxpca._base.noise import OWN_RESIDUAL, floors_of_matrix, noise_level, resolution_level
from jaxpca._base.numerics import abs2, adjoint
from jaxpca._numpy.directions import lengths, orthonormal, outside
from jaxpca._numpy.lanczos import Effort, Pairs, Times, lanczos
from jaxpca._numpy.rows import Rows, deflate
from jaxpca._numpy.threads import blas_threads, cores

# Iterating takes about ten passes with a block of k + 8 vectors, each of four operations an entry.
_DENSE_FROM = 48
_SPARSE_FROM, _SPARSE_SHARE = 256, 8
_EXACT_UP_TO = 4096  # the side of the matrix that is formed if an iteration is slow
_THREADED_FROM = 1024  # below this side, LAPACK's threads gain less than their spinning costs later
_SPARSE_WIDTH = 4  # a sparse product costs by the vector, and narrow blocks need the fewest
# In later rounds, the residual as a share of the largest variance that is left.
_LATER_TOL = 1e-6
Round = tuple[Pairs, int]  # with how many of them are accurate relative to themselves


def iterates(size: int, k: int) -> bool:
    """Whether Lanczos beats LAPACK on dense data or a dense matrix."""
    return size >= _DENSE_FROM * (k + 8)


def choose_plan(x: Any, k: int) -> tuple[str, str, str]:
    """The route for these rows, its solver, and the reason."""
    (n, d), size = x.shape, min(x.shape)
    if iterates(size, k) or (is_scipy(x) and size >= max(_SPARSE_FROM, _SPARSE_SHARE * k)):
        reason = f"Few components are wanted of a large matrix: {k} of {size:,}."
        return "matrix-free", "topk", reason
    if n < d:
        return "gram", "eigh", f"The data is wide, so its matrix has the side n = {n:,}."
    return "covariance", "eigh", "Forming the covariance takes one pass over the data."


def _count_above(values: np.ndarray, floor: float) -> int:
    return int(np.count_nonzero(values > max(floor, 0)))


def _eigh(matrix: np.ndarray, count: int, dtype: np.dtype) -> Pairs:
    """Of a matrix in 64 bits, which has only the digits of the `dtype` that it was formed in."""
    size, values = len(matrix), np.empty(0)
    with blas_threads(cores()) if size >= _THREADED_FROM else contextlib.nullcontext():
        if 5 * count <= size and size > 32:
            values, columns = scipy.linalg.eigh(
                matrix.astype(dtype, order="F"),
                subset_by_index=(size - count, size - 1),
                overwrite_a=True,
                check_finite=False,
            )
        if len(values) == count:
            vectors = orthonormal(adjoint(columns)[::-1].astype(matrix.dtype))
        else:  # LAPACK's bisection can also come up short in a large tie
            values, columns = np.linalg.eigh(matrix)
            vectors = adjoint(columns)[: -count - 1 : -1].copy()
        values = values[: -count - 1 : -1].astype(float)
        return Pairs(values, vectors, lengths(vectors @ matrix - values[:, None] * vectors))


def _iterate(
    times: Times, d: int, dtype: np.dtype, count: int, width: int, effort: Effort, floor: float = 0
) -> Round:
    """It does not wait for variances that it cannot resolve, nor for those under `floor`."""
    share = min(max(effort.tol / OWN_RESIDUAL, resolution_level(dtype)), 3e-3)

    def is_done(values: np.ndarray, residuals: np.ndarray) -> bool:
        settled = residuals <= max(effort.tol * values[0], floor / 100)
        return bool(settled[: max(_count_above(values + residuals, share * values[0]), 1)].all())

    pairs = lanczos(times, d, dtype, count, width, effort, is_done)
    return pairs, _count_above(pairs.values, max(share * pairs.values[0], floor))


def _budget(effort: Effort, size: int, width: int) -> Effort:
    """An iteration that has an exact solver behind it gives up at about that one's cost."""
    return effort._replace(max_steps=min(effort.max_steps, max(size // (2 * width), 16)))


def solve_matrix(matrix: np.ndarray, count: int, dtype: np.dtype, effort: Effort) -> Round:
    """One round on a covariance or Gram matrix that was formed in `dtype`."""
    size, width = len(matrix), count + 8
    if iterates(size, count):
        budget = _budget(effort, size, width)
        pairs, resolved = _iterate(lambda v: v @ matrix, size, matrix.dtype, count, width, budget)
        if pairs.converged:
            return pairs, resolved
    pairs = _eigh(matrix, count, dtype)
    return pairs, _count_above(pairs.values, resolution_level(dtype) * pairs.values[0])


def _solve_formed(rows: Rows, count: int, effort: Effort) -> Round:
    n, d = rows.x.shape
    if n >= d:
        return solve_matrix(rows.sums_and_products()[1], count, rows.dtype, effort)
    pairs, resolved = solve_matrix(rows.gram(), count, rows.dtype, effort)
    coefficients = pairs.vectors[:resolved] / np.sqrt(pairs.values[:resolved, None])
    return pairs._replace(vectors=rows.combine(coefficients)), resolved


def one_round(
    rows: Rows, count: int, effort: Effort, found: np.ndarray, sizes: np.ndarray, floor: float
) -> tuple[Pairs, int, Times]:
    """One round on what the directions `found` leave of rows whose columns have these variances.

    It also gives the product with those rows, which keep digits that a formed matrix has lost.
    """
    (n, d), size = rows.x.shape, min(rows.x.shape)
    if choose_plan(rows.x, len(found) + count)[0] == "matrix-free":
        width = _SPARSE_WIDTH if is_scipy(rows.x) else -(-(count + 4) // 8) * 8
        has_budget = size <= _EXACT_UP_TO and not is_scipy(rows.x)
        budget = _budget(effort, size, width) if has_budget else effort
        product = rows.covariance_operator(width)

        def times(vectors: np.ndarray) -> np.ndarray:
            return outside(product(outside(vectors, found)), found)

        pairs, resolved = _iterate(times, d, rows.dtype, count, width, budget, floor)
        if pairs.converged or size > _EXACT_UP_TO:
            return pairs, resolved, times

    if n < d and is_scipy(rows.x):  # it is read in blocks of columns
        rows = dataclasses.replace(rows, x=rows.x.tocsc())
    blur = 0
    if len(found):
        # A column is left with the rounding of its own entries, and of the scores taken from it.
        weights = abs2(found)
        noise = noise_level(rows.dtype) ** 2 * (sizes + (weights @ sizes) @ weights)
        rows = deflate(rows, found, noise)
        blur = 100 * noise[~np.asarray(rows.spent)].max(initial=0)
    pairs, resolved = _solve_formed(rows, count, effort)
    # Variances near the noise of the columns that remain wait until those too are spent.
    resolved = min(resolved, _count_above(pairs.values, min(blur, pairs.values[0] / 10)))
    return pairs, resolved, lambda vectors: rows.covariance_operator(len(vectors))(vectors)


def by_deflation(rows: Rows, count: int, effort: Effort, sizes: np.ndarray, floor: float) -> Pairs:
    """Up to `count` pairs, and fewer if the rows have no more variance.

    `sizes` are the columns' variances. No variance under `floor` needs to be found.
    """
    found = Pairs.none(rows.x.shape[1], rows.dtype)
    while found.converged and (wanted := count - len(found.values)):
        pairs, resolved, times = one_round(rows, wanted, effort, found.vectors, sizes, floor)
        vectors = pairs.vectors[:resolved]
        if 0 < resolved < wanted:
            # A step of the power method makes each entry accurate relative to its own column.
            vectors = times(outside(vectors, found.vectors)) / pairs.values[:resolved, None]
        vectors = orthonormal(outside(vectors, found.vectors))
        pairs = pairs._replace(vectors=vectors)  # which frees those that it had
        found = Pairs(
            np.concatenate([found.values, pairs.values[:resolved]]),
            np.concatenate([found.vectors, vectors]),
            np.concatenate([found.residuals, pairs.residuals[:resolved]]),
            found.steps + pairs.steps,
            pairs.converged,
        )
        if not resolved:
            break
        effort = effort._replace(tol=_LATER_TOL)
    return found


def factor_of(matrix: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, float]:
    """Rows `F` with `FᴴF` a covariance that was formed in `dtype`, and its reciprocal condition.

    The entries err by a few ε of their own columns. So `F` comes from the correlations, where
    that noise is the same in every direction, and can be told from the smallest variances.
    """
    deviations = np.sqrt(np.maximum(matrix.diagonal().real, 0))
    varies = deviations > 0
    spread = deviations[varies]
    correlations = matrix[np.ix_(varies, varies)] / spread / spread[:, None]
    values, vectors, *_ = _eigh(correlations, len(spread), dtype)
    noise = floors_of_matrix(1, dtype, values[0]) + 4 * epsilon(matrix.dtype) * values[0]
    kept = values > noise
    factor = np.zeros((len(matrix), len(matrix)), matrix.dtype)
    rows = np.sqrt(values[kept])[:, None] * vectors[kept] * spread
    factor[np.ix_(np.flatnonzero(kept), varies)] = rows
    return factor, values[-1] / values[0]
