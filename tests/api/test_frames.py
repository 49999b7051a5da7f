"""Data frames, and their column names."""

import decimal
import pickle
import tracemalloc

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jaxpca
from jaxpca.sklearn import PCA
from tests.reference import assert_promise, element, f32, normal, pca

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X = f32([[1, 10], [2, 30], [3, 20], [4, 60]])
WIDE = normal((40, 3)) * f32([1, 5, 20]) + f32([100, 0, -7])
MAKERS = pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch


@pytest.fixture(params=MAKERS, ids=["pandas", "polars", "table", "batch"])
def frame(request):
    """Makes the columns of `x` called `names` into a frame, in the order `shown`."""

    def make(x, names="abc", shown=None):
        columns = dict(zip(names, x if isinstance(x, list) else x.T.copy(), strict=False))
        return request.param({name: columns[name] for name in shown or columns})

    return make


def test_a_frame_gives_the_arrays_result(frame):
    model, plain = jaxpca.fit(frame(WIDE)), jaxpca.fit(WIDE)
    jax.tree.map(np.testing.assert_array_equal, *map(jax.tree.leaves, (model, plain)))
    assert model.feature_names == ("a", "b", "c") and plain.feature_names is None
    assert len(jax.tree.leaves(model)) == 11
    assert jax.jit(lambda model: model)(model).feature_names == ("a", "b", "c")


def test_mixed_columns_are_cast_in_silence(frame):
    columns = [np.arange(40), WIDE[:, 0] > 100, WIDE[:, 1].astype(float)]
    assert_promise(jaxpca.fit(frame(columns)), np.column_stack(columns))
    assert_promise(jaxpca.fit(frame([[decimal.Decimal(i) for i in (1, 2, 3, 4)], X[:, 1]])), X)


@pytest.mark.sampled
def test_reordered_columns_are_aligned(frame):
    scores = jaxpca.transform(jaxpca.fit(frame(X)), frame(X, shown="ba"))
    np.testing.assert_allclose(scores[0], [-20.05, -0.498], atol=5e-3)
    model, turned = jaxpca.fit(frame(WIDE), 2), frame(WIDE, shown="cab")
    for function in jaxpca.hotelling_t2, jaxpca.q_residual, jaxpca.noise_variance:
        np.testing.assert_allclose(function(model, turned), function(model, WIDE), rtol=1e-6)
    assert jaxpca.verify(model, turned).ok
    assert jaxpca.verify(model, jaxpca.update_moments(jaxpca.init_moments(3), turned)).ok
    both = jaxpca.fit_batch([frame(WIDE), turned])
    np.testing.assert_array_equal(*both.components)
    assert both.feature_names == ("a", "b", "c")


def test_other_names_are_refused(frame):
    model, renamed = jaxpca.fit(frame(WIDE)), frame(WIDE, "abz", shown="zab")
    moments = jaxpca.update_moments(jaxpca.init_moments(3), frame(WIDE))
    for call in (
        lambda: jaxpca.transform(model, renamed),
        lambda: jaxpca.q_residual(model, renamed),
        lambda: jaxpca.impute(model, renamed),
        lambda: jaxpca.verify(model, renamed),
        lambda: jaxpca.update_moments(moments, renamed),
        lambda: jaxpca.merge_moments(
            moments, jaxpca.update_moments(jaxpca.init_moments(3), renamed)
        ),
        lambda: jaxpca.fit_batch([frame(WIDE), renamed]),
        lambda: jaxpca.fit_stream([frame(WIDE), renamed]),
        lambda: jaxpca.fit_stream([WIDE, frame(WIDE), renamed]),
    ):
        with pytest.raises(ValueError, match=r"New: 'z'. Missing: 'c'.*\.to_numpy\(\)"):
            call()
    scores = f32(jaxpca.transform(model, WIDE))
    np.testing.assert_allclose(
        jaxpca.inverse_transform(model, frame(scores, "cba")), WIDE, 1e-3, 1e-4
    )


@pytest.mark.parametrize("unnamed", [pd.DataFrame(WIDE), pl.DataFrame(WIDE)])
def test_default_labels_are_no_names(frame, unnamed, tmp_path):
    model, expected = jaxpca.fit(unnamed), jaxpca.transform(jaxpca.fit(WIDE), WIDE)
    assert model.feature_names is None
    np.testing.assert_array_equal(jaxpca.transform(model, frame(WIDE)), expected)
    np.testing.assert_array_equal(jaxpca.transform(jaxpca.fit(frame(WIDE)), unnamed), expected)
    assert jaxpca.fit_stream([unnamed, frame(WIDE)]).feature_names == ("a", "b", "c")
    # They still show that the columns were reordered.
    jaxpca.save(tmp_path / "model", model)
    for copy in model, jaxpca.load(tmp_path / "model"), jaxpca.truncate(model, 3):
        turned = unnamed[list(unnamed.columns)[::-1]]
        np.testing.assert_array_equal(jaxpca.transform(copy, turned), expected)


