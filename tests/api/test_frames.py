"""Data frames, and their column names."""

import decimal
import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jaxpca
from jaxpca.sklearn import PCA
from tests.reference import assert_promise, f32, normal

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
    jax.tree.map(np.testing.assert_array_equal, model, plain)
    assert model.feature_names == ("a", "b", "c") and plain.feature_names is None
    assert len(jax.tree.leaves(model)) == 11
    assert jax.jit(lambda model: model)(model).feature_names is None


def test_mixed_columns_are_cast_in_silence(frame):
    columns = [np.arange(40), WIDE[:, 0] > 100, WIDE[:, 1].astype(float)]
    assert_promise(jaxpca.fit(frame(columns)), np.column_stack(columns))
    assert_promise(jaxpca.fit(frame([[decimal.Decimal(i) for i in (1, 2, 3, 4)], X[:, 1]])), X)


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


def test_other_names_are_taken_by_position_with_a_warning(frame):
    model = jaxpca.fit(frame(X))
    with pytest.warns(UserWarning, match="by position.*New: 'z'. Missing: 'b'"):
        scores = jaxpca.transform(model, frame(X, "az"))
    np.testing.assert_array_equal(scores, jaxpca.transform(model, X))
    np.testing.assert_allclose(jaxpca.inverse_transform(model, frame(f32(scores), "ba")), X, 1e-5)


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


def test_columns_of_numbers_are_never_read_entry_by_entry(monkeypatch):
    monkeypatch.delattr("jaxpca._api.containers._from_objects")
    nullable = pd.DataFrame(WIDE).astype("Float64")
    for data in nullable, nullable.assign(flag=True, count=pd.array([1] * 40, "Int8")):
        assert jaxpca.fit(data).info.converged


def test_repeated_names_and_empty_frames():
    twice = pd.DataFrame(WIDE, columns=list("aab"))
    model = jaxpca.fit(twice)
    np.testing.assert_array_equal(jaxpca.transform(model, twice), jaxpca.transform(model, WIDE))
    with pytest.warns(UserWarning, match="Some repeat"):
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
