"""What every eigensolver takes and returns, and the platform's own two.

A solver gets Hermitian matrices `S` with entries near 1, in one of three forms. Eigenvectors are
rows, with `V S = Λ V`.
"""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from jaxpca._base import batch_last, linalg
from jaxpca._base.batches import each_element
from jaxpca._base.noise import resolution_level
from jaxpca._base.numerics import abs2, adjoint, divide, large_rows_first, matmul
from jaxpca._data.problem import Basis, Options, Start


class Implicit(NamedTuple):
    """Known only by its products. Unlike the other forms, it has the batch first."""

    multiply: Partial  # V ↦ V S for one element
    like: Array  # (elements, d), any vectors of the right dtype
    support: Array | None = None  # (elements, d), and 0 where a vector must stay 0

    def times(self, vectors: Array) -> Array:
        """`V S` in batch-last layout."""
        products = each_element(lambda f, v: f(v), self.multiply, batch_last.to_first(vectors))
        return batch_last.from_first(products)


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
    least_share: ClassVar[float] = 0  # of the largest value; a later round takes the smaller ones

    def calls_library(self, size: int) -> bool:
        return True

    def supports(self, size: int, dtype: np.dtype) -> bool:
        return True

    def __call__(self, operator: Any, count: int, start: Start) -> Spectrum:
        """The `count` largest eigenpairs in falling order. Each solver names its operators."""
        raise NotImplementedError

    def answer(
        self, operator: Operator, size: int, options: Options, start: Start
    ) -> tuple[Spectrum, Basis | None]:
        """The `k` wanted pairs with their residual, and all `size` of them if those are needed."""
        by_magnitude = options.by_magnitude and not self.iterative
        pairs = self(operator, size if options.basis or by_magnitude else options.k, start)
        if by_magnitude:
            order = jnp.argsort(-abs(pairs.values), 0)
            values = jnp.take_along_axis(pairs.values, order, 0)
            vectors = jnp.take_along_axis(pairs.vectors, order[:, None], 0)
            pairs = pairs._replace(values=values, vectors=vectors)
        basis = Basis(pairs.values, pairs.vectors) if options.basis else None
        pairs = _leading(pairs, options.k)
        if not self.measures_residual:
            pairs = checked(operator, pairs, resolution_level(pairs.values.dtype))
        return pairs, basis


def direct(values: Array, vectors: Array, converged: Array | bool = True) -> Spectrum:
    """The answer of a solver that takes no steps and measures no residual."""
    zero = jnp.zeros_like(values[0])
    converged = jnp.broadcast_to(converged, zero.shape)
    return Spectrum(values, vectors, converged, zero.astype(jnp.int32), zero)


def _leading(spectrum: Spectrum, count: int) -> Spectrum:
    """Its first `count` pairs, and the value after them if it has one."""
    values, vectors = spectrum.values, spectrum.vectors
    following = values[count] if count < len(values) else spectrum.following
    return spectrum._replace(values=values[:count], vectors=vectors[:count], following=following)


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


def eigh(matrix: Array, count: int, by_qr: bool = False) -> tuple[Array, Array]:
    """The `count` largest eigenpairs of `(..., d, d)`, in falling order."""
    method = lax.linalg.EighImplementation.QR if by_qr else None  # noqa: TID251
    # The library reads by columns, so it takes the transpose without a copy.
    columns, values = linalg.eigh(matrix.mT, implementation=method)
    return values[..., ::-1][..., :count], columns.mT[..., ::-1, :][..., :count, :]


@dataclasses.dataclass(frozen=True)
class Eigh(Solver):
    name = "eigh"
    by_qr: bool = False  # for one small matrix, a GPU's default is slower and less accurate
    graded: bool = False  # put the large rows first, with which the small values keep their digits

    def __call__(self, operator: Dense, count: int, start: Start) -> Spectrum:
        matrices = batch_last.to_first(operator.matrix)
        if self.graded:
            matrices, back = large_rows_first(matrices)
        values, vectors = eigh(matrices, count + 1, self.by_qr)
        if self.graded:
            vectors = jnp.take_along_axis(vectors, back, -1)
        return _leading(direct(*batch_last.from_first((values, vectors))), count)


@dataclasses.dataclass(frozen=True)
class Svd(Solver):
    """Of a factor, which is never squared."""

    name = "svd"
    by_qr: bool = False  # a GPU's default, by rotations, suits only batches of small matrices

    def __call__(self, operator: Factored, count: int, start: Start) -> Spectrum:
        algorithm = lax.linalg.SvdAlgorithm.QR if self.by_qr else None  # noqa: TID251
        _, singular, vectors = linalg.svd(batch_last.to_first(operator.factor), algorithm=algorithm)
        return _leading(direct(*batch_last.from_first((singular**2, vectors))), count)
