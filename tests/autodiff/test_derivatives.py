import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpca
from tests.plans import fit_by
from tests.reference import (
    SOLVERS,
    assert_relative,
    axes,
    central,
    centred,
    dataset,
    f32,
    lowered,
    normal,
    pca,
    with_spectrum,
)


@pytest.mark.sampled
def test_discarded_ties_to_second_order_and_large_eigenvalues(fit):
    e = np.zeros((6, 3), np.float32)
    e[[0, 1, 1, 2, 2], [1, 0, 2, 0, 1]] = 1
    gradient = jax.grad(lambda x: fit(x, 1).components[0, :2].prod())
    both = jax.jit(lambda x: jax.jvp(gradient, (x,), (e,)))
    first, second = both(f32(axes(3, 1, 1)))
    np.testing.assert_allclose(first[0, 1], 0.1875, rtol=1e-5)
    np.testing.assert_allclose((second * e).sum(), 0.0572917, rtol=1e-4)
    np.testing.assert_allclose(both(f32(1e4 * axes(3, 2, 1)))[0][0, 1], 3e-5, rtol=1e-5)


@pytest.mark.sampled
def test_kept_tie_and_masked_nan(fit):
    def loss(x, weights):
        v = fit(x, 2, weights=weights).components
        return v[:, 0] @ v[:, 2]

    gradient = jax.jit(jax.grad(loss, (0, 1)))
    x, weights = f32(np.r_[axes(2, 2, 1), np.full((1, 3), np.nan)]), f32(np.arange(7) < 6)
    dx, dw = gradient(x, weights)
    np.testing.assert_allclose(dx[0, 2], 1 / 3, rtol=1e-5)
    assert np.isfinite(dx).all() and np.isfinite(dw).all() and not dx[6].any() and dw[6] == 0
    # A tie at the cut and constant data have no derivative, and get a finite one.
    for x[:6] in axes(2, 1, 1), 1:
        assert all(np.isfinite(a).all() for a in gradient(x, weights))


@pytest.mark.sampled
@pytest.mark.parametrize("solver", [*SOLVERS, "batch"])
def test_already_white(solver):
    def entry(x):
        if solver == "batch":
            return jax.vmap(jaxpca.whitening_matrix)(jnp.stack([x] * 16))[3, 0, 1]
        return jaxpca.whitening_matrix(x, solver=solver)[0, 1]

    np.testing.assert_allclose(
        jax.jit(jax.grad(entry))(f32(axes(1, 1)))[0, 1], -0.306186, rtol=1e-5
    )


def floats(tree):
    return [a for a in jax.tree.leaves(tree) if jnp.issubdtype(a.dtype, jnp.inexact)]


def assert_derivatives(function, point, direction=None):
    """`jvp` of every output, and `grad` and the Hessian of a mix of them, against differences."""
    direction = direction or tuple(normal(a.shape, a.dtype, seed=7) for a in point)

    def outputs(*args):
        return floats(function(*args))

    def loss(*args):
        return sum(
            (a * normal(a.shape, a.dtype, i)).real.sum() for i, a in enumerate(outputs(*args))
        )

    @jax.jit
    def everything(*args):
        gradient = jax.grad(loss, range(len(args)))
        return jax.jvp(lambda *a: (outputs(*a), loss(*a), gradient(*a)), args, direction)

    def moved(s):
        return everything(*(a + s * b for a, b in zip(point, direction, strict=True)))[0]

    (_, _, gradient), tangents = everything(*point)
    differences = central(moved, 1e-6)
    for actual, expected in zip(floats(tangents), floats(differences), strict=True):
        assert_relative(actual, expected, 1e-5, floor=1e-8)
    slope = sum((g * b).real.sum() for g, b in zip(gradient, direction, strict=True))
    assert_relative(slope, differences[1], 1e-5)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("solver", "shape", "rank", "dtype", "options"),
    [
        ("auto", (20, 6), 6, np.float64, {"scale": True}),
        ("auto", (7, 12), 6, np.complex128, {"scale": True, "ddof": 0}),
        ("eigh", (20, 6), 3, np.float64, {"center": False}),
        ("svd", (7, 12), 3, np.float64, {}),
        ("jacobi", (15, 5), 5, np.complex128, {}),
        ("topk", (30, 18), 18, np.float64, {"scale": True}),
    ],
)
def test_every_field_against_differences(x64, solver, shape, rank, dtype, options):
    x = with_spectrum(*shape, 1 / np.arange(1, rank + 1), dtype)
    weights = np.random.default_rng(0).uniform(0.5, 2, len(x))
    assert_derivatives(lambda x, w: fit_by(solver, x, 3, weights=w, **options), (x, weights))


