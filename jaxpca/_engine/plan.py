"""From shape, options and platform to a plan, with the reasons for it."""

import dataclasses
from typing import NamedTuple

from jaxpca._base.platforms import Platform, Target
from jaxpca._engine.problem import Options
from jaxpca._engine.sizes import VECTOR, Shape, choose_blocking, even_size, tile_size
from jaxpca._engine.tuning import ASCENT_FORMS_UP_TO, BASIS_UP_TO, TUNING, Tuning
from jaxpca._kernels.covariance.blocks import Blocking
from jaxpca._kernels.eigen.ascent import MAX_STEPS, Ascent
from jaxpca._kernels.eigen.graded import Graded, Svd
from jaxpca._kernels.eigen.jacobi import Jacobi
from jaxpca._kernels.eigen.lanczos import Lanczos
from jaxpca._kernels.eigen.library import Eigh
from jaxpca._kernels.eigen.solver import Solver
from jaxpca._kernels.eigen.tridiagonal import Tridiagonal
from jaxpca._kernels.eigen.widened import WidenedSvd
from jaxpca._kernels.fused import mosaic, xla

TOPK_STEPS = 1000
# After an eigh larger than this, OpenBLAS's threads spin for 0.1 s on the cores that XLA needs.
_QUIET_SIZE = 64
_SPARSE_DEPTH = 3  # its spectra are flat, and its products cheap beside the rest of a step


class Stage(NamedTuple):
    route: str  # "covariance", "gram" or "matrix-free"
    solver: Solver
    blocking: Blocking
    careful: bool
    provisional: bool = False  # a member on which the solver does not converge is suspect
    proved: bool = False  # and so is one whose pairs are not proved to be the largest
    by_qr: bool = False  # the matrix and its factor come from a QR of the data
    on_rows: bool = False  # only the factor does


class Fusion(NamedTuple):
    """One kernel that runs the whole of the fast stage."""

    implementation: str  # "xla" or "mosaic"
    platform: Platform
    reads_rows: bool  # or else it is given each member's covariance


class Plan(NamedTuple):
    fast: Stage | None  # None where it would not pay, and all members are solved carefully
    careful: Stage
    tile: int  # members solved at a time
    group: int  # members repaired at a time
    reasons: tuple[str, ...]
    fusion: Fusion | None = None


def affords_basis(shape: Shape, options: Options) -> bool:
    """Whether derivatives use the whole spectrum, or else conjugate gradients."""
    size = shape.size(options)
    if shape.sparse and size < shape.d:  # the Gram matrix's is of no use without the dense rows
        return False
    if options.solver == "auto":
        return size <= BASIS_UP_TO or options.k > size * TUNING["cpu"].topk_share
    return options.solver not in ("topk", "ascent")


