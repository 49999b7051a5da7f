"""Data whose sampled rows mislead, and columns that hardly vary."""

import jax
import numpy as np
import pytest

import jaxpca
from tests.hard_tables import hard_table
from tests.plans import fit_in_a_batch, tuned
from tests.reference import (
    assert_promise_or_underflow,
    assert_relative,
    centred,
    f32,
    normal,
    pca,
)


def misleading(n, d):
    """A few spikes on a background, then narrow peaks and sharp softmax rows."""
    for background, spike in (1e-20, 1), (0, 1e-15), (1e-37, 1e15), (1e-30, 1e-15), (3, 1):
        x = np.full((n, d), background, float)
        x[1 : d + 1] += spike * np.diag(np.logspace(0, -5, d))
        yield f32(x)
    yield f32(np.exp(-((np.arange(n)[:, None] - np.arange(d) - 1) ** 2.0) * 3))
    logits = 60 * np.eye(d)[np.minimum(np.arange(n), d - 1)] + normal((n, d), float)
    yield f32(np.exp(logits) / np.exp(logits).sum(1, keepdims=True))


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("fit", "n", "d", "options"),
    [
        (jaxpca.fit, 10_000, 8, {}),
        (jaxpca.fit, 100_000, 3, {"center": False}),
        (fit_in_a_batch, 16, 3, {}),
        (fit_in_a_batch, 200, 8, {}),
        (jaxpca.fit_stream, 10_000, 8, {}),
    ],
)
def test_no_sample_spoils_a_fit(fit, n, d, options):
    with tuned(unblocked_bytes=0):
        for x in misleading(n, d):
            assert_promise_or_underflow(fit(x, 2, **options), x, **options)


@pytest.mark.parametrize("unblocked_bytes", [0, 2**30])
def test_no_sample_spoils_a_covariance(unblocked_bytes):
    with tuned(unblocked_bytes=unblocked_bytes):
        for x in misleading(10_000, 8):
            y = centred(x)[0]
            assert_relative(jaxpca.covariance(x), y.T @ y, 1e-5, floor=1e-37)  # entries underflow


@pytest.mark.sampled
@pytest.mark.parametrize(
    "fit", [jaxpca.fit, jaxpca.fit_stream, fit_in_a_batch], ids=["fit", "stream", "batch"]
)
def test_a_column_that_varies_by_rounding_alone_is_constant(x64, fit):
    model = fit(np.array([[1, 0.3], [2, 0.1 + 0.2], [3, 0.1 + 0.2], [4, 0.3]]), 2, scale=True)
    np.testing.assert_allclose(model.explained_variance, [1, 0], rtol=1e-12)
    assert model.scale[1] == 1


def test_a_column_that_spreads_over_100_roundings_varies():
    """Evenly, or in one row, which leaves a standard deviation of under two roundings."""
    x, steps = normal((4000, 3)) * 2, np.arange(4000)
    x[:, 2] = 1e6 + steps % 2 / 16
    for x[:, 1] in 1e6 + steps % 101 / 16, 1e6 + (steps == 7) * 100 / 16:
        model = jaxpca.fit(x, scale=True)
        np.testing.assert_allclose(model.explained_variance[:2], pca(x[:, :2], scale=True)[0], 1e-5)
        assert model.explained_variance[2] == 0 and jaxpca.verify(model, x).ok
    slope = jax.grad(lambda x: jaxpca.fit(x, 1, scale=True).explained_variance[0])(x)
    assert slope[:, 0].any() and not slope[:, 2].any()


def test_many_small_columns_count_beside_a_large_one():
    rng = np.random.default_rng([9, 900])
    _, x = (hard_table(rng, n, 900, 1) for n in (500, 700))  # one variance is 3e7 times the rest
    total = jax.jit(lambda x: jaxpca.fit(x, 1).total_variance)(x)
    np.testing.assert_allclose(total, x.var(0, ddof=1, dtype=float).sum(), rtol=2e-6)
