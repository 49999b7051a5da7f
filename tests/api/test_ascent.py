import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpca
from tests.reference import (
    angles,
    assert_promise,
    assert_relative,
    assert_signs,
    axes,
    central,
    centred,
    dataset,
    element,
    f32,
    graded_pca,
    in_mixed_units,
    lowered,
    normal,
    pca,
    precision_for,
    with_spectrum,
)

METHODS = ["conjugate", "gradient"]


def keys(count):
    return jax.random.split(jax.random.key(0), count)


@pytest.mark.sampled
@pytest.mark.parametrize(("dtype", "angle"), [(np.float32, 1e-3), (np.float64, 1e-6)])
@pytest.mark.parametrize("method", METHODS)
def test_digits_from_random_starts_at_any_scale(method, dtype, angle):
    x = dataset("digits").astype(dtype)
    values, components = pca(x, 10)
    ascend = jax.vmap(
        lambda x, key: jaxpca.maximize_variance(x, 10, method=method, key=key), (None, 0)
    )
    with precision_for(dtype):
        for size in (1, 1e-6, 1e6):
            result = jax.device_get(ascend(x * dtype(size), keys(20)))
            assert result.info.converged.all()
            assert angles(result.components, components).max() < angle
            assert ((result.components * components).sum(-1) > 0).all()
            assert abs(result.explained_variance / size**2 / values - 1).max() < angle / 100


def test_conjugate_directions_cross_a_small_gap(x64):
    x = with_spectrum(200, 80, np.r_[1, 0.999, np.linspace(0.99, 0.01, 78)], np.float64)
    conjugate = jaxpca.maximize_variance(x)
    gradient = jaxpca.maximize_variance(x, method="gradient", max_steps=100_000)
    assert conjugate.info.converged and gradient.info.converged
    assert 5 * conjugate.info.steps <= gradient.info.steps
    assert angles(conjugate.components, pca(x, 1)[1]) < 1e-6
    assert not jaxpca.maximize_variance(x, max_steps=5).info.converged


@pytest.mark.sampled
@pytest.mark.parametrize("method", METHODS)
def test_a_start_on_a_lesser_eigenvector_is_left(method):
    ascend = jax.vmap(
        lambda x, u, key: jaxpca.maximize_variance(x, init=u, key=key, method=method),
        (None, None, 0),
    )
    for tail in np.linspace(0.9, 0.1, 48), np.full(48, 0.01):
        x = with_spectrum(100, 50, np.r_[1.1, 1, tail])
        result = ascend(x, f32(pca(x)[1][1]), keys(20))
        assert result.info.converged.all()
        np.testing.assert_allclose(result.explained_variance, 1.1, rtol=1e-5)


@pytest.mark.sampled
@pytest.mark.parametrize("method", METHODS)
def test_ties_zero_variance_and_low_rank_under_vmap(method):
    x = f32(
        [
            axes(1, 1, 1),
            axes(2, 2, 1),
            axes(2, 0, 0),
            np.ones((6, 3)),
            with_spectrum(6, 3, [1]),
            axes(3, 2, 1),
        ]
    )
    x[-1, 0, 0] = np.inf
    result = jax.device_get(jax.vmap(lambda a: jaxpca.maximize_variance(a, 3, method=method))(x))
    assert result.info.converged.tolist() == [True] * 5 + [False]
    assert np.isnan(result.components[-1]).all()
    for a, v, values in zip(x[:-1], result.components, result.explained_variance, strict=False):
        np.testing.assert_allclose(values, pca(a)[0], rtol=1e-5, atol=1e-12)
        np.testing.assert_allclose(v @ v.T, np.eye(3), atol=1e-5)
        assert_signs(v)


def a_total_beside_small_columns():
    parts = normal((500, 2)) * 1e5
    return f32(np.c_[parts, parts.sum(1), normal((500, 3), seed=1) * [10, 1, 0.1]])


MIXED = {
    "wine": (dataset("wine"), 13),
    "breast cancer": (dataset("breast_cancer"), 30),
    "three sizes": (normal((200, 3)) * f32([1e4, 1, 1e-3]), 3),
    "a dependent column": (a_total_beside_small_columns(), 5),
    "matrix-free": (normal((900, 801)) * f32(np.r_[1e7, 2, np.ones(799)]), 2),
}


