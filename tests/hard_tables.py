"""Seeded tables that have fooled a PCA, and their variances by a float64 Jacobi SVD."""

import numpy as np
from scipy.linalg import lapack

from tests.reference import centred, f32, normal


def hard_table(rng, n, d, density):
    """With some of: low rank, a dominant direction, mixed units, timestamps, copies and totals."""
    x = rng.normal(size=(n, d)) / np.arange(1, d + 1) ** rng.choice([0.25, 1])
    x *= rng.random((n, d)) < density
    if rng.random() < 0.2:
        x[:, rng.integers(2, 9) :] = 0
    if density == 1 and rng.random() < 0.5:
        x = x @ np.linalg.qr(rng.normal(size=(d, d)))[0]
    if density == 1 and rng.random() < 0.3:
        x += np.outer(rng.normal(size=n), rng.normal(size=d)) * 10 ** rng.uniform(1, 3.5)
    if rng.random() < 0.3:
        x *= 10 ** rng.uniform(-3, 3, d)
    for _ in range(rng.integers(4)):
        x[:, rng.integers(d)] = (rng.normal(size=n) + rng.choice([0, 50])) * 10 ** rng.uniform(1, 7)
    x = f32(x)
    for _ in range(rng.integers(3)):
        (a, b), target = np.argsort(-x.std(0))[rng.integers(4, size=2)], rng.integers(d)
        near_copy = x[:, a] + x[:, a].std() * 10 ** rng.uniform(-4, -2) * rng.normal(size=n)
        x[:, target] = [x[:, a], x[:, a] + x[:, b], near_copy][rng.integers(3)]
    return x


def with_an_exact_total(rng, x):
    """With whole numbers of very different sizes in three columns, and their sum in a fourth."""
    sizes = 10 ** np.r_[rng.uniform(3, 6.2, 2), rng.uniform(0, 3)]
    parts = np.round(abs(rng.normal(size=(len(x), 3))) * sizes) * (x[:, :3] != 0)
    x = x.copy()
    x[:, rng.choice(x.shape[1], 4, replace=False)] = np.c_[parts, parts.sum(1)]
    return x


def pay_roll(seed):
    """Three parts, their exact total, and five small columns."""
    rng, n = np.random.default_rng(seed), 100
    parts = np.round(abs(rng.normal(size=(n, 3))) * [1e6, 1e6, 20])
    age, flags = rng.integers(20, 65, n), rng.integers(0, 2, (n, 2))
    rate, grade = rng.normal(0.05, 0.01, n), rng.normal(3, 0.3, n)
    return f32(np.c_[parts, parts.sum(1), age, flags, rate, grade])


def beside_dependent_columns():
    """Small columns beside a timestamp twice, start and end times, and incomes with their total."""
    rng = np.random.default_rng(0)
    twice, started, incomes = (normal((2048, 12), seed=seed) for seed in range(3))
    twice[:, 0] = twice[:, 1] = started[:, 0] = 1.7e9 + rng.uniform(0, 3e7, 2048)
    started[:, 1] = started[:, 0] + rng.exponential(3600, 2048)
    incomes /= 10
    incomes[:, :2] = rng.lognormal([11, 10], 1, (2048, 2)).round()
    incomes[:, 2] = incomes[:, 0] + incomes[:, 1]
    return twice, started, incomes


def exact_pairs(x, weights=None):
    """The variances, that of the columns which each component mixes, and the components."""
    y = centred(x, weights)[0]
    wide = len(y) < y.shape[1]
    singular, left, right, scaling, *_ = lapack.dgejsv(y.T if wide else y, joba=2, jobp=1)
    components = left if wide else right
    return (singular * scaling[0] / scaling[1]) ** 2, (y**2).sum(0) @ components**2, components.T


def exact_spectrum(x, weights):
    return exact_pairs(x, weights)[:2]


def assert_no_variance_is_lost(variances, exact, mixed):
    variances = np.asarray(variances, float)
    exact, mixed = exact[: len(variances)], mixed[: len(variances)]
    is_promised = exact >= 1e-8 * mixed
    # The rounding of a large column is a variance too. Left out, it moves the later ones up.
    keeps_its_place = np.logical_and.accumulate(is_promised)
    np.testing.assert_allclose(variances[keeps_its_place], exact[keeps_its_place], rtol=1e-2)
    for value in exact[is_promised & (exact > 0)]:
        assert abs(variances / value - 1).min() < 1e-2, (value, variances)
