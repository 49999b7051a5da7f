"""Inputs that break other PCA code, for every solver, alone and in a batch."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpca
from tests.plans import fit_by
from tests.reference import (
    SOLVERS,
    angles,
    assert_promise,
    axes,
    dataset,
    element,
    f32,
    graded_pca,
    in_mixed_units,
    lowered,
    pca,
)

T = np.tile(axes(2, 1), (10, 1))
A = np.random.default_rng(0).normal(size=(60, 2))
G = np.random.default_rng(0).normal(size=(600, 100))


def whitened_variances(model, x):
    return np.asarray(jaxpca.transform(model, x, whiten=True), float).var(0, ddof=1)


@pytest.mark.sampled
def test_far_from_the_origin(fit):
    for offset in (1e4, 1e7):
        np.testing.assert_allclose(
            fit(f32(T + offset)).explained_variance, [80 / 39, 20 / 39], 1e-5
        )
    with jax.enable_x64(True):
        np.testing.assert_allclose(fit(T + 1e9).explained_variance, [80 / 39, 20 / 39], 1e-13)


def test_tiny_and_huge(fit):
    for size in (1e-15, 1e15):
        model = fit(f32(T * size))
        np.testing.assert_allclose(model.components, np.eye(2), atol=1e-6)
        np.testing.assert_allclose(whitened_variances(model, f32(T * size)), 1, rtol=1e-5)


@pytest.mark.sampled
def test_inf(fit):
    model = fit(jnp.asarray(f32(T)).at[3, 1].set(jnp.inf))
    assert np.isnan(model.components).all() and np.isnan(model.explained_variance).all()
    assert not model.info.converged


@pytest.mark.sampled
def test_the_start_is_unlike_the_rest(fit):
    x = f32(np.random.default_rng(0).normal(size=(50_000, 3)) * [3, 2, 1] + 1e3)
    outlier, periodic = x.copy(), x.copy()
    outlier[0] += 1e4
    periodic[55::111] += 1e3  # where a strided sample looks
    for data in x[np.argsort(x[:, 0])], outlier, periodic:
        model = fit(data)
        assert_promise(model, data)
        np.testing.assert_allclose(model.explained_variance, pca(data)[0], rtol=1e-2)


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["wine", "breast_cancer"])
def test_mixed_units_in_a_batch(name):
    """The contract suite has the single fits."""
    x = dataset(name)
    model = element(jaxpca.fit_batch(np.stack([x] * 32)), 0)
    np.testing.assert_allclose(model.explained_variance, pca(x)[0], rtol=1e-2)
    np.testing.assert_allclose(whitened_variances(model, x), 1, rtol=1e-2)


@pytest.mark.sampled
def test_null_directions(fit):
    for units in ([1, 1, 1, 1], [1e3, 1, 1e-3, 1]):
        x = f32(np.c_[A, A @ [0.3, 0.7], A @ [1.1, -0.2]] * units)
        model = fit(x)
        assert not model.explained_variance[2:].any()
        np.testing.assert_allclose(whitened_variances(model, x), [1, 1, 0, 0], rtol=1e-3)


@pytest.mark.sampled
def test_inexact_constant(fit):
    model = fit(f32(np.c_[A, np.full(60, 0.1)]), scale=True)
    assert model.scale[2] == 1 and model.explained_variance[2] == 0
    np.testing.assert_allclose(model.total_variance, 2, rtol=1e-6)


@pytest.mark.sampled
def test_weights_that_sum_to_one(fit):
    for seed in range(10):
        weights = np.asarray(jax.nn.softmax(f32(np.random.default_rng(seed).normal(size=4))))
        with pytest.raises(ValueError, match="ddof=0"):
            fit(f32(axes(2, 1)), weights=weights)
        assert np.isnan(fit(f32(axes(2, 1)), weights=jnp.asarray(weights)).components).all()


def test_weights(fit):
    model = fit(f32(axes(2, 1)), weights=f32([1, 9, 1, 9]))
    np.testing.assert_allclose(model.explained_variance, [18 / 19, 8 / 19], rtol=1e-5)


@pytest.mark.sampled
@pytest.mark.parametrize("solver", SOLVERS)
def test_flat_patch(solver):
    orders = list(itertools.permutations(range(3)))
    model = fit_by(solver, f32([axes(2, 0, 1)[:, order] for order in orders]))
    np.testing.assert_allclose(model.explained_variance, [[1.6, 0.4, 0]] * 6, rtol=1e-5)
    lengths = model.components[:, 2].sum(1, keepdims=True) if solver == "topk" else 1
    # The columns that `fit_by` adds for "topk" are flat too, and may take any share of the normal.
    np.testing.assert_allclose(model.components[:, 2], lengths * np.equal(orders, 1), atol=1e-6)


@pytest.mark.sampled
def test_constant(fit):
    model = fit(np.ones((5, 2), np.float32))
    assert_promise(model, np.ones((5, 2)))
    assert not model.explained_variance_ratio.any() and model.info.residual == 0


@pytest.mark.sampled
def test_wide(fit):
    x = f32(np.pad(axes(3, 2, 1), ((0, 0), (0, 200_000))))
    model = fit(x)
    np.testing.assert_allclose(model.explained_variance, [3.6, 1.6, 0.4, 0, 0, 0], rtol=1e-5)
    assert_promise(model, x)


def test_wide_forms_no_square_array():
    x = jax.ShapeDtypeStruct((6, 200_003), np.float32)
    gradient = jax.grad(lambda x: jaxpca.fit(x, 2).components[0, 0])
    assert "6x200003" in lowered(gradient, x) and "200003x200003" not in lowered(gradient, x)


@pytest.mark.sampled
def test_no_gap(fit):
    assert angles(fit(f32(G), 1).components, pca(f32(G), 1)[1]) < 1e-3


@pytest.mark.sampled
def test_sign(fit):
    for x in A, -A, A[::-1]:
        np.testing.assert_allclose(fit(f32(x)).components[0], [0.65089, 0.75917], atol=1e-5)
    tied = fit(f32(np.c_[A[:, 0], -A[:, 0]])).components[0]
    np.testing.assert_allclose(tied, [0.5**0.5, -(0.5**0.5)], atol=1e-6)


@pytest.mark.sampled
def test_masked_nan(fit):
    x = f32(np.r_[np.full((1, 3), np.nan), axes(3, 2, 1)])
    model = fit(x, weights=np.arange(7) > 0)
    np.testing.assert_allclose(model.explained_variance, [3.6, 1.6, 0.4], rtol=1e-5)


@pytest.mark.sampled
def test_complex(fit):
    x = np.outer([1, -1, 1j, -1j], [1, 1j]).astype(np.complex64)
    model = fit(x, 1, tol=1e-6)  # by default "topk" may stop at 8e-6
    np.testing.assert_allclose(model.explained_variance, [8 / 3], rtol=1e-5)
    back = jaxpca.inverse_transform(model, jaxpca.transform(model, x))
    np.testing.assert_allclose(back, x, atol=1e-6)


def test_huge_batch():
    model = jaxpca.fit_batch(jnp.broadcast_to(f32(axes(3, 2, 1)), (3_000_000, 6, 3)))
    assert abs(np.asarray(model.explained_variance) - f32([3.6, 1.6, 0.4])).max() < 1e-5


@pytest.mark.sampled
def test_clusters_of_columns_in_very_different_units(fit):
    """Below a cluster of large singular values, a library's SVD loses the small ones."""
    for seed in range(0, 60, 3):
        x = in_mixed_units(seed, 60, 12)
        model = fit(x, 12)
        np.testing.assert_allclose(model.explained_variance, graded_pca(x)[0], rtol=1e-2)
