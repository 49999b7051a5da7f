"""How the work is cut up: elements into tiles, and an element's data into blocks."""

import math
from typing import NamedTuple, Self

import jax
import numpy as np

from jaxpca._base.batches import batch_size
from jaxpca._base.numerics import SHORT_STRIP, TWO_LANES, strip_length
from jaxpca._base.platforms import Platform
from jaxpca._base.program import shard_count
from jaxpca._data.blocks import Blocking
from jaxpca._data.groups import GroupSource, block_length
from jaxpca._data.matrices import OperatorSource
from jaxpca._data.problem import Options, Problem, Signs, Source
from jaxpca._data.sparse import SparseSource
from jaxpca._engine.tuning import GRAM_FROM, MB, TUNING

VECTOR = 16  # float32 entries in the widest vector register
_SQUARES_HELD = 4  # about, by a direct solver
_SMALL_SIDE = 256
_SHARDED_BLOCKS = 8


class Shape(NamedTuple):
    """What a plan depends on, besides the options and the platform."""

    elements: int
    n: int | None  # None for a given covariance, and for groups their mean size
    d: int
    dtype: np.dtype
    shards: int  # the devices that it may be split between
    sparse: bool = False
    grouped: bool = False  # the elements are groups of the rows of one table
    spare: float = math.inf  # the entries of the largest matrix that there is room to solve
    operator: bool = False  # known only by its products
    may_cancel: bool = False  # sparse, and weights may fill more columns than it holds dense
    signs: Signs = "positive"
    warm: bool = False  # there is an `init`
    divided: bool = False  # there is a given `scale`

    @classmethod
    def of_source(cls, source: Source) -> Self:
        n, d = source.sides
        shape = cls(batch_size(source), n, d, source.dtype, 1, signs=source.signs)
        if isinstance(source, SparseSource):
            may_cancel = source.weights is not None and not source.x.layout.holds_all_full
            return shape._replace(sparse=True, may_cancel=may_cancel)
        if isinstance(source, GroupSource):
            rows = source.sides[0]
            shape = shape._replace(
                n=-(-rows // shape.elements), grouped=True, spare=rows * d / _SQUARES_HELD
            )
        shards = max(map(shard_count, jax.tree.leaves(source)))
        if shards > 1 and shape.elements == 1:
            shape = shape._replace(spare=(n or d) * d / shards / _SQUARES_HELD)
        return shape._replace(shards=shards, operator=isinstance(source, OperatorSource))

    @classmethod
    def of(cls, problem: Problem) -> Self:
        return cls.of_source(problem.source)._replace(
            elements=batch_size(problem),
            warm=problem.start.init is not None,
            divided=problem.scale is not None,
        )

    @property
    def sharded(self) -> bool:
        return self.shards > 1

    @property
    def element_bytes(self) -> int:
        return (self.n or self.d) * self.d * self.dtype.itemsize

    @property
    def work(self) -> int:
        """As bytes of data. In a batch, solving the matrices counts too."""
        solving = 64 * min(self.n or self.d, self.d) ** 2 if self.elements > 1 else 0
        return self.elements * (self.element_bytes + solving)

    def is_unblocked(self, platform: Platform) -> bool:
        """Whether there is so little to do that compiling matters more than running."""
        return self.work <= TUNING[platform].unblocked_bytes

    def size(self, options: Options) -> int:
        """Of the matrix that is solved: `n` where the Gram matrix stands in for the covariance."""
        wants_columns = options.implementation == "mosaic" or options.solver == "ascent"
        if self.n is None or self.grouped or wants_columns:
            return self.d
        return min(self.n, self.d) if self.d >= GRAM_FROM or options.solver == "svd" else self.d

    def has_room_for(self, size: int) -> bool:
        """Whether a matrix of this side is small, or small beside a table of groups or a shard."""
        return size**2 <= max(self.spare, _SMALL_SIDE**2)

    def is_wide_at(self, length: int) -> bool:
        """Whether a group of so many rows is best padded to them, and solved as a wide table."""
        return self.grouped and length < self.d and self.d >= GRAM_FROM

    def usual_length(self, options: Options) -> int:
        """Of the groups. Under half of them can be longer."""
        return max(2 * (self.n or 1), options.k)


def even_size(total: int, most: int, multiple: int = VECTOR) -> int:
    """The size of the fewest equal pieces of about `most` that cover `total`."""
    pieces, multiple = -(-total // max(most, 1)), multiple if most >= multiple else 1
    return min(total, -(-total // (pieces * multiple)) * multiple)


def _by_entry(shape: Shape, platform: Platform) -> bool:
    """Whether the entrywise kernel forms the covariance. Its code grows as the square of `d`."""
    most = 4 if shape.is_unblocked(platform) else TUNING[platform].entrywise_up_to
    is_dense_batch = shape.elements > 1 and not shape.sparse
    # A longer running sum would lose too many digits.
    return is_dense_batch and shape.d <= most and (shape.n or 1) <= SHORT_STRIP


def tile_size(shape: Shape, platform: Platform, calls_library: bool) -> int:
    if shape.sharded:
        return shape.elements
    tuning = TUNING[platform]
    # The entrywise kernel makes no centred copy, which leaves twice the cache for the data.
    room = tuning.tile_bytes * (1 + (platform == "cpu" and _by_entry(shape, platform)))
    most = room // max(shape.element_bytes, shape.d * min(shape.d, GRAM_FROM) * 4)
    most = max(most, min(4 * most, 4 * VECTOR))  # a few vectors of elements are worth more cache
    if shape.is_unblocked(platform):
        most = shape.elements
    elif shape.grouped:  # the square arrays of a tile must not outgrow the table
        most = min(most, shape.elements * (shape.n or 1) // (4 * shape.d))
    if calls_library or platform == "cpu":
        most = min(most, tuning.max_tile)
    return even_size(shape.elements, most, 1 if calls_library else VECTOR)


def group_size(shape: Shape, tile: int, one_by_one: bool) -> int:
    """How many unresolved elements are solved again at a time."""
    if shape.sharded:  # gathering would move data between devices
        return shape.elements
    return 1 if one_by_one else even_size(tile, max(tile // 16, VECTOR))


def _sample_rows(shape: Shape) -> int:
    """Those that give the guess of the mean. With √n, one stray entry cannot spoil it."""
    n = shape.n or 1
    if n <= (32 if shape.elements > 1 else 64):  # a guess from all rows needs no check
        return n
    return max(16, min(round(math.sqrt(n)), MB // (4 * shape.d)))


def _block_depth(side: int, length: int, blocks: float, formed: bool) -> int:
    """The terms of a product in one block, which must be enough to pay for adding it up."""
    depth = max(math.ceil(length / blocks), min(1024 if formed else 64, length // 8))
    return max(depth, min(side, length // 2)) if formed and side > 1024 else depth


def _group_blocking(shape: Shape, platform: Platform, deflated: bool) -> Blocking:
    """As many blocks at a time as a tile of groups usually has, if there is room."""
    size, d = shape.n or 1, shape.d
    rows = block_length(size, d)
    room = TUNING[platform].block_bytes // (rows * d * shape.dtype.itemsize)
    blocks = tile_size(shape, platform, calls_library=False) * (size // rows + 1)
    blocks = even_size(blocks, min(room, blocks) // (4 if deflated else 1))
    entrywise = _by_entry(shape._replace(n=rows), platform)
    return Blocking(entrywise, rows, d, min(_sample_rows(shape), max(rows, 4)), blocks=blocks)


def _sharded_blocking(whole: Blocking, shape: Shape, route: str, deflated: bool) -> Blocking:
    """Each block costs a collective, so only the passes in 64 bits are cut up, for their memory."""
    length = whole.columns if route == "gram" else whole.rows
    # A matrix is formed from data that is spread over all devices. Other data stays as it is.
    shards = math.gcd(length, shape.shards) if route == "matrix-free" else shape.shards
    if not deflated or shape.elements > 1 or route == "factor" or length % shards:
        return whole
    size = -(-length // (_SHARDED_BLOCKS * shards)) * shards
    rows, columns = (whole.rows, size) if route == "gram" else (size, whole.columns)
    return whole._replace(rows=rows, columns=columns, shards=shards)


def choose_blocking(
    shape: Shape, platform: Platform, route: str, deflated: bool = False
) -> Blocking:
    """For the first pass of a route, or for the `deflated` passes of its later rounds."""
    if shape.grouped:
        return _group_blocking(shape, platform, deflated)
    tuning, n, d = TUNING[platform], shape.n or 1, shape.d
    whole = Blocking(_by_entry(shape, platform), rows=n, columns=d, sample=n)
    if shape.sharded:
        return _sharded_blocking(whole, shape, route, deflated)

    # How a product is summed. It has `side` rows and columns, and `length` terms.
    side, length = (n, d) if route == "gram" else (d, n)
    formed = route != "matrix-free"
    is_large = side >= tuning.split_from and shape.element_bytes >= tuning.block_bytes
    split = formed and is_large and shape.dtype == np.float32 and not deflated
    strip = strip_length(side * formed, side < 8, split) if side < tuning.strips_below else None
    whole = whole._replace(strip=strip, split=split, implicit=shape.sparse and not formed)
    if shape.is_unblocked(platform):
        return whole

    # How the data is cut up.
    blocks = max(shape.element_bytes / tuning.block_bytes, 1)
    if not shape.sparse:  # whose blocks must not grow with its dense size
        blocks = min(blocks, tuning.max_blocks * (2 if split else 1))  # split terms need room
    deep = _block_depth(side, length, blocks, formed)
    if deflated:  # a block is in 64 bits, and its remainder needs room beside it
        deep = math.ceil(deep / 4)
    multiple, is_narrow = strip or VECTOR, side < tuning.panels_from
    if platform == "cpu" and shape.elements == 1 and is_narrow and formed and not deflated:
        # The library gives so narrow a product to one core, unless it comes in lanes of strips.
        whole, multiple = whole._replace(strip=SHORT_STRIP), TWO_LANES
        deep = deep // multiple * multiple or deep
    deep = even_size(length, deep, multiple)
    across = even_size(side, math.ceil(side / blocks))
    rows, columns = (across, deep) if route == "gram" else (deep, across)
    has_panels = formed and not split and not is_narrow and length >= 1024
    middle = even_size(side, -(-side // 2)) if has_panels else None
    return whole._replace(rows=rows, columns=columns, sample=_sample_rows(shape), middle=middle)
