"""What the body asks of whatever runs it.

A value is one number of each element, as an array of lanes. Vectors and matrices are Python lists
of values, so that each entry can live in a register. Several lanes may share an element as a group:
they then split its rows and the columns of its eigenvectors, and each holds all else.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from jax import Array, lax

from jaxpca._base.numerics import abs2

T = TypeVar("T")
U = TypeVar("U")
Vector = list[Array]
Matrix = list[Vector]
Upper = dict[tuple[int, int], Array]  # a Hermitian matrix's entries on and above the diagonal
Row = tuple[Vector, Array | None]  # with its weight
Reduction = Any  # `lax.add`, `lax.min` or `lax.max`


# How a GPU's threads divide a batch.
MAX_COLUMNS = 16  # each thread holds the matrix's triangle, and 17 columns would spill registers
THREADS = 128  # in a block


def group_size(d: int) -> int:
    """The threads that share an element."""
    return 1 if d <= 10 else 4


def combined(reductions: list[Reduction], terms: Iterable[Vector]) -> Vector:
    def combine(a: Vector, b: Vector) -> Vector:
        return [how(*pair) for how, *pair in zip(reductions, a, b, strict=True)]

    return functools.reduce(combine, terms)


# XLA's CPU compiler ends a kernel at a root or a division whose result has several users. These
# are for values that are not negative, and `abs`, which is free, is that one user.


def inverse(a: Array) -> Array:
    return abs(1 / a)


def square_root(a: Array) -> Array:
    return abs(lax.sqrt(a))


def inverse_root(a: Array) -> Array:
    return abs(lax.rsqrt(a))


class Backend:
    """The defaults are for a group of one, and straight-line code."""

    weighted = False

    def fold(self, term: Callable[[Vector, Any], Vector], reductions: list[Reduction]) -> Vector:
        """Reduce what `term` makes of each row and its weight, which may be None."""
        raise NotImplementedError

    def until(self, going: Callable[[T], Array], step: Callable[[T], T], state: T) -> T:
        """Step while any lane is going, or a fixed number of times that nearly always suffices."""
        raise NotImplementedError

    def repeat(self, times: int, step: Callable[[T], T], state: T) -> T:
        for _ in range(times):
            state = step(state)
        return state

    def fuse(self, stage: Callable[[T], U], values: T) -> U:
        """`stage(values)`, as one kernel."""
        return stage(values)

    def cosine(self, tangent: Array) -> Array:
        """Exactly 1 for a tangent of 0, so that a settled lane stays as it is."""
        return inverse_root(1 + abs2(tangent))

    def once(self, value: Array) -> Array:
        """A value on which all its users must agree, though copies of it could round apart."""
        return value

    def without(self, values: T, work: Callable[[], U]) -> tuple[T, U]:
        """Do work that needs all the registers, and then get `values` back."""
        return values, work()

    def share(self, vector: Vector) -> Vector:
        """This lane's entries of a vector."""
        return vector

    def whole(self, share: Vector) -> Vector:
        """The vector of which each lane in the group has a share."""
        return share

    def total(self, value: Array) -> Array:
        """The sum over the group."""
        return value
