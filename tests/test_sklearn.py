import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import config_context, decomposition
from sklearn.datasets import load_iris
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from jaxpca.sklearn import PCA
from tests.plans import by
from tests.reference import compilations, dataset, f32, normal, with_spectrum

X = dataset("iris").astype(float)
ATTRIBUTES = """components explained_variance explained_variance_ratio singular_values mean
noise_variance n_components n_samples n_features_in"""


def assert_same(ours, theirs):
    for name in ATTRIBUTES.split():
        a, b = getattr(ours, f"{name}_"), getattr(theirs, f"{name}_")
        assert not isinstance(a, jax.Array)
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-8 * np.abs(b).max(initial=0), err_msg=name)


def test_check_estimator():
    results = check_estimator(PCA(), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 40


@pytest.mark.parametrize(("name", "k"), [("iris", 3), ("wine", 8), ("digits", 20)])
def test_matches_scikit_learn(name, k):
    x = dataset(name).astype(float)
    for whiten in (False, True):
        ours, theirs = (
            PCA(k, whiten=whiten).fit(x),
            decomposition.PCA(k, whiten=whiten, svd_solver="full").fit(x),
        )
        assert_same(ours, theirs)
        scores = theirs.transform(x)
        calls = {
            "transform": [x],
            "inverse_transform": [scores],
            "score_samples": [x],
            "score": [x],
            "get_covariance": [],
            "get_precision": [],
        }
        if whiten:  # scikit-learn's own determinant then has few digits
            del calls["score"], calls["score_samples"]
        for method, args in calls.items():
            expected = getattr(theirs, method)(*args)
            actual = getattr(ours, method)(*args)
            np.testing.assert_allclose(
                actual, expected, atol=1e-7 * np.abs(expected).max(), err_msg=method
            )
    exact = decomposition.PCA(svd_solver="full").fit(x).explained_variance_
    np.testing.assert_allclose(PCA().fit(x).explained_variance_, exact, atol=1e-8 * exact[0])
    for wanted in (0.5, 0.95, 0.9999, "mle"):
        expected = decomposition.PCA(wanted, svd_solver="full").fit(x).n_components_
        assert PCA(wanted).fit(x).n_components_ == expected
    assert not jax.config.jax_enable_x64


def test_the_most_likely_rank_in_any_units():
    for seed in range(20):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(200, 8)) * np.r_[10 ** rng.uniform(0.5, 9, 5), 1, 1, 1]
        expected = decomposition.PCA("mle", svd_solver="full").fit(x).n_components_
        for unit in 1, 1e-12:
            assert PCA("mle").fit(x * unit).n_components_ == expected
        assert PCA("mle").fit(np.c_[x[:, :5], x[:, :2], 0 * x[:, 0]]).n_components_ == 5
    tied = np.diag([9.0, 9, 4, 1, 1, 1])
    assert PCA("mle").fit(np.tile(np.r_[tied, -tied], (10, 1))).n_components_ == 3


@pytest.mark.parametrize("solver", ["full", "covariance_eigh", "arpack", "randomized"])
def test_solver_names_and_constructor(solver):
    theirs = decomposition.PCA(3, svd_solver=solver, random_state=1)
    assert_same(PCA(**theirs.get_params()).fit(X), decomposition.PCA(3).fit(X))


def test_in_a_grid_search():
    pipeline = make_pipeline(PCA(), LogisticRegression(max_iter=500))
    search = GridSearchCV(pipeline, {"pca__n_components": [1, 3]}, cv=3).fit(X, load_iris().target)
    assert search.best_params_ == {"pca__n_components": 3} and search.best_score_ > 0.95


def test_weights_sparse_input_and_partial_fit():
    weights = np.arange(150) % 3
    expected = decomposition.PCA(3).fit(np.repeat(X, weights, axis=0))
    assert_same(PCA(3).fit(sparse.csc_matrix(X), sample_weight=weights), expected)
    np.testing.assert_allclose(PCA(3).fit_transform(sparse.csr_array(X)), PCA(3).fit_transform(X))

    streamed = PCA(3).partial_fit(X[:1])
    with pytest.raises(NotFittedError):
        streamed.transform(X)
    streamed = pickle.loads(pickle.dumps(streamed.partial_fit(X[1:2])))
    assert_same(streamed.partial_fit(X[2:]), decomposition.PCA(3).fit(X))
    twice = decomposition.PCA(3).fit(np.r_[X, X + 1])
    assert_same(PCA(3).fit(X).partial_fit(X + 1), twice)


def test_wide_data():
    x = normal((12, 80), float)
    ours = PCA(3).fit(x)
    assert_same(ours, decomposition.PCA(3, svd_solver="full").fit(x))
    with pytest.raises(ValueError, match="partial_fit from the first chunk"):
        ours.partial_fit(x)


def test_feature_names_and_pandas_output():
    frame = pd.DataFrame(X, columns=list("abcd"))
    pca = PCA(3).set_output(transform="pandas")
    assert list(pca.fit_transform(frame).columns) == ["pca0", "pca1", "pca2"]
    assert list(pca.feature_names_in_) == list("abcd")


