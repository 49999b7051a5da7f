"""Exact PCA of data that is larger than memory."""

import itertools
from typing import Any

import numpy as np
from jax import Array

from jaxpca._base.noise import count_slack
from jaxpca._base.results import PCAResult
from jaxpca._impl.fitting import from_numpy
from jaxpca._impl.moments import of_precise_rows, solve_moments
from jaxpca._impl.options import as_hints, as_options, as_request
from jaxpca._impl.stream import progress_bar, sum_by_numpy, sum_compiled
from jaxpca._input import arguments as check
from jaxpca._input.arrays import require_enough
from jaxpca._input.chunks import Chunks, default_rows, pack
from jaxpca._input.names import named
from jaxpca._input.placement import require_room_for_moments
from jaxpca._numpy.fit import fit_scatter


def fit_stream(
    source: Any,
    /,
    n_components: int | None = None,
    *,
    chunk_rows: int | None = None,
    progress: bool = False,
    solver: str = "auto",
    center: bool = True,
    scale: Any = False,
    weights: Any = None,
    ddof: float = 1,
    init: Any = None,
    key: Array | None = None,
    tol: float | Array | None = None,
    max_steps: int | None = None,
) -> PCAResult:
    """Fit data that is read once, a chunk at a time. The answer is that of `fit`.

    Parameters
    ----------
    source : iterable of (m, ..., d) chunks, or an (n, ..., d) object with row slices
        It may be a generator, an `np.memmap`, an h5py or zarr array, or a `scipy.sparse` matrix.
        All axes but the last are pooled as rows. A chunk may be a pair `(x, mask)`, with a boolean
        for each row.
    n_components : int, optional
        The default is all `min(n, d)`.
    chunk_rows : int, optional
        The number of rows that are taken at a time. The default makes about 32 MB.
    progress : bool
        Whether to show a progress bar, which needs the extra `progress`.
    weights : (n, ...) array, optional
        There must be one for each row of the whole source.
    solver, center, scale, ddof, init, key, tol, max_steps
        As for `fit`.

    Raises
    ------
    ValueError
        If a chunk is bad, in which case the message gives its position. It is also raised if the
        source is empty, if a variance overflows, or if d×d arrays would not fit in memory.

    Examples
    --------
    >>> model = jaxpca.fit_stream((x[i : i + 40] for i in range(0, 150, 40)), 2)
    >>> np.allclose(model.components, jaxpca.fit(x, 2).components, atol=1e-4)
    True
    """
    options = as_options(solver, center, scale, ddof, max_steps)
    rows = None if chunk_rows is None else check.integer("chunk_rows", chunk_rows, 1)
    source = Chunks(source, rows, weights)
    counted = progress_bar(check.flag("progress", progress), source)
    if source.shape:  # before anything is read
        require_room_for_moments(source.shape[-1], np.dtype("float32"))
    chunks = iter(source)
    first = next(chunks, None)
    if first is None:
        raise ValueError("The source is empty. A generator can be read only once.")
    d, dtype = first.x.shape[1], first.dtype
    rows, wide = rows or default_rows(d), np.result_type(dtype, float)
    # Bad options are refused now, and not after the whole source has been read.
    early = init if n_components else None
    hints, _ = as_hints((d, d), n_components, options, early, key, tol, scale, source.names)
    by_numpy = first.host_platform(hints) == "cpu" and options.solver == "auto"
    require_room_for_moments(d, wide if by_numpy else dtype)

    parcels = counted(pack(itertools.chain([first], chunks), rows, stable=bool(source.shape)))
    if by_numpy:
        scatter, stored = sum_by_numpy(parcels, d, wide)
        count = np.asarray(scatter.n_samples)
    else:
        moments = sum_compiled(parcels, d, dtype, rows)
        count = np.asarray(moments.count)
    n, names = source.count, source.names
    if not n:
        raise ValueError("The source is empty: none of its chunks has a row.")
    what = "The number of rows" if weights is None and count == n else "sum(weights)"
    require_enough(count, options.ddof, count_slack(dtype, dtype), what)

    hints, options = as_hints((n, d), n_components, options, init, key, tol, scale, names)
    if by_numpy:
        model = fit_scatter(scatter, stored, wide, as_request(hints, options, dtype))
        model = from_numpy(model, stored)
    else:
        moments = of_precise_rows(moments) if first.is_precise else moments
        model = solve_moments(moments, hints, options)
    if not np.isfinite(np.asarray(model.total_variance)):
        raise ValueError(
            f"The variance of the source is too small or too large for {dtype}. Rescale the data, "
            'or call jax.config.update("jax_enable_x64", True) and pass float64.'
        )
    return named(model, names)
