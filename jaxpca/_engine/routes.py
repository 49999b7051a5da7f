"""The three routes from a measured source to its eigenpairs. All is in lanes."""

from typing import NamedTuple, cast

import jax.numpy as jnp
from jax import Array

from jaxpca._base import lanes, linalg
from jaxpca._base.numerics import abs2, adjoint
from jaxpca._base.stacks import each_member
from jaxpca._engine.columns import Columns
from jaxpca._engine.plan import Stage
from jaxpca._engine.problem import Basis, Options, Problem
from jaxpca._kernels import floors
from jaxpca._kernels.directions import cholesky_qr
from jaxpca._kernels.eigen.graded import Graded
from jaxpca._kernels.eigen.lanczos import Lanczos
from jaxpca._kernels.eigen.shift import shifted
from jaxpca._kernels.eigen.solver import Operator, Spectrum, Start, checked, least_norm, proved
from jaxpca._sources.rows import RowSource
from jaxpca._sources.sparse import SparseSource


class Measured(NamedTuple):
    columns: Columns
    matrix: Array | None  # the working covariance or Gram matrix
    factor: Array | None  # of that matrix, by QR of the data
    pairs: Spectrum | None = None  # all of its eigenpairs, with relative accuracy


class Solved(NamedTuple):
    columns: Columns
    spectrum: Spectrum  # the k components
    basis: Basis | None = None
    matrix: Array | None = None  # if the residual has yet to be measured, on this covariance
    by_scores: Array | None = None  # (lanes,), for a derivative: whether no square lost digits


Tried = tuple[Solved, Array]  # with a mark on each member that is not resolved


def with_residual(solved: Solved) -> Solved:
    """Measured last, so that both stages share the code for it."""
    if solved.matrix is None:
        return solved
    spectrum = checked(
        Operator(solved.matrix), solved.spectrum, floors.doubt_level(solved.matrix.dtype)
    )
    return solved._replace(spectrum=spectrum, matrix=None)


def run_solver(problem: Problem, options: Options, stage: Stage, operator: Operator) -> Spectrum:
    size = len(operator.matrix) if options.want_basis else options.k
    # A start could hide a larger variance, so "auto" takes one only if it proves the answer.
    cold = options.solver == "auto" and not stage.proved
    start = problem.start._replace(init=None) if cold else problem.start

    def solve(operator: Operator, start: Start) -> Spectrum:
        spectrum = stage.solver(operator, size, start)
        return proved(operator.matrix, spectrum) if stage.proved else spectrum

    if options.signed and not stage.solver.indefinite:
        return shifted(solve, operator, start)
    return solve(operator, start)


def _leading(spectrum: Spectrum, options: Options, ordered: bool) -> tuple[Spectrum, Basis | None]:
    values, vectors, k = spectrum.values, spectrum.vectors, options.k
    if not ordered:
        values, vectors = lanes.falling(values, vectors, len(values) if options.want_basis else k)
    basis = Basis(values, vectors) if options.want_basis else None
    return spectrum._replace(values=values[:k], vectors=vectors[:k]), basis


def denoised(spectrum: Spectrum, floor: Array, options: Options) -> tuple[Spectrum, Basis | None]:
    """The leading pairs, once the values under the floor are zeros."""
    values, kept = spectrum.values, spectrum.values > floor
    if options.signs == "doubtful":
        kept |= floors.is_negative(values, lanes.largest(values))
    return _leading(spectrum._replace(values=jnp.where(kept, values, 0)), options, ordered=False)


def _unsquared_floor(
    spectrum: Spectrum, columns: Columns, natural: Array, crowding: float = 1
) -> Array:
    frame, count = columns.frame, columns.n_samples
    # In wide data, the rounding of all columns shares the few directions that there are.
    means = abs2(frame.shift * frame.gain * jnp.sqrt(count * crowding))
    stored = floors.natural_sizes(spectrum.vectors, floors.column_sizes(means))
    return floors.unsquared_floor(spectrum.values, natural, len(means), stored)


