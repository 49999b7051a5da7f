"""A model's functions of each row, applied to host rows a block at a time."""

import dataclasses
from typing import Any

import numpy as np

from jaxpca._base.floats import exact_dtype, real_dtype
from jaxpca._base.host import aligned, is_scipy, spans
from jaxpca._model.projection import Axes, RowFunction
from jaxpca._numpy.rows import rows_of
from jaxpca._numpy.scatter import centred
from jaxpca._numpy.threads import on_all_cores, sum_over

_SPARSE_ROWS = 2**13  # at a time


@on_all_cores()
def map_rows(
    function: RowFunction, axes: Axes, x: Any, weights: np.ndarray | None, dtype: np.dtype
) -> tuple[np.ndarray, bool]:
    """The results in `dtype`, and whether all rows were seen to be finite. `axes` is in NumPy."""
    wide = np.result_type(exact_dtype(x.dtype), dtype)
    real, (n, width) = real_dtype(wide), x.shape
    k, d = axes.components.shape
    tail = {"scores": (k,), "samples": (d,), "number": (), "two numbers": (2,)}[function.gives]
    result = aligned((n, *tail), dtype if tail else real_dtype(dtype))
    if not result.size:
        return result, n == 0

    rows = rows_of(x, None if weights is None else np.sign(weights * 1.0), np.zeros(width, wide))
    if function.takes != "coordinates":
        rows = centred(rows, np.where(axes.unseen, 0, axes.mean), np.zeros(width))
        scale_factor = np.where(axes.unseen, 0, 1 / axes.scale.astype(real))
        if (scale_factor != 1).any():
            rows = dataclasses.replace(rows, scale_factor=scale_factor)
    axes = axes._replace(components=axes.components.astype(wide))

    def write(block: slice) -> tuple[Any]:
        if function.takes == "scores":
            given = rows.scores(axes.components, block)
        else:
            given = rows.block(block)
        result[block] = function.formula(axes, given)
        return (np.vdot(given, given).real,)  # a bad entry spoils its row of scores too

    if is_scipy(x) and function.takes == "scores":
        blocks = spans(n, max(_SPARSE_ROWS, n * width // max(x.nnz, 1)))
    else:
        blocks = rows.cut(0, min(4 * len(axes.components), 256, n // 16 + 1))
    workers = rows.workers(3 * blocks[0].stop * max(width, 1))
    return result, bool(np.isfinite(sum_over(write, blocks, workers)[0]))
