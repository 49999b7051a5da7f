"""Streams in a small state: the bound, what is exact, and all that `Moments` can do."""

import dataclasses
import functools
import os
import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from jax import P
from scipy import sparse

import jaxpca
from tests.reference import (
    angles,
    assert_promise,
    assert_relative,
    central,
    centred,
    f32,
    normal,
    pca,
    with_spectrum,
)

# Nearly all tests share these sizes, and so their programs.
N, D, RANK, CHUNK = 192, 40, 8, 16
X = with_spectrum(N, D)
LOW = with_spectrum(N, D, [9, 5, 2, 1, 0.5])


def sketch_of(x, dtype=None):
    sketch = jaxpca.init_moments(x.shape[1], rank=RANK, dtype=dtype)
    for start in range(0, len(x), CHUNK):
        sketch = jaxpca.update_moments(sketch, x[start : start + CHUNK])
    return sketch


def assert_bound(model, x, **options):
    """Both ways and for the whole matrix. Rounding may add a little of each variance itself."""
    y, mean, _ = centred(x, **options)
    exact = np.linalg.svd(y, compute_uv=False) ** 2
    values, v = np.asarray(model.explained_variance, float), np.asarray(model.components)
    bound, wanted = float(model.info.residual) * values[0], exact[: len(values)]
    assert model.info.converged
    assert (values <= wanted * (1 + 1e-4)).all()
    assert (wanted - values <= bound + 1e-4 * wanted).all()
    assert np.linalg.norm(v @ y.conj().T @ y - values[:, None] * v, axis=1).max() <= (
        bound + 2e-5 * exact[0]
    )
    np.testing.assert_allclose(model.total_variance, exact.sum(), rtol=1e-5)
    assert (abs(model.mean - mean) <= 1e-5 * np.linalg.norm(y, axis=0) + 2e-7 * abs(mean)).all()


HARD = {
    "tidy": lambda x, rng: x,
    "far from the origin": lambda x, rng: x + 1e4 * rng.normal(size=D),
    "drifting": lambda x, rng: x + np.linspace(0, 30, N)[:, None] * rng.normal(size=D),
    "sorted by a score": lambda x, rng: x[np.argsort(x @ pca(x)[1][0])],
    "sorted by length": lambda x, rng: x * np.geomspace(*rng.permutation([0.1, 10]), N)[:, None],
    "a dominant column": lambda x, rng: x * np.r_[10 ** rng.uniform(2, 9), np.ones(D - 1)],
    "tiny": lambda x, rng: x * 1e-15,
    "huge": lambda x, rng: x * 1e15,
}


def shuffled_stream(seed, kind):
    """A model of chunks that were added, decayed and merged at random, its rows and weights."""
    rng = np.random.default_rng(seed)
    spectrum = np.arange(1, D + 1.0) ** -rng.uniform(0, 3)
    x = f32(HARD[kind](with_spectrum(N, D, spectrum, float, seed), rng))
    weights = rng.uniform(0.1, 3, N) * (rng.random(N) < 0.9)
    parts = [(jaxpca.init_moments(D, rank=RANK), [])] * rng.integers(1, 5)
    start = 0
    while start < N:
        rows = slice(start, start := start + rng.choice([0, 1, 1, 5, CHUNK]))
        sketch, seen = parts.pop(rng.integers(len(parts)))
        decay = rng.choice([1, 1, rng.uniform(0.7, 1)])
        weights[seen] *= decay
        sketch = jaxpca.update_moments(sketch, x[rows], weights=f32(weights[rows]), decay=decay)
        parts.append((sketch, [*seen, *range(N)[rows]]))
    sketches = [sketch for sketch, _ in parts]
    while len(sketches) > 1:
        pair = [sketches.pop(rng.integers(len(sketches))) for _ in range(2)]
        sketches.append(jaxpca.merge_moments(*pair))
    return jaxpca.fit_moments(sketches[0], ddof=0), x, weights


@pytest.mark.parametrize("kind", HARD)
def test_the_bound_holds_for_any_order_merging_weights_and_decay(kind):
    for seed in range(int(os.environ.get("JAXPCA_SEEDS", "6"))):
        model, x, weights = shuffled_stream(seed, kind)
        assert_bound(model, x, weights=weights, ddof=0)
        # A sketch whose bound were the total variance would pass all of that.
        assert (
            model.info.residual * model.explained_variance[0]
            < pca(x, weights=weights, ddof=0)[0][RANK - 1 :].sum()
        )
        np.testing.assert_allclose(model.n_samples, weights.sum(), rtol=1e-5)


def test_the_bound_is_reached_by_a_direction_that_comes_too_slowly():
    first = np.r_[np.eye(D)[:RANK], -np.eye(D)[:RANK]] * 3
    later = np.tile(np.r_[[np.eye(D)[-1]], [-np.eye(D)[-1]], np.zeros((CHUNK - 2, D))], (27, 1))
    model = jaxpca.fit_moments(sketch_of(x := f32(np.r_[first, later])))
    assert_bound(model, x)
    np.testing.assert_allclose(model.info.residual, 3, rtol=1e-4)


