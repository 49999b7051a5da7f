"""The whole contract, for each back end of the fused body, against NumPy in float64.

The fallback is replaced by a mark, so that only the kernel can make a test pass.
"""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpca
from jaxpca._engine import run
from tests.plans import in_one_program, tuned
from tests.reference import (
    angles,
    assert_eigenpairs,
    assert_promise,
    assert_relative,
    assert_signs,
    awkward,
    central,
    centred,
    element,
    f32,
    normal,
    pca,
    with_eigenvalues,
    with_spectrum,
)
from tests.test_properties import Exact, draw

ELEMENTS = 141  # a block of threads and a ragged end
PLAIN = [(16, 3), (11, 4)]
# By the way. The interpreter is slow, and meets each path with few entries.
SHAPES = {
    "cpu": PLAIN,
    "gpu": PLAIN[:1],
    "interpret": [(7, 3), (13, 11)],
    "ptx": [*PLAIN, (64, 8), (37, 11), (128, 16)],
}
SHAPES["device"] = [*SHAPES["ptx"], (40, 10), (256, 5)]


def pytest_generate_tests(metafunc):
    chosen = metafunc.config.getoption("mosaic")
    ways = [chosen] if chosen else ["cpu", "gpu"]
    if "shape" in metafunc.fixturenames:
        cases = [(way, shape) for way in ways for shape in SHAPES[way]]
        metafunc.parametrize(("way", "shape"), cases, indirect=["way"], ids=str)
    else:
        metafunc.parametrize("way", ways, indirect=True)


def implementation(way):
    return "xla" if way in ("cpu", "gpu") else "mosaic"


def mosaic_only(way):
    if implementation(way) != "mosaic":
        pytest.skip("Plain XLA leaves this to the general stages.")


def marked(redo, answer, unresolved, group):
    info = answer.info
    steps = jnp.where(unresolved, -1, info.steps)
    return answer._replace(info=type(info)(**vars(info) | {"steps": steps}))


@pytest.fixture
def fit(way):
    """`fit_batch` with no fallback. An element that asks for one has taken -1 steps."""
    with (
        mock.patch.object(run, "redo_unresolved", marked),
        mock.patch.object(run, "run_stage", side_effect=AssertionError("the plan is not fused")),
        in_one_program(),
        tuned(jacobi_up_to=31),  # a program of its own
    ):
        yield lambda x, k=None, **options: jax.device_get(
            jaxpca.fit_batch(jnp.asarray(x), k, implementation=implementation(way), **options)
        )


def assert_vouched(models, x, weights=None, **options):
    assert (models.info.steps >= 0).all()
    for i in range(len(x)):
        own = None if weights is None else weights[i]
        assert_promise(element(models, i), x[i], weights=own, **options)
        assert_signs(models.components[i])


@pytest.mark.sampled
def test_spectra_offsets_magnitudes_and_bad_elements(fit, shape):
    n, d = shape
    x = np.stack([with_spectrum(n, d, seed=seed) for seed in range(ELEMENTS)])
    spectra = (
        np.ones(d),
        np.r_[1, 1 - 1e-5, np.full(d - 2, 0.1)],
        np.logspace(0, -2.5, d),
        [1],
        [2, 1],
    )
    x[: len(spectra)] = [with_spectrum(n, d, spectrum) for spectrum in spectra]
    x[5], x[6], x[7], x[8], x[9] = x[5] + 1e5, x[6] * 1e18, x[7] * 1e-15, 0.1, 3e38
    x[10], x[11, :, 1] = normal(shape) * np.logspace(-5, 5, d), -7.7
    bad = [12, 13, 14, ELEMENTS - 1]
    x[12, 0, 0], x[13, -1, 1], x[14], x[-1, 2, -1] = np.nan, np.inf, x[14] * 1e30, -np.inf
    k = d if d < 16 else 4
    models, good = fit(x, k), np.setdiff1d(np.arange(ELEMENTS), bad)
    values = models.explained_variance
    # A covariance cannot tell a null space from small variances. The factors can, if it is a line.
    is_plane = d == 3
    assert models.info.steps[3] == -1 and (models.info.steps[4] >= 0) == is_plane
    vouched = np.setdiff1d(good, [3] if is_plane else [3, 4])
    assert_vouched(element(models, vouched), x[vouched])
    assert not (values[3, 1:].any() or values[4, 2:].any() or values[8:10].any())
    assert (values[11, d - 1 :] == 0).all() and (models.mean[8:10] == x[8:10, 0]).all()
    np.testing.assert_allclose(values[10], pca(x[10], k)[0], rtol=1e-3)
    assert np.isnan(models.components[bad]).all() and np.isnan(values[bad]).all()
    assert not models.info.converged[bad].any() and (models.info.steps[bad] >= 0).all()

    order = np.random.default_rng(0).permutation(ELEMENTS)
    jax.tree.map(np.testing.assert_array_equal, fit(x[order], k), element(models, order))