@pytest.mark.sampled
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", MIXED)
def test_small_variances_are_resolved(name, method):
    x, k = MIXED[name]
    result = jaxpca.maximize_variance(x, k, method=method)
    assert result.info.converged and jaxpca.verify(result, x).certified
    np.testing.assert_allclose(result.explained_variance, pca(x, k)[0], rtol=1e-3)


@pytest.mark.sampled
@pytest.mark.parametrize("method", METHODS)
def test_converged_means_within_one_percent(method):
    x = np.stack([in_mixed_units(seed, 60, 12) for seed in range(40)])
    exact = np.array([graded_pca(a)[0] for a in x])
    for steps in 3, None:
        result = jax.vmap(
            lambda a, n=steps: jaxpca.maximize_variance(a, 12, method=method, max_steps=n)
        )(x)
        right = (abs(np.asarray(result.explained_variance) / exact - 1) <= 0.01).all(1)
        assert right[np.asarray(result.info.converged)].all()
        assert right.all() == (steps is None)
    assert result.info.converged.mean() >= (
        1 if method == "conjugate" else 0.7
    )  # near ties are slow


def test_a_given_tol_is_a_share_of_the_largest_variance():
    x = with_spectrum(200, 20, np.r_[1e8, np.linspace(1, 0.9, 19)])
    default, given = (jaxpca.maximize_variance(x, 2, max_steps=3, tol=tol) for tol in (None, 1e-5))
    assert default.info.residual <= 1e-5
    assert given.info.converged and not default.info.converged


@pytest.mark.sampled
@pytest.mark.parametrize("method", METHODS)
def test_noise_is_not_climbed(method):
    result = jaxpca.maximize_variance(with_spectrum(400, 200, [4, 2, 1]), 30, method=method)
    assert result.info.converged and result.info.steps < 100
    np.testing.assert_allclose(result.explained_variance, np.r_[4, 2, 1, np.zeros(27)], rtol=1e-5)


def test_scale():
    x = dataset("wine")
    result = jaxpca.maximize_variance(x, 4, scale=True)
    values, components = pca(x, 4, scale=True)
    np.testing.assert_allclose(result.explained_variance, values, rtol=1e-5)
    np.testing.assert_allclose(result.components, components, atol=1e-4)
    np.testing.assert_allclose(result.scale, x.std(0, ddof=1), rtol=1e-5)
    assert jaxpca.verify(result, x).certified


def test_a_whole_model_from_every_source(tmp_path):
    x, options = dataset("wine"), {"n_components": 4, "solver": "ascent"}
    moments = jaxpca.update_moments(jaxpca.init_moments(13), x)
    model = jaxpca.fit(x, **options)
    jaxpca.save(tmp_path / "model", model)
    others = jaxpca.load(tmp_path / "model"), jaxpca.fit_moments(moments, **options)
    for other in *others, element(jaxpca.fit_batch(np.stack([2 * x, x]), **options), 1):
        assert_promise(other, x)
        assert other.info.steps > 0
    expected = (x - x.mean(0, dtype=float)) @ pca(x, 4)[1].T
    np.testing.assert_allclose(jaxpca.transform(model, x), expected, atol=1e-3)
    assert not jaxpca.fit(x, **options, max_steps=1).info.converged


def test_wide_complex_weighted_data_is_matrix_free():
    x, weights = with_spectrum(20, 301, dtype=np.complex64), f32(np.arange(20) % 3)
    x[0] = np.nan

    def ascend(x):
        return jaxpca.maximize_variance(x, 2, weights=weights, ddof=0)

    np.testing.assert_allclose(ascend(x).components, pca(x, 2, weights=weights)[1], atol=1e-4)
    assert "301x301" not in lowered(ascend, x)


@pytest.mark.sampled
@pytest.mark.parametrize("method", METHODS)
def test_the_objective_never_falls(method):
    result = jaxpca.maximize_variance(
        dataset("digits"), 3, method=method, history=True, max_steps=300
    )
    objective, residual = np.asarray(result.history.objective), np.asarray(result.history.residual)
    assert objective.shape == residual.shape == (3, 300)
    assert np.diff(objective).min() >= -2e-6 * objective.max()
    assert (objective[:, 0] < 0.99 * objective[:, -1]).all() and (residual[:, -1] < 1e-5).all()
    np.testing.assert_allclose(objective[:, -1], result.explained_variance, rtol=1e-6)


