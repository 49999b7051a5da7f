"""What the engine is asked, and what it answers.

The arrays of both form a stack (see `_base.stacks`). Shapes below are one member's.

Inside the package the covariance is `S = YᴴY` for centred and scaled rows `Y`, and components are
rows with `V S = Λ V`. For complex data `S` is the conjugate of `np.cov`.
"""

from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxpca._base.results import Info
from jaxpca._kernels.eigen.solver import Start
from jaxpca._sources.covariance import CovarianceSource
from jaxpca._sources.rows import RowSource

Source = RowSource | CovarianceSource


class Problem(NamedTuple):
    source: Source
    start: Start
    scale: Array | None = None  # (d,), what the user divides the columns by


class Options(NamedTuple):
    """The static part of a problem."""

    k: int = 1
    solver: str = "auto"
    implementation: str = "auto"
    center: bool = True
    scale: bool = False  # standardise the columns
    ddof: float = 1
    max_steps: int | None = None
    # Of the eigenvalues. A "doubtful" covariance may have negative ones, which are then kept. With
    # "any", none is taken for noise, and none is resolved better than to roundings of the largest.
    signs: Literal["positive", "doubtful", "any"] = "positive"
    method: str = "conjugate"  # of the ascent,
    history: bool = False  # and whether it keeps a log
    warm: bool = False  # there is an `init`
    divided: bool = False  # the problem has a `scale`
    differentiated: bool = False  # resolve near ties as well as can be, and say how well that is
    want_basis: bool = False  # also return the whole spectrum, for the derivative rule
    rotate: bool = True  # False drops the part of the derivative that turns the kept subspace

    @property
    def signed(self) -> bool:
        return self.signs == "any"


class Basis(NamedTuple):
    """All eigenpairs of the covariance or, when they are fewer than `d`, of the Gram matrix."""

    values: Array  # (m,)
    vectors: Array  # (m, m)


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
