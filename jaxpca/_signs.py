"""The sign convention, which makes components comparable between solvers and devices."""

import jax.numpy as jnp
from jax import Array, lax

from jaxpca import _lanes as lanes
from jaxpca._numerics import abs2, epsilon

# Squared entries within this many roundings of the largest are tied with it.
_TIE = 1024


def _phase(a: Array) -> Array:
    """`conj(a) / |a|`, and 1 for 0."""
    if not jnp.iscomplexobj(a):
        return jnp.where(a < 0, -1, 1).astype(a.dtype)
    a = jnp.where(a == 0, 1, a)
    return a.conj() / abs(a)


def orient(vectors: Array) -> Array:
    """Make the largest entry of each of `(k, d, lanes)` real and positive; at a tie, the first."""
    entries = vectors.swapaxes(0, 1)
    sizes = abs2(lax.stop_gradient(entries))
    tied = sizes >= lanes.largest(sizes) * (1 - _TIE * epsilon(vectors.dtype))
    entries = entries * _phase(lanes.first_true(tied, entries))
    if jnp.iscomplexobj(entries):
        entries = jnp.where(tied & (tied.cumsum(0) == 1), entries.real, entries)
    return entries.swapaxes(0, 1)


def align(components: Array, init: Array) -> Array:
    """Make each of `(..., k, d)` point the way its row of `init` does."""
    return components * _phase((components * init.conj()).sum(-1, keepdims=True))
