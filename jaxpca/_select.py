"""From shape, dtype and platform to a plan. Every tuning threshold is here."""

import math
from typing import Literal, NamedTuple

import jax
import numpy as np

from jaxpca._numerics import FULL_PRECISION
from jaxpca._platforms import Platform
from jaxpca._problem import Blocking, Krylov, Options, Plan
from jaxpca._solvers.jacobi import UNROLLED_SIZE

KB, MB = 2**10, 2**20


class Task(NamedTuple):
    """What the choice depends on, besides the options and the platform."""

    members: int
    n: int | None  # None for a given covariance
    d: int
    dtype: np.dtype
    sharded: bool


class Tuning(NamedTuple):
    block_bytes: int
    max_blocks: int | None
    strip: int | None
    members_bytes: int
    entrywise_up_to: int
    chunk_bytes: int
    max_chunk: int
    small_member_bytes: int
    fused_columns: int
    lanes_from: int
    tridiagonal_up_to: int
    own_reduction_up_to: int
    jacobi_up_to: int
    topk_from: int
    topk_share: float
    depth: int
    matrix_free_from: int
    fallback_up_to: int


TUNING: dict[Platform, Tuning] = {
    "cpu": Tuning(
        block_bytes=2 * MB,
        max_blocks=None,
        strip=None,
        members_bytes=2 * MB,
        entrywise_up_to=4,
        chunk_bytes=512 * KB,
        max_chunk=4096,
        small_member_bytes=64 * KB,
        fused_columns=0,
        lanes_from=16,
        tridiagonal_up_to=128,
        own_reduction_up_to=16,
        jacobi_up_to=32,
        topk_from=384,
        topk_share=1 / 12,
        depth=2,
        matrix_free_from=60,
        fallback_up_to=4096,
    ),
    "gpu": Tuning(
        block_bytes=64 * MB,
        max_blocks=8,
        strip=4096,
        members_bytes=1024 * MB,
        entrywise_up_to=4,
        chunk_bytes=256 * MB,
        max_chunk=2**16,
        small_member_bytes=64 * KB,
        fused_columns=0,
        lanes_from=1024,
        tridiagonal_up_to=0,
        own_reduction_up_to=128,
        jacobi_up_to=128,
        topk_from=2048,
        topk_share=1 / 24,
        depth=4,
        matrix_free_from=60,
        fallback_up_to=8192,
    ),
    "tpu": Tuning(
        block_bytes=64 * MB,
        max_blocks=8,
        strip=4096,
        members_bytes=256 * MB,
        entrywise_up_to=4,
        chunk_bytes=64 * MB,
        max_chunk=2**12,
        small_member_bytes=64 * KB,
        fused_columns=0,
        lanes_from=1024,
        tridiagonal_up_to=0,
        own_reduction_up_to=128,
        jacobi_up_to=2**31,
        topk_from=257,
        topk_share=1 / 5,
        depth=2,
        matrix_free_from=60,
        fallback_up_to=0,
    ),
}

# The benchmark sets this to time the other ways of multiplying float32 on an accelerator.
product_variant = jax.make_user_context(default_value=None)


def is_wide(task: Task, options: Options) -> bool:
    """Whether the Gram matrix stands in for the covariance. The same on every platform."""
    return task.n is not None and task.d > max(task.n, 0 if options.solver == "svd" else 8)


def matrix_size(task: Task, options: Options) -> int:
    return task.n if task.n is not None and is_wide(task, options) else task.d


def affords_basis(task: Task, options: Options) -> bool:
    """Whether derivatives use the whole spectrum, or else conjugate gradients."""
    size = matrix_size(task, options)
    if options.solver == "auto":
        return size <= 1024 or options.k > size / 12
    return options.solver != "topk"


def ascent_forms_covariance(task: Task, k: int) -> bool:
    """A step on the data is bound by memory: the covariance costs as much as d/20 of them."""
    return task.n is not None and task.d <= min(task.n, 400 * k)


