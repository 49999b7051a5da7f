"""`principal_angles` and `align`, and what takes a model in place of an array."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import fractional_matrix_power, subspace_angles

import jaxpca
from tests.reference import assert_relative, central, dataset, normal, pca, with_spectrum


def at_angles(angles, dtype):
    """Skewed bases of 3 and 4 rows whose subspaces meet at these angles."""
    axes = np.linalg.qr(normal((9, 9), np.result_type(dtype, float)))[0]
    turned = np.cos(angles)[:, None] * axes[:3] + np.sin(angles)[:, None] * axes[4:7]
    mixing = np.eye(4) + normal((4, 4), float, 1) / 4
    return (mixing[:3, :3] @ turned).astype(dtype), (1e6 * mixing @ axes[:4]).astype(dtype)


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_angles_near_both_ends(dtype):
    right = np.pi / 2
    angles = [[0, 0, 0], [1e-5, 1e-4, 1e-3], [1e-5, 0.7, right - 1e-5], [right] * 3, [0.3] * 3]
    angles = np.array([*angles, [right - 1e-3, right - 1e-4, right]])
    a, b = map(np.stack, zip(*(at_angles(row, dtype) for row in angles), strict=True))
    np.testing.assert_allclose(jaxpca.principal_angles(b[0], a), angles, atol=2e-6)


def test_derivatives_of_angles(x64):
    a, b = at_angles(np.array([0.2, 0.7, 1.3]), float)
    direction, target = normal(a.shape, float, 2), np.array([1, -2, 3])

    def ours(t, a, target):
        return jaxpca.principal_angles(a + t * direction, b) ** 2 @ target

    def exact(t, a=a, target=target):
        return subspace_angles((a + t * direction).T, b.T)[::-1] ** 2 @ target

    both = jax.jit(jax.value_and_grad(jax.grad(ours)))
    first, second = both(0.0, a, target)
    assert_relative(first, central(exact), 1e-6)
    assert_relative(second, (exact(1e-4) - 2 * exact(0) + exact(-1e-4)) / 1e-8, 1e-4)
    # The squared distance is smooth where angles are tied or 0.
    tied, ones = at_angles(np.array([0, 0.5, 0.5]), float)[0], np.ones(3, int)
    assert_relative(both(0.0, tied, ones)[0], central(lambda t: exact(t, tied, ones)), 1e-5)


def test_bad_directions():
    good, dependent = np.eye(4)[:2], np.ones((2, 4))
    assert np.isnan(jaxpca.principal_angles(jnp.asarray(dependent), good)).all()
    cases = (dependent, "independent"), (good.T, "transpose"), (np.eye(3), "same number of columns")
    for bad, words in (*cases, (good * np.nan, "NaN")):
        with pytest.raises(ValueError, match=words):
            jaxpca.principal_angles(good, bad)
    with pytest.raises(ValueError, match="batch axes"):
        jaxpca.align(jaxpca.fit(dataset("iris")), np.stack([good, good]))


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_align_undoes_swaps_and_flips(dtype):
    model = jaxpca.fit(with_spectrum(50, 6, dtype=dtype), 4)
    phases = np.array([-1, 1j, -1j, 1] if dtype == "complex64" else [-1, 1, -1, 1])
    order = [2, 0, 3, 1]
    expected = np.asarray(model.components)[order] * phases[:, None]
    reference = (3 * expected + normal((4, 6), np.float32) / 1e3).astype(dtype)
    aligned = jax.jit(jaxpca.align)(model, reference)
    np.testing.assert_allclose(aligned.components, expected, atol=1e-3)
    for name in "explained_variance", "explained_variance_ratio", "singular_values":
        np.testing.assert_array_equal(
            getattr(aligned, name), np.asarray(getattr(model, name))[order]
        )

    fewer = jaxpca.align(model, reference[:1])
    np.testing.assert_allclose(fewer.explained_variance, [1 / 3, 1, 1 / 2, 1 / 4], rtol=1e-5)
    more = jaxpca.align(jaxpca.truncate(model, 3), aligned)
    np.testing.assert_allclose(more.explained_variance, [1 / 3, 1, 1 / 2], rtol=1e-5)


def test_a_batch_is_aligned_with_one_reference_and_has_a_gradient():
    x = normal((2, 3, 200, 3)) * np.float32([[[1, 2, 4]], [[4, 1, 2]], [[2, 4, 1]]])

    def first_variances(x):
        models = jaxpca.align(jaxpca.fit_batch(x), -np.eye(3))
        return models.explained_variance[..., 0].sum(), models

    gradient, models = jax.jit(jax.grad(first_variances, has_aux=True))(x)
    assert (np.diagonal(models.components, 0, -2, -1) < -0.95).all()
    v = np.asarray(models.components)[..., :1, :]
    assert_relative(gradient, 2 / 199 * (x - x.mean(-2, keepdims=True)) @ v.mT @ v, 1e-4)


def test_an_aligned_model_is_the_same_model():
    x = dataset("iris")
    model = dataclasses.replace(jaxpca.fit(x, 3), allows_missing=True)
    aligned = jaxpca.align(model, model.components[::-1])
    holed = np.where(np.arange(600).reshape(150, 4) % 7, x, np.nan)
    for function in jaxpca.impute, jaxpca.hotelling_t2, jaxpca.q_residual, jaxpca.noise_variance:
        for rows in x, holed:
            assert_relative(function(aligned, rows), function(model, rows), 1e-3)
    assert_relative(jaxpca.whitening_matrix(aligned), jaxpca.whitening_matrix(model), 1e-5)
    assert jaxpca.components_for_variance(aligned, 0.9) == 3
    report = jaxpca.verify(aligned, x)
    assert not report.ok and "out of order" in repr(report)
    assert jaxpca.verify(aligned, x, subspace=True).ok


def test_a_model_as_a_start_and_as_a_covariance():
    x = with_spectrum(50, 4, dtype=np.complex64)
    model = jaxpca.fit(x)
    flipped = dataclasses.replace(model, components=-model.components)
    assert_relative(jaxpca.fit(x, init=flipped).components, flipped.components, 1e-5)

    assert_relative(
        jaxpca.whitening_matrix(model), fractional_matrix_power(np.cov(x.T), -0.5), 1e-5
    )
    variances, v = pca(x, 2)
    expected = fractional_matrix_power(v.T * variances @ v.conj() + np.eye(4) / 4, -0.5)
    assert_relative(jaxpca.whitening_matrix(jaxpca.truncate(model, 2), ridge=0.25), expected, 1e-5)
    with pytest.raises(TypeError, match="only option"):
        jaxpca.whitening_matrix(model, scale=True)


def test_empty_moments_whiten_by_their_ridge():
    empty = jaxpca.init_moments(4)
    np.testing.assert_allclose(jaxpca.whitening_matrix(empty, ridge=0.25), 2 * np.eye(4), rtol=1e-6)
    assert np.isnan(jaxpca.whitening_matrix(empty)).all()


@pytest.mark.parametrize(
    ("call", "remedy"),
    [
        (lambda: jaxpca.fit(np.ones((2, 5, 3))), r"reshape\(-1, 3\)"),
        (lambda: jaxpca.fit_stream([(np.eye(3), np.ones(3, int))]), r"astype\(bool\)"),
        (lambda: jaxpca.fit({"w": np.ones((5, 2, 2)), "b": np.ones((5, 2))}), "ravel_pytree"),
        (lambda: jaxpca.fit([np.ones((5, 2, 2)), np.ones((5, 2))]), "ravel_pytree"),
        (lambda: jaxpca.fit(jax.tree_util.Partial(abs, np.ones((5, 2)))), "ravel_pytree"),
        (lambda: jaxpca.verify(jaxpca.eigenpairs(np.eye(4), 2), np.eye(4)), "verify takes"),
    ],
)
def test_a_common_mistake_gets_its_remedy(call, remedy):
    with pytest.raises((TypeError, ValueError), match=remedy):
        call()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_dependent_rows_of_16_bits(dtype):
    rows = normal((3, 50))
    plane = np.r_[rows[:2], [rows[0] - 0.7 * rows[1]]].astype(dtype)
    assert np.isnan(jaxpca.principal_angles(jnp.asarray(plane), rows)).all()
    with pytest.raises(ValueError, match="row 2 adds no"):
        jaxpca.principal_angles(plane, rows)
    assert jaxpca.principal_angles(jnp.asarray(rows, dtype), rows).max() < 0.01


@pytest.mark.parametrize("d", [3, 50, 3000])
def test_multiples_of_a_row_with_equal_entries_are_dependent(d):
    """What rounding leaves of the second row is again a multiple of the first."""
    sizes = np.random.default_rng(0).uniform(0.1, 9, (2, 50, 2, 1))
    rows = jnp.asarray(sizes * np.stack([np.ones(d), np.arange(d) < 2])[:, None, None], "float32")
    assert np.isnan(jaxpca.principal_angles(rows, np.eye(2, d))).all()
    step = jax.vmap(lambda u: jaxpca.ascent_step(u, normal((20, d)), 1.0))
    assert np.isnan(step(rows.reshape(-1, 2, d))).all()
    apart = rows.at[..., 1, 0].multiply(1.1)
    assert np.isfinite(jaxpca.principal_angles(apart, np.eye(2, d))).all()
    assert np.isfinite(step(apart.reshape(-1, 2, d))).all()