def test_fit_covariance_against_differences(x64):
    x = with_spectrum(20, 5, dtype=np.complex128)

    def fit(cov, mean, count):
        return jaxpca.fit_covariance(cov, 2, mean=mean, n_samples=count, scale=True)

    assert_derivatives(fit, (np.cov(x, rowvar=False), x.mean(0), np.array(20.0)))


def test_covariance_and_center_against_differences(x64):
    point = normal((9, 4), np.complex128), np.linspace(0.5, 2, 9)
    assert_derivatives(
        lambda x, w: (jaxpca.covariance(x, weights=w), jaxpca.center(x, weights=w)), point
    )


def test_the_ascent_against_differences(x64):
    def ascend(x):
        result = jaxpca.maximize_variance(x, 2, tol=1e-15, max_steps=200)
        return result.components, result.explained_variance

    assert_derivatives(ascend, (with_spectrum(20, 5, dtype=np.float64),))


def test_moments_against_differences(x64):
    def fit(x, decay):
        moments = jaxpca.update_moments(jaxpca.init_moments(3), x[:5])
        return jaxpca.fit_moments(jaxpca.update_moments(moments, x[5:], decay=decay), 2, ddof=0)

    x, decay = with_spectrum(10, 3, dtype=np.float64), jnp.asarray(0.8)
    loss = jax.jit(lambda x, decay: sum(a.sum() for a in floats(fit(x, decay))))
    dx, ddecay = jax.jit(jax.grad(loss, (0, 1)))(x, decay)
    e = normal(x.shape, float)
    assert_relative((dx * e).sum() + ddecay, central(lambda s: loss(x + s * e, decay + s)), 1e-6)


def test_the_projector_to_second_order_at_a_kept_tie(x64):
    x = with_spectrum(12, 5, [2, 2, 1, 0.5, 0.5], np.complex128)
    v = pca(x, 2)[1]
    np.testing.assert_allclose(jaxpca.projector(x, 2), v.T @ v.conj(), atol=1e-12)
    assert_derivatives(lambda x: jaxpca.projector(x, 2), (x,))


def zca(x, ridge=0.0):
    y = centred(x)[0]
    values, columns = np.linalg.eigh(y.T @ y.conj())
    kept = values + ridge > 1e-12 * values[-1]
    return (columns[:, kept] * (values[kept] + ridge) ** -0.5) @ columns[:, kept].conj().T


def test_whitening_to_second_order_with_ties_ridge_and_null_directions(x64):
    x = with_spectrum(4, 6, [2, 2, 1], np.complex128)  # wide, so every move keeps the rank
    whiten = jax.jit(lambda x, ridge: jaxpca.whitening_matrix(x, ridge=ridge))
    for ridge in (0.0, 0.3):
        np.testing.assert_allclose(whiten(x, ridge), zca(x, ridge), atol=1e-12)
    # At the second point the ridge is 0, and stays there.
    x, e = np.stack([x, x]), normal((2, *x.shape), x.dtype)
    assert_derivatives(jax.vmap(whiten), (x, np.array([0.3, 0.0])), (e, np.array([1.0, 0.0])))


def test_near_ties_in_float32():
    def exact_projector(x):
        return pca(x, 2)[1].T @ pca(x, 2)[1]

    mix = normal((4, 4))
    for ours, exact in (
        (functools.partial(jaxpca.projector, n_components=2), exact_projector),
        (jaxpca.whitening_matrix, zca),
    ):
        gradient = jax.jit(jax.grad(lambda x, ours=ours: (ours(x) * mix).sum()))
        for gap in [*10.0 ** -np.arange(1, 9), 0]:
            x = with_spectrum(9, 4, [2 + gap, 2, 1, 0.5])
            units = np.eye(x.size).reshape(-1, *x.shape)
            expected = [
                central(lambda s, x=x, e=e, f=exact: (f(x + s * e) * mix).sum()) for e in units
            ]
            assert_relative(gradient(x).ravel(), expected, 1e-4)


def mixed_loss(model):
    ramp = jnp.linspace(-1, 2, model.components.shape[-1], dtype=model.components.dtype)
    return (model.components**3 * ramp).sum() + jnp.log(model.explained_variance).sum()