def test_a_given_step_size_is_relative_to_the_total_variance():
    def steps(size, step_size):
        x = dataset("iris") * size
        return int(jaxpca.maximize_variance(x, method="gradient", step_size=step_size).info.steps)

    assert steps(1, 0.05) == steps(1024, 0.05) > 5 * steps(1, 0.5)


def test_the_trace_holds_no_eigensolver_and_does_not_grow_with_k():
    x = dataset("digits")
    few, many = (lowered(lambda x, k=k: jaxpca.fit(x, k, solver="ascent"), x) for k in (40, 60))
    solvers = r"lapack|solver_|Eigh"
    assert "while" in few and not re.search(solvers, few)
    assert re.search(solvers, lowered(jaxpca.fit, x))
    assert abs(few.count(" = ") - many.count(" = ")) <= 10


@pytest.mark.parametrize(
    "options", [{"method": "newton"}, {"step_size": 0.1}, {"method": "gradient", "step_size": 0}]
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=r"method|step_size"):
        jaxpca.maximize_variance(dataset("iris"), **options)


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_a_step_follows_the_update_rule(x64, dtype):
    x, weights = normal((30, 6), dtype) + 5, np.arange(30.0) % 3
    x[0] = np.nan
    y, u = centred(x, weights, ddof=0)[0], np.linalg.qr(normal((6, 3), dtype, 1))[0].T
    left = [np.linalg.norm(y - y @ u[:i].conj().T @ u[:i]) ** 2 for i in range(3)]
    gradient = 2 * u @ y.conj().T @ y / np.array(left)[:, None]
    q, r = np.linalg.qr((u + 0.7 * (gradient - np.tril(gradient @ u.conj().T) @ u)).T)
    expected = (q * np.diagonal(r) / abs(np.diagonal(r))).T

    def step(u, x, size=0.7):
        return jaxpca.ascent_step(u, x, size, weights=weights, ddof=0)

    np.testing.assert_allclose(step(u, x), expected, atol=1e-12)
    np.testing.assert_allclose(step(np.tri(3) @ u, x * 1e100), expected, atol=1e-12)
    np.testing.assert_allclose(step(u[0], x), expected[0], atol=1e-12)
    changes = normal(u.shape, dtype, 2), normal(x.shape, dtype, 3), 1.0
    slope = central(lambda t: step(u + t * changes[0], x + t * changes[1], 0.7 + t))
    assert_relative(jax.jvp(step, (u, x, 0.7), changes)[1], slope, 1e-7)


def beside_a_dominant_direction(kind):
    """Variances like those of a language model's activations, or the digits and a timestamp."""
    if kind == "activations":
        return with_spectrum(1797, 64, np.r_[58000, 112, 64, 59, 50, 40 / np.arange(1, 60) ** 0.5])
    x = dataset("digits").copy()
    x[:, 0] = 1.7e9 + np.random.default_rng(0).uniform(0, 3e7, len(x))
    return x


@pytest.mark.sampled
@pytest.mark.parametrize("kind", ["activations", "timestamp"])
@pytest.mark.parametrize(
    "options", [{}, {"method": "gradient"}, {"method": "gradient", "step_size": 0.5}], ids=str
)
def test_the_whole_ascent_passes_a_dominant_direction(kind, options):
    x = beside_a_dominant_direction(kind)
    result = jaxpca.maximize_variance(x, 4, **options)
    assert result.info.converged and jaxpca.verify(result, x).certified
    assert angles(result.components, pca(x, 4)[1]).max() < 5e-3


@pytest.mark.sampled
@pytest.mark.parametrize("kind", ["digits", "activations", "timestamp"])
def test_minibatches_lead_to_the_components_in_order(kind):
    x = dataset("digits") if kind == "digits" else beside_a_dominant_direction(kind)
    x, count = jnp.asarray(x), 4000

    def step(u, task):
        rows = jax.random.choice(task[0], len(x), (128,))
        return jaxpca.ascent_step(u, x[rows], task[1]), None

    tasks = keys(count), 2 / (1 + np.arange(count, dtype="float32") / 30)
    ends = jax.vmap(lambda u: jax.lax.scan(step, u, tasks)[0])(normal((5, 4, 64)))
    worst = angles(ends, pca(x, 4)[1]).max(1)
    # The activations' 64 and 59 are so close that an unlucky start is still turning at the end.
    assert np.median(worst) < 0.05 and worst.max() < (0.25 if kind == "activations" else 0.05)
    assert abs(ends @ ends.mT - np.eye(4)).max() < 1e-6


