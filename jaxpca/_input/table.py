"""The one way in: data with its weights and its names, still where the caller holds it."""

import math
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxpca._base.floats import loses_digits, working_dtype
from jaxpca._base.host import is_scipy, on_host
from jaxpca._base.noise import count_slack
from jaxpca._base.platforms import Platform
from jaxpca._base.results import Names
from jaxpca._input import arguments as check
from jaxpca._input import placement
from jaxpca._input.arrays import as_weights, require_enough, require_finite
from jaxpca._input.containers import Stored, as_array, is_sparse, is_stored, without_long_doubles
from jaxpca._input.frames import as_sparse_columns
from jaxpca._input.names import in_order, joined, names_of

ROW_HINT = " For missing entries use fit_missing, or give the row a weight of 0."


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
        return weights_are and (on_host(self.x) or is_scipy(self.x) or self.is_stored)

    @property
    def is_stored(self) -> bool:
        return isinstance(self.x, Stored)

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
        return self.part(slice(None)) if self.is_stored else self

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
