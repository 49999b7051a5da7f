"""Square matrices on their way in."""

from typing import Any, NoReturn

import numpy as np
from scipy.linalg import norm

from jaxpca._base.floats import exact_dtype, wide_dtype
from jaxpca._base.host import on_host
from jaxpca._base.noise import LOPSIDED, differ, noise_level
from jaxpca._base.numerics import namespace
from jaxpca._base.results import Names
from jaxpca._input.containers import as_array, is_sparse
from jaxpca._input.frames import index_of, labels_of
from jaxpca._input.names import in_order, names_of
from jaxpca._input.table import Table, as_table, as_weights, in_element, require_finite


def _in_order(name: str, value: Any, names: Names) -> tuple[Any, np.ndarray]:
    """With each frame's rows and columns in the order of `names`, and where each row was."""
    if isinstance(value, list | tuple) and np.ndim(value[0]) > 1:
        matrices, rows = zip(*(_in_order(name, item, names) for item in value), strict=True)
        return as_array(name, matrices), np.array(rows)
    a, own = _square(name, as_array(name, value)), names_of(value)
    places = np.arange(a.shape[-1])
    index = labels_of(value, 0) if a.ndim == 2 else None
    rows = in_order(name, in_order(f"the index of {name}", places, index, own), own, names)
    a = in_order(name, a, own, names)
    return a if (rows == places).all() else a[..., rows, :], rows


def _refuse_triangle(name: str, empty: str, module: str, whose: str = "") -> NoReturn:
    """LAPACK reads one triangle, so its users often fill no more. Symmetrising would halve it."""
    other = f"tril({name}, -1)" if empty == "upper" else f"triu({name}, 1)"
    raise ValueError(
        f"The {empty} triangle of {name} is all zeros{whose}, and the other is not. Fill it from "
        f"the other, as in {name} + {module}.{other}.conj().{'mT' if module == 'np' else 'T'}."
    )


def _require_sound(name: str, a: Any) -> None:
    """Host matrices must be finite, and have both triangles."""
    require_finite(name, a)
    if not on_host(a) or a.shape[-1] < 3:
        return
    # Few matrices pass this test, which saves reading all the others.
    candidates = np.atleast_1d((a[..., 0, 1] == 0) | (a[..., 1, 0] == 0))
    matrices = a.reshape(*candidates.shape, *a.shape[-2:])[candidates]
    matrices = abs(matrices.astype(exact_dtype(a.dtype)))
    sizes = np.sqrt(matrices.diagonal(0, 1, 2))
    is_real = matrices > noise_level(matrices.dtype) * sizes[:, None] * sizes[..., None]
    above = ~np.tri(a.shape[-1], dtype=bool)
    for side, triangle in ("upper", above), ("lower", above.T):
        is_empty = ~matrices.any((1, 2), where=triangle)
        faults = np.argwhere(candidates)[is_empty & is_real.any((1, 2), where=triangle.T)].tolist()
        if faults:
            _refuse_triangle(name, side, "np", in_element(faults[0][: a.ndim - 2], "in"))


def _square(name: str, a: Any) -> Any:
    if len(a.shape) < 2 or a.shape[-1] != a.shape[-2] or 0 in a.shape:
        raise ValueError(
            f"{name} must be square and not empty, of shape (..., d, d), got {a.shape}. Use fit "
            "for data."
        )
    return a


def _refuse_lopsided(name: str, whose: str = "") -> NoReturn:
    raise ValueError(
        f"{name} is not symmetric or Hermitian{whose}: it differs from its adjoint by over "
        f"{LOPSIDED:.0%} of its norm. If that is only noise, pass ({name} + {name}.conj().mT) / 2."
    )


def _as_sparse(name: str, value: Any) -> Any:
    if _square(name, value).ndim > 2:
        raise ValueError(f"{name} is a batch of sparse matrices, of shape {value.shape}. Use vmap.")
    table = as_table(value, name=name, as_held=True)
    table.require_finite(name, "")
    if not table.on_host:
        return table.x
    a = table.x.astype(wide_dtype(table.x.dtype))
    rows, columns = a.nonzero()
    above, below = (rows < columns).any(), (rows > columns).any()
    if above != below and a.shape[0] >= 3:
        _refuse_triangle(name, "lower" if above else "upper", "sparse")
    if norm((a - a.T.conj()).data) > LOPSIDED * norm(a.data):
        _refuse_lopsided(name)
    return table.x


def is_scipy_operator(value: Any) -> bool:
    """Whether it is a `LinearOperator`, without importing SciPy's solvers."""
    return hasattr(type(value), "matmat")


def _as_square(name: str, value: Any) -> tuple[Any, Names | None, np.ndarray | None]:
    """With the names of the columns, and where each row was, if any has moved."""
    names = names_of(value)
    if names is None:
        return _square(name, as_array(name, value)), None, None
    a, rows = _in_order(name, value, names)
    return a, names, None if (np.diff(rows) > 0).all() else rows


@np.errstate(all="ignore")
def as_matrices(name: str, value: Any) -> tuple[Any, Names | None]:
    """Hermitian matrices `(..., d, d)`, and the names of their columns."""
    a, names, _ = _as_square(name, value)
    _require_sound(name, a)
    if on_host(a):
        exact = a.astype(exact_dtype(a.dtype), copy=False)
        if (faults := differ(exact, exact.mT.conj())).any():
            _refuse_lopsided(name, in_element(np.argwhere(faults)[0], "in"))
    return a, names


def as_any_matrix(name: str, value: Any) -> tuple[Any, Names | None]:
    """As `as_matrices`, or one sparse matrix or `LinearOperator`."""
    if is_scipy_operator(value):
        return _square(name, value), None
    return (_as_sparse(name, value), None) if is_sparse(value) else as_matrices(name, value)


def as_kernel(value: Any, weights: Any) -> tuple[Table, np.ndarray | None]:
    """Kernels `(..., n, n)`, and the places to which their rows have moved, if any has.

    On the host, the rows and columns of weight 0 become zeros.
    """
    kernel, names, rows = _as_square("kernel", value)
    are_labelled = names is not None and index_of(weights) is not None
    if are_labelled:
        weights = in_order("weights", as_array("weights", weights), names_of(weights), names)
    weights = as_weights(weights, kernel.shape[:-1], batched=True)
    if weights is not None and rows is not None and not are_labelled:
        weights = namespace(weights).take_along_axis(weights, rows, -1)
    if on_host(kernel) and on_host(weights):
        counts = weights != 0
        kernel = np.where(counts[..., None, :] & counts[..., None], kernel, 0)
    if weights is None or on_host(weights):
        _require_sound("kernel", kernel)
    return Table(kernel, weights, names), None if rows is None else rows.argsort()