def test_data_of_lower_rank_is_exact_and_its_other_variances_are_zero():
    for x in LOW, LOW + np.float32(300), np.ones_like(LOW):
        model = jaxpca.fit_moments(sketch_of(x), tol=1e-6)
        assert_promise(model, x)
        assert not model.explained_variance[5:].any()


def test_small_variances_beside_a_dominant_column():
    x = np.c_[1e8 * normal(N), LOW[:, 1:]]
    model = jaxpca.fit_moments(sketch_of(x))
    variances, components = pca(x, 6)
    np.testing.assert_allclose(model.explained_variance[:6], variances, rtol=1e-4)
    assert angles(model.components[:6], components).max() < 1e-3


def test_timestamps_keep_their_digits():
    x = np.c_[1.7e9 + np.arange(N), LOW[:, 1:]]
    for model in (
        jaxpca.fit_moments(sketch_of(x)),
        jaxpca.fit_stream(x, rank=RANK, chunk_rows=CHUNK),
    ):
        expected = (x - x.mean(0)) @ pca(x, 6)[1].T
        assert_relative(jaxpca.transform(model, x)[:, :6], expected, 1e-5)


def test_a_tolerance_judges_the_bound():
    sketch = sketch_of(X)
    bound = float(jaxpca.fit_moments(sketch).info.residual)
    verdicts = [jaxpca.fit_moments(sketch, tol=f * bound).info.converged for f in (0.99, 1.01)]
    assert 0 < bound < 0.5 and verdicts == [False, True]


@pytest.mark.parametrize("options", [{"center": False}, {"scale": np.linspace(0.1, 3, D)}])
def test_about_zero_and_with_a_given_scale(options):
    model = jaxpca.fit_moments(sketch_of(X), 3, **options)
    if "scale" in options:
        scaled = dataclasses.replace(model, mean=model.mean / model.scale)
        assert_bound(scaled, X / options["scale"])
    else:
        assert_bound(model, X, center=False)


def test_complex_rows(x64):
    x = with_spectrum(N, D, dtype=np.complex128)
    assert_bound(jaxpca.fit_moments(sketch_of(x, dtype=x.dtype)), x)


def test_a_stream_of_any_source_is_the_sketch_of_its_rows():
    expected = jaxpca.fit_moments(sketch_of(X))
    for source in X, sparse.csr_array(X), iter(np.split(X, [0, 1, 30, 30, 101])):
        model = jaxpca.fit_stream(source, rank=RANK, chunk_rows=CHUNK)
        assert_relative(model.explained_variance, expected.explained_variance, 1e-5)
        assert_relative(model.info.residual, expected.info.residual, 1e-4)


def test_a_rank_above_the_columns_loses_nothing():
    model = jaxpca.fit_stream(X[:, :3], rank=RANK, chunk_rows=CHUNK)
    assert_promise(model, X[:, :3])
    assert model.components.shape == (3, 3) and model.info.residual < 1e-5


@jax.jit
def scanned(chunks, decay):
    def add(sketch, chunk):
        return jaxpca.update_moments(sketch, chunk, decay=decay), None

    return jax.lax.scan(add, jaxpca.init_moments(D, rank=RANK), chunks)[0]