@pytest.mark.sampled
@pytest.mark.parametrize("options", [{"scale": True, "ddof": 0}, {"center": False}], ids=str)
def test_weights_masks_and_options(fit, way, shape, options):
    if way == "interpret" and shape[1] > 4 and "center" in options:
        pytest.skip("Too slow.")
    x, weights = awkward((ELEMENTS, *shape))
    weights[1], weights[2], weights[3] = weights[1] * 1e30, weights[2] * 1e-30, weights[3] > 0
    weights[4], weights[5, 2], weights[6, 2] = 0, -1, np.nan
    bad = [4, 5, 6] if "ddof" in options else [2, 4, 5, 6]
    models = fit(x, 1 + ("scale" in options), weights=jnp.asarray(weights), **options)
    good = np.setdiff1d(np.arange(ELEMENTS), bad)
    assert_vouched(element(models, good), x[good], weights[good], **options)
    np.testing.assert_allclose(models.n_samples[good], weights[good].sum(1), rtol=1e-6)
    assert np.isnan(models.components[bad]).all() and not models.info.converged[bad].any()


@pytest.mark.sampled
def test_a_column_that_varies_by_rounding_alone_is_not_scaled(fit):
    x = normal((2, 7, 3))
    x[..., 1] = 1e6 + np.arange(7) % 2 / 16
    x[1, 3, 1] += 100 / 16
    models = fit(x, scale=True)
    assert models.scale[0, 1] == 1 and models.explained_variance[0, 2] == 0
    assert_promise(element(models, 1), x[1], scale=True)


def test_thin_planes_need_no_fallback(fit, way):
    n = SHAPES[way][0][0]
    thickness = np.logspace(-1, -2.4, ELEMENTS)
    x = np.stack([with_spectrum(n, 3, [1, 0.5, t * t], seed=i) for i, t in enumerate(thickness)])
    models = fit(x, 3)
    assert_vouched(models, x)
    values, components = map(np.stack, zip(*map(pca, x), strict=True))
    np.testing.assert_allclose(models.explained_variance, values, rtol=2e-4)
    assert angles(models.components[:, 2], components[:, 2]).max() < 2e-6


@pytest.mark.sampled
def test_a_element_is_right_or_marked(fit, way, shape):
    """On the seeded hard data of the property tests."""
    if way == "interpret" and shape[1] > 4:
        pytest.skip("Too slow.")
    x, weights = map(np.stack, zip(*(draw(seed, *shape) for seed in range(ELEMENTS)), strict=True))
    k = min(shape[1], 4)
    models = fit(x, k, weights=weights)
    vouched = np.flatnonzero(models.info.steps >= 0)
    assert len(vouched) > 0.6 * ELEMENTS
    assert_vouched(element(models, vouched), x[vouched], weights[vouched])
    for i in vouched:
        if (exact := Exact(x[i], weights[i], k)).promised:
            found = models.explained_variance[i]
            np.testing.assert_allclose(found, exact.values[:k], rtol=1e-2, atol=1e-36)


@pytest.mark.sampled
def test_marked_elements_are_deflated(way):
    """One has weights so uneven that squares underflow. With 6 columns, another is too thin."""
    n, d = (7, 3) if implementation(way) == "xla" else (9, 6)
    x, weights = normal((ELEMENTS, n, d)), np.ones((ELEMENTS, n), np.float32)
    x[70], x[-1] = x[70] * 1e4, with_spectrum(n, d, np.logspace(0, -4.5, d))
    x[70, 3], weights[70, 3] = 1e22, 1e-37
    models = jaxpca.fit_batch(x, weights=weights, implementation=implementation(way))
    for i in (0, 69, 70, -1):
        assert_promise(element(models, i), x[i], weights=weights[i])
    np.testing.assert_allclose(models.explained_variance[-1], pca(x[-1])[0], rtol=1e-3)


@pytest.mark.sampled
def test_gradients_through_vmap(way):
    x = np.stack([with_spectrum(7, 3, seed=seed) for seed in range(5)])
    x[0], direction = with_spectrum(7, 3, [1, 1, 1]), normal(x.shape, float)

    def ours(x):
        model = jaxpca.fit(x, 2, implementation=implementation(way))
        return (model.components**3).sum() + (model.explained_variance**2).sum()

    def exact(x):
        values, components = pca(x, 2)
        return (components**3).sum() + (values**2).sum()

    gradients = np.asarray(jax.jit(jax.vmap(jax.grad(ours)))(x))
    slopes = central(lambda s: np.array([exact(a) for a in (x + s * direction)[1:]]))
    assert_relative((gradients * direction).sum((1, 2))[1:], slopes, 1e-3)
    assert abs(gradients[0]).max() < 100  # at a tie


