"""Arrays on a mesh of devices.

Inside a program every axis of the mesh is automatic or manual. So only the compiler knows how an
array is split, and all that a program can do is to ask for a layout.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.extend.mlir.dialects import sdy
from jax.interpreters import ad, batching, mlir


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
