"""For batches of short elements with few columns: each entry of a result is one running sum."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpca._base.numerics import SHORT_STRIP
from jaxpca._data.blocks import Rows, Scaler, standardise


def supports(n: int) -> bool:
    """A longer running sum would lose too many digits."""
    return n <= SHORT_STRIP


def sum_together(terms: list[Array]) -> list[Array]:
    """Sum several arrays `(elements, n)` in one loop, which reads the data once."""
    zeros = [np.zeros((), term.dtype) for term in terms]
    return lax.reduce(terms, zeros, lambda a, b: list(map(jnp.add, a, b)), (1,))


def _working_columns(rows: Rows, scaler: Scaler) -> list[Array]:
    return [
        standardise(
            rows.x[..., j], rows.weights, jax.tree.map(lambda a, j=j: a[j, :, None], scaler)
        )
        for j in range(rows.x.shape[-1])
    ]


def sums_and_products(rows: Rows, scaler: Scaler) -> tuple[Array, Array]:
    """The weighted column sums and `YᴴY`, for a scaler in batch-last layout."""
    y = _working_columns(rows, scaler)
    d = len(y)
    pairs = [(i, j) for i in range(d) for j in range(i, d)]
    singles = y if rows.weights is None else [a * jnp.sqrt(rows.weights) for a in y]
    sums = sum_together(singles + [y[i].conj() * y[j] for i, j in pairs])
    upper = dict(zip(pairs, sums[d:], strict=True))
    entries = [upper[i, j] if i <= j else upper[j, i].conj() for i, j in np.ndindex(d, d)]
    return jnp.stack(sums[:d]), jnp.stack(entries).reshape(d, d, -1)
