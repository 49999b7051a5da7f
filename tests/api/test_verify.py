import dataclasses
import pickle
import re

import jax
import numpy as np
import pytest
from scipy.linalg import subspace_angles
from sklearn.decomposition import PCA

import jaxpca
from tests.hard_tables import beside_dependent_columns, exact_pairs, hard_table
from tests.plans import certifying_up_to, fit_by
from tests.reference import (
    SOLVERS,
    angles,
    axes,
    dataset,
    f32,
    graded_pca,
    in_mixed_units,
    lowered,
    normal,
    pca,
    with_spectrum,
)

X = dataset("digits")
VALUES, V = pca(X)


@pytest.mark.sampled
@pytest.mark.parametrize("solver", SOLVERS)
def test_accepts_each_solver(solver):
    report = jaxpca.verify(fit_by(solver, X, 10), X)
    assert report.ok and report.certified and report.angle_bound < 1e-3


def test_accepts_scikit_learn_and_the_ascent():
    assert jaxpca.verify(PCA(2, svd_solver="full").fit(X).components_, X).certified
    assert jaxpca.verify(jaxpca.maximize_variance(X, 2), X).certified


@pytest.mark.sampled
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


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("swapped", "Component 2 .*order"),
        ("first and third", f"Component 2 .*optimal.*{VALUES[2]:.4g}.*{VALUES[1]:.4g}"),
        ("turned", "Component 2 .*eigenvector"),
        ("rotated basis", "Component 2 .*correlated"),
        ("not unit", "Component 1 .*length.*1.01"),
        ("repeated", "Component 2 .*orthogonal"),
        ("nan", "NaN"),
    ],
)
def test_the_report_names_the_condition_and_the_component(name, words):
    report = jaxpca.verify(f32(WRONG[name]), X)
    assert re.search(words, str(report)) and str(pickle.loads(pickle.dumps(report))) == str(report)


def test_the_words_are_no_part_of_the_tree():
    assert "Component" not in str(jaxpca.verify(f32(V[:2]), X))
    report = jax.jit(jaxpca.verify)(f32(V[[0, 2]]), X)
    assert len(jax.tree.leaves(report)) == 8 and "jit" in str(report)


def moments_of(x, **options):
    return jaxpca.update_moments(jaxpca.init_moments(x.shape[1]), x, **options)


def test_the_least_components_of_wine_are_not_the_fifth_and_sixth():
    x = dataset("wine")
    wrong = f32(pca(x)[1])[[0, 1, 2, 3, 12, 11]]
    for data in x, moments_of(x):
        report = jaxpca.verify(wrong, data)
        assert not report.ok and not report.certified
        assert re.search("Component 5 .*optimal.*0.0082", str(report))
    assert not jaxpca.verify(wrong, x, subspace=True).ok
    assert jaxpca.verify(wrong, x, tol=3e-5).ok  # a share of λ₁, as asked
    doubled = np.c_[x, x[:, 7]]  # beyond the promise, but only in the small columns
    assert not jaxpca.verify(f32(pca(doubled)[1])[[0, 1, 2, 3, 12, 11]], doubled).ok
    assert jaxpca.verify(jaxpca.fit(doubled), doubled).ok


def test_a_small_variance_must_be_stated_rightly_and_be_its_own():
    x = normal((200, 4)) * f32([1e6, 1, 1e-1, 1e-2])
    (values, v), model = pca(x), jaxpca.fit(x, 2)
    assert jaxpca.verify(model, x).ok
    for factor in 0, 1.05:
        stated = model.explained_variance * f32([1, factor])
        assert not jaxpca.verify(dataclasses.replace(model, explained_variance=stated), x).ok
    borrowed = v[2] + v[0] * np.sqrt((values[1] - values[2]) / values[0])
    assert not jaxpca.verify(f32([v[0], borrowed]), x).ok


