"""Compiling deflation only for data that needs it.

Its code takes longer to compile than the first round, which is all that tidy data needs. Inside
`jit` both must be compiled. Outside, Python can run the first round alone and look at the answer.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxpca._base.platforms import default_device
from jaxpca._base.printing import is_concrete
from jaxpca._base.results import PCAResult
from jaxpca._engine.problem import ANSWER, Needs, Options
from jaxpca._engine.tuning import TUNING
from jaxpca._numpy.threads import THREADED_FROM, blas_on_one_thread

_FIRST_ROUND = Needs(all_rounds=False)
# The calls whose whole program has been compiled. From then on, it saves doing a round twice.
_WHOLE: set[tuple] = set()


def can_look(leaves: list[Any]) -> bool:
    """Whether Python may read an answer. It would have to wait for an accelerator."""
    is_local_cpu = default_device().platform == "cpu" and jax.process_count() == 1
    return is_local_cpu and not any(isinstance(a, jax.core.Tracer) for a in leaves)


def _wants_quiet_blas(x: Any, options: Options) -> bool:
    """Whether the fit is large and its LAPACK calls are small.

    Each would wake BLAS's threads, which then spin on the cores that XLA's products need.
    """
    tuning = TUNING["cpu"]
    if x.ndim < 2 or x.nbytes <= tuning.unblocked_bytes or options.solver != "auto":
        return False
    side = min(x.shape[-2:])
    return side < THREADED_FROM or options.k < tuning.topk_share * side / 2


def _first_round(program: Callable[..., PCAResult], arrays: Any, options: Options) -> PCAResult:
    if not _wants_quiet_blas(jax.tree.leaves(arrays)[0], options):
        return program(*arrays, options=options, needs=_FIRST_ROUND)
    with blas_on_one_thread():
        return jax.block_until_ready(program(*arrays, options=options, needs=_FIRST_ROUND))


def fit_on_demand(program: Callable[..., PCAResult], *arrays: Any, options: Options) -> PCAResult:
    """Run a fitting program that takes `options` and `needs`."""
    leaves, structure = jax.tree.flatten(arrays)
    if can_look(leaves):
        call = program, options, structure, leaves[0].shape, leaves[0].dtype
        if call not in _WHOLE:
            model = _first_round(program, arrays, options)
            converged = model.info.converged
            if is_concrete(converged):  # under `jit`, even constants give a traced answer
                if np.count_nonzero(np.asarray(converged)) == converged.size:
                    return model
                _WHOLE.add(call)
    return program(*arrays, options=options, needs=ANSWER)
