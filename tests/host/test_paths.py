"""Which way host data goes, what that compiles, and how much memory it takes."""

import inspect
import os
import subprocess
import sys
import textwrap
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse
from threadpoolctl import ThreadpoolController, threadpool_info, threadpool_limits

import jaxpca
from jaxpca._input import placement
from jaxpca._numpy import threads
from jaxpca.sklearn import PCA
from tests.plans import by, force_platform, in_small_blocks, in_small_parcels, with_device_memory
from tests.reference import (
    arrays_sent,
    assert_promise,
    assert_relative,
    awkward,
    compilations,
    f32,
    new_threads,
    normal,
    pca,
    with_spectrum,
)

on_a_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="NumPy serves a CPU.")


def as_frame(x):
    return pytest.importorskip("pandas").DataFrame(x)


def scores_of(model, x):
    return (np.asarray(x, float) - np.asarray(model.mean)) @ np.asarray(model.components).T


@on_a_cpu
@pytest.mark.parametrize("hold", [np.asarray, np.float64, as_frame, sparse.csr_array])
def test_nothing_is_compiled(hold):
    key, x = jax.random.key(0), with_spectrum(97, 17)
    with compilations() as compiled:
        model = jaxpca.fit(hold(x), 3, key=key, tol=1e-6)
        scores = jaxpca.transform(model, hold(x), whiten=True)
        noise = jaxpca.noise_variance(model, hold(x))
        results = [
            model,
            scores,
            jaxpca.inverse_transform(model, np.asarray(scores)),
            jaxpca.hotelling_t2(model, hold(x)),
            jaxpca.log_likelihood(model, hold(x), noise),
            jaxpca.fit_stream(hold(x), 3),
            jaxpca.fit_moments(jaxpca.update_moments(jaxpca.init_moments(17), hold(x), decay=0.5)),
        ]
    assert not compiled
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(results))
    assert_promise(model, x)


def test_xla_is_the_program_of_a_jax_array():
    x = with_spectrum(91, 7)
    expected = jaxpca.fit(jnp.asarray(x), 3, implementation="xla")
    with compilations() as compiled:
        model = jaxpca.fit(x, 3, implementation="xla")
    assert not compiled
    jax.tree.map(np.testing.assert_array_equal, model, expected)


@pytest.mark.sampled
@by("padded")
@pytest.mark.parametrize(("least", "d"), [(100, 13), (20, 301)])
def test_an_accelerator_compiles_for_few_row_counts(least, d):
    x = with_spectrum(3 * least, d)
    with compilations() as compiled:
        for n in np.linspace(least, 3 * least, 40, dtype=int):
            model = jaxpca.fit(x[:n], 3)
            assert_promise(jax.device_get(model), x[:n])
            assert_relative(jaxpca.transform(model, x[:n]), scores_of(model, x[:n]), 1e-5)
    assert 0 < len(compiled) <= 6


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_padded_rows_by_the_plans_of_an_accelerator(platform):
    x, weights = awkward((1031, 9))
    with force_platform(platform):
        assert_promise(jaxpca.fit(x, weights=weights, scale=True), x, weights=weights, scale=True)


@by("padded")
def test_data_that_would_not_fit_loses_no_small_variance():
    x = normal((5000, 4)) * f32([1e6, 1, 1, 1])
    x[:, 1] = x[:, 0] + 1e3 * x[:, 1]
    with with_device_memory(x.nbytes), in_small_parcels(), arrays_sent() as sent:
        np.testing.assert_allclose(jaxpca.fit(x).explained_variance, pca(x)[0], rtol=1e-4)
    assert max(map(np.size, sent)) < x.size / 2


@by("padded")
def test_data_that_would_not_fit_stays_on_the_host():
    x, weights = awkward((5000, 9))
    with with_device_memory(x.nbytes), in_small_parcels(), arrays_sent() as sent:
        assert jaxpca.explain(x, 3, platform="gpu").implementation == "numpy"
        model = jaxpca.fit(x, 3, weights=weights, scale=True)
        scores = jaxpca.transform(model, x, weights=weights)
    assert max(map(np.size, sent)) < x.size / 2
    assert_promise(model, x, weights=weights, scale=True)
    expected = np.nan_to_num((x - np.asarray(model.mean)) / model.scale @ model.components.T)
    assert_relative(scores, expected, 1e-5)