def test_grad_of_vmap_is_vmap_of_grad_and_keeps_the_batch_kernel():
    x = normal((32, 12, 3)) * f32([4, 2, 1])

    def loss(a):
        return mixed_loss(jaxpca.fit(a, 2))

    outer, inner = jax.grad(lambda x: jax.vmap(loss)(x).sum()), jax.vmap(jax.grad(loss))
    assert_relative(jax.jit(outer)(x), jax.jit(inner)(x), 1e-5)
    assert_relative(jax.jit(inner)(x)[5], jax.grad(loss)(x[5]), 1e-4)
    for gradient in outer, inner:
        assert "syev" not in lowered(gradient, x)


@pytest.mark.sampled
@pytest.mark.parametrize("solver", ["auto", "topk"])
def test_float32_gradients_at_any_scale(solver):
    x = with_spectrum(40, 18)
    gradient = jax.jit(jax.grad(lambda x: mixed_loss(fit_by(solver, x, 2))))
    with jax.enable_x64(True):
        expected = np.asarray(gradient(x.astype(float)))
    for size in (1e-15, 1e-6, 1, 1e6, 1e15):
        assert_relative(gradient(f32(x * size)), expected / size, 1e-3)


def test_digits_with_constant_columns_and_scale(x64):
    x = dataset("digits").astype(float)
    e = normal(x.shape, float) * (x.std(0) > 0)
    loss = jax.jit(jax.value_and_grad(lambda x: mixed_loss(jaxpca.fit(x, 5, scale=True))))
    assert_relative((loss(x)[1] * e).sum(), central(lambda s: loss(x + s * e)[0], 1e-6), 1e-5)


def test_a_zero_weight_has_its_one_sided_derivative(x64):
    x, weights = normal((8, 3), float), np.r_[0.0, np.ones(7)]
    gradient = jax.grad(lambda x, w: jaxpca.fit(x, 1, weights=w).explained_variance[0], (0, 1))
    dx, dw = jax.jit(gradient)(x, weights)
    expected = (pca(x, 1, weights=weights + 1e-7 * (weights == 0))[0] - pca(x[1:], 1)[0]) / 1e-7
    np.testing.assert_allclose(dw[0], expected[0], rtol=1e-5)
    assert not dx[0].any()


def test_valid_input_passes_debug_nans():
    def loss(x):
        model = jaxpca.fit(x, 3, scale=True)
        scores = jaxpca.transform(model, x, whiten=True)
        return sum(a.sum() for a in floats(model)) + scores.sum() + jaxpca.whitening_matrix(x).sum()

    with jax.debug_nans(True):
        for x in np.ones((8, 4)), axes(1, 1, 1, 1), axes(2, 0, 0, 0):
            assert np.isfinite(jax.grad(loss)(f32(x))).all()


def test_a_zero_singular_value_has_derivative_zero():
    gradient = jax.grad(lambda x: jaxpca.fit(x).singular_values[2])(f32(axes(2, 1, 0)))
    assert not gradient.any()


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("solver", "sizes"), [("auto", [30, 100, 1e4]), ("jacobi", [100]), ("topk", [100, 1e4])]
)
def test_a_large_column_makes_no_false_ties(solver, sizes):
    mix = np.random.default_rng(3).normal(size=(20, 20))
    gradient = jax.jit(jax.grad(lambda x: (jaxpca.projector(x, 4, solver=solver) * f32(mix)).sum()))
    for size, seed in itertools.product(sizes, range(200)):
        x = f32(normal((300, 20), float, seed) * np.r_[size, np.ones(19)])
        values, v = pca(x)
        turn = v[:4].T @ (v[:4] @ (mix + mix.T) @ v[4:].T / (values[:4, None] - values[4:])) @ v[4:]
        assert_relative(gradient(x), centred(x)[0] @ (turn + turn.T) / np.sqrt(299), 1e-2)


def test_a_tie_deep_in_the_spectrum_does_not_turn():
    slope = jax.jit(jax.grad(lambda x: jaxpca.fit(x, 3).components[1:, 0].prod()))
    for seed in range(20):
        x = with_spectrum(300, 20, np.r_[1, 1e-3, 1e-3, np.full(17, 1e-4)], seed=seed, offset=0)
        assert np.linalg.norm(slope(x)) < 10  # the gap that rounding leaves would give millions
