"""Relative accuracy for one small 32-bit factor, from a single library SVD in 64 bits.

It needs a third of the graded solver's kernels, which takes a third off a small fit's first call.
After a sorted QR, the SVD keeps most small singular values (Drmač, "Algorithm 977"). Below a
cluster of large ones it errs by roundings of those, which in 64 bits spares variances down to 1e-26
of them.
"""

import dataclasses

import jax.numpy as jnp

from jaxpca._base import lanes, linalg
from jaxpca._base.numerics import adjoint
from jaxpca._kernels.eigen.solver import Operator, Solver, Spectrum, Start, direct


@dataclasses.dataclass(frozen=True)
class WidenedSvd(Solver):
    name = "svd in 64 bits"
    relative = True
    indefinite = False

    def __call__(self, operator: Operator, count: int, start: Start) -> Spectrum:
        assert operator.factor is not None
        factor = operator.factor.squeeze(-1)
        places = lanes.ranks(lanes.diagonal(operator.matrix)).astype(jnp.int32)
        index = jnp.arange(len(places), dtype=jnp.int32)
        order = lanes.summed(jnp.where(places == index, index[:, None], 0))
        # LAPACK begins with a QR of its own only if one side is well longer than the other.
        factor = jnp.pad(factor.take(order, 1, mode="clip"), ((0, len(index)), (0, 0)))
        left, singular = linalg.svd_in_64_bits(adjoint(factor))
        vectors = adjoint(left).take(places[:, 0], 1, mode="clip")
        return direct(singular[:, None] ** 2, vectors[..., None])
