"""The one wrapper that makes a public function's core a compiled program."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxpca._base.floats import standard_promotion
from jaxpca._base.host import on_host, private_copy

T = TypeVar("T")


def leading_axes(x: jax.Array, count: int) -> PartitionSpec:
    """How the first `count` axes of `x` are split, as far as its type shows."""
    return PartitionSpec(*tuple(jax.typeof(x).sharding.spec)[:count])


def program(
    core: Callable[..., T], split: Callable[..., Any] = lambda *_: PartitionSpec()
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
            out = jax.tree.map(functools.partial(NamedSharding, mesh), split(*arrays, **wanted))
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
