"""What the kernels are asked, how they are told to do it, and what they answer.

The arrays of a question or an answer form a stack (see `_stacks`). Shapes below are one member's.

Inside the package the covariance is `S = YᴴY` for centred and scaled rows `Y`, and components are
rows with `V S = Λ V`. For complex data `S` is the conjugate of `np.cov`.
"""

from typing import NamedTuple

import numpy as np
from jax import Array

from jaxpca._numerics import working_dtype


class Rows(NamedTuple):
    """Data, in the dtype it came in. Invalid weights have been replaced by NaN."""

    x: Array  # (n, d)
    weights: Array | None  # (n,)

    @property
    def dtype(self) -> np.dtype:
        return working_dtype(self.x.dtype)


class Covariance(NamedTuple):
    """`S[i, j] = unit[i] * matrix[i, j] * unit[j]`, which keeps the entries far from overflow."""

    matrix: Array  # (d, d)
    unit: Array  # (d,)
    mean: Array  # (d,)
    n_samples: Array  # ()

    @property
    def dtype(self) -> np.dtype:
        return self.matrix.dtype


Source = Rows | Covariance


class Problem(NamedTuple):
    source: Source
    init: Array | None  # (k, d)
    seed: Array  # ()
    tol: Array | None  # ()


class Options(NamedTuple):
    """The static part of a question."""

    k: int = 1
    solver: str = "auto"
    center: bool = True
    scale: bool = False
    ddof: float = 1
    max_steps: int | None = None
    want_basis: bool = False  # also return the whole spectrum, for the derivative rule
    rotate: bool = True  # False drops the part of the derivative that turns the kept subspace


class Basis(NamedTuple):
    """All eigenpairs of the covariance or, when they are fewer than `d`, of the Gram matrix."""

    values: Array  # (m,)
    vectors: Array  # (m, m)


class Decomposition(NamedTuple):
    """The answer, with variances in units of `unit²` so that none is near overflow."""

    components: Array  # (k, d)
    variances: Array  # (k,)
    total: Array  # ()
    unit: Array  # (), a power of two
    mean: Array  # (d,)
    scale: Array | None  # (d,)
    n_samples: Array | None  # (), None for unweighted rows
    converged: Array  # ()
    steps: Array  # ()
    residual: Array  # ()
    basis: Basis | None = None


class Blocking(NamedTuple):
    """How a pass over the data is cut up."""

    kernel: str  # "panels", "transposed", "entrywise", "fused"
    members: int  # members centred at a time
    rows: int  # rows centred at a time
    sample: int  # rows that give the first guess of the mean
    columns: int  # columns centred at a time, for the Gram matrix
    strip: int | None  # terms that one product may sum before they are added pairwise
    panels: tuple[
        int, ...
    ]  # the edges of panels, of whose products only the upper triangle is formed
    precision: str  # "split", or one that `jnp.matmul` takes


class Krylov(NamedTuple):
    """The shape of the top-k solver's search space."""

    block: int  # vectors multiplied at a time: k, and some guards
    keep: int  # Ritz vectors that survive a restart
    depth: int  # blocks added in one step
    max_steps: int


class Plan(NamedTuple):
    """How one platform answers a question."""

    route: str  # "covariance", "gram", "svd", "matrix-free"
    solver: str  # "eigh", "jacobi", "tridiagonal", "topk", "svd"
    careful: str  # "jacobi", "svd": the solver that keeps small variances accurate
    svd: str  # "default", "qr", "adaptive"
    eigh_by_qr: bool  # in place of a GPU's default for small matrices, Jacobi rotations
    library_reduction: bool  # tridiagonalise with LAPACK, not across the batch
    krylov: Krylov | None
    fallback: bool  # finish with an exact solver if the iterative one runs out of steps
    blocking: Blocking
    chunk: int  # members at a time
    enclosed: bool  # one chunk, whose batched LAPACK calls must not run beside another fit's


def shape_of(source: Source) -> tuple[int | None, int]:
    """The number of rows, if there are rows, and of columns."""
    if isinstance(source, Rows):
        return source.x.shape[-2], source.x.shape[-1]
    return None, source.matrix.shape[-1]
