"""First and second derivatives in float32 on hard tables, against differences in float64."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpca
from tests.hard_tables import exact_pairs, hard_table
from tests.plans import MATRIX_FREE, tuned
from tests.reference import dataset, f32, normal, wide_dtype

SEEDS = int(os.environ.get("JAXPCA_SEEDS", 60))


def loss_of(variances, components, xp):
    mix = normal(components.shape, seed=1)
    return xp.log(variances).sum() + ((components * mix).sum(1) ** 2).sum()


def derivatives_by(solver, k):
    def loss(x):
        model = jaxpca.fit(x, k, solver=solver)
        return loss_of(model.explained_variance, model.components, jnp)

    return jax.jit(lambda x, change: jax.jvp(jax.grad(loss), (x,), (change,)))


def errors(derivatives, x, change, k, step=1e-3):
    """Of the slope and the curvature along `change`, as shares of the terms that they sum."""

    def exact(t):
        variances, _, components = exact_pairs(wide_dtype(x) + t * wide_dtype(change))
        return loss_of(variances[:k], components[:k], np)

    behind, here, ahead = exact(-step), exact(0), exact(step)
    expected = (ahead - behind) / (2 * step), (ahead - 2 * here + behind) / step**2
    terms = [wide_dtype(a) * change for a in derivatives(x, change)]
    pairs = zip(terms, expected, strict=True)
    return [abs(a.sum() - b) / max(abs(b), np.linalg.norm(a)) for a, b in pairs]


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("solver", "n", "d", "k", "thresholds"),
    [
        ("auto", 100, 12, 5, {}),
        ("auto", 20, 60, 5, {}),
        ("auto", 150, 120, 5, MATRIX_FREE),
        ("svd", 100, 12, 5, {}),
        ("jacobi", 100, 8, 4, {}),
        ("topk", 150, 60, 4, {}),
        ("ascent", 100, 12, 4, {}),
    ],
)
def test_hard_tables(solver, n, d, k, thresholds):
    found = {}
    with tuned(**thresholds):
        derivatives = derivatives_by(solver, k)
        for seed in range(SEEDS):
            x = hard_table(np.random.default_rng([seed, n, d]), n, d, 1)
            variances, mixed, _ = exact_pairs(x)
            # Near a tie there is no derivative. Where large columns cancel, rounding them moves it.
            is_near_a_tie = (variances[1 : k + 1] >= 0.97 * variances[:k]).any()
            is_sensitive = (
                variances[:k] < 1e-4 * np.maximum.accumulate(mixed[::-1])[::-1][:k]
            ).any()
            if not (is_near_a_tie or is_sensitive):
                change = f32(
                    normal(x.shape, float, seed) * np.minimum(x.std(0), variances[k - 1] ** 0.5)
                )
                found[seed] = errors(derivatives, x, change, k)
    assert len(found) >= SEEDS // 4
    assert not {seed: pair for seed, pair in found.items() if pair[0] > 1e-3 or pair[1] > 3e-3}


@pytest.mark.sampled
@pytest.mark.parametrize(("solver", "n", "d", "k"), [("auto", 100, 12, 5), ("topk", 150, 60, 4)])
def test_a_column_of_any_size_that_changes_by_as_much(solver, n, d, k):
    derivatives = derivatives_by(solver, k)
    x = dataset("wine")[:n, :d].copy() if d == 12 else normal((n, d)) / f32(np.arange(1, d + 1))
    for size in 10.0 ** np.arange(1, 10):
        x[:, 0] = size * normal(n, seed=2)
        assert max(errors(derivatives, x, f32(normal(x.shape, seed=3) * x.std(0)), k)) < 1e-3
