import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import multivariate_normal

import jaxpca
from tests.reference import (
    assert_promise,
    assert_relative,
    assert_signs,
    central,
    compilations,
    dataset,
    element,
    f32,
    normal,
    pca,
    wide_dtype,
    with_spectrum,
)


def low_rank(seed=0, noise=0.1):
    x = with_spectrum(500, 60, np.logspace(4, 0, 5), float, seed)
    return f32(x + noise * normal(x.shape, float, seed + 7))


def holed(x, share=0.3, seed=0):
    return np.where(np.random.default_rng(seed).random(x.shape) < share, np.nan, x)


def error(model, data, x):
    filled, lost = np.asarray(jaxpca.impute(model, data)), np.isnan(data)
    np.testing.assert_array_equal(filled[~lost], data[~lost])
    return np.sqrt(np.mean(abs(filled - x)[lost] ** 2))


def normal_of(model):
    """Its mean and covariance."""
    v, values, scale = map(wide_dtype, (model.components, model.explained_variance, model.scale))
    k, d = v.shape
    noise = (float(model.total_variance) - values.sum()) / (d - k) if k < d else 0
    covariance = (v.conj().T * (values - noise)) @ v + noise * np.eye(d)
    return wide_dtype(model.mean), covariance * scale * scale[:, None]


def conditioned(model, data):
    """The rows' conditional means and covariances, from the whole covariance."""
    mean, covariance = normal_of(model)
    rows, doubts = np.array(data, mean.dtype), []
    for row in rows:
        seen = ~np.isnan(row)
        gain = np.linalg.solve(covariance[seen][:, seen], covariance[seen])
        row[:] = mean + (row - mean)[seen] @ gain
        doubts.append(covariance - covariance[:, seen] @ gain)
    return rows, np.array(doubts)


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(4))
def test_a_dominant_component_does_not_hide_the_small_ones(seed):
    x = low_rank(seed)
    for size, offset in (1, 0), (1, 1e4), (1e-15, 0), (1e14, 0):
        whole = f32(x * size + offset)
        data = holed(whole, seed=seed)
        model = jaxpca.fit_missing(data, 5)
        assert model.info.converged and error(model, data, whole) < 0.12 * size
        np.testing.assert_allclose(model.explained_variance, pca(whole, 5)[0], rtol=0.03)
        assert_signs(model.components)


def test_digits():
    """statsmodels' "fill-em" has an error of 3.15 here."""
    data = holed(dataset("digits"), 0.2)
    model = jaxpca.fit_missing(data, 10)
    assert model.info.converged and error(model, data, dataset("digits")) < 3.05


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("dtype", "k", "options"),
    [(float, 2, {}), (float, 6, {"scale": True}), (complex, 2, {"center": False})],
)
def test_the_model_is_the_fit_of_the_covariance_that_it_expects(x64, dtype, k, options):
    """So it is the most likely one. The weights stand for so many rows that the prior vanishes."""
    x = with_spectrum(120, 6, [9, 5, 2, 1, 0.8, 0.6], dtype)
    data, weights = holed(x, 0.15), np.arange(120) % 3 * 0.7e9
    model = jaxpca.fit_missing(data, k, weights=weights, ddof=0, **options)
    rows, doubts = conditioned(model, data)
    np.testing.assert_allclose(jaxpca.impute(model, data), rows, atol=1e-9)
    shares, y = weights / weights.sum(), rows - model.mean
    expected = (y.conj().T * shares) @ y + np.tensordot(shares, doubts, 1)
    expected, v = expected / model.scale / model.scale[:, None], model.components
    assert model.info.converged
    assert_relative(model.mean, shares @ rows * options.get("center", True), 1e-6)
    assert_relative(model.explained_variance, np.linalg.eigvalsh(expected)[::-1][:k], 1e-6)
    assert_relative(v @ expected, model.explained_variance[:, None] * v, 1e-6)
    assert_relative(model.total_variance, np.trace(expected), 1e-6)
    if "scale" in options:
        deviations = np.ma.average(np.ma.masked_invalid(data), 0, weights) - data
        squares = np.ma.average(np.ma.masked_invalid(deviations**2), 0, weights)
        assert_relative(model.scale, np.sqrt(squares), 1e-9)


