"""The mean and covariance of several sets of rows together (Chan, Golub and LeVeque, 1983).

The result is the heaviest part plus a correction from each of the others, so nothing cancels. It
serves NumPy and JAX arrays alike.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxpca._base.floats import power_of_two, two_sum
from jaxpca._base.numerics import abs2, diagonal, namespace, root


class Part(NamedTuple):
    """Some rows, whose covariance with ddof=0 is `unit[i] * matrix[i, j] * unit[j]`."""

    share: Any  # of the weight of all parts
    mean: Any
    mean_error: Any  # what rounding has taken from it
    unit: Any
    matrix: Any  # or only its diagonal

    def down(self, a: Any) -> Any:
        """A number for each column, laid along the first axis of the matrix."""
        return a[:, None] if self.matrix.ndim == 2 else a


def alone(a: Any) -> Any:
    return a


def in_unit(matrix: Any, part: Part, unit: Any) -> Any:
    """A new array: a matrix of this part, in other units."""
    ratio = namespace(unit).where(part.share == 0, 0, part.unit / unit)
    matrix = matrix * part.down(ratio)
    matrix *= ratio
    return matrix


def merge(base: Part, other: Part, total: Callable, greatest: Callable) -> tuple[Part, Any]:
    """The `base` with the mean and units of all rows, and what its matrix lacks of theirs.

    `total` and `greatest` reduce over all the others. For one, they leave it `alone`.
    """
    xp = namespace(base.mean, other.mean)
    apart = (other.mean - base.mean) + (other.mean_error - base.mean_error)
    apart = xp.where(other.share == 0, 0, apart)
    move = total(other.share * apart)
    mean, mean_error = two_sum(base.mean, move + base.mean_error)

    def spread(part: Part, offset: Any) -> Any:
        variances = diagonal(part.matrix) if part.matrix.ndim == 2 else part.matrix.real
        return root(part.share) * xp.maximum(part.unit * root(variances), abs(offset))

    unit = power_of_two(greatest(xp.maximum(spread(base, move), spread(other, apart - move))))

    def between(part: Part, offset: Any) -> Any:
        """What the `offset` of a part's mean from that of all rows adds."""
        return part.down(part.share * offset.conj() / unit) * (offset / unit)

    kept, change = in_unit(base.matrix, base, unit), in_unit(other.matrix, other, unit)
    change -= kept
    change *= other.share
    change += between(other, apart - move)
    change = total(change)
    change += between(base, move)
    return Part(1, mean, mean_error, unit, kept), change


def about_zero(mean: Any, unit: Any, variances: Any, matrix: Any) -> tuple[Any, Any, Any]:
    """The last three for squares and products about 0, and not the mean. `matrix` may be None."""
    wider = power_of_two(namespace(unit).maximum(unit * root(variances), abs(mean)))
    ratio, offset = unit / wider, mean / wider
    if matrix is not None:
        matrix = matrix * ratio[:, None] * ratio + offset.conj()[:, None] * offset
    return wider, variances * ratio * ratio + abs2(offset), matrix
