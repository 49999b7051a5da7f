"""A result is its pytree: what comes out of a transformation or a checkpoint is what went in."""

import dataclasses
import functools
import os
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import serialization

import jaxpca
import jaxpca.flax
from tests.plans import IMPLEMENTATIONS
from tests.reference import centred, f32, pca

SEEDS = int(os.environ.get("JAXPCA_SEEDS", 6))


def draw(seed):
    """A frame with names or with default labels. Every second one starts with a timestamp."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(40, 3)) * rng.uniform(1, 20, 3)
    x[:, 0] += seed % 2 * rng.uniform(1e9, 2e9)
    return pd.DataFrame(x, columns=None if seed % 3 == 2 else ["time", ("b", 1), 2.5])


def of_a_model(model, frame):
    shuffled, holed = frame.iloc[:, ::-1], frame.iloc[:, ::-1].mask(np.eye(40, 3, dtype=bool))
    scores = jaxpca.transform(model, shuffled)
    return (
        scores,
        jaxpca.transform(model, jnp.asarray(frame.to_numpy())),
        jaxpca.inverse_transform(model, scores),
        jaxpca.hotelling_t2(model, shuffled),
        jaxpca.noise_variance(model, shuffled),
        jaxpca.impute(model, holed),
        jaxpca.transform(jaxpca.align(jaxpca.truncate(model, 1), model), shuffled),
    )


def of_moments(moments, frame):
    shuffled = frame.iloc[:, ::-1]
    more = jaxpca.merge_moments(moments, jaxpca.update_moments(moments, shuffled))
    models = jaxpca.fit_moments(more, 2, scale=True), fit_moments_under_jit(moments)
    return [(m.explained_variance, jaxpca.transform(m, shuffled)) for m in models]


@jax.jit
def fit_moments_under_jit(moments):
    return jaxpca.fit_moments(moments, 2, scale=True)


def kernel_of(frame):
    """Its entries are far from zero where the frame's are."""
    x = frame.to_numpy() % 1000
    labels = [f"row {i}" for i in range(len(x))]
    return pd.DataFrame(x @ x.T + 1e3 * x.max() ** 2, labels, labels)


def as_printed(result, _):
    assert "Traced" not in repr(result)
    return jax.tree.leaves(result), np.frombuffer(repr(result).encode(), np.uint8)


# How each kind of result is made of a frame, and what it answers.
KINDS = {
    "PCAResult": (lambda frame: jaxpca.fit(frame, 2), of_a_model),
    "PCAResult of a batch": (
        lambda frame: jaxpca.fit_batch([frame, frame + 1], 2),
        lambda models, frame: of_a_model(models[1], frame),
    ),
    "Moments": (lambda frame: jaxpca.update_moments(jaxpca.init_moments(3), frame), of_moments),
    "Sketch": (
        lambda frame: jaxpca.update_moments(jaxpca.init_moments(3, rank=2), frame),
        lambda sketch, frame: jaxpca.transform(jaxpca.fit_moments(sketch), frame.iloc[:, ::-1]),
    ),
    "KernelPCAResult": (
        lambda frame: jaxpca.fit_kernel(kernel_of(frame), 2),
        lambda model, frame: jaxpca.transform(model, kernel_of(frame).iloc[:, ::-1]),
    ),
    "Summary": (lambda frame: jaxpca.summary(jaxpca.fit(frame, 2)), as_printed),
    "Eigenpairs": (lambda frame: jaxpca.eigenpairs(frame.cov(), 2), as_printed),
    "AscentResult History": (
        lambda frame: jaxpca.maximize_variance(frame, history=True, max_steps=30),
        as_printed,
    ),
    "Verification": (lambda frame: jaxpca.verify(jaxpca.fit(frame, 2), frame), as_printed),
    "Info": (lambda frame: jaxpca.fit(frame, 2).info, as_printed),
    "Explanation": (jaxpca.explain, as_printed),
}


def through_a_scan(result):
    return jax.lax.scan(lambda carried, _: (carried, None), result, length=2)[0]


def through_bare_leaves(result):
    leaves, structure = jax.tree.flatten(result)
    return jax.tree.unflatten(structure, [jnp.asarray(np.array(leaf)) for leaf in leaves])


def through_flax(result):
    target = jax.tree.map(np.zeros_like, result)
    return serialization.from_bytes(target, serialization.to_bytes(jax.device_put(result)))


JOURNEYS = {
    "jit": jax.jit(lambda result: result),
    "device_put": jax.device_put,
    "device_get": jax.device_get,
    "tree.map": functools.partial(jax.tree.map, jnp.asarray),
    "scan": through_a_scan,
    "bare leaves": through_bare_leaves,
    "flax": through_flax,
    "pickle": lambda result: pickle.loads(pickle.dumps(jax.device_put(result))),
}


