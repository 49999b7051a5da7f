"""The platform's decompositions, for batches `(..., m, n)` and under `vmap`. None has a derivative.

On a CPU, jaxlib splits a batch among XLA's threads and holds one of them while it waits for the
rest. As many such calls at once as there are cores never finish. A single matrix is never split,
so LAPACK is given one at a time.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpca._base.control import scan
from jaxpca._base.floats import real_dtype
from jaxpca._base.stacks import absorbs_vmap, as_stack, count_members, from_stack, on_each_device

Stack = tuple[Array, ...]


def _in_turn(routine: Callable[..., Any], stack: Stack) -> Any:
    def loop(stack: Stack) -> Any:
        return scan(lambda _, member: (None, routine(*member)), None, stack)[1]

    return on_each_device(loop, stack)


@absorbs_vmap
def _on_stack(stack: Stack, routine: Callable[..., Any]) -> Any:
    members = count_members(stack)
    if members == 1:
        return routine(*stack)
    stack = tuple(jnp.broadcast_to(a, (members, *a.shape[1:])) for a in stack)
    in_turn = functools.partial(_in_turn, routine)
    return lax.platform_dependent(stack, cpu=in_turn, default=lambda stack: routine(*stack))


def _never_split(routine: Callable[..., Any], **defaults: Any) -> Callable[..., Any]:
    def call(*matrices: Array, **options: Any) -> Any:
        batch, bound = matrices[0].shape[:-2], functools.partial(routine, **defaults | options)
        return from_stack(_on_stack(as_stack(matrices, batch), bound), batch)

    return call


def svd_in_64_bits(a: Array) -> tuple[Array, Array]:
    """The left vectors and the values of one matrix, rounded to its dtype, whatever JAX's mode."""
    with jax.enable_x64(True):  # lowering comes after it ends, which few operations survive
        wide, method = a.astype(np.result_type(a.dtype, float)), lax.linalg.SvdAlgorithm.QR
        left, singular, _ = lax.linalg.svd(wide, full_matrices=False, algorithm=method)
        return left.astype(a.dtype), singular.astype(real_dtype(a.dtype))


cholesky = _never_split(lax.linalg.cholesky, symmetrize_input=False)
eigh = _never_split(lax.linalg.eigh, symmetrize_input=False)
qr = _never_split(jnp.linalg.qr)
svd = _never_split(lax.linalg.svd, full_matrices=False)
triangular_solve = _never_split(lax.linalg.triangular_solve)
tridiagonal = _never_split(lax.linalg.tridiagonal)
