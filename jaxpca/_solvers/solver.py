"""What every eigensolver takes and returns. Eigenvectors are rows, with `V S = Λ V`."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpca._base import batch_last
from jaxpca._base.numerics import divide
from jaxpca._solvers.operators import Dense, Operator


class Start(NamedTuple):
    """Where an iterative solver begins and when it stops, with the batch first."""

    init: Array | None  # (elements, k, d)
    seed: Array  # (elements,)
    tol: Array | None  # (elements,)
    step_size: Array | None = None  # (elements,), of steepest ascent
    noise: Array | None = None  # (elements,), the variance that the operator's errors amount to


class Spectrum(NamedTuple):
    values: Array  # (m, batch)
    vectors: Array  # (m, d, batch)
    converged: Array  # (batch,)
    steps: Array  # (batch,)
    residual: Array  # (batch,): the largest `‖vS - λv‖` over the largest `|λ|`, or 0 if unmeasured
    following: Array | None = None  # (batch,): about the next value, if the solver came by it
    log: Array | None = None  # (m, 2, steps, batch): each pair's value and residual, step by step


@dataclasses.dataclass(frozen=True)
class Solver:
    """A method with its settings. No solver rounds a value to zero."""

    name: ClassVar[str]
    relative: ClassVar[bool] = False  # whether each value errs by ε of the columns that it mixes
    iterative: ClassVar[bool] = False  # whether it heeds `start`, and pays for each pair it finds
    measures_residual: ClassVar[bool] = False

    def calls_library(self, size: int) -> bool:
        return True

    def supports(self, size: int, dtype: np.dtype) -> bool:
        return True

    def __call__(self, operator: Any, count: int, start: Start) -> Spectrum:
        """The `count` largest eigenpairs in falling order. Each solver names its operators."""
        raise NotImplementedError


def direct(values: Array, vectors: Array, converged: Array | bool = True) -> Spectrum:
    """The answer of a solver that takes no steps and measures no residual."""
    zero = jnp.zeros_like(values[0])
    converged = jnp.broadcast_to(converged, zero.shape)
    return Spectrum(values, vectors, converged, zero.astype(jnp.int32), zero)


def leading(spectrum: Spectrum, count: int) -> Spectrum:
    """Its first `count` pairs, and the value after them if it has one."""
    values, vectors = spectrum.values, spectrum.vectors
    following = values[count] if count < len(values) else spectrum.following
    return spectrum._replace(values=values[:count], vectors=vectors[:count], following=following)


def by_falling_magnitude(spectrum: Spectrum) -> Spectrum:
    order = jnp.argsort(-abs(spectrum.values), 0)
    values = jnp.take_along_axis(spectrum.values, order, 0)
    vectors = jnp.take_along_axis(spectrum.vectors, order[:, None], 0)
    return spectrum._replace(values=values, vectors=vectors)


def checked(operator: Operator, spectrum: Spectrum, tol: float) -> Spectrum:
    """With its true residual, and not converged if that is over what it claimed by `tol`."""
    values, vectors = spectrum.values, spectrum.vectors
    squares = batch_last.squared_norms(operator.times(vectors) - values[:, None] * vectors)
    norm = jnp.maximum(abs(values[0]), abs(values[-1]))
    if isinstance(operator, Dense) and operator.norm is not None:
        norm = jnp.maximum(norm, operator.norm)
    error = divide(jnp.sqrt(batch_last.largest(squares)), norm)
    converged = spectrum.converged & (error <= spectrum.residual + tol)
    return spectrum._replace(converged=converged, residual=error)
