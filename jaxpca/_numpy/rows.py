"""Centred, scaled and weighted rows `Y`, which are only ever held a block at a time."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from jaxpca._base.floats import wide_dtype
from jaxpca._base.host import is_scipy, on_host, spans, subtract
from jaxpca._base.numerics import abs2, adjoint
from jaxpca._numpy.threads import sum_over

ALL = slice(None)
BLOCK_BYTES = 2**20  # a block stays in a core's cache between its centring and its product
_DEPTH = 1024  # the terms that a product must sum to pay for adding it up
_WORKSPACE = 2**24  # bytes that the workers may always hold; of large data they get a sixth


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
        return self.x.nbytes

    def stored(self, rows: Any, columns: Any = ALL) -> np.ndarray:
        return self.x[rows, columns]

    def by_columns(self) -> Self:
        """The same rows, stored so that blocks of columns are quick to read."""
        return self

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

    def _depth(self, side: int) -> int:
        """The terms in one product. More are quicker, where a block stays a small share of all."""
        affordable = self.stored_bytes // (32 * side * self.dtype.itemsize)
        return min(max(affordable, _DEPTH), 2 * _DEPTH)

    def _sums(self, y: np.ndarray, rows: slice) -> np.ndarray:
        """The weighted sums of a block, which already carries one root of the weights."""
        if self.roots is None:
            return np.ones(len(y), y.dtype) @ y
        return self.roots[rows].astype(y.dtype) @ y

    def sums_and_products(self) -> list[np.ndarray]:
        """The weighted column sums, and `YᴴY`."""

        def term(rows: slice) -> tuple[np.ndarray, np.ndarray]:
            y = self.block(rows)
            return self._sums(y, rows), adjoint(y) @ y  # NumPy calls syrk for this

        d = self.x.shape[1]
        depth = self._depth(d)
        return sum_over(term, self.cut(0, depth), self.workers(d * (depth + 3 * d)))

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

        def term(columns: slice) -> tuple[np.ndarray]:
            y = self.block(ALL, columns)
            return (y @ adjoint(y),)

        n = self.x.shape[0]
        depth = self._depth(n)
        return sum_over(term, self.cut(1, depth), self.workers(n * (depth + 3 * n)))[0]

    def combine(self, coefficients: np.ndarray) -> np.ndarray:
        """`U Y`."""
        coefficients = coefficients.astype(self.dtype)
        result = np.empty((len(coefficients), self.x.shape[1]), wide_dtype(self.dtype))

        def write(columns: slice) -> tuple[()]:
            result[:, columns] = coefficients @ self.block(ALL, columns)
            return ()

        sum_over(write, self.cut(1, 256), self.workers(256 * self.x.shape[0]))
        return result

    def all_scores(self, vectors: np.ndarray) -> np.ndarray:
        """`Y Vᴴ`, from blocks of columns."""

        def term(columns: slice) -> tuple[np.ndarray]:
            return (self.block(ALL, columns) @ adjoint(vectors[:, columns]),)

        return sum_over(term, self.cut(1, 256), self.workers(256 * self.x.shape[0]))[0]

    def covariance_operator(self, count: int) -> Callable[[np.ndarray], np.ndarray]:
        """The function `V ↦ V YᴴY`, for about `count` vectors at a time."""
        depth = max(4 * count, 128)
        n, d = self.x.shape
        if n < min(d, 32 * depth):  # a block of so many rows would be much of the data
            return lambda vectors: self.combine(adjoint(self.all_scores(vectors)))
        blocks, workers = self.cut(0, depth), self.workers((depth + 3 * count) * d)

        def times(vectors: np.ndarray) -> np.ndarray:
            def term(rows: slice) -> tuple[np.ndarray]:
                y = self.block(rows)
                return (vectors @ adjoint(y) @ y,)

            return sum_over(term, blocks, workers)[0]

        return times

    def scores(self, vectors: np.ndarray, rows: slice) -> np.ndarray:
        """`Y Vᴴ` for one block of rows."""
        return self.block(rows) @ adjoint(vectors)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Deflated(Rows):
    """`Y - Y Vᴴ V`, what orthonormal directions `V` leave of some rows."""

    source: Rows
    vectors: np.ndarray  # (k, d)
    known_scores: np.ndarray | None = None  # (n, k); a block of columns cannot compute its own
    spent: np.ndarray | None = None  # (d,), the columns of which only rounding is left

    @property
    def stored_bytes(self) -> int:
        return self.source.stored_bytes

    def block(self, rows: slice, columns: Any = ALL) -> np.ndarray:
        y = self.source.block(rows, columns)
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
    rest = Deflated(rows.x, None, rows.shift, source=rows, vectors=vectors)
    if n < d:
        rest = dataclasses.replace(rest, known_scores=rows.all_scores(vectors))
        left = rest.sums_and_squares()[1]
    else:
        blocks, workers = rows.cut(0, 256), rows.workers(2 * 256 * d)
        left = sum_over(lambda part: [abs2(rest.block(part)).sum(0)], blocks, workers)[0]
    return dataclasses.replace(rest, spent=left <= noise)
