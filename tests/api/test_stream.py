import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import jaxpca
from tests.plans import by
from tests.reference import assert_promise, axes, compilations, f32, with_spectrum

pytestmark = pytest.mark.usefixtures("implementation")

X = with_spectrum(1000, 5, offset=100)


def fit(source, **options):
    return jaxpca.fit_stream(source, 3, chunk_rows=256, **options)


def reusing_a_buffer():
    buffer = np.empty((250, 5), np.float32)
    for buffer[:] in np.split(X, 4):
        yield buffer


@pytest.mark.parametrize(
    "source",
    [
        X,
        sparse.coo_matrix(X),
        sparse.csc_array(X),
        pd.DataFrame(X),
        [X[:1], X[:0], sparse.csr_array(X[1:])],
        [jnp.asarray(part) for part in np.split(X, [256, 300, 556])],
    ],
)
def test_sources(source):
    assert_promise(fit(source), X)


def test_a_file_a_reused_buffer_and_single_rows(tmp_path):
    np.save(tmp_path / "x.npy", X)
    assert_promise(fit(np.load(tmp_path / "x.npy", mmap_mode="r")), X)
    assert_promise(fit(reusing_a_buffer()), X)
    model = jaxpca.fit_stream((row[None] for row in axes(3, 2, 1)), 2)
    np.testing.assert_allclose(model.explained_variance, [3.6, 1.6], rtol=1e-6)


def test_weights_and_options():
    x, weights = X.copy(), f32(np.arange(1000) % 3)
    x[300] = np.nan
    for source in x, np.array_split(x, 7):
        assert_promise(fit(source, weights=weights, scale=True), x, weights=weights, scale=True)


@by("numpy", "padded")
def test_uneven_chunks_do_not_recompile():
    fit([X])
    with compilations() as events:
        model = fit(np.split(X, np.cumsum(np.arange(40))))
    assert not events
    assert_promise(model, X)


def test_progress(capsys):
    fit(X, progress=True)
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        (
            [X[:300], X[:5], X[:9] * f32([[1]] * 7 + [[np.inf]] * 2)],
            {},
            ValueError,
            "chunk 2 has inf in its row 7.*row 312",
        ),
        (
            np.where(np.arange(1000)[:, None] == 600, np.nan, X),
            {},
            ValueError,
            "chunk 2 has NaN.*row 600",
        ),
        ([X, X[:, :4]], {}, ValueError, r"chunk 1 \(from row 1000\) has 4 columns"),
        ([X, X[0]], {}, ValueError, r"chunk 1.*shape \(m, d\)"),
        ([X, [["a"] * 5]], {}, ValueError, "chunk 1.*text"),
        ([X, X * 1j], {}, TypeError, "chunk 1.*complex"),
        ([], {}, ValueError, "empty"),
        ([X[:0]], {}, ValueError, "empty"),
        (X[:0], {}, ValueError, "empty"),
        ([X[:1]], {}, ValueError, "above ddof"),
        ([X[:, :2]], {}, ValueError, "n_components"),
        (X * 1e20, {}, ValueError, "too large for float32"),
        ("data.npy", {}, TypeError, "np.load"),
        (sparse.csr_array((10, 5_000_000)), {}, ValueError, "5000000×5000000"),
        ([X], {"weights": np.ones(999)}, ValueError, "more rows than the 999 weights"),
        ([X], {"weights": np.ones(1001)}, ValueError, "1000 rows.*1001 weights"),
    ],
)
def test_refuses(source, options, error, message):
    with pytest.raises(error, match=message):
        fit(source, **options)


def test_a_readers_own_error_gains_the_position():
    def failing():
        yield X
        raise OSError("the disk is gone")

    with pytest.raises(OSError, match="disk is gone") as caught:
        fit(failing())
    assert "chunk 1 (from row 1000)" in caught.value.__notes__[0]


def test_a_data_loader_gives_its_pairs_as_lists():
    mask = np.arange(1000) % 3 > 0
    assert_promise(fit([[X[:500], mask[:500]], [X[500:], mask[500:]]]), X[mask])
    assert_promise(fit([[X[:500]], [X[500:]]]), X)
    for parts in [X, X + 10], (X, X + 10), [X, X, X], [X, mask, X]:
        with pytest.raises(ValueError, match="chunk 0.*Leave labels out"):
            fit([parts])


def test_chunks_of_any_rank_with_their_masks():
    mask = np.arange(1000).reshape(20, 50) % 7 > 0
    x = np.where(mask[..., None], X.reshape(20, 50, 5), np.nan)
    pairs = list(zip(np.split(x, [3, 11]), np.split(mask, [3, 11]), strict=True))
    moments = jaxpca.init_moments(5)
    for chunk, kept in pairs:
        moments = jaxpca.update_moments(moments, chunk, weights=kept)
    for model in (
        fit(pairs),
        fit(jax.device_put(pairs)),
        fit(x, weights=mask),
        fit([chunk for chunk, _ in pairs], weights=mask),
        jaxpca.fit_moments(moments),
    ):
        assert_promise(model, X[mask.ravel()])
    weights = np.arange(1000) % 3
    assert_promise(fit(pairs, weights=weights), X, weights=weights * mask.ravel())
    with pytest.raises(ValueError, match="chunk 0.*boolean mask.*Leave labels out"):
        fit([(X, np.arange(1000) % 2)])
    with pytest.raises(ValueError, match="50 columns.*last axis"):
        jaxpca.update_moments(moments, x.mT)
