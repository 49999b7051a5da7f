import functools

import jax
import numpy as np
import pytest

import jaxpca
from tests.plans import assert_plan, fit_by, force_platform, tuned
from tests.reference import assert_promise, element, f32, lowered, normal, pca, with_spectrum

N, D, K = 260, 200, 4
topk = functools.partial(fit_by, "topk", k=K)


@pytest.fixture(params=["covariance", "matrix-free"])
def rows(request):
    free = {"matrix_free_from": 1, "unblocked_bytes": 0, "block_bytes": 60_000}
    with tuned(topk_from=1, topk_share=0.1, **free if request.param == "matrix-free" else {}):
        assert_plan((N, D), K, "topk", request.param, asked="topk")
        assert_plan((N + 300, 480), K, "topk", request.param)
        yield N + (request.param == "matrix-free")  # which no block size divides


@pytest.mark.sampled
def test_breakdowns_offsets_and_scales(rows):
    spectra = [[], [1], [3, 2], np.ones(D), np.r_[np.ones(40), np.full(100, 0.5)], None]
    for spectrum in spectra:
        x = with_spectrum(rows, D, spectrum)
        model = topk(x)
        assert_promise(model, x)
        assert np.count_nonzero(model.explained_variance) == (
            K if spectrum is None else min(K, len(spectrum))
        )
    axis_aligned = np.zeros_like(x)
    axis_aligned[:, :2] = x[:, :2]
    for data in x + 1e4, x * 1e15, x * 1e-15, axis_aligned:
        assert_promise(topk(data), data)
    assert not topk(jax.numpy.asarray(x).at[0, 0].set(np.inf)).info.converged


def test_weights_scale_and_complex_data(rows):
    x, weights = with_spectrum(rows, D, dtype=np.complex64), f32(np.arange(rows) % 4)
    x[0] = np.nan
    assert_promise(topk(x, weights=weights, scale=True), x, weights=weights, scale=True)


def test_a_poor_start_still_gives_the_top(rows):
    """The start holds exact eigenvectors, and the missed variance is 10% above the k-th."""
    for seed, tail in enumerate([np.linspace(0.99, 0.5, 150), np.full(150, 0.3), [0.01]] * 4):
        x = with_spectrum(rows, D, np.r_[4, 3, 2, 1.1, 1, tail], seed=seed)
        init = f32(pca(x)[1][[0, 1, 2, 4]])
        assert_promise(topk(x, init=init, key=jax.random.key(seed)), x)
    assert_promise(topk(x, init=0 * init, key=jax.random.key(0)), x)


@pytest.mark.sampled
def test_auto_finishes_exactly_when_out_of_steps(rows):
    x = normal((rows + 300, 480))
    assert not topk(x, max_steps=1).info.converged
    assert_promise(jaxpca.fit(x, K, max_steps=1), x)
    x *= f32(np.r_[1e4, np.full(479, 1e-2)])
    np.testing.assert_allclose(jaxpca.fit(x, K, max_steps=1).explained_variance, pca(x, K)[0], 1e-2)


@pytest.mark.sampled
def test_vmap_over_keys_alone(rows):
    x, keys = with_spectrum(rows + 300, 480), jax.random.split(jax.random.key(0), 2)
    assert_promise(element(jax.vmap(lambda key: jaxpca.fit(x, K, key=key))(keys), 1), x)


def test_wide_matrix_free_fits_and_their_fallback():
    x = normal((1025, 1700))
    with tuned(matrix_free_from=1, topk_from=1, topk_share=1):
        assert_plan(x.shape, K, "topk", "matrix-free")
        assert_promise(jaxpca.fit(x, K, max_steps=1), x)


@pytest.mark.sampled
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_ties_that_outnumber_the_block_take_few_steps(platform):
    for top, middle, low in (40, 0.5, 0.5), (40, 0.7, 0.3), (90, 0.9, 0.1):
        x = with_spectrum(N, D, np.repeat([1, middle, low], [top, 50, 50]))
        for seed in range(8):
            with force_platform(platform):
                model = topk(x, key=jax.random.key(seed))
            assert_promise(model, x)
            assert model.info.steps <= 12


