"""Seeded hard data against NumPy in float64: values and gradients, by every kind of plan.

Set JAXPCA_SEEDS for a longer hunt, which also takes in more plans.
"""

import contextlib
import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpca
from tests.plans import fit_in_a_batch, force_platform, in_small_blocks, tuned
from tests.reference import (
    assert_promise_or_underflow,
    assert_relative,
    centred,
    f32,
    normal,
    wide_dtype,
    with_spectrum,
)

SEEDS = int(os.environ.get("JAXPCA_SEEDS", 60))
EPS = np.finfo(np.float32).eps


def draw(seed, n, d):
    """Data and weights with several of the features that have fooled a PCA."""
    rng = np.random.default_rng(seed)
    rank = min(n - 1, d) if rng.random() < 0.75 else rng.integers(1, min(n, d))
    spectrum = np.sort(10 ** rng.uniform(-rng.choice([1, 3, 4.5]), 0, rank))[::-1]
    units = [
        np.ones(d),
        10 ** rng.uniform(0, 6, d),
        np.where(rng.random(d) < 2 / d, 10 ** rng.uniform(1, 6), 1),
    ]
    x = with_spectrum(n, d, spectrum, float, seed, offset=0) * units[rng.integers(3)]
    weights = [
        np.ones(n),
        rng.random(n) < 0.8,
        rng.exponential(size=n),
        np.exp(8 * rng.normal(size=n)),
    ]
    weights = weights[rng.integers(4)] * np.ones(n)
    weights = f32(weights * n / weights.sum())
    if rng.random() < 0.25:  # a few spikes on a tiny or zero background
        background = rng.choice([0, 1e-30, 1e-20, 1e-12]) * rng.choice(
            [1, -1], (n, d) if seed % 2 else ()
        )
        x = np.where(rng.random((n, 1)) < 2 * d / n, x / abs(x).max(), background)
        x[weights.argmax(), 0] = 1
    elif rank > 1:  # a near tie at any depth, along the axes that the data has
        y, mean, _ = centred(x, weights)
        _, singular, axes = np.linalg.svd(y, full_matrices=False)
        i = rng.integers(min(rank, np.count_nonzero(singular > 1e-9 * singular[0]), 6) - 1 or 1)
        stretch = singular[i] / singular[i + 1] * (1 - 10 ** rng.uniform(-4, -1))
        x = x + min(stretch - 1, 1e3) * np.outer((x - mean) @ axes[i + 1], axes[i + 1])
        x = x + rng.choice([0, 3, 1e3]) * x.std(0) * (rank == min(n - 1, d))
    top = np.linalg.norm(centred(x, weights)[0], 2)
    return f32(x / top * rng.choice([1, 1, 1, 1e-8, 1e14, 1e-15])), weights


class Exact:
    """The float64 answer, and what float32 can be asked to know of it."""

    def __init__(self, x, weights, k):
        self.y, self.mean, _ = centred(x, weights)
        n, d = self.y.shape
        own = (self.y**2).sum(0)
        order = np.argsort(-own)
        _, singular, axes = np.linalg.svd(self.y[:, order], full_matrices=n < d)
        self.values, self.axes = (
            np.pad(singular**2, (0, d - len(singular))),
            axes[:, np.argsort(order)],
        )
        self.promised = n > d and own.all() and np.linalg.cond(self.y / np.sqrt(own)) ** 2 <= 1e5
        # The variances that cancel in each component: its columns', or for wide data the largest.
        natural = self.axes**2 @ own if x.shape[0] > d else np.sqrt(self.values * self.values[0])
        blur = EPS * np.maximum(natural, self.values)
        gaps = abs(self.values[:k, None] - self.values) + np.diag(np.full(d, np.inf))[:k]
        self.resolved = (gaps > 4000 * np.sqrt(blur[:k, None] * blur)).all()
        felt = self.values > self.values[k - 1] / 1000
        self.resolved &= (self.values > 4000 * blur)[felt].all() and self.values[k - 1] > 1e-25

    def gradient(self, x, weights, mix, turns=None):
        """Of `loss`, by first-order perturbation of the eigenpairs."""
        k, v, values = len(mix), self.axes, self.values
        gaps = values[:k, None] - values + np.diag(np.full(len(v), np.inf))[:k]
        turns = (mix * v[:k]).sum(1, keepdims=True) * (mix @ v.T) if turns is None else turns
        slopes = 2 * turns / gaps
        slopes[:, :k] += np.diag(1 / values[:k])
        scores = (x - self.mean) @ v.T * (weights / (weights.sum(dtype=float) - 1))[:, None]
        return scores[:, :k] @ slopes @ v + scores @ slopes.T @ v[:k]


