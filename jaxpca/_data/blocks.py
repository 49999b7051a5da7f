"""Passes over one data set that centre a block at a time, so that it is never copied whole."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpca._base import linalg
from jaxpca._base.batch_last import stored, to_first
from jaxpca._base.control import repeat, traced_once, zeros_for
from jaxpca._base.floats import epsilon, two_sum, working_dtype
from jaxpca._base.numerics import abs2, adjoint, matmul, split_square, sum_of_outer
from jaxpca._base.program import spread
from jaxpca._base.sparse import Sparse

T = TypeVar("T")

# Adding up to this many blocks plainly loses under 1e-6 in float32. More are compensated.
_PLAIN_SUM_BLOCKS = 128


class Rows(NamedTuple):
    """Data, in the dtype it came in."""

    x: Any  # (n, d), an array, a `Sparse` matrix or `Grouped` rows
    weights: Array | None  # (n,)

    @property
    def dtype(self) -> np.dtype:
        return working_dtype(self.x.dtype)


class Blocking(NamedTuple):
    """How a pass over the data is cut up."""

    entrywise: bool  # whether that kernel takes the place of this one, where it can
    rows: int  # rows centred at a time
    columns: int  # columns centred at a time, for the Gram matrix
    sample: int  # rows that give the first guess of the mean
    strip: int | None = None  # terms that one product may sum before they are added pairwise
    split: bool = False  # multiply float32 as bfloat16 terms
    middle: int | None = None  # between two panels, of whose four products three are made
    implicit: bool = False  # sparse data is multiplied as it is, and never in blocks
    blocks: int = 1  # of the `rows` of groups, centred at a time
    shards: int = 1  # a block has as much of each of so many, and so leaves all on their devices

    @property
    def panels(self) -> list[slice]:
        return [slice(self.middle), slice(self.middle, None)] if self.middle else [slice(None)]


class Scaler(NamedTuple):
    """The map from data to working rows, `sqrt(weight) * (x - shift - offset) * scale_factor`.

    The working rows have the dtype of `shift`, which may be wider than that of the data.
    `shift` is the mean to within rounding. Subtracting it first is nearly exact however far the
    data is from the origin, and `offset` is what is left of the mean.
    """

    shift: Array  # (d,)
    offset: Array | None  # (d,)
    scale_factor: Array  # (d,)

    def by_element(self) -> "Scaler":
        """With the batch first, and stored, so that a pass does not gather it for every row."""
        scaler = to_first(self)
        return scaler if len(scaler.scale_factor) == 1 else jax.tree.map(stored, scaler)


def heaviest_row(rows: Rows, by_sum: bool = True) -> Array:
    """A row that counts, or zeros. Deviations from it are exactly 0 in a constant column."""
    x, weights = rows.x.astype(rows.dtype), rows.weights
    if weights is None:
        return x[0]
    if not by_sum:  # this reads one row alone, but would gather sharded data
        return x[weights.argmax()]
    chosen = (jnp.arange(len(x)) == weights.argmax()) & (weights != 0)
    return jnp.where(chosen[:, None], x, 0).sum(0)


def standardise(x: Array, weights: Array | None, scaler: Scaler) -> Array:
    """The working rows. `weights` and `scaler` broadcast against `x`."""
    y = x.astype(working_dtype(x.dtype)) - scaler.shift
    y = (y if scaler.offset is None else y - scaler.offset) * scaler.scale_factor
    return y if weights is None else jnp.where(weights == 0, 0, y * jnp.sqrt(weights))


class _Span(NamedTuple):
    """A block along an axis that is cut into `shards`. It takes the same run of each."""

    start: Array  # within a shard
    size: int  # of all its runs
    shards: int = 1
    fresh: Array | None = None  # the last block may overlap, and this marks what no other has had

    @classmethod
    def of(cls, index: Array, length: int, size: int, shards: int = 1) -> Self:
        shards = shards if size < length else 1
        run = size // shards
        start = jnp.minimum(index * run, length // shards - run)
        fresh = jnp.tile(start + lax.iota(jnp.int32, run) >= index * run, shards)
        return cls(start, size, shards, fresh if length % size else None)

    def _by_shard(self, a: Array, axis: int) -> Array:
        return a.reshape(*a.shape[:axis], self.shards, -1, *a.shape[axis + 1 :])

    def cut(self, a: Array | Sparse, axis: int = 0) -> Array:
        if isinstance(a, Sparse):
            return a.block(self.start, self.size, axis)
        if self.size == a.shape[axis]:
            return a
        if self.shards == 1:
            return lax.dynamic_slice_in_dim(a, self.start, self.size, axis)
        run = self.size // self.shards
        runs = lax.dynamic_slice_in_dim(self._by_shard(a, axis), self.start, run, axis + 1)
        return lax.collapse(runs, axis, axis + 2)

    def with_columns(self, a: Array, part: Array) -> Array:
        """`a`, with `part` in the place of this block of its columns."""
        a, part = self._by_shard(a, 1), self._by_shard(part, 1)
        return lax.collapse(lax.dynamic_update_slice_in_dim(a, part, self.start, 2), 1)


def compensated(sums: T, lost: T, terms: T) -> tuple[T, T]:
    """The `sums` with these `terms` added, and what rounding has `lost` so far."""
    pairs = jax.tree.map(lambda a, lost, b: two_sum(a, b + lost), sums, lost, terms)
    return jax.tree.transpose(jax.tree.structure(sums), None, pairs)


def _sum_over_blocks(term: Callable[[_Span], T], rows: Rows, blocking: Blocking, axis: int) -> T:
    length, size = rows.x.shape[axis], blocking.columns if axis else blocking.rows

    @traced_once
    def part(index: Array) -> T:
        return term(_Span.of(index, length, size, blocking.shards))

    blocks = -(-length // size)
    if blocks == 1:
        return term(_Span(jnp.int32(0), size))
    zero = zeros_for(part, jnp.int32(0))
    rounding = blocks * epsilon(jax.tree.leaves(zero)[0].dtype)
    if rounding <= _PLAIN_SUM_BLOCKS * epsilon(rows.dtype):
        return repeat(blocks, lambda i, sums: jax.tree.map(jnp.add, sums, part(i)), zero)
    return repeat(blocks, lambda i, sums: compensated(*sums, part(i)), (zero, zero))[0]


def _row_block(
    rows: Rows, scaler: Scaler, span: _Span
) -> tuple[Callable[[slice], Array], Array | None]:
    """A reader for column panels of one block of working rows, and the block's weights."""
    x = span.cut(rows.x)
    weights = None if rows.weights is None else span.cut(rows.weights)

    def panel(columns: slice) -> Array:
        part = jax.tree.map(lambda a: a[columns], scaler)
        y = standardise(x[:, columns], None if weights is None else weights[:, None], part)
        return y if span.fresh is None else jnp.where(span.fresh[:, None], y, 0)

    return panel, weights


