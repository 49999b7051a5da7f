"""The one way in: a table with its weights and names, and the small arrays that go with it.

Faults in host data raise an error that names them. A JAX array is never read, since that would
wait for the device: its faults become NaN inside the compiled program.
"""

import contextlib
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxpca._base.directions import are_independent
from jaxpca._base.floats import loses_digits, wide_dtype, working_dtype
from jaxpca._base.host import is_scipy, on_host, spans
from jaxpca._base.noise import count_slack
from jaxpca._base.numerics import namespace
from jaxpca._base.platforms import Platform
from jaxpca._base.results import AscentResult, Eigenpairs, Names, PCAResult
from jaxpca._input import arguments as check
from jaxpca._input import placement
from jaxpca._input.containers import Stored, as_array, is_sparse, is_stored, without_long_doubles
from jaxpca._input.frames import as_sparse_columns, index_of
from jaxpca._input.names import in_order, joined, names_of, row_order

_SEARCHED = 2**20  # entries at a time
ROW_HINT = " For missing entries use fit_missing, or give the row a weight of 0."


def in_element(index: Any, preposition: str) -> str:
    """Words that name a batch element, and none for an empty index."""
    index = tuple(map(int, index))
    return f" {preposition} batch element {index if index[1:] else index[0]}" if index else ""


def _place(index: Any) -> str:
    """Words for an index `(..., row)`."""
    return f"row {index[-1]}{in_element(index[:-1], 'of')}"


def _first_sparse_fault(x: Any, weights: Any) -> tuple[int, ...] | None:
    entries = np.flatnonzero(~np.isfinite(x.data))
    rows = np.searchsorted(x.indptr, entries, "right") - 1
    if weights is not None:
        entries, rows = entries[weights[rows] != 0], rows[weights[rows] != 0]
    return (int(rows[0]), int(x.indices[entries[0]])) if len(rows) else None


