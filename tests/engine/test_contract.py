"""Solver × dtype × transformation × platform, against NumPy in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpca
from tests.plans import by, fit_by, tuned
from tests.reference import (
    DATASETS,
    SOLVERS,
    angles,
    assert_promise,
    assert_signs,
    awkward,
    centred,
    compilations,
    dataset,
    element,
    f32,
    lowered,
    normal,
    pca,
    precision_for,
    with_spectrum,
)

DTYPES = [np.float32, np.float64, np.complex64, np.complex128]
SPECTRA = [
    1 / np.arange(1, 22),
    0.3 ** np.arange(21),
    np.r_[2, 2, 2, 2, np.ones(17)],
    np.r_[1, 0.999, 0.998, np.linspace(0.9, 0.1, 18)],
    [5, 1],
]


def by_numpy_and(solvers):
    ways = [("auto", "numpy"), *((solver, "xla") for solver in solvers)]
    return pytest.mark.parametrize(("solver", "implementation"), ways, indirect=["implementation"])


@pytest.mark.parametrize("dtype", DTYPES)
@by("numpy")
def test_prescribed_spectra_by_numpy(dtype):
    with precision_for(dtype):
        for seed, spectrum in enumerate(SPECTRA):
            x = with_spectrum(67, 21, spectrum, dtype, seed)
            model = jaxpca.fit(x, 3)
            assert model.components.dtype == model.mean.dtype == dtype
            assert_promise(model, x)
            assert_signs(model.components)


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("solver", SOLVERS)
def test_prescribed_spectra_under_every_transformation(solver, dtype):
    x = np.stack([with_spectrum(67, 21, s, dtype, seed) for seed, s in enumerate(SPECTRA)])
    tol = (
        64 * np.finfo(dtype).eps if solver == "ascent" else None
    )  # its default is 1e-10 in float64
    fit = functools.partial(fit_by, solver, k=3, tol=tol)
    with precision_for(dtype):
        # Each dtype meets one transformation, and float32 meets them all.
        runs = {
            np.float32: lambda: jax.tree.map(lambda *a: np.stack(a), *map(fit, x)),
            np.float64: lambda: jax.tree.map(lambda *a: np.stack(a), *map(jax.jit(fit), x)),
            np.complex64: lambda: jax.vmap(fit)(x),
            np.complex128: lambda: jax.lax.scan(lambda _, a: (None, fit(a)), None, x)[1],
        }
        results = [run() for key, run in runs.items() if dtype in (key, np.float32)]
    for models in results:
        assert models.components.dtype == dtype
        assert models.explained_variance.dtype == np.finfo(dtype).dtype
        for i, a in enumerate(x):
            assert_promise(element(models, i), a)
            assert_signs(models.components[i])
        np.testing.assert_allclose(np.asarray(models.components)[0], pca(x[0], 3)[1], atol=1e-4)


@pytest.mark.sampled
@pytest.mark.parametrize("name", DATASETS)
@by_numpy_and(SOLVERS)
def test_real_data(solver, implementation, name):
    x = dataset(name)
    model = fit_by(solver, x, 10 if name == "digits" else None)
    assert_promise(model, x)
    values, components = pca(x, len(model.components))
    np.testing.assert_allclose(model.explained_variance, values, rtol=1e-2)
    np.testing.assert_allclose(model.components[:3], components[:3], atol=1e-3)
    np.testing.assert_allclose(model.singular_values**2, values * (len(x) - 1), rtol=1e-2)
    scores = np.cov(np.asarray(jaxpca.transform(model, x), float), rowvar=False)
    np.testing.assert_allclose(scores, np.diag(model.explained_variance), atol=2e-5 * values[0])
    if name != "digits":  # mixed units
        white = np.asarray(jaxpca.transform(model, x, whiten=True), float)
        np.testing.assert_allclose(white.var(0, ddof=1), 1, rtol=1e-2)


@pytest.mark.sampled
@pytest.mark.parametrize(("n", "d"), [(2, 1), (2, 13), (7, 7), (9, 1)])
@by_numpy_and(["auto", "svd", "jacobi"])
def test_smallest_shapes(solver, implementation, n, d):
    x = normal((n, d))
    model = fit_by(solver, x)
    assert model.components.shape == (min(n, d), d)
    assert_promise(model, x)
    assert n > d or model.explained_variance[-1] == 0


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((83, 27), np.float32, {"scale": True, "ddof": 0}),
        ((29, 45), np.complex64, {"scale": True}),
        ((31, 22), np.float32, {"center": False, "ddof": 2.5}),
    ],
)
@by_numpy_and(["auto", "svd", "jacobi", "topk"])
def test_options(solver, implementation, shape, dtype, options):
    x, weights = awkward(shape, dtype)
    model = fit_by(solver, x, 3, weights=weights, **options)
    assert_promise(model, x, weights=weights, **options)
    np.testing.assert_allclose(model.n_samples, weights.sum(), rtol=1e-6)
    assert model.ddof == options.get("ddof", 1)


@pytest.fixture(params=["unblocked", "large"])
def any_size(request):
    with tuned(unblocked_bytes=0 if request.param == "large" else 2**30):
        yield


@pytest.mark.sampled
@pytest.mark.parametrize("d", [3, 8, 40])
def test_hard_elements_among_easy_ones(any_size, d):
    """Ties, low rank, mixed units, extreme scales and constants, in one tile."""
    n = 2 * d + 9
    x = np.stack([with_spectrum(n, d, seed=seed) for seed in range(40)])
    x[1] = with_spectrum(n, d, np.ones(d))
    x[2] = with_spectrum(n, d, [1])
    x[3] = normal((n, d)) * np.logspace(-5, 5, d)
    x[4], x[5], x[6], x[7] = x[4] * 1e15, x[5] * 1e-15, 7, x[7] + 1e5
    x[8] = with_spectrum(n, d, np.r_[1, 1 - 1e-5, np.full(d - 2, 0.1)])
    model = jaxpca.fit_batch(x)
    for i in range(12):
        assert_promise(element(model, i), x[i])
    np.testing.assert_allclose(model.explained_variance[3], pca(x[3])[0], rtol=1e-2)
    assert not model.explained_variance[2, 1:].any()


@pytest.mark.sampled
@pytest.mark.parametrize(("n", "d"), [(3000, 2), (200, 3), (500, 12), (400, 60)])
def test_small_variances_up_to_a_correlation_condition_of_1e5(any_size, n, d):
    rng = np.random.default_rng(d)
    x = np.stack([with_spectrum(n, d, np.logspace(0, -4.9, d), seed=seed) for seed in range(20)])
    x = f32(x * 10.0 ** rng.uniform(-4, 4, (20, 1, d)))
    batch = jaxpca.fit_batch(x).explained_variance
    covered = [i for i, a in enumerate(x) if np.linalg.cond(np.corrcoef(a.T.astype(float))) <= 1e5]
    assert len(covered) >= 10
    for i in covered:
        y = centred(x[i])[0]
        exact = np.linalg.svd(y[:, np.argsort(-y.std(0))], compute_uv=False) ** 2
        np.testing.assert_allclose(batch[i], exact, rtol=1e-2)
        np.testing.assert_allclose(jaxpca.fit(x[i]).explained_variance, exact, rtol=1e-2)


def test_svd_and_eigh_agree():
    a, b = (jaxpca.fit(dataset("digits"), 10, solver=solver) for solver in ("svd", "eigh"))
    np.testing.assert_allclose(a.components, b.components, atol=1e-4)
    np.testing.assert_allclose(a.singular_values, b.singular_values, rtol=1e-5)
    assert jax.tree.structure(a) == jax.tree.structure(b)


def test_svd_resolves_what_a_covariance_cannot():
    x = with_spectrum(150, 4, [1, 1e-3, 1e-6, 1e-8], offset=0)
    np.testing.assert_allclose(jaxpca.fit(x, solver="svd").explained_variance, pca(x)[0], rtol=1e-2)


def test_a_second_call_does_not_compile():
    x = jnp.asarray(normal((2, 33, 5)))
    first, second = x[0], x[1]
    with compilations() as events:
        jaxpca.transform(jaxpca.fit(first, 2, tol=1e-3), first)
        assert events
        events.clear()
        jaxpca.transform(jaxpca.fit(second, np.int64(2), tol=1e-4), second)
        assert not events


@pytest.mark.sampled
@pytest.mark.parametrize("d", [3, 8])
def test_vmap_reaches_the_batch_kernel(d):
    x = normal((5, 10, 20, d))
    nested = jax.vmap(jax.vmap(lambda a: jaxpca.fit(a, 2)))
    assert "lapack" in lowered(lambda a: jaxpca.fit(a, 2), x[0, 0], platform="cpu")
    assert "lapack" not in lowered(nested, x, platform="cpu")
    models = jaxpca.fit_batch(x, 2)
    np.testing.assert_allclose(nested(x).components, models.components, atol=1e-6)
    assert_promise(element(models, (4, 7)), x[4, 7])


@pytest.mark.sampled
def test_wide_elements_of_low_rank_among_others(any_size):
    spectra = [None, [2, 1], np.logspace(0, -5, 8), [], np.ones(12)]
    x = np.stack([with_spectrum(20, 61, spectrum) for spectrum in spectra])
    model = jaxpca.fit_batch(x, 8)
    for i, a in enumerate(x):
        assert_promise(element(model, i), a)
    assert np.count_nonzero(model.explained_variance, axis=1).tolist() == [8, 2, 8, 0, 8]


@pytest.mark.sampled
@pytest.mark.parametrize("n", [2, 4, 9])
def test_a_gram_matrix_with_large_entries(n):
    x = normal((16, n, 3000))
    assert jaxpca.explain(x).solver == "jacobi"
    assert_promise(element(jaxpca.fit_batch(x), 7), x[7])


def test_vmap_over_weights_alone():
    x, counts = dataset("iris"), f32(np.random.default_rng(0).poisson(1, (6, 150)))
    models = jax.vmap(lambda w: jaxpca.fit(x, 2, weights=w))(counts)
    for i, weights in enumerate(counts):
        assert_promise(element(models, i), np.repeat(x, weights.astype(int), axis=0))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, np.uint8, bool])
def test_narrow_dtypes_compute_in_float32(dtype, implementation):
    x = (np.round(dataset("iris") * 10) % 7).astype(dtype)
    model = jaxpca.fit(x, 2)
    assert model.components.dtype == np.float32
    assert_promise(model, np.asarray(x).astype(float))


def test_x64_keeps_float32_and_widens_integers(x64):
    x = dataset("iris")
    floats = jax.eval_shape(lambda: jaxpca.fit(x, 2, weights=np.ones(150), solver="topk"))
    assert {a.dtype.name for a in jax.tree.leaves(floats)} == {"float32", "int32", "bool"}
    assert jax.eval_shape(lambda: jaxpca.fit(x.astype(int))).components.dtype == np.float64


def test_strict_promotion_and_low_default_precision(implementation):
    x, weights = awkward((40, 6), np.complex64)
    with (
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.default_matmul_precision("bfloat16"),
    ):
        model = jaxpca.fit(x, 2, weights=weights)
        loss = jax.vmap(lambda a: jaxpca.fit(a, 2, weights=weights).explained_variance[0])
        assert jax.eval_shape(jax.grad(lambda a: loss(a).sum()), x[None]).shape == (1, 40, 6)
    assert_promise(model, x, weights=weights)


def test_with_jit_disabled():
    x = with_spectrum(30, 5, [2, 1])
    with jax.disable_jit():
        assert_promise(jaxpca.fit(x), x)


def test_init_sets_the_signs_for_a_direct_solver(implementation):
    x = dataset("iris")
    init = f32(pca(x, 2)[1] * [[-1], [1]])
    np.testing.assert_allclose(jaxpca.fit(x, 2, init=init).components, init, atol=1e-5)


@pytest.mark.sampled
@pytest.mark.parametrize("solver", ["auto", "jacobi", "topk"])
def test_fit_covariance(solver):
    x = with_spectrum(90, 24, dtype=np.complex64)
    cov, skew = np.cov(x, rowvar=False), np.triu(np.ones((24, 24)), 1) / 5000
    model = jaxpca.fit_covariance(
        (cov + skew - skew.T).astype(np.complex64), 3, mean=x.mean(0), n_samples=90, solver=solver
    )
    assert_promise(model, x)
    assert angles(model.components, pca(x, 3)[1]).max() < 1e-4
    np.testing.assert_allclose(model.singular_values**2, 89 * pca(x, 3)[0], rtol=1e-5)


def test_fit_covariance_without_a_count_and_scaled():
    x = dataset("wine")
    model = jaxpca.fit_covariance(f32(np.cov(x, rowvar=False)), scale=True)
    np.testing.assert_allclose(model.explained_variance, pca(x, scale=True)[0], atol=1e-5)
    np.testing.assert_allclose(model.singular_values**2, model.explained_variance, rtol=1e-6)
    assert model.n_samples == 0 and not model.mean.any()


@pytest.mark.sampled
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="The limit is the CPU's.")
@pytest.mark.parametrize(
    ("shape", "k", "share"),
    [
        ((1_000_000, 32), 8, 0.25),
        ((200_000, 256), 16, 0.25),
        ((60_000, 784), 50, 0.25),
        ((512, 32_768), 16, 0.25),
        ((20_000, 20_000), 10, 0.15),
    ],
)
def test_temporary_memory(shape, k, share):
    program = jax.jit(lambda x: jaxpca.fit(x, k)).lower(jax.ShapeDtypeStruct(shape, np.float32))
    assert program.compile().memory_analysis().temp_size_in_bytes <= share * 4 * np.prod(shape)
