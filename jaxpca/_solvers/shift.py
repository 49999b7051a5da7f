"""Any Hermitian matrix for a solver that needs a positive one: `S + σI` has the same vectors."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpca._base import batch_last
from jaxpca._base.batches import each_element
from jaxpca._base.control import repeat
from jaxpca._base.directions import random_rows, unit_rows
from jaxpca._base.floats import real_dtype
from jaxpca._base.noise import residual_level
from jaxpca._base.numerics import matmul, norms
from jaxpca._solvers.operators import Dense
from jaxpca._solvers.solver import Solver, Spectrum, Start

# So many products find half of the largest |λ|, from a start that holds 1e-7 of its vector.
_PRODUCTS = 24


def _norm(matrix: Array, seed: Array) -> Array:
    """Near the largest `|λ|`, by power iteration. A bound from the entries could be √d times it."""
    start = random_rows(seed, 0, (1, len(matrix)), matrix.dtype)
    return norms(repeat(_PRODUCTS, lambda _, v: matmul(unit_rows(v), matrix), start))[0]


@dataclasses.dataclass(frozen=True)
class Shifted(Solver):
    name = "topk"
    iterative = True
    positive: Solver

    def supports(self, size: int, dtype: np.dtype) -> bool:
        return self.positive.supports(size, dtype)

    def __call__(self, operator: Dense, count: int, start: Start) -> Spectrum:
        matrix, real = operator.matrix, real_dtype(operator.matrix.dtype)
        shift = 2 * each_element(_norm, batch_last.to_first(matrix), start.seed)
        matrix += shift * jnp.eye(len(matrix), dtype=real)[..., None]
        # The shift triples the norm, so the solver is asked for a third of the residual.
        tol = jnp.full(1, residual_level(real)) if start.tol is None else start.tol
        found = self.positive(Dense(matrix), count, start._replace(tol=(tol / 3).astype(real)))
        return found._replace(values=found.values - shift, residual=3 * found.residual)