@np.errstate(all="ignore")
def first_fault(a: Any, weights: Any, allows_nan: bool = False) -> tuple[int, ...] | None:
    """The index of the first NaN or inf of host rows `(..., n, d)`, in a row that counts."""
    if is_scipy(a):
        return _first_sparse_fault(a, weights)
    if a.dtype.kind in "biu" or not a.size:
        return None
    for part in spans(len(a), _SEARCHED * len(a) // a.size):
        entries = a[part]
        if np.isfinite(entries.sum()):  # one quick pass in the usual case
            continue
        faults = np.isinf(entries) if allows_nan else ~np.isfinite(entries)
        if weights is not None:
            faults &= (weights[part] != 0)[..., None]
        if faults.any():
            first, *others = np.unravel_index(faults.argmax(), faults.shape)
            return part.start + first, *others
    return None


def require_finite(
    name: str, a: Any, weights: Any = None, hint: str = "", allows_nan: bool = False
) -> None:
    """Refuse host data with NaN or inf in a row that counts."""
    if not (on_host(a) or is_scipy(a) or isinstance(a, Stored)):
        return
    if a.ndim < 2:
        a, weights = np.atleast_2d(a), None if weights is None else np.atleast_1d(weights)
    if index := first_fault(a, weights, allows_nan):
        entry = a[[index[0]]][0, index[1]] if isinstance(a, Stored) else a[index]
        cause = "NaN" if np.isnan(entry) else "inf"
        raise ValueError(f"{name} has {cause} in {_place(index[:-1])}, column {index[-1]}.{hint}")


def require_enough(counts: np.ndarray, ddof: float, rounding: float, what: str) -> None:
    """In a batch, an element with too few rows becomes NaN, and stops none that has enough."""
    if counts.size and (counts * (1 - rounding) <= ddof).all():
        count = counts.max()
        whose = " at most, in any batch element" if counts.ndim else ""
        fix = "Pass ddof=0 if the weights are not counts. " if ddof and count else ""
        raise ValueError(
            f"{what} is {count:.7g}{whose}, which must be above ddof={ddof}. {fix}"
            "A variance needs more rows, or more weight, than ddof."
        )


def in_row_order(name: str, value: Any, rows: Any) -> Any:
    """A number for each row, aligned with the index of a frame or of each frame in a list."""
    if isinstance(value, list | tuple) and names_of(value) is not None:
        are_paired = isinstance(rows, list | tuple) and len(rows) == len(value)
        pairs = zip(value, rows if are_paired else [None] * len(value), strict=True)
        return as_array(name, [in_row_order(name, *pair) for pair in pairs])
    numbers = as_array(name, value)
    order = row_order(name, index_of(value), index_of(rows))
    return numbers if order is None else numbers[order]


def as_weights(
    weights: Any, shape: tuple[int, ...], rows: Any = None, batched: bool = False
) -> Any:
    """`rows` is the data as the caller holds it. A batch's elements may share their weights."""
    if weights is None:
        return None
    weights = in_row_order("weights", weights, rows)
    if batched and weights.shape != shape and weights.shape[-1:] == shape[-1:]:
        with contextlib.suppress(ValueError):  # the check below has the clearer words
            weights = namespace(weights).broadcast_to(weights, shape)
    check.shape("weights, one for each row,", weights, shape)
    if jnp.issubdtype(weights.dtype, jnp.complexfloating):
        raise TypeError(f"weights must be real, got {weights.dtype}.")
    if not on_host(weights):
        return weights
    with np.errstate(invalid="ignore"):
        faults = np.atleast_1d(~((weights >= 0) & np.isfinite(weights)))
    if faults.any():
        index = np.argwhere(faults)[0]
        raise ValueError(
            f"weights must be finite and not negative, got {np.atleast_1d(weights)[tuple(index)]} "
            f"for {_place(index)}. Use 0 to leave a row out."
        )
    return weights.astype(float) if weights.dtype.kind in "iu" else weights


def _by_name(name: str, value: Any, names: Names | None) -> Any:
    """An array whose last axis, if it is labelled, is in the order of the data's `names`."""
    return in_order(name, as_array(name, value), names_of(value), names)


def as_optional(name: str, value: Any, *shapes: tuple[int, ...], names: Names | None = None) -> Any:
    """An optional small argument of one of these shapes."""
    if value is None:
        return None
    value = _by_name(name, value, names)
    check.shape(name, value, *shapes)
    require_finite(name, value)
    return value.astype(float) if on_host(value) and value.dtype.kind in "iu" else value


def as_scale(value: Any, *shapes: tuple[int, ...], names: Names | None) -> Any:
    scale = as_optional("scale", value, *shapes, names=names)
    if scale.dtype.kind in "bc":
        raise TypeError(f"scale must be True, False or positive real numbers, got {scale.dtype}.")
    if on_host(scale) and (scale <= 0).any():
        index = np.argwhere(scale <= 0)[0]
        raise ValueError(
            f"scale must be positive, got {scale[tuple(index)]} for column {index[-1]}. Use 1 for "
            "a constant column."
        )
    return scale


def as_directions(value: Any, d: int, names: Names | None, *, orthonormal: bool = False) -> Any:
    """One direction or several, for data with `d` columns. They may have to be `orthonormal`."""
    value = _by_name("directions", value, names)
    if value.ndim not in (1, 2) or value.shape[-1] != d or not value.size:
        raise ValueError(
            f"directions must have shape ({d},) or (k, {d}), one to a row, got {value.shape}. "
            "Transpose eigenvectors that are columns, and use jax.vmap for a batch."
        )
    if orthonormal and value.size > d * d:
        raise ValueError(f"At most d = {d} directions can be orthonormal, got {len(value)}.")
    return value


def rows_in(value: Any) -> Any:
    """The directions that a result holds. Anything else is returned as it is."""
    if isinstance(value, PCAResult | AscentResult):
        return value.components
    return value.vectors if isinstance(value, Eigenpairs) else value


def as_rows(name: str, value: Any) -> Any:
    rows = as_array(name, rows_in(value))
    if rows.ndim == 0 or 0 in rows.shape[-2:]:
        raise ValueError(f"{name} must be a model or have the shape (..., k, d), got {rows.shape}.")
    rows = rows[None] if rows.ndim == 1 else rows
    require_finite(name, rows)
    if rows.shape[-2] > rows.shape[-1]:
        raise ValueError(
            f"{name} has {rows.shape[-2]} rows of only {rows.shape[-1]} entries. Directions are "
            "rows here, so transpose them if they are columns."
        )
    if on_host(rows) and loses_digits(rows.dtype):  # only their directions matter
        rows = rows / abs(rows).max(-1, keepdims=True).clip(np.finfo(float).tiny)
    return rows


def require_full_rank(name: str, rows: Any) -> None:
    if not on_host(rows) or not rows.size:
        return
    wide = np.atleast_2d(rows).astype(wide_dtype(rows.dtype))
    faults = np.argwhere(~are_independent(wide, np.linalg.qr(wide.mT).Q.mT, rows.dtype))
    if len(faults):
        raise ValueError(
            f"The rows of {name} are not linearly independent: row {faults[0][-1]} adds no "
            "direction to those before it. Leave it out."
        )


class Table(NamedTuple):
    x: Any  # (..., d): a JAX or NumPy array, `Stored`, CSR with no entry repeated, a BCOO or a BCSR
    weights: Any = None  # (...)
    names: Names | None = None

    @property
    def dtype(self) -> np.dtype:
        """Of the results."""
        return working_dtype(self.x.dtype)

    @property
    def on_host(self) -> bool:
        """Whether Python can read it all without waiting for a device."""
        weights_are = self.weights is None or on_host(self.weights)
        return weights_are and (on_host(self.x) or is_scipy(self.x) or isinstance(self.x, Stored))

    @property
    def is_precise(self) -> bool:
        """Whether it is host data with more digits than its results have."""
        return (on_host(self.x) or is_scipy(self.x)) and loses_digits(self.x.dtype)

    def host_platform(self, *arguments: Any) -> Platform | None:
        """Where Python may send these host rows piece by piece. On "cpu", NumPy can take them."""
        return placement.eager_platform(*arguments) if self.on_host else None

    def in_order_of(self, wanted: Names | None, name: str = "x") -> Self:
        if wanted is None:
            return self
        x = in_order(name, self.x, self.names, wanted)
        return self._replace(x=x, names=joined(wanted, self.names))

    def flattened(self) -> Self:
        """With all leading axes as one."""
        if self.x.ndim == 2:
            return self
        n, d = math.prod(self.x.shape[:-1]), self.x.shape[-1]
        weights = None if self.weights is None else self.weights.reshape(n)
        return self._replace(x=self.x.reshape(n, d), weights=weights)

    def loaded(self) -> Self:
        """With all of its rows in memory."""
        return self.part(slice(None)) if isinstance(self.x, Stored) else self

    def part(self, rows: slice) -> Self:
        weights = None if self.weights is None else self.weights[rows]
        return self._replace(x=self.x[rows], weights=weights)

    def require_finite(self, name: str = "x", hint: str = ROW_HINT, holes: bool = False) -> None:
        """With `holes`, NaN marks a missing entry."""
        if self.on_host:
            require_finite(name, self.x, self.weights, "" if holes else hint, holes)

    def require_enough(self, ddof: float) -> None:
        if on_host(self.weights):
            slack = count_slack(self.weights.dtype, self.dtype)
            require_enough(self.weights.sum(-1, dtype=float), ddof, slack, "sum(weights)")
        elif self.on_host or not self.x.shape[-2]:
            require_enough(np.array(self.x.shape[-2]), ddof, 0, "The number of rows")


def _canonical(x: Any) -> Any:
    """CSR, with repeated entries added as `toarray` adds them. The caller's stays as it is."""
    x = x.tocsr().astype(without_long_doubles(x.dtype), copy=False)
    if not x.has_canonical_format or len(x.data) != x.nnz:
        x = x.copy()
        x.sum_duplicates()
        x.prune()
    return x


def as_table(
    value: Any, weights: Any = None, *, name: str = "x", as_held: bool = False, holes: bool = False
) -> Table:
    """Of any shape. With `holes`, a masked entry is NaN.

    Taken `as_held`, a sparse matrix stays sparse, and a table in a file stays there.
    """
    if isinstance(value, jax.Array) and value.ndim:  # a small compiled call feels each microsecond
        return Table(value, as_weights(weights, value.shape[:-1]))
    x: Any
    if as_held and is_stored(value):
        x = Stored(name, value, holes)
    elif as_held and (entries := as_sparse_columns(value)) is not None:
        x = _canonical(entries)
    elif not (as_held and is_sparse(value)):
        x = as_array(name, value, holes)
    elif value.ndim == 1 or not value.shape[0]:  # one row, or none
        x = as_array(name, value.todense())
    elif is_scipy(value):
        x = _canonical(value)
    else:
        x = value
    if x.ndim == 0:
        raise ValueError(f"{name} must have its columns on a last axis, got the shape ().")
    return Table(x, as_weights(weights, x.shape[:-1], value), names_of(value))


def as_data_set(x: Any, weights: Any, ddof: float, *, batched: bool = False, **how: Any) -> Table:
    """A table `(n, d)`, or a batch of them, in which enough rows count. Its values are not read."""
    table = as_table(x, **how)
    check.matrix(table.x, batched=batched)
    if weights is not None:
        table = table._replace(weights=as_weights(weights, table.x.shape[:-1], x, batched))
    table.require_enough(ddof)
    return table
