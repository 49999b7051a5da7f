"""Choose a plan when a program is lowered, which is when its platform is known.

Only the plan that will run is ever traced, and exported and mixed-device programs get the right
one. Until then the computation is one opaque operation, with no derivative or batching rule.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeVar

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxpca._base.control import vary_like
from jaxpca._base.numerics import standard_promotion

Platform = Literal["cpu", "gpu", "tpu"]
T = TypeVar("T")
U = TypeVar("U")

# Part of the key of JAX's caches, so that a change of it retraces.
_forced = jax.make_user_context(default_value=None)


@contextlib.contextmanager
def force_platform(platform: Platform) -> Iterator[None]:
    """Run one platform's plans on whatever device there is. For tests."""
    with _forced(platform):
        yield


def platform_of(backend: str) -> Platform:
    """Whose plans a JAX backend gets. Any that is unknown is taken for a GPU."""
    return _forced.value or (backend if backend in ("cpu", "tpu") else "gpu")  # type: ignore[return-value]


def _run(backend: str | None, *leaves: Any, run: Callable[..., Any], like: Any) -> Any:
    return run(backend or jax.default_backend(), *leaves)


def _types(*inputs: Any, run: Any, like: tuple[jax.ShapeDtypeStruct, ...]) -> list[Any]:
    first = inputs[0]
    sharding = first.sharding.update(spec=jax.P())
    return [
        first.update(shape=a.shape, dtype=a.dtype, weak_type=False, sharding=sharding) for a in like
    ]


_planned = Primitive("jaxpca_planned")
_planned.multiple_results = True
_planned.def_abstract_eval(_types)
_planned.def_impl(functools.partial(_run, None))
mlir.register_lowering(_planned, mlir.lower_fun(functools.partial(_run, "gpu")))
for _backend in ("cpu", "tpu"):
    mlir.register_lowering(_planned, mlir.lower_fun(functools.partial(_run, _backend)), _backend)


def by_platform(function: Callable[[Platform, T], U], operand: T, like: U) -> U:
    """`function(platform, operand)`, whose result has the shapes and dtypes of `like`."""
    leaves, structure = jax.tree.flatten(vary_like(operand, operand))
    shapes, result = jax.tree.flatten(like)
    forced, x64 = _forced.value, jax.enable_x64.value

    @standard_promotion
    def run(backend: str, *leaves: Any) -> list[Any]:
        with _forced(forced), jax.enable_x64(x64):  # as they were when the caller was traced
            return jax.tree.leaves(function(platform_of(backend), structure.unflatten(leaves)))

    return result.unflatten(_planned.bind(*leaves, run=run, like=tuple(shapes)))
