"""The interface of all that can be decomposed: dense rows, sparse rows and formed matrices."""

from typing import Literal, Protocol, Self

import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxpca._data.blocks import Blocking, Scaler
from jaxpca._data.plain import Differentiable
from jaxpca._data.scatter import Guess, Scatter

# Of the eigenvalues. An "unchecked" covariance came from the user, and may have negative ones.
Signs = Literal["positive", "unchecked", "any"]


class Source(Protocol):
    """A batch of arrays. Methods answer batch-last, unless they say otherwise.

    A `scaler` gives the working covariance `S`, and `variances` are the diagonal of that.
    """

    @property
    def signs(self) -> Signs: ...

    @property
    def dtype(self) -> np.dtype:
        """That in which it is computed."""

    @property
    def sides(self) -> tuple[int | None, int]:
        """The numbers of rows, if it has any, and of columns."""

    def guarded(self, ddof: float) -> Self:
        """Ready for the other methods, with NaN in an element whose weights are faulty."""

    def rank_bound(self, center: bool) -> Array | int:
        """The most variances that can be above 0."""

    def divisors(self, n_samples: Array, ddof: float) -> tuple[Array, Array]:
        """What the sums of products in `scatter` were divided by, and what they should be."""

    def guess(self, center: bool, blocking: Blocking) -> Guess:
        """Of each column's mean and size."""

    def scatter(
        self, center: bool, blocking: Blocking, diagonal_only: bool, guess: Guess
    ) -> tuple[Scatter, Guess]:
        """The means and the covariance from one pass, and a better guess."""

    def sizes(self, scatter: Scatter) -> Array:
        """The columns' variances, or a stand-in where the diagonal says nothing of their size."""

    def have_strays(self, flat: Array, scatter: Scatter, blocking: Blocking) -> Array:
        """Which of the `flat` columns hold an entry that is no rounding of their mean."""

    def noise_floors(self, scaler: Scaler, variances: Array, n_samples: Array) -> Array:
        """Of each column. See `_base.noise`."""

    def multiplier(self, scaler: Scaler, blocking: Blocking) -> Partial:
        """`V ↦ V S` for one element, without forming `S`. The function's own arrays are batches."""

    def products_cancel(self, scaler: Scaler, variances: Array, n_samples: Array) -> Array | bool:
        """Whether the `multiplier` loses too many digits."""

    def differentiable(self, center: bool, ddof: float, mean: Array, unit: Array) -> Differentiable:
        """For one element, in plain JAX. `mean` and `unit` are constants near the columns' own."""
