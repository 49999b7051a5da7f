"""Per-row scores, `truncate` and `summary`, against NumPy and SciPy in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxpca
from tests.plans import in_small_blocks
from tests.reference import (
    assert_relative,
    central,
    centred,
    dataset,
    element,
    normal,
    pca,
    wide_dtype,
    with_spectrum,
)

pytestmark = pytest.mark.usefixtures("implementation")

X = with_spectrum(60, 5) * np.float32([1, 2, 3, 4, 5])


def expected(x, k, **options):
    """T², Q, the noise variance and the log density, from an explicit covariance."""
    (values, rows), (_, mean, scale) = pca(x, **options), centred(x, **options)
    scores = ((wide_dtype(x) - mean) / scale) @ rows.conj().T
    noise = values[k:].mean() if k < len(values) else 0
    fitted = np.r_[values[:k], np.full(len(values) - k, noise)]
    cov, y = (rows.T * fitted @ rows.conj()) * np.outer(scale, scale), wide_dtype(x) - mean
    if np.iscomplexobj(x):
        cov, y = np.block([[cov.real, -cov.imag], [cov.imag, cov.real]]) / 2, np.c_[y.real, y.imag]
    normal = stats.multivariate_normal(cov=stats.Covariance.from_cholesky(np.linalg.cholesky(cov)))
    squares = abs(scores) ** 2
    return (squares[:, :k] / values[:k]).sum(1), squares[:, k:].sum(1), noise, normal.logpdf(y)


def found(model, x, weights=None):
    noise = jaxpca.noise_variance(model, x, weights=weights)
    t2, q = jaxpca.hotelling_t2(model, x), jaxpca.q_residual(model, x)
    return t2, q, noise, jaxpca.log_likelihood(model, x, noise)


def assert_all(actual, desired, rtol):
    for a, b in zip(actual, desired, strict=True):
        assert a.shape == np.shape(b) and a.dtype.kind == "f"
        np.testing.assert_allclose(a, b, rtol=rtol)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("dtype", "k", "options"),
    [
        (float, 2, {}),
        (float, 5, {"center": False}),
        (float, 2, {"scale": True, "ddof": 0, "weights": np.arange(60) % 3}),
        (complex, 2, {"scale": True}),
    ],
)
def test_in_float64_on_the_host_and_under_jit(x64, dtype, k, options):
    x = with_spectrum(60, 5, dtype=dtype) * [1, 2, 3, 4, 5]
    model, weights = jaxpca.fit(x, k, **options), options.get("weights")
    for run in found, jax.jit(found):
        assert_all(run(model, x, weights), expected(x, k, **options), 1e-9)


def test_raw_breast_cancer_in_float32():
    x = dataset("breast_cancer")
    model, exact = jaxpca.fit(x, 10), expected(x, 10)
    for rows in x, jnp.asarray(x):
        with in_small_blocks():
            *figures, density = found(model, rows)
        assert_all(figures, exact[:3], 1e-2)
        assert (abs(density - exact[3]) < 1e-2 * np.maximum(abs(exact[3]), 1)).all()


@pytest.mark.sampled
def test_batches_and_other_shapes():
    x = np.stack([X, X[::-1] ** 2])
    models = jaxpca.fit_batch(x, 2)
    for index in range(2):
        assert_all(element(found(models, x), index), expected(x[index], 2), 2e-4)
    model, (t2, q, noise, density) = element(models, 0), expected(X, 2)
    grid = [a.reshape(6, 10) for a in (t2, q, density)]
    assert_all(found(model, X.reshape(6, 10, 5)), (*grid[:2], noise, grid[2]), 2e-4)
    assert_all([jaxpca.log_likelihood(model, X[0], noise)], [density[0]], 2e-4)
    assert_all([jaxpca.log_likelihood(models, x[:1], noise)[0]], [density], 2e-4)


def test_derivatives_through_the_fit(x64):
    x, direction = wide_dtype(X), normal(X.shape, float)

    def path(t):
        return found(jaxpca.fit(x + t * direction, 2), x + t * direction)

    slopes = central(lambda t: expected(x + t * direction, 2))
    for a, b in zip(jax.jit(jax.jacrev(path))(0.0), slopes, strict=True):
        assert_relative(a, b, 1e-6)


def test_zero_variances_and_a_noise_above_a_variance():
    x = np.float32(np.c_[X[:, :2], np.ones((60, 3))])
    model = jaxpca.fit(x, 4)
    np.testing.assert_allclose(jaxpca.hotelling_t2(model, x), expected(x[:, :2], 2)[0], 1e-4)
    isotropic = stats.multivariate_normal(x.mean(0), 100).logpdf(x)
    np.testing.assert_allclose(jaxpca.log_likelihood(model, x, 100), isotropic, 1e-5)
    with pytest.raises(ValueError, match="must be positive"):
        jaxpca.log_likelihood(model, x, 0)
    for noise in 0.0, -1.0, np.nan:
        assert np.isnan(jaxpca.log_likelihood(model, x, jnp.float32(noise))).all()


@pytest.mark.parametrize("k", [2, 5])
def test_bad_rows(k):
    model, x = jaxpca.fit(X, k), X.copy()
    x[7, 3] = np.nan
    for function in jaxpca.hotelling_t2, jaxpca.q_residual, jaxpca.noise_variance:
        with pytest.raises(ValueError, match="NaN in row 7, column 3"):
            function(model, x)
        with pytest.raises(ValueError, match="5 entries on its last axis"):
            function(model, x[:, :4])
        with pytest.raises(TypeError, match="PCAResult"):
            function(x, model)
    t2, q, noise, _ = found(model, jnp.asarray(x))
    assert np.isnan(noise) and (np.isnan([t2, q]) == (np.arange(60) == 7)).all()
    masked = jaxpca.noise_variance(model, x, weights=np.arange(60) != 7)
    np.testing.assert_allclose(masked, np.nansum(q) / 58 / max(5 - k, 1), 1e-5)
    with pytest.raises(ValueError, match="above ddof=1"):
        jaxpca.noise_variance(model, X[0])


def test_truncate():
    x = np.stack([X, X[::-1] ** 2])
    full = jaxpca.fit_batch(x, ddof=0)
    short = jax.jit(lambda model: jaxpca.truncate(model, 2))(full)
    assert short.ddof == 0 and (short.total_variance == full.total_variance).all()
    for name in "components", "explained_variance", "explained_variance_ratio", "singular_values":
        np.testing.assert_array_equal(getattr(short, name), getattr(full, name)[:, :2])
    with pytest.raises(ValueError, match="has only 2"):
        jaxpca.truncate(short, 3)
    with pytest.raises(TypeError, match="components_for_variance"):
        jaxpca.truncate(short, 0.9)


def test_summary():
    x = dataset("digits")
    model, (values, rows) = jaxpca.fit(x, 10), pca(x)
    summary = jaxpca.summary(model)
    figures = values**0.5, values / values.sum(), values.cumsum() / values.sum(), rows
    for a, b in zip(jax.tree.leaves(summary), figures, strict=True):
        assert_relative(a, b[:10], 1e-4)
    lines = str(summary).splitlines()
    assert lines[3].split()[2:4] == ["14.9%", "28.5%"] and max(map(len, lines)) <= 100
    assert lines[-1] == "These are 8 of 10 components, and 32 of 64 columns."
    assert f"column {abs(rows[0]).argmax()} " in str(summary) and "column 0 " not in str(summary)
    batch = jaxpca.summary(jax.tree.map(lambda a: a[None], model))
    assert "loadings=float32[1,10,64]" in str(batch)
