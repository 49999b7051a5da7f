"""`fit_covariance` of batches and of indefinite matrices, and the way into `eigenpairs`."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpca
from tests.plans import tuned
from tests.reference import (
    angles,
    assert_eigenpairs,
    assert_promise,
    assert_relative,
    central,
    element,
    f32,
    normal,
    with_eigenvalues,
    with_spectrum,
)

TENSOR = np.array([1.7e-3, 3e-4, -5e-5])


def test_eigenpairs_of_one_matrix_as_people_hold_it():
    a = [[2, 2, 0], [2, -3, 1], [0, 1, 0]]
    assert_eigenpairs(jaxpca.eigenpairs(a), a)
    start = -np.asarray(jaxpca.eigenpairs(a).vectors)
    np.testing.assert_allclose(jaxpca.eigenpairs(a, init=start).vectors, start, atol=1e-6)


@pytest.mark.parametrize(
    ("a", "options", "error", "message"),
    [
        (np.ones((3, 2)), {}, ValueError, "square"),
        (np.ones(3), {}, ValueError, "square"),
        (np.ones((0, 2, 2)), {}, ValueError, "not empty"),
        (
            [np.eye(2), [[1, 0], [np.nan, 1]]],
            {},
            ValueError,
            "NaN in row 1 of batch element 1, column 0",
        ),
        (np.eye(2), {"k": 3}, ValueError, "k must be at most d = 2"),
        (np.eye(2), {"k": 0}, ValueError, "k must be at least 1"),
        (np.eye(2), {"k": 0.5}, TypeError, "k must be an integer"),
        (np.eye(2), {"which": "LM"}, ValueError, "'largest', 'smallest'"),
        (np.eye(2), {"solver": "ascent"}, ValueError, "Unknown solver"),
        (np.eye(2), {"implementation": "mosaic"}, ValueError, "NVIDIA"),
    ],
)
def test_bad_input_to_eigenpairs(a, options, error, message):
    if "implementation" in options and jax.default_backend() == "gpu":
        pytest.skip("A card would serve it.")
    with pytest.raises(error, match=message):
        jaxpca.eigenpairs(a, **options)


def test_a_batch_of_covariances():
    x = normal((2, 3, 30, 3)) * f32([3, 1e-4, 1])
    cov = f32([[np.cov(rows.T.astype(float)) for rows in group] for group in x])
    counts = np.arange(30, 36).reshape(2, 3)
    models = jaxpca.fit_covariance(cov, mean=x.mean(2), n_samples=counts)
    for index in np.ndindex(2, 3):
        model = element(models, index)
        assert_promise(model, x[index])
        exact = np.linalg.eigvalsh(np.cov(x[index].T.astype(float)))[::-1]
        np.testing.assert_allclose(model.singular_values**2, exact * (counts[index] - 1), 1e-3)
    with pytest.raises(ValueError, match="n_samples must be above ddof=1, got 0"):
        jaxpca.fit_covariance(cov, n_samples=counts - 30)
    cov[1, 2, 0, 0] = -9
    with pytest.raises(ValueError, match=r"row 0, column 0 of batch element \(1, 2\)"):
        jaxpca.fit_covariance(cov)
    models = jaxpca.fit_covariance(jnp.asarray(cov), mean=x.mean(2), n_samples=counts)
    assert models.info.converged.sum() == 5 and np.isnan(models.components[1, 2]).all()


def orientations(spectrum, count):
    """Random ones, the diagonal, one near it, and one whose diagonal is even."""
    d = len(spectrum)
    a = with_eigenvalues(np.tile(spectrum, (count, 1)), float)
    near = np.linalg.qr(np.eye(d) + 1e-3 * normal((d, d), float))[0]
    even = np.linalg.qr(np.c_[np.ones(d), normal((d, d - 1), float)])[0]
    a[:3] = [turn * spectrum @ turn.T for turn in (np.eye(d)[::-1], near, even)]
    return f32(a)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("spectra", "k", "solver", "large"),
    [
        ([TENSOR, [1, -0.03, -0.1], [1, 0.5, -1e-4]], 3, "auto", False),
        ([TENSOR, [1, -0.03, -0.1], [1, 0.5, -1e-4]], 3, "auto", True),
        ([TENSOR], 2, "auto", True),
        ([[1, 0.5, 0.3, -1e-4, -0.05] + [-0.1] * 35, [1] + [-0.1] * 39], 5, "auto", False),
        ([[1, 0.5, 0.2, 0.1, 0.01, -0.02, -0.1]], 6, "auto", True),
        ([[1, 0.5, -0.01] + [-0.1] * 57], 3, "topk", False),
        ([TENSOR], 3, "ascent", False),
    ],
)
def test_one_answer_for_a_slightly_indefinite_matrix(spectra, k, solver, large):
    for spectrum in map(np.array, spectra):
        a, top = orientations(spectrum, 40), spectrum[0]
        with tuned(unblocked_bytes=0) if large else contextlib.nullcontext():
            models, on_device = (
                jaxpca.fit_covariance(b, k, solver=solver) for b in (a, jnp.asarray(a))
            )
        jax.tree.map(np.testing.assert_array_equal, models, on_device)
        values, v = np.asarray(models.explained_variance), np.asarray(models.components)
        assert (values[:, spectrum[:k] < 0] == 0).all()
        assert abs(values - np.maximum(spectrum[:k], 0)).max() < 1e-5 * top
        assert abs(v @ a - spectrum[:k, None] * v).max() < 2e-5 * top
        assert (models.info.converged == (spectrum[k - 1] > 0)).all()
        assert (models.info.residual >= -0.9 * spectrum[k - 1] / top).all()
        total = spectrum.sum() if spectrum.sum() > 0 else top
        np.testing.assert_allclose(models.total_variance, total, atol=1e-5 * top)


def test_the_derivative_beside_a_negative_eigenvalue(x64):
    a, direction = with_eigenvalues([1, 0.4, -0.02, -0.08], float), normal((4, 4), float)

    def path(t):
        model = jaxpca.fit_covariance(a + t * direction, 3)
        return model.components, model.explained_variance, model.explained_variance_ratio

    for found, expected in zip(jax.jacfwd(path)(0.0), central(path), strict=True):
        assert_relative(found, expected, 1e-6)


def test_a_negative_variance_cannot_be_standardised():
    model = jaxpca.fit_covariance(np.diag(TENSOR), 1, scale=True)
    assert not model.info.converged


def test_small_variances_survive_a_sloppy_constant_column():
    x = normal((50, 6), float) * np.logspace(0, -10, 6)
    a = np.pad(np.cov(x.T), (0, 1))
    a[6, 6], a[0, 6], a[6, 0] = -1e-9, 1e-9, 1e-9
    model, (_, singular, rows) = jaxpca.fit_covariance(f32(a)), np.linalg.svd(x - x.mean(0))
    assert model.info.converged and angles(model.components[:6, :6], rows).max() < 1e-3
    np.testing.assert_allclose(model.explained_variance, [*singular**2 / 49, 0], rtol=1e-3)


@pytest.mark.parametrize("function", [jaxpca.fit_covariance, jaxpca.eigenpairs])
def test_one_triangle_is_refused(function):
    cov = np.cov(with_spectrum(50, 5).T * np.logspace(8, 0, 5)[:, None])
    cov[0, 1] = cov[1, 0] = 0
    for a, message in (np.tril(cov), "upper"), ([cov, np.triu(cov)], "lower.*batch element 1"):
        with pytest.raises(ValueError, match=f"{message}.*Fill it"):
            function(a)
    # Rounding beside a diagonal is no triangle, and a side of 2 may be one by chance.
    for a in np.diag([3.0, 2, 1]) + 1e-17 * np.tri(3), [[2.0, 0], [0.01, 2]]:
        assert function(a).info.converged
