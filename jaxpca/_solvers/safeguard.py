"""An iteration with a budget, and a direct solver that finishes if the budget runs out."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpca._base import batch_last, linalg
from jaxpca._base.control import cond
from jaxpca._base.noise import noise_level, resolution_level
from jaxpca._solvers.lanczos import Lanczos
from jaxpca._solvers.operators import Dense
from jaxpca._solvers.solver import Solver, Spectrum, Start, checked


def _is_under(ceiling: Array, matrix: Array) -> Array:
    """Whether Cholesky shows that all eigenvalues are below the ceiling."""
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)[..., None]
    room = batch_last.to_first(ceiling * identity - matrix)
    return jnp.isfinite(linalg.cholesky(room)[:, -1, -1])


def _nothing_is_larger(matrix: Array, spectrum: Spectrum, norm: Array, by_magnitude: bool) -> Array:
    """Whether what the pairs leave of `S` is proved to be below the last of them."""
    values, vectors = spectrum.values, spectrum.vectors
    slack = noise_level(values.dtype) / 2 * norm

    def lowered_by(amounts: Array) -> Array:
        return matrix - batch_last.product(vectors.swapaxes(0, 1).conj() * amounts, vectors)

    if by_magnitude:
        rest, ceiling = lowered_by(values), abs(values[-1]) + slack
        return _is_under(ceiling, rest) & _is_under(ceiling, -rest)
    # The pairs are lowered to `norm` under the last, which also suits values below 0.
    return _is_under(values[-1] + slack, lowered_by(values - values[-1] + norm))


@dataclasses.dataclass(frozen=True)
class Safeguarded(Solver):
    name = "topk"
    iterative = True
    measures_residual = True
    iteration: Lanczos
    direct: Solver
    proves: bool  # that the iteration has missed no larger eigenvalue

    def supports(self, size: int, dtype: np.dtype) -> bool:
        return self.iteration.supports(size, dtype)

    def __call__(self, operator: Dense, count: int, start: Start) -> Spectrum:
        tol = resolution_level(operator.matrix.dtype)
        first = self.iteration(operator, count, start)
        failed = ~first.converged
        if self.proves:
            norm = abs(first.values[0])
            norm = norm if operator.norm is None else jnp.maximum(norm, operator.norm)
            by_magnitude = self.iteration.wanted == "magnitude"
            failed |= ~_nothing_is_larger(operator.matrix, first, norm, by_magnitude)

        def directly() -> Spectrum:
            second = checked(operator, self.direct(operator, count, start), tol)
            return jax.tree.map(lambda a, b: jnp.where(failed, a, b), second, first)

        return cond(batch_last.in_any(failed), directly, first)