def test_with_nothing_missing_it_is_fit():
    model = jaxpca.fit_missing(low_rank(), 5)
    assert_promise(model, low_rank())
    assert model.info.steps == 0
    assert_promise(
        jaxpca.fit_missing(holed(np.full((500, 60), 0.1, "f4")), 5), f32([[0.1] * 60] * 2)
    )


@pytest.mark.sampled
@pytest.mark.parametrize("share", [0, 0.3])
def test_empty_rows_and_columns(share):
    sea = holed(low_rank(), share)
    field = np.pad(sea, ((3, 0), (2, 0)), constant_values=np.nan)
    model, plain = jaxpca.fit_missing(field, 5), jaxpca.fit_missing(sea, 5)
    assert model.info.converged and model.n_samples == 500
    assert not model.components[:, :2].any()
    np.testing.assert_allclose(model.explained_variance, plain.explained_variance, rtol=1e-3)
    filled = jaxpca.impute(model, field)
    assert np.isnan(filled[:, :2]).all()
    np.testing.assert_allclose(filled[0, 2:], plain.mean, atol=1e-4)
    np.testing.assert_allclose(filled[3:, 2:], jaxpca.impute(plain, sea), atol=2e-3)

    masked = np.ma.masked_invalid(field)
    assert_relative(jaxpca.transform(model, masked)[3:], jaxpca.transform(plain, sea), 1e-3)

    def likelihood(model, rows):
        return jaxpca.log_likelihood(model, rows, 0.01)

    for rows in filled[3:], np.asarray(filled[3:]):
        for function in jaxpca.transform, jaxpca.noise_variance, likelihood:
            assert_relative(function(model, rows), function(plain, rows[:, 2:]), 1e-3)


def test_exact_data_and_more_components_than_its_rank():
    x = low_rank(noise=0)
    model = jaxpca.fit_missing(holed(x), 8)
    assert model.info.converged and error(model, holed(x), x) < 1e-3
    assert model.explained_variance[4] > 0.99 and not model.explained_variance[5:].any()
    np.testing.assert_allclose(model.components @ model.components.T, np.eye(8), atol=1e-5)


def test_out_of_steps_it_says_so():
    model = jaxpca.fit_missing(holed(low_rank()), 5, max_steps=10)
    assert not model.info.converged and model.info.steps == 10 and model.info.residual > 0.01
    assert np.isfinite(model.components).all()


def test_under_vmap_a_fault_spoils_only_its_element():
    x = np.stack([holed(dataset("iris"), share) for share in (0.2, 0, 0.2, 1, 0.2)])
    x[2, 0, 0], weights = np.inf, jnp.ones((5, 150)).at[4, 0].set(-1)
    models = jax.vmap(lambda x, w: jaxpca.fit_missing(x, 2, weights=w))(jnp.asarray(x), weights)
    assert models.info.converged.tolist() == [True, True, False, False, False]
    assert np.isnan(models.components[2:]).all() and np.isnan(models.explained_variance[2:]).all()
    assert_promise(element(models, 1), x[1])
    filled = jaxpca.impute(models, jnp.asarray(x))
    assert_relative(filled[0], jaxpca.impute(jaxpca.fit_missing(x[0], 2), x[0]), 1e-4)
    np.testing.assert_array_equal(filled[2:], x[2:])


def test_derivatives(x64):
    x = with_spectrum(40, 5, [9, 4, 1, 0.5, 0.3], float)
    weights, direction = jnp.linspace(0.5, 2, 40), normal(x.shape, float, 3)

    @jax.jit
    def loss(t, data):
        data += t * direction
        model = jaxpca.fit_missing(data, 2, weights=weights * (1 + t * x[:, 0]), tol=1e-13)
        parts = jaxpca.impute(model, data), model.components, model.explained_variance
        parts += (jaxpca.log_likelihood(model, data, jaxpca.noise_variance(model, data)),)
        return sum(jnp.sin(part).sum() for part in parts)

    gradient = jax.jit(jax.grad(loss))
    for data in x, np.pad(holed(x[:, 1:], 0.2), ((0, 0), (1, 0))), holed(x, 0.2):
        assert_relative(gradient(0.0, data), central(functools.partial(loss, data=data)), 1e-6)