def _after_iteration(
    spectrum: Spectrum, values: Array, floor: Array | float, columns: Columns, options: Options
) -> Spectrum:
    """With remeasured `values` and their noise dropped, where no exact solver stands by."""
    floor = jnp.maximum(
        floor, floors.iterative_floor(values, columns.natural_sizes(spectrum.vectors))
    )
    spectrum = denoised(spectrum._replace(values=values), floor, options)[0]
    if options.solver != "auto":
        return spectrum
    values = spectrum.values  # "auto" promises 1% of each, which a residual bounds
    unresolved = (values > 0) & (spectrum.residual * values[0] > 0.01 * values)
    return spectrum._replace(converged=spectrum.converged & ~unresolved.any(0))


def _from_covariance(problem: Problem, options: Options, stage: Stage, measured: Measured) -> Tried:
    source, (columns, matrix, factor, pairs) = problem.source, measured
    assert matrix is not None
    if stage.on_rows:
        factor = cast(RowSource, source).factor(columns.frame, stage.blocking, wide=False)
        factor = jnp.where(jnp.isfinite(factor), factor, 0)
    operator = Operator(matrix, factor, variances=columns.busy_variances)
    spectrum = pairs or run_solver(problem, options, stage, operator)
    if stage.careful and isinstance(stage.solver, Lanczos) and options.k > 1:
        products = lanes.product(spectrum.vectors, matrix) * spectrum.vectors.conj()
        values = lanes.total(products.real.swapaxes(0, 1))
        floor = floors.formed_floor(values, columns.natural_sizes(spectrum.vectors), matrix)
        spectrum = _after_iteration(spectrum, values, floor, columns, options)
    if not stage.careful or not stage.solver.relative:
        spectrum, basis = _leading(spectrum, options, ordered=not stage.solver.relative)
        unchecked = None if stage.provisional else matrix  # such a solver measures its own residual
        return Solved(columns, spectrum, basis, unchecked), floors.is_tiny(spectrum.values)[-1]

    def floor_of(spectrum: Spectrum) -> Array:
        sizes = floors.column_sizes(lanes.diagonal(matrix))
        natural = floors.natural_sizes(spectrum.vectors, sizes)
        if stage.by_qr:
            return _unsquared_floor(spectrum, columns, natural)
        if factor is None:
            return floors.formed_floor(spectrum.values, natural, matrix)
        return floors.relative_floor(natural)

    if factor is None:  # the matrix has lost digits that the data still has
        if len(matrix) > max(options.k, lanes.SHORT) and not options.want_basis:
            spectrum = denoised(spectrum, floor_of(spectrum), options)[0]
        values = source.remeasured(spectrum.values, spectrum.vectors, columns.frame, stage.blocking)
        spectrum = spectrum._replace(values=values)
    spectrum, basis = denoised(spectrum, floor_of(spectrum), options)
    return Solved(columns, spectrum, basis, matrix), jnp.zeros_like(spectrum.converged)


