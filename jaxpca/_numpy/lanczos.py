"""The leading eigenpairs of an operator, by thick-restart block Lanczos (Wu and Simon, 2000)."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from jaxpca._base.floats import epsilon, wide_dtype
from jaxpca._base.numerics import adjoint
from jaxpca._numpy.directions import lengths, orthonormal

Times = Callable[[np.ndarray], np.ndarray]  # V ↦ V S
Stop = Callable[[np.ndarray, np.ndarray], bool]  # given the values and their residuals


class Pairs(NamedTuple):
    values: np.ndarray  # (k,), falling
    vectors: np.ndarray  # (k, d)
    residuals: np.ndarray  # (k,), the lengths of `v S - λ v`
    steps: int = 0
    converged: bool = True

    @classmethod
    def none(cls, d: int, dtype: np.dtype) -> Self:
        return cls(np.zeros(0), np.zeros((0, d), dtype), np.zeros(0))


class Effort(NamedTuple):
    """The options of an iteration."""

    tol: float  # the residual at which it stops, as a share of the largest variance
    max_steps: int  # a step multiplies as many vectors as are wanted, or one block if that is more
    seed: tuple[int, ...]
    by_magnitude: bool = False  # whether the values of largest `|λ|` are wanted
    start: np.ndarray | None = None  # (m, d), rows that the first block spans


def _next_block(
    rows: np.ndarray, basis: np.ndarray, size: float, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Orthonormal rows outside `basis` that span `rows`, and the coordinates of `rows` in them.

    `rows` are what one projection has left of products of about this `size`.
    """
    eps, block = epsilon(rows.dtype), rows
    while True:
        squares, rotation = np.linalg.eigh(block @ adjoint(block))
        # Where the space is invariant, only rounding is left. A random direction goes on.
        lost = squares <= max((eps * size) ** 2, np.finfo(rows.dtype).tiny)
        norms = np.sqrt(np.maximum(squares, eps * squares[-1]))
        block = (adjoint(rotation) / np.where(lost, 1, norms)[:, None]) @ block
        if lost.any():
            block[lost] = random.normal(size=block[lost].shape) / np.sqrt(block.shape[1])
        block -= (block @ adjoint(basis)) @ basis
        # A row that has lost much of its length is left with rounding errors along the basis.
        if np.linalg.eigvalsh(block @ adjoint(block))[0] > 0.25:
            block = orthonormal(block)
            return block, rows @ adjoint(block)
        size = 1


def has_room(d: int, count: int) -> bool:
    """Whether a search space with blocks of up to `count + 2` vectors fits in `d` dimensions."""
    return d > 6 * count + 52


def _iterate(
    times: Times, d: int, dtype: np.dtype, count: int, width: int, effort: Effort, is_done: Stop
) -> Pairs:
    keep = count + max(count // 2, width)  # the Ritz vectors that survive a restart
    room = keep + max(3 * width, count, 40)
    random = np.random.default_rng(effort.seed)
    basis = np.empty((room + width, d), dtype)
    basis[:width] = random.normal(size=(width, d))
    if effort.start is not None:  # a faint random part keeps the rows independent
        basis[: len(effort.start)] *= 1e-6 / np.sqrt(d)
        basis[: len(effort.start)] += effort.start
    basis[:width] = orthonormal(basis[:width].astype(wide_dtype(dtype)))
    projected = np.zeros((room, room), wide_dtype(dtype))
    size = coupled = products = 0
    while True:
        block, size = slice(size, size + width), size + width
        images = times(basis[block]).astype(dtype, order="C")
        products += width
        norm = lengths(images).max()
        # But for rounding, the images lie along the new block, this one and the one before it.
        coordinates = images @ adjoint(basis[coupled:size])
        images -= coordinates @ basis[coupled:size]
        projected[block, coupled:size] = coordinates
        basis[size : size + width], coupling = _next_block(images, basis[:size], norm, random)
        coupled = block.start

        is_full = size + width > room
        if size <= count or not (is_full or width >= count):
            continue
        values, rotation = np.linalg.eigh(projected[:size, :size])
        order = np.argsort(abs(values) if effort.by_magnitude else values, kind="stable")[::-1]
        values, rotation = values[order], adjoint(rotation)[order]
        residuals = lengths(rotation[:count, block] @ coupling)
        steps, done = products // max(count, width), is_done(values[:count], residuals)
        if done or steps >= effort.max_steps:
            vectors = rotation[:count].astype(dtype) @ basis[:size]
            vectors = orthonormal(vectors.astype(projected.dtype))
            return Pairs(values[:count], vectors, residuals, steps, done)
        if is_full:
            basis[:keep] = rotation[:keep].astype(dtype) @ basis[:size]
            basis[keep : keep + width] = basis[size : size + width]
            projected[:] = 0
            projected[:keep, :keep] = np.diag(values[:keep])
            size, coupled = keep, 0


def lanczos(
    times: Times, d: int, dtype: np.dtype, count: int, width: int, effort: Effort, is_done: Stop
) -> Pairs:
    """For a Hermitian `S` whose side `d` is many blocks."""
    pairs = _iterate(times, d, dtype, count, width, effort, is_done)
    if width >= count or not pairs.converged:
        return pairs
    # A block finds no more copies of a repeated eigenvalue than it has vectors.
    order, reach = np.argsort(-pairs.values), width - 1
    values = pairs.values[order]
    blur = 20 * (pairs.residuals[order] + epsilon(dtype) * abs(values))
    if (values[:-reach] - values[reach:] < blur[:-reach] + blur[reach:]).any():
        return _iterate(times, d, dtype, count, count, effort, is_done)
    return pairs
