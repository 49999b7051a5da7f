"""What the engine is asked, and what it answers.

The arrays of both form a batch (see `_base.batches`). Shapes below are one element's.

Inside the package the covariance is `S = YᴴY` for centred and scaled rows `Y`, and components are
rows with `V S = Λ V`. For complex data `S` is the conjugate of `np.cov`.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxpca._base.results import Info
from jaxpca._data.source import Source
from jaxpca._solvers.ascent import MAX_STEPS
from jaxpca._solvers.solver import Start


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
    history: bool = False  # and whether it keeps a log
    # The derivative rule asks for these two.
    tie_widths: bool = False  # and that near ties are resolved as well as can be
    basis: bool = False

    @property
    def log_length(self) -> int | None:
        return (self.max_steps or MAX_STEPS) if self.history else None


class Hints(NamedTuple):
    """The options that may be traced, as the user gave them."""

    init: Array | None = None
    key: Array | None = None
    tol: Array | None = None
    scale: Array | None = None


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