@pytest.mark.parametrize(
    "options",
    [
        {"n_components": 5},
        {"n_components": 1.5},
        {"n_components": "all"},
        {"svd_solver": "lu"},
        {"whiten": "no"},
    ],
)
def test_bad_parameters(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        PCA(**options).fit(X)


@pytest.mark.parametrize(
    ("x", "k"),
    [
        (f32([[1e4, 1], [1e4, -1], [-1e4, 1], [-1e4, -1]]), 1),
        (dataset("breast_cancer"), 10),
        (f32(X * [1e6, 1, 1, 1]), 1),
    ],
)
def test_a_noise_variance_far_below_the_total(x, k):
    exact = decomposition.PCA(k, svd_solver="full").fit(x.astype(float))
    noise, kept = exact.noise_variance_, exact.explained_variance_
    scores = exact.transform(x.astype(float))
    outside = ((x - exact.inverse_transform(scores)) ** 2).sum(1) / noise
    logs = np.log(2 * np.pi * np.r_[kept, np.full(x.shape[1] - k, noise)]).sum()
    expected = -(logs + ((scores**2 / kept).sum(1) + outside).mean()) / 2
    for pca in PCA(k).fit(x), PCA(k).partial_fit(x):
        np.testing.assert_allclose(pca.noise_variance_, noise, rtol=1e-3)
        np.testing.assert_allclose(pca.score(x), expected, atol=1e-2)


def test_no_noise_is_found_in_rounding():
    x = with_spectrum(150, 4, [3], offset=10) * f32([1e3, 1, 10, 1])
    assert PCA(1).fit(x).noise_variance_ == 0


def test_weights_for_a_later_step_pass_by():
    labels, weights = load_iris().target, 1 + np.arange(150) % 3
    with config_context(enable_metadata_routing=True):
        classifier = LogisticRegression().set_fit_request(sample_weight=True)
        pipeline = make_pipeline(PCA(3), classifier).fit(X, labels, sample_weight=weights)
    assert_same(pipeline[0], decomposition.PCA(3).fit(X))


def test_a_pickle_holds_one_triangle_and_resumes():
    x = normal((200, 64), float)
    pca = PCA(0.05).fit(x)
    data = pickle.dumps(pca)
    assert len(data) < 8 * 64 * 65 / 2 + 8000
    resumed = pickle.loads(pickle.dumps(pickle.loads(data).partial_fit(2 * x))).partial_fit(x + 1)
    assert_same(resumed, decomposition.PCA(0.05).fit(np.r_[x, 2 * x, x + 1]))
    assert pca.partial_fit(x).n_samples_ == 400  # pickling left it as it was


def test_the_attributes_are_its_state():
    for whiten in False, True:
        ours, theirs = PCA(3, whiten=whiten).fit(X), decomposition.PCA(3, whiten=whiten).fit(X)
        by_hand = PCA(whiten=whiten)
        for pca in ours, theirs, by_hand:
            pca.components_ = np.array([[1, 0.5, 0], [0, 2, 1]]) @ PCA(3).fit(X).components_
            pca.explained_variance_, pca.noise_variance_ = np.array([3.0, 0.5]), 0.1
            pca.mean_, pca.n_components_ = X[0], 2
        for pca in ours, by_hand, pickle.loads(pickle.dumps(ours)):
            scores = pca.transform(X)
            np.testing.assert_allclose(scores, theirs.transform(X), atol=1e-12)
            np.testing.assert_allclose(
                pca.inverse_transform(scores), theirs.inverse_transform(scores)
            )
            np.testing.assert_allclose(pca.get_covariance(), theirs.get_covariance(), atol=1e-12)
            np.testing.assert_allclose(pca.score_samples(X), theirs.score_samples(X))


def test_cut_components():
    pca = PCA(3).fit(X)
    pca.components_ = pca.components_[:2]
    np.testing.assert_allclose(pca.transform(X), decomposition.PCA(2).fit_transform(X), atol=1e-12)
    assert len(pca.get_feature_names_out()) == 2
    with pytest.raises(ValueError, match="2 rows.*Cut both"):
        pca.set_params(whiten=True).transform(X)


@pytest.mark.sampled
@pytest.mark.parametrize("options", [{"svd_solver": "svd"}, {"random_state": 0}])
@by("xla", "padded")
def test_by_the_compiled_kernels(options):
    for x in X, sparse.csr_array(X):
        ours, theirs = PCA(3, **options).fit(x), decomposition.PCA(3).fit(X)
        assert_same(ours, theirs)
        np.testing.assert_allclose(ours.transform(x), theirs.transform(X), atol=1e-12)
        assert_same(ours.partial_fit(x), decomposition.PCA(3).fit(np.r_[X, X]))


@pytest.mark.sampled
@by("numpy", "padded")
def test_row_counts_and_component_counts_share_programs(implementation):
    x = normal((400, 11), float)
    with compilations() as compiled:
        for n in range(100, 400, 10):
            pca = PCA(1 + n % 3, random_state=0).fit(x[:n])
            assert pca.partial_fit(x[: n // 2]).transform(x[:n]).shape == (n, 1 + n % 3)
    assert len(compiled) <= (0 if implementation == "numpy" else 30)


@pytest.mark.parametrize("weights", [None, np.arange(150) != 7])
def test_nan_gets_scikit_learns_error_and_leaves_the_fit(weights):
    pca, bad = PCA(3).fit(X), X.copy()
    bad[7, 1] = np.nan
    with pytest.raises(ValueError, match="Input X contains NaN"):
        pca.fit(bad[:, :3], sample_weight=weights)
    with pytest.raises(ValueError, match="Input X contains NaN"):
        pca.transform(bad)
    assert_same(pca, decomposition.PCA(3).fit(X))
