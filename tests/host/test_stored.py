"""Arrays of h5py, zarr, dask and xarray, and frames of sparse columns, against NumPy's."""

import jax
import numpy as np
import pytest
from scipy import sparse

import jaxpca
from tests.host.test_paths import traced_peak
from tests.reference import assert_promise, assert_relative, f32, normal, with_spectrum

X = f32(normal((200, 4)) * [4, 3, 2, 1])


@pytest.fixture(params=["h5py", "chunked h5py", "zarr", "dask", "xarray"])
def store(request, tmp_path):
    """From a NumPy array to one of that library, whose chunks cut both axes unevenly."""
    library = pytest.importorskip(request.param.split()[-1].replace("dask", "dask.array"))

    def stored(x):
        chunks = len(x) // 25 + 1, x.shape[1] * 2 // 3
        match request.param:
            case "zarr":
                return library.create_array(tmp_path / str(id(x)), data=x, chunks=chunks)
            case "dask":
                return library.from_array(x, chunks)
            case "xarray":
                return library.DataArray(x)
        file = library.File(tmp_path / str(id(x)), "w")
        return file.create_dataset("x", data=x, chunks=chunks if " " in request.param else None)

    return stored


def peak_of(call, *arguments):
    return traced_peak(lambda: call(*arguments))


def test_a_fit_and_its_scores_hold_a_small_share(store):
    x = np.random.default_rng(0).standard_normal((100_000, 100), "f4") / f32(np.arange(1, 101))
    stored = store(x)
    jaxpca.fit(store(X))  # which imports what the library needs
    model, peak = peak_of(jaxpca.fit, stored, 3)
    assert peak < 0.3 * x.nbytes
    assert_relative(model.components, jaxpca.fit(x, 3).components, 1e-5)
    for score in jaxpca.transform, jaxpca.hotelling_t2, jaxpca.q_residual, jaxpca.noise_variance:
        scores, peak = peak_of(score, model, stored)
        assert peak < 0.3 * x.nbytes
        assert_relative(scores, score(model, x), 1e-5)


@pytest.mark.parametrize("shape", [(300, 9), (30, 12_000), (600, 500)])
def test_every_route_with_weights_and_a_timestamp(store, shape):
    x = with_spectrum(*shape, dtype=float)
    x[:, 1], x[:, 2] = 1.7e9 + 1e5 * x[:, 1], 0.1
    weights = np.arange(len(x)) % 3
    x[0] = np.nan
    model, expected = (jaxpca.fit(a, 2, weights=weights) for a in (store(x), x))
    assert model.info.converged
    np.testing.assert_allclose(model.explained_variance, expected.explained_variance, rtol=1e-5)
    with pytest.raises(ValueError, match="NaN in row 0, column 0"):
        jaxpca.transform(model, store(x.copy()))


def test_compiled_code_and_missing_entries(store):
    assert_promise(jaxpca.fit(store(X), implementation="xla"), X)
    holed = np.where(normal(X.shape, seed=1) > 1.5, np.nan, X)
    model, stored = jaxpca.fit_missing(holed, 2), store(holed)
    scores = jaxpca.transform(model, holed)
    assert_relative(jaxpca.transform(model, stored), scores, 1e-6)
    assert_relative(jax.jit(lambda model: jaxpca.transform(model, stored))(model), scores, 1e-5)


def test_a_mask_inside_a_dask_array():
    da = pytest.importorskip("dask.array")
    filled = np.where(np.arange(200)[:, None] == [-1, 170, -1, -1], -999, X)
    masked = da.ma.masked_equal(da.from_array(filled, chunks=50), -999)
    for call in jaxpca.fit, jaxpca.fit_stream, jaxpca.covariance, jaxpca.fit_batch:
        with pytest.raises(ValueError, match="masked array"):
            call(masked)
    model, holed = jaxpca.fit_missing(masked, 2), np.where(filled == -999, np.nan, X)
    assert_relative(model.components, jaxpca.fit_missing(holed, 2).components, 1e-6)
    assert_relative(jaxpca.transform(model, masked), jaxpca.transform(model, holed), 1e-6)


def test_dask_arrays_and_frames_of_unknown_length():
    pandas, da, dd = map(pytest.importorskip, ("pandas", "dask.array", "dask.dataframe"))
    frame = pandas.DataFrame(X, columns=list("abcd"), index=np.arange(200) + 7)
    array, lazy = da.from_array(X, (50, 3)), dd.from_pandas(frame, npartitions=3)
    for data in array[array[:, 0] > -2], lazy[lazy.a > -2]:
        for fit in jaxpca.fit, jaxpca.fit_stream:
            assert_promise(model := fit(data), X[X[:, 0] > -2])
            assert model.feature_names == (tuple("abcd") if hasattr(data, "columns") else None)
    weights = pandas.Series(np.arange(200) % 3, frame.index)
    assert_promise(jaxpca.fit(lazy, weights=weights[::-1]), X, weights=weights)


def test_an_xarray_is_aligned_by_its_coordinates():
    xarray = pytest.importorskip("xarray")
    coordinates = {"time": np.arange(200) * 6, "lat": [60, 20, -20, -60]}
    field = xarray.DataArray(X, coordinates, ("time", "lat"))
    weights, scale = field.time % 5, abs(field.lat) + field.lat / 2
    model = jaxpca.fit(field, 2, weights=weights[::-1], scale=scale.sortby("lat"))
    assert model.feature_names == (60, 20, -20, -60)
    assert_promise(jaxpca.fit(field, weights=weights[::-1]), X, weights=weights.values)
    np.testing.assert_array_equal(model.scale, scale)
    for data in field.sortby("lat"), field.sortby("lat").chunk(time=64):
        assert_relative(jaxpca.transform(model, data), jaxpca.transform(model, X), 1e-6)
    assert_relative(jaxpca.transform(model, field[0, ::-1]), jaxpca.transform(model, X[0]), 1e-6)
    with pytest.raises(ValueError, match="names in x differ"):
        jaxpca.transform(model, field.assign_coords(lat=[1, 2, 3, 4]))


def test_a_frame_of_sparse_columns():
    pandas = pytest.importorskip("pandas")
    counts = sparse.random_array((20_000, 300), density=0.002, rng=0, format="csc")

    def frame(x, fill):
        columns = (pandas.arrays.SparseArray(column, fill_value=fill) for column in x.T)
        return pandas.DataFrame({f"word {j}": column for j, column in enumerate(columns)})

    words = frame(counts.toarray(), 0)
    model, peak = peak_of(jaxpca.fit, words, 3)
    assert peak < 0.3 * 20_000 * 300 * 8 and model.feature_names == tuple(words)
    assert_promise(model, counts.toarray())
    scores = jaxpca.transform(model, words.iloc[:, ::-1])
    assert_relative(scores, jaxpca.transform(model, counts), 1e-6)
    assert_promise(jaxpca.fit(frame(X.round(), 1)), X.round())  # whose absent entries are not 0
    mixed = frame(X.round(), 0).assign(flag=pandas.arrays.SparseArray(X[:, 0] > 1))
    assert_promise(jaxpca.fit(mixed), np.c_[X.round(), X[:, 0] > 1])
