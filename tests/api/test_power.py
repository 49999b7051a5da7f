"""`power_step`, against a QR factorisation in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpca
from tests.reference import (
    angles,
    assert_relative,
    awkward,
    central,
    centred,
    f32,
    normal,
    pca,
    with_spectrum,
)


def by_numpy(directions, x, **options):
    y = centred(x, ddof=0, **options)[0]
    rows = np.linalg.qr((directions @ y.conj().T @ y).T)[0].T
    along = (directions * rows.conj()).sum(1, keepdims=True)
    return rows * along / abs(along)


def assert_orthonormal(rows):
    np.testing.assert_allclose(rows @ rows.mT.conj() - np.eye(rows.shape[-2]), 0, atol=1e-5)


@pytest.mark.parametrize(("dtype", "center"), [("float32", True), ("complex64", False)])
def test_a_batch_with_weights(dtype, center):
    x, weights = awkward((2, 50, 7), dtype)
    x, directions = x - 100 * (not center), normal((3, 7), dtype)
    moved = jaxpca.power_step(directions, x, weights=weights, center=center)
    for i in range(2):
        expected = by_numpy(directions, x[i], weights=weights[i], center=center)
        np.testing.assert_allclose(moved[i], expected, atol=1e-3)


@pytest.mark.parametrize(("d", "k"), [(6, 6), (40, 8), (300, 100)])
def test_any_data_and_any_directions_give_orthonormal_rows(d, k):
    for seed in range(5):
        x, start = normal((200, d), seed=seed), normal((k, d), seed=seed + 9)
        steep = x * f32(np.r_[100, np.ones(d - 1)])
        for data in 0 * x, x[:, :2] @ x[:2], steep, steep**3, 1e-25 * x, 1e25 * x, x + 1e4:
            for directions in start, 0 * start, np.tile(start[0], (k, 1)), f32(np.eye(k, d)):
                moved = np.asarray(jaxpca.power_step(directions, data))
                assert_orthonormal(moved)
                assert ((moved * directions).sum(1) >= -1e-5).all()


def test_directions_stay_where_the_data_has_no_variance():
    start = f32(np.linalg.qr(normal((9, 3)))[0].T)
    np.testing.assert_allclose(jaxpca.power_step(start, np.ones((20, 9))), start, atol=1e-6)


@pytest.mark.parametrize(("first", "size"), [(2, 1e-20), (1e4, 1), (2, 1e20)])
def test_repeated_steps_converge_to_the_components(first, size):
    x = with_spectrum(300, 20, np.r_[first, 0.5 ** np.arange(19)], offset=10)

    def step(_, directions):
        return jaxpca.power_step(directions, x * f32(size))

    found = jax.lax.fori_loop(0, 40, step, normal((4, 20)))
    assert angles(found, pca(x, 4)[1]).max() < 1e-4


def test_derivatives(x64):
    x, start, target = (
        normal(shape, float, len(shape) + shape[0]) for shape in ((30, 5), (2, 5), (2, 5, 1))
    )

    def loss(step, t):
        return (step(start + t * start[::-1] ** 2, x + t * x[::-1] ** 2) * target[..., 0]).sum()

    exact = functools.partial(loss, by_numpy)
    first, second = jax.value_and_grad(jax.grad(functools.partial(loss, jaxpca.power_step)))(0.0)
    assert_relative(first, central(exact), 1e-6)
    assert_relative(second, (exact(1e-4) - 2 * exact(0) + exact(-1e-4)) / 1e-8, 1e-4)


def test_bad_input():
    x, start = normal((2, 20, 4)), normal((2, 4))
    x[1, 3, 2] = np.nan
    moved = jaxpca.power_step(start, jnp.asarray(x))
    assert np.isfinite(moved[0]).all() and np.isnan(moved[1]).all()
    assert np.isnan(jaxpca.power_step(start, x[0], weights=-jnp.ones(20))).all()
    for directions, data, words in (start, x, "NaN in row 3"), (start[:, :3], x[0], "shape"):
        with pytest.raises(ValueError, match=words):
            jaxpca.power_step(directions, data)