def test_frames_and_faults_on_the_host():
    data = holed(dataset("iris"), 0.2)
    frame = pytest.importorskip("pandas").DataFrame(data, columns=list("abcd")).astype("Float32")
    model = jaxpca.fit_missing(frame, 2)
    assert model.feature_names == tuple("abcd")
    filled = jaxpca.impute(jaxpca.fit_missing(np.ma.masked_invalid(data), 2), data)
    assert_relative(jaxpca.impute(model, frame[list("cabd")]), filled[:, [2, 0, 1, 3]], 1e-6)
    with pytest.raises(ValueError, match="inf in row 1, column 0"):
        jaxpca.fit_missing([[1, None], [np.inf, 2]], 1)
    with pytest.raises(ValueError, match="rows that have a value is 1"):
        jaxpca.fit_missing([[1, 2], [None, None]], 1)
    with pytest.raises(TypeError, match="n_components"):
        jaxpca.fit_missing(data, None)


def error_in_deviations(filled, data, x):
    return np.sqrt(np.mean(((np.asarray(filled) - x) / x.std(0))[np.isnan(data)] ** 2))


def test_a_full_model_of_raw_mixed_units_fills_as_the_covariance_does():
    x = dataset("breast_cancer")
    data, covariance = holed(x, 0.1), np.cov(x.T, dtype=float)
    expected = data - x.mean(0, dtype=float)
    for row in expected:
        seen = ~np.isnan(row)
        row[:] = np.linalg.solve(covariance[seen][:, seen], row[seen]) @ covariance[seen]
    filled = jaxpca.impute(jaxpca.fit(x), data)
    assert (abs(filled - x.mean(0, dtype=float) - expected) < 1e-3 * x.std(0)).all()


def test_raw_mixed_units_converge_as_in_float64():
    x = dataset("breast_cancer")
    data = holed(x, 0.1)
    model = jaxpca.fit_missing(data, 10)
    with jax.enable_x64(True):
        exact = np.asarray(jaxpca.fit_missing(data.astype(float), 10, tol=1e-5).explained_variance)
    assert model.info.converged
    np.testing.assert_allclose(model.explained_variance, exact, rtol=5e-3)
    assert error_in_deviations(jaxpca.impute(model, data), data, x) < 0.75


@pytest.mark.sampled
@pytest.mark.parametrize("kind", ["complete", "timestamp", "twice", "start and end", "total"])
def test_small_variances_beside_large_columns(kind):
    rng, x = np.random.default_rng(0), dataset("breast_cancer")
    x, time = (x - x.mean(0)) / x.std(0), 1.7e9 + rng.uniform(0, 3e7, len(x))
    incomes = rng.lognormal([[11], [10]], 1, (2, len(x))).round()
    large = {
        "twice": [time, time],
        "start and end": [time, time + rng.exponential(3600, len(x))],
        "total": [*incomes, incomes.sum(0)],
    }.get(kind, [time])
    x[:, : len(large)] = np.transpose(large)
    data = holed(x, 0.1)
    if kind == "complete":
        data[:, 0] = x[:, 0]
    model = jaxpca.fit_missing(data, 10)
    assert model.info.converged
    np.testing.assert_allclose(model.explained_variance, pca(x, 10)[0], rtol=0.12)
    assert error_in_deviations(jaxpca.impute(model, data), data, x) < 0.55
    # The model's total cannot hold this noise.
    exact = pca(x)[0]
    noise = jaxpca.noise_variance(model, data)
    np.testing.assert_allclose(noise, exact[10:].mean(), rtol=0.15)


