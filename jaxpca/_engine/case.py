"""The facts about a problem that the rules of `plan` ask for."""

import dataclasses

from jaxpca._base.platforms import Platform
from jaxpca._engine.problem import Options
from jaxpca._engine.sizes import VECTOR, Shape
from jaxpca._engine.tuning import ASCENT_FORMS_UP_TO, BASIS_UP_TO, TUNING, Tuning
from jaxpca._fused import xla
from jaxpca._solvers.lanczos import MAX_STEPS, Lanczos, Wanted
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
