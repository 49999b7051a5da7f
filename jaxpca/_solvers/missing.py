"""Probabilistic PCA of one element's incomplete rows, by EM (Tipping and Bishop, 1999).

A row is `mean + z W + noise`, with standard normal `z`. A step finds each row's `z` from the
entries that it has, and then regresses each column on the `z` of the rows that have it. Missing
entries are never filled, so they cannot hold a step back (Ilin and Raiko, 2010).
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxpca._base import batch_last, linalg
from jaxpca._base.control import scan, while_loop
from jaxpca._base.floats import epsilon
from jaxpca._base.numerics import abs2, adjoint, divide, matmul, norms

# The noise variance starts high and falls by at most this factor in a step. A component is dormant
# until it stands out, so the rank grows from 1, and no small one is spent on a large one's errors.
_COOLING = 0.5
_DORMANT = 0.03  # the least size of a row of `W`, in standard deviations of the noise


class Incomplete(NamedTuple):
    y: Array  # (n, d), near a mean of 0 and a variance of 1, and 0 where an entry is missing
    seen: Array  # (n, d), of ones and zeros
    shares: Array  # (n,), the weights over their sum


class Factors(NamedTuple):
    mean: Array  # (d,)
    loadings: Array  # (k, d), `W`
    spread: Array  # (), the standard deviation of the noise


def _inverse(a: Array) -> Array:
    """Of positive semidefinite matrices `(k, k, batch)`, by Gauss-Jordan elimination.

    A few roundings are added to the diagonal, which keeps every pivot positive.
    """
    k, real = len(a), a.real.dtype
    eye = jnp.eye(k, dtype=real)[..., None]
    a = a + eye * (a * ((2 + k / 2) * epsilon(real)) + jnp.finfo(real).tiny ** 0.25 * (a == 0))

    def eliminate(a: Array, i: Array) -> tuple[Array, None]:
        here = (lax.iota("int32", k) == i)[:, None]
        row, column = (lax.dynamic_index_in_dim(a, i, axis, keepdims=False) for axis in (0, 1))
        row = jnp.where(here, 1, row) / lax.dynamic_index_in_dim(row, i)
        return jnp.where(here[:, None], row, jnp.where(here, 0, a) - column[:, None] * row), None

    return scan(eliminate, a, lax.iota("int32", k))[0]


def _upper_root(a: Array) -> Array:
    """Cholesky's, written out so that it has a derivative."""
    places, least = lax.iota("int32", len(a)), epsilon(a.dtype)

    def peel(a: Array, i: Array) -> tuple[Array, Array]:
        row = jnp.where(places < i, 0, a[i]) * lax.rsqrt(jnp.maximum(a[i, i].real, least))
        return a - row.conj()[:, None] * row, row

    return scan(peel, a, places)[1]


def _over(outer: Array, mask: Array) -> Array:
    """Sums of `(k, k, m)` under each column of `mask` `(m, batch)`."""
    return matmul(outer.reshape(-1, len(mask)), mask).reshape(*outer.shape[:2], -1)


def posterior(model: Factors, y: Array, seen: Array) -> tuple[Array, Array]:
    """Each row's expected `z` `(k, n)`, and its covariance `(k, k, n)`."""
    mean, w, spread = model
    noise = jnp.eye(len(w), dtype=spread.dtype)[..., None] * spread**2
    inverse = _inverse(_over(w[:, None] * w.conj(), seen.T) + noise)

    def refined(z: Array, left: Array) -> Array:
        pulls = matmul(w.conj(), (left * seen).T) - spread**2 * z
        return z + batch_last.inner(pulls[:, None], inverse)

    z = refined(jnp.zeros_like(inverse[0]), y - mean)
    return refined(z, y - mean - matmul(z.T, w)), inverse * spread**2


def least_spread(present: Array) -> Array:
    """The noise that rounding alone would show, given a 1 for each column that has a value."""
    return 8 * epsilon(present.dtype) * lax.rsqrt(jnp.maximum(present.sum(), 1))


