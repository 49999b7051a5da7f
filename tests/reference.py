"""NumPy in float64, central differences, and the data that the tests share."""

import contextlib
import dataclasses
import functools
import threading
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from scipy.linalg import lapack
from sklearn import datasets

ROOT = Path(__file__).parents[1]
SOLVERS = ["auto", "eigh", "svd", "jacobi", "topk", "ascent"]
DATASETS = ["iris", "wine", "breast_cancer", "digits"]


def axes(*sizes):
    """The rows ±sizes[i] along each axis."""
    d = np.diag(np.array(sizes, float))
    return np.vstack([d, -d])


def f32(a):
    return np.asarray(a, np.float32)


def wide_dtype(a):
    a = np.asarray(a)
    return a.astype(np.result_type(a.dtype, np.float64))


def precision_for(dtype):
    return jax.enable_x64(True) if np.finfo(dtype).bits == 64 else contextlib.nullcontext()


@functools.cache
def dataset(name):
    return f32(getattr(datasets, f"load_{name}")().data)


def normal(shape, dtype=np.float32, seed=0):
    rng = np.random.default_rng(seed)
    a = rng.normal(size=shape)
    return (a + 1j * rng.normal(size=shape) if np.dtype(dtype).kind == "c" else a).astype(dtype)


def with_spectrum(n, d, variances=None, dtype=np.float32, seed=0, offset=0.5):
    """Data whose sample variances are exactly these, by default 1/i, along random axes."""
    variances = 1 / np.arange(1, min(n - 1, d) + 1) if variances is None else np.asarray(variances)
    wide = np.result_type(dtype, np.float64)
    scores = normal((n, len(variances)), wide, seed)
    scores = np.linalg.qr(scores - scores.mean(0))[0] * np.sqrt((n - 1) * variances)
    return (
        scores @ np.linalg.qr(normal((d, len(variances)), wide, seed + 1))[0].T + offset
    ).astype(dtype)


def with_eigenvalues(values, dtype=np.float32, seed=0):
    """Hermitian matrices with the spectra `(..., d)`, along random axes."""
    values = np.asarray(values, float)
    shape = (*values.shape, values.shape[-1])
    turns = np.linalg.qr(normal(shape, np.result_type(dtype, float), seed))[0]
    return (turns * values[..., None, :] @ turns.mT.conj()).astype(dtype)


def awkward(shape, dtype=np.float32):
    """Offset data with a constant column, and weights whose zeros hide NaN."""
    rng = np.random.default_rng(1)
    x = normal(shape, dtype) * f32(np.linspace(3, 0.5, shape[-1]) ** 2) + 100
    x[..., 1] = 0.1
    weights = f32(rng.uniform(0.5, 3, shape[:-1]) * (rng.random(shape[:-1]) < 0.8))
    weights[..., 0], weights[..., 1:4] = 0, 1
    x[weights == 0] = np.nan
    return x, weights


def in_mixed_units(seed, n, d):
    """Columns over up to 12 orders of magnitude, whose correlations are within the promise.

    Their sizes are spread out or in three clusters, and their variances are often tied.
    """
    rng = np.random.default_rng(seed)
    while True:
        depth, span = rng.uniform(0, 5.3), rng.choice([1, 3, 6])
        exponents = np.linspace(0, 1, d), np.arange(d) > 0, np.arange(d) == 0, rng.random(d)
        x = with_spectrum(n, d, 10 ** (-depth * exponents[seed % 4]), float, seed, seed % 5)
        x = f32(
            x * 10.0 ** (span * (rng.uniform(-1, 1, d) if seed % 3 else rng.integers(-1, 2, d)))
        )
        if np.linalg.cond(np.corrcoef(wide_dtype(x).T)) <= 1e5:
            return x


def graded_pca(x):
    """Of tall real data by LAPACK's Jacobi SVD, which is accurate in any units."""
    singular, _, columns, scaling, *_ = lapack.dgejsv(centred(x)[0], joba=0)
    return (singular * scaling[0] / scaling[1]) ** 2, columns.T


def centred(x, weights=None, center=True, scale=False, ddof=1):
    """Rows `y` with `C = y.T @ y.conj()`, the mean and the scale."""
    x = wide_dtype(x)
    w = np.ones(len(x)) if weights is None else np.asarray(weights, float)
    x, w = x[w != 0], w[w != 0]
    mean = x[0] + w @ (x - x[0]) / w.sum() if center else np.zeros_like(x[0])
    y = x - mean
    y = (y - w @ y / w.sum() if center else y) * np.sqrt(w / (w.sum() - ddof))[:, None]
    std = np.linalg.norm(y, axis=0) if scale else np.ones(x.shape[1])
    std = np.where(std > 0, std, 1)
    return y / std, mean, std


def pca(x, k=None, **options):
    """Variances and components under the sign convention, by SVD."""
    _, singular, rows = np.linalg.svd(centred(x, **options)[0], full_matrices=False)
    pivots = rows[np.arange(len(rows)), abs(rows).argmax(1)]
    return (singular**2)[:k], (rows * (abs(pivots) / pivots)[:, None])[:k]


