"""What every eigensolver takes and returns. Eigenvectors are rows, with `V S = Λ V`."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpca._base import lanes, linalg
from jaxpca._base.numerics import divide
from jaxpca._kernels.floors import noise_level


class Start(NamedTuple):
    """Where an iterative solver begins and when it stops, as a stack."""

    init: Array | None  # (members, k, d)
    seed: Array  # (members,)
    tol: Array | None  # (members,)
    step_size: Array | None = None  # (members,), of steepest ascent


class Operator(NamedTuple):
    """Hermitian matrices `S` with entries far from overflow, in the forms that are at hand."""

    matrix: Any  # (d, d, lanes); only an iterative solver is ever given None
    factor: Array | None = None  # (m, d, lanes), F with FᴴF = S
    times: Any = None  # V ↦ V S, as a `Partial` whose arguments are stacks
    like: Array | None = None  # with `times`, any vectors (d, lanes) of the right dtype
    project: Any = None  # V ↦ V S Vᴴ from a factor too large to hold, as such a `Partial`
    variances: Array | None = None  # (d, lanes), its diagonal, and 0 in lanes with nothing to solve
    norm: Array | None = None  # (lanes,), its `least_norm`, where λ₁ need not be the largest `|λ|`


class Spectrum(NamedTuple):
    values: Array  # (m, lanes)
    vectors: Array  # (m, d, lanes)
    converged: Array  # (lanes,)
    steps: Array  # (lanes,)
    residual: Array  # (lanes,): the largest `‖vS - λv‖` over the largest `|λ|`, or 0 if unmeasured
    following: Array | None = None  # (lanes,): about the next value, if the solver came by it
    log: Array | None = None  # (m, 2, steps, lanes): each pair's value and residual, step by step


@dataclasses.dataclass(frozen=True)
class Solver:
    """A method with its settings. Solvers order by signed value and never round a value to zero."""

    name: ClassVar[str]
    # Whether small eigenvalues are accurate relative to themselves. Such a solver returns its
    # eigenpairs in no order, for the caller must drop the noise before it can tell the largest.
    relative: ClassVar[bool] = False
    iterative: ClassVar[bool] = False  # whether it heeds `start`, and pays for each pair it finds
    indefinite: ClassVar[bool] = True  # whether `S` may have negative eigenvalues

    def calls_library(self, size: int) -> bool:
        return True

    def supports(self, size: int, dtype: np.dtype) -> bool:
        return True

    def __call__(self, operator: Operator, count: int, start: Start) -> Spectrum:
        """The `count` largest eigenpairs in falling order, or all from a direct `relative` one."""
        raise NotImplementedError


def least_norm(matrix: Array) -> Array:
    """The longest row, which is at most the largest `|λ|`."""
    return jnp.sqrt(lanes.largest(lanes.squared_norms(matrix)))


def direct(values: Array, vectors: Array, converged: Array | bool = True) -> Spectrum:
    """The answer of a solver that takes no steps and measures no residual."""
    zero = jnp.zeros_like(values[0])
    converged = jnp.broadcast_to(converged, zero.shape)
    return Spectrum(values, vectors, converged, zero.astype(jnp.int32), zero)


def checked(operator: Operator, spectrum: Spectrum, tol: float) -> Spectrum:
    """With its true residual, and not converged if that is over what it claimed by `tol`."""
    values, vectors = spectrum.values, spectrum.vectors
    products = lanes.product(vectors, operator.matrix)
    squares = lanes.squared_norms(products - values[:, None] * vectors)
    norm = jnp.maximum(abs(values[0]), abs(values[-1]))
    norm = norm if operator.norm is None else jnp.maximum(norm, operator.norm)
    error = divide(jnp.sqrt(lanes.largest(squares)), norm)
    converged = spectrum.converged & (error <= spectrum.residual + tol)
    return spectrum._replace(converged=converged, residual=error)


def proved(matrix: Array, spectrum: Spectrum) -> Spectrum:
    """Not converged unless Cholesky shows that what the pairs leave of `S` is below the last."""
    values, vectors = spectrum.values, spectrum.vectors
    ceiling = values[-1] + noise_level(values.dtype) / 2 * values[0]
    found = lanes.product(vectors.swapaxes(0, 1).conj() * values, vectors)
    room = ceiling * jnp.eye(len(matrix), dtype=matrix.dtype)[..., None] - (matrix - found)
    positive = jnp.isfinite(linalg.cholesky(lanes.from_lanes(room))[:, -1, -1])
    return spectrum._replace(converged=spectrum.converged & positive)