def _even(total: int, most: int, multiple: int = 1) -> int:
    """The size of the fewest equal pieces of about `most` that cover `total`."""
    pieces = -(-total // max(most, 1))
    return min(total, -(-total // (pieces * multiple)) * multiple)


def choose_blocking(task: Task, platform: Platform, wide: bool = False, formed: bool = True) -> Blocking:
    tuning, n, d = TUNING[platform], task.n or 1, task.d
    size = n * d * task.dtype.itemsize
    kernel: Literal["panels", "transposed", "entrywise", "fused"] = "panels"
    if task.members > 1 and size <= tuning.small_member_bytes:
        if d <= tuning.entrywise_up_to and n <= 256:
            kernel = "entrywise"
        elif n <= 1024:
            kernel = "fused" if d <= tuning.fused_columns else "transposed"
    if task.sharded:
        return Blocking(kernel, task.members, n, n, d, None, 1, FULL_PRECISION)

    sample = -(-n // 4) if n <= 64 else max(16, round(math.sqrt(n)))
    sample = min(sample, max(16, MB // (4 * d)))
    blocks = size / tuning.block_bytes
    if tuning.max_blocks is not None:
        blocks = min(blocks, tuning.max_blocks)
    rows, columns = (math.ceil(length / max(blocks, 1)) for length in (n, d))
    side, length = (n, d) if wide else (d, n)
    panels = 1
    if platform == "cpu":
        rows = min(rows, 16384)
        # A product needs some depth to pay for adding up its result.
        deep = min(1024 if formed else 64, length // 8)
        rows, columns = (rows, max(columns, deep)) if wide else (max(rows, deep), columns)
        if length >= 1024 and side >= 192:
            panels = 2 if side < 512 else 4
    precision = FULL_PRECISION
    if platform != "cpu" and task.dtype == np.float32:
        precision = product_variant.value or precision
    strip = tuning.strip if length >= 2 * (tuning.strip or 0) else None
    strip = strip and max(strip, 4 * side)
    multiple = strip or 16
    rows, columns = (
        _even(n, rows, 16 if wide else multiple),
        _even(d, columns, multiple if wide else 16),
    )
    members = _even(task.members, tuning.members_bytes // size, 16 if size < 16 * KB else 1)
    return Blocking(kernel, members, rows, sample, columns, strip, panels, precision)


def choose_chunk(task: Task, platform: Platform, covariance: bool, library_call: bool) -> int:
    if task.sharded:
        return task.members
    tuning = TUNING[platform]
    entries = task.d * task.d if covariance else 8 * (task.n or task.d) * task.d // 32
    chunk = tuning.chunk_bytes // (entries * task.dtype.itemsize)
    if platform == "cpu" or library_call:
        chunk = min(chunk, tuning.max_chunk)
    return _even(task.members, chunk, 16 if chunk >= 16 else 1)


def _krylov(size: int, options: Options, tuning: Tuning) -> Krylov | None:
    """The search space, or None if it would be the whole space."""
    k = options.k
    guards = min(max(8 - k % 8, 4, k // 8), size // 4 - k)
    block = k + max(guards, 2)
    if block > 24 and size >= 16 * block:
        block = -(-block // 16) * 16
    depth = min(tuning.depth, size // block - 2)
    if depth < 1:
        return None
    return Krylov(block, 2 * block, depth, 1000 if options.max_steps is None else options.max_steps)


def choose_plan(task: Task, options: Options, platform: Platform) -> Plan:
    tuning, size, wide = TUNING[platform], matrix_size(task, options), is_wide(task, options)
    batched = task.members >= tuning.lanes_from
    krylov = None if options.want_basis else _krylov(size, options, tuning)

    solver: Literal["eigh", "jacobi", "tridiagonal", "topk", "svd"] = "eigh"
    if options.solver in ("jacobi", "svd"):
        solver = "jacobi" if options.solver == "jacobi" else "svd"
    elif options.solver == "topk":
        solver = "eigh" if krylov is None else "topk"
    elif options.solver == "auto":
        if size <= UNROLLED_SIZE and task.members > 1:
            solver = "jacobi"
        elif batched and size <= tuning.tridiagonal_up_to and task.dtype.kind == "f":
            solver = "tridiagonal"
        elif krylov and size >= tuning.topk_from and krylov.block <= tuning.topk_share * size:
            solver = "topk"

    route: Literal["covariance", "gram", "svd", "matrix-free"] = "gram" if wide else "covariance"
    fallback = solver == "tridiagonal"
    if solver == "svd" and task.n is not None:
        route = "svd"
    elif solver == "svd":
        solver = "eigh"
    elif solver == "topk" and krylov is not None:
        if task.n is not None and size >= tuning.matrix_free_from * krylov.block:
            route = "matrix-free"
        fallback = options.solver == "auto" and size <= tuning.fallback_up_to
        if fallback:
            budget = max(6, size // (3 * krylov.block * krylov.depth))
            krylov = krylov._replace(max_steps=min(budget, krylov.max_steps))

    small = size <= tuning.jacobi_up_to
    svd: Literal["default", "qr", "adaptive"] = "default"
    if platform == "cpu":
        svd = "adaptive"
    elif platform == "gpu" and (size > 32 or task.members == 1):
        svd = "qr"
    return Plan(
        route=route,
        solver=solver,
        careful="jacobi" if small and (task.members > 1 or platform == "tpu") else "svd",
        svd=svd,
        library_reduction=solver == "tridiagonal" and size > tuning.own_reduction_up_to,
        krylov=krylov if solver == "topk" else None,
        fallback=fallback,
        blocking=choose_blocking(task, platform, wide and route != "matrix-free", route != "matrix-free"),
        chunk=choose_chunk(task, platform, route == "covariance", library_call=solver not in ("jacobi", "tridiagonal")),
    )
