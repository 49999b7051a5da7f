import dataclasses

import jax
import numpy as np
import pytest
from scipy.linalg import subspace_angles
from sklearn.decomposition import PCA

import jaxpca
from jaxpca._api import verify as _verify
from tests.plans import fit_by
from tests.reference import SOLVERS, axes, dataset, f32, lowered, normal, pca, with_spectrum

X = dataset("digits")
VALUES, V = pca(X)


@pytest.mark.parametrize("solver", SOLVERS)
def test_accepts_each_solver(solver):
    report = jaxpca.verify(fit_by(solver, X, 10), X)
    assert report.ok and report.certified and report.angle_bound < 1e-3


def test_accepts_scikit_learn_and_the_ascent():
    assert jaxpca.verify(PCA(2, svd_solver="full").fit(X).components_, X).certified
    assert jaxpca.verify(jaxpca.maximize_variance(X, 2), X).certified


@pytest.mark.parametrize("d", [3, 16])
def test_millions_of_rows_lose_no_digits(d):
    x = normal((2_000_000, d)) * f32(np.linspace(2, 1, d))
    assert jaxpca.verify(f32(pca(x, 1)[1]), x).residual < 2e-6


def test_honours_a_models_own_options():
    x, weights = dataset("wine"), f32(np.arange(178) % 3)
    model = jaxpca.fit(x, 3, scale=True, center=False, ddof=0, weights=weights)
    assert jaxpca.verify(model, x, weights=weights).ok
    assert not jaxpca.verify(model, x, weights=weights, center=True).ok
    inflated = dataclasses.replace(model, explained_variance=model.explained_variance * 1.001)
    assert not jaxpca.verify(inflated, x, weights=weights).ok


def turned(a, b, angle):
    return np.cos(angle) * a + np.sin(angle) * b


WRONG = {
    "second as first": V[1],
    "swapped": V[[1, 0]],
    "first and third": V[[0, 2]],
    "turned": [V[0], turned(V[1], V[2], 0.05)],
    "rotated basis": [turned(V[0], V[1], 0.3), turned(V[1], V[0], -0.3)],
    "not unit": V[:2] * 1.01,
    "repeated": V[[0, 0]],
    "zero": V[:2] * 0,
    "nan": V[:2] * np.nan,
}


@pytest.mark.parametrize("name", WRONG)
def test_rejects(name):
    report = jaxpca.verify(f32(WRONG[name]), X)
    assert not report.ok and not report.certified


def test_the_report_says_what_is_missing():
    report = jaxpca.verify(f32(V[[0, 2]]), X)
    assert report.residual < 1e-5 and report.angle_bound == pytest.approx(np.pi / 2)
    assert report.optimality_gap == pytest.approx((VALUES[1] - VALUES[2]) / VALUES.sum(), rel=1e-3)
    assert "ok             False\n" in repr(report) and len(repr(report).splitlines()) == 9


def test_ties_constants_and_extreme_scales_under_vmap():
    x = f32(
        [axes(2, 1, 1), np.ones((6, 3)), axes(2, 1, 1) * 1e15, axes(2, 1, 1) * 1e-15, axes(2, 1, 2)]
    )
    directions = f32([[1, 0, 0], [0, 0.6, 0.8]])
    report = jax.jit(jax.vmap(lambda a: jaxpca.verify(directions, a)))(x)
    assert report.certified.tolist() == [True] * 4 + [False]


@pytest.mark.parametrize("shape", [(60, 12), (14, 40)])
def test_the_angle_bound_is_valid_and_tight(x64, shape):
    rng = np.random.default_rng(0)
    for seed in range(60):
        top, gapped = np.sort(10 ** rng.uniform(0, 3, 3))[::-1], seed % 3
        tail = top[-1] * (0.9 if gapped else 0.999) * np.linspace(1, 0.1, 8)
        x = with_spectrum(*shape, np.r_[top, tail], np.complex128, seed)
        exact = pca(x, 3)[1]
        error = 10 ** rng.uniform(-8, 0) * normal(exact.shape, x.dtype, seed)
        directions = np.linalg.qr((exact + error).T)[0].T
        angle = subspace_angles(exact.T, directions.T).max()
        bound = jaxpca.verify(directions, x).angle_bound
        assert angle <= bound
        assert not gapped or bound <= 100 * angle + 1e-9


def test_beyond_the_certified_size_optimality_is_estimated(monkeypatch):
    monkeypatch.setattr(_verify, "CERTIFIED_SIZE", 100)
    x = with_spectrum(300, 601, np.r_[2, 1.1, np.linspace(1, 0.1, 250)])
    v = f32(pca(x)[1])
    right, wrong = jaxpca.verify(v[:2], x), jaxpca.verify(v[[0, 2]], x)
    assert right.ok and not right.certified and right.angle_bound < 1e-3
    assert not wrong.ok and wrong.optimality_gap == pytest.approx(0.1 / 140.6, rel=1e-2)
    assert "601x601" not in lowered(jaxpca.verify, v[:2], x)
