"""The interface of all that can be decomposed: dense or sparse rows, matrices and operators."""

from typing import Any, Literal, Self

import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jaxpca._data.blocks import Blocking, Scaler
from jaxpca._data.plain import Differentiable
from jaxpca._data.scatter import Guess, Scatter

# Of the eigenvalues. An "unchecked" covariance came from the user, and may have negative ones.
Signs = Literal["positive", "unchecked", "any"]


class Source:
    """A batch of arrays. Methods answer batch-last, and their defaults are for one without rows.

    A `scaler` gives the working covariance `S`, and `variances` are the diagonal of that.
    """

    __slots__ = ()
    signs: Signs = "positive"
    support: Array | None = None  # of vectors, if they are sharded and may have padding
    dtype: Any  # in which it is computed

    @property
    def sides(self) -> tuple[int | None, int]:
        """The numbers of rows, if it has any, and of columns."""
        raise NotImplementedError

    def guarded(self, ddof: float) -> Self:
        """Ready for the other methods, with NaN in an element whose weights are faulty."""
        return self

    def rank_bound(self, center: bool) -> Array | int:
        """The most variances that can be above 0."""
        return self.sides[1]

    def divisors(self, n_samples: Array, ddof: float) -> tuple[Array, Array]:
        """What the sums of products in `scatter` were divided by, and what they should be."""
        return jnp.ones_like(n_samples), jnp.ones_like(n_samples)

    def guess(self, center: bool, blocking: Blocking) -> Guess:
        """Of each column's mean and size."""
        raise NotImplementedError

    def scatter(
        self, center: bool, blocking: Blocking, diagonal_only: bool, guess: Guess
    ) -> tuple[Scatter, Guess]:
        """The means and the covariance from one pass, and a better guess."""
        raise NotImplementedError

    def sizes(self, scatter: Scatter) -> Array:
        """The columns' variances, or a stand-in where the diagonal says nothing of their size."""
        return scatter.variances

    def have_strays(self, flat: Array, scatter: Scatter, blocking: Blocking) -> Array:
        """Which of the `flat` columns hold an entry that is no rounding of their mean."""
        return jnp.zeros_like(flat)

    def noise_floors(self, scaler: Scaler, variances: Array, n_samples: Array) -> Array:
        """Of each column. See `_base.noise`."""
        return jnp.zeros_like(variances)

    def multiplier(self, scaler: Scaler, blocking: Blocking) -> Partial:
        """`V ↦ V S` for one element, without forming `S`. The function's own arrays are batches."""
        raise NotImplementedError

    def products_cancel(self, scaler: Scaler, variances: Array, n_samples: Array) -> Array | bool:
        """Whether the `multiplier` loses too many digits."""
        return False

    def differentiable(self, center: bool, ddof: float, mean: Array, unit: Array) -> Differentiable:
        """For one element, in plain JAX. `mean` and `unit` are constants near the columns' own."""
        raise NotImplementedError
