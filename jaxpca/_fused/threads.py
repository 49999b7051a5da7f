"""The Mosaic GPU kernel. A value has one entry in each of a block's threads."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxpca._fused import body
from jaxpca._fused.backend import THREADS, Backend, Reduction, Vector, combined, group_size
from jaxpca._fused.body import Covariance, upper_triangle

T = TypeVar("T")
U = TypeVar("U")

_LOADS = 16  # about, in each turn of a loop over rows, so that their latencies overlap
_CROWDED_FROM = 7  # columns, from which the rotations need all the registers
_NEUTRAL: dict[Any, float] = {lax.add: 0, lax.min: np.inf, lax.max: -np.inf}
_ACROSS: dict[Any, Callable[..., Array]] = {lax.add: jnp.sum, lax.min: jnp.min, lax.max: jnp.max}


def _layout(group: int) -> Any:
    """One entry to a thread, with a group's threads side by side in a warp."""
    if group == 1:
        return plgpu.Layout.WG_STRIDED((THREADS,), vec_size=1)
    tiling = plgpu.Tiling(((THREADS // group, group), (32 // group, group), (1,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)


class Threads(Backend):
    """One block of threads."""

    def __init__(self, d: int, refs: dict[str, Any], interpreted: bool) -> None:
        self.d, self.refs, self.weighted = d, refs, "weights" in refs
        self.group = group = group_size(d)
        size = THREADS // group
        # The last block overlaps the one before, and both write the same answers.
        last = next(iter(refs.values())).shape[0] - size
        self.elements = pl.ds(jnp.minimum(lax.axis_index("block") * size, last), size)
        self.shape = (size,) if group == 1 else (size, group)
        self.layout: Any = None if interpreted else _layout(group)

    def _places(self, start: Any) -> Any:
        """An index that gives each thread of the group one place, from `start` on."""
        return start if self.group == 1 else pl.ds(start, self.group)

    def _rank(self) -> Array:
        if self.layout is None:
            return lax.broadcasted_iota(np.int32, self.shape, 1)
        return plgpu.broadcasted_iota(np.int32, self.shape, 1, layout=self.layout)

    def _pin(self, tree: T) -> T:
        """A constant or a reduction has another layout, and what a loop carries may not change."""
        if self.layout is None:
            return tree
        return jax.tree.map(lambda a: plgpu.layout_cast(a, self.layout), tree)

    def _load(self, ref: Any) -> Array:
        if self.layout is None:
            return ref[...]
        return plgpu.load(ref, layout=self.layout, optimized=False)

    def _store(self, ref: Any, value: Array) -> None:
        if self.layout is None or jax.__version_info__ < (0, 12):
            ref[...] = self._pin(value)
        else:  # whose default is a store that a group's layout does not have
            plgpu.store(ref, self._pin(value), optimized=False)

    def _across(self, reduction: Reduction, value: Array) -> Array:
        if self.group == 1:
            return value
        one = _ACROSS[reduction](value, axis=1)
        return self._pin(lax.broadcast_in_dim(one, self.shape, (0,)))

    def fold(self, term: Callable[[Vector, Any], Vector], reductions: list[Reduction]) -> Vector:
        x, group = self.refs["x"], self.group
        n, turn = x.shape[1], max(_LOADS // self.d, 1)

        def terms(start: Any, repeated: int = 0) -> Vector:
            """Of a row for each thread in the group, of which the first few may be `repeated`."""
            rows = self._places(start)
            weight = None
            if self.weighted:
                weight = self._load(self.refs["weights"].at[self.elements, rows])
            found = term([self._load(x.at[self.elements, rows, j]) for j in range(self.d)], weight)
            if not repeated:
                return found
            pairs = zip(found, reductions, strict=True)
            return [jnp.where(self._rank() < repeated, _NEUTRAL[how], a) for a, how in pairs]

        def step(index: Array, sums: Vector) -> Vector:
            more = (terms((index * turn + i) * group) for i in range(turn))
            return self._pin(combined(reductions, [sums, *more]))

        start = self._pin([jnp.full(self.shape, _NEUTRAL[how], np.float32) for how in reductions])
        turns = n // (turn * group)
        sums = lax.fori_loop(0, turns, step, start) if turns else start
        rest = (
            terms(min(i, n - group), max(i + group - n, 0))
            for i in range(turns * turn * group, n, group)
        )
        return list(map(self._across, reductions, combined(reductions, [sums, *rest])))

    def until(self, going: Callable[[T], Array], step: Callable[[T], T], state: T) -> T:
        def with_flag(state: T) -> tuple[Array, T]:
            flags = self._pin(going(state).astype(np.float32))
            return jnp.max(flags if self.group == 1 else flags.max(1)), self._pin(state)

        start = jnp.float32(1), self._pin(state)
        return lax.while_loop(lambda s: s[0] > 0, lambda s: with_flag(step(s[1])), start)[1]

    def repeat(self, times: int, step: Callable[[T], T], state: T) -> T:
        return lax.fori_loop(0, times, lambda _, state: self._pin(step(state)), self._pin(state))

    def cosine(self, tangent: Array) -> Array:
        """With a step of Newton's, as the bias of the card's inverse root would add up."""
        rough, square = super().cosine(tangent), 1 + tangent * tangent
        return jnp.where(square == 1, 1, rough + rough * (0.5 - 0.5 * square * rough * rough))

    def without(self, values: T, work: Callable[[], U]) -> tuple[T, U]:
        """Each thread keeps them in shared memory, where no other touches them."""
        if self.d < _CROWDED_FROM:
            return values, work()
        distinct = {id(value): value for value in jax.tree.leaves(values)}

        def scoped(slots: Any) -> tuple[Vector, U]:
            for i, value in enumerate(distinct.values()):
                self._store(slots.at[..., i], value)
            result = work()
            return [self._load(slots.at[..., i]) for i in range(len(distinct))], result

        odd = len(distinct) | 1  # so that the threads of a warp use different banks
        back, result = pl.run_scoped(scoped, plgpu.SMEM((*self.shape, odd), np.float32))
        restored = dict(zip(distinct, back, strict=True))
        return jax.tree.map(lambda value: restored[id(value)], values), result

    def share(self, vector: Vector) -> Vector:
        """Entries 0, 4, 8 and so on are the first thread's. Zeros fill up the last group."""
        if self.group == 1:
            return vector
        shares, ranks = [], self._rank()
        for start in range(0, len(vector), self.group):
            mine = self._pin(jnp.zeros(self.shape, np.float32))
            for rank, value in enumerate(vector[start : start + self.group]):
                mine = jnp.where(ranks == rank, value, mine)
            shares.append(mine)
        return shares

    def whole(self, share: Vector) -> Vector:
        if self.group == 1:
            return share
        ranks, places = self._rank(), (divmod(j, self.group) for j in range(self.d))
        return [self.total(jnp.where(ranks == rank, share[i], 0)) for i, rank in places]

    def total(self, value: Array) -> Array:
        return self._across(lax.add, value)

    def given(self) -> Covariance:
        """Every thread of a group gets all of its element's."""
        ref, d, places = self.refs["given"], self.d, self._places(0)
        values = (self._load(ref.at[self.elements, places, j]) for j in range(ref.shape[2]))
        like: Any = 0, [0] * d, [0] * d, dict.fromkeys(upper_triangle(d), 0), 0
        return jax.tree.map(lambda _: next(values), Covariance(*like))

    def write(self, ref: Any, field: Vector) -> None:
        for i, value in enumerate(field):
            place = ref.at[self.elements, self._places(i * self.group)]
            self._store(place, value.astype(np.float32))


@jax.disable_jit(False)
def launch(task: body.Task, operands: dict[str, Array], interpret: Any = None) -> body.Answer:
    """For at least a block of elements, given as rows `x` or as `Covariance`. All is float32."""
    group, elements = group_size(task.d), len(next(iter(operands.values())))
    fields, structure = jax.tree.flatten(task.like)
    if "x" not in operands:
        operands = {name: jnp.repeat(a[:, None], group, 1) for name, a in operands.items()}

    def kernel(*refs: Any) -> None:
        threads = Threads(task.d, dict(zip(operands, refs, strict=False)), interpret is not None)
        if "x" in operands:
            answer = body.solve_rows(threads, task)
        else:
            answer = body.solve_covariance(threads, task, threads.given)
        jax.tree.map(threads.write, jax.tree.unflatten(structure, refs[len(operands) :]), answer)

    def padded(like: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        """So that each row of a field is whole shares."""
        *rows, width = like.shape or (1,)
        size = math.prod(rows) * pl.cdiv(width, group) * group
        return jax.ShapeDtypeStruct((elements, size), np.float32, manual_axis_type=varying)

    def trimmed(field: Array, like: jax.ShapeDtypeStruct) -> Array:
        *rows, width = like.shape or (1,)
        field = field.reshape(elements, *rows, -1)[..., :width]
        return field.reshape(elements, *like.shape).astype(like.dtype)

    varying = jax.typeof(next(iter(operands.values()))).manual_axis_type
    run = plgpu.kernel(
        kernel,
        out_type=list(map(padded, fields)),
        grid=(pl.cdiv(elements * group, THREADS),),
        grid_names=("block",),
        interpret=interpret,
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane,  # the default lowers ten times slower
            unsafe_no_auto_barriers=True,  # no thread reads what another wrote
        ),
    )
    return jax.tree.unflatten(structure, map(trimmed, run(*operands.values()), fields))
