"""The platform's decompositions, for batches `(..., m, n)` and under `vmap`. None has a derivative.

On a CPU, jaxlib splits a batch among XLA's threads and holds one of them while it waits for the
rest. As many such calls at once as there are cores never finish. A single matrix is never split,
so LAPACK is given one at a time. A GPU's library fails on very large batches, and gets tiles.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpca._base import batches
from jaxpca._base.control import scan
from jaxpca._base.platforms import by_platform
from jaxpca._base.program import shard_count, spread

Batch = tuple[Array, ...]
# As in jaxlib. CUDA's grids end at 65,535, and cuSOLVER's `eigh` has failed on 200,000 matrices.
MOST_MATRICES = 2**15


def _in_turn(routine: Callable[..., Any], batch: Batch) -> Any:
    def loop(batch: Batch) -> Any:
        return scan(lambda _, element: (None, routine(*element)), None, batch)[1]

    return batches.on_each_device(loop, batch)


def _by_tiles(routine: Callable[..., Any], batch: Batch) -> Any:
    def loop(share: Batch) -> Any:
        return batches.in_tiles(lambda tile: routine(*tile), share, MOST_MATRICES)

    is_small = batches.batch_size(batch) <= MOST_MATRICES
    return routine(*batch) if is_small else batches.on_each_device(loop, batch)


@batches.absorbs_vmap
def _on_batch(batch: Batch, routine: Callable[..., Any]) -> Any:
    elements = batches.batch_size(batch)
    if elements == 1:
        return routine(*batch)
    batch = tuple(jnp.broadcast_to(a, (elements, *a.shape[1:])) for a in batch)
    in_turn, by_tiles = (functools.partial(way, routine) for way in (_in_turn, _by_tiles))

    def run(_: Any, batch: Batch) -> Any:
        return lax.platform_dependent(batch, cpu=in_turn, default=by_tiles)

    if shard_count(batch[0]) == 1:
        return run(None, batch)
    # While `vmap` is at work on an Explicit axis, `shard_map` may not use it. So this waits.
    return by_platform(run, batch, jax.eval_shape(routine, *batch))


def _never_split(routine: Callable[..., Any], **defaults: Any) -> Callable[..., Any]:
    def call(*matrices: Array, **options: Any) -> Any:
        batch_shape = matrices[0].shape[:-2]
        bound = functools.partial(routine, **defaults | options)
        results = _on_batch(batches.as_batch(matrices, batch_shape), bound)
        return batches.from_batch(results, batch_shape)

    return call


cholesky = _never_split(lax.linalg.cholesky, symmetrize_input=False)
eigh = _never_split(lax.linalg.eigh, symmetrize_input=False)
qr = _never_split(jnp.linalg.qr)
svd = _never_split(lax.linalg.svd, full_matrices=False)
triangular_solve = _never_split(lax.linalg.triangular_solve)
tridiagonal = _never_split(lax.linalg.tridiagonal)


def lower_inverse(factor: Array) -> Array:
    identity = jnp.broadcast_to(np.eye(factor.shape[-1], dtype=factor.dtype), factor.shape)
    return triangular_solve(factor, identity, left_side=True, lower=True)


def triangle(a: Array) -> Array:
    """`R` of one matrix's QR. Each device first reduces its own rows (Demmel and others, 2012)."""
    (n, d), shards = a.shape, shard_count(a)
    if shards > 1 and n > shards * d:
        a = jnp.pad(spread(a, 0), ((0, -n % shards), (0, 0)))
        a = lax.collapse(qr(a.reshape(shards, -1, d), mode="r"), 0, 2)
    return qr(a, mode="r")