def few_rows(seed, n, d, sizes, noise, share):
    x = normal((n, len(sizes)), seed=seed) * sizes @ normal((len(sizes), d), seed=seed + 100)
    x = f32(20 + x + noise * normal((n, d), seed=seed + 200))
    data = holed(x, share, seed)
    data[:2] = np.where((~np.isnan(data)).sum(0) < 2, x[:2], data[:2])
    return x, data


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("k", "noise", "share", "most"),
    [(2, 1.5, 0.3, 0.9), (2, 1.5, 0.5, 0.95), (2, 5, 0.3, 1), (5, 1.5, 0.3, 0.9)],
)
def test_few_rows_fill_better_than_the_columns_means(k, noise, share, most):
    for seed in range(4):
        x, data = few_rows(seed, 8, 500, [3, 1], noise, share)
        model, by_means = jaxpca.fit_missing(data, k, scale=True), np.nanmean(data, 0) - x
        assert model.info.converged
        assert error(model, data, x) < most * np.sqrt(np.mean(by_means[np.isnan(data)] ** 2))
        np.testing.assert_allclose(model.total_variance, 500, rtol=0.2)
        if (noise, share) == (1.5, 0.3):
            top = pca(x, 1, scale=True)[0]
            np.testing.assert_allclose(model.explained_variance[:1], top, rtol=0.25)


def test_one_missing_entry_hardly_changes_the_fit_of_few_rows():
    x = few_rows(0, 8, 500, [3, 1], 1.5, 0)[0]
    data = x.copy()
    data[3, 7] = np.nan
    model, whole = jaxpca.fit_missing(data, 2, scale=True), jaxpca.fit(x, 2, scale=True)
    np.testing.assert_allclose(model.explained_variance, whole.explained_variance, rtol=0.01)
    np.testing.assert_allclose(model.total_variance, 500, rtol=0.01)


def test_host_tables_of_many_lengths_share_programs():
    data = holed(low_rank())

    def use(rows):
        model = jaxpca.fit_missing(rows, 5)
        return jaxpca.impute(model, rows), jaxpca.noise_variance(model, rows)

    use(data)
    with compilations() as events:
        for n in range(300, 500, 40):
            assert use(data[:n])[0].shape == (n, 60)
    assert not events


@pytest.mark.sampled
@pytest.mark.parametrize(("dtype", "k"), [(float, 2), (complex, 2), (float, 6)])
def test_incomplete_rows_get_what_the_model_expects_of_them(x64, dtype, k):
    x = with_spectrum(40, 6, [9, 5, 2, 1, 0.8, 0.6], dtype)
    data = holed(x, 0.3)
    data[0], data[1] = x[0], np.nan
    model = dataclasses.replace(jaxpca.fit(x, k, scale=True), allows_missing=True)
    v, values, scale = map(np.asarray, (model.components, model.explained_variance, model.scale))
    rows, doubts = conditioned(model, data)
    y, doubts = (rows - model.mean) / scale, doubts / scale / scale[:, None]
    scores, unknown = y @ v.conj().T, np.einsum("ki,nij,kj->nk", v, doubts, v.conj()).real
    squares = (abs(y) ** 2).sum(1) + np.trace(doubts, axis1=1, axis2=2).real
    for held in data, jnp.asarray(data):
        np.testing.assert_allclose(jaxpca.transform(model, held), scores, atol=1e-9)
    assert_relative(jaxpca.transform(model, data, whiten=True), scores / values**0.5, 1e-9)
    along = abs(scores) ** 2 + unknown
    np.testing.assert_allclose(jaxpca.hotelling_t2(model, data), (along / values).sum(1), atol=1e-9)
    np.testing.assert_allclose(jaxpca.q_residual(model, data), squares - along.sum(1), atol=1e-9)
    if dtype is float:
        (mean, covariance), seen = normal_of(model), ~np.isnan(data)
        expected = [
            multivariate_normal.logpdf(row[s], mean[s], covariance[s][:, s]) if s.any() else 0
            for row, s in zip(data, seen, strict=True)
        ]
        densities = jaxpca.log_likelihood(model, data, jaxpca.noise_variance(model, x))
        np.testing.assert_allclose(densities, expected, atol=1e-8)