@pytest.mark.sampled
@pytest.mark.parametrize(("n", "d", "k"), [(60, 12, 12), (300, 40, 25)])
def test_in_mixed_units_right_answers_pass_and_swaps_fail(n, d, k):
    for seed in range(40):
        print("seed", seed)  # shown if it fails
        x = in_mixed_units(seed, n, d)
        (values, v), moments = graded_pca(x), moments_of(x)
        mix = np.linalg.qr(normal((k, k), seed=seed))[0] * np.linspace(1, 2, k)
        assert jaxpca.verify(jaxpca.fit(x, k), x).certified
        assert jaxpca.verify(jaxpca.fit_moments(moments, k), moments).certified
        assert jaxpca.verify(f32(mix @ v[:k]), x, subspace=True).certified
        for data in x, moments:
            assert jaxpca.verify(f32(v[:k]), data).certified
        for i in range(seed % 4, k, 4):
            for j in np.flatnonzero(values <= 0.95 * values[i])[:1]:
                order = np.arange(d)
                order[[i, j]] = j, i
                assert not any(jaxpca.verify(f32(v[order[:k]]), data).ok for data in (x, moments))
                assert jaxpca.verify(f32(mix @ v[order[:k]]), x, subspace=True).ok == (j < k)


def test_a_subspace_is_judged_by_its_span_alone():
    for name in "swapped", "rotated basis", "not unit":
        assert jaxpca.verify(f32(WRONG[name]), X, subspace=True).certified
    assert jaxpca.verify(f32([[1e20, 1e20], [0, 1e-20]] @ V[:2]), X, subspace=True).ok
    for name in "first and third", "turned", "repeated", "zero", "nan":
        assert not jaxpca.verify(f32(WRONG[name]), X, subspace=True).ok
    report = jaxpca.verify(f32([[1, 1], [2, 2]]), X[:, 2:4], subspace=True)
    assert not report.ok and re.search("Direction 2 .*linearly", str(report))


@pytest.mark.sampled
@pytest.mark.parametrize("options", [{}, {"scale": True}, {"center": False, "ddof": 0}], ids=str)
def test_a_streamed_fit_is_certified_against_its_moments(options):
    turn = np.exp(1j * np.arange(64)).astype("complex64")
    for x in X, X[:30], X * turn:  # with constant columns, singular, and complex
        moments = jaxpca.update_moments(jaxpca.init_moments(64, dtype=x.dtype), x)
        model = jaxpca.fit_moments(moments, 10, **options)
        assert jaxpca.verify(model, moments).certified
        assert not jaxpca.verify(model, jaxpca.update_moments(moments, x[:9])).ok


def test_bad_moments():
    u = f32(V[:2])
    for moments in jaxpca.init_moments(64), moments_of(jax.numpy.asarray(X).at[0, 5].set(np.nan)):
        report = jaxpca.verify(u, moments)
        assert not report.ok and np.isnan(report.residual)
    with pytest.raises(ValueError, match="weights to update_moments"):
        jaxpca.verify(u, moments_of(X), weights=np.ones(len(X)))


def test_ties_constants_and_extreme_scales_under_vmap():
    x = f32(
        [axes(2, 1, 1), np.ones((6, 3)), axes(2, 1, 1) * 1e15, axes(2, 1, 1) * 1e-15, axes(2, 1, 2)]
    )
    directions = f32([[1, 0, 0], [0, 0.6, 0.8]])
    report = jax.jit(jax.vmap(lambda a: jaxpca.verify(directions, a)))(x)
    assert report.certified.tolist() == [True] * 4 + [False]


@pytest.mark.sampled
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


@certifying_up_to(100)
def test_beyond_the_certified_size_optimality_is_estimated():
    x = with_spectrum(300, 601, np.r_[2, 1.1, np.linspace(1, 0.1, 250)])
    v = f32(pca(x)[1])
    right, wrong = jaxpca.verify(v[:2], x), jaxpca.verify(v[[0, 2]], x)
    assert right.ok and not right.certified and right.angle_bound < 1e-3
    assert not wrong.ok and wrong.optimality_gap == pytest.approx(0.1 / 140.6, rel=1e-2)
    assert "601x601" not in lowered(jaxpca.verify, v[:2], x)
    x = with_spectrum(400, 301, offset=0) * f32(np.r_[1e6, np.ones(300)])
    v = f32(pca(x)[1])
    assert jaxpca.verify(v[:3], x).ok and not jaxpca.verify(v[[0, 1, 3]], x).ok


