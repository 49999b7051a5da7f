"""One fit, from host rows or their scatter to a model in NumPy."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from jaxpca._base import noise
from jaxpca._base.floats import epsilon, exact_dtype, power_of_two, real_dtype, stored_rounding
from jaxpca._base.merging import about_zero
from jaxpca._base.numerics import abs2
from jaxpca._base.results import Info, PCAResult
from jaxpca._base.signs import orient, pointing_like
from jaxpca._numpy.directions import completed, orthonormal
from jaxpca._numpy.lanczos import Effort, Pairs
from jaxpca._numpy.rows import Rows
from jaxpca._numpy.scatter import Scatter, centred, mass_of, measure
from jaxpca._numpy.spectrum import by_deflation, choose_plan, factor_of, one_round, solve_matrix
from jaxpca._numpy.threads import on_all_cores


class Request(NamedTuple):
    """The options of a fit."""

    k: int
    dtype: np.dtype  # of the model
    center: bool
    scale: bool | np.ndarray
    ddof: float
    init: np.ndarray | None  # (k, d), which sets only the signs
    effort: Effort

    def oriented(self, vectors: np.ndarray) -> np.ndarray:
        rows = orient(vectors.reshape(-1, vectors.shape[-1]).astype(self.dtype))
        rows = rows.reshape(vectors.shape)
        return rows if self.init is None else pointing_like(rows, self.init)


class WorkingColumns(NamedTuple):
    """The columns in working units, in which the largest variance is near 1."""

    scatter: Scatter
    stored: np.dtype  # the dtype of the data
    scale_factor: np.ndarray  # (d,), from the scatter's units to these, and 0 for a constant
    variances: np.ndarray  # (d,)
    unit: float  # the size of a working unit
    scale: np.ndarray  # (d,), as in the model

    @property
    def rank(self) -> int:
        """A bound on the number of variances. Bad data has none."""
        return int(np.count_nonzero(self.variances)) if np.isfinite(self.variances).all() else 0


def _standardise(scatter: Scatter, stored: np.dtype, request: Request) -> WorkingColumns:
    if not request.center:
        uncentred = about_zero(scatter.mean, scatter.unit, scatter.variances, scatter.matrix)
        zero = np.zeros_like(scatter.mean)
        scatter = Scatter(scatter.n_samples, zero, zero, *uncentred, scatter.peaks)
    correction = np.sqrt(np.divide(scatter.n_samples, scatter.n_samples - request.ddof))
    deviations = np.sqrt(scatter.variances)
    if request.scale is True:
        # Scaling would blow up a column that varies by rounding alone, so it counts as constant.
        mean, rounding = scatter.mean, stored_rounding(stored)
        has_stray = scatter.peaks > noise.stray_distance(mean, rounding)
        varies = has_stray | ~noise.is_flat(scatter.deviations, mean, rounding)
        scale = np.where(varies, scatter.unit * deviations * correction, 1)
        scale_factor, unit = np.where(varies, 1 / deviations, 0), 1.0
    else:
        scale = np.ones(len(deviations)) if request.scale is False else request.scale
        sizes = np.where(deviations == 0, 0, scatter.unit * correction / scale)
        unit = power_of_two((sizes * deviations).max())
        scale_factor = sizes / unit
    variances = (scale_factor * deviations) ** 2
    return WorkingColumns(scatter, stored, scale_factor, variances, unit, scale)


def _working_rows(rows: Rows, columns: WorkingColumns) -> Rows:
    """Rows `Y` whose `YᴴY` is the working covariance."""
    scatter = columns.scatter
    scale_factor = columns.scale_factor / scatter.unit / np.sqrt(mass_of(rows))
    rows = centred(rows, scatter.mean, scatter.mean_error)
    if rows.offset is not None and rows.dtype.itemsize < scatter.mean.itemsize:
        # In 32 bits only large variances are kept, and an offset adds its square to those.
        error = abs2(rows.offset * columns.scale_factor / scatter.unit).sum()
        rows = dataclasses.replace(rows, offset=None) if error < epsilon(rows.dtype) / 8 else rows
    return dataclasses.replace(rows, scale_factor=scale_factor.astype(real_dtype(rows.dtype)))


def _deflated(rows: Rows, count: int, columns: WorkingColumns, request: Request) -> Pairs:
    # No component mixes less variance than the least column has, so under this all is noise.
    least = columns.variances[columns.variances > 0].min()
    floor = noise.noise_level(exact_dtype(columns.stored)) ** 2 * least
    return by_deflation(rows, count, request.effort, columns.variances, floor)


def _from_covariance(
    columns: WorkingColumns, count: int, formed_in: np.dtype, request: Request, is_final: bool
) -> Pairs | None:
    """None if the matrix has lost digits that the rows still have, unless it `is_final`."""
    matrix = columns.scatter.matrix  # which nothing reads again, and which may be large
    matrix *= columns.scale_factor[:, None]
    matrix *= columns.scale_factor
    pairs, resolved = solve_matrix(matrix, count, formed_in, request.effort)
    if resolved == count:
        return pairs
    # Mixed units alone lose nothing. Columns that nearly depend on each other do.
    factor, reciprocal_condition = factor_of(matrix, formed_in)
    if not is_final and reciprocal_condition < noise.resolution_level(formed_in):
        return None
    rows = Rows(factor, None, np.zeros(len(factor), factor.dtype))
    return _deflated(rows, count, columns, request)


def _solve(rows: Rows, columns: WorkingColumns, request: Request) -> Pairs | None:
    """None if the rows are in 32 bits, and those do not resolve all the variances."""
    counted = rows.x.shape[0] if rows.roots is None else np.count_nonzero(rows.roots)
    count = min(request.k, columns.rank, int(counted) - request.center)
    if count == 0:
        return Pairs.none(rows.x.shape[1], rows.dtype)
    if columns.scatter.matrix is not None:
        has_spare_digits = epsilon(rows.dtype) < epsilon(request.dtype)
        if pairs := _from_covariance(columns, count, rows.dtype, request, has_spare_digits):
            return pairs
    if real_dtype(rows.dtype) == np.float64:
        return _deflated(_working_rows(rows, columns), count, columns, request)
    if columns.scatter.matrix is not None:
        return None
    rows, nothing = _working_rows(rows, columns), np.zeros((0, rows.x.shape[1]))
    pairs, resolved, _ = one_round(rows, count, request.effort, nothing, nothing, 0)
    return pairs._replace(vectors=orthonormal(pairs.vectors)) if resolved == count else None


def _without_noise(pairs: Pairs, columns: WorkingColumns, dtype: np.dtype) -> np.ndarray:
    """The variances, with 0 for the last ones if they are only the rounding of the data."""
    values = pairs.values
    if not len(values) or values[-1] > noise.noise_level(np.float32) * values[0]:
        return values
    scatter, variances = columns.scatter, columns.variances
    squared_means = abs2(scatter.mean / scatter.unit * columns.scale_factor)
    wideness = len(variances) / max(scatter.n_samples, 1)
    floors = noise.floors_of_rows(variances, squared_means, wideness, exact_dtype(columns.stored))
    floors += epsilon(dtype) ** 2 * variances  # the components are rounded to this dtype
    return noise.without_noise(values, pairs.vectors, floors, variances)


def _as_model(pairs: Pairs, columns: WorkingColumns, request: Request) -> PCAResult:
    """Its mean is left in 64 bits."""
    k, real, count = request.k, real_dtype(request.dtype), columns.scatter.n_samples
    if (pairs.values[1:] > pairs.values[:-1]).any():  # two rounds may split a tie
        order = np.argsort(-pairs.values, kind="stable")
        pairs = pairs._replace(values=pairs.values[order], vectors=pairs.vectors[order])
    values = np.zeros(k)
    values[: len(pairs.values)] = _without_noise(pairs, columns, request.dtype)
    variances, total = values * columns.unit * columns.unit, columns.variances.sum()
    fields: dict[str, Any] = {
        "explained_variance": variances,
        "explained_variance_ratio": values / (total or 1),
        "singular_values": np.sqrt(values * (count - request.ddof)) * columns.unit,
        "scale": columns.scale,
        "total_variance": total * columns.unit * columns.unit,
        "residual": pairs.residuals.max(initial=0) / (values[0] or 1),
    }
    fields = {name: np.array(a, real) for name, a in fields.items()}
    fields["components"] = request.oriented(completed(pairs.vectors, k))
    fields["mean"] = columns.scatter.mean

    tiny, scale = np.finfo(real).tiny, fields["scale"]
    underflows = (values > 0) & (variances < tiny)
    in_range = np.isfinite(fields["total_variance"]) and not underflows[0]
    in_range = in_range and tiny <= scale.min() and scale.max() < np.inf
    if not (in_range and count * (1 - noise.count_slack(real, real)) > request.ddof):
        fields = {name: np.full_like(a, np.nan) for name, a in fields.items()}
    converged = pairs.converged and not underflows.any() and np.isfinite(fields["total_variance"])
    info: Any = {"converged": np.array(converged), "steps": np.array(pairs.steps, np.int32)}
    fields["info"] = Info(**info, residual=fields.pop("residual"))
    fields["n_samples"] = np.array(count, real)
    return PCAResult(**fields, ddof=request.ddof, centered=request.center)


@on_all_cores()
def fit_rows(x: Any, weights: np.ndarray | None, request: Request) -> PCAResult:
    """Data that 32 bits hold is tried in those first, which takes about half of the time.

    Bad values, and a variance that is out of range, give a model of NaN.
    """
    formed = choose_plan(x, request.k)[0] == "covariance"
    dtype, pairs = np.result_type(exact_dtype(x.dtype), request.dtype), None
    while pairs is None:
        rows, scatter = measure(x, weights, dtype, formed)
        columns = _standardise(scatter, x.dtype, request)
        pairs = _solve(rows, columns, request)
        dtype = np.result_type(dtype, float)
    return _as_model(pairs, columns, request)


@on_all_cores()
def fit_scatter(
    scatter: Scatter, stored: np.dtype, formed_in: np.dtype, request: Request
) -> PCAResult:
    """Of rows that are gone. They were `stored` in one dtype, and multiplied in another.

    It overwrites the scatter's matrix.
    """
    columns = _standardise(scatter, stored, request)
    count, pairs = min(request.k, columns.rank), None
    if count:
        pairs = _from_covariance(columns, count, formed_in, request, is_final=True)
    return _as_model(pairs or Pairs.none(len(scatter.mean), request.dtype), columns, request)