NAMED = pd.DataFrame(WIDE, columns=list("abc"), index=[f"row {i}" for i in range(40)])
TURNED = NAMED[list("cab")]


@pytest.mark.sampled
def test_a_labelled_row_is_aligned(implementation):
    model, row = jaxpca.fit(NAMED, 2), TURNED.iloc[0]
    for function in jaxpca.transform, jaxpca.hotelling_t2, jaxpca.q_residual:
        np.testing.assert_array_equal(function(model, row), function(model, WIDE[0]))
    holed = row.where(row.index != "a")
    filled = jaxpca.impute(model, np.where([1, 0, 0], np.nan, WIDE[0]))
    np.testing.assert_allclose(jaxpca.impute(model, holed), filled[np.array([2, 0, 1])], rtol=1e-6)
    moments = jaxpca.update_moments(jaxpca.init_moments(3), NAMED[1:])
    assert_promise(jaxpca.fit_moments(jaxpca.update_moments(moments, row)), WIDE)
    assert_promise(jaxpca.fit([NAMED.iloc[0], *(row for _, row in TURNED[1:].iterrows())]), WIDE)
    with pytest.raises(ValueError, match="New: 'z'"):
        jaxpca.transform(model, row.rename({"a": "z"}))


@pytest.mark.sampled
def test_labelled_options_are_aligned(implementation):
    scale, exact = TURNED.std(), pca(WIDE, scale=True)
    moments = jaxpca.update_moments(jaxpca.init_moments(3), NAMED)
    for found in (
        jaxpca.fit(NAMED, scale=scale),
        element(jaxpca.fit_batch([NAMED], scale=scale), 0),
        jaxpca.fit_stream([NAMED], scale=scale),
        jaxpca.fit_moments(moments, scale=scale),
        jaxpca.fit_covariance(NAMED.cov(), scale=scale),
        jaxpca.fit_missing(NAMED, 3, scale=scale),
        jaxpca.maximize_variance(NAMED, 3, scale=scale),
    ):
        np.testing.assert_allclose(found.explained_variance, exact[0], rtol=1e-4)
    for function, options in (jaxpca.whitening_matrix, {}), (jaxpca.projector, {"n_components": 1}):
        expected = function(WIDE, scale=NAMED.std().to_numpy(), **options)
        np.testing.assert_array_equal(function(NAMED, scale=scale, **options), expected)
    values, components = pca(WIDE, 2)
    directions = pd.DataFrame(-components, columns=NAMED.columns)[list("bca")]
    np.testing.assert_allclose(
        jaxpca.fit(NAMED, 2, init=directions).components, -components, 0, 1e-5
    )
    np.testing.assert_allclose(jaxpca.projection_variance(directions, NAMED), values.sum(), 1e-5)
    assert jaxpca.verify(directions, NAMED).ok


def test_a_labelled_covariance_is_aligned_and_keeps_its_names():
    for cov in NAMED.cov(), NAMED.cov().loc[list("bca")]:
        model = jaxpca.fit_covariance(cov, mean=TURNED.mean(), n_samples=40)
        assert model.feature_names == ("a", "b", "c")
        assert_promise(model, WIDE)
        np.testing.assert_allclose(jaxpca.eigenpairs(cov).values, pca(WIDE)[0], rtol=1e-4)
    assert_promise(
        element(jaxpca.fit_covariance([NAMED.cov(), TURNED.cov()], mean=NAMED.mean()), 1), WIDE
    )
    with pytest.raises(ValueError, match="index of cov.*New: 'z'"):
        jaxpca.fit_covariance(NAMED.cov().rename(index={"a": "z"}))


@pytest.mark.parametrize("rows", [NAMED, NAMED.reset_index(drop=True)])
def test_labelled_weights_are_aligned_by_their_index(rows):
    weights = np.arange(40) % 4
    shuffled = pd.Series(weights, rows.index).sample(frac=1, random_state=0)
    moments = jaxpca.update_moments(jaxpca.init_moments(3), rows, weights=shuffled)
    for model in (
        jaxpca.fit(rows, weights=shuffled),
        jaxpca.fit(rows[::-1], weights=shuffled.sort_index()),
        element(jaxpca.fit_batch([rows, rows], weights=[shuffled, shuffled[::-1]]), 1),
        jaxpca.fit_stream(rows, weights=shuffled),
        jaxpca.fit_stream([rows[:15], rows[15:]], weights=shuffled),
        jaxpca.fit_moments(moments),
    ):
        assert_promise(model, WIDE, weights=weights)
    assert_promise(jaxpca.fit(rows[5:], weights=shuffled), WIDE[5:], weights=weights[5:])
    scores = jaxpca.transform(model, rows, weights=shuffled)
    assert (np.asarray(scores).any(1) == (weights != 0)).all()


