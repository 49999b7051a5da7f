"""Means and covariances of a stack of data sets, in one pass and without cancellation.

A sample of rows gives a first guess of each column's mean and size. The pass sums the deviations
from that guess and their products, and the leftover mean is subtracted afterwards. That is
accurate when the guess was within about a standard deviation. The sums show whether it was, and if
not the pass is repeated from the mean that it found.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpca import _blocks
from jaxpca import _lanes as lanes
from jaxpca._blocks import Frame, standardise
from jaxpca._control import while_loop
from jaxpca._numerics import abs2, add_up, adjoint, matmul, power_of_two
from jaxpca._problem import Blocking, Rows
from jaxpca._stacks import count_members, each_member, in_chunks

# The squared error of the guess, in variances, that is accepted. Rounding grows by one plus this.
_GUESS_TOLERANCE = 2.0
_MAX_PASSES = 4

# From a shift and a gain (d, lanes) to the sums (d, lanes) and products (d, d, lanes).
Kernel = Callable[[Array, Array], tuple[Array, Array]]


class Scatter(NamedTuple):
    """Weighted moments, with the members in lanes. The mean is `shift + offset`."""

    n_samples: Array  # (lanes,)
    shift: Array  # (d, lanes)
    offset: Array  # (d, lanes)
    unit: Array  # (d, lanes), powers of two
    matrix: Array  # (d, d, lanes), or its diagonal: the covariance with ddof=0, in `unit`s


def _sum_together(terms: list[Array]) -> list[Array]:
    """Sum several arrays over their second axis in one loop, which reads the data once."""
    zeros = [np.zeros((), term.dtype) for term in terms]
    return lax.reduce(terms, zeros, lambda a, b: list(map(jnp.add, a, b)), (1,))


def _pivot(rows: Rows, by_sum: bool) -> Array:
    """The heaviest row `(members, 1, d)`. Deviations from it are exactly 0 in a constant column."""
    if rows.weights is None:
        return rows.x[:, :1]
    heaviest = rows.weights.argmax(1)
    if by_sum:  # indexing would gather sharded data
        chosen = jnp.arange(rows.x.shape[1]) == heaviest[:, None]
        return jnp.where(chosen[..., None], rows.x, 0).sum(1, keepdims=True)
    return each_member(lambda x, i: lax.dynamic_slice_in_dim(x, i, 1), rows.x, heaviest)


def _guess(rows: Rows, center: bool, blocking: Blocking) -> tuple[Array, Array]:
    """A shift near each column's mean and a unit near its spread, both `(d, lanes)`."""
    n, d = rows.x.shape[1:]
    pivot = _pivot(rows, by_sum=blocking.sample == n).astype(rows.dtype)
    origin = pivot if center else jnp.zeros_like(pivot)
    stride = n // blocking.sample
    taken = slice(stride // 2, stride * blocking.sample, stride)
    y = rows.x[:, taken].astype(rows.dtype) - origin
    count: Array | int = y.shape[1]
    if rows.weights is not None:
        weights = rows.weights[:, taken, None]
        y = jnp.where(weights == 0, 0, y * weights)
        count = weights.sum((1, 2)) + 1  # the pivot counts too
    if blocking.kernel == "entrywise":
        columns = [y[..., j] for j in range(d)]
        both = jnp.stack(_sum_together(columns + [abs(column) for column in columns]))
        sums, spread = both[:d], both[d:].real
    else:
        sums, spread = (lanes.fold(f, y.swapaxes(0, 1)).T for f in (jnp.positive, abs))
    pivot = jnp.broadcast_to(pivot[:, 0].T, sums.shape)
    shift = pivot + sums / count if center else jnp.zeros_like(sums)
    return shift, power_of_two(jnp.where(spread > 0, spread / count, abs(pivot)))


def _by_member(
    kernel: Callable[..., tuple[Array, Array]], rows: Rows, blocking: Blocking
) -> Kernel:
    def run(shift: Array, gain: Array) -> tuple[Array, Array]:
        frame = Frame(shift.T, None, gain.T)
        return lanes.to_lanes(
            each_member(functools.partial(kernel, blocking=blocking), rows, frame)
        )

    return run


def _transposed(rows: Rows) -> Kernel:
    """For small members: with the samples last, every operation runs along whole vectors."""
    x = rows.x.mT
    weights = None if rows.weights is None else rows.weights[:, None]

    def run(shift: Array, gain: Array) -> tuple[Array, Array]:
        y = standardise(x, weights, Frame(shift.T[..., None], None, gain.T[..., None]))
        sums = (y if weights is None else y * jnp.sqrt(weights)).sum(-1)
        return lanes.to_lanes((sums, matmul(y, adjoint(y)).conj()))

    return run


def _fused(rows: Rows) -> Kernel:
    """For small members: XLA sums the outer products as it forms them, with no library call."""
    weights = None if rows.weights is None else rows.weights[..., None]

    def run(shift: Array, gain: Array) -> tuple[Array, Array]:
        y = standardise(rows.x, weights, Frame(shift.T[:, None], None, gain.T[:, None]))
        sums = (y if weights is None else y * jnp.sqrt(weights)).sum(1)
        return lanes.to_lanes((sums, (y.conj()[..., None] * y[:, :, None]).sum(1)))

    return run


def _working_columns(rows: Rows, frame: Frame) -> list[Array]:
    """Each column as `(members, n)`, for a frame in lanes."""
    return [
        standardise(rows.x[..., j], rows.weights, jax.tree.map(lambda a, j=j: a[j, :, None], frame))
        for j in range(rows.x.shape[-1])
    ]


def _entrywise(rows: Rows) -> Kernel:
    """For very few columns: each entry of the upper triangle is one running sum."""
    d = rows.x.shape[-1]
    pairs = [(i, j) for i in range(d) for j in range(i, d)]

    def run(shift: Array, gain: Array) -> tuple[Array, Array]:
        y = _working_columns(rows, Frame(shift, None, gain))
        singles = y if rows.weights is None else [a * jnp.sqrt(rows.weights) for a in y]
        sums = _sum_together(singles + [y[i].conj() * y[j] for i, j in pairs])
        upper = dict(zip(pairs, sums[d:], strict=True))
        entries = [upper[i, j] if i <= j else upper[j, i].conj() for i, j in np.ndindex(d, d)]
        return jnp.stack(sums[:d]), jnp.stack(entries).reshape(d, d, -1)

    return run


def _kernel(rows: Rows, blocking: Blocking, diagonal_only: bool) -> Kernel:
    if diagonal_only:
        return _by_member(_blocks.sums_and_squares, rows, blocking)
    if blocking.kernel == "panels":
        return _by_member(_blocks.sums_and_products, rows, blocking)
    return {"entrywise": _entrywise, "fused": _fused, "transposed": _transposed}[blocking.kernel](
        rows
    )


def _scatter(rows: Rows, center: bool, blocking: Blocking, diagonal_only: bool) -> Scatter:
    n = rows.x.shape[1]
    if rows.weights is None:
        count = mass = jnp.full(1, n, jnp.finfo(rows.dtype).dtype)
    else:
        heaviest = rows.weights.max(1)
        count = rows.weights.sum(1)
        rows = Rows(rows.x, rows.weights / jnp.where(heaviest == 0, 1, heaviest)[:, None])
        mass = jnp.where(heaviest == 0, 1, count / jnp.where(heaviest == 0, 1, heaviest))
    count = jnp.broadcast_to(count, count_members(rows))
    shift, unit = _guess(rows, center, blocking)
    if rows.weights is not None:
        shift, unit = jnp.where(count == 0, 0, shift), jnp.where(count == 0, 1, unit)
    kernel = _kernel(rows, blocking, diagonal_only)

    def measure(shift: Array) -> tuple[Scatter, Array]:
        """The moments, and whether `shift` was too far from a mean to trust them."""
        sums, products = kernel(shift, 1 / unit)
        offset = sums / mass if center else jnp.zeros_like(sums)
        if diagonal_only:
            matrix = variances = products / mass - abs2(offset)
        else:
            matrix = products / mass - offset.conj()[:, None] * offset
            variances = lanes.diagonal(matrix)
        far = (abs2(offset) > _GUESS_TOLERANCE * variances).any()
        return Scatter(count, shift, offset * unit, unit, matrix), far

    def again(state: tuple[Scatter, Array, Array]) -> tuple[Scatter, Array, Array]:
        last, _, passes = state
        return *measure(last.shift + last.offset), passes + 1

    # The mean of m of n equal rows is off by under n/m variances, whichever rows they are.
    sure = rows.weights is None and n <= 4 * blocking.sample and blocking.kernel != "transposed"
    if not center or sure or blocking.sample == n:
        return measure(shift)[0]
    nothing = jnp.zeros_like(unit) if diagonal_only else jnp.zeros_like(shift[:, None] * shift)
    start = Scatter(count, shift, jnp.zeros_like(shift), unit, nothing)
    return while_loop(
        lambda state: state[1] & (state[2] < _MAX_PASSES),
        again,
        (start, jnp.bool(True), jnp.int32(0)),
    )[0]


def scatter(rows: Rows, center: bool, blocking: Blocking, diagonal_only: bool = False) -> Scatter:
    """The moments of each member. A member with no weight has count 0 and zeros throughout."""

    def chunk(part: Rows) -> Scatter:
        return lanes.from_lanes(_scatter(part, center, blocking, diagonal_only))

    return lanes.to_lanes(in_chunks(chunk, rows, blocking.members))


def variances_along(vectors: Array, rows: Rows, frame: Frame, blocking: Blocking) -> Array:
    """The variances `(k, lanes)` of the scores on `vectors`, for a frame in lanes."""

    def chunk(part: tuple[Array, Rows, Frame]) -> Array:
        if blocking.kernel != "entrywise":
            return each_member(functools.partial(_blocks.variances_along, blocking=blocking), *part)
        y = _working_columns(part[1], lanes.to_lanes(part[2]))
        scores = [
            add_up(column * entry[:, None] for column, entry in zip(y, vector, strict=True))
            for vector in lanes.to_lanes(part[0]).conj()
        ]
        return jnp.stack(_sum_together([abs2(score) for score in scores]), axis=1)

    stack = lanes.from_lanes(vectors), rows, lanes.from_lanes(frame)
    return in_chunks(chunk, stack, blocking.members).T
