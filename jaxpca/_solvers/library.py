"""The platform's own Hermitian eigensolver and SVD."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from jaxpca._base import batch_last, linalg
from jaxpca._base.numerics import large_rows_first
from jaxpca._data.problem import Start
from jaxpca._solvers.solver import Dense, Factored, Solver, Spectrum, direct, leading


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
        return leading(direct(*batch_last.from_first((values, vectors))), count)


@dataclasses.dataclass(frozen=True)
class Svd(Solver):
    """Of a factor, which is never squared."""

    name = "svd"
    by_qr: bool = False  # a GPU's default, by rotations, suits only batches of small matrices

    def __call__(self, operator: Factored, count: int, start: Start) -> Spectrum:
        algorithm = lax.linalg.SvdAlgorithm.QR if self.by_qr else None  # noqa: TID251
        _, singular, vectors = linalg.svd(batch_last.to_first(operator.factor), algorithm=algorithm)
        return leading(direct(*batch_last.from_first((singular**2, vectors))), count)