def assert_values(model, x, weights, exact):
    assert_promise_or_underflow(model, x, weights=weights)
    if exact.promised:
        expected = exact.values[: len(model.components)]
        sound = expected > 1e-36
        values = wide_dtype(model.explained_variance)[sound]
        np.testing.assert_allclose(values, expected[sound], rtol=1e-2)
        white = exact.y @ model.components[sound].T / np.sqrt(values)
        np.testing.assert_allclose(white.T @ white, np.eye(len(values)), atol=1e-2)


def loss(model, mix):
    return ((model.components * mix).sum(1) ** 2).sum() + jnp.log(model.explained_variance).sum()


def by_moments(x, k, weights):
    def step(moments, part):
        return jaxpca.update_moments(moments, part[0], weights=part[1]), None

    parts = x.reshape(2, -1, x.shape[1]), weights.reshape(2, -1)
    return jaxpca.fit_moments(jax.lax.scan(step, jaxpca.init_moments(x.shape[1]), parts)[0], k)


WAYS = {"batch": fit_in_a_batch, "moments": by_moments}
QUICK = [
    ("auto", 300, 20, "unblocked"),
    ("auto", 300, 20, "large"),
    ("batch", 40, 6, "large"),
    ("auto", 30, 200, "unblocked"),
]
LONG = [
    (way, n, d, size)
    for way in ("auto", "svd", "jacobi", "topk", "batch", "moments")
    for n, d in ((16, 3), (300, 20), (2000, 70), (30, 200))
    for size in ("unblocked", "large", "gpu", "tpu")
    if not (way == "jacobi" and 20 < d < n)  # slow
    and not (d > n and way == "moments")  # see the limits
]


@pytest.mark.sampled
@pytest.mark.parametrize(("way", "n", "d", "size"), LONG if "JAXPCA_SEEDS" in os.environ else QUICK)
def test_values_and_gradients(way, n, d, size):
    fit = WAYS.get(way) or functools.partial(jaxpca.fit, solver=way)
    k, checked = min(4, d - 1), 0
    mix = normal((k, d))

    def objective(x, weights):
        model = fit(x, k, weights=weights)
        return loss(model, mix), model

    run = jax.jit(jax.grad(objective, has_aux=True))
    platform = size if size in ("gpu", "tpu") else None
    with force_platform(platform), tuned(**{} if size == "unblocked" else {"unblocked_bytes": 0}):
        for seed in range(SEEDS):
            print("seed", seed)  # shown if it fails
            x, weights = draw(seed, n, d)
            exact, (gradient, model) = Exact(x, weights, k), jax.device_get(run(x, weights))
            assert_values(model, x, weights, exact)
            if exact.resolved:
                # A loss that happens not to feel a turn has the error of one that does.
                typical = np.linalg.norm(exact.gradient(x, weights, mix, np.tri(d, k).T))
                assert_relative(gradient, exact.gradient(x, weights, mix), 5e-3, 5e-3 * typical)
                checked += 1
    assert checked > SEEDS / 4


@pytest.mark.sampled
@pytest.mark.parametrize(("n", "d", "cut"), [(300, 20, False), (700, 40, True), (25, 200, False)])
def test_values_from_numpy(n, d, cut):
    """With any number of rows and of components."""
    with in_small_blocks() if cut else contextlib.nullcontext():
        for seed in range(SEEDS):
            print("seed", seed)
            (x, weights), k = draw(seed, n + seed % 7, d), 1 + seed % 15
            given = None if (weights == 1).all() else weights
            model = jax.device_get(jaxpca.fit(x, k, weights=given))
            exact = Exact(x, weights, k)
            assert_values(model, x, weights, exact)