def test_matrix_free_forms_no_square_array():
    text = lowered(topk, jax.ShapeDtypeStruct((5003, 4001), np.float32))
    assert "5003x4001" in text and "4001x4001" not in text


@pytest.mark.sampled
@pytest.mark.parametrize("shape", [(N, D), (120, 500)])
def test_a_warm_start_tracks_a_drift_without_sign_flips(shape):
    x = with_spectrum(*shape, 1 / np.arange(1, 101) ** 0.5)
    frames = f32(x + np.cumsum(0.003 * (x - 0.5).std() * normal((6, *shape)), axis=0))
    cold = topk(x)

    def step(previous, frame):
        model = topk(frame, init=previous)
        return model.components, model

    models = jax.lax.scan(step, -cold.components, frames)[1]
    assert (models.info.steps < cold.info.steps).all()
    assert ((models.components * cold.components).sum(-1) < -0.9).all()
    assert_promise(element(models, -1), frames[-1])


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="Steps are coarser elsewhere.")
def test_a_warm_start_saves_steps_on_an_easy_spectrum():
    x, change = (with_spectrum(N, D, 1 / np.arange(1, D + 1), seed=seed) for seed in (0, 1))
    moved = f32(x + 0.01 * change)
    warm = topk(moved, init=topk(x).components)
    assert warm.info.steps < topk(moved).info.steps
    assert_promise(warm, moved)


@pytest.mark.parametrize(("k", "solver"), [(10, "topk"), (30, "eigh")])
def test_k_near_the_size(k, solver):
    x = with_spectrum(45, 37)
    assert_plan(x.shape, k, solver, "covariance", asked="topk")
    assert_promise(jaxpca.fit(x, k, solver="topk"), x)


@pytest.mark.sampled
@pytest.mark.parametrize("exact_up_to", [4096, 0])
def test_a_warm_start_hides_no_rival_from_auto(exact_up_to):
    with tuned(exact_up_to=exact_up_to):
        assert_plan((1200, 400), K, "topk", "covariance")
        for rival in 1.005, 1.0002, 1.5:
            x = with_spectrum(1200, 400, np.r_[4, 3, 2, rival, 1, np.geomspace(0.9, 0.1, 395)])
            axes = f32(pca(x)[1])
            assert_promise(jaxpca.fit(x, K, init=axes[[0, 1, 2, 4]]), x)
        x = with_spectrum(1200, 400)
        steps = jaxpca.fit(x, K, init=f32(pca(x, K)[1])).info.steps
    assert steps > 0  # the iteration has answered, and not the direct solver


def test_a_huge_covariance_is_deflated_with_no_direct_solver():
    low, mixed = with_spectrum(N, D, [2, 1]), normal((N, D)) * f32(np.r_[1e4, np.ones(D - 1)])
    with tuned(exact_up_to=0, topk_from=1, topk_share=0.2):
        model, other = (jaxpca.fit_covariance(f32(np.cov(x.T)), K) for x in (low, mixed))
    np.testing.assert_allclose(model.explained_variance, [2, 1, 0, 0], rtol=1e-5)
    np.testing.assert_allclose(other.explained_variance, pca(mixed, K)[0], rtol=1e-4)
    assert model.info.converged and other.info.converged and other.info.steps > 0


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="The limits are the CPU's.")
def test_a_huge_matrix_reserves_no_dense_solver():
    cov = jax.ShapeDtypeStruct((16_384, 16_384), np.float32)
    moments = jax.eval_shape(lambda: jaxpca.init_moments(8192))
    for fit, given, limit in (
        (jaxpca.fit_covariance, cov, 2.2e9),
        (jaxpca.fit_moments, moments, 3e8),
    ):
        program = jax.jit(fit, static_argnums=1).lower(given, 10).compile()
        assert program.memory_analysis().temp_size_in_bytes <= limit
