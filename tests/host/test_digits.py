"""float64 and integer data keep their digits without `jax_enable_x64`."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.sparse import BCOO
from scipy import sparse

import jaxpca
from jaxpca.sklearn import PCA
from tests.plans import by
from tests.reference import assert_promise, assert_relative, element, f32, normal, pca

pytestmark = pytest.mark.filterwarnings("error")

# A minute of timestamps beside small counts, and the same from a start of 0.
NEAR = np.c_[np.arange(256) * 60 // 256, np.random.default_rng(0).integers(0, [9, 5], (256, 2))]
VALUES, COMPONENTS = pca(NEAR)
SCORES = (NEAR - NEAR.mean(0)) @ COMPONENTS.T
EVERY_WAY = by("numpy", "xla", "padded")


def far(dtype, start=1_700_000_000):
    return NEAR.astype(dtype) + np.array([start, 0, 0], dtype)


@pytest.mark.sampled
@EVERY_WAY
@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, float, ">f8"])
def test_variances_and_scores(dtype):
    x = far(dtype).astype(dtype)
    moments = jaxpca.update_moments(jaxpca.init_moments(3), x[:100])
    moments = jaxpca.update_moments(moments, x[100:].reshape(2, -1, 3))
    for model in (
        jaxpca.fit(x),
        jaxpca.fit(sparse.csr_array(x.astype(x.dtype.newbyteorder("=")))),
        jaxpca.fit_stream(row[None] for row in x),
        jaxpca.fit_missing(x, 3),
        element(jaxpca.fit_batch([x, x]), 1),
        jaxpca.fit_covariance(jaxpca.covariance(x).tolist(), mean=x.mean(0)),
    ):
        assert model.components.dtype == np.float32 and model.info.converged
        np.testing.assert_allclose(model.explained_variance, VALUES, rtol=1e-5)
        np.testing.assert_allclose(jaxpca.transform(model, x), SCORES, atol=2e-4)
    np.testing.assert_allclose(jaxpca.fit_moments(moments).explained_variance, VALUES, rtol=1e-5)
    np.testing.assert_allclose(jaxpca.transform(jaxpca.fit_moments(moments), x), SCORES, atol=2e-4)


@pytest.mark.sampled
@EVERY_WAY
def test_every_function_of_rows():
    x, near = far(float), f32(NEAR)
    model, reference = jaxpca.fit(x, 2), jaxpca.fit(near, 2)
    for function in jaxpca.hotelling_t2, jaxpca.q_residual, jaxpca.noise_variance:
        assert_relative(function(model, x), function(reference, near), 1e-5)
    for rows, same in (x[7], near[7]), (x.reshape(4, -1, 3), near.reshape(4, -1, 3)):
        expected = jaxpca.log_likelihood(reference, same, 1.0)
        assert_relative(jaxpca.log_likelihood(model, rows, 1.0), expected, 1e-5)
    assert_relative(jaxpca.transform(model, sparse.csr_array(x)), SCORES[:, :2], 1e-5)
    strays = np.r_[x, np.zeros((1, 3))]  # which spoil no other row's scores
    assert_relative(jaxpca.transform(model, strays)[:-1], SCORES[:, :2], 1e-5)
    for function in jaxpca.center, jaxpca.covariance, jaxpca.whitening_matrix:
        assert_relative(function(x), function(near), 1e-5)
    assert_relative(jaxpca.projection_variance(COMPONENTS[0], x), VALUES[0], 1e-5)
    assert_relative(jaxpca.maximize_variance(x).explained_variance, VALUES[:1], 1e-5)
    assert jaxpca.verify(model, x).certified
    holes = np.where(np.arange(x.size).reshape(x.shape) % 7, 1, np.nan)
    filled = jaxpca.impute(jaxpca.fit_missing(x * holes, 1), x * holes)
    expected = jaxpca.impute(jaxpca.fit_missing(near * holes, 1), near * holes)
    assert_relative(filled[:, 1:], expected[:, 1:], 1e-3)
    np.testing.assert_allclose(filled[:, 0], x[:, 0], rtol=1e-7)


@EVERY_WAY
def test_nanoseconds_weights_and_scaling():
    np.testing.assert_allclose(
        jaxpca.fit(far(np.int64, 17 * 10**17)).explained_variance, VALUES, 1e-5
    )
    x, weights = (
        np.c_[far(float), 0.1 * np.arange(256) / np.maximum(np.arange(256), 1)],
        np.arange(256) % 5,
    )
    x[weights == 0] = 0
    expected = np.r_[pca(NEAR, weights=weights, scale=True)[0], 0]
    for given in weights, jnp.asarray(weights):
        model = jaxpca.fit(x, weights=given, scale=True)
        np.testing.assert_allclose(model.explained_variance, expected, rtol=1e-5)


@pytest.mark.sampled
@EVERY_WAY
def test_moments_tell_a_timestamp_from_a_constant(tmp_path):
    x, expected = np.c_[far(float), np.full(256, 0.1)], np.r_[pca(NEAR, scale=True)[0], 0]
    first, second = (jaxpca.update_moments(jaxpca.init_moments(4), a) for a in np.split(x, 2))
    jaxpca.save(tmp_path / "first", first)
    for model in (
        jaxpca.fit_moments(jaxpca.merge_moments(first, second), scale=True),
        jaxpca.fit_moments(
            jaxpca.update_moments(jaxpca.load(tmp_path / "first"), x[128:]), scale=True
        ),
        jaxpca.fit_stream(x, scale=True, chunk_rows=100),
    ):
        np.testing.assert_allclose(model.explained_variance, expected, rtol=1e-5)
        assert_relative(jaxpca.transform(model, x).var(0, ddof=1), expected, 1e-5)
    assert_relative(
        jaxpca.projector(first, 1, scale=True), jaxpca.projector(x[:128], 1, scale=True), 1e-4
    )


def test_float64_moments_keep_a_timestamp_when_they_are_loaded_as_float32(tmp_path):
    with jax.enable_x64(True):
        jaxpca.save(tmp_path / "wide", jaxpca.update_moments(jaxpca.init_moments(3), far(float)))
    with pytest.warns(UserWarning, match="jax_enable_x64"):
        moments = jaxpca.load(tmp_path / "wide")
    found = jaxpca.fit_moments(moments, scale=True).explained_variance
    np.testing.assert_allclose(found, pca(NEAR, scale=True)[0], rtol=1e-5)


def test_an_outlier_is_not_taken_for_the_origin(implementation):
    x, mask = NEAR.astype(float), np.isin(np.arange(256), [0, 1, 2, 3])
    model = jaxpca.fit(x)
    x[0] = 1e12
    assert_relative(jaxpca.transform(model, x, weights=mask)[1:4], SCORES[1:4], 1e-5)


def test_inside_a_trace():
    x, weights = far(float), f32(np.arange(512).reshape(2, -1) % 3)
    models = jax.jit(jax.vmap(lambda w: jaxpca.fit(x, weights=w)))(weights)
    np.testing.assert_allclose(models.explained_variance[1], pca(NEAR, weights=weights[1])[0], 1e-5)
    np.testing.assert_allclose(models.mean[:, 0], 1.7e9, rtol=1e-7)


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
def test_integers_on_the_device(dtype):
    x, mask = jnp.asarray(far(dtype)), jnp.arange(300) < 256
    padded = jnp.pad(x, ((0, 44), (0, 0)))
    for model in (
        jaxpca.fit(x),
        jax.jit(jaxpca.fit)(padded, weights=mask),
        element(jax.vmap(jaxpca.fit)(jnp.stack([x, x])), 1),
        jaxpca.fit_stream([x[:128], x[128:]]),
        jaxpca.fit(BCOO.fromdense(x)),
        jaxpca.fit(BCOO.fromdense(padded), weights=mask),
        jaxpca.fit_moments(jaxpca.update_moments(jaxpca.init_moments(3), x.reshape(2, -1, 3))),
    ):
        np.testing.assert_allclose(model.explained_variance, VALUES, rtol=1e-5)
        np.testing.assert_allclose(model.mean, far(float).mean(0), rtol=1e-6)
    assert_relative(jaxpca.covariance(x), np.cov(NEAR.T), 1e-5)


def test_an_exact_mean_is_kept_only_where_it_is_needed(tmp_path, implementation):
    x, ordinary = far(float), np.c_[normal((50, 2), float) + 100, np.full(50, 1 / 3)]
    assert all(isinstance(a, jax.Array) for a in jax.tree.leaves(jaxpca.fit(ordinary)))
    assert isinstance(jaxpca.fit(f32(x)).mean, jax.Array)
    model = jaxpca.fit(x)
    jaxpca.save(tmp_path / "model", model)
    for copy in jaxpca.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        np.testing.assert_allclose(jaxpca.transform(jaxpca.truncate(copy, 3), x), SCORES, atol=2e-4)


@pytest.mark.parametrize("size", [1e300, 1e-300])
def test_values_beyond_float32_are_never_silent(size):
    x = normal((10, 3), float) * size
    if jax.default_backend() == "cpu":
        assert not jaxpca.fit(x).info.converged
    for call in (
        lambda: jaxpca.fit(x, implementation="xla"),
        lambda: jaxpca.fit(sparse.csr_array(x), implementation="xla"),
        lambda: jaxpca.fit_batch([x / size, x]),
        lambda: jaxpca.fit_batch([np.c_[x / size, x]], scale=True),
        lambda: jaxpca.fit_stream([x]),
        lambda: jaxpca.update_moments(jaxpca.init_moments(3), x),
        lambda: jaxpca.eigenpairs(np.eye(3) * size),
    ):
        with pytest.raises(ValueError, match="too (large|small).*jax_enable_x64"):
            call()


def test_an_entry_that_underflows_is_harmless(implementation):
    x = np.c_[normal((10, 2), float), np.full(10, 1e-60)]
    assert_promise(jaxpca.fit(x, 2), f32(x))


@pytest.mark.sampled
@pytest.mark.parametrize("values", [np.array([200, 100, 3, 7], np.uint8), np.ones(4, bool)])
def test_repeated_sparse_entries_add_up_as_in_a_dense_copy(values, implementation):
    x = sparse.coo_array((values, ([0, 0, 1, 2], [0, 0, 1, 0])), shape=(4, 2))
    expected = pca(x.toarray())[0]
    on_device = BCOO((jnp.asarray(values), jnp.c_[x.coords]), shape=x.shape)
    for model in jaxpca.fit(x), jaxpca.fit(on_device), jaxpca.fit_stream(x):
        np.testing.assert_allclose(model.explained_variance, expected, rtol=1e-5)
    for pca_ in PCA().fit(x), PCA().partial_fit(x):
        np.testing.assert_allclose(pca_.explained_variance_, expected, rtol=1e-5)
