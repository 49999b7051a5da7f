"""`fit_groups`, and batches of models, against NumPy in float64."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpca
from tests.hard_tables import (
    assert_no_variance_is_lost,
    exact_spectrum,
    hard_table,
    with_an_exact_total,
)
from tests.reference import (
    assert_promise,
    assert_relative,
    central,
    compilations,
    dataset,
    element,
    f32,
    normal,
    pca,
    precision_for,
)

SEEDS = int(os.environ.get("JAXPCA_SEEDS", 12))


def shuffled(tables, seed=0):
    """The rows of all the tables in a random order, their labels, and that order."""
    labels = np.repeat(np.arange(len(tables)), list(map(len, tables)))
    order = np.random.default_rng(seed).permutation(len(labels))
    return np.concatenate(tables)[order], labels[order], order


@functools.partial(jax.jit, static_argnames=["n_groups", "k"])
def traced(x, labels, weights=None, *, n_groups, k=None):
    return jaxpca.fit_groups(x, labels, k, n_groups=n_groups, weights=weights)


@pytest.mark.sampled
@pytest.mark.parametrize("d", [4, 12, 40])
def test_hard_tables_of_very_different_sizes(d):
    sizes = [2, 3, 7, 30, 30, 64, 100, 300, 300, 5000]
    for seed in range(SEEDS):
        rng = np.random.default_rng([seed, d])
        tables = [hard_table(rng, n, d, 1) for n in sizes]
        tables[seed % 10] = with_an_exact_total(rng, tables[seed % 10])
        x, labels, _ = shuffled(tables)
        weights = f32(rng.integers(1, 4, len(x)) if seed % 2 else np.ones(len(x)))
        models = jax.device_get(traced(x, labels, weights, n_groups=len(sizes), k=min(d, 12)))
        for group, n in enumerate(sizes):
            model, rows, shares = models[group], x[labels == group], weights[labels == group]
            assert_promise(model, rows, weights=shares)
            assert model.n_samples == shares.sum() and not model.explained_variance[n - 1 :].any()
            assert_no_variance_is_lost(model.explained_variance[:n], *exact_spectrum(rows, shares))


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("d", "k", "sizes"),
    [
        (300, 6, [1, 2, 5, 9, 30, 100]),
        (40, 8, [2, 3, 3, 5, 8, 8, 10, 12, 17, 39, 41, 130]),
        (3, 2, [0, 1, 2, 2, 3, 3, 4, 40]),
        (900, 4, [500, 700]),
        (9, 9, [70]),
    ],
    ids=["wide", "wide and tall", "tiny", "matrix-free", "one"],
)
def test_hard_tables_of_any_shape(d, k, sizes):
    for seed in range(SEEDS if d < 900 else SEEDS // 6):
        rng = np.random.default_rng([seed, d])
        tables = [hard_table(rng, max(n, 2), max(d, 4), 1)[:n, :d] for n in sizes]
        x, labels, _ = shuffled(tables, seed)
        weights = f32(rng.integers(1, 4, len(x)) if seed % 2 else np.ones(len(x)))
        models = jax.device_get(traced(x, labels, weights, n_groups=len(sizes), k=k))
        for group, n in enumerate(sizes):
            model, rows, shares = models[group], x[labels == group], weights[labels == group]
            assert model.n_samples == shares.sum() and model.info.converged == (shares.sum() > 1)
            if n > 1:
                assert_promise(model, rows, weights=shares)
                variances = model.explained_variance[: min(n, d)]
                assert_no_variance_is_lost(variances, *exact_spectrum(rows, shares))


@pytest.mark.parametrize("weight", [1e-30, 1e30])
def test_weights_of_any_size_and_mostly_of_none(weight):
    x, labels = normal((3000, 5)) * f32(1e-5) + 1, np.arange(3000) % 3
    weights = f32(weight * (np.arange(3000) % 50 == 1) * (1 + labels))
    x[weights == 0] = np.nan
    models = jaxpca.fit_groups(jnp.asarray(x), labels, weights=weights, ddof=0)
    for group in range(3):
        assert_promise(models[group], x[group::3], weights=weights[group::3], ddof=0)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("n", "d", "n_groups"), [(400, 10_000, 4), (10**6, 3, 50_000), (10**6, 768, 1000)]
)
def test_temporaries_are_a_few_copies_of_the_input(n, d, n_groups):
    x, labels = jax.ShapeDtypeStruct((n, d), "f4"), jax.ShapeDtypeStruct((n,), "i4")
    compiled = traced.lower(x, labels, n_groups=n_groups, k=3).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 6 * 4 * n * d


def test_host_tables_of_many_lengths_share_a_program():
    x, labels = normal((206, 5), float) + 1e9, np.minimum(np.arange(206) % 7, 3)
    jaxpca.fit_groups(x[:200], labels[:200], 2)
    with compilations() as events:
        for n in range(201, 206):
            models = jax.device_get(jaxpca.fit_groups(x[:n], labels[:n], 2))
            assert_promise(models[3], x[:n][labels[:n] == 3])
    assert not events


def test_a_huge_group_of_few_values_beside_many_small_ones():
    rng = np.random.default_rng(0)
    labels = np.where(np.arange(400_000) % 4, 0, rng.integers(1, 10_000, 400_000))
    x = f32(rng.random((len(labels), 3)) < [0.1, 0.3, 0.5]) * f32(0.7) + 1000
    models = jax.device_get(traced(x, labels, n_groups=10_000))
    for group in range(10):
        assert_promise(models[group], x[labels == group])


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("float32", {"scale": True, "ddof": 0}),
        ("complex64", {"center": False}),
        ("complex128", {"solver": "svd"}),
    ],
)
@pytest.mark.parametrize("sizes", [(20, 20, 25), (9, 20, 400, 8, 10)], ids=["even", "uneven"])
def test_options_and_rows_that_are_left_out(dtype, options, sizes):
    tables = [
        normal((n, 6), dtype, n) * np.arange(1, 7).astype(dtype) + 50 * i
        for i, n in enumerate(sizes)
    ]
    tables[0][:, 2], tables[1][:, 3] = 0.1, np.nextafter(f32(7), f32(np.arange(20) % 2 * 8))
    x, labels, _ = shuffled([*tables, np.full((5, 6), np.nan, dtype)])
    labels[labels == len(sizes)] = -1
    with precision_for(dtype):
        models = jax.device_get(jaxpca.fit_groups(x, labels, 3, **options))
    tables[1][:, 3] = 7 if options.get("scale") else tables[1][:, 3]
    reference = {name: value for name, value in options.items() if name != "solver"}
    for group, table in enumerate(tables):
        assert_promise(models[group], table, **reference)
        variances = models[group].singular_values ** 2 / (len(table) - options.get("ddof", 1))
        np.testing.assert_allclose(variances, models[group].explained_variance, rtol=1e-5)


def test_a_bad_group_stops_no_other():
    x, labels = normal((200, 6)), np.arange(200) % 4
    labels[0], x[1, 2], weights = 4, np.nan, np.where(np.arange(200) == 2, -1, 1).astype("f4")
    models = traced(x, labels, weights, n_groups=6)
    assert models.info.converged.tolist() == [True, False, False, True, False, False]
    assert np.isnan(models[[1, 2, 4, 5]].components).all() and models.n_samples[4] == 1
    assert_promise(models[3], x[3::4])
    assert not traced(x, labels + 2, weights, n_groups=6).info.converged.any()

    short = jaxpca.fit_groups(x[4:], np.r_[2, np.zeros(195, int)])
    assert short.info.converged.tolist() == [True, False, False]


@pytest.mark.parametrize(
    "hold", [np.float64, np.int64, functools.partial(jnp.asarray, dtype="int32")]
)
def test_timestamps_keep_their_digits_in_each_group(hold):
    rng, labels = np.random.default_rng(0), np.arange(90) % 3
    x = rng.integers(0, 60, (90, 2)) + np.array([[3 * 10**8, 0]]) * (1 + 2 * labels[:, None])
    models = jaxpca.fit_groups(hold(x), labels)
    for group in range(3):
        rows = x[labels == group]
        np.testing.assert_allclose(models[group].explained_variance, pca(rows)[0], rtol=1e-5)
        np.testing.assert_allclose(models[group].mean, rows.mean(0), rtol=1e-7, atol=1e-5)


@pytest.mark.sampled
@pytest.mark.parametrize(("d", "dtype"), [(3, "complex128"), (6, "float64"), (40, "float64")])
def test_derivatives_to_second_order_under_vmap(x64, d, dtype):
    labels = np.r_[np.arange(60) % 2, 2, 2, 2, 3, -1]  # the third is singular, and the last short
    x, direction = normal((2, 65, d), dtype), normal((65, d), dtype, 1)
    weights, target = np.linspace(0.5, 1, 65), normal((2, d), dtype, 2)

    def of_model(variances, components, mean):
        return (variances**2).sum() + (components * target).real.sum() + (abs(mean) ** 2).sum()

    def ours(t, x):
        moved = x + t * direction, labels, 2
        models = jaxpca.fit_groups(*moved, n_groups=4, weights=weights ** (1 + t))[:3]
        return of_model(models.explained_variance, models.components, models.mean)

    def exact(t):
        parts = [
            ((x[1] + t * direction)[labels == i], weights[labels == i] ** (1 + t)) for i in range(3)
        ]
        return sum(of_model(*pca(y, 2, weights=w), w @ y / w.sum()) for y, w in parts)

    first, second = jax.jit(jax.vmap(jax.value_and_grad(jax.grad(ours)), (None, 0)))(0.0, x)
    assert_relative(first[1], central(exact), 1e-6)
    assert_relative(second[1], (exact(1e-4) - 2 * exact(0) + exact(-1e-4)) / 1e-8, 1e-4)


def test_a_frame_keeps_its_names_and_its_labels_are_aligned():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(dataset("iris"), columns=list("abcd"), index=np.arange(150) + 7)
    labels = pandas.Series(np.repeat([0, 1, 2], 50), frame.index)
    model = jaxpca.fit_groups(frame, labels[::-1], 2)[0]
    assert model.feature_names == tuple("abcd")
    assert_promise(model, dataset("iris")[:50])


@pytest.mark.parametrize(
    ("labels", "options", "error", "words"),
    [
        ([0, 0, 1, 1.5], {}, TypeError, "integers"),
        (["a", "a", "b", "b"], {}, ValueError, "np.unique"),
        ([0, 0, 1], {}, ValueError, "one for each row"),
        ([0, 0, 2, 1], {"n_groups": 2}, ValueError, "2 in row 2"),
        ([0, 0, 1, 20260105], {}, ValueError, r"only 4 rows.*np.unique\(labels, return_inverse"),
        ([-1] * 4, {}, ValueError, "negative"),
        ([0, 0, 1, 1], {}, ValueError, "NaN in row 3"),
    ],
)
def test_bad_input(labels, options, error, words):
    with pytest.raises(error, match=words):
        jaxpca.fit_groups(np.array([[0, 1], [2, 5], [1, 1], [np.nan, 0]]), labels, **options)


def test_traced_labels_need_n_groups():
    with pytest.raises(TypeError, match="n_groups"):
        jax.jit(jaxpca.fit_groups)(np.eye(4), np.arange(4))


def test_a_batch_shares_its_weights_and_outlives_a_short_element():
    x, weights = normal((2, 3, 20, 4)), f32(np.arange(20) % 3)
    for shared in weights, weights[None, None], np.stack([weights] * 3):
        models = jaxpca.fit_batch(x, 2, weights=shared)
        assert_promise(models[1, 2], x[1, 2], weights=weights)
    assert not np.asarray(jaxpca.transform(models, x, weights=weights))[:, :, ::3].any()
    models = jaxpca.fit_batch(x, 2, weights=np.stack([weights, f32(np.arange(20) < 1), weights]))
    assert models.info.converged.tolist() == [[True, False, True]] * 2
    assert np.isnan(models[:, 1].components).all()
    with pytest.raises(ValueError, match="one for each row"):
        jaxpca.fit_batch(x, 2, weights=np.ones((2, 20)))


def test_results_are_indexed_on_their_batch_axes():
    models = jaxpca.fit_batch(normal((2, 3, 20, 4)), 2)
    mask = np.array([[True, False, True], [False, True, False]])
    for index in 1, -1, (1, 2), np.s_[:, 0], np.s_[..., 1], np.s_[None, ::-1], [1, 0, 0], mask:
        places = np.arange(6).reshape(2, 3)[index]
        for result in models, jaxpca.summary(models), models.info:
            expected = element(result, np.unravel_index(places, (2, 3)))
            jax.tree.map(np.testing.assert_array_equal, result[index], expected)
    picked = jax.jit(lambda models, i: models[1, i].mean)(models, 2)
    np.testing.assert_array_equal(picked, models.mean[1, 2])
    for result, index in (models, 2), (models, (0, 0, 0)), (models[0, 0], 0), (models, "mean"):
        with pytest.raises(IndexError, match="batch axes"):
            result[index]
    with pytest.raises(TypeError, match="not iterable"):
        list(models)
