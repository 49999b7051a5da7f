"""Choose a plan for each platform when the program is lowered, not when it is traced."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Literal, TypeVar

import jax
from jax import lax

from jaxpca._control import vary_like

Platform = Literal["cpu", "gpu", "tpu"]
Plan = TypeVar("Plan", bound=Hashable)
T = TypeVar("T")
U = TypeVar("U")

# Part of the key of JAX's caches, so that a change of it retraces.
_forced = jax.make_user_context(default_value=None)


@contextlib.contextmanager
def force_platform(platform: Platform) -> Iterator[None]:
    """Run one platform's plans on whatever device there is. For tests."""
    with _forced(platform):
        yield


def by_platform(choose: Callable[[Platform], Plan], run: Callable[[Plan, T], U], operand: T) -> U:
    """`run(choose(platform), operand)`, so that exported and mixed-device programs are right."""
    if _forced.value is not None:
        return run(choose(_forced.value), operand)

    @functools.cache  # platforms with equal plans share one trace
    def branch(plan: Plan) -> Callable[[T], U]:
        return lambda operand: vary_like(run(plan, operand), operand)

    cpu, gpu, tpu = (branch(choose(platform)) for platform in ("cpu", "gpu", "tpu"))
    if cpu is gpu is tpu:
        return cpu(operand)
    return lax.platform_dependent(operand, cpu=cpu, tpu=tpu, default=gpu)
