"""Summing the chunks of a stream, by NumPy or by the compiled program."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from jaxpca._base.extras import needs_extra
from jaxpca._base.floats import stored_rounding
from jaxpca._base.host import on_host
from jaxpca._base.results import Moments
from jaxpca._impl.moments import no_moments
from jaxpca._impl.update import absorb
from jaxpca._input.chunks import Chunks, Parcel
from jaxpca._input.placement import round_up
from jaxpca._numpy.scatter import Scatter, empty_moments, from_moments, merge, scatter_of

_SMALLEST_PARCEL = 256  # rows


def progress_bar(shown: bool, source: Chunks) -> Callable[[Iterable[Parcel]], Iterator[Parcel]]:
    """A function that passes parcels on, and counts their rows if the bar is `shown`."""
    if not shown:
        return iter
    with needs_extra("progress", "progress=True"):
        from tqdm.auto import tqdm

    def counted(parcels: Iterable[Parcel]) -> Iterator[Parcel]:
        total = math.prod(source.shape[:-1]) if source.shape else None
        with tqdm(total=total, unit=" rows", unit_scale=True, desc="fit_stream") as bar:
            for parcel in parcels:
                yield parcel
                bar.update(len(parcel.x))

    return counted


def _require_sound(mean: Any, parcel: Parcel) -> None:
    """Only if a parcel has spoiled the mean is it searched for the cause."""
    if not np.isfinite(mean).all():
        parcel.require_finite()
        raise ValueError(f"chunk {parcel.pieces[0].chunk} has values too large for {mean.dtype}.")


def sum_by_numpy(parcels: Iterable[Parcel], d: int, wide: np.dtype) -> tuple[Scatter, np.dtype]:
    """With the coarsest dtype that the rows had.

    There is no second pass to recover small variances, so the products are formed in 64 bits.
    """
    total, dtypes = from_moments(empty_moments(d, wide)), {np.dtype(int)}
    for parcel in parcels:
        total = merge(total, scatter_of(np.asarray(parcel.x), parcel.table.weights, wide))
        _require_sound(total.mean, parcel)
        dtypes.add(parcel.x.dtype)
    return total, max(dtypes, key=stored_rounding)


def sum_compiled(parcels: Iterable[Parcel], d: int, dtype: np.dtype, rows: int) -> Moments:
    moments, running = no_moments(d, dtype), None
    for parcel in parcels:
        length = min(max(round_up(len(parcel.x)), _SMALLEST_PARCEL), rows)
        is_short = on_host(parcel.x) and len(parcel.x) < length
        # The device works on one parcel while the next is read.
        updated = absorb(moments, parcel.table, None, length if is_short else None)
        if running:
            _require_sound(moments.mean, running)
        moments, running = updated, parcel
    if running:
        _require_sound(moments.mean, running)
    return moments