def test_the_noise_of_incomplete_rows_is_not_biased():
    data = holed(low_rank(noise=0.5), 0.5)
    model = jaxpca.fit_missing(data, 5)
    for rows in data, jnp.asarray(data):
        np.testing.assert_allclose(jaxpca.noise_variance(model, rows), 0.25, rtol=0.05)
    np.testing.assert_allclose(jaxpca.q_residual(model, data).mean() / 55, 0.25, rtol=0.05)
    np.testing.assert_allclose(jaxpca.hotelling_t2(model, data).mean(), 5, rtol=0.05)
    noisier = data + normal(data.shape, seed=9)
    np.testing.assert_allclose(jaxpca.noise_variance(model, noisier), 1.25, rtol=0.05)


def test_only_a_model_of_incomplete_rows_takes_nan_and_it_keeps_that(tmp_path):
    x = dataset("iris")
    data, weights = holed(x, 0.2), np.arange(150) % 2
    with pytest.raises(ValueError, match="NaN in row .* fit_missing"):
        jaxpca.transform(jaxpca.fit(x, 2), data)
    model = jaxpca.fit_missing(data, 2)
    scores = np.asarray(jaxpca.transform(model, data))
    jaxpca.save(tmp_path / "model", model)
    for kept in jaxpca.load(tmp_path / "model"), jaxpca.truncate(model, 2):
        assert_relative(jax.jit(jaxpca.transform)(kept, data), scores, 1e-5)
    assert_relative(jaxpca.transform(model, data, weights=weights), scores * weights[:, None], 1e-5)
    models = jax.tree.map(lambda a: jnp.stack([a, a]), model)
    assert_relative(jaxpca.transform(models, data[None]), [scores, scores], 1e-5)
    assert_relative(jaxpca.transform(model, data[7]), scores[7], 1e-5)
    data[5, 1] = np.inf
    with pytest.raises(ValueError, match="inf in row 5, column 1"):
        jaxpca.transform(model, data)
    spoiled = np.isnan(jaxpca.transform(model, jnp.asarray(data))).any(1)
    assert np.flatnonzero(spoiled).tolist() == [5]


def test_no_rows_one_column_and_the_digits_of_a_timestamp():
    data = holed(dataset("iris"), 0.2)
    model = jaxpca.fit_missing(data, 2)
    for none in data[:0], jnp.asarray(data[:0]):
        assert jaxpca.impute(model, none).shape == (0, 4)
        assert jaxpca.transform(model, none).shape == (0, 2)
    one = jaxpca.fit_missing(data[:, :1], 1)
    np.testing.assert_allclose(one.explained_variance, np.nanvar(data[:, 0], ddof=1), rtol=1e-5)
    far = data + np.array([1.7e9, 0, 0, 0])
    moved = jaxpca.fit_missing(far, 2)
    assert_relative(jaxpca.transform(moved, far), jaxpca.transform(model, data), 1e-3)
    assert_relative(jaxpca.impute(moved, far)[:, 1:], jaxpca.impute(model, data)[:, 1:], 1e-4)


def test_an_outlier_that_holds_a_component_gets_no_wild_fill():
    """Counts in places of very different sizes, beside columns that they do not predict."""
    ratios = []
    for seed in range(8):
        rng = np.random.default_rng(seed)
        rates = 50 * rng.lognormal(0, 1.5, (300, 1)) * rng.lognormal(0, 1, (300, 10))
        x = np.c_[rng.poisson(rates), rng.normal(size=(300, 6))]
        data = np.where(rng.random(x.shape) < 0.1, np.nan, x)
        filled = jaxpca.impute(jaxpca.fit_missing(data, 10, scale=True), data)
        ratios.append(error_in_deviations(filled, data, x))
        ratios[-1] /= error_in_deviations(np.nanmean(data, 0), data, x)
    assert np.mean(ratios) < 1.02 and max(ratios) < 1.1
