"""The three forms in which a solver may get Hermitian matrices `S`, with entries near 1."""

from typing import NamedTuple, Self

from jax import Array, lax
from jax.tree_util import Partial

from jaxpca._base import batch_last
from jaxpca._base.batches import each_element
from jaxpca._base.numerics import abs2, adjoint, matmul


class Implicit(NamedTuple):
    """Known only by its products. Unlike the other forms, it has the batch first."""

    multiply: Partial  # V ↦ V S for one element
    like: Array  # (elements, d), any vectors of the right dtype
    support: Array | None = None  # (elements, d), and 0 where a vector must stay 0

    def times(self, vectors: Array) -> Array:
        """`V S` in batch-last layout."""
        products = each_element(lambda f, v: f(v), self.multiply, batch_last.to_first(vectors))
        return batch_last.from_first(products)

    def implicit(self) -> Self:
        return self


def _times(matrix: Array, vectors: Array) -> Array:
    """`V S`, with the large operand on the left, which is twice as fast on a CPU."""
    return adjoint(lax.optimization_barrier(matmul(matrix, adjoint(vectors))))


class Dense(NamedTuple):
    matrix: Array  # (d, d, batch)
    norm: Array | None = None  # (batch,), at most the largest |λ|, where λ₁ need not be that

    @property
    def diagonal(self) -> Array:
        return batch_last.diagonal(self.matrix)

    def times(self, vectors: Array) -> Array:
        return batch_last.product(vectors, self.matrix)

    def implicit(self) -> Implicit:
        matrices = batch_last.to_first(self.matrix)
        return Implicit(Partial(_times, matrices), matrices[:, 0])


class Factored(NamedTuple):
    factor: Array  # (m, d, batch), F with FᴴF = S

    @property
    def diagonal(self) -> Array:
        return batch_last.fold(abs2, self.factor)

    def times(self, vectors: Array) -> Array:
        scores = batch_last.product(vectors, self.factor.swapaxes(0, 1).conj())
        return batch_last.product(scores, self.factor)


Operator = Dense | Factored | Implicit