@pytest.mark.parametrize(("i", "angle"), [(2, 0.3), (3, 0.1), (3, 0.05), (5, 0.05)])
def test_a_turn_beside_one_dominant_direction(i, angle):
    x = with_spectrum(2000, 8, [58000, 112, 64, 59, 50, 41, 32, 20])
    v = pca(x)[1]
    right = jaxpca.verify(f32(v[:6]), x)
    assert right.certified and right.component_angles.max() < 0.01
    v[[i, i + 1]] = turned(v[i], v[i + 1], angle), turned(v[i + 1], v[i], -angle)
    for data in x, moments_of(x):
        report = jaxpca.verify(f32(v[:6]), data)
        assert not report.ok and re.search(f"Component {i + 1} .*eigenvector", str(report))
        assert angle <= report.component_angles[i] <= 3 * angle
        assert report.component_angles[0] < 1e-3


def test_component_angles_are_right_angles_at_ties_alone():
    x = with_spectrum(200, 8, [1e4, 5, 5, 3, 2, 2, 1, 0.5])
    report = jaxpca.verify(jaxpca.fit(x, 5), x)
    assert report.certified
    assert (report.component_angles > 0.01).tolist() == [False, True, True, False, True]
    assert report.component_angles.max() == f32(np.pi / 2) == report.component_angles[1]


def test_variances_that_were_zeroed_or_dropped_beside_large_dependent_columns():
    for x in beside_dependent_columns():
        model = jaxpca.fit(x)
        values, v = np.asarray(model.explained_variance), np.asarray(model.components)
        assert jaxpca.verify(model, x).certified
        for first in 2, 10:
            zeroed, basis = values * (np.arange(12) < first), v.copy()
            basis[first:] = np.linalg.qr(normal((12 - first,) * 2))[0] @ v[first:]
            wrong = dataclasses.replace(model, explained_variance=zeroed, components=basis)
            assert not jaxpca.verify(wrong, x).ok
        for lost in 1, 2:
            order = np.r_[:lost, lost + 1 : 12, lost]
            moved_up = np.r_[values[order[:-1]], f32(0)]
            wrong = dataclasses.replace(model, explained_variance=moved_up, components=v[order])
            assert not jaxpca.verify(wrong, x).ok


@pytest.mark.sampled
@pytest.mark.parametrize(("n", "d"), [(300, 12), (30, 200)])
def test_on_hard_tables_a_swap_a_turn_and_a_skipped_variance_fail(n, d):
    """At every rank that is promised and clear of the next. The right answer passes."""
    k, verdicts = 6, []
    for seed in range(60):
        print("seed", seed)  # shown if it fails
        x = hard_table(np.random.default_rng([seed, n, d]), n, d, 1)
        values, mixed, v = exact_pairs(x)
        is_promised = np.logical_and.accumulate((values >= 1e-8 * mixed) & (values > 0))
        report = jaxpca.verify(f32(v[:k]), x)
        assert report.certified or not is_promised[k - 1]
        assert (angles(f32(v[:k]), v[:k]) <= report.component_angles).all()
        if is_promised[k - 1]:
            mix = np.linalg.qr(normal((k, k), seed=seed))[0]
            assert jaxpca.verify(f32(mix @ v[:k]), x, subspace=True).certified
        for i in np.flatnonzero(is_promised[1 : k + 1] & (values[1 : k + 1] < 0.8 * values[:k])):
            swap, turn = v.copy(), v.copy()
            swap[[i, i + 1]] = v[[i + 1, i]]
            turn[[i, i + 1]] = turned(v[i], v[i + 1], 0.2), turned(v[i + 1], v[i], -0.2)
            for wrong in swap, turn, np.delete(v, i, 0):
                report = jaxpca.verify(f32(wrong[:k]), x)
                verdicts.append(bool(report.ok))
                assert (angles(wrong[:k], v[:k]) <= report.component_angles + 1e-6).all()
    # Beside large columns that nearly depend on each other, a rare one is within their rounding.
    assert len(verdicts) > 500 and np.mean(verdicts) < 0.01


def test_a_zeroed_variance_of_correlated_rates_beside_counts_and_their_total():
    rng = np.random.default_rng(0)
    counts = rng.lognormal([11, 10], 1, (400, 2)).round()
    rates = with_spectrum(400, 4, [100, 30, 10, 0.1], float)
    x = f32(np.c_[counts, counts.sum(1), rates])
    model = jaxpca.fit(x)
    zeroed = dataclasses.replace(model, explained_variance=model.explained_variance.at[5].set(0))
    assert jaxpca.verify(model, x).certified and not jaxpca.verify(zeroed, x).ok