def test_weights_with_another_index():
    weights = np.arange(40) % 4
    assert_promise(jaxpca.fit(NAMED, weights=pd.Series(weights)), WIDE, weights=weights)
    with pytest.raises(ValueError, match=r"index of the weights.*Missing: 'row 0'.*to_numpy"):
        jaxpca.fit(NAMED, weights=pd.Series(weights, np.arange(40) + 100))


def test_streams_and_moments_align_their_chunks(frame):
    chunks = frame(WIDE[:15]), frame(WIDE[15:], shown="cab")
    first, second = (jaxpca.update_moments(jaxpca.init_moments(3), chunk) for chunk in chunks)
    for model in (
        jaxpca.fit_stream(iter(chunks)),
        jaxpca.fit_stream(frame(WIDE), chunk_rows=16),
        jaxpca.fit_moments(jaxpca.update_moments(first, chunks[1])),
        jaxpca.fit_moments(jaxpca.merge_moments(first, second)),
    ):
        assert_promise(model, WIDE)
        assert model.feature_names == ("a", "b", "c")


def test_a_null_is_nan(frame):
    holed = frame([[1, 2, 3, 4, 5], [10, 30, 20, 60, None]])
    assert_promise(jaxpca.fit(holed, weights=[1, 1, 1, 1, 0]), X)
    for data in holed, frame([[1, 2, 3, 4, 5], [True, False, True, True, None]]):
        with pytest.raises(ValueError, match="NaN in row 4, column 1.*fit_missing"):
            jaxpca.fit(data)


@pytest.mark.parametrize(
    "column",
    [["1", "2"], np.array([0, 1], "M8[ms]"), np.array([0, 1], "m8[ms]"), [[1, 2], [3, 4]]],
)
def test_a_column_of_another_kind_is_named(frame, column):
    with pytest.raises(ValueError, match="column 'b'.*text"):
        jaxpca.fit(frame([[1, 2], column]))


def test_the_estimator_refuses_times_too():
    with pytest.raises(ValueError, match="column 'when'"):
        PCA().fit(pl.DataFrame({"a": [1, 2], "when": np.array([0, 1], "M8[ms]")}))


@pytest.mark.parametrize("dtype", ["Int64", "Float32", "int64[pyarrow]", "category", object])
def test_the_dtypes_of_pandas(dtype):
    holed = pd.DataFrame([*X.astype(int).tolist(), [5, pd.NA]], dtype=object).astype(dtype)
    for data in holed, holed.astype(object).to_numpy():
        assert_promise(jaxpca.fit(data, weights=pd.Series([1, 1, 1, 1, 0], dtype="Int64")), X)
        with pytest.raises(ValueError, match="NaN in row 4"):
            jaxpca.fit(data)


def test_columns_of_numbers_are_never_read_entry_by_entry():
    """A Python object for each entry would take 32 bytes."""
    nullable = pd.DataFrame(normal((50_000, 8), float)).astype("Float64")
    for data in nullable, nullable.assign(flag=True, count=pd.array([1] * 50_000, "Int8")):
        tracemalloc.start()
        model = jaxpca.fit(data)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert model.info.converged and peak < 28 * data.size


def test_repeated_names_and_empty_frames():
    twice = pd.DataFrame(WIDE, columns=list("aab"))
    model = jaxpca.fit(twice)
    np.testing.assert_array_equal(jaxpca.transform(model, twice), jaxpca.transform(model, WIDE))
    with pytest.raises(ValueError, match="Some repeat"):
        jaxpca.transform(model, twice.iloc[:, ::-1])
    with pytest.raises(ValueError, match="empty axis"):
        jaxpca.fit(twice[:0])
    with pytest.raises(TypeError, match="LazyFrame.*Collect"):
        jaxpca.fit(pl.LazyFrame({"a": [1, 2]}))


@pytest.mark.parametrize(
    "labels",
    [
        ["größe\n", "$x$\0", "007"],
        [3, 1, 2],
        [400.5, 401.0, np.nan],
        pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)]),
        pd.date_range("2020", periods=3),
    ],
)
def test_names_of_any_kind_are_kept(labels, tmp_path):
    data = pd.DataFrame(WIDE, columns=labels)
    model = jaxpca.truncate(jaxpca.fit(data), 2)
    jaxpca.save(tmp_path / "model", model)
    for copy in jaxpca.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert copy.feature_names == model.feature_names
        scores = jaxpca.transform(copy, data.iloc[:, [2, 0, 1]])
        np.testing.assert_array_equal(scores, jaxpca.transform(model, WIDE))


def test_a_summary_shows_the_names():
    table = repr(jaxpca.summary(jaxpca.fit(pd.DataFrame(X, columns=["{age}", "two\nlines"]))))
    assert [line.split()[0] for line in table.splitlines()[-2:]] == ["{age}", r"'two\nlines'"]