def test_a_step_with_bad_input():
    x, u = dataset("iris"), np.eye(2, 4, dtype="float32")
    broken = x.copy()
    broken[3, 1] = np.nan
    cases = {
        "independent": (u[[0, 0]], x, 1.0),
        "linearly": (u * f32([[1], [0]]), x, 1.0),
        "NaN in row 3": (u, broken, 1.0),
        "step_size": (u, x, -1.0),
    }
    for message, arguments in cases.items():
        with pytest.raises(ValueError, match=message):
            jaxpca.ascent_step(*arguments)
        assert np.isnan(jaxpca.ascent_step(*map(jnp.asarray, arguments))).all()
    with pytest.raises(ValueError, match="At most d = 4"):
        jaxpca.ascent_step(normal((5, 4)), x, 1.0)
    np.testing.assert_array_equal(jaxpca.ascent_step(u, np.ones_like(x), 1.0), u)


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_the_objectives_and_their_identities(x64, dtype):
    x, weights = normal((30, 6), dtype) + 5, np.arange(30.0) % 3
    x[0] = np.nan
    y = centred(x, weights)[0]
    cov, u, multipliers = y.T @ y.conj(), normal((2, 6), dtype, 1), normal((2, 2), float, 2)
    variance = np.trace(u.conj() @ cov @ u.T).real
    np.testing.assert_allclose(jaxpca.projection_variance(u, x, weights=weights), variance)
    error = np.linalg.norm(y - y @ u.conj().T @ u) ** 2
    np.testing.assert_allclose(jaxpca.reconstruction_error(u, x, weights=weights), error)
    for given, full in (multipliers, multipliers), (2.0, 2 * np.eye(2)), ([1, 3], np.diag([1, 3])):
        expected = variance - np.trace(full @ (u.conj() @ u.T - np.eye(2))).real
        np.testing.assert_allclose(jaxpca.lagrangian(u, given, x, weights=weights), expected)

    for seed in range(5):
        q = np.linalg.qr(normal((6, 2), dtype, seed))[0].T
        parts = (
            f(q, x, weights=weights)
            for f in (jaxpca.projection_variance, jaxpca.reconstruction_error)
        )
        np.testing.assert_allclose(sum(parts), np.trace(cov).real)

    result = jaxpca.maximize_variance(x, 3, weights=weights)
    u = np.asarray(result.components)
    np.testing.assert_allclose(u.conj() @ cov @ u.T, np.diag(result.explained_variance), atol=1e-9)
    slopes = jax.grad(jaxpca.lagrangian, (0, 1))(u, result.explained_variance, x, weights=weights)
    assert max(abs(slope).max() for slope in slopes) < 1e-8


def test_the_hessian_of_the_objective_is_twice_the_covariance():
    x = dataset("iris")
    hessian = jax.hessian(jaxpca.projection_variance)(jnp.ones(4), x)
    np.testing.assert_allclose(hessian, 2 * np.cov(x, rowvar=False), atol=1e-5)


def test_reconstruction_error_of_nearly_rank_k_data():
    x = with_spectrum(200, 5, [1, 0.5, 1e-8], offset=0)
    error = jaxpca.reconstruction_error(f32(pca(x, 2)[1]), x)
    np.testing.assert_allclose(error, 1e-8, rtol=1e-2)


def test_a_step_can_be_differentiated(x64):
    (x, dx), u = normal((2, 30, 4), float), normal((2, 4), float, 1)

    def path(t):
        return jaxpca.ascent_step(u + t, x + t * dx, 0.5 + t)

    assert_relative(jax.jacrev(path)(0.0), central(path), 1e-6)


def test_crowded_negative_eigenvalues_keep_their_vectors():
    bases = np.linalg.qr(normal((20, 5, 5), float))[0]
    matrices = (bases * [3, 1, -0.1, -0.101, -0.2]) @ bases.mT
    models = jaxpca.fit_covariance(jnp.asarray(f32(matrices)), solver="ascent")
    assert not models.info.converged.any()
    assert abs(abs(np.asarray(models.components) @ bases) - np.eye(5)).max() < 1e-2
