"""From a linear function of pytrees to its arrays, and a program that multiplies rows.

Leaves that are simply joined end to end would each lie on few devices, and be gathered on the way.
So each leaf is cut along one axis into a share for every device, and a row has the first share of
all leaves, then the second, and so on. Zeros pad a leaf that does not split evenly.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpca._base.control import agreed, vary_like, varying_axes
from jaxpca._base.floats import cast, working_dtype
from jaxpca._base.program import shard_count, sharded_like, spread


def _type_of(varying: frozenset[str], leaf: Any) -> jax.ShapeDtypeStruct:
    """With its sharding where that is part of its type, and `varying` along manual axes."""
    if not hasattr(leaf, "shape"):
        leaf = np.asarray(leaf)
    if not jnp.issubdtype(leaf.dtype, jnp.inexact):
        raise TypeError(
            f"like must hold real or complex floats, but it has an array of {leaf.dtype}. Cast "
            "it, or leave out the parts that are no parameters."
        )
    sharding = jax.typeof(leaf).sharding
    sharding = sharding if sharding.mesh.explicit_axes or sharding.mesh.manual_axes else None
    marks = jax.sharding.ManualAxisType(varying=varying) if varying else None
    dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
    return jax.ShapeDtypeStruct(leaf.shape, dtype, sharding=sharding, manual_axis_type=marks)


def _require_alike(images: Any, vector: Any) -> None:
    def described(tree: Any) -> Any:
        return jax.tree.map(lambda a: f"{a.dtype}{list(a.shape)}", tree)

    def kinds(tree: Any) -> tuple:
        leaves, structure = jax.tree.flatten(tree)
        return structure, [(a.shape, jnp.iscomplexobj(a)) for a in leaves]

    if kinds(images) != kinds(vector):
        raise ValueError(
            f"The function must return what it takes. For a vector like {described(vector)}, it "
            f"returned {described(images)}."
        )
    if len({jnp.iscomplexobj(a) for a in jax.tree.leaves(vector)}) > 1:
        raise TypeError("like has both real and complex arrays. Make them all complex.")


@dataclasses.dataclass(frozen=True)
class Linear:
    """A traced function of a vector's leaves. Two are equal if they compile to the same code."""

    code: Any
    types: tuple[jax.ShapeDtypeStruct, ...]  # of the leaves
    shards: int  # that a row is laid out for
    jaxpr: Any = dataclasses.field(compare=False)

    @classmethod
    def of(
        cls, function: Callable, like: Any, varying: frozenset[str] = frozenset()
    ) -> tuple[Self, list[Any]]:
        """Also the arrays that the function closes over, which become arguments."""
        varying |= varying_axes(like)
        vector = jax.tree.map(functools.partial(_type_of, varying), like)
        types = tuple(jax.tree.leaves(vector))
        if not sum(math.prod(kind.shape) for kind in types):
            raise ValueError("like has no entries. Pass an array or a pytree shaped like a vector.")
        # JAX remembers the trace of a function, with the old values of what it closes over.
        # A GPU's default precision would leave errors of 1e-3 in the products.
        with jax.default_matmul_precision("highest"):
            traced, images = jax.make_jaxpr(lambda v: function(v), return_shape=True)(vector)
        _require_alike(images, vector)
        if varying_axes(images) - varying:  # inside `shard_map`, each device has its own operator
            return cls.of(function, like, varying | varying_axes(images))
        shards = max(map(shard_count, jax.tree.leaves((like, traced.consts))))
        # The cache of programs keeps this jaxpr, so it must not keep the arrays.
        inputs = traced.jaxpr.constvars + traced.jaxpr.invars
        jaxpr = traced.jaxpr.replace(constvars=[], invars=inputs)
        return cls(_code_of(traced, types), types, shards, jaxpr), list(traced.consts)

    @property
    def size(self) -> int:
        return sum(math.prod(kind.shape) for kind in self.types)

    @property
    def dtype(self) -> np.dtype:
        return working_dtype(*(kind.dtype for kind in self.types))

    def _cut(self, kind: jax.ShapeDtypeStruct) -> tuple[int, int, list[int]]:
        """Where several vectors' leaf is cut: the axis, its length, and the other sides."""
        sides = list(kind.shape or (1,))
        even = [axis for axis, side in enumerate(sides) if side % self.shards == 0]
        axis = even[0] if even else int(np.argmax(sides))
        return 1 + axis, sides.pop(axis), sides

    def leaves_of(self, rows: Array, like: list) -> list[Array]:
        """Rows `(m, d)` as the leaves of `m` vectors, sharded `like` the user's arrays."""
        m, cuts, leaves = len(rows), list(map(self._cut, self.types)), []
        sizes = [-(-length // self.shards) * math.prod(others) for _, length, others in cuts]
        shares = lax.split(spread(rows, 1).reshape(m, self.shards, -1), sizes, 2)
        for share, (axis, length, others), kind in zip(shares, cuts, self.types, strict=True):
            leaf = share.reshape(m, length + -length % self.shards, *others)[:, :length]
            leaves.append(spread(jnp.moveaxis(leaf, 1, axis), axis).reshape(m, *kind.shape))
        return list(map(sharded_like, leaves, like))

    def rows_of(self, leaves: Sequence[Array]) -> Array:
        shares = []
        for leaf, (axis, length, others) in zip(leaves, map(self._cut, self.types), strict=True):
            leaf = (leaf if leaf.ndim > 1 else leaf[:, None]).astype(self.dtype)
            padding = [(0, 0), (0, -length % self.shards)] + [(0, 0)] * len(others)
            leaf = jnp.pad(jnp.moveaxis(spread(leaf, axis), axis, 1), padding)
            shares.append(leaf.reshape(len(leaf), self.shards, -1))
        return spread(lax.collapse(jnp.concatenate(shares, 2), 1), 1)

    def support(self, like: list) -> Array:
        """A row of ones, with zeros for its padding."""
        ones = [jnp.ones((1, *kind.shape)) for kind in self.types]
        return self.rows_of(list(map(sharded_like, ones, like)))[0]

    def start_from(self, init: Any, like: Any, count: int) -> list[Array]:
        """The leaves of the user's pytree of `count` vectors."""
        leaves, structure = jax.tree.flatten(init)
        shapes, wanted = list(map(np.shape, leaves)), [(count, *kind.shape) for kind in self.types]
        if (structure, shapes) != (jax.tree.structure(like), wanted):
            raise ValueError(
                f"init must be a pytree like the vectors, with arrays of the shapes {wanted}, "
                f"got {shapes}."
            )
        return [cast("init", jnp.array(leaf), self.dtype) for leaf in leaves]

    @property
    def specs(self) -> list[jax.P]:
        """How an Explicit mesh splits each leaf of several vectors."""
        return [jax.P(None, *(kind.sharding.spec if kind.sharding else ())) for kind in self.types]

    def __call__(self, arrays: list[Array], like: list, rows: Array) -> Array:
        """The image of each of the rows."""

        def images(arrays: list[Array], leaves: list[Array]) -> list[Array]:
            leaves = [a.astype(kind.dtype) for a, kind in zip(leaves, self.types, strict=True)]
            image = functools.partial(jax.core.eval_jaxpr, self.jaxpr, [], *arrays)
            return jax.vmap(image)(*leaves)

        given = [variable.aval.sharding for variable in self.jaxpr.invars]
        if axes := tuple({axis for sharding in given for axis in sharding.mesh.explicit_axes}):
            # It was traced with shardings in its types, which the solver's program does not have.
            specs = [sharding.spec for sharding in given[: len(arrays)]], self.specs
            images = jax.sharding.explicit_axes(images, axes=axes, in_sharding=specs)
        leaves = images(arrays, self.leaves_of(agreed(rows, varying_axes(self.types)), like))
        return vary_like(self.rows_of(list(map(sharded_like, leaves, like))), rows)


def _code_of(traced: Any, types: Sequence[jax.ShapeDtypeStruct]) -> Any:
    """What tells a function from any other, so that a second call need not compile again."""
    if any(isinstance(a, jax.core.Tracer) for a in traced.consts):
        return object()  # the text would not show the function's derivative rules

    def run(arrays: list[Any], *leaves: Array) -> list[Array]:
        return jax.core.eval_jaxpr(traced.jaxpr, arrays, *leaves)

    text = jax.jit(run, keep_unused=True).lower(list(traced.consts), *types).as_text()
    # Nor does it show what a callback does, or a constant that JAX passes by itself.
    return object() if "callback" in text or "jax.const" in text else text
