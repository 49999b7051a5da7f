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
from jaxpca._impl.cores import run_on_a_cpu

_FIRST_ROUND = Needs(all_rounds=False)
# The calls whose whole program has been compiled. From then on, it saves doing a round twice.
_WHOLE: set[tuple] = set()


def can_look(leaves: list[Any]) -> bool:
    """Whether Python may read an answer. It would have to wait for an accelerator."""
    is_local_cpu = default_device().platform == "cpu" and jax.process_count() == 1
    return is_local_cpu and not any(isinstance(a, jax.core.Tracer) for a in leaves)


def fit_on_demand(program: Callable[..., PCAResult], *arrays: Any, options: Options) -> PCAResult:
    """Run a fitting program that takes `options` and `needs`."""
    leaves, structure = jax.tree.flatten(arrays)
    if not can_look(leaves):
        return program(*arrays, options=options, needs=ANSWER)
    call = program, options, structure, leaves[0].shape, leaves[0].dtype
    if call not in _WHOLE:
        model = run_on_a_cpu(program, arrays, options, _FIRST_ROUND)
        converged = model.info.converged
        if is_concrete(converged):  # under `jit`, even constants give a traced answer
            if np.count_nonzero(np.asarray(converged)) == converged.size:
                return model
            _WHOLE.add(call)
    return run_on_a_cpu(program, arrays, options, ANSWER)