def _column_block(rows: Rows, scaler: Scaler, span: _Span, part: slice = slice(None)) -> Array:
    weights = None if rows.weights is None else rows.weights[part, None]
    y = standardise(span.cut(rows.x, axis=1)[part], weights, jax.tree.map(span.cut, scaler))
    return y if span.fresh is None else jnp.where(span.fresh, y, 0)


def _products(panels: list[Array], blocking: Blocking) -> list[Array]:
    """The blocks of `YᴴY` on and above its diagonal."""
    if blocking.split:
        return [split_square(panels[0], blocking.strip)]
    pairs = itertools.combinations_with_replacement(panels, 2)
    return [sum_of_outer(a, b, blocking.strip) for a, b in pairs]


def _hermitian(products: list[Array]) -> Array:
    if len(products) == 1:
        return products[0]
    first, mixed, second = products
    return jnp.block([[first, mixed], [adjoint(mixed), second]])


def _weighted_sums(y: Array, weights: Array | None) -> Array:
    """Of working rows, which already carry one root of the weights."""
    return (y if weights is None else y * jnp.sqrt(weights)[:, None]).sum(0)


def sums_and_products(rows: Rows, scaler: Scaler, blocking: Blocking) -> tuple[Array, Array]:
    """The weighted column sums, and `YᴴY`."""

    def term(span: _Span) -> tuple[Array, list[Array]]:
        panel, weights = _row_block(rows, scaler, span)
        panels = [panel(columns) for columns in blocking.panels]
        sums = [_weighted_sums(y, weights) for y in panels]
        return jnp.concatenate(sums), _products(panels, blocking)

    sums, products = _sum_over_blocks(term, rows, blocking, axis=0)
    return sums, _hermitian(products)


def _sum_over_rows(
    term: Callable[[Array, Array | None], T], rows: Rows, scaler: Scaler, blocking: Blocking
) -> T:
    def whole_rows(span: _Span) -> T:
        panel, weights = _row_block(rows, scaler, span)
        return term(panel(slice(None)), weights)

    return _sum_over_blocks(whole_rows, rows, blocking, axis=0)


def sums_and_squares(rows: Rows, scaler: Scaler, blocking: Blocking) -> tuple[Array, Array]:
    """The weighted column sums, and the diagonal of `YᴴY`."""

    def term(y: Array, weights: Array | None) -> tuple[Array, Array]:
        return _weighted_sums(y, weights), abs2(y).sum(0)

    return _sum_over_rows(term, rows, scaler, blocking)


def times_covariance(vectors: Array, rows: Rows, scaler: Scaler, blocking: Blocking) -> Array:
    """`V YᴴY`."""
    transposed = adjoint(vectors)
    return _sum_over_rows(
        lambda y, _: sum_of_outer(matmul(y, transposed), y, blocking.strip), rows, scaler, blocking
    )


