"""Sparse matrices inside a program: their products, and dense blocks of them."""

import dataclasses
import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpca._base.control import while_loop
from jaxpca._base.floats import working_dtype
from jaxpca._base.numerics import abs2

# A product adds its terms one by one, which loses digits. So it adds about this many at a time.
_STRIP = 256
_SCATTERED = 2**12  # entries at a time, at least
FULL = 2 / 3  # only in a fuller column can the squared mean be over twice the variance


def depth_for(length: int) -> int:
    """How often a line of this `length` must be cut into strips."""
    return 0 if length <= 2 * _STRIP else 1 + depth_for(length // _STRIP + 2)


class Round(NamedTuple):
    """Which terms a round of a sum adds up, in two forms. Neighbouring terms go together."""

    starts: Array  # (sums + 1,), the first term of each sum
    targets: Array  # (terms,), the sum of each term; rising


def _by_starts(values: Array, minor: Array, terms: Round, dense: Array) -> Array:
    """A CPU has a kernel for this form."""
    from jax.experimental.sparse import BCSR  # it takes a while to import

    return BCSR((values, minor, terms.starts), shape=(len(terms.starts) - 1, len(dense))) @ dense


def _by_targets(values: Array, minor: Array, terms: Round, dense: Array) -> Array:
    """Elsewhere BCSR would find the targets anew for each product, and add them unsorted."""
    products = values[:, None] * dense.at[minor].get(mode="clip")
    count = len(terms.starts) - 1
    return jax.ops.segment_sum(products, terms.targets, count, indices_are_sorted=True)


class Compressed(NamedTuple):
    """A matrix in CSR or CSC form, whose lines are its rows or its columns. Padding may follow."""

    major: Any  # (entries,), the index of each entry's line
    minor: Any  # (entries,), its index along that line
    values: Any  # (entries,)
    starts: Any  # (lines + 1,)
    rounds: tuple[Round, ...] = ()  # of a product's sum

    @classmethod
    def of(cls, major: Array, minor: Array, values: Array, count: int) -> Self:
        return cls(major, minor, values, jnp.searchsorted(major, lax.iota("int32", count + 1)))

    def in_strips(self, depth: int) -> Self:
        """A line's sum is cut wherever the count of all terms passes a multiple of the strip."""
        starts, major, rounds = self.starts, self.major, []
        for _ in range(depth):
            firsts = lax.iota("int32", len(starts)) + starts // _STRIP
            targets = major + lax.iota("int32", len(major)) // _STRIP
            strip = lax.iota("int32", len(starts) + len(major) // _STRIP + 1)
            line = jnp.searchsorted(firsts, strip, "right") - 1
            cuts = jnp.clip((strip - line) * _STRIP, starts[line], starts[-1])
            rounds.append(Round(cuts, targets))
            starts, major = firsts, line[:-1]
        return self._replace(rounds=(*rounds, Round(starts, major)))

    def times(self, dense: Array) -> Array:
        values, minor = self.values.astype(dense.dtype), self.minor
        for terms in self.rounds:
            operands = values, minor, terms, dense
            dense = lax.platform_dependent(*operands, cpu=_by_starts, default=_by_targets)
            values, minor = jnp.ones(len(dense), dense.dtype), lax.iota("int32", len(dense))
        return dense

    def sums(self, terms: Array) -> Array:
        """Of one term for each entry, along each line."""
        ones = jnp.ones((1, 1), terms.dtype)
        return self._replace(values=terms, minor=jnp.zeros_like(self.minor)).times(ones)[:, 0]

    def along_major(self, a: Array) -> Array:
        return a.at[self.major].get(mode="clip")


def _within(block: Array, start: Array, major: Array, minor: Array) -> Any:
    return block.at[jnp.where(major < start, len(block), major - start), minor]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _block(shape: tuple[int, int], lines: Compressed, start: Array) -> Array:
    entries, end = len(lines.values), len(lines.starts) - 1
    # Half of an average block's entries. A GPU waits for the host in each turn of the loop.
    size = min(max(entries * shape[0] // (2 * end), _SCATTERED), entries)
    last = lines.starts[jnp.minimum(start + shape[0], end)]

    def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        block, at = state
        major, minor, values = (lax.dynamic_slice_in_dim(a, at, size) for a in lines[:3])
        return _within(block, start, major, minor).set(values, mode="drop"), at + size

    empty = jnp.zeros(shape, lines.values.dtype), lines.starts[start]
    return while_loop(lambda state: state[1] < last, step, empty)[0]


@_block.defjvp
def _block_jvp(shape: tuple[int, int], primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """From all entries, as a loop of unknown length has no transpose."""
    (lines, start), change = primals, tangents[0].values
    moved = _within(jnp.zeros(shape, change.dtype), start, lines.major, lines.minor)
    return _block(shape, lines, start), moved.add(change, mode="drop")


class Layout(NamedTuple):
    """The static part of a sparse matrix."""

    n: int
    d: int
    full: int  # columns that are also held dense
    depths: tuple[int, int]  # of the rows' sums and of the columns'
    tame: bool = False  # known to need no search for wild entries
    holds_all_full: bool = False  # known to have room for all columns that its weights fill


def most_full(entries: int, n: int, d: int) -> int:
    return min(d, int(entries / (FULL * n)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sparse:
    """A mean subtracted after a product cancels in a nearly full column, so those stay dense."""

    by_row: Compressed
    by_column: Any  # Compressed, or None where only rows are read
    layout: Layout = dataclasses.field(metadata={"static": True})
    full: Any = None  # (m,), the fullest columns
    dense: Any = None  # (n, m), their entries

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.by_row.values.shape[:-1], self.layout.n, self.layout.d

    @property
    def dtype(self) -> np.dtype:
        return self.by_row.values.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def block(self, start: Array, size: int, axis: int) -> Array:
        """Dense, `size` rows or columns from `start` on."""
        if axis == 0:
            return _block((size, self.layout.d), self.by_row, start)
        return _block((size, self.layout.n), self.by_column, start).T


def from_coordinates(rows: Array, columns: Array, values: Array, n: int, d: int) -> Sparse:
    """In any order. Entries at one place add up, and those outside the matrix are padding."""
    inside = (rows < n) & (columns < d)
    rows, columns = (jnp.where(a < 0, a + side, a) for a, side in ((rows, n), (columns, d)))
    rows, columns = jnp.where(inside, rows, n), jnp.where(inside, columns, 0)
    rows, columns = (jnp.append(a, end).astype("int32") for a, end in ((rows, n), (columns, 0)))
    values = jnp.pad(jnp.where(inside, values, jnp.zeros_like(values)), (0, 1))

    size, down, across = len(rows), jnp.diff(rows), jnp.diff(columns)
    entries = rows, columns, lax.iota("int32", size)
    ordered = ((down > 0) | ((down == 0) & (across >= 0))).all()
    rows, columns, order = lax.cond(ordered, lambda: entries, lambda: lax.sort(entries, num_keys=2))
    slots = jnp.pad((jnp.diff(rows) != 0) | (jnp.diff(columns) != 0), (1, 0)).cumsum(dtype="int32")
    rows = jnp.full_like(rows, n).at[slots].set(rows)
    columns = jnp.zeros_like(columns).at[slots].set(columns)
    # Repeated integers and booleans add up in their own type, as they do in a dense copy.
    dtype = working_dtype(values.dtype)
    if values.dtype == bool:
        values = jnp.zeros_like(values).at[slots].max(values[order])
    else:
        values = values if values.dtype.kind in "iu" else values.astype(dtype)
        values = jax.ops.segment_sum(values[order], slots, size)
    values = values.astype(dtype)

    major, order = lax.sort((jnp.where(rows < n, columns, d), entries[2]), num_keys=1)
    by_column = Compressed.of(major, jnp.minimum(rows, n - 1)[order], values[order], d)
    layout = Layout(n, d, most_full(size, n, d), (depth_for(d), depth_for(n)))
    return Sparse(Compressed.of(rows, columns, values, n), by_column, layout)


def as_coordinates(x: Any) -> Any:
    """A BCOO or a BCSR, as a BCOO with one entry for each value."""
    x = x.to_bcoo() if hasattr(x, "to_bcoo") else x
    return x.update_layout(n_batch=0, n_dense=0) if x.n_batch or x.n_dense else x


def as_sparse(x: Any) -> Sparse:
    """Of a BCOO or a BCSR, unless it is one already."""
    if isinstance(x, Sparse):
        return x
    x = as_coordinates(x)
    rows, columns = x.indices.astype("int32").T
    return from_coordinates(rows, columns, x.data, *x.shape)


def prepared(x: Sparse, weights: Array | None) -> tuple[Sparse, Array | None]:
    """Ready for products, and with nothing wild left in a row of weight 0."""
    (n, d, m, depths, tame, _), by_row, by_column = x.layout, x.by_row, x.by_column
    if weights is not None and not tame:
        wild = ~(abs2(by_row.values) < jnp.finfo(x.dtype).max / 2**20)
        dropped = (weights == 0) & jnp.zeros(n, bool).at[by_row.major].max(wild, mode="drop")
        weights = jnp.where(dropped, 0, weights)
        by_row = by_row._replace(values=jnp.where(by_row.along_major(dropped), 0, by_row.values))
        if by_column is not None:
            values = jnp.where(dropped[by_column.minor], 0, by_column.values)
            by_column = by_column._replace(values=values)
    full, dense = jnp.zeros(0, "int32"), jnp.zeros((n, 0), x.dtype)
    if m:
        shares = 1 if weights is None else by_row.along_major(lax.stop_gradient(weights))
        counts = jnp.where(by_row.values == 0, 0, shares).astype("float32")
        full = lax.top_k(jax.ops.segment_sum(counts, by_row.minor, d), m)[1]
        slots = jnp.full(d, m, "int32").at[full].set(lax.iota("int32", m))
        at = by_row.major, slots[by_row.minor]
        dense = jnp.zeros((n, m), x.dtype).at[at].add(by_row.values, mode="drop")
    by_column = by_column and by_column.in_strips(depths[1])
    return Sparse(by_row.in_strips(depths[0]), by_column, x.layout, full, dense), weights