def step(data: Incomplete, center: bool, model: Factors) -> Factors:
    (y, seen, shares), (mean, w, _), k = data, model, len(model.loadings)
    z, doubt = posterior(model, y, seen)
    counted, left = seen * shares[:, None], (y - mean - matmul(z.T, w)) * seen

    # The regression gives a correction, so that its rounding does not shift the answer.
    u = jnp.pad(z, ((0, int(center)), (0, 0)), constant_values=1)
    blur = _over(doubt, counted)
    drag = batch_last.inner(blur.swapaxes(0, 1), w[:, None])
    gram = _over(u.conj()[:, None] * u, counted).at[:k, :k].add(blur)
    pulls = matmul(u.conj() * shares, left).at[:k].add(-drag)
    change = batch_last.inner(_inverse(gram).swapaxes(0, 1), pulls[:, None])
    squares = matmul(shares, abs2(left)).sum() + (w.conj() * drag).real.sum()
    noise = divide(squares, matmul(shares, seen).sum())
    w, mean = w + change[:k], mean + change[k] if center else mean

    # The mean and covariance of `z` move into the model (Liu, Rubin and Wu, 1998), or else the
    # variances would creep. A triangular root adds nothing of a large row to a small one.
    if center:
        drift = matmul(z, shares)
        mean, z = mean + matmul(drift, w), z - drift[:, None]
    root = _upper_root(matmul(z.conj() * shares, z.T) + matmul(doubt, shares))
    present = seen.max(0)
    return Factors(mean, matmul(root, w) * present, jnp.sqrt(noise + least_spread(present) ** 2))


def _awake(model: Factors) -> Factors:
    """With orthogonal rows, which keeps small ones apart from large ones, and none of size 0."""
    w, least = model.loadings, _DORMANT * model.spread
    turn, sizes, axes = linalg.svd(jnp.where(jnp.isfinite(w), w, 0))  # LAPACK can hang on inf
    w = jnp.where(sizes[:, None] < least, least * axes, matmul(adjoint(turn), w))
    return model._replace(loadings=w)


def movement(data: Incomplete, old: Factors, new: Factors) -> Array:
    """The largest change of any part as a share of that part, beyond the columns' rounding."""
    rounding = 8 * epsilon(data.seen.dtype) * jnp.sqrt(matmul(data.shares, abs2(data.y)))
    rounding += least_spread(data.seen.max(0))

    def moved(a: Array, b: Array) -> Array:
        return norms(jnp.maximum(abs(a - b) - rounding, 0))

    sizes = norms(old.loadings)
    return jnp.stack(
        [
            divide(moved(old.loadings, new.loadings), sizes).max(),
            moved(old.mean, new.mean) / jnp.hypot(sizes.min(), old.spread),
            (abs(old.spread - new.spread) - least_spread(data.seen.max(0))) / old.spread,
        ]
    ).max()


def first_guess(components: Array, deviations: Array) -> Factors:
    """All but the first component are dormant."""
    spread = jnp.where(deviations[0] > 0, deviations[0] / 2, 1)
    sizes = jnp.full_like(deviations, _DORMANT).at[0].set(1) * spread
    return Factors(jnp.zeros_like(components[0]), sizes[:, None] * components, spread)


def solve(
    data: Incomplete, start: Factors, tol: Array, max_steps: Array, center: bool
) -> tuple[Factors, Array, Array]:
    """The model, the steps that it took, and the `movement` of the last."""

    def advance(state: tuple[Factors, Array, Array]) -> tuple[Factors, Array, Array]:
        old = _awake(state[0])
        new = step(data, center, old)
        cooled = new._replace(spread=jnp.maximum(new.spread, _COOLING**0.5 * old.spread))
        return cooled, state[1] + 1, movement(data, old, new)

    first = start, jnp.int32(0), jnp.full((), jnp.inf, data.seen.dtype)
    return while_loop(lambda state: (state[2] > tol) & (state[1] < max_steps), advance, first)