def assert_promise(model, x, **options):
    """The accuracy promise, which for float64 is as many roundings as for float32."""
    y, mean, scale = centred(x, **options)
    v, values = wide_dtype(model.components), wide_dtype(model.explained_variance)
    tol = 1e-5 * np.finfo(model.components.dtype).eps / np.finfo(np.float32).eps
    exact = np.pad(np.linalg.svd(y, compute_uv=False) ** 2, (0, len(v)))
    top = exact[0]
    assert model.info.converged
    assert (np.diff(values) <= 0).all() and (values >= 0).all()
    assert abs(values - exact[: len(v)]).max() <= tol * top
    assert abs(v @ v.conj().T - np.eye(len(v))).max() <= tol
    assert np.linalg.norm(v @ y.conj().T @ y - values[:, None] * v, axis=1).max() <= 2 * tol * top
    assert model.info.residual <= 2 * tol
    np.testing.assert_allclose(model.total_variance, exact.sum(), rtol=tol)
    np.testing.assert_allclose(
        model.explained_variance_ratio, exact[: len(v)] / (exact.sum() or 1), atol=2 * tol
    )
    np.testing.assert_allclose(model.scale, scale, rtol=tol)
    spread = np.linalg.norm(y, axis=0) * scale
    assert (abs(model.mean - mean) <= tol * (spread + abs(mean) / 10)).all()


def assert_promise_or_underflow(model, x, **options):
    """It need not have converged if float32 cannot hold a variance, alone or beside the largest."""
    exact = pca(x, len(model.components), **options)[0]
    variances = (abs(centred(x, **options)[0]) ** 2).sum(0)
    least = min(exact[-1], np.sort(variances)[-len(exact)])
    if least < np.finfo(np.float32).tiny * max(1, 2**10 * exact[0]):
        model = dataclasses.replace(model, info=dataclasses.replace(model.info, converged=True))
    assert_promise(model, x, **options)


def assert_eigenpairs(found, a, which="largest", by_entries=False):
    """The promise of `eigenpairs`, for a whole batch."""
    a, values, v = wide_dtype(a), wide_dtype(found.values), wide_dtype(found.vectors)
    a, k = (a + a.mT.conj()) / 2, values.shape[-1]
    merit = {"largest": np.positive, "smallest": np.negative, "magnitude": abs}[which]
    exact = -np.sort(-merit(np.linalg.eigvalsh(a)))
    tol = 1e-5 * np.finfo(found.values.dtype).eps / np.finfo(np.float32).eps
    top = abs(exact).max(-1, keepdims=True)
    residuals = np.linalg.norm(v @ a.mT - values[..., None] * v, axis=-1)
    assert np.all(found.info.converged)
    assert (np.diff(merit(values)) <= 0).all()
    assert (abs(merit(values) - exact[..., :k]) <= tol * top).all()
    mixed = (abs(v) @ abs(a) * abs(v)).sum(-1) if by_entries else top
    assert (abs(merit(values) - exact[..., :k]) <= 1e-5 * mixed + 1e-14 * top).all()
    assert (residuals <= 2 * tol * top).all()
    assert (residuals <= (np.asarray(found.info.residual)[..., None] + tol / 10) * top).all()
    assert abs(v @ v.mT.conj() - np.eye(k)).max() <= tol
    assert_signs(np.reshape(found.vectors, (-1, a.shape[-1]))[:200])


def assert_signs(components):
    for row in np.asarray(components):
        pivot = row[np.argmax(abs(row) >= abs(row).max() * (1 - 512 * np.finfo(row.dtype).eps))]
        assert pivot.real > 0 and pivot.imag == 0


def element(tree, index):
    return jax.tree.map(lambda a: np.asarray(a)[index], tree)


def angles(a, b):
    """Between the lines along corresponding rows, accurately even when tiny."""
    a, b = (wide_dtype(v) / np.linalg.norm(wide_dtype(v), axis=-1, keepdims=True) for v in (a, b))
    along = (a * b.conj()).sum(-1, keepdims=True)
    return np.arctan2(np.linalg.norm(a - along * b, axis=-1), abs(along[..., 0]))


def central(function, step=1e-5):
    """The derivative at 0 of a function of one number, for every array that it returns."""
    ahead, behind = function(step), function(-step)
    return jax.tree.map(lambda a, b: (np.asarray(a) - np.asarray(b)) / (2 * step), ahead, behind)


def assert_relative(actual, expected, rtol, floor=0):
    actual, expected = wide_dtype(actual), wide_dtype(expected)
    assert actual.shape == expected.shape
    assert np.linalg.norm(actual - expected) <= rtol * np.linalg.norm(expected) + floor


@contextlib.contextmanager
def compilations():
    """A list that gains an entry whenever XLA compiles."""
    events = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@contextlib.contextmanager
def new_threads():
    """The threads that Python starts meanwhile."""
    started = set()
    threading.setprofile(lambda *_: started.add(threading.get_ident()))
    try:
        yield started
    finally:
        threading.setprofile(None)


@contextlib.contextmanager
def arrays_sent():
    """What `jax.device_put` is given meanwhile."""
    sent, put = [], jax.device_put

    def noting(tree, *args, **options):
        sent.extend(jax.tree.leaves(tree))
        return put(tree, *args, **options)

    with mock.patch.object(jax, "device_put", noting):
        yield sent


def lowered(function, *args, platform=None):
    traced = jax.jit(function).trace(*args)
    return traced.lower(lowering_platforms=platform and (platform,)).as_text()