def test_every_layout_gives_the_same_answer(tmp_path, implementation):
    x = f32(np.round(with_spectrum(1003, 7) * 100))
    np.save(tmp_path / "x.npy", x)
    layouts = [np.asfortranarray(x), np.repeat(x, 2, 0)[::2], x[::-1].copy()[::-1], x.astype(">f4")]
    layouts += [x.astype(np.int16), np.load(tmp_path / "x.npy", mmap_mode="r")]
    with in_small_blocks():
        model = jaxpca.fit(x, 3)
        scores = jaxpca.transform(model, x)
        for held in layouts:
            assert_promise(jaxpca.fit(held, 3), x)
            np.testing.assert_array_equal(jaxpca.transform(model, held), scores)
        back = jaxpca.inverse_transform(model, np.asarray(scores))
    assert_relative(scores, scores_of(model, x), 1e-5)
    assert_relative(back, np.asarray(scores) @ np.asarray(model.components) + x.mean(0), 1e-5)


def traced_peak(call):
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@on_a_cpu
@pytest.mark.parametrize(
    ("shape", "dtype", "order", "units"),
    [
        ((400_000, 16), float, "F", 1),
        ((400_000, 16), np.float32, "C", np.logspace(6, -2, 16)),
        ((400_000, 64), np.uint8, "C", 1),
        ((100, 200_000), np.float64, "C", 1),
    ],
)
def test_large_data_is_not_copied(shape, dtype, order, units):
    x = np.asarray(np.random.default_rng(0).integers(0, 99, shape) * units, dtype, order)
    x[:, 1] = x[:, 0]
    model, peak = traced_peak(lambda: jaxpca.fit(x, 3))
    assert model.info.converged and peak < x.nbytes / 4 + 4 * 3 * 8 * shape[1]
    scores, peak = traced_peak(lambda: jaxpca.transform(model, x))
    assert peak < x.nbytes / 4 + scores.nbytes
    np.testing.assert_allclose(
        np.var(np.float64(scores), 0, ddof=1), model.explained_variance, 1e-3
    )


@on_a_cpu
@pytest.mark.parametrize("dtype", [np.float16, np.uint8])
def test_the_estimator_reads_a_narrow_memory_map_in_blocks(dtype, tmp_path):
    np.save(
        tmp_path / "x.npy", np.random.default_rng(0).integers(0, 99, (200_000, 64)).astype(dtype)
    )
    x = np.load(tmp_path / "x.npy", mmap_mode="r")
    estimator, peak = traced_peak(lambda: PCA(3).fit(x))
    assert peak < x.nbytes / 4 and estimator.components_.dtype == np.float64
    exact = np.linalg.eigvalsh(np.cov(x.T, dtype=float))[:-4:-1]
    np.testing.assert_allclose(estimator.explained_variance_, exact, rtol=1e-9)


def run_in_a_process(*statements):
    """With two threads for BLAS, and a table that is large enough for workers."""
    start = """
        import threading, jaxpca, numpy as np
        from concurrent.futures import ThreadPoolExecutor
        from threadpoolctl import threadpool_info, threadpool_limits
        x = np.random.default_rng(0).normal(size=(100_000, 20))
    """
    code = "\n".join(map(textwrap.dedent, (start, *statements)))
    settings = os.environ | {"OPENBLAS_NUM_THREADS": "2"}
    return subprocess.check_output([sys.executable, "-c", code], text=True, env=settings).strip()


@on_a_cpu
def test_blocks_share_the_cores_and_blas_gets_its_threads_back():
    x = with_spectrum(2000, 9)
    with in_small_blocks(), threadpool_limits(2, "blas"):
        before = threadpool_info()
        with new_threads() as workers:
            expected = jaxpca.fit(x, 3)
        with ThreadPoolExecutor(4) as pool:
            models = list(pool.map(lambda _: jaxpca.fit(x, 3), range(16)))
        assert workers and threadpool_info() == before
    for model in models:
        jax.tree.map(np.testing.assert_array_equal, model, expected)


@on_a_cpu
def test_another_thread_can_limit_blas_after_a_fit():
    def limited():
        with threadpool_limits(1, "blas"):
            return {lib["num_threads"] for lib in threadpool_info() if lib["user_api"] == "blas"}

    run_in_a_process(
        inspect.getsource(limited),
        "jaxpca.fit(x)",
        "assert ThreadPoolExecutor().submit(limited).result() == {1}",
    )


