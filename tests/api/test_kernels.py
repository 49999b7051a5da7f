"""`fit_kernel`, against scikit-learn's `KernelPCA` and NumPy in float64."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.decomposition import KernelPCA
from sklearn.metrics.pairwise import pairwise_kernels

import jaxpca
from tests.reference import assert_relative, central, centred, f32, normal, pca, with_spectrum

X, NEW = with_spectrum(60, 5, dtype=float), normal((7, 5), float)


def assert_same_columns(ours, theirs, tol=1e-4):
    """Up to the sign or phase of each."""
    ours = np.asarray(ours)
    along = (ours.conj() * theirs).sum(0)
    assert_relative(ours * along / abs(along), theirs, tol)


def linear(a, b):
    return a @ b.conj().T


@pytest.mark.parametrize(("name", "n"), [("rbf", 60), ("poly", 60), ("sigmoid", 60), ("rbf", 400)])
@pytest.mark.parametrize("hold", [np.asarray, jnp.asarray])
def test_as_scikit_learn(name, n, hold):
    x = with_spectrum(n, 5, dtype=float)
    kernel, new = (pairwise_kernels(rows, x, metric=name) for rows in (x, NEW))
    theirs = KernelPCA(3, kernel="precomputed", eigen_solver="dense").fit(kernel)
    model = jaxpca.fit_kernel(hold(kernel), 3)
    assert model.info.converged
    np.testing.assert_allclose(model.explained_variance, theirs.eigenvalues_ / (n - 1), rtol=1e-4)
    np.testing.assert_allclose(model.scores, theirs.transform(kernel), atol=2e-4)
    np.testing.assert_allclose(jaxpca.transform(model, hold(new)), theirs.transform(new), atol=2e-4)
    white = np.asarray(jaxpca.transform(model, kernel, whiten=True))
    np.testing.assert_allclose(np.cov(white.T), np.eye(3), atol=1e-3)


@pytest.mark.parametrize(
    ("dtype", "offset", "options"),
    [
        (float, 1e5, {}),
        (complex, 0, {"ddof": 0}),
        (float, 1, {"center": False}),
        (complex, 1e4, {"weights": np.arange(60) % 3 * 10.0 ** -(np.arange(60) % 8)}),
    ],
)
def test_a_linear_kernel_is_pca(dtype, offset, options):
    x, new = with_spectrum(60, 5, dtype=dtype, offset=offset), normal((7, 5), dtype) + offset
    (variances, components), mean = pca(x, **options), centred(x, **options)[1]
    counts = options.get("weights", np.ones(60)) != 0
    holed = np.where(counts[:, None], x, np.nan)
    model = jaxpca.fit_kernel(linear(holed, holed), 7, **options)
    np.testing.assert_allclose(model.explained_variance[:5], variances, rtol=1e-4)
    np.testing.assert_allclose(
        model.explained_variance_ratio[:5], variances / variances.sum(), 1e-4
    )
    assert not model.explained_variance[5:].any() and not model.scores[:, 5:].any()
    ours = np.vstack([model.scores, jaxpca.transform(model, linear(new, holed))])
    rows = np.vstack([(x - mean) * counts[:, None], new - mean])
    assert_same_columns(ours[:, :5], linear(rows, components))


def test_classical_scaling_and_indefinite_kernels():
    model = jaxpca.fit_kernel(-0.5 * cdist(X, X) ** 2, 5)
    placed = np.asarray(jaxpca.transform(model, -0.5 * cdist(NEW, X) ** 2))
    np.testing.assert_allclose(cdist(placed, model.scores), cdist(NEW, X), rtol=1e-4)

    kernel, centring = -0.5 * cdist(X, X, "chebyshev") ** 2, np.eye(60) - 1 / 60
    values = np.linalg.eigvalsh(centring @ kernel @ centring)[::-1]
    model = jaxpca.fit_kernel(kernel, 60)
    np.testing.assert_allclose(model.explained_variance, values.clip(0) / 59, atol=1e-5)
    for scores in model.scores, jaxpca.transform(model, kernel):
        assert values[-1] < -1 and not np.asarray(scores)[:, values < 1e-9].any()
    assert not jaxpca.fit_kernel(-linear(X, X), 5).scores.any()


def test_a_batch_with_a_bad_element():
    kernels = f32([linear(X, X), 4 * linear(X, X), linear(X, X)])
    kernels[2, 1, 1] = np.nan
    models = jax.jit(jax.vmap(lambda kernel: jaxpca.fit_kernel(kernel, 2)))(kernels)
    assert models.info.converged.tolist() == [True, True, False]
    assert np.isnan(models[2].scores).all()
    np.testing.assert_allclose(models[1].explained_variance, [4, 2], rtol=1e-5)
    scores = jaxpca.transform(models[:2], kernels[:2, :9])
    np.testing.assert_allclose(scores, models.scores[:2, :9], atol=1e-4)


def test_the_derivative_in_a_bandwidth(x64):
    squares, target = cdist(np.vstack([X, NEW]), X) ** 2, normal((7, 2), float)

    def ours(gamma):
        kernel = jnp.exp(-gamma * squares)
        model = jaxpca.fit_kernel(kernel[:60], 2)
        return (jaxpca.transform(model, kernel[60:]) * target).sum() + model.scores[0].sum()

    def theirs(t):
        model = KernelPCA(2, kernel="rbf", gamma=0.3 + t, eigen_solver="dense").fit(X)
        return (model.transform(NEW) * target).sum() + model.transform(X)[0].sum()

    assert_relative(jax.jit(jax.grad(ours))(0.3), central(theirs), 1e-6)


def test_it_saves_with_its_names_and_its_digits(tmp_path):
    pandas = pytest.importorskip("pandas")
    names = [f"row {i}" for i in range(60)]
    kernel = pandas.DataFrame(linear(X + 1e5, X + 1e5), names, names)
    model = jaxpca.fit_kernel(kernel, 5)
    jaxpca.save(tmp_path / "model", model)
    for copy in jaxpca.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        jax.tree.map(np.testing.assert_array_equal, copy, model)
        scores = jaxpca.transform(copy, kernel[names[::-1]])
        np.testing.assert_allclose(scores, model.scores, atol=1e-4)


def test_bad_input():
    kernel = linear(X, X)
    for bad, k, words in (X, 2, "square"), (kernel, 61, "60"), (np.triu(kernel), 2, "triangle"):
        with pytest.raises(ValueError, match=words):
            jaxpca.fit_kernel(bad, k)
    with pytest.raises(ValueError, match="not symmetric"):
        jaxpca.fit_kernel(linear(X, X[::-1]), 5)
    assert not jaxpca.fit_kernel(jnp.asarray(linear(X, X[::-1])), 5).info.converged
    with pytest.raises(ValueError, match="NaN in row 0"):
        jaxpca.fit_kernel(kernel * np.nan, 2)
    with pytest.raises(ValueError, match="60 training rows"):
        jaxpca.transform(jaxpca.fit_kernel(kernel, 5), X)


@pytest.mark.parametrize("names", [np.arange(60), [f"site {i}" for i in range(60)]])
def test_scores_and_weights_follow_the_rows_of_a_frame(names):
    pandas = pytest.importorskip("pandas")
    kernel, weights = pandas.DataFrame(linear(X, X), names, names), f32(np.arange(60) % 3)
    expected = jaxpca.fit_kernel(kernel.to_numpy(), 2, weights=weights).scores
    rows, columns = (np.random.default_rng(seed).permutation(60) for seed in (0, 1))
    shuffled = kernel.iloc[rows, columns]
    for given in weights[rows], pandas.Series(weights, names):
        model = jaxpca.fit_kernel(shuffled, 2, weights=given)
        np.testing.assert_allclose(model.scores, expected[rows], atol=1e-4)
    models = jaxpca.fit_kernel([kernel, shuffled], 2)
    np.testing.assert_allclose(models.scores[1], models.scores[0, rows], atol=1e-4)
    np.testing.assert_allclose(jaxpca.transform(models[1], shuffled), models.scores[1], atol=1e-4)


def test_distances_are_no_kernel():
    distances = cdist(X, X)
    for given in distances, distances**2 + 1e-7 * np.eye(60):
        with pytest.raises(ValueError, match=r"-0.5 \* distances\*\*2"):
            jaxpca.fit_kernel(given, 2)
    models = jaxpca.fit_kernel(jnp.asarray([distances, -0.5 * distances**2]), 2)
    assert models.info.converged.tolist() == [False, True]


@pytest.mark.parametrize(("dtype", "far"), [("f4", 5000), ("f8", 1e8)])
def test_a_variance_that_rounding_hides_is_flagged(dtype, far):
    x = normal((40, 3), float) * [3, 2, 1]
    for offset in far, far / 5000:
        rows = (x + offset).astype(dtype)
        model = jaxpca.fit_kernel(rows @ rows.T, 3)
        assert model.info.converged == (offset < far)
    np.testing.assert_allclose(
        model.explained_variance, np.linalg.eigvalsh(np.cov(x.T))[::-1], 1e-4
    )
