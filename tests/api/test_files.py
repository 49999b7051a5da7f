import dataclasses
import os
import pickle
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest
from flax import serialization

import jaxpca
import jaxpca.flax
from tests.reference import ROOT, assert_promise, axes, dataset, f32, pca

X = dataset("iris")
FIXTURES = ROOT / "tests" / "fixtures"


def assert_same(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        np.testing.assert_array_equal(x, y, strict=True)


@pytest.fixture
def saved(tmp_path):
    jaxpca.save(tmp_path / "model", jaxpca.fit(X, 2))
    return tmp_path / "model"


def test_round_trips(tmp_path):
    batch = jaxpca.fit_batch(X.reshape(3, 50, 4) * 1j, 2, center=False, ddof=0.5)
    for value in batch, jaxpca.update_moments(jaxpca.init_moments(4), X):
        jaxpca.save(str(tmp_path / "file"), value)
        assert_same(jaxpca.load(tmp_path / "file"), value)
        assert_same(pickle.loads(pickle.dumps(value)), value)
    assert os.listdir(tmp_path) == ["file"]


def test_version_1_files_open():
    """Both hold `axes(3, 2, 1) + 10`. They are never written again."""
    x = f32(axes(3, 2, 1) + 10)
    model, moments = (jaxpca.load(FIXTURES / f"{name}-v1.npz") for name in ("model", "moments"))
    assert_promise(model, x)
    assert (model.ddof, model.centered, model.n_samples) == (1, True, 6)
    assert model.feature_names is None and moments.feature_names is None
    assert_promise(jaxpca.fit_moments(jaxpca.update_moments(moments, 2 * x)), np.r_[x, 2 * x])


def test_version_2_files_open():
    """Both hold `axes(3, 2, 1) + 10` with names. They are never written again."""
    model, moments = (jaxpca.load(FIXTURES / f"{name}-v2.npz") for name in ("model", "moments"))
    for found in model, jaxpca.fit_moments(moments):
        assert_promise(found, f32(axes(3, 2, 1) + 10))
        assert found.feature_names == ("größe", 2, ("c", 0.5))


def test_version_3_files_open():
    """It holds `axes(3, 2, 1) + 10`, from `fit_missing`. It is never written again."""
    model = jaxpca.load(FIXTURES / "model-v3.npz")
    assert_promise(model, f32(axes(3, 2, 1) + 10))
    assert model.allows_missing and not jaxpca.load(FIXTURES / "model-v2.npz").allows_missing


def test_version_1_pickles_and_checkpoints_open():
    """The first release wrote this from `axes(3, 2, 1) + 10`. It is never written again."""
    x, old = f32(axes(3, 2, 1) + 10), pickle.loads((FIXTURES / "results-v1.pickle").read_bytes())
    new = {"model": jaxpca.fit(x), "moments": jaxpca.update_moments(jaxpca.init_moments(3), x)}
    for name, today in new.items():
        restored = jax.tree.unflatten(jax.tree.structure(today), old["leaves"][name])
        assert_same(restored, old[name])
    assert_promise(old["model"], x)
    assert_promise(old["on device"], x)
    assert_promise(
        jaxpca.fit_moments(jaxpca.update_moments(old["moments"], 2 * x)), np.r_[x, 2 * x]
    )
    assert old["report"].certified and "component_angles  None" in repr(old["report"])
    assert jaxpca.verify(old["ascent"], x).ok
    np.testing.assert_allclose(old["estimator"].transform(x), x[:, :2] - 10, atol=1e-5)
    variances = old["estimator"].partial_fit(2 * x).explained_variance_
    np.testing.assert_allclose(variances, pca(np.r_[x, 2 * x], 2)[0], rtol=1e-5)


def test_version_2_pickles_and_checkpoints_open():
    """The second release wrote this from `axes(3, 2, 1) + 10`. It is never written again."""
    x, old = f32(axes(3, 2, 1) + 10), pickle.loads((FIXTURES / "results-v2.pickle").read_bytes())
    new = {"model": jaxpca.fit(x), "moments": jaxpca.update_moments(jaxpca.init_moments(3), x)}
    for name, today in new.items():
        today = dataclasses.replace(today, feature_names=old[name].feature_names)
        assert_same(jax.tree.unflatten(jax.tree.structure(today), old["leaves"][name]), old[name])
    frame = pd.DataFrame(x, columns=list("abc"))
    for model in old["model"], old["numbered"], jaxpca.fit_moments(old["moments"]):
        assert_promise(model, x)
        np.testing.assert_allclose(jaxpca.transform(model, frame), x - 10, atol=1e-5)
    assert old["model"].feature_names == ("a", "b", "c")
    np.testing.assert_allclose(old["estimator"].transform(frame), x[:, :2] - 10, atol=1e-5)
    assert np.isfinite(old["estimator"].score(frame))
    np.testing.assert_allclose(old["resumed"].transform(x).var(0, ddof=1), 1, rtol=0.1)
    variances = old["estimator"].partial_fit(2 * frame).explained_variance_
    np.testing.assert_allclose(variances, pca(np.r_[x, 2 * x], 2)[0], rtol=1e-5)


def test_version_3_pickles_and_checkpoints_keep_a_timestamp():
    """The third release wrote these from the frame below. They are never written again."""
    frame = pd.DataFrame(axes(3, 2, 1) + np.array([1_700_000_050, 10, 10]), columns=list("abc"))
    x, old = frame.to_numpy(), pickle.loads((FIXTURES / "results-v3.pickle").read_bytes())
    ordinary = {"model": jaxpca.fit(axes(3, 2, 1)), "moments": jaxpca.init_moments(3)}
    leaves, states = {}, {}
    for name, target in ordinary.items():
        leaves[name] = jax.tree.unflatten(jax.tree.structure(target), old["leaves"][name])
        states[name] = serialization.from_bytes(target, old["states"][name])
    for model in old["model"], leaves["model"], states["model"]:
        scores = jaxpca.transform(jax.device_put(model), x)
        np.testing.assert_allclose(scores, axes(3, 2, 1), atol=1e-5)
    for moments in leaves["moments"], states["moments"]:
        np.testing.assert_allclose(jaxpca.covariance(moments), np.cov(x.T), atol=1e-5)
    for moments in old["moments"], jaxpca.load(FIXTURES / "moments-v3.npz"):
        model = jax.jit(lambda moments: jaxpca.fit_moments(moments, scale=True))(moments)
        np.testing.assert_allclose(model.scale, x.std(0, ddof=1), rtol=1e-5)
        np.testing.assert_allclose(jaxpca.hotelling_t2(model, frame[["c", "a", "b"]]), 2.5, 1e-5)
    for result in old["model"], old["moments"], old["summary"]:
        assert jax.device_put(result).feature_names == ("a", "b", "c")
    kernel = (x % 1000) @ (x % 1000).T
    scores = jaxpca.transform(jax.device_put(old["kernel"]), kernel)
    np.testing.assert_allclose(abs(scores), abs(axes(3, 2, 1)), atol=1e-5)
    np.testing.assert_allclose(old["estimator"].transform(frame), axes(3, 2, 1)[:, :2], atol=1e-5)
    assert old["estimator"].partial_fit(frame).n_samples_ == 12


def test_finishing_in_a_new_process(tmp_path):
    x = X + 1000
    np.save(tmp_path / "rest.npy", x[75:])
    jaxpca.save(tmp_path / "half.npz", jaxpca.update_moments(jaxpca.init_moments(4), x[:75]))
    script = (
        "import jaxpca as p, numpy as np;"
        "moments = p.update_moments(p.load('half.npz'), np.load('rest.npy'));"
        "p.save('done.npz', p.fit_moments(moments))"
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    assert_promise(jaxpca.load(tmp_path / "done.npz"), x)


def test_a_failed_save_leaves_the_old_file_whole(saved, monkeypatch):
    def disk_full(file, **_):
        file.write(b"half")
        raise OSError("No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(np, "savez", disk_full)
    with pytest.raises(OSError, match="No space"):
        jaxpca.save(saved, jaxpca.init_moments(2))
    with pytest.raises(TypeError, match="PCAResult or Moments"):
        jaxpca.save(saved, X)
    assert saved.read_bytes() == before and os.listdir(saved.parent) == [saved.name]


def test_truncated_and_foreign_files(saved):
    whole = saved.read_bytes()
    for content in b"", b"text", whole[:100], whole[:-30], pickle.dumps(X):
        saved.write_bytes(content)
        with pytest.raises(ValueError, match="truncated, damaged or not a jaxpca file"):
            jaxpca.load(saved)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 4}, "version 4.*newer.*Upgrade"),
        ({"feature_names": None}, "damaged: 'feature_names'"),
        ({"feature_names": '["a"]'}, "damaged: 'feature_names'"),
        ({"format_version": None}, "not a jaxpca file"),
        ({"scale": None}, "'scale' is missing"),
        ({"mean": np.zeros(5)}, r"'mean' has the shape \(5,\)"),
        ({"mean": np.array([{}])}, "not a jaxpca file"),
    ],
)
def test_altered_files(saved, changes, message):
    with np.load(saved) as file:
        arrays = {name: a for name, a in (dict(file) | changes).items() if a is not None}
    with saved.open("wb") as file:
        np.savez(file, **arrays)
    with pytest.raises(ValueError, match=message):
        jaxpca.load(saved)


