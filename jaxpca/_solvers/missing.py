"""Probabilistic PCA of one element's incomplete rows, by EM (Tipping and Bishop, 1999).

A row is `mean + z W + noise`, with standard normal `z`. A step finds each row's `z` from the
entries that it has, and then regresses each column on the `z` of the rows that have it. Missing
entries are never filled, so they cannot hold a step back (Ilin and Raiko, 2010).

Maximum likelihood would overfit a column that is seen only a few times. So each column's loadings
have a normal prior, whose covariance is that of all the standardised loadings. Its weight is the
square root of the share that the column lacks, which leaves complete data to `fit`'s own answer.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxpca._base import batch_last, linalg
from jaxpca._base.batches import in_local_tiles
from jaxpca._base.control import cond, repeat, scan, while_loop
from jaxpca._base.directions import whitener
from jaxpca._base.floats import epsilon
from jaxpca._base.noise import noise_level, resolution_level
from jaxpca._base.numerics import abs2, adjoint, divide, matmul, norms, root

# The noise variance starts high and falls by at most this factor in a step. A component is dormant
# until it stands out, so the rank grows from 1, and no small one is spent on a large one's errors.
_COOLING = 0.5
_DORMANT = 0.03  # the size of a dormant row of `W`, in standard deviations of the noise
_TILE_ENTRIES = 2**20  # of the k×d arrays that ill-conditioned rows need


class Incomplete(NamedTuple):
    y: Array  # (n, d), near a mean of 0 and a total variance of 1, and 0 where an entry is missing
    seen: Array  # (n, d), of ones and zeros
    shares: Array  # (n,), the weights over their sum
    n_samples: Array  # (), how many rows the weights stand for
    deviations: Array  # (d,), the root mean square of the entries that each column has
    prior_weights: Array  # (d,)

    @classmethod
    def of(cls, y: Array, seen: Array, weights: Array) -> "Incomplete":
        shares = weights / weights.sum()
        # Weights that are no frequencies may sum to anything. Kish's effective size serves then.
        count = jnp.maximum(weights.sum(), 1 / abs2(shares).sum())
        deviations = root(divide(matmul(shares, abs2(y)), matmul(shares, seen)))
        prior_weights = root(matmul(shares, 1 - seen)) * seen.max(0)
        return cls(y, seen, shares, count, deviations, prior_weights)

    @property
    def least_noise(self) -> Array:
        """A noise that is under the rounding of every column, and so counts as none."""
        smallest = jnp.where(self.deviations > 0, self.deviations, 1).min()
        limits = jnp.finfo(smallest.dtype)
        return jnp.maximum(epsilon(smallest.dtype) * smallest, limits.tiny**0.5)


class Factors(NamedTuple):
    mean: Array  # (d,)
    loadings: Array  # (k, d), `W`
    noise: Array  # (), a standard deviation
    # A step also reports these two, and does not read them.
    signal: Array  # (k, d), the loadings of factors whose variance over these rows is just 1
    fitted_share: Array  # (), of the noise variance, which the loadings have taken up


class Posterior(NamedTuple):
    """Of each row's `z`. The rows are the last axis of all k×k matrices."""

    factors: Array  # (k, n), the expected `z`
    whitener: Array  # (k, k, n), a lower triangle `M`: the covariance of `z` is `MᴴM`
    residuals: Array  # (n, d), and 0 where an entry is missing

    @property
    def variances(self) -> Array:
        """Of each factor, `(k, n)`."""
        return batch_last.fold(abs2, self.whitener)

    @property
    def covariance(self) -> Array:
        return _inverse_from(self.whitener)


def noise_of_columns(noise: Array, deviations: Array) -> Array:
    """The deviation of each column's noise: the model's, and the rounding of the column itself.

    Without the second, the rounding of a timestamp would pass for signal beside small columns.
    """
    return jnp.hypot(noise, noise_level(noise.dtype) * lax.stop_gradient(deviations))


def _product(a: Array, b: Array) -> Array:
    return batch_last.from_first(matmul(*batch_last.to_first((a, b))))


def _inverse_from(whitener: Array) -> Array:
    return _product(whitener.swapaxes(0, 1).conj(), whitener)


def _solve(whitener: Array, right: Array) -> Array:
    """`G⁻¹ right` for columns `(k, batch)`, given the `whitener` of each `G`."""
    white = batch_last.inner(whitener.swapaxes(0, 1), right[:, None])
    return batch_last.inner(whitener.conj(), white[:, None])


def _masked_sums(outer: Array, mask: Array) -> Array:
    """Sums of `(k, k, m)` under each column of `mask` `(m, batch)`."""
    return matmul(outer.reshape(-1, len(mask)), mask).reshape(*outer.shape[:2], -1)


