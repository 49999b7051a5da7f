"""Which way a component points, in every engine.

Its largest entry is real and positive. Entries that are as large but for rounding are tied, and the
first of them decides. With a start, it points like its row of that instead.
"""

from typing import Any

import jax

from jaxpca._base import batch_last
from jaxpca._base.host import on_host
from jaxpca._base.noise import sign_tie_level
from jaxpca._base.numerics import abs2, divide, namespace


def _constant(a: Any) -> Any:
    return a if on_host(a) else jax.lax.stop_gradient(a)


def _phase(a: Any) -> Any:
    """`conj(a) / |a|`, and 1 for 0."""
    xp = namespace(a)
    if a.dtype.kind != "c":
        return xp.where(a < 0, -1, xp.ones_like(a))
    a = xp.where(a == 0, 1, a)
    return a.conj() / abs(a)


def _are_largest(entries: Any) -> Any:
    sizes = jax.tree.map(abs2, entries)
    largest = batch_last.largest(sizes)
    bar = largest * (1 - sign_tie_level(largest.dtype))
    return jax.tree.map(lambda size: size >= bar, sizes)


def sign_of(entries: Any) -> Any:
    """What orients real vectors, whose entries are a list or lie along the first axis."""
    return _phase(batch_last.first_true(_are_largest(entries), entries))


def orient(vectors: Any) -> Any:
    """Each of `(k, d, ...)`, with its deciding entry real and positive."""
    entries = vectors.swapaxes(0, 1)
    if entries.dtype.kind != "c":
        return (entries * sign_of(_constant(entries))).swapaxes(0, 1)
    # A phase has a derivative, and the entry that it turns must come out exactly real.
    xp, tied = namespace(entries), _are_largest(_constant(entries))
    first = tied & (tied.cumsum(0) == 1)
    entries = entries * _phase(xp.where(first, entries, 0).sum(0))
    return xp.where(first, entries.real, entries).swapaxes(0, 1)


def usable(start: Any) -> Any:
    """Only the directions of its rows matter, and a start that is lost must not lose the fit."""
    xp, start = namespace(start), _constant(start)
    start = xp.where(xp.isfinite(start), start, 0)
    return divide(start, abs(start).max(-1, keepdims=True))


def pointing_like(components: Any, start: Any) -> Any:
    """Each of `(..., k, d)`, pointing the way that its row of `start` does."""
    along = (components * start.conj()).sum(-1, keepdims=True)
    return components * _phase(along).astype(components.dtype)
