"""From shape, dtype and platform to a plan. The thresholds are in `_tuning`."""

import math
from typing import NamedTuple

import jax
import numpy as np

from jaxpca._blocks import SPLIT_STRIPS
from jaxpca._numerics import FULL_PRECISION
from jaxpca._platforms import Platform
from jaxpca._problem import Blocking, Krylov, Options, Plan
from jaxpca._solvers.jacobi import UNROLLED_SIZE
from jaxpca._tuning import ASCENT_FORMS_UP_TO, BASIS_UP_TO, GRAM_FROM, MB, TUNING, Tuning

# The benchmark sets this to time the other ways of multiplying float32 on an accelerator.
product_variant = jax.make_user_context(default_value=None)

_MAX_STEPS = 1000
_IN_LANES = ("jacobi", "tridiagonal")
_VECTOR = 16  # float32 entries in the widest vector register


class Task(NamedTuple):
    """What the choice depends on, besides the options and the platform."""

    members: int
    n: int | None  # None for a given covariance
    d: int
    dtype: np.dtype
    sharded: bool


def _is_wide(task: Task, options: Options) -> bool:
    """Whether the Gram matrix stands in for the covariance."""
    wide = task.n is not None and task.d > task.n
    return wide and (task.d >= GRAM_FROM or options.solver == "svd")


def _matrix_size(task: Task, options: Options) -> int:
    return task.n if task.n is not None and _is_wide(task, options) else task.d


def affords_basis(task: Task, options: Options) -> bool:
    """Whether derivatives use the whole spectrum, or else conjugate gradients."""
    size = _matrix_size(task, options)
    if options.solver == "auto":
        return size <= BASIS_UP_TO or options.k > size * TUNING["cpu"].topk_share
    return options.solver != "topk"


def ascent_forms_covariance(task: Task, k: int) -> bool:
    return task.n is not None and task.d <= min(task.n, ASCENT_FORMS_UP_TO * k)


