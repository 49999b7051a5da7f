"""Centred, scaled and weighted rows `Y`, which are only ever held a block at a time."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxpca._base.floats import wide_dtype
from jaxpca._base.host import is_scipy, on_host, spans, subtract
from jaxpca._base.numerics import abs2, adjoint
from jaxpca._numpy.threads import cores, sum_over

ALL = slice(None)
BLOCK_BYTES = 2**20  # a block stays in a core's cache between its centring and its product
_DEPTH = 1024  # the terms that a product must sum to pay for adding it up
_WORKSPACE = 2**24  # bytes that the workers may always hold; of large data they get a sixth
_ENTRIES = 2**18  # in a block of sparse rows, and no fewer are worth a thread
Term = Callable[[np.ndarray, slice], Sequence[np.ndarray]]  # of a block, and where it lies


@dataclasses.dataclass(frozen=True)
class Rows:
    """`Y = roots * (x - shift - offset) * scale_factor`, in the dtype of `shift`.

    A row whose root is 0 and a column whose scale_factor is 0 are zeros, whatever they hold.
    """

    x: Any  # (n, d), of any dtype and layout
    roots: np.ndarray | None  # (n,), of the weights
    shift: np.ndarray  # (d,), near the mean
    offset: np.ndarray | None = None  # (d,), the digits of the mean that `shift` lacks
    scale_factor: np.ndarray | None = None  # (d,)

    @property
    def dtype(self) -> np.dtype:
        return self.shift.dtype

    @property
    def stored_bytes(self) -> int:
        return self.x.data.nbytes + self.x.indices.nbytes if is_scipy(self.x) else self.x.nbytes

    def stored(self, rows: Any, columns: Any = ALL) -> np.ndarray:
        return self.x[rows, columns].toarray() if is_scipy(self.x) else self.x[rows, columns]

    def block(self, rows: slice, columns: Any = ALL) -> np.ndarray:
        y = subtract(self.stored(rows, columns), self.shift[columns])
        if self.offset is not None:
            y -= self.offset[columns]
        if self.scale_factor is not None:
            y *= self.scale_factor[columns]
            y[:, self.scale_factor[columns] == 0] = 0
        if self.roots is not None:
            y *= self.roots[rows, None].astype(y.real.dtype)
            y[self.roots[rows] == 0] = 0
        return y

    def cut(self, axis: int, least: int) -> list[slice]:
        """Into blocks of rows (axis 0) or of columns (axis 1), of about `least` or more each."""
        length, across = self.x.shape[axis], self.x.shape[1 - axis]
        return spans(length, max(BLOCK_BYTES // (max(across, 1) * self.dtype.itemsize), least))

    def workers(self, entries: int = 0) -> int:
        """How many fit in the memory that a pass may take, if each holds this many entries.

        Small data gets none, as starting a thread would take longer than its pass.
        """
        if self.stored_bytes < 2 * BLOCK_BYTES:
            return 0
        if not (on_host(self.x) or is_scipy(self.x)):  # a file is best read in order
            return 1
        held = max(entries * self.dtype.itemsize, BLOCK_BYTES)
        return max(max(self.stored_bytes // 6, _WORKSPACE) // held, 1)

    def _over_blocks(self, term: Term, axis: int, depth: int, entries: int) -> list[np.ndarray]:
        """Add up a term of each block along this axis. A worker holds so many `entries`."""

        def of_block(part: slice) -> Sequence[np.ndarray]:
            return term(self.block(ALL, part) if axis else self.block(part), part)

        return sum_over(of_block, self.cut(axis, depth), self.workers(entries))

    def _square(self, term: Term, axis: int) -> list[np.ndarray]:
        """The same for a matrix. Deeper blocks are quicker, while they are a small share of all."""
        side = self.x.shape[1 - axis]
        affordable = self.stored_bytes // (32 * side * self.dtype.itemsize)
        depth = min(max(affordable, _DEPTH), 2 * _DEPTH)
        return self._over_blocks(term, axis, depth, side * (depth + 3 * side))

    def _sums(self, y: np.ndarray, rows: slice) -> np.ndarray:
        """The weighted sums of a block, which already carries one root of the weights."""
        if self.roots is None:
            return np.ones(len(y), y.dtype) @ y
        return self.roots[rows].astype(y.dtype) @ y

    def sums_and_products(self) -> list[np.ndarray]:
        """The weighted column sums, and `YᴴY`, for which NumPy calls syrk."""
        return self._square(lambda y, rows: [self._sums(y, rows), adjoint(y) @ y], 0)

    def sums_and_squares(self) -> list[np.ndarray]:
        """The weighted column sums, and the diagonal of `YᴴY`."""
        n, d = self.x.shape
        depth = min(n, _DEPTH // 4)
        panels = spans(d, BLOCK_BYTES // (depth * self.dtype.itemsize))

        def term(rows: slice) -> tuple[np.ndarray, np.ndarray]:
            sums, squares = np.empty((2, d), self.dtype)
            for columns in panels:
                y = self.block(rows, columns)
                sums[columns] = self._sums(y, rows)
                squares[columns] = np.einsum("ij,ij->j", y.conj(), y)
            return sums, squares.real

        return sum_over(term, spans(n, depth), self.workers(4 * d))

    def peaks(self, columns: np.ndarray) -> np.ndarray:
        """The largest `|Y|` in each of these columns."""

        def term(rows: slice) -> tuple[np.ndarray]:
            return (abs(self.block(rows, columns)).max(0),)

        blocks = spans(self.x.shape[0], BLOCK_BYTES // (len(columns) * self.dtype.itemsize))
        return sum_over(term, blocks, self.workers(), add=np.maximum)[0]

    def gram(self) -> np.ndarray:
        """`Y Yᴴ`."""
        return self._square(lambda y, _: [y @ adjoint(y)], 1)[0]

    def combine(self, coefficients: np.ndarray) -> np.ndarray:
        """`U Y`."""
        coefficients = coefficients.astype(self.dtype)
        result = np.empty((len(coefficients), self.x.shape[1]), wide_dtype(self.dtype))

        def write(y: np.ndarray, columns: slice) -> tuple[()]:
            result[:, columns] = coefficients @ y
            return ()

        self._over_blocks(write, 1, 256, 256 * self.x.shape[0])
        return result

    def all_scores(self, v: np.ndarray) -> np.ndarray:
        """`Y Vᴴ`, from blocks of columns."""
        held = 256 * self.x.shape[0]
        return self._over_blocks(lambda y, columns: [y @ adjoint(v[:, columns])], 1, 256, held)[0]

    def covariance_operator(self, count: int) -> Callable[[np.ndarray], np.ndarray]:
        """The function `V ↦ V YᴴY`, for about `count` vectors at a time."""
        n, d = self.x.shape
        depth = max(4 * count, 128)
        if n < min(d, 32 * depth):  # a block of so many rows would be much of the data
            return lambda v: self.combine(adjoint(self.all_scores(v)))
        held = (depth + 3 * count) * d
        return lambda v: self._over_blocks(lambda y, _: [v @ adjoint(y) @ y], 0, depth, held)[0]

    def scores(self, vectors: np.ndarray, rows: slice) -> np.ndarray:
        """`Y Vᴴ` for one block of rows."""
        return self.block(rows) @ adjoint(vectors)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Deflated(Rows):
    """`Y - Y Vᴴ V`, what orthonormal directions `V` leave of some rows."""

    vectors: np.ndarray  # (k, d)
    known_scores: np.ndarray | None = None  # (n, k); a block of columns cannot compute its own
    spent: np.ndarray | None = None  # (d,), the columns of which only rounding is left

    def block(self, rows: slice, columns: Any = ALL) -> np.ndarray:
        y = super().block(rows, columns)
        scores = y @ adjoint(self.vectors) if self.known_scores is None else self.known_scores[rows]
        y -= scores @ self.vectors[:, columns]
        if self.spent is not None:
            y[:, self.spent[columns]] = 0
        return y


def deflate(rows: Rows, vectors: np.ndarray, noise: np.ndarray) -> Deflated:
    """With zeros in each column of which no more than its `noise` is left.

    The rounding of a large column could pass for a variance, or drown those of small columns.
    """
    n, d = rows.x.shape
    rest = Deflated(**vars(rows), vectors=vectors)
    if n < d:
        rest = dataclasses.replace(rest, known_scores=rows.all_scores(vectors))
        left = rest.sums_and_squares()[1]
    else:
        left = rest._over_blocks(lambda y, _: [abs2(y).sum(0)], 0, 256, 2 * 256 * d)[0]
    return dataclasses.replace(rest, spent=left <= noise)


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
    """CSR with no entry repeated. Only a pass that forms a matrix reads it in dense blocks.

    Entries are added one by one, and so in 64 bits.
    """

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