def _sharpened(rough: Array, loadings: Array, seen: Array, prior: Array) -> Array:
    """A better whitener, from the Gram matrix of the loadings that the `rough` one has whitened.

    This is a pass of Cholesky QR. It squares only the ill-conditioning that is left.
    """

    def gram_of(tile: tuple[Array, Array, Array]) -> Array:
        rough, seen, prior = tile
        white = matmul(rough, loadings) * seen[:, None]
        return matmul(white, adjoint(white)) + matmul(rough * prior[:, None], adjoint(rough))

    rough = lax.stop_gradient(rough)  # the product below does not depend on it
    tile = max(_TILE_ENTRIES // loadings.size, 2)
    rows = batch_last.to_first(rough), seen, prior.T
    gram = batch_last.from_first(in_local_tiles(gram_of, rows, tile))
    return _product(whitener(gram), rough)


def infer(loadings: Array, y: Array, seen: Array, prior: Array) -> Posterior:
    """A small least-squares problem for each row, whose columns are in units of their noise.

    `seen` has a 1 for each entry of `y`. `prior` `(k, n)` is the precision of the factors.
    """
    identity = jnp.eye(len(loadings), dtype=seen.dtype)[..., None]
    gram = _masked_sums(loadings[:, None] * loadings.conj(), seen.T) + prior * identity
    rough = whitener(gram)

    # A row that lacks a large column can leave its factor to far smaller ones.
    condition = batch_last.diagonal(gram) * batch_last.fold(abs2, rough)
    # One pass is enough, unless the first factor has hardly a digit right.
    limits = jnp.array([resolution_level(seen.dtype), 2 * noise_level(seen.dtype)], seen.dtype)

    def sharpen(found: Array, limit: Array) -> tuple[Array, None]:
        is_needed = (4 * limit * condition > 1).any()
        return cond(is_needed, lambda: _sharpened(found, loadings, seen, prior), found), None

    found = scan(sharpen, rough, limits)[0]

    def refine(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        factors, residuals = state
        slope = matmul(loadings, adjoint(residuals)) - prior * factors.conj()
        factors = factors + _solve(found, slope).conj()
        return factors, (y - matmul(factors.T, loadings)) * seen

    factors, residuals = repeat(4, refine, (jnp.zeros_like(found[0]), y * seen))
    return Posterior(factors, found, residuals)


def _gram(rows: Array, shares: Array) -> Array:
    return matmul(rows.conj() * shares, rows.T)


def _cholesky(a: Array) -> Array:
    """The upper triangle `R` with `RᴴR = a`, with a derivative."""
    return jnp.triu(matmul(whitener(a[..., None])[..., 0], a))


def _regress(
    data: Incomplete, found: Posterior, w: Array, ridges: Array, center: bool
) -> tuple[Array, Array]:
    """The change of each column's loadings and mean, and how many parameters that is worth.

    It is a change, so that the regression's rounding does not shift the answer.
    """
    k, counted = len(w), data.seen * data.shares[:, None]
    regressors = jnp.pad(found.factors, ((0, int(center)), (0, 0)), constant_values=1)
    gram = _masked_sums(regressors.conj()[:, None] * regressors, counted)
    damping = _masked_sums(found.covariance, counted) + ridges
    slope = matmul(regressors.conj() * data.shares, found.residuals)
    slope = slope.at[:k].add(-batch_last.inner(damping.swapaxes(0, 1), w[:, None]))
    is_unseen = jnp.eye(len(gram), dtype=counted.dtype)[..., None] * (1 - data.seen.max(0))
    inverse_root = whitener(gram.at[:k, :k].add(damping) + is_unseen)
    parameters = (_inverse_from(inverse_root) * gram.conj()).real.sum((0, 1))
    return _solve(inverse_root, slope), parameters


def _noise_ratio(data: Incomplete, found: Posterior, prior: Array, fitted: Array) -> Array:
    """The next noise variance over this one: the residuals over their degrees of freedom."""
    entries = matmul(data.shares, data.seen).sum()
    leverage = matmul((1 - prior * found.variances).sum(0), data.shares)
    freedom = (entries - leverage) * (1 - fitted / entries)
    squares = matmul(data.shares, abs2(found.residuals)).sum()
    # This is MacKay's update. The damping keeps it stable where hardly any freedom is left.
    damping = 0.3 * (entries - freedom)
    return (squares + damping) / (freedom + damping)


def step(data: Incomplete, model: Factors, center: bool) -> Factors:
    k, present = len(model.loadings), data.seen.max(0)
    units = noise_of_columns(model.noise, data.deviations)
    w = model.loadings / units
    identity = jnp.eye(k, dtype=units.dtype)

    # The prior on the loadings. Their uncertainty, in turn, makes the factors' prior narrower.
    total_weight = data.prior_weights.sum()
    weights = divide(data.prior_weights, total_weight) / (abs2(data.deviations / units) + 1)
    uncertainty = weights.sum() / data.n_samples + (total_weight == 0)
    spread = whitener((_gram(w.conj(), weights) + uncertainty * identity)[..., None])[..., 0]
    precision = matmul(adjoint(spread), spread) * (total_weight / data.n_samples)
    prior = 1 + total_weight / data.n_samples

    y = (data.y - model.mean) / units
    found = infer(w, y, data.seen, jnp.broadcast_to(prior, (k, len(y))))
    change, parameters = _regress(data, found, w, precision[..., None] * weights, center)
    loadings, mean, z = (w + change[:k]) * units * present, model.mean, found.factors

    # The mean and covariance of `z` move into the model (Liu, Rubin and Wu, 1998), or else the
    # variances would creep. A triangular root adds nothing of a large row to a small one.
    if center:
        drift = matmul(z, data.shares)
        mean, z = mean + change[k] * units + matmul(drift, loadings), z - drift[:, None]
    covariance = _gram(z, data.shares) + matmul(found.covariance, data.shares)
    expansion = _cholesky(covariance + precision * (uncertainty / prior))

    # A column that is all but complete is overfitted just as `fit` would, which is no fault.
    fitted = (jnp.minimum(4 * data.prior_weights, 1) * parameters).sum() / data.n_samples
    noise = model.noise * jnp.sqrt(_noise_ratio(data, found, prior, fitted))
    return Factors(
        mean=mean,
        loadings=matmul(expansion, loadings),
        noise=jnp.maximum(noise, data.least_noise),
        signal=matmul(_cholesky(covariance), loadings),
        fitted_share=fitted / present.sum(),
    )


def _awake(data: Incomplete, model: Factors, least: Array) -> Factors:
    """With no row under `least`. They are made orthogonal, which parts small from large ones."""
    units = noise_of_columns(model.noise, data.deviations)
    w = model.loadings / units
    # The SVD of a wide matrix would form a d×d basis on a GPU. LAPACK can hang on inf.
    basis, triangle = linalg.qr(adjoint(jnp.where(jnp.isfinite(w), w, 0)))
    turn, sizes, axes = linalg.svd(adjoint(triangle))
    dormant = least * matmul(axes, adjoint(basis))
    w = jnp.where(sizes[:, None] < least, dormant, matmul(adjoint(turn), w))
    return model._replace(loadings=w * units)


def _movement(data: Incomplete, old: Factors, new: Factors) -> Array:
    """The largest change of any part as a share of that part, beyond the columns' rounding."""
    units = noise_of_columns(old.noise, data.deviations)
    rounding = noise_level(units.dtype) / 4 * data.deviations

    def moved(a: Array, b: Array) -> Array:
        return norms(jnp.maximum(abs(a - b) - rounding, 0) / units)

    sizes, changes = norms(old.loadings / units), moved(old.loadings, new.loadings)
    # A component that is dying out has settled once it is far under the noise.
    is_growing = norms(new.loadings / units) > sizes
    sizes = jnp.where(is_growing, sizes, jnp.maximum(sizes, 1))
    return jnp.stack(
        [
            divide(changes, sizes).max(),
            moved(old.mean, new.mean) / jnp.maximum(sizes.min(), 1),
            abs(noise_of_columns(new.noise, data.deviations) / units - 1).max(),
        ]
    ).max()


def first_guess(components: Array, deviation: Array) -> Factors:
    """All but the first component, which has this standard `deviation`, are dormant."""
    noise = jnp.where(deviation > 0, deviation / 2, 1)
    sizes = jnp.full(len(components), _DORMANT, noise.dtype).at[0].set(1) * noise
    loadings = sizes[:, None] * components
    return Factors(jnp.zeros_like(components[0]), loadings, noise, loadings, jnp.zeros_like(noise))


def iterate(
    data: Incomplete, start: Factors, tol: Array, max_steps: Array, center: bool
) -> tuple[Factors, Array, Array]:
    """The model, the steps that it took, and the movement of the last."""

    def advance(state: tuple[Factors, Array, Array]) -> tuple[Factors, Array, Array]:
        model, steps, movement = state
        # Dormant components fade as the rest settles, or they would keep it from settling.
        old = _awake(data, model, jnp.minimum(movement, _DORMANT))
        new = step(data, old, center)
        cooled = new._replace(noise=jnp.maximum(new.noise, _COOLING**0.5 * old.noise))
        return cooled, steps + 1, _movement(data, old, new)

    first = start, jnp.int32(0), jnp.full((), jnp.inf, data.seen.dtype)
    return while_loop(lambda state: (state[2] > tol) & (state[1] < max_steps), advance, first)
