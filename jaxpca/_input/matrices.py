"""Square matrices on their way in."""

from typing import Any

import numpy as np

from jaxpca._base.floats import exact_dtype
from jaxpca._base.host import on_host
from jaxpca._base.noise import noise_level
from jaxpca._base.results import Names
from jaxpca._input.arrays import require_finite
from jaxpca._input.containers import as_array
from jaxpca._input.frames import as_frame, as_names, index_of
from jaxpca._input.names import column_order, names_of


def _in_order(name: str, value: Any, names: Names | None) -> Any:
    """With the rows and the columns of each frame in the order of `names`."""
    if isinstance(value, list | tuple) and names_of(value) is not None:
        return [_in_order(name, item, names) for item in value]
    if as_frame(value) is None:
        return value
    a, index, columns = as_array(name, value), index_of(value), names_of(value)
    rows = column_order(f"the index of {name}", None if index is None else as_names(index), columns)
    a = a if rows is None else a[rows]
    order = column_order(name, columns, names)
    return a if order is None or a.shape[0] != a.shape[1] else a[np.ix_(order, order)]


def _require_both_triangles(name: str, a: np.ndarray) -> None:
    """LAPACK reads one triangle, so its users often fill no more. Symmetrising would halve it."""
    # Few matrices pass this test, which saves reading all the others.
    candidates = np.atleast_1d((a[..., 0, 1] == 0) | (a[..., 1, 0] == 0))
    matrices = abs(
        a.reshape(*candidates.shape, *a.shape[-2:])[candidates].astype(exact_dtype(a.dtype))
    )
    sizes = np.sqrt(matrices.diagonal(0, 1, 2))
    is_real = matrices > noise_level(matrices.dtype) * sizes[:, None] * sizes[..., None]
    above = ~np.tri(a.shape[-1], dtype=bool)
    sides = ("upper", above, f"np.tril({name}, -1)"), ("lower", above.T, f"np.triu({name}, 1)")
    for side, triangle, other in sides:
        is_empty = ~matrices.any((1, 2), where=triangle)
        faults = np.argwhere(candidates)[is_empty & is_real.any((1, 2), where=triangle.T)].tolist()
        if faults:
            whose = f" in batch element {faults[0][0] if a.ndim == 3 else tuple(faults[0])}"
            raise ValueError(
                f"The {side} triangle of {name} is all zeros{whose if a.ndim > 2 else ''}, and the "
                f"other is not. Fill it from the other, as in {name} + {other}.conj().mT."
            )


def as_matrices(name: str, value: Any) -> tuple[Any, Names | None]:
    """Matrices `(..., d, d)`, and the names of their columns."""
    names = names_of(value)
    a = as_array(name, _in_order(name, value, names))
    if a.ndim < 2 or a.shape[-1] != a.shape[-2] or not a.size:
        raise ValueError(
            f"{name} must be square and not empty, of shape (..., d, d), got {a.shape}. Use fit "
            "for data."
        )
    require_finite(name, a)
    if on_host(a) and a.shape[-1] >= 3:
        _require_both_triangles(name, a)
    return a, names
