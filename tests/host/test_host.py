"""NumPy data: few programs, no whole copy, and the answers and errors of a single program."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpca
from jaxpca._base.platforms import force_platform
from tests.plans import in_small_tiles, tuned
from tests.reference import (
    assert_promise,
    assert_relative,
    awkward,
    compilations,
    f32,
    normal,
    pca,
    with_spectrum,
)


def scores_of(model, x):
    return (np.asarray(x, float) - np.asarray(model.mean)) @ np.asarray(model.components).T


@pytest.mark.parametrize(("least", "d"), [(100, 13), (2000, 41), (20, 301)])
def test_100_row_counts_and_5_component_counts_compile_at_most_20_times(least, d):
    x = with_spectrum(4 * least, d)
    with compilations() as compiled:
        for i, n in enumerate(np.linspace(least, 4 * least, 100, dtype=int)):
            model = jaxpca.fit(x[:n], k := 1 + 2 * (i % 5))
            scores = np.asarray(jaxpca.transform(model, x[:n]))
            assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(model))
            assert_relative(model.explained_variance, pca(x[:n], k)[0], 1e-5)
            assert_relative(scores, scores_of(model, x[:n]), 1e-5)
    assert 0 < len(compiled) <= 20


@pytest.mark.parametrize("shape", [(90, 7), (14, 53)])
def test_only_data_that_needs_the_repair_compiles_it(shape):
    jaxpca.fit(with_spectrum(*shape), 3)
    with compilations() as compiled:
        jaxpca.fit(with_spectrum(*shape, seed=1), 2)
        with pytest.raises(ValueError, match="NaN in row 0"):
            jaxpca.fit(np.full(shape, np.nan, np.float32), 2)
        assert not compiled
        low = jaxpca.fit(with_spectrum(*shape, [2, 1]), 3)
    assert compiled and np.asarray(low.explained_variance)[2] == 0


def displaced(x, by):
    raw = np.zeros(x.nbytes + 128, np.uint8)
    moved = raw[-raw.ctypes.data % 64 + by :][: x.nbytes].view(x.dtype).reshape(x.shape)
    moved[:] = x
    return moved


def test_every_layout_gives_the_same_bits(tmp_path):
    x = f32(np.round(with_spectrum(1003, 7) * 100))
    np.save(tmp_path / "x.npy", x)
    layouts = [displaced(x, by) for by in (0, 1, 4, 16, 60)]
    layouts += [np.asfortranarray(x), np.repeat(x, 2, 0)[::2], x.astype(float), x.astype(np.int16)]
    layouts += [np.load(tmp_path / "x.npy", mmap_mode="r")]
    with in_small_tiles():
        model = jaxpca.fit(x, 3)
        scores = jaxpca.transform(model, x)
        for held in layouts:
            jax.tree.map(np.testing.assert_array_equal, jaxpca.fit(held, 3), model)
            np.testing.assert_array_equal(jaxpca.transform(model, held), scores)
        back = jaxpca.inverse_transform(model, np.asarray(scores))
    assert_promise(model, x)
    assert_relative(scores, scores_of(model, x), 1e-5)
    assert_relative(back, np.asarray(scores) @ np.asarray(model.components) + x.mean(0), 1e-5)


@pytest.mark.parametrize("units", [1, np.logspace(4, -2, 16)])
def test_large_data_is_not_copied_whole_even_by_the_repair(units):
    x = np.asfortranarray(normal((100_000, 16), float) * units)
    with tuned(lean_bytes=0, host_bytes=2**17):
        jaxpca.fit(x)
        tracemalloc.start()
        model = jaxpca.fit(x)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < x.nbytes / 4  # in float32, a copy would take half
    np.testing.assert_allclose(model.explained_variance, pca(x)[0], rtol=1e-3)


@pytest.mark.parametrize("platform", ["cpu", "gpu", "tpu"])
@pytest.mark.parametrize(("dtype", "scale"), [(np.float32, False), (np.complex64, True)])
def test_tiles_with_weights_on_every_platform(platform, dtype, scale):
    x, weights = awkward((1031, 9), dtype)
    with force_platform(platform), in_small_tiles():
        assert_promise(jaxpca.fit(x, weights=weights, scale=scale), x, weights=weights, scale=scale)


def test_faults_in_a_late_tile_are_named():
    x = with_spectrum(1003, 7).astype(float)
    with in_small_tiles():
        model = jaxpca.fit(x, 3)
        constant = jaxpca.fit(np.ones_like(x), 3)  # whitening by it gives zeros for any input
        for call in (
            lambda: jaxpca.fit(x, 3),
            lambda: jaxpca.transform(model, x),
            lambda: jaxpca.transform(constant, x, whiten=True),
        ):
            for value, name in (np.nan, "NaN"), (-np.inf, "inf"):
                x[1001, 5] = value
                with pytest.raises(ValueError, match=f"{name} in row 1001, column 5"):
                    call()
            x[1001, 5] = 1e300
            with pytest.warns(UserWarning, match="jax_enable_x64"):
                call()


def test_numpy_data_inside_a_trace():
    x = with_spectrum(90, 7)
    model = jax.jit(lambda: jaxpca.fit(x, 3))()
    assert_promise(model, x)
    assert_relative(jax.jit(lambda: jaxpca.transform(model, x))(), scores_of(model, x), 1e-5)


def test_answers_follow_the_default_device_and_a_placed_model():
    x, device = with_spectrum(90, 7), jax.devices()[-1]
    with jax.default_device(device):
        assert jaxpca.fit(x, 3).components.devices() == {device}
    model = jax.device_put(jaxpca.fit(x, 3), device)
    assert jaxpca.transform(model, x).devices() == {device}


def test_a_large_transform_in_blocks_and_its_gradient():
    x, weights = awkward((1031, 9))
    model, clean = jaxpca.fit(x, 3, weights=weights), np.where(weights[:, None] == 0, 0, x)
    expected = scores_of(model, clean) * (weights[:, None] != 0)

    def loss(x):
        return (jaxpca.transform(model, x, weights=weights) ** 2).sum() / 2

    with in_small_tiles():
        assert_relative(jaxpca.transform(model, jnp.asarray(x), weights=weights), expected, 1e-5)
        slopes = jax.jit(jax.grad(loss))(x)
    assert_relative(slopes, expected @ np.asarray(model.components), 1e-5)