def test_a_long_scan_neither_drifts_nor_underflows_and_bad_values_stay():
    x = np.tile(with_spectrum(N, D, np.arange(RANK, 0, -1)), (100, 1))
    model = jaxpca.fit_moments(scanned(x.reshape(-1, CHUNK, D), 1.0))
    np.testing.assert_allclose(model.explained_variance, pca(x, RANK)[0], rtol=1e-4)
    x[CHUNK:-CHUNK] = 1  # the first rows decay to nothing
    weights = np.repeat(0.5 ** np.arange(len(x) // CHUNK)[::-1], CHUNK)
    model = jaxpca.fit_moments(scanned(x.reshape(-1, CHUNK, D), 0.5), ddof=0)
    assert_bound(model, x, weights=weights, ddof=0)
    x[5, 5] = np.nan
    model = jaxpca.fit_moments(scanned(x.reshape(-1, CHUNK, D), 1.0))
    assert np.isnan(model.explained_variance).all() and not model.info.converged


def test_too_few_rows_give_nan():
    for rows in X[:0], X[:1]:
        model = jaxpca.fit_moments(sketch_of(rows))
        assert np.isnan(model.explained_variance).all() and not model.info.converged


@pytest.mark.skipif(jax.device_count() < 8, reason="Needs eight devices.")
def test_along_one_axis_of_a_mesh():
    def pooled(part):
        own = jaxpca.update_moments(jaxpca.init_moments(D, rank=RANK), part)
        return jaxpca.psum_moments(own, "parts")

    x = X + f32(np.arange(N) // 48)[:, None]
    with jax.set_mesh(jax.make_mesh((4, 2), ("parts", "columns"))):
        mapped = jax.shard_map(pooled, in_specs=P("parts"), out_specs=P(), axis_names={"parts"})
        sketch = jax.jit(mapped)(jax.device_put(x, P("parts", "columns")))
    assert_bound(jaxpca.fit_moments(jax.device_get(sketch)), x)


def test_each_element_of_a_named_axis_adds_the_rows_of_all():
    add = functools.partial(jaxpca.update_moments, decay=0.5, axis_name="parts")
    added = jax.jit(jax.vmap(add, (None, 0), axis_name="parts"))
    sketch = added(sketch_of(X[:64]), X[64:].reshape(4, -1, D))[1]
    assert_bound(jaxpca.fit_moments(sketch), X, weights=np.where(np.arange(N) < 64, 0.5, 1))


def test_derivatives_through_the_cut(x64):
    x, direction = with_spectrum(24, 10, dtype=float), normal((24, 10), float)

    def by_hand(t):
        first, second = np.split(x + t * direction, 2)
        variances, v = pca(first, 3, ddof=0)
        shift = first.mean(0) - second.mean(0)
        cov = (v.T * variances @ v + np.cov(second.T, ddof=0)) / 2 + np.outer(shift, shift) / 4
        return np.linalg.eigvalsh(cov)[:-3:-1]

    def ours(t):
        chunks, empty = (x + t * direction).reshape(2, 12, 10), jaxpca.init_moments(10, rank=3)
        sketch = jax.lax.scan(lambda *a: (jaxpca.update_moments(*a), None), empty, chunks)[0]
        return jaxpca.fit_moments(sketch, 2, ddof=0).explained_variance

    assert_relative(jax.jit(jax.jacrev(ours))(0.0), central(by_hand), 1e-7)


def test_names_are_aligned_and_saved_with_all_else(tmp_path):
    frame = pd.DataFrame(X.astype(float) + 1e9, columns=[f"c{i}" for i in range(D)])
    sketch = jaxpca.merge_moments(sketch_of(frame[:96]), sketch_of(frame.iloc[96:, ::-1]))
    assert_bound(jaxpca.fit_moments(sketch), frame.to_numpy())
    jaxpca.save(tmp_path / "sketch.npz", sketch)
    for copy in jaxpca.load(tmp_path / "sketch.npz"), pickle.loads(pickle.dumps(sketch)):
        assert type(copy) is jaxpca.Sketch and copy.feature_names == tuple(frame)
        jax.tree.map(np.testing.assert_array_equal, copy, sketch)


def test_the_state_is_small_and_a_wide_stream_is_told_of_it():
    sketch = jax.eval_shape(lambda: jaxpca.init_moments(10**7, rank=RANK))
    assert sum(leaf.size for leaf in jax.tree.leaves(sketch)) < (RANK + 6) * 10**7
    wide = np.broadcast_to(np.float32(0), (10, 10**7))
    for call in lambda: jaxpca.init_moments(10**7), lambda: jaxpca.fit_stream(wide):
        with pytest.raises(ValueError, match="rank"):
            call()


def never_read():
    yield X
    raise AssertionError


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (jaxpca.covariance, TypeError, "d×d"),
        (jaxpca.whitening_matrix, TypeError, "d×d"),
        (lambda sketch: jaxpca.projector(sketch, 2), TypeError, "d×d"),
        (lambda sketch: jaxpca.verify(np.eye(D)[:2], sketch), TypeError, "d×d"),
        (jaxpca.fit, TypeError, "fit_moments"),
        (lambda sketch: jaxpca.fit_moments(sketch, scale=True), ValueError, "scale=True"),
        (lambda sketch: jaxpca.fit_moments(sketch, RANK + 1), ValueError, "at most the rank"),
        (lambda sketch: jaxpca.merge_moments(jaxpca.init_moments(D), sketch), TypeError, "rank"),
        (lambda sketch: jaxpca.update_moments(sketch, X * np.nan), ValueError, "NaN"),
        (lambda _: jaxpca.init_moments(D, rank=0), ValueError, "rank must be at least 1"),
        (lambda _: jaxpca.fit_stream(X, rank=0.5), TypeError, "rank must be an integer"),
        (lambda _: jaxpca.fit_stream(never_read(), 9, rank=8), ValueError, "at most the rank"),
        (lambda _: jaxpca.fit_stream(never_read(), rank=8, scale=True), ValueError, "scale=True"),
    ],
)
def test_what_a_sketch_cannot_do_says_why(call, error, message):
    with pytest.raises(error, match=message):
        call(jaxpca.init_moments(D, rank=RANK))
