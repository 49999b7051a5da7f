"""What users run: a new process with XLA's own flags, and no forced platform or threshold."""

import gc
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import jax
import numpy as np
import pytest
from scipy import sparse

import jaxpca
from benchmarks.first_call import memory_maps
from tests.reference import (
    assert_promise,
    assert_relative,
    axes,
    central,
    dataset,
    element,
    f32,
    normal,
    pca,
    with_spectrum,
)

pytestmark = pytest.mark.skipif(jax.default_backend() == "tpu", reason="One process holds a TPU.")


@pytest.fixture(scope="module")
def run():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, XLA_FLAGS=""):
            assert not pool.submit(os.getenv, "XLA_FLAGS").result()
        yield lambda function, *args, **options: pool.submit(function, *args, **options).result()


def on_the_device(fit, x, *args, **options):
    return fit(jax.device_put(x), *args, **options)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("shape", "k"), [((150, 4), 2), ((140_003, 33), 8), ((6001, 785), 20), ((130, 33_001), 16)]
)
def test_fits_with_and_without_deflation(run, shape, k):
    """Of a JAX array, the first compiles one round and the second the program that `jit` does."""
    for rank in min(shape) // 2, k - 1:
        x = with_spectrum(*shape, 1 / np.arange(1, rank + 1), offset=30)
        for model in run(jaxpca.fit, x, k), run(on_the_device, jaxpca.fit, x, k):
            assert_promise(model, x)
            assert np.count_nonzero(model.explained_variance) == min(k, rank)


@pytest.mark.sampled
@pytest.mark.parametrize("shape", [(30_001, 16, 3), (500, 40, 8), (5001, 64, 8)])
def test_untidy_batches(run, shape):
    x, (_, n, d) = normal(shape), shape
    x[1], x[2], x[3] = with_spectrum(n, d, [1]), x[2] * f32(np.logspace(4, -4, d)), x[3] + 1e5
    x[4], x[-1] = 0.1, x[-1] * 1e15
    model = run(on_the_device, jaxpca.fit_batch, x)
    for i in (0, 1, 2, 3, 4, -1):
        assert_promise(element(model, i), x[i])
    assert not model.explained_variance[1, 1:].any()
    np.testing.assert_allclose(model.explained_variance[2], pca(x[2])[0], rtol=1e-2)


def test_a_sparse_matrix_with_few_columns_in_use(run):
    rng = np.random.default_rng(0)
    columns, rows = rng.choice(5000, 8, False), rng.choice(6000, 1000, False)
    entries = f32(rng.integers(1, 5, 1000)), (rows, columns[np.arange(1000) % 8])
    x = sparse.csr_array(entries, shape=(6000, 5000))
    model = run(jaxpca.fit, x, 6, implementation="xla")
    assert model.info.converged
    np.testing.assert_allclose(model.explained_variance, pca(x[:, columns].toarray(), 6)[0], 1e-4)


@pytest.mark.sampled
@pytest.mark.parametrize(("shape", "solver"), [((48, 300, 130), "svd"), ((64, 20, 200), "auto")])
def test_one_nan_in_a_large_batch_is_seen(run, shape, solver):
    """XLA hands large arrays to a library, whose maximum drops NaN."""
    x = normal(shape)
    x[0, 0, 0] = np.nan
    models = run(on_the_device, jaxpca.fit_batch, x, 2, solver=solver, center=False)
    assert models.info.converged.tolist() == [False] + [True] * (len(x) - 1)


def test_mixed_units_in_a_stream(run):
    """A compiler that reordered sums would undo the compensated ones."""
    x = dataset("wine") + np.float32(1e4)
    model = run(jaxpca.fit_stream, x, chunk_rows=8, solver="eigh")
    assert_promise(model, x)
    np.testing.assert_allclose(model.explained_variance, pca(x)[0], rtol=1e-2)


def along_long_rows(directions, scores, k, solver):
    x = jax.device_put(f32(scores @ directions))
    model = jax.jit(lambda x: jaxpca.fit(x, k, solver=solver))(x)
    reports = [jax.jit(jaxpca.verify)(a, x) for a in (model, f32(directions[:k]))]
    return model, jax.jit(jaxpca.transform)(model, x), reports


@pytest.mark.parametrize(("d", "k", "solver"), [(400_003, 2, "auto"), (60_001, 1, "ascent")])
def test_long_rows(run, d, k, solver):
    """Equal terms are the worst case for a sum, as their errors do not cancel."""
    patterns = np.c_[np.ones(d), np.resize([1, -1], d), normal(d)]
    directions, scores = np.linalg.qr(patterns)[0].T, axes(3, 2, 1)
    model, found, reports = run(along_long_rows, directions, scores, k, solver)
    assert_promise(model, f32(scores @ directions))
    np.testing.assert_allclose(abs(found), abs(scores[:, :k]), atol=3e-5)
    assert all(report.certified and report.orthonormality < 1e-5 for report in reports)


def of_a_long_operator(d):
    first = np.full(d, d**-0.5, np.float32)
    second = first * np.resize(f32([1, -1]), d)

    def multiply(v):
        return 47 * first * (first * v).sum() + 30 * second * (second * v).sum()

    return jax.jit(lambda like: jaxpca.eigenpairs(multiply, 2, like=like))(first)


def test_a_long_operator(run):
    found = run(of_a_long_operator, 300_000)
    assert found.info.converged
    np.testing.assert_allclose(found.values, [47, 30], rtol=1e-5)


def gradient(x):
    return jax.grad(lambda x: (jaxpca.fit(x, 4).components ** 3).sum())(x)


def test_a_gradient(run):
    x, direction = with_spectrum(256, 32), normal((256, 32), float)
    expected = central(lambda s: (pca(x + s * direction, 4)[1] ** 3).sum())
    assert_relative((run(gradient, x) * direction).sum(), expected, 1e-3)


def maps_of_a_fit(fit):
    jax.clear_caches()
    gc.collect()
    x, before = jax.numpy.asarray(normal((1000, 32))), memory_maps()
    jax.block_until_ready(fit(x, 4))
    return memory_maps() - before


def least_maps():
    """The least of three, as the first compilations also start threads."""
    fit = jax.jit(jaxpca.fit, static_argnums=1)
    return min(maps_of_a_fit(fit) for _ in range(3))


@pytest.mark.skipif(
    sys.platform != "linux" or jax.default_backend() != "cpu", reason="It reads /proc."
)
def test_a_small_fit_holds_few_memory_maps(run):
    assert 0 < run(least_maps) <= 200