def deflated_covariance(
    taken_out: tuple[Array, Array, Array], rows: Rows, scaler: Scaler, blocking: Blocking
) -> Array:
    """`RᴴR` for `R = (Y - Y AᴴZ) · scale_factor`, where `A` gives scores and `Z` their loadings.

    `R` is formed in the dtype of the scaler. Nothing cancels after that, so it is then rounded.
    """
    to_scores, loadings, scale_factor = taken_out

    def term(y: Array, _: Array | None) -> Array:
        rest = y - matmul(matmul(y, adjoint(to_scores)), loadings)
        rest = (rest * scale_factor).astype(rows.dtype)
        return sum_of_outer(rest, rest, blocking.strip)

    return _sum_over_rows(term, rows, scaler, blocking)


def count_strays(rows: Rows, scaler: Scaler, blocking: Blocking) -> Array:
    """How many entries of each column of `Y` are larger than 1."""
    return _sum_over_rows(lambda y, _: (abs(y) > 1).sum(0, y.real.dtype), rows, scaler, blocking)


def small_factor(rows: Rows, scaler: Scaler, blocking: Blocking) -> Array:
    """`F` of shape `(d + 1, d)` with `FᴴF = YᴴY`, by QR.

    The offset is carried by a column of ones and subtracted last, so that zeros stay zeros. LAPACK
    would sum their long runs of equal remainders with a bias.
    """
    (n, d), size = rows.x.shape, max(blocking.rows, min(len(rows.x), 4 * rows.x.shape[1]))

    def block(span: _Span) -> Array:
        panel, weights = _row_block(rows, scaler._replace(offset=None), span)
        ones = jnp.ones(size, rows.dtype) if weights is None else jnp.sqrt(weights)
        return jnp.column_stack(
            [panel(slice(None)), ones if span.fresh is None else ones * span.fresh]
        )

    def absorb(index: Array, triangle: Array) -> Array:
        return linalg.qr(jnp.concatenate([triangle, block(_Span.of(index, n, size))]), mode="r")

    if size == n > d:
        triangle = linalg.triangle(block(_Span(jnp.int32(0), n)))
    else:
        triangle = repeat(-(-n // size), absorb, jnp.zeros((d + 1, d + 1), scaler.shift.dtype))
    assert scaler.offset is not None
    return triangle[:, :d] - triangle[:, d:] * (scaler.offset * scaler.scale_factor)


def working_rows(rows: Rows, scaler: Scaler, blocking: Blocking) -> Array:
    """All of `Y` at once."""
    return _column_block(rows, scaler, _Span(jnp.int32(0), rows.x.shape[1]))


def gram(rows: Rows, scaler: Scaler, blocking: Blocking) -> Array:
    """`Y Yᴴ`."""

    def term(span: _Span) -> list[Array]:
        panels = [adjoint(_column_block(rows, scaler, span, part)) for part in blocking.panels]
        return _products(panels, blocking)

    return _hermitian(_sum_over_blocks(term, rows, blocking, axis=1))


def deflated_gram(
    scores: Array, scale_factor: Array, rows: Rows, scaler: Scaler, blocking: Blocking
) -> Array:
    """`R Rᴴ` for `R = (Y - QᴴQ Y) · scale_factor`, given orthonormal rows of scores `Q`.

    `R` is formed and rounded as in `deflated_covariance`.
    """

    def term(span: _Span) -> Array:
        y = _column_block(rows, scaler, span)
        rest = y - matmul(adjoint(scores), matmul(scores, y))
        rest = adjoint((rest * span.cut(scale_factor)).astype(rows.dtype))
        return sum_of_outer(rest, rest, blocking.strip)

    return _sum_over_blocks(term, rows, blocking, axis=1)


def to_sample_space(vectors: Array, rows: Rows, scaler: Scaler, blocking: Blocking) -> Array:
    """`V Yᴴ`."""
    vectors = spread(vectors, 1)  # as the columns are, or the compiler may gather those

    def term(span: _Span) -> Array:
        return matmul(span.cut(vectors, axis=1), adjoint(_column_block(rows, scaler, span)))

    return _sum_over_blocks(term, rows, blocking, axis=1)


def to_feature_space(vectors: Array, rows: Rows, scaler: Scaler, blocking: Blocking) -> Array:
    """`U Y`."""
    d, size = rows.x.shape[1], blocking.columns

    def write(index: Array, result: Array) -> Array:
        span = _Span.of(index, d, size, blocking.shards)._replace(fresh=None)
        part = matmul(vectors, _column_block(rows, scaler, span))
        return span.with_columns(result, part.astype(rows.dtype))

    if size == d:
        return matmul(vectors, working_rows(rows, scaler, blocking)).astype(rows.dtype)
    return repeat(-(-d // size), write, jnp.zeros((len(vectors), d), rows.dtype))
