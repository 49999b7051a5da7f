"""Arrays spread over several devices.

The kernels are written for automatic partitioning. Under an Explicit mesh they run in an automatic
region, whose results get the sharding that the caller names.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import Array
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

T = TypeVar("T")


def _meshes(tree: Any) -> list[AbstractMesh]:
    return [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree)]


def is_sharded(tree: Any) -> bool:
    """Whether a type shows a mesh of several devices. Slicing blocks would then gather the data."""
    return any(
        math.prod(size for axis, size in mesh.shape.items() if axis not in mesh.manual_axes) > 1
        for mesh in _meshes(tree)
    )


def leading_axes(x: Array, count: int) -> PartitionSpec:
    """How the first `count` axes of `x` are split, as far as its type shows."""
    return PartitionSpec(*tuple(jax.typeof(x).sharding.spec)[:count])


def automatic(function: Callable[..., T], spec: PartitionSpec, *args: Any) -> T:
    """`function(*args)`. Under an Explicit mesh, every result is split by `spec`."""
    meshes = [*_meshes(args), jax.sharding.get_abstract_mesh()]
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*args)
    with jax.sharding.use_abstract_mesh(mesh):
        sharding = NamedSharding(mesh, spec)
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=sharding)(
            *args
        )
