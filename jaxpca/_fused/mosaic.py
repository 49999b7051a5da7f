"""The body as a Mosaic GPU kernel: what it serves, and how its operands reach it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpca._base.batches import on_each_device
from jaxpca._base.numerics import SHORT_STRIP
from jaxpca._base.platforms import Target, default_device
from jaxpca._data.blocks import Rows
from jaxpca._fused.backend import MAX_COLUMNS, THREADS, group_size
from jaxpca._fused.body import Answer, Covariance, Task

_OLDEST_JAX = (0, 11, 2)
_NAMES = {"cpu": "a CPU", "rocm": "an AMD GPU", "tpu": "a TPU"}
# For any other compute capability, LLVM aborts the process.
_CAPABILITIES = ("8.0", "8.6", "8.9", "9.0", "10.0", "12.0")


def reads(n: int, d: int) -> bool:
    """Whether the kernel sums the rows itself. A longer running sum would lose too many digits."""
    return group_size(d) <= n <= SHORT_STRIP


def refusal(reason: str) -> ValueError:
    return ValueError(f'implementation="mosaic" cannot be used: {reason}. Use "auto" or "xla".')


def require_problem(d: int, dtype: np.dtype, target: Target) -> None:
    if dtype != np.float32:
        raise refusal(f"it serves real float32, and the data is {dtype}")
    if d > MAX_COLUMNS:
        raise refusal(f"it serves up to {MAX_COLUMNS} columns, and the data has {d}")
    if target.exported:
        raise refusal("a program that holds its kernel cannot be exported")
    if target.platform != "gpu":
        raise refusal(f"it needs an NVIDIA GPU, and the program is for {_NAMES[target.platform]}")
    if jax.__version_info__ < _OLDEST_JAX:
        oldest = ".".join(map(str, _OLDEST_JAX))
        raise refusal(f"it needs JAX {oldest} or newer, and this is {jax.__version__}")


def cards() -> list[Any]:
    """The devices that the kernel would be compiled for."""
    return jax.local_devices(backend=default_device().client)


def _require_cards() -> None:
    for card in cards():
        if getattr(card, "compute_capability", None) not in _CAPABILITIES:
            raise refusal(
                f"it serves NVIDIA cards of compute capability {', '.join(_CAPABILITIES)}, and "
                f"JAX's device is {card.device_kind!r}"
            )


def _run(task: Task, operands: dict[str, Array]) -> Answer:
    _require_cards()
    from jaxpca._fused import threads  # Pallas takes a while to import

    launch = functools.partial(threads.launch, task)
    operands = {name: a.astype(np.float32) for name, a in operands.items()}
    return on_each_device(launch, operands, least=THREADS // group_size(task.d))


def run_on_rows(task: Task, rows: Rows) -> Answer:
    """With the elements first."""
    return _run(task, {name: a for name, a in rows._asdict().items() if a is not None})


def run_on_given(task: Task, moments: Covariance) -> Answer:
    return _run(task, {"given": jnp.stack(jax.tree.leaves(moments), 1)})