def assert_close(actual, expected, message=""):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-4, err_msg=message)


def test_every_kind_of_result_is_covered():
    results = {name for name in jaxpca.__all__ if dataclasses.is_dataclass(getattr(jaxpca, name))}
    assert results <= set(" ".join(KINDS).split())


@pytest.mark.parametrize("kind", KINDS)
def test_what_comes_back_is_what_went_in(kind):
    make, answer = KINDS[kind]
    for frame in map(draw, range(SEEDS)):
        result = make(frame)
        expected = answer(result, frame)
        for name, journey in JOURNEYS.items():
            back = journey(result)
            assert jax.tree.structure(back) == jax.tree.structure(result), name
            assert_close(answer(back, frame), expected, name)


@pytest.mark.parametrize("way", IMPLEMENTATIONS)
def test_timestamps_keep_their_digits(way, tmp_path):
    x = draw(1).to_numpy()
    expected = (x - x.mean(0)) @ pca(x, 2)[1].T
    with IMPLEMENTATIONS[way]():
        moments = jaxpca.update_moments(jaxpca.init_moments(3), x)
        models = (
            jaxpca.fit(x, 2),
            jax.jit(lambda: jaxpca.fit(x, 2))(),
            jax.jit(lambda moments: jaxpca.fit_moments(moments, 2))(moments),
        )
        for model in map(jax.device_put, models):
            jaxpca.save(tmp_path / "model", model)
            np.testing.assert_allclose(jaxpca.load(tmp_path / "model").mean, x.mean(0), 0, 1e-4)
            assert_close(jaxpca.transform(model, x), expected)
            assert_close(jax.jit(lambda model: jaxpca.transform(model, x))(model), expected)
            whole = x.round().astype(np.int32)
            scores = jax.jit(jaxpca.transform)(model, whole)
            assert_close(scores, (whole - x.mean(0)) @ pca(x, 2)[1].T)


def test_the_leaves_of_moments_alone_say_that_a_timestamp_varies():
    x, blank = draw(1).to_numpy(), jaxpca.init_moments(3)
    leaves = jax.tree.leaves(jaxpca.update_moments(blank, x))
    restored = jax.tree.unflatten(jax.tree.structure(blank), leaves)
    added = jax.lax.scan(lambda m, _: (jaxpca.update_moments(m, x), None), blank, length=1)[0]
    for moments in restored, added:
        for model in jaxpca.fit_moments(moments, 2, scale=True), fit_moments_under_jit(moments):
            assert_close(model.explained_variance, pca(x, 2, scale=True)[0])
            assert_close(model.scale, centred(x, scale=True)[2])


def test_ordinary_results_share_one_structure():
    x = draw(0).to_numpy()
    structure = jax.tree.structure(jaxpca.fit(jnp.asarray(x), 2))
    assert structure.num_leaves == 11 and structure == jax.tree.structure(jaxpca.fit(x, 2))
    for frame in draw(0), draw(2):
        model = jaxpca.fit(frame, 2)
        assert jax.tree.structure(model) != structure
        assert jax.tree.structure(dataclasses.replace(model, feature_names=None)) == structure
    far = jaxpca.fit(draw(1).to_numpy(), 2)
    rounded = dataclasses.replace(far, mean=jnp.asarray(far.mean), mean_remainder=None)
    assert jax.tree.structure(rounded) == structure
    blank = jaxpca.init_moments(3)
    assert jax.tree.structure(jaxpca.update_moments(blank, x)) == jax.tree.structure(blank)
    assert len(jax.tree.leaves(jaxpca.update_moments(blank, draw(1)))) == 7


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_a_scan_updates_moments_with_names_and_timestamps(seed):
    frame = draw(seed)
    first = jaxpca.update_moments(jaxpca.init_moments(3), frame)
    chunks = frame.to_numpy().round().astype(np.int32).reshape(4, 10, 3)
    last = jax.lax.scan(lambda m, x: (jaxpca.update_moments(m, x), None), first, chunks)[0]
    assert last.feature_names == first.feature_names
    expected = pca(np.r_[frame, chunks.reshape(40, 3)], 2, scale=True)[0]
    assert_close(fit_moments_under_jit(last).explained_variance, expected)


def test_a_replaced_mean_has_no_remainder_of_the_old_one():
    x = draw(1).to_numpy()
    model = dataclasses.replace(jax.device_put(jaxpca.fit(x, 2)), mean=jnp.zeros(3))
    for rows in f32(np.eye(3)), jnp.eye(3):
        assert_close(jaxpca.transform(model, rows), model.components.T)
