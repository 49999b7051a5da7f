"""The count, mean and covariance of host rows, in one pass and without cancellation."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from jaxpca._base import floats
from jaxpca._base.merging import Part, alone, merge
from jaxpca._base.numerics import abs2, root
from jaxpca._base.results import Moments
from jaxpca._data.moments import Sum, pack_moments
from jaxpca._numpy.rows import Rows, rows_of
from jaxpca._numpy.threads import on_all_cores

# The squared distance of a shift from the mean, in variances. Rounding grows by one plus this.
_SHIFT_TOLERANCE = 4
_MAX_PASSES = 4  # one can overflow or underflow, the next finds the mean, and one more its digits
_SAMPLE_ROWS, _SAMPLE_ENTRIES = 31, 2**18


class Scatter(NamedTuple):
    """Weighted statistics with ddof=0, in 64 bits."""

    n_samples: float  # the sum of the weights
    mean: np.ndarray  # (d,)
    mean_error: np.ndarray  # (d,), what rounding has taken from it
    unit: np.ndarray  # (d,), powers of two that keep the squares far from overflow and underflow
    variances: np.ndarray  # (d,), in `unit`s
    matrix: Any  # (d, d), the covariance `YᴴY` in `unit`s, or None
    peaks: Any = 0  # (d,), the largest deviations where they were measured, and otherwise 0

    @property
    def deviations(self) -> np.ndarray:
        """The standard deviations, in the units of the data."""
        return self.unit * root(self.variances)


def mass_of(rows: Rows) -> float:
    """The sum of the weights that these rows carry."""
    return rows.x.shape[0] if rows.roots is None else rows.roots @ rows.roots


def centred(rows: Rows, mean: np.ndarray, mean_error: np.ndarray) -> Rows:
    shift = mean.astype(rows.dtype)
    offset = (mean - shift + mean_error).astype(rows.dtype)
    return dataclasses.replace(rows, shift=shift, offset=offset if offset.any() else None)


def _sample_median(rows: Rows) -> np.ndarray:
    """A median is within a standard deviation of the mean, and it is an entry of its column.

    So a constant column, or the constant background of a few spikes, becomes exact zeros.
    """
    n, d = rows.x.shape
    count = min(_SAMPLE_ROWS, _SAMPLE_ENTRIES // d) | 1
    quantiles = np.arange(0.5, count) / count
    if rows.roots is None:
        taken = (quantiles * n).astype(int)
    else:
        cumulative = np.cumsum(rows.roots**2)
        taken = np.searchsorted(cumulative, quantiles * cumulative[-1])
    sample = rows.stored(taken).astype(rows.dtype)
    sample.sort(axis=0)
    return sample[count // 2]


def measure(x: Any, weights: Any, dtype: np.dtype, formed: bool) -> tuple[Rows, Scatter]:
    """The rows, with a largest weight of 1, and their scatter. Its matrix need not be `formed`.

    A pass sums the deviations from a guess of the mean. The sums show whether the guess was close
    and the squares stayed in range, and if not, how to do better. Bad values give NaN.
    """
    (count, d), real = x.shape, floats.real_dtype(dtype)
    roots = counted = None
    if weights is not None:
        roots = np.sqrt(np.divide(weights, weights.max() or 1, dtype=float))
        count, counted = weights.sum(dtype=float), np.sign(roots)
    given = rows_of(x, roots, np.zeros(d, dtype))
    rows, mass = dataclasses.replace(given, shift=_sample_median(given)), mass_of(given)
    eps, least = floats.epsilon(floats.exact_dtype(x.dtype)), float(np.finfo(real).tiny) ** 0.5
    unit, peaks = np.ones(d), np.zeros(d)
    for _ in range(_MAX_PASSES):
        sums, products = rows.sums_and_products() if formed else rows.sums_and_squares()
        offset = sums / mass
        squares = (products.diagonal().real if formed else products) / mass
        variances = squares - abs2(offset)
        remainder = offset * unit if rows.offset is None else offset * unit + rows.offset
        mean, mean_error = floats.two_sum(rows.shift.astype(sums.dtype), remainder)

        # Only its entries show whether such a column is constant, or out of range, or holds NaN.
        in_range = (squares > least) & (squares < 1 / least)
        needs_peak = ~in_range | (unit * np.sqrt(squares) <= 4 * eps * abs(mean))
        if needs_peak.any():
            plain = dataclasses.replace(rows, roots=counted, scale_factor=None)
            peaks[needs_peak] = plain.peaks(np.flatnonzero(needs_peak))
        better_unit = np.where(in_range | (peaks == 0), unit, floats.power_of_two(peaks))
        off_centre = in_range & (abs2(offset) > _SHIFT_TOLERANCE * variances)
        if not np.isfinite(peaks).all() or not (off_centre | (better_unit != unit)).any():
            break
        if off_centre.any():
            rows = centred(rows, np.where(off_centre, mean, rows.shift), off_centre * mean_error)
        unit = np.maximum(better_unit, np.finfo(real).tiny)
        rows = dataclasses.replace(rows, scale_factor=(1 / unit).astype(real))

    if formed:
        products /= mass
        products -= offset.conj()[:, None] * offset
    matrix = products if formed else None
    return given, Scatter(count, mean, mean_error, unit, np.maximum(variances, 0), matrix, peaks)


@on_all_cores()
def scatter_of(x: Any, weights: np.ndarray | None, least_dtype: np.dtype) -> Scatter:
    """With the covariance, computed in `least_dtype` or wider."""
    if not (x.shape[0] if weights is None else weights.any()):
        return from_moments(empty_moments(x.shape[1], least_dtype))
    dtype = np.result_type(floats.exact_dtype(x.dtype), least_dtype)
    return measure(x, weights, dtype, formed=True)[1]


@np.errstate(all="ignore")
def merged(a: Scatter, b: Scatter) -> Scatter:
    """Of two sets of rows together."""
    if a.n_samples < b.n_samples:
        a, b = b, a
    if b.n_samples == 0:
        return a
    count = np.add(a.n_samples, b.n_samples)
    base = Part(a.n_samples / count, a.mean, a.mean_error, a.unit, a.matrix)
    other = Part(b.n_samples / count, b.mean, b.mean_error, b.unit, b.matrix)
    (_, mean, mean_error, unit, kept), matrix = merge(base, other, alone, alone)
    matrix += kept
    return Scatter(count, mean, mean_error, unit, matrix.diagonal().real.copy(), matrix)


@np.errstate(all="ignore")
def from_moments(moments: Moments, decay: float = 1) -> Scatter:
    wide = floats.wide_dtype(moments.mean.dtype)
    count = (float(np.asarray(moments.count)) + float(np.asarray(moments._count_error))) * decay
    mean = floats.two_sum(np.asarray(moments.mean).astype(wide), np.asarray(moments._mean_error))
    matrix = np.add(np.asarray(moments._matrix), np.asarray(moments._matrix_error), dtype=wide)
    unit, variances = abs(np.asarray(moments._unit, float)), root(matrix.diagonal().real) ** 2
    return Scatter(count, *mean, unit, variances, matrix)


def empty_moments(d: int, dtype: np.dtype, xp: Any = np) -> Moments:
    def zeros(shape: tuple[int, ...], dtype: np.dtype) -> Sum:
        return xp.zeros(shape, dtype), xp.zeros(shape, dtype)

    real = floats.real_dtype(dtype)
    return pack_moments(zeros((), real), zeros((d,), dtype), xp.ones(d, real), zeros((d, d), dtype))


@np.errstate(all="ignore")
def to_moments(scatter: Scatter, dtype: np.dtype) -> Moments:
    """In NumPy, with each sum as its value in `dtype` and what that rounding takes from it."""

    def rounded(a: Any, dtype: np.dtype, error: Any = 0) -> tuple[Any, Any]:
        value, lost = floats.split_float(np.asarray(a), dtype)
        return value, np.asarray(lost + error, dtype)

    real = floats.real_dtype(dtype)
    # The 64-bit scatter may hold squares in units of 1 that 32 bits cannot.
    unit: Any = floats.power_of_two(scatter.deviations).clip(np.finfo(real).tiny, None).astype(real)
    ratio = scatter.unit / unit
    mean = rounded(scatter.mean, dtype, scatter.mean_error)
    matrix = rounded(scatter.matrix * ratio[:, None] * ratio, dtype)
    return pack_moments(rounded(scatter.n_samples, real), mean, unit, matrix)
