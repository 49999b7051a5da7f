"""Relative accuracy for one small 32-bit factor, from a single library SVD in 64 bits.

It needs a third of the graded solver's kernels, which takes a third off a small fit's first call.
After a sorted QR, the SVD keeps most small singular values (Drmač, "Algorithm 977"). Below a
cluster of large ones it errs by roundings of those, which in 64 bits spares variances down to 1e-26
of them.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.lax.linalg import SvdAlgorithm

from jaxpca._base import lanes
from jaxpca._base.floats import real_dtype
from jaxpca._base.numerics import adjoint
from jaxpca._kernels.eigen.solver import Operator, Solver, Spectrum, Start, direct


@dataclasses.dataclass(frozen=True)
class WidenedSvd(Solver):
    name = "svd in 64 bits"
    relative = True
    indefinite = False

    def __call__(self, operator: Operator, count: int, start: Start) -> Spectrum:
        assert operator.factor is not None
        factor, dtype = operator.factor.squeeze(-1), operator.factor.dtype
        places = lanes.ranks(lanes.diagonal(operator.matrix)).astype(jnp.int32)
        index = jnp.arange(len(places), dtype=jnp.int32)
        order = lanes.summed(jnp.where(places == index, index[:, None], 0))
        # LAPACK begins with a QR of its own only if one side is well longer than the other.
        factor = jnp.pad(factor.take(order, 1, mode="clip"), ((0, len(index)), (0, 0)))
        with jax.enable_x64(True):  # only operations that still lower once it is off again
            wide, method = adjoint(factor).astype(np.result_type(dtype, float)), SvdAlgorithm.QR
            left, singular, _ = lax.linalg.svd(wide, full_matrices=False, algorithm=method)
            left, values = left.astype(dtype), (singular**2).astype(real_dtype(dtype))
        return direct(values[:, None], adjoint(left).take(places[:, 0], 1, mode="clip")[..., None])
