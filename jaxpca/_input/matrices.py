"""Square matrices on their way in."""

from typing import Any, NoReturn

import numpy as np
from scipy.linalg import norm

from jaxpca._base.floats import exact_dtype, wide_dtype
from jaxpca._base.host import on_host
from jaxpca._base.noise import LOPSIDED, differ, noise_level
from jaxpca._base.numerics import namespace
from jaxpca._base.results import Names
from jaxpca._input.arrays import as_weights, in_element, require_finite
from jaxpca._input.containers import as_array, is_sparse
from jaxpca._input.frames import as_names, index_of
from jaxpca._input.names import column_order, in_order, names_of
from jaxpca._input.table import Table, as_table


def _in_order(name: str, value: Any, names: Names | None) -> Any:
    """With the rows and the columns of each frame in the order of `names`."""
    if isinstance(value, list | tuple) and names_of(value) is not None:
        return [_in_order(name, item, names) for item in value]
    if names_of(value) is None or len(getattr(value, "shape", ())) != 2:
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


def _refuse_lopsided(name: str, whose: str = "") -> NoReturn:
    raise ValueError(
        f"{name} is not symmetric or Hermitian{whose}: it differs from its adjoint by over "
        f"{LOPSIDED:.0%} of its norm. If that is only noise, pass ({name} + {name}.conj().mT) / 2."
    )


def _as_sparse(name: str, value: Any) -> Any:
    _require_square(name, value.shape)
    if value.ndim > 2:
        raise ValueError(f"{name} is a batch of sparse matrices, of shape {value.shape}. Use vmap.")
    table = as_table(value, name=name, as_held=True)
    table.require_finite(name, "")
    if not table.on_host:
        return table.x
    a = table.x.astype(wide_dtype(table.x.dtype))
    rows, columns = a.nonzero()
    above, below = (rows < columns).any(), (rows > columns).any()
    if above != below and a.shape[0] >= 3:
        side, other = ("lower", f"triu({name}, 1)") if above else ("upper", f"tril({name}, -1)")
        raise ValueError(
            f"The {side} triangle of {name} is all zeros, and the "
            f"other is not. Fill it from the other, as in {name} + sparse.{other}.conj().T."
        )
    if norm((a - a.T.conj()).data) > LOPSIDED * norm(a.data):
        _refuse_lopsided(name)
    return table.x


def is_scipy_operator(value: Any) -> bool:
    """Whether it is a `LinearOperator`, without importing SciPy's solvers."""
    return hasattr(type(value), "matmat")


def _as_square(name: str, value: Any) -> Table:
    names = names_of(value)
    a = as_array(name, _in_order(name, value, names))
    _require_square(name, a.shape)
    return Table(a, None, names)


def _require_sound(name: str, a: Any) -> None:
    require_finite(name, a)
    if on_host(a) and a.shape[-1] >= 3:
        _require_both_triangles(name, a)


@np.errstate(all="ignore")
def as_matrices(name: str, value: Any) -> tuple[Any, Names | None]:
    """Hermitian matrices `(..., d, d)`, and the names of their columns."""
    a, _, names = _as_square(name, value)
    _require_sound(name, a)
    if on_host(a):
        exact = a.astype(exact_dtype(a.dtype), copy=False)
        if (faults := differ(exact, exact.mT.conj())).any():
            _refuse_lopsided(name, in_element(np.argwhere(faults)[0], "in"))
    return a, names


def as_any_matrix(name: str, value: Any) -> tuple[Any, Names | None]:
    """As `as_matrices`, or one sparse matrix or `LinearOperator`."""
    if is_scipy_operator(value):
        _require_square(name, value.shape)
        return value, None
    return (_as_sparse(name, value), None) if is_sparse(value) else as_matrices(name, value)


def _places_of_rows(kernel: Any, names: Names) -> np.ndarray:
    """Where `_in_order` puts each row `(..., n)`."""
    if isinstance(kernel, list | tuple) and np.ndim(kernel[0]) > 1:
        return np.array([_places_of_rows(item, names) for item in kernel])
    index, own = index_of(kernel), names_of(kernel)
    places = in_order("kernel", np.arange(len(names)), names, own)
    rows = column_order("the index of kernel", None if index is None else as_names(index), own)
    return places if rows is None else places[rows.argsort()]


def as_kernel(value: Any, weights: Any) -> tuple[Table, np.ndarray | None]:
    """Kernels `(..., n, n)`, and the places to which their rows have moved, if any has.

    On the host, the rows and columns of weight 0 become zeros.
    """
    kernel, _, names = _as_square("kernel", value)
    are_labelled = names is not None and index_of(weights) is not None
    if are_labelled:
        weights = in_order("weights", as_array("weights", weights), names_of(weights), names)
    weights = as_weights(weights, kernel.shape[:-1], batched=True)
    places = None if names is None else _places_of_rows(value, names)
    if places is not None and (np.diff(places) > 0).all():
        places = None
    if weights is not None and places is not None and not are_labelled:
        weights = namespace(weights).take_along_axis(weights, places.argsort(), -1)
    if on_host(kernel) and on_host(weights):
        counts = weights != 0
        kernel = np.where(counts[..., None, :] & counts[..., None], kernel, 0)
    if weights is None or on_host(weights):
        _require_sound("kernel", kernel)
    return Table(kernel, weights, names), places