@pytest.mark.sampled
def test_narrow_data_that_many_weightings_share(way):
    x = jnp.asarray(np.round(normal((7, 2)) * 20), jnp.int8)
    counts = f32(np.random.default_rng(0).poisson(2, (6, 7)))
    fit = functools.partial(jaxpca.fit, x, implementation=implementation(way))
    assert_vouched(jax.vmap(lambda w: fit(weights=w))(counts), np.stack([x] * 6), counts)


@pytest.mark.sampled
def test_float64(way, x64):
    if implementation(way) != "xla" or jax.default_backend() == "tpu":
        pytest.skip("It is refused.")
    x = np.stack([with_spectrum(7, 3, [1, 0.1, 10.0**-i], float, i) for i in range(14)])
    models = jax.device_get(jaxpca.fit_batch(x))
    assert_vouched(models, x)
    np.testing.assert_allclose(models.explained_variance[-1], pca(x[-1])[0], rtol=1e-6)


@pytest.mark.parametrize("shape_", [(1, 300, 3), (2, 3, 12), (3, 5, 1)], ids=str)
def test_long_wide_and_single_elements(fit, way, shape_):
    mosaic_only(way)
    if way == "interpret" and shape_[-1] > 4:
        pytest.skip("Too slow.")
    x = normal(shape_) + 100
    rank = min(shape_[1] - 1, shape_[2])  # only deflation can tell that a variance beyond it is 0
    assert_vouched(fit(x, rank), x)


def test_given_matrices(way):
    mosaic_only(way)
    x = normal((ELEMENTS, 20, 3 if way == "interpret" else 6))
    x[1] *= np.logspace(4, -4, x.shape[2])
    covariances = f32([y.T @ y for y, *_ in map(centred, x)])
    covariances[2, :3, :3] = [[1, 0.9, -0.9], [0.9, 1, 0.9], [-0.9, 0.9, 1]]  # indefinite
    fit = functools.partial(jaxpca.fit_covariance, implementation="mosaic")
    models = jax.device_get(jax.vmap(lambda c, m: fit(c, mean=m))(covariances, x.mean(1)))
    for i in (0, 1, 127, 128, -1):
        assert_promise(element(models, i), x[i])
    np.testing.assert_allclose(models.explained_variance[1], pca(x[1])[0], rtol=1e-3)
    assert models.explained_variance[2, -1] == 0 and not models.info.converged[2]


def test_matrices_of_any_signs(way):
    mosaic_only(way)
    d = 3 if way == "interpret" else 16
    spectra = normal((ELEMENTS, d), float)
    spectra[:5] = [[0], [1], [-1], [1e30], [1e-30]] * np.ones(d)
    spectra[5], spectra[6] = -abs(spectra[5]), np.arange(d) % 2
    a = with_eigenvalues(spectra)
    a[-1, 0, 1] = np.nan
    found = jaxpca.eigenpairs(jnp.asarray(a), 3, which="smallest", implementation="mosaic")
    assert_eigenpairs(element(found, slice(-1)), a[:-1], "smallest")
    assert np.isnan(found.values[-1]).all() and not found.info.converged[-1]


def test_a_given_scale(fit, way):
    mosaic_only(way)
    x, scale = normal((ELEMENTS, 7, 3)), f32([3, 0.1, 1])
    models = fit(x, scale=scale)
    np.testing.assert_allclose(models.explained_variance[-1], pca(x[-1] / scale)[0], rtol=1e-4)


@pytest.mark.sampled
@pytest.mark.skipif(jax.device_count() < 2, reason="Needs two devices.")
def test_a_sharded_batch(way):
    if way == "interpret":
        pytest.skip("The interpreter runs one program at a time.")
    x = normal((ELEMENTS * jax.device_count(), 7, 3))
    mesh = jax.make_mesh((jax.device_count(),), ("elements",))
    sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P("elements")))
    models = jaxpca.fit_batch(sharded, implementation=implementation(way))
    assert models.components.sharding == sharded.sharding.update(spec=jax.P("elements", None, None))
    assert_vouched(jax.device_get(models), x)


@pytest.mark.sampled
@pytest.mark.skipif(jax.device_count() < 2, reason="Needs two devices.")
def test_inside_shard_map(way):
    if way == "interpret":
        pytest.skip("The interpreter runs one program at a time.")
    x = normal((5 * jax.device_count(), 4, 2))
    mesh, split = jax.sharding.Mesh(jax.devices(), ("elements",)), jax.P("elements")
    fit = jax.vmap(functools.partial(jaxpca.fit, implementation=implementation(way)))
    models = jax.jit(jax.shard_map(fit, mesh=mesh, in_specs=split, out_specs=split))(x)
    assert_vouched(jax.device_get(models), x)
