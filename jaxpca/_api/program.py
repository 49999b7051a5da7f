"""The one wrapper that makes a public function's core a compiled program."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.sharding import PartitionSpec

from jaxpca._base.numerics import standard_promotion
from jaxpca._base.sharding import automatic

T = TypeVar("T")


def program(
    core: Callable[..., T], split: Callable[..., PartitionSpec] = lambda *_: PartitionSpec()
) -> Callable[..., T]:
    """Jit `core`, whose positional arguments are arrays and whose keyword-only ones are static.

    It is traced under JAX's default promotion rules, and partitioned automatically. Under an
    Explicit mesh its results are sharded by `split(*arrays)`.
    """

    @functools.wraps(core)
    def run(*arrays: Any, **static: Any) -> T:
        return automatic(functools.partial(core, **static), split(*arrays), *arrays)

    static = inspect.getfullargspec(core).kwonlyargs
    return jax.jit(standard_promotion(run), static_argnums=(), static_argnames=static)


def program_split_by(split: Callable[..., PartitionSpec]) -> Callable[[Callable], Callable]:
    return functools.partial(program, split=split)
