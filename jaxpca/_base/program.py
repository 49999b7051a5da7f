"""Compiled programs, and their arrays on a mesh of devices.

Inside a program every axis of the mesh is automatic or manual. So only the compiler knows how an
array is split, and all that a program can do is to ask for a layout.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.extend.mlir.dialects import sdy
from jax.interpreters import ad, batching, mlir

from jaxpca._base.floats import standard_promotion
from jaxpca._base.host import on_host, private_copy

T = TypeVar("T")


def split_axes(a: Any) -> tuple[str, ...]:
    """The axes of its mesh along which an array may be split between devices."""
    if not isinstance(a, Array | jax.ShapeDtypeStruct):
        return ()
    mesh = jax.typeof(a).sharding.mesh
    return tuple(axis for axis, n in mesh.shape.items() if n > 1 and axis not in mesh.manual_axes)


def shard_count(a: Any) -> int:
    return math.prod(jax.typeof(a).sharding.mesh.shape[axis] for axis in split_axes(a))


def _lower_hint(context: mlir.LoweringRuleContext, a: Any, *, sharding: Any) -> Any:
    if sharding is not None:
        constrain = functools.partial(lax.with_sharding_constraint, shardings=sharding)
        return mlir.lower_fun(constrain, multiple_results=False)(context, a)
    if not jax.config.jax_use_shardy_partitioner:
        return [a]
    return [sdy.propagation_barrier(a, sdy.PropagationDirection.NONE)]


def _batch_hint(arrays: tuple, axes: tuple, *, sharding: Any) -> tuple[Array, int]:
    """A layout is for one problem. A batch of them may well be split by its elements."""
    return _hint.bind(*arrays, sharding=None) if sharding is None else arrays[0], axes[0]


# The identity. It asks the compiler for a sharding or, with None, lets none pass through it.
_hint = Primitive("jaxpca_layout_hint")
_hint.def_impl(lambda a, sharding: a)
_hint.def_abstract_eval(lambda a, sharding: a)
ad.deflinear2(_hint, lambda cotangent, _, sharding: [cotangent])
batching.primitive_batchers[_hint] = _batch_hint
mlir.register_lowering(_hint, _lower_hint)


def _laid_out(a: Array, *spec: Any) -> Array:
    if not split_axes(a):
        return a
    return _hint.bind(a, sharding=jax.NamedSharding(jax.typeof(a).sharding.mesh, jax.P(*spec)))


def spread(a: Array, axis: int) -> Array:
    """Split along this axis alone, between all devices. Each trades its shard, and gathers none."""
    return _laid_out(a, *[None] * axis, split_axes(a))


def spread_rows(a: Array) -> Array:
    """Of one matrix, whose transpose the devices can then make by trading shards."""
    return spread(a, 0) if a.ndim == 2 else a


def replicated(a: Array) -> Array:
    return _laid_out(a)


def sharded_like(a: Array, example: Array | None) -> Array:
    """The compiler splits the operands of an elementwise operation alike, even one never chosen."""
    if example is None or not split_axes(example):
        return a
    never = lax.optimization_barrier(jnp.array(False))
    return jnp.where(
        never, lax.stop_gradient(example).astype(a.dtype), _hint.bind(a, sharding=None)
    )


def leading_axes(x: jax.Array, count: int) -> jax.P:
    """How the first `count` axes of `x` are split, as far as its type shows."""
    return jax.P(*tuple(jax.typeof(x).sharding.spec)[:count])


def program(
    core: Callable[..., T], split: Callable[..., Any] = lambda *_: jax.P()
) -> Callable[..., T]:
    """Jit `core`, whose positional arguments are arrays and whose keyword-only ones are static.

    The kernels are written for automatic partitioning. Under an Explicit mesh they run in an
    automatic region, whose results are sharded by `split(*arrays)`. It also gets the static
    arguments that it names.
    """

    @standard_promotion()
    @functools.wraps(core)
    def run(*arrays: Any, **static: Any) -> T:
        bound = functools.partial(core, **static)
        meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(arrays)]
        mesh = next((m for m in meshes if m.explicit_axes), jax.sharding.get_abstract_mesh())
        if not mesh.explicit_axes:
            return bound(*arrays)
        with jax.sharding.use_abstract_mesh(mesh):
            wanted = {name: static[name] for name in inspect.getfullargspec(split).kwonlyargs}
            out = jax.tree.map(functools.partial(jax.NamedSharding, mesh), split(*arrays, **wanted))
            return jax.sharding.auto_axes(bound, axes=mesh.explicit_axes, out_sharding=out)(*arrays)

    static_names = inspect.getfullargspec(core).kwonlyargs
    jitted = jax.jit(run, static_argnums=(), static_argnames=static_names)

    @functools.wraps(core)
    def call(*arrays: Any, **static: Any) -> T:
        # A program borrows host memory and runs later, when the caller may have refilled it.
        if any(map(on_host, jax.tree.leaves(arrays))):
            arrays = jax.tree.map(private_copy, arrays)
        return jitted(*arrays, **static)

    return call


def program_split_by(split: Callable[..., Any]) -> Callable[[Callable], Callable]:
    return functools.partial(program, split=split)
