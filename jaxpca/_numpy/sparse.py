"""Rows of `scipy.sparse`. Only a pass that forms a matrix reads them in dense blocks."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxpca._base.floats import wide_dtype
from jaxpca._base.host import is_scipy, subtract
from jaxpca._base.numerics import abs2, adjoint
from jaxpca._numpy.rows import Rows
from jaxpca._numpy.threads import cores, sum_over

_ENTRIES = 2**18  # in a block of rows, and no fewer are worth a thread


def _outer(long: np.ndarray, short: np.ndarray) -> np.ndarray:
    """By BLAS, since NumPy's loops are slow along a short last axis."""
    return np.dot(long[:, None], short[None])


class _Implicit(NamedTuple):
    """A block of `Y`, as `entries - outer(roots, mean)`."""

    entries: Any
    roots: np.ndarray
    mean: np.ndarray

    def scores(self, columns: np.ndarray) -> np.ndarray:
        scores = self.entries @ columns
        scores -= _outer(self.roots, self.mean @ columns)
        return scores


class SparseRows(Rows):
    """Its `x` is CSR with no entry repeated. Entries are added one by one, and so in 64 bits."""

    def _cut_by_entries(self, most: int) -> list[slice]:
        count = max(-(-self.x.nnz // most), 1)
        cuts = np.searchsorted(self.x.indptr, np.arange(1, count) * self.x.nnz // count)
        edges = np.unique([0, *cuts, self.x.shape[0]])
        return [slice(*pair) for pair in itertools.pairwise(edges)]

    def _implicit(self, rows: slice) -> _Implicit:
        """A mean that is subtracted after a product cancels if it is far from zero.

        That takes a column with no zero, so the entries of those are centred first.
        """
        block, d = self.x[rows], self.x.shape[1]
        wide = wide_dtype(self.dtype)
        roots = np.ones(block.shape[0]) if self.roots is None else self.roots[rows]
        entry_roots, columns = np.repeat(roots, np.diff(block.indptr)), block.indices
        full = np.bincount(columns, entry_roots != 0, d) == np.count_nonzero(roots)
        shift = self.shift.astype(wide)
        offset = np.zeros(d) if self.offset is None else self.offset
        scale_factor = np.ones(d) if self.scale_factor is None else self.scale_factor

        values = subtract(block.data, np.where(full, shift, 0)[columns])
        values -= np.where(full, offset, 0)[columns]
        factors = scale_factor[columns] * entry_roots
        values = np.where(factors == 0, 0, values * factors)
        entries = type(block)((values, columns, block.indptr), block.shape)
        return _Implicit(entries, roots, np.where(full, 0, shift + offset) * scale_factor)

    def sums_and_squares(self) -> list[np.ndarray]:
        d = self.x.shape[1]

        def term(rows: slice) -> tuple[np.ndarray, np.ndarray]:
            entries, roots, mean = self._implicit(rows)
            entry_roots, columns = np.repeat(roots, np.diff(entries.indptr)), entries.indices
            squares = np.bincount(columns, abs2(entries.data - entry_roots * mean[columns]), d)
            zeros = roots @ roots - np.bincount(columns, entry_roots**2, d)  # their weight
            return roots @ entries - roots @ roots * mean, squares + zeros * abs2(mean)

        return sum_over(term, self._cut_by_entries(max(_ENTRIES, d)), self.workers())

    def peaks(self, columns: np.ndarray) -> np.ndarray:
        block = self.x[:, columns]
        block = block if self.roots is None else block[self.roots != 0]
        shift = self.shift[columns]
        offset = np.zeros_like(shift) if self.offset is None else self.offset[columns]
        has_zeros = np.bincount(block.indices, minlength=len(columns)) < block.shape[0]
        peaks = np.where(has_zeros, abs(shift + offset), 0).astype(float)
        deviations = subtract(block.data, shift[block.indices]) - offset[block.indices]
        np.maximum.at(peaks, block.indices, abs(deviations))
        return peaks

    def covariance_operator(self, count: int) -> Callable[[np.ndarray], np.ndarray]:
        share = max(-(-self.x.nnz // cores()), _ENTRIES)
        by_rows = dataclasses.replace(self, x=self.x.tocsr())
        blocks = [by_rows._implicit(rows) for rows in by_rows._cut_by_entries(share)]

        def times(vectors: np.ndarray) -> np.ndarray:
            columns = np.ascontiguousarray(adjoint(vectors), blocks[0].mean.dtype)

            def term(block: _Implicit) -> tuple[np.ndarray]:
                scores = block.scores(columns).conj()
                return (block.entries.T @ scores - _outer(block.mean, block.roots @ scores),)

            return sum_over(term, blocks, len(blocks) if len(blocks) > 1 else 0)[0].T

        return times

    def scores(self, vectors: np.ndarray, rows: slice) -> np.ndarray:
        return self._implicit(rows).scores(adjoint(vectors))


def rows_of(x: Any, roots: np.ndarray | None, shift: np.ndarray) -> Rows:
    return SparseRows(x, roots, shift) if is_scipy(x) else Rows(x, roots, shift)
