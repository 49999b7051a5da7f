"""Getting more from a CPU's cores than one program does, in a large fit that Python waits for.

Each LAPACK call wakes BLAS's threads, which then spin on the cores that XLA's products need. And
the many small kernels of a batch run one after another, on about one core.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxpca._base.results import PCAResult
from jaxpca._data.dense import RowSource
from jaxpca._engine.problem import Needs, Options
from jaxpca._engine.sizes import VECTOR, Shape
from jaxpca._engine.tuning import TUNING
from jaxpca._fused.xla import MAX_COLUMNS
from jaxpca._impl.options import Hints
from jaxpca._input.placement import eager_platform
from jaxpca._numpy.threads import THREADED_FROM, blas_on_one_thread


def _is_large_with_small_matrices(x: Any, options: Options) -> bool:
    tuning = TUNING["cpu"]
    if x.ndim < 2 or x.nbytes <= tuning.unblocked_bytes or options.solver != "auto":
        return False
    side = min(x.shape[-2:])
    return side < THREADED_FROM or options.k < tuning.topk_share * side / 2


def _most_shares(arrays: tuple) -> int:
    """Each share must be large enough to get the plan of the whole batch."""
    if len(arrays) != 2 or not isinstance(arrays[0], RowSource):
        return 1
    (x, _), hints = arrays
    if not isinstance(x, jax.Array) or x.ndim != 3 or len(x.devices()) > 1:
        return 1
    # A fused fit is so quick that joining its results would cost what the split gains.
    if x.shape[2] <= MAX_COLUMNS or jax.tree.leaves(hints):
        return 1
    work = Shape.of_source(arrays[0]).work
    return min(work // max(TUNING["cpu"].unblocked_bytes, 1), len(x) // VECTOR)


def _in_shares(program: Any, rows: RowSource, hints: Hints, count: int, **static: Any) -> PCAResult:
    """A share of the batch for each core. The last may overlap, so that one program serves all."""
    elements, device = len(rows.x), rows.x.device if rows.x.committed else None
    size = -(-elements // count)
    starts = [min(start, elements - size) for start in range(0, elements, size)]

    def share(start: int) -> RowSource:
        views = jax.tree.map(lambda a: np.asarray(a)[start : start + size], rows)
        return jax.device_put(views, device, may_alias=True)

    def joined(*parts: jax.Array) -> np.ndarray:
        *whole, last = map(np.asarray, parts)
        return np.concatenate([*whole, last[len(parts) * size - elements :]])

    shares = list(map(share, starts))
    # It is compiled on this thread, as JAX's settings belong to a thread.
    compiled = program.lower(shares[0], hints, **static).compile()
    with ThreadPoolExecutor(len(shares)) as pool:
        models = pool.map(lambda part: jax.block_until_ready(compiled(part, hints)), shares)
        return jax.device_put(jax.tree.map(joined, *models), device)


def run_on_a_cpu(program: Any, arrays: tuple, options: Options, needs: Needs) -> PCAResult:
    # Under `jit` even constant data is traced, and under a mesh the program may be split.
    if (
        not _is_large_with_small_matrices(jax.tree.leaves(arrays)[0], options)
        or not eager_platform()
    ):
        return program(*arrays, options=options, needs=needs)
    with blas_on_one_thread() as cores:
        count = min(cores, _most_shares(arrays))
        if count > 1:
            return _in_shares(program, arrays[0], arrays[1], count, options=options, needs=needs)
        return jax.block_until_ready(program(*arrays, options=options, needs=needs))
