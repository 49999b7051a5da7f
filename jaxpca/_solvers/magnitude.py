"""The eigenpairs of largest `|λ|`, from a direct solver that finds them all."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpca._base import batch_last
from jaxpca._solvers.operators import Dense
from jaxpca._solvers.solver import Solver, Spectrum, Start


@dataclasses.dataclass(frozen=True)
class ByMagnitude(Solver):
    name = "by magnitude"
    direct: Solver

    def calls_library(self, size: int) -> bool:
        return self.direct.calls_library(size)

    def supports(self, size: int, dtype: np.dtype) -> bool:
        return self.direct.supports(size, dtype)

    def __call__(self, operator: Dense, count: int, start: Start) -> Spectrum:
        found = self.direct(operator, len(operator.matrix), start)
        sizes = batch_last.to_first(abs(found.values))
        order = batch_last.from_first(lax.top_k(sizes, min(count + 1, len(found.values)))[1])
        ordered = jnp.take_along_axis(found.values, order, 0)
        return found._replace(
            values=ordered[:count],
            vectors=jnp.take_along_axis(found.vectors, order[:count, None], 0),
            following=ordered[count] if count < len(ordered) else None,
        )