def _lanczos(shape: Shape, options: Options, tuning: Tuning) -> Lanczos:
    k, size = options.k, shape.size(options)
    width = k + max(min(max(8 - k % 8, 4, k // 8), size // 4 - k), 2)
    if width > 24 and size >= VECTOR * width:  # 48 vectors multiply faster than 40
        width = -(-width // VECTOR) * VECTOR
    depth = min(_SPARSE_DEPTH if shape.sparse else tuning.depth, size // width - 2)
    room = _QUIET_SIZE - depth * width
    keep = room if 1.5 * width <= room < 2 * width else 2 * width
    return Lanczos(width, keep, depth, options.max_steps or TOPK_STEPS)


def _eigh(shape: Shape, platform: Platform) -> Eigh:
    return Eigh(by_qr=platform != "tpu" and shape.members == 1)


def _solver(shape: Shape, options: Options, platform: Platform) -> tuple[Solver, str]:
    tuning, size, batch = TUNING[platform], shape.size(options), shape.members > 1
    eigh, lanczos = _eigh(shape, platform), _lanczos(shape, options, tuning)
    jacobi = Jacobi(shape.d, platform)
    iterable = lanczos.supports(size, shape.dtype) and not options.want_basis
    if options.solver == "topk" and not iterable:
        return eigh, "The search space of topk would be the whole space."
    if options.solver == "svd" and shape.n is None:
        return eigh, "There is no data to take the SVD of."
    if options.solver != "auto":
        # A GPU's default SVD, by Jacobi rotations, only suits batches of small matrices.
        by_qr = platform == "gpu" and (size > 32 or not batch)
        svd = Svd(polished=options.differentiated, by_qr=by_qr)
        named = {solver.name: solver for solver in (eigh, svd, jacobi, lanczos)}
        return named[options.solver], f"The solver {options.solver!r} was asked for."

    lean = shape.is_lean(platform)
    if batch and size <= (VECTOR if lean and shape.members >= VECTOR else xla.MAX_COLUMNS):
        return jacobi, "Rotations across small matrices beat a library call for each."
    work = size * max(size if options.want_basis else options.k, size / 8)
    many = shape.members >= (VECTOR if platform == "cpu" else 1024) and (shape.sharded or not lean)
    tridiagonal = Tridiagonal(by_library=platform == "cpu" and shape.dtype.kind == "c")
    if many and work <= tuning.tridiagonal_up_to and tridiagonal.supports(size, shape.dtype):
        return tridiagonal, "Bisection across a large batch finds only the pairs that are wanted."
    share = tuning.topk_share / (2 if lean else 1)  # it must also pay for its compilation
    if iterable and size >= tuning.topk_from and lanczos.width <= share * size:
        return lanczos, f"Few components are wanted of a large matrix: {options.k} of {size:,}."
    return eigh, "No other solver would save enough to pay for its compilation."


def _first_stage(shape: Shape, options: Options, platform: Platform) -> tuple[Stage, list[str]]:
    tuning, size = TUNING[platform], shape.size(options)
    route = "gram" if size < shape.d else "covariance"
    solver, reason = _solver(shape, options, platform)
    reasons = [reason]
    if shape.is_lean(platform):
        reasons.append("The data is small, so it is taken whole and the program stays short.")
    if route == "gram":
        reasons.append(f"The data is wide, so its matrix has the side n = {size:,}.")

    provisional, proved = isinstance(solver, Tridiagonal), False
    if isinstance(solver, Lanczos):
        provisional = options.solver == "auto" and (size <= tuning.exact_up_to or options.signed)
        # It gives up after about a third of the exact solver's time. Sparse steps cost far less.
        if provisional and not shape.sparse:
            budget = max(6, max(12, size // (3 * solver.width)) // solver.depth)
            solver = dataclasses.replace(solver, max_steps=min(budget, solver.max_steps))
        free_from = tuning.matrix_free_from * (solver.width + 16)
        if proved := provisional and (options.warm or options.signed):
            cause = "A warm start" if options.warm else "The shift"
            reasons.append(f"{cause} could hide a larger variance, so the answer is proved.")
        elif shape.n is not None and (shape.sparse or size >= free_from):
            route = "matrix-free"
            reasons.append("Iterating on the data costs less than forming that matrix.")
    blocking, by_qr = choose_blocking(shape, platform, route), isinstance(solver, Svd)
    return Stage(route, solver, blocking, False, provisional, proved, by_qr), reasons


def _widens(shape: Shape, target: Target) -> bool:
    """Whether 64 bits can shorten the repair, which is compiled though it may never run."""
    narrow = shape.dtype in ("float32", "complex64") and shape.d <= _QUIET_SIZE
    by_lapack = target.platform == "cpu" and not target.exported  # its routine does not export
    return narrow and by_lapack and shape.members == 1


def _repair_stage(first: Stage, shape: Shape, options: Options, target: Target) -> Stage | None:
    """None where the first stage can be careful by itself, or nothing better is affordable."""
    platform, size, solver = target.platform, shape.size(options), first.solver
    tuning, lean, wide = TUNING[platform], shape.is_lean(platform), size < shape.d
    relative = options.k > 1 and not options.signed  # only small variances need such a solver
    in_lanes = (shape.members > 1 or platform == "tpu") and size <= tuning.jacobi_up_to
    in_lanes = (in_lanes or isinstance(solver, Jacobi)) and not (wide and relative)
    if not first.provisional:
        if first.by_qr or not relative or first.route == "matrix-free":
            return None
        if isinstance(solver, Jacobi) and lean and not wide:
            return None
        if isinstance(solver, Lanczos) and size > tuning.exact_up_to and not in_lanes:
            return None

    on_rows = relative and lean and not (wide or in_lanes or shape.n is None or shape.sharded)
    graded = Graded(polished=options.differentiated, doubtful=options.signs == "doubtful")
    exact: Solver = graded if relative else _eigh(shape, platform)
    if in_lanes:
        exact = Jacobi(shape.d, platform)
    elif on_rows and _widens(shape, target):
        exact = WidenedSvd()
    route = "gram" if wide else "covariance"
    blocking = choose_blocking(shape, platform, route, repair=True)
    return Stage(route, exact, blocking, True, on_rows=on_rows)


def _fusion(shape: Shape, options: Options, target: Target) -> Fusion | None:
    platform, rotates = target.platform, options.solver in ("auto", "jacobi")
    n, reads = shape.n or 1, shape.n is not None and not options.divided
    if options.implementation == "mosaic":
        if not rotates:
            raise mosaic.refusal(f"it solves by rotations, and solver={options.solver!r} was given")
        if shape.sparse:
            raise mosaic.refusal("it serves dense data")
        mosaic.require_problem(shape.d, shape.dtype, target)
        return Fusion("mosaic", platform, reads and mosaic.reads(n, shape.d))
    if shape.dtype.kind == "c" or shape.d > xla.MAX_COLUMNS or shape.sparse or not rotates:
        return None
    short = n * shape.d <= TUNING[platform].fused_entries
    large = shape.members > 1 and not shape.is_lean(platform)
    return Fusion("xla", platform, reads) if short and large else None


def _fused_plan(shape: Shape, fusion: Fusion) -> Plan:
    platform = fusion.platform
    blocking = choose_blocking(shape, platform, "covariance")
    fast = Stage("covariance", Jacobi(shape.d, platform), blocking, careful=False)
    tile = tile_size(shape, platform, calls_library=False)
    group = tile if shape.sharded else even_size(tile, max(tile // 16, VECTOR))
    reason = "Each member is centred, solved, sorted and oriented in registers."
    return Plan(fast, fast._replace(careful=True), tile, group, (reason,), fusion)


def _ascent_plan(shape: Shape, options: Options, platform: Platform) -> Plan:
    """One stage, for the ascent resolves small variances by itself."""
    formed = shape.n is None or shape.d <= min(shape.n, ASCENT_FORMS_UP_TO * options.k)
    route = "covariance" if formed else "matrix-free"
    solver = Ascent(options.method, options.max_steps or MAX_STEPS, options.history)
    stage = Stage(route, solver, choose_blocking(shape, platform, route), careful=True)
    tile = tile_size(shape, platform, calls_library=True)
    return Plan(None, stage, tile, tile, ("The solver 'ascent' was asked for.",))


def choose_plan(shape: Shape, options: Options, target: Target) -> Plan:
    if fusion := _fusion(shape, options, target):
        return _fused_plan(shape, fusion)
    if options.solver == "ascent":
        return _ascent_plan(shape, options, target.platform)
    platform, size = target.platform, shape.size(options)
    first, reasons = _first_stage(shape, options, platform)
    library = first.solver.calls_library(size) or first.route != "covariance"
    tile = tile_size(shape, platform, library)
    careful = _repair_stage(first, shape, options, target)
    if careful is None:
        return Plan(None, first._replace(careful=True), tile, tile, tuple(reasons))
    exact = careful.solver
    group = 1 if platform == "cpu" and exact.calls_library(size) else max(tile // 16, VECTOR)
    # Gathering would move sharded data, or cost more than a solver's own answer needs to mend.
    group = tile if shape.sharded or exact == first.solver else even_size(tile, group)
    return Plan(first, careful, tile, group, tuple(reasons))
