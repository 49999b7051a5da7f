"""Whether a table is fitted by NumPy, as a stream or by a compiled program."""

from typing import Any, Literal

import numpy as np

from jaxpca._base.host import on_host
from jaxpca._base.noise import resolution_level
from jaxpca._base.platforms import Platform
from jaxpca._base.results import PCAResult
from jaxpca._engine.problem import Options
from jaxpca._impl.fitting import fit_dense, fit_sparse, from_numpy
from jaxpca._impl.options import Hints, as_request
from jaxpca._input.containers import is_sparse
from jaxpca._input.device import to_device
from jaxpca._input.placement import has_room, padded_length, require_room, round_up
from jaxpca._input.sparse import sparse_to_device
from jaxpca._input.table import Table
from jaxpca._model.mean import with_origin
from jaxpca._numpy.fit import fit_rows

_COPIES_OF_ROWS = 3  # that a compiled fit may hold
_COPIES_OF_COMPONENTS = 8  # about, that a solver holds

Path = Literal["numpy", "stream", "padded", "as it is"]


def choose_path(table: Table, options: Options, platform: Platform | None) -> Path:
    """How one data set is fitted. `platform` is its `host_platform`."""
    if platform is None or options.implementation != "auto":
        return "as it is"
    if platform == "cpu" and options.solver == "auto":
        return "numpy"
    n, d = table.x.shape
    if on_host(table.x) and n >= d and not has_room(_COPIES_OF_ROWS * n * d * table.dtype.itemsize):
        return "stream"
    return "padded"


def padded_rows(n: int, d: int) -> int:
    """One of a few lengths. Wide data must stay wide, as its matrix is then the smaller one."""
    return padded_length(n) if n >= d else min(round_up(n, fine=n > 64), d - 1)


def require_sparse_solver(table: Table, options: Options) -> None:
    n, d = table.x.shape
    if options.solver == "ascent" or (options.solver == "svd" and d > n):
        raise ValueError(
            f"solver={options.solver!r} would hold this sparse matrix dense. Use another solver, "
            "or densify it with .todense()."
        )
    needed = _COPIES_OF_COMPONENTS * options.k * d * table.dtype.itemsize
    what = f"{options.k:,} components of {d:,} columns are dense, and"
    require_room(needed, what, "Lower n_components.")


def fit_by_numpy(table: Table, hints: Hints, options: Options) -> PCAResult:
    model = fit_rows(table.x, table.weights, as_request(hints, options, table.dtype))
    if not model.info.converged:  # only now is a search for NaN and inf worth its pass
        table.require_finite()
    return from_numpy(model, table.x.dtype)


def as_keywords(hints: Hints, options: Options) -> dict[str, Any]:
    """The keywords that ask `fit_stream` for the same fit."""
    keywords = hints._asdict()
    if hints.scale is None:
        keywords["scale"] = options.scale
    for name in "solver", "center", "ddof", "max_steps":
        keywords[name] = getattr(options, name)
    return keywords


def may_have_lost_variance(model: PCAResult) -> bool:
    """Whether a model from a formed covariance has variances that only the rows can vouch for."""
    variances = np.asarray(model.explained_variance)
    return bool(variances[-1] < resolution_level(variances.dtype) * variances[0])


def fit_compiled(
    table: Table, hints: Hints, options: Options, length: int | None = None
) -> PCAResult:
    table.require_finite()
    how = options.center, options.scale, length
    if is_sparse(table.x):
        rows, origin = sparse_to_device(table, *how, transposed=True)
        return with_origin(fit_sparse(rows, hints, options=options), origin)
    rows, origin = to_device(table, *how)
    return with_origin(fit_dense(rows, hints, options=options), origin)
