"""Rows that are out of a program's reach, and were measured beforehand."""

from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
from jax import Array

from jaxpca._base import lanes
from jaxpca._kernels.covariance.blocks import Blocking, Frame
from jaxpca._kernels.covariance.scatter import Guess, Scatter


class MeasuredSource(NamedTuple):
    """Its methods mean what those of `RowSource` do."""

    measured: Scatter
    strays: Array | np.ndarray  # (d,), the flat columns with an entry that is no rounding

    @property
    def dtype(self) -> np.dtype:
        return self.measured.matrix.dtype

    @property
    def sides(self) -> tuple[None, int]:
        return None, self.strays.shape[-1]

    def guarded(self, ddof: float) -> Self:
        return self

    def divisors(self, n_samples: Array, ddof: float) -> tuple[Array, Array]:
        return n_samples, n_samples - ddof

    def guess(self, center: bool, blocking: Blocking) -> Guess:
        return lanes.to_lanes(Guess(self.measured.shift, self.measured.unit, None))

    def scatter(
        self, center: bool, blocking: Blocking, diagonal_only: bool, guess: Guess
    ) -> tuple[Scatter, Guess]:
        return lanes.to_lanes(self.measured), guess

    def remeasured(self, values: Array, vectors: Array, frame: Frame, blocking: Blocking) -> Array:
        return values

    def have_strays(self, doubtful: Array, scatter: Scatter, blocking: Blocking) -> Array:
        return doubtful & lanes.to_lanes(self.strays)

    def differentiable(self, *_: Any) -> NoReturn:
        raise TypeError("Only the rows themselves have a derivative.")