def _from_gram(problem: Problem, options: Options, stage: Stage, measured: Measured) -> Tried:
    rows, (columns, gram, factor, _) = cast(RowSource, problem.source), measured
    if problem.start.init is not None and isinstance(stage.solver, Lanczos):
        init = lanes.to_lanes(problem.start.init)
        init = rows.to_sample_space(columns.frame, stage.blocking, init)
        init = lanes.from_lanes(jnp.where(columns.idle, 0, init))
        problem = problem._replace(start=problem.start._replace(init=init))
    project = rows.projected_gram(columns.frame, stage.blocking, columns.idle)
    spectrum = run_solver(problem, options, stage, Operator(gram, factor, project=project))
    spectrum, basis = _leading(spectrum, options, ordered=not stage.solver.relative)
    spectrum = checked(Operator(gram), spectrum, floors.doubt_level(rows.dtype))
    images = rows.to_feature_space(columns.frame, stage.blocking, spectrum.vectors)
    axes = jnp.eye(options.k, rows.sides[1], dtype=images.dtype)[..., None]
    images = lanes.from_lanes(jnp.where(columns.idle, axes, images))
    # QR removes what the large components leak into the small ones. Cholesky does it several times
    # as fast, but only reflections complete null directions, which all `n` components include.
    if stage.careful or options.k == rows.sides[0]:
        q, r = linalg.qr(adjoint(images))
        vectors, lengths, exact = adjoint(q), jnp.diagonal(r, 0, 1, 2), jnp.ones(len(q), bool)
    else:
        vectors, lengths, exact = each_member(cholesky_qr, images)
    spectrum = spectrum._replace(values=abs2(lengths).T, vectors=lanes.to_lanes(vectors))
    values, (n, d) = spectrum.values, rows.sides
    # No solver would find more in the directions that the rows are too few to span.
    spanned = jnp.arange(options.k)[:, None] < rows.counted - options.center
    floor = floors.absolute_floor(values)
    if isinstance(stage.solver, Graded):
        floor = jnp.where(
            spanned, _unsquared_floor(spectrum, columns, lanes.largest(values), d / n), floor
        )
    suspect = ~exact | (floors.is_tiny(values) & spanned).any(0)
    return Solved(columns, denoised(spectrum, floor, options)[0], basis), suspect


def _on_centred_rows(problem: Problem, options: Options, stage: Stage, columns: Columns) -> Tried:
    """For the ascent, which changes its copy of the rows as it goes."""
    y = jnp.where(columns.idle, 0, cast(RowSource, problem.source).working_rows(columns.frame))
    operator = Operator(None, y, variances=columns.busy_variances)
    spectrum = run_solver(problem, options, stage, operator)
    floor = floors.relative_floor(columns.natural_sizes(spectrum.vectors))
    return Solved(columns, denoised(spectrum, floor, options)[0]), jnp.zeros_like(columns.idle)


def _matrix_free(problem: Problem, options: Options, stage: Stage, measured: Measured) -> Tried:
    if stage.solver.relative:
        return _on_centred_rows(problem, options, stage, measured.columns)
    rows, columns = cast(RowSource, problem.source), measured.columns
    (n, d), frame = rows.sides, columns.frame
    times = rows.times(frame, stage.blocking, columns.idle)
    spectrum = run_solver(problem, options, stage, Operator(None, None, times, frame.shift))
    if isinstance(rows, SparseSource):
        cancels = rows.cancels(frame, columns.variances, columns.n_samples)
        spectrum = spectrum._replace(converged=spectrum.converged & ~cancels)
    tiny = floors.is_tiny(spectrum.values)[-1]
    if d > n:
        spectrum = denoised(spectrum, floors.absolute_floor(spectrum.values), options)[0]
    elif stage.careful and options.k > 1:
        values = rows.remeasured(spectrum.values, spectrum.vectors, frame, stage.blocking)
        spectrum = _after_iteration(spectrum, values, 0, columns, options)
    return Solved(columns, spectrum), tiny


def of_any_signs(problem: Problem, options: Options, stage: Stage, measured: Measured) -> Tried:
    """The covariance route for any Hermitian matrix, on which only a solver can fail."""
    columns, matrix = measured.columns, cast(Array, measured.matrix)
    operator = Operator(matrix, norm=least_norm(matrix))
    spectrum = measured.pairs or run_solver(problem, options, stage, operator)
    spectrum, basis = _leading(spectrum, options, ordered=not stage.solver.relative)
    if not stage.provisional or stage.solver.iterative:  # it has not measured this residual
        spectrum = checked(operator, spectrum, floors.doubt_level(matrix.dtype))
    nowhere = jnp.zeros_like(spectrum.converged)
    by_scores = nowhere if options.differentiated else None
    return Solved(columns, spectrum._replace(following=None), basis, by_scores=by_scores), nowhere


ROUTES = {"covariance": _from_covariance, "gram": _from_gram, "matrix-free": _matrix_free}