@on_a_cpu
def test_a_fit_after_the_main_thread_has_ended():
    late = "lambda: (threading.main_thread().join(), print(bool(jaxpca.fit(x).info.converged)))"
    assert run_in_a_process("jaxpca.fit(x)", f"threading.Thread(target={late}).start()") == "True"


@on_a_cpu
def test_a_blas_with_no_setting_leaves_all_cores_to_the_workers(monkeypatch):
    monkeypatch.setattr(threads, "_blas", lambda: ThreadpoolController().select(user_api="none"))
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    with in_small_blocks(), new_threads() as workers:
        assert_promise(jaxpca.fit(x := with_spectrum(2000, 9), 3), x)
    assert workers


def test_memory_that_is_in_use_is_no_room(monkeypatch):
    device = mock.Mock(memory_stats=lambda: {"bytes_limit": 100, "bytes_in_use": 70})
    monkeypatch.setattr(placement, "default_device", lambda: device)
    assert placement.has_room(30) and not placement.has_room(31)


def test_the_implementation_that_explain_names_can_be_asked_for():
    x = with_spectrum(50, 4)
    for data in x, jnp.asarray(x):
        assert_promise(jaxpca.fit(data, implementation=jaxpca.explain(data).implementation), x)
    with force_platform("gpu"), compilations() as events:
        assert_promise(jax.device_get(jaxpca.fit(x[:41], implementation="numpy")), x[:41])
    assert not events
    with pytest.raises(ValueError, match="host data"):
        jaxpca.fit(jnp.asarray(x), implementation="numpy")


def test_faults_in_a_late_block_are_named(implementation):
    x = with_spectrum(1003, 7).astype(float)
    with in_small_blocks():
        model = jaxpca.fit(x, 3)
        constant = jaxpca.fit(np.ones_like(x), 3)  # whitening by it gives zeros for any input
        for value, name in (np.nan, "NaN"), (-np.inf, "inf"):
            x[1001, 5] = value
            for call in (
                lambda: jaxpca.fit(x, 3),
                lambda: jaxpca.fit(x, 3, scale=True, center=False),
                lambda: jaxpca.update_moments(jaxpca.init_moments(7), x),
                lambda: jaxpca.transform(model, x),
                lambda: jaxpca.transform(constant, x, whiten=True),
            ):
                with pytest.raises(ValueError, match=f"{name} in row 1001, column 5"):
                    call()
            with pytest.raises(ValueError, match=f"{name} in row 5, column 1001"):
                jaxpca.fit(x.T, 3)


def test_numpy_data_inside_a_trace():
    x = with_spectrum(90, 7)
    model = jax.jit(lambda: jaxpca.fit(x, 3))()
    assert_promise(model, x)
    assert_relative(jax.jit(lambda: jaxpca.transform(model, x))(), scores_of(model, x), 1e-5)
    slope = jax.grad(lambda s: jaxpca.fit(x, 1, scale=s * jnp.ones(7)).explained_variance[0])(1.0)
    assert_relative(slope, -2 * pca(x)[0][0], 1e-5)


def test_answers_follow_the_default_device_and_a_placed_model():
    x, device = with_spectrum(90, 7), jax.devices()[-1]
    with jax.default_device(device):
        assert jaxpca.fit(x, 3).components.devices() == {device}
    model = jax.device_put(jaxpca.fit(x, 3), device)
    assert jaxpca.transform(model, x).devices() == {device}


def test_a_large_transform_in_blocks_and_its_gradient():
    x, weights = awkward((1031, 9))
    model, clean = jaxpca.fit(x, 3, weights=weights), np.where(weights[:, None] == 0, 0, x)
    expected = scores_of(model, clean) * (weights[:, None] != 0)

    def loss(x):
        return (jaxpca.transform(model, x, weights=weights) ** 2).sum() / 2

    with in_small_blocks():
        assert_relative(jaxpca.transform(model, jnp.asarray(x), weights=weights), expected, 1e-5)
        slopes = jax.jit(jax.grad(loss))(x)
    assert_relative(slopes, expected @ np.asarray(model.components), 1e-5)