def test_float64_with_x64_off_warns(tmp_path):
    with jax.enable_x64(True):
        jaxpca.save(tmp_path / "wide", jaxpca.update_moments(jaxpca.init_moments(4), X))
        assert jaxpca.load(tmp_path / "wide").mean.dtype == np.float64
    with pytest.warns(UserWarning, match="jax_enable_x64"):
        moments = jaxpca.load(tmp_path / "wide")
    assert_promise(jaxpca.fit_moments(moments), X)


def test_a_flipped_bit_is_refused_or_harmless(tmp_path):
    path, moments = tmp_path / "moments", jaxpca.init_moments(40)
    jaxpca.save(path, moments)
    whole = path.read_bytes()
    start = whole.index(b"_matrix.npy")  # an array too long to be read with its header
    for place in range(start, start + 110):
        for bit in 1, 2, 16, 64:
            path.write_bytes(whole[:place] + bytes([whole[place] ^ bit]) + whole[place + 1 :])
            try:
                loaded = jaxpca.load(path)
            except ValueError as error:
                assert "damaged" in str(error)
            else:
                assert_same(loaded, moments)


@pytest.mark.skipif(os.name != "posix", reason="Modes and FIFOs are POSIX's.")
def test_save_keeps_a_file_private_syncs_its_folder_and_refuses_a_fifo(saved, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append(os.fstat(file).st_mode))
    for mode in 0o600, 0o666:
        saved.chmod(mode)
        jaxpca.save(saved, jaxpca.init_moments(2))
        assert synced[-2:] == [saved.stat().st_mode, saved.parent.stat().st_mode]
        assert saved.stat().st_mode & 0o777 == mode
    os.mkfifo(fifo := saved.with_name("fifo"))
    with pytest.raises(ValueError, match="not a regular file"):
        jaxpca.save(fifo, jaxpca.init_moments(2))
    assert fifo.is_fifo()
