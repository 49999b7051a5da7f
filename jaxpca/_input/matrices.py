"""Square matrices on their way in."""

from typing import Any

import numpy as np

from jaxpca._base.floats import exact_dtype
from jaxpca._base.host import on_host
from jaxpca._base.noise import noise_level
from jaxpca._base.results import Names
from jaxpca._input.arrays import as_weights, in_element, require_finite
from jaxpca._input.containers import as_array
from jaxpca._input.frames import as_frame, as_names, index_of
from jaxpca._input.names import column_order, in_order, names_of
from jaxpca._input.sparse import sparse_to_device
from jaxpca._input.table import Table, as_table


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
    matrices = a.reshape(*candidates.shape, *a.shape[-2:])[candidates]
    matrices = abs(matrices.astype(exact_dtype(a.dtype)))
    sizes = np.sqrt(matrices.diagonal(0, 1, 2))
    is_real = matrices > noise_level(matrices.dtype) * sizes[:, None] * sizes[..., None]
    above = ~np.tri(a.shape[-1], dtype=bool)
    sides = ("upper", above, f"np.tril({name}, -1)"), ("lower", above.T, f"np.triu({name}, 1)")
    for side, triangle, other in sides:
        is_empty = ~matrices.any((1, 2), where=triangle)
        faults = np.argwhere(candidates)[is_empty & is_real.any((1, 2), where=triangle.T)].tolist()
        if faults:
            whose = in_element(faults[0][: a.ndim - 2], "in")
            raise ValueError(
                f"The {side} triangle of {name} is all zeros{whose}, and the "
                f"other is not. Fill it from the other, as in {name} + {other}.conj().mT."
            )


def _require_square(name: str, shape: tuple[int, ...]) -> None:
    if len(shape) < 2 or shape[-1] != shape[-2] or 0 in shape:
        raise ValueError(
            f"{name} must be square and not empty, of shape (..., d, d), got {shape}. Use fit "
            "for data."
        )


def as_sparse_matrix(name: str, value: Any) -> Any:
    """One square sparse matrix, on the device."""
    _require_square(name, value.shape)
    if value.ndim > 2:
        raise ValueError(f"{name} is a batch of sparse matrices, of shape {value.shape}. Use vmap.")
    table = as_table(value, name=name, sparse=True)
    table.require_finite(name, "")
    if table.on_host and value.shape[0] >= 3:
        rows, columns = table.x.nonzero()
        above, below = (rows < columns).any(), (rows > columns).any()
        if above != below:
            side, other = ("lower", f"triu({name}, 1)") if above else ("upper", f"tril({name}, -1)")
            raise ValueError(
                f"The {side} triangle of {name} is all zeros, and the "
                f"other is not. Fill it from the other, as in {name} + sparse.{other}.conj().T."
            )
    return sparse_to_device(table, center=False, transposed=True).rows.x


def _as_square(name: str, value: Any) -> Table:
    names = names_of(value)
    a = as_array(name, _in_order(name, value, names))
    _require_square(name, a.shape)
    return Table(a, None, names)


def _require_sound(name: str, a: Any) -> None:
    require_finite(name, a)
    if on_host(a) and a.shape[-1] >= 3:
        _require_both_triangles(name, a)


def as_matrices(name: str, value: Any) -> tuple[Any, Names | None]:
    """Matrices `(..., d, d)`, and the names of their columns."""
    a, _, names = _as_square(name, value)
    _require_sound(name, a)
    return a, names


def as_kernel(value: Any, weights: Any) -> Table:
    """Kernels `(..., n, n)`. On the host, the rows and columns of weight 0 become zeros."""
    kernel, _, names = _as_square("kernel", value)
    if index_of(weights) is not None and as_frame(value) is not None:
        weights = in_order("weights", as_array("weights", weights), names_of(weights), names)
    weights = as_weights(weights, kernel.shape[:-1], batched=True)
    if on_host(kernel) and on_host(weights):
        counts = weights != 0
        kernel = np.where(counts[..., None, :] & counts[..., None], kernel, 0)
    if weights is None or on_host(weights):
        _require_sound("kernel", kernel)
    return Table(kernel, weights, names)
