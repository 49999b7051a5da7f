"""A model's functions of each row. The formulas take NumPy arrays or JAX arrays alike."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Self

import jax
import numpy as np

from jaxpca._base.floats import epsilon
from jaxpca._base.numerics import abs2, adjoint, divide, matmul, namespace, root
from jaxpca._base.results import PCAResult
from jaxpca._model.mean import exact_mean, own_remainder


class Axes(NamedTuple):
    """What a projection needs of a model."""

    components: Any  # (..., k, d)
    variances: Any  # (..., k)
    mean: Any  # (..., d)
    scale: Any  # (..., d)
    noise: Any = None  # (...), the variance in every other direction
    mean_remainder: Any = None  # (..., d)
    # These two are for rows with missing entries.
    total: Any = None  # (...), the total variance
    n_samples: Any = None  # (...), the number of rows that were fitted, where that is known

    @classmethod
    def of(cls, model: PCAResult, noise: Any = None) -> Self:
        fields = model.components, model.explained_variance, model.mean, model.scale
        return cls(*fields, noise, model.mean_remainder)

    def on_host(self) -> Self:
        """In NumPy, with all the digits of the mean in one array."""
        axes = self._replace(mean=exact_mean(self.mean, self.mean_remainder), mean_remainder=None)
        return jax.tree.map(np.asarray, axes)

    @property
    def low_digits(self) -> Any:
        """What `mean` lacks of the mean, for each row."""
        if self.mean_remainder is None:
            return 0
        remainder = jax.lax.stop_gradient(self.mean_remainder)
        return own_remainder(self.per_row(self.mean), self.per_row(remainder))

    @property
    def unseen(self) -> Any:
        """The columns in which `fit_missing` found no value. A failed model has none."""
        xp = namespace(self.mean, self.variances)
        return xp.isnan(self.mean) & ~xp.isnan(self.variances).any(-1, keepdims=True)

    @property
    def lacking(self) -> Any:
        """The number of directions besides the components."""
        return (~self.unseen).sum(-1, self.scale.dtype) - self.components.shape[-2]

    def per_row(self, field: Any) -> Any:
        """A field `(..., d)` with an axis for the rows, if the model is a batch."""
        return field[..., None, :] if self.components.ndim > 2 else field


Gives = Literal["scores", "samples", "number", "two numbers"]


class RowFunction(NamedTuple):
    """A formula, and what an implementation must give it for each row.

    "deviations" are the rows centred and scaled, and "scores" their products with the components,
    which a sparse row gives without being made dense. "coordinates" are the rows as they are.
    "incomplete rows" are the deviations and a mask of the entries that are there, in JAX arrays.
    """

    formula: Callable[[Axes, Any], Any]
    takes: Literal["deviations", "scores", "coordinates", "incomplete rows"]
    gives: Gives


def uncentred(axes: Axes, y: Any) -> Any:
    """Centred and scaled rows, in the units of the data."""
    return (y * axes.per_row(axes.scale) + axes.low_digits) + axes.per_row(axes.mean)


def _white(axes: Axes, scores: Any) -> Any:
    return divide(scores, axes.per_row(root(axes.variances)))


def _samples(axes: Axes, scores: Any) -> Any:
    return uncentred(axes, matmul(scores, axes.components))


def _samples_of_white(axes: Axes, scores: Any) -> Any:
    return _samples(axes, scores * axes.per_row(root(axes.variances)))


def _split(axes: Axes, y: Any) -> tuple[Any, Any]:
    """Each row's scores, and what they leave of it.

    Large scores leave their rounding behind, along the components. A second pass takes it back.
    """
    v = axes.components
    scores = matmul(y, adjoint(v))
    left = y - matmul(scores, v)
    missed = matmul(left, adjoint(v))
    left = left - matmul(missed, v)
    # A component that spans large columns is off by ε, and so leaves ε of their entries behind.
    is_rounding = abs(left) < 2 * epsilon(axes.variances.dtype) * abs(y)
    left = namespace(left).where(is_rounding, 0, left)
    whole = v.shape[-2] == v.shape[-1]
    return scores + missed, 0 * y if whole else left  # NaN stays NaN


def _t2(axes: Axes, scores: Any) -> Any:
    return abs2(scores * axes.per_row(divide(1, root(axes.variances)))).sum(-1)


def _log_density(axes: Axes, y: Any) -> Any:
    xp, (scores, left), (k, d) = namespace(y), _split(axes, y), axes.components.shape[-2:]
    noise = xp.asarray(axes.noise, scores.real.dtype)[..., None]
    noise = xp.where((noise >= 0) & (noise < xp.inf), noise, xp.nan)
    noise = xp.broadcast_to(noise, (*axes.mean.shape[:-1], 1))
    variances = xp.where(axes.variances >= noise, axes.variances, noise)
    distance = abs2(scores / axes.per_row(xp.sqrt(variances))).sum(-1)
    volume = axes.per_row(xp.log(variances)).sum(-1)
    volume += 2 * axes.per_row(xp.log(axes.scale)).sum(-1)
    if k < d:
        distance += abs2(left / axes.per_row(xp.sqrt(noise))).sum(-1)
        volume += axes.per_row(axes.lacking[..., None] * xp.log(noise)).sum(-1)
    parts = 2 if xp.iscomplexobj(scores) else 1  # real numbers in an entry
    columns = axes.per_row(~axes.unseen).sum(-1, volume.dtype)
    return -parts / 2 * (distance + volume + columns * math.log(2 * math.pi / parts))


@functools.cache
def kernel_scores(centered: bool, whiten: bool) -> RowFunction:
    """For the rows of a kernel, from which the training kernel's column means are subtracted."""

    def formula(axes: Axes, y: Any) -> Any:
        if centered:  # the coefficients sum to 0, but only to within their rounding
            counted = axes.per_row(~axes.unseen).sum(-1, y.real.dtype, keepdims=True)
            y = y - y.sum(-1, keepdims=True) / counted
        scores = matmul(y, adjoint(axes.components))
        return _white(axes, scores) if whiten else scores

    return RowFunction(formula, "deviations", "scores")


SCORES = RowFunction(lambda axes, scores: scores, "scores", "scores")
WHITE_SCORES = RowFunction(_white, "scores", "scores")
SAMPLES = RowFunction(_samples, "coordinates", "samples")
SAMPLES_OF_WHITE = RowFunction(_samples_of_white, "coordinates", "samples")
T2 = RowFunction(lambda axes, y: _t2(axes, _split(axes, y)[0]), "deviations", "number")
SPARSE_T2 = RowFunction(_t2, "scores", "number")
Q = RowFunction(lambda axes, y: abs2(_split(axes, y)[1]).sum(-1), "deviations", "number")
LOG_DENSITY = RowFunction(_log_density, "deviations", "number")
