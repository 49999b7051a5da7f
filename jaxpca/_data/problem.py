"""What the engine is asked, about any kind of source, and what it answers.

The arrays of both form a batch (see `_base.batches`). Shapes below are one element's.

Inside the package the covariance is `S = YᴴY` for centred and scaled rows `Y`, and components are
rows with `V S = Λ V`. For complex data `S` is the conjugate of `np.cov`.
"""

from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxpca._base.floats import real_dtype
from jaxpca._base.results import Info
from jaxpca._data.blocks import Blocking, Scaler
from jaxpca._data.plain import Differentiable

# Of the eigenvalues. An "unchecked" covariance came from the user, and may have negative ones.
Signs = Literal["positive", "unchecked", "any"]


class Scatter(NamedTuple):
    """Weighted statistics, in batch-last layout. The mean is `shift + offset`."""

    n_samples: Array  # (batch,)
    shift: Array  # (d, batch)
    offset: Array  # (d, batch)
    unit: Array  # (d, batch), powers of two
    variances: Array  # (d, batch), with ddof=0 and in `unit`s
    matrix: Any  # (d, d, batch), the covariance of which they are the diagonal, or None
    misguessed: Array | None = None  # (batch,), where one pass was not enough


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
        """What the sums of products in `measure` were divided by, and what they should be."""
        return jnp.ones_like(n_samples), jnp.ones_like(n_samples)

    def measure(
        self, center: bool, blocking: Blocking, diagonal_only: bool, once: bool = False
    ) -> Scatter:
        """The means and the covariance. If rows are read only `once`, they may be `misguessed`."""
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


class Start(NamedTuple):
    """Where an iterative solver begins and when it stops."""

    init: Array | None  # (k, d)
    seed: Array  # ()
    tol: Array | None  # ()
    step_size: Array | None = None  # (), of steepest ascent
    noise: Array | None = None  # (), the variance that the operator's errors amount to


class Problem(NamedTuple):
    source: Source
    start: Start
    scale: Array | None = None  # (d,), what the user divides the columns by


class Options(NamedTuple):
    """All that is static in a request."""

    k: int = 1
    solver: str = "auto"
    implementation: str = "auto"
    center: bool = True
    scale: bool = False  # standardise the columns
    ddof: float = 1
    max_steps: int | None = None
    by_magnitude: bool = False  # order eigenvalues of any signs by `|λ|`
    by_entries: bool = False  # hold each of those to the entries that its vector mixes
    method: str = "conjugate"  # of the ascent,
    log_length: int | None = None  # and of its log, if it keeps one
    # The derivative rule asks for these two.
    tie_widths: bool = False  # and that near ties are resolved as well as can be
    basis: bool = False


class Hints(NamedTuple):
    """The options that may be traced, as the user gave them."""

    init: Array | None = None
    key: Array | None = None
    tol: Array | None = None
    scale: Array | None = None
    step_size: Array | None = None


class Basis(NamedTuple):
    """Eigenpairs of the covariance or, when they are fewer than `d`, of the Gram matrix.

    They span all that lies outside the components. A pair that is a component has a zero vector.
    """

    values: Array  # (m,)
    vectors: Array  # (m, m)

    def beyond(self, count: Array | int) -> "Basis":
        """In batch-last layout, with the first so many pairs taken for components."""
        is_other = jnp.arange(len(self.values), dtype=jnp.int32)[:, None] >= count
        return self._replace(vectors=jnp.where(is_other[:, None], self.vectors, 0))


class Decomposition(NamedTuple):
    """Variances are in units of `unit²`, so that none is near overflow."""

    components: Array  # (k, d)
    variances: Array  # (k,)
    total: Array  # ()
    unit: Array  # (), a power of two
    mean: Array  # (d,)
    scale: Array | None  # (d,), and 0 for a constant column
    n_samples: Array  # ()
    info: Info
    basis: Basis | None = None
    tie_widths: Array | None = None  # (k,)
    log: Array | None = None  # (k, 2, max_steps), of an ascent: variances and residuals

    @property
    def shares(self) -> Array:
        """Of the total variance, and 0 for constant data."""
        return self.variances / jnp.where(self.variances == 0, 1, self.total[..., None])


def answer_like(options: Options, d: int, size: int, dtype: np.dtype) -> Decomposition:
    """The shapes and dtypes of one element's answer, whose matrix has this `size`."""
    k, real = options.k, real_dtype(dtype)

    def array(dtype: Any, *shape: int) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype)

    return Decomposition(
        components=array(dtype, k, d),
        variances=array(real, k),
        total=array(real),
        unit=array(real),
        mean=array(dtype, d),
        scale=array(real, d) if options.scale else None,
        n_samples=array(real),
        info=Info(converged=array(bool), steps=array(np.int32), residual=array(real)),
        basis=Basis(array(real, size), array(dtype, size, size)) if options.basis else None,
        tie_widths=array(real, k) if options.tie_widths else None,
        log=array(real, k, 2, options.log_length) if options.log_length else None,
    )
