"""From a problem's shape and options to its plan, by tables of rules.

In each table the first rule that applies is taken, and `explain` prints its reason.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from jaxpca._base.floats import wide_dtype
from jaxpca._base.platforms import Platform, Target, has_float64
from jaxpca._data.blocks import Blocking
from jaxpca._data.problem import Options
from jaxpca._engine.sizes import VECTOR, Shape, choose_blocking, group_size, tile_size
from jaxpca._engine.tuning import ASCENT_FORMS_UP_TO, BASIS_UP_TO, TUNING, Tuning
from jaxpca._fused import mosaic, xla
from jaxpca._solvers import ascent
from jaxpca._solvers.jacobi import Jacobi
from jaxpca._solvers.lanczos import MAX_STEPS, Lanczos, Wanted
from jaxpca._solvers.solver import Eigh, Solver, Svd
from jaxpca._solvers.tridiagonal import Tridiagonal

# After an eigh larger than this, OpenBLAS's threads spin for 0.1 s on the cores that XLA needs.
_QUIET_SIZE = 64
_SPARSE_DEPTH = 3  # its spectra are flat, and its products cheap beside the rest of a step


def affords_basis(shape: Shape, options: Options) -> bool:
    """Whether derivatives use the whole spectrum, or else conjugate gradients."""
    if shape.operator or shape.is_wide_at(shape.usual_length(options)):
        return False
    size = shape.size(options)
    # The basis of wide data is that of its Gram matrix, which needs dense rows, and which an SVD
    # of the rows does not form.
    if size < shape.d and (shape.sparse or options.solver == "svd"):
        return False
    if options.solver == "auto":
        is_cheap = size <= BASIS_UP_TO and shape.has_room_for(size)
        return is_cheap or options.k > size * TUNING["cpu"].topk_share
    return options.solver not in ("topk", "ascent")


@dataclasses.dataclass(frozen=True)
class Case:
    """Each property is one question of a rule, or a solver about which a rule must ask."""

    shape: Shape
    options: Options
    platform: Platform
    # The choices so far.
    is_fused: bool = False
    solver: str = ""
    route: str = ""

    @property
    def tuning(self) -> Tuning:
        return TUNING[self.platform]

    @property
    def asked(self) -> str:
        return self.options.solver

    @property
    def size(self) -> int:
        return self.shape.size(self.options)

    @property
    def has_rows(self) -> bool:
        return self.shape.n is not None

    @property
    def has_table(self) -> bool:
        """Whether an element's rows can be read whole. Those of a group come in blocks."""
        return self.has_rows and not self.shape.grouped

    @property
    def is_wide(self) -> bool:
        return self.size < self.shape.d

    @property
    def is_unblocked(self) -> bool:
        return self.shape.is_unblocked(self.platform)

    @property
    def is_batch(self) -> bool:
        return self.shape.elements > 1

    @property
    def is_large_batch(self) -> bool:
        least = VECTOR if self.platform == "cpu" else 1024
        return self.shape.elements >= least and (self.shape.sharded or not self.is_unblocked)

    @property
    def rotates_up_to(self) -> int:
        """Rotations compile sooner than bisection, so a small batch takes them further."""
        return VECTOR if self.is_unblocked and self.shape.elements >= VECTOR else xla.MAX_COLUMNS

    @property
    def gathers(self) -> bool:
        """Whether picking out the unresolved elements costs less than deflating their tiles."""
        if self.solver == "tridiagonal":  # which needs a second stage anyway
            return True
        is_picked_cheaply = self.is_batch and not self.is_unblocked and not self.shape.sharded
        return is_picked_cheaply and self.solver == "eigh" and self.shape.signs != "any"

    @property
    def tridiagonal(self) -> Tridiagonal:
        on_cpu = self.platform == "cpu"
        return Tridiagonal(by_library=on_cpu and self.shape.dtype.kind == "c", unroll=not on_cpu)

    @property
    def suits_bisection(self) -> bool:
        pairs = self.size if self.options.basis or self.options.by_magnitude else self.options.k
        work = self.size * max(pairs, self.size / 8)
        supported = self.tridiagonal.supports(self.size, self.shape.dtype)
        return supported and work <= self.tuning.tridiagonal_up_to

    @property
    def lanczos(self) -> Lanczos:
        """With the sizes of its blocks."""
        k, size, max_steps = self.options.k, self.size, self.options.max_steps or MAX_STEPS
        wanted: Wanted = "magnitude" if self.options.by_magnitude else "largest"
        wanted = wanted if self.shape.signs == "any" else "variances"
        if self.shape.operator and not (self.shape.warm and self.asked == "topk"):
            # An operator takes as long for each vector of a block, so narrow blocks are quickest.
            return Lanczos(2, k + max(k // 2, 2), k // 2 + 2, max_steps, wanted)
        oversampling = max(8 - k % 8, 4, k // 8)
        width = k + max(min(oversampling, size // 4 - k), 2)
        if width > 24 and size >= VECTOR * width:  # 48 vectors multiply faster than 40
            width = -(-width // VECTOR) * VECTOR
        depth = min(_SPARSE_DEPTH if self.shape.sparse else self.tuning.depth, size // width - 2)
        # Two blocks of Ritz vectors are kept, or somewhat fewer if that keeps the space quiet.
        room = _QUIET_SIZE - depth * width
        keep = room if 1.5 * width <= room < 2 * width else 2 * width
        return Lanczos(width, keep, depth, max_steps, wanted)

    @property
    def can_iterate(self) -> bool:
        return self.lanczos.supports(self.size, self.shape.dtype) and not self.options.basis

    @property
    def wants_few(self) -> bool:
        if not self.shape.has_room_for(self.size):
            return self.options.k <= TUNING["cpu"].topk_share * self.size
        # On small data, the iteration must also pay for its compilation.
        share = self.tuning.topk_share / (2 if self.is_unblocked else 1)
        return self.size >= self.tuning.topk_from and self.lanczos.width <= share * self.size

    @property
    def affords_direct_solver(self) -> bool:
        """Whether one finishes if the iteration fails. It reserves several square arrays."""
        if self.asked != "auto" or self.solver != "topk" or self.shape.operator:
            return False
        if not self.shape.has_room_for(self.size):
            return False
        if self.shape.signs == "any":
            return True
        # Sparse data is worth them only if its products may cancel.
        is_wanted = not self.shape.sparse or self.shape.may_cancel
        return is_wanted and self.size <= self.tuning.exact_up_to

    @property
    def is_dear_to_form(self) -> bool:
        is_too_large = not self.shape.has_room_for(self.size)
        if not self.has_rows:  # deflating a huge matrix would take several copies of it
            is_too_large |= self.size > self.tuning.exact_up_to
            return is_too_large and self.shape.signs != "any"
        least = self.tuning.matrix_free_from * (self.lanczos.width + 16)
        return is_too_large or self.shape.sparse or self.size >= least

    @property
    def is_worth_forming_to_climb(self) -> bool:
        n, d = self.shape.n, self.shape.d
        return n is None or self.shape.grouped or d <= min(n, ASCENT_FORMS_UP_TO * self.options.k)


class Stage(NamedTuple):
    """One way to solve a tile of elements."""

    route: str  # a choice of `ROUTES`
    solver: Solver
    direct: Solver | None  # which solves the same matrix if an iteration runs out of steps
    size: int  # of the matrix that is solved
    blocking: Blocking
    deflated_blocking: Blocking  # of the passes of later rounds
    deflated_dtype: np.dtype  # in which those passes take the directions out
    deflates: bool  # or else it stops after one round
    reuses_matrix: bool  # later rounds start from the first covariance, and not from the rows

    @property
    def is_relative(self) -> bool:
        """Whether one round goes as deep as the digits of a formed covariance allow."""
        return self.route == "covariance" and self.solver.relative


class Fusion(NamedTuple):
    """One kernel that takes the place of the first stage."""

    implementation: Literal["xla", "mosaic"]
    reads_rows: bool  # or else it is given each element's covariance


class Plan(NamedTuple):
    first: Stage
    tile: int  # elements that it solves at a time
    fallback: Stage | None  # for the elements that it leaves unresolved
    group: int  # of those at a time
    fusion: Fusion | None
    reasons: tuple[str, ...]


class Rule(NamedTuple):
    choice: str
    applies: Callable[[Case], bool]
    reason: str = ""  # which may name the `case`


SOLVERS = (
    Rule("topk", lambda case: case.shape.operator),
    Rule(
        "jacobi",
        lambda case: case.is_fused,
        "Each batch element is centred, solved, sorted and oriented in registers.",
    ),
    Rule(
        "eigh",
        lambda case: case.asked == "topk" and not case.can_iterate,
        "The search space of topk would be the whole space.",
    ),
    Rule(
        "eigh",
        lambda case: case.asked == "svd" and not case.has_table,
        "There is no data to take the SVD of.",
    ),
    Rule("as asked", lambda case: case.asked != "auto", "The solver {case.asked!r} was asked for."),
    Rule(
        "jacobi",
        lambda case: case.is_batch and case.size <= case.rotates_up_to,
        "Rotations across small matrices beat a library call for each.",
    ),
    Rule(
        "tridiagonal",
        lambda case: case.is_large_batch and case.suits_bisection,
        "Bisection across a large batch finds only the pairs that are wanted.",
    ),
    Rule(
        "topk",
        lambda case: case.can_iterate and case.wants_few,
        "Few components are wanted of a large matrix: {case.options.k} of {case.size:,}.",
    ),
    Rule(
        "eigh",
        lambda case: True,
        "No other solver would save enough to pay for its compilation.",
    ),
)

# These rules see the choice of solver.
ROUTES = (
    Rule("matrix-free", lambda case: case.shape.operator),
    Rule("factor", lambda case: case.solver == "svd"),
    Rule(
        "factor",
        lambda case: case.solver == "ascent" and not case.is_worth_forming_to_climb,
        "Climbing on the data costs less than forming its covariance.",
    ),
    Rule("covariance", lambda case: case.solver == "ascent"),
    Rule(
        "matrix-free",
        lambda case: case.solver == "topk" and case.is_dear_to_form,
        "Iterating on the data costs less than forming a matrix.",
    ),
    Rule(
        "gram",
        lambda case: case.is_wide,
        "The data is wide, so its matrix has the side n = {case.size:,}.",
    ),
    Rule("covariance", lambda case: True),
)

# These see the route too. They say which elements get a second stage, with a direct solver.
FALLBACKS = (
    Rule("unresolved", lambda case: case.is_fused),
    Rule(
        "unresolved",
        lambda case: case.route == "covariance" and case.gathers,
        "Only the batch elements that one round leaves unresolved are deflated.",
    ),
    Rule("unconverged", lambda case: case.solver == "tridiagonal"),  # it fails at ties
    Rule("unconverged", lambda case: case.route == "matrix-free" and case.affords_direct_solver),
    Rule("none", lambda case: True),
)


def _consult(rules: Sequence[Rule], case: Case) -> Rule:
    rule = next(rule for rule in rules if rule.applies(case))
    return rule._replace(reason=rule.reason.format(case=case))


def _iteration(case: Case) -> Solver:
    lanczos = case.lanczos
    if not case.affords_direct_solver or case.shape.sparse:  # whose steps cost far less
        return lanczos
    # It gives up after about a third of the direct solver's time.
    budget = max(6, max(12, case.size // (3 * lanczos.width)) // lanczos.depth)
    return dataclasses.replace(lanczos, max_steps=min(budget, lanczos.max_steps))


def _solver(case: Case) -> Solver:
    options, platform = case.options, case.platform
    match case.solver:
        case "eigh":
            graded = options.by_entries and case.shape.dtype == wide_dtype(case.shape.dtype)
            return Eigh(by_qr=platform != "tpu" and not case.is_batch, graded=graded)
        case "svd":
            is_batched = case.is_batch and case.shape.d <= 32
            return Svd(by_qr=platform in ("gpu", "rocm") and not is_batched)
        case "jacobi":
            return Jacobi(case.shape.d)
        case "tridiagonal":
            return case.tridiagonal
        case "topk":
            return _iteration(case)
        case _:
            max_steps = options.max_steps or ascent.MAX_STEPS
            return ascent.Ascent(options.method, max_steps, record=bool(options.log_length))


def _stage(case: Case, deflates: bool) -> Stage:
    shape, solver = case.shape, _solver(case)
    # Small data is read again sooner than the alternative compiles. A derivative and a solver with
    # relative accuracy can use all the digits of the rows.
    rereads = case.is_batch or case.is_unblocked or case.options.tie_widths or solver.relative
    can_finish = case.affords_direct_solver and case.route != "matrix-free"
    widens = case.has_rows and has_float64(case.platform)
    return Stage(
        route=case.route,
        solver=solver,
        direct=_solver(dataclasses.replace(case, solver="eigh")) if can_finish else None,
        size=case.size,
        blocking=choose_blocking(shape, case.platform, case.route),
        deflated_blocking=choose_blocking(shape, case.platform, case.route, deflated=True),
        deflated_dtype=wide_dtype(shape.dtype) if widens else shape.dtype,
        deflates=deflates and shape.signs != "any",
        reuses_matrix=not rereads,
    )


def _fallback(case: Case, tile: int) -> tuple[Stage, int]:
    """The stage, and the size of its groups."""
    rotates = case.is_batch and case.size <= case.tuning.jacobi_up_to
    # LAPACK takes one element at a time.
    group = group_size(case.shape, tile, one_by_one=case.platform == "cpu" and not rotates)
    case = dataclasses.replace(
        case,
        shape=case.shape._replace(elements=group),
        solver="jacobi" if rotates else "eigh",
        route="gram" if case.is_wide else "covariance",
    )
    return _stage(case, deflates=True), group


def _fusion(case: Case, target: Target) -> Fusion | None:
    shape, rotates = case.shape, case.asked in ("auto", "jacobi")
    n = shape.n if shape.n and case.has_table else 1
    reads_rows = case.has_table and not shape.divided
    if case.options.implementation == "mosaic":
        if not rotates:
            raise mosaic.refusal(f"it solves by rotations, and solver={case.asked!r} was given")
        if shape.sparse or shape.operator:
            raise mosaic.refusal("it serves dense data")
        if case.options.by_magnitude:
            raise mosaic.refusal("it orders eigenvalues by their signed values")
        mosaic.require_problem(shape.d, shape.dtype, target)
        return Fusion("mosaic", reads_rows and mosaic.reads(n, shape.d))
    if shape.dtype.kind == "c" or shape.sparse or case.options.by_magnitude or not rotates:
        return None
    is_short = shape.d <= xla.MAX_COLUMNS and n * shape.d <= case.tuning.fused_entries
    if is_short and case.is_batch and not case.is_unblocked:
        return Fusion("xla", reads_rows)
    return None


def choose_plan(shape: Shape, options: Options, target: Target) -> Plan:
    case = Case(shape, options, target.platform)
    fusion = _fusion(case, target)
    case = dataclasses.replace(case, is_fused=fusion is not None)
    solver = _consult(SOLVERS, case)
    name = options.solver if solver.choice == "as asked" else solver.choice
    case = dataclasses.replace(case, solver=name)
    route = _consult(ROUTES, case)
    case = dataclasses.replace(case, route=route.choice)
    fallback = _consult(FALLBACKS, case)

    reasons = [solver.reason, route.reason, fallback.reason]
    if case.is_unblocked and not fusion:
        reasons.append("The data is small, so it is taken whole and the program stays short.")

    first = _stage(case, deflates=fallback.choice != "unresolved")
    calls_library = first.solver.calls_library(case.size) or case.route != "covariance"
    tile = tile_size(shape, case.platform, calls_library)
    second, group = (None, tile) if fallback.choice == "none" else _fallback(case, tile)
    return Plan(first, tile, second, group, fusion, tuple(filter(None, reasons)))
