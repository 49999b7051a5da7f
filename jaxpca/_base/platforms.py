"""Choose a plan when a program is lowered, which is when its platform is known.

Only the plan that will run is ever traced, and exported and mixed-device programs get the right
one. Until then the computation is one opaque operation, with no derivative or batching rule.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar, cast

import jax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jaxpca._base.control import vary_like
from jaxpca._base.floats import standard_promotion

Platform = Literal["cpu", "gpu", "rocm", "tpu"]  # "gpu" is NVIDIA's, and any that is unknown
_BY_NAME = "cpu", "rocm", "tpu"
T = TypeVar("T")
U = TypeVar("U")

# Whose plan is being traced. Tests set it, to run one platform's plans on another's device.
force_platform = jax.make_user_context(default_value=None)


class Target(NamedTuple):
    platform: Platform
    exported: bool  # by `jax.export`, which allows only some library calls


def platform_of(backend: str) -> Platform:
    """Whose plans a JAX backend gets."""
    return cast(Platform, force_platform.value or (backend if backend in _BY_NAME else "gpu"))


def is_for_a_cpu() -> bool:
    """Whether the plan that is being traced is a CPU's. Code outside a plan counts as that."""
    return force_platform.value in ("cpu", None)


def has_float64(platform: Platform) -> bool:
    """A TPU only emulates it."""
    return platform != "tpu"


def default_device() -> Any:
    """Where an array with no device of its own goes, which `jax.default_device` can change."""
    chosen = jax.config.jax_default_device
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def backend_of(device: Any) -> str:
    """A device says "gpu" whoever made it."""
    return "rocm" if "rocm" in device.client.platform_version else device.platform


def _run(backend: str | None, exported: bool, *leaves: Any, run: Callable, like: Any) -> Any:
    return run(backend or backend_of(default_device()), exported, *leaves)


def _lower(backend: str, context: mlir.LoweringRuleContext, *leaves: Any, **params: Any) -> Any:
    exported = context.module_context.lowering_parameters.for_export
    if context.dim_var_values:
        # An export passes the index of its platform to every function, as an integer whose width
        # follows `enable_x64`. So the functions that are made here cannot be shared with others.
        wide = ir.RankedTensorType.get((), ir.IntegerType.get_signless(64))
        module = context.module_context.replace(lowering_cache={}, cached_primitive_lowerings={})
        indices = [stablehlo.convert(wide, index) for index in context.dim_var_values]
        context = context.replace(module_context=module, dim_var_values=indices)
    lower = mlir.lower_fun(functools.partial(_run, backend, exported))
    # A plan may enable 64 bits for some of its steps, and JAX needs them again to lower those.
    with jax.enable_x64(True):
        return lower(context, *leaves, **params)


def _types(*inputs: Any, run: Callable, like: tuple[jax.ShapeDtypeStruct, ...]) -> list[Any]:
    """On the inputs' mesh and not split over it, and differing between devices where any does."""
    first = max(inputs, key=lambda kind: kind.sharding.mesh.size)
    varying = frozenset().union(*(kind.manual_axis_type.varying for kind in inputs))
    first = first.update(manual_axis_type=jax.sharding.ManualAxisType(varying=varying))
    whole = first.update(weak_type=False, sharding=first.sharding.update(spec=jax.P()))
    return [whole.update(shape=a.shape, dtype=a.dtype) for a in like]


_planned = Primitive("jaxpca_planned")
_planned.multiple_results = True
_planned.def_abstract_eval(_types)
_planned.def_impl(functools.partial(_run, None, False))
mlir.register_lowering(_planned, functools.partial(_lower, "gpu"))
for _backend in _BY_NAME:
    mlir.register_lowering(_planned, functools.partial(_lower, _backend), _backend)


def by_platform(function: Callable[[Target, T], U], operand: T, like: U) -> U:
    """`function(target, operand)`, whose result has the shapes and dtypes of `like`."""
    leaves, structure = jax.tree.flatten(operand)
    shapes, result = jax.tree.flatten(like)
    forced, x64 = force_platform.value, jax.enable_x64.value

    @standard_promotion()
    @jax.disable_jit()  # else each call of `jnp` is traced and lowered as a function of its own
    def run(backend: str, exported: bool, *leaves: Any) -> list[Any]:
        with force_platform(forced):  # as when the caller was traced
            target = Target(platform_of(backend), exported)
        with force_platform(target.platform), jax.enable_x64(x64):
            answer = function(target, jax.tree.unflatten(structure, leaves))
            return jax.tree.leaves(vary_like(answer, leaves))

    return jax.tree.unflatten(result, _planned.bind(*leaves, run=run, like=tuple(shapes)))