def _even(total: int, most: int, multiple: int = _VECTOR) -> int:
    """The size of the fewest equal pieces of about `most` that cover `total`."""
    pieces, multiple = -(-total // max(most, 1)), multiple if most >= multiple else 1
    return min(total, -(-total // (pieces * multiple)) * multiple)


def _kernel(task: Task, tuning: Tuning) -> str:
    """A member of a batch that is no longer than a strip or two is summed in one go."""
    n = task.n or 0
    if task.members == 1 or n > 512:
        return "panels"
    if task.d in tuning.fused and task.dtype == np.float32:
        return "fused"
    if n <= 256 and task.d <= tuning.entrywise_up_to:
        return "entrywise"
    if task.d <= tuning.transposed_up_to:
        return "transposed"
    return "panels"


def _panel_edges(side: int, width: int, skew: int) -> tuple[int, ...]:
    """Nearly equal panels whose edges fall on whole vector registers."""
    count = min(max(round(side / width), 2), 4)
    edges = [-(-side * i // (_VECTOR * count)) * _VECTOR for i in range(count)]
    skew = 0 if edges[1] % 64 else skew
    return (*(edge + i * skew for i, edge in enumerate(edges)), side)


def choose_blocking(task: Task, platform: Platform, route: str = "covariance") -> Blocking:
    tuning, n, d = TUNING[platform], task.n or 1, task.d
    kernel, size = _kernel(task, tuning), n * d * task.dtype.itemsize
    side, length = (n, d) if route == "gram" else (d, n)  # of the product, and of its sums
    if task.sharded:
        return Blocking(kernel, task.members, n, n, d, None, (0, side), FULL_PRECISION)

    # With √n rows, one stray entry in a sparse column cannot spoil the guess of its mean.
    sample = -(-n // 4) if n <= 64 else max(16, min(round(math.sqrt(n)), MB // (4 * d)))
    if task.members == 1 and size <= tuning.exact_mean_bytes:
        sample = n

    formed = route != "matrix-free"
    splits = formed and side >= tuning.split_from and size >= tuning.block_bytes
    precision = product_variant.value or ("split" if splits else FULL_PRECISION)
    precision = precision if task.dtype == np.float32 else FULL_PRECISION
    strip = tuning.short_strip if side < 8 or precision == "split" else tuning.strip
    strip = max(strip, side // 128 * 64) if formed else strip
    strip *= SPLIT_STRIPS if precision == "split" else 1
    stripped = side < tuning.strips_below and length > strip
    whole = side < tuning.panels_from or length < 1024 or precision == "split"
    whole |= not formed and d > n  # its fallback forms the Gram matrix, of another size
    skew = 0 if route == "gram" else tuning.panel_skew  # its products run in another library
    panels = (0, side) if whole else _panel_edges(side, tuning.panel_width, skew)

    most = tuning.max_blocks * (2 if precision == "split" else 1)  # its terms need more room
    blocks = min(max(size / tuning.block_bytes, 1), most)
    # A block must be deep enough to pay for adding up its product.
    deep = max(math.ceil(length / blocks), min(1024 if formed else 64, length // 8))
    deep = max(deep, min(side, length // 2)) if formed and side > 1024 else deep
    deep = _even(length, min(deep, tuning.max_rows), strip if stripped else _VECTOR)
    across = _even(side, math.ceil(side / blocks))
    rows, columns = (across, deep) if route == "gram" else (deep, across)
    members = _even(task.members, min(tuning.members_bytes // size, tuning.max_members))
    return Blocking(
        kernel, members, rows, sample, columns, strip if stripped else None, panels, precision
    )


def _krylov(size: int, options: Options, tuning: Tuning) -> Krylov | None:
    """The search space, or None if it would be the whole space."""
    k = options.k
    block = k + max(min(max(8 - k % 8, 4, k // 8), size // 4 - k), 2)
    if block > 24 and size >= _VECTOR * block:  # 48 vectors multiply faster than 40
        block = -(-block // _VECTOR) * _VECTOR
    depth = min(tuning.depth, size // block - 2)
    if depth < 1 or options.want_basis:
        return None
    room = tuning.quiet_up_to - depth * block
    keep = room if 1.5 * block <= room < 2 * block else 2 * block
    return Krylov(block, keep, depth, options.max_steps or _MAX_STEPS)


def _solver(task: Task, options: Options, tuning: Tuning, krylov: Krylov | None) -> str:
    if options.solver != "auto":
        unable = {"topk": krylov is None, "svd": task.n is None}.get(options.solver)
        return "eigh" if unable else options.solver
    size = _matrix_size(task, options)
    if task.members > 1 and size <= UNROLLED_SIZE:
        return "jacobi"
    few = options.k <= size / 4 and not options.want_basis
    limit = tuning.tridiagonal_up_to if few else tuning.full_tridiagonal_up_to
    if task.members >= tuning.lanes_from and size <= limit and task.dtype.kind == "f":
        return "tridiagonal"
    least = tuning.topk_from if task.members == 1 else tuning.batch_topk_from
    if krylov and size >= least and krylov.block <= tuning.topk_share * size:
        return "topk"
    return "eigh"


def _svd_method(task: Task, platform: Platform, size: int) -> str:
    """QR iteration keeps graded singular values. A GPU's small batches have a Jacobi SVD."""
    if platform == "gpu":
        return "qr" if size > 32 or task.members == 1 else "default"
    return "adaptive" if platform == "cpu" else "default"


def _chunk(task: Task, route: str, solver: str, platform: Platform) -> int:
    if task.sharded:
        return task.members
    tuning, in_lanes = TUNING[platform], solver in _IN_LANES
    # Only the covariance route shrinks a member before the solver sees it.
    entries = task.d**2 if route == "covariance" else (task.n or 0) * task.d // 4
    size = max(entries * task.dtype.itemsize, 1)
    most = max(tuning.chunk_bytes // size, min(tuning.min_chunk, tuning.members_bytes // size))
    if platform == "cpu" or not in_lanes:
        most = min(most, tuning.max_chunk)
    return _even(task.members, most, _VECTOR if in_lanes else 1)


def choose_plan(task: Task, options: Options, platform: Platform) -> Plan:
    tuning, size = TUNING[platform], _matrix_size(task, options)
    krylov = _krylov(size, options, tuning)
    solver = _solver(task, options, tuning, krylov)
    route = "gram" if _is_wide(task, options) else "covariance"
    fallback = solver == "tridiagonal"
    if solver == "topk" and krylov is not None:
        if task.n is not None and size >= tuning.matrix_free_from * (krylov.block + 16):
            route = "matrix-free"
        fallback = options.solver == "auto" and size <= tuning.fallback_up_to
        if fallback:  # give up after about a third of the exact solver's time
            budget = max(6, max(12, size // (3 * krylov.block)) // krylov.depth)
            krylov = krylov._replace(max_steps=min(budget, krylov.max_steps))

    chunk = _chunk(task, "svd" if solver == "svd" else route, solver, platform)
    in_lanes = task.members > 1 or platform == "tpu"
    library_reduction = solver == "tridiagonal" and size > tuning.own_reduction_up_to
    own_code = solver in _IN_LANES and route == "covariance" and not library_reduction
    return Plan(
        route="svd" if solver == "svd" else route,
        solver=solver,
        careful="jacobi" if in_lanes and size <= tuning.jacobi_up_to else "svd",
        svd=_svd_method(task, platform, size),
        eigh_by_qr=task.members == 1 and size <= tuning.eigh_by_qr_up_to,
        library_reduction=library_reduction,
        krylov=krylov if solver == "topk" else None,
        fallback=fallback,
        blocking=choose_blocking(task, platform, route),
        chunk=chunk,
        enclosed=platform == "cpu" and 1 < task.members <= chunk and not (own_code or task.sharded),
    )
