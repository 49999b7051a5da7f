import dataclasses
import html
import io
import itertools
import pickle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.transforms import Bbox
from sklearn import datasets, decomposition, pipeline, preprocessing

import jaxpca
import jaxpca.sklearn
from jaxpca import plot
from tests.reference import dataset

X = dataset("iris")
ESTIMATORS = jaxpca.sklearn.PCA, decomposition.PCA
AWKWARD = ["$a_$", "_hidden", r"\$1 \undefined", "$x$ & 5%"]


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


@pytest.fixture
def ax():
    return plt.subplots()[1]


def names_on(ax):
    return [text for text in ax.texts if text.get_text()]


def biplot(name="breast_cancer", standardise=True, ax=None, suffix=""):
    """The layout does not depend on who fitted the model, and scikit-learn compiles nothing."""
    data = getattr(datasets, f"load_{name}")()
    x = preprocessing.scale(data.data) if standardise else data.data
    model, names = decomposition.PCA(2).fit(x), [name + suffix for name in data.feature_names]
    return plot.scores(model, x, labels=data.target, loadings=True, feature_names=names, ax=ax)


def assert_tidy(ax, renderer=None):
    """The names are apart and inside, and each is at its arrow's tip or has a line to it."""
    point = ax.figure.dpi / 72
    boxes = [text.get_window_extent(renderer) for text in names_on(ax)]
    assert len(boxes) >= 4
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    assert all(ax.bbox.contains(*box.min) and ax.bbox.contains(*box.max) for box in boxes)
    tips = ax.transData.transform([text.xy for text in ax.texts if not text.get_text()])
    leaders = ax.transData.transform(ax.lines[-1].get_xydata()).reshape(-1, 3, 2)
    for tip, box in zip(tips, boxes, strict=True):
        ends = [end for start, end, _ in leaders if np.allclose(start, tip)]
        led = any(box.padded(point).contains(*end) for end in ends)
        assert led or box.padded(7 * point).contains(*tip)


def with_shares(shares):
    """A model, or a batch, with this spectrum. `scree` reads no other field."""
    return dataclasses.replace(jaxpca.fit(X), explained_variance_ratio=np.asarray(shares))


def dominated(first_variance):
    """Rows of the shape of iris, whose first column has this variance beside 2, 0.7 and 0.3."""
    white = np.linalg.qr(X - X.mean(0))[0] * np.sqrt(149)
    return (white * np.sqrt([first_variance, 2, 0.7, 0.3])).astype(np.float32)


def visible_heights(ax):
    """How much of each bar is inside the axes, in pixels."""
    tops = ax.transData.transform([(1, bar.get_height()) for bar in ax.patches])[:, 1]
    return tops - ax.bbox.y0


def test_scree(ax):
    model = jaxpca.fit(X, 2)
    assert plot.scree(model, ax=ax) is ax
    np.testing.assert_allclose(
        [bar.get_height() for bar in ax.patches], model.explained_variance_ratio
    )
    assert [text.get_text() for text in ax.texts] == ["92.5%", "5.3%"]


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("first_variance", [97, 1e12])
def test_scree_is_readable_beside_a_dominant_variance(first_variance, log):
    model = jaxpca.fit(dominated(first_variance))
    ax = plot.scree(model, log=log)
    ax.figure.canvas.draw()
    assert ax.get_yscale() == ("log" if log else "linear")
    (detail,) = [ax] if log else ax.child_axes
    assert visible_heights(detail).min() > 3 and (np.diff(visible_heights(detail)) < -2).all()

    labelled = [float(text.get_text().removesuffix("%")) / 100 for text in ax.texts]
    np.testing.assert_allclose(labelled, model.explained_variance_ratio, rtol=0.05)
    boxes = [text.get_window_extent() for text in ax.texts]
    assert all(ax.bbox.contains(*box.min) and ax.bbox.contains(*box.max) for box in boxes)
    boxes.append(ax.get_legend().get_window_extent())
    boxes += [inset.get_tightbbox() for inset in ax.child_axes]
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))


def test_scree_has_no_inset_if_the_bars_can_be_seen():
    for shares in [0.5, 0.3, 0.2], [0.99, 0.01], [1, 0, 0]:
        assert not plot.scree(with_shares(shares)).child_axes


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shares", [[0.7, 0.3, 0], [0, 0, 0]])
def test_zero_variances_are_labelled_on_a_logarithmic_axis(shares):
    ax = plot.scree(with_shares(shares), log=True)
    ax.figure.canvas.draw()
    assert ax.texts[-1].get_text() == "0.0%"
    assert ax.bbox.contains(*ax.texts[-1].get_window_extent().min)


def test_scree_of_a_small_batch():
    shares = np.random.default_rng(0).dirichlet(np.ones(4), (2, 3))
    shares[1, 2] = np.nan
    ax = plot.scree(with_shares(shares), log=True)
    lines = {line.get_label(): line for line in ax.lines}
    np.testing.assert_array_equal(lines["Model [1, 0]"].get_ydata(), shares[1, 0])
    colour = lines["Model [1, 0]"].get_color()
    (total,) = (line for line in ax.lines if (line.get_color(), line.get_ls()) == (colour, "--"))
    np.testing.assert_allclose(total.get_ydata(), shares[1, 0].cumsum())
    assert 0 < ax.get_ylim()[0] < np.nanmin(shares)
    assert len(plot.scree(with_shares(shares), cumulative=False).lines) == 6


def test_scree_of_a_large_batch():
    shares = np.random.default_rng(0).dirichlet(np.ones(4), 1000)
    shares[0] = np.nan
    ax = plot.scree(with_shares(shares))
    each, total = (line.get_ydata() for line in ax.lines)
    np.testing.assert_allclose(each, np.median(shares[1:], 0))
    np.testing.assert_allclose(total, np.median(shares[1:].cumsum(1), 0))
    numbers, edges = ax.collections[0].get_paths()[0].vertices.T
    band = np.unique(edges[numbers == 2])
    np.testing.assert_allclose(band, np.quantile(shares[1:, 1], [0.05, 0.95]))


def test_scree_keeps_the_order_of_an_aligned_model():
    model = jaxpca.fit(X, 2)
    ax = plot.scree(jaxpca.align(model, model.components[::-1]))
    assert [text.get_text() for text in ax.texts] == ["5.3%", "92.5%"]
    np.testing.assert_allclose(ax.lines[0].get_ydata(), [0.053, 0.978], atol=1e-3)


def test_a_kernel_model():
    model = jaxpca.fit_kernel(X @ X.T, 2)
    assert [text.get_text() for text in plot.scree(model).texts] == ["92.5%", "5.3%"]
    points = plot.scores(model, X @ X.T).collections[0].get_offsets()
    np.testing.assert_allclose(points, model.scores, atol=1e-3)
    with pytest.raises(ValueError, match="no loadings"):
        plot.scores(model, X @ X.T, loadings=True)


def test_arrows_show_along_a_dominant_component():
    x = dominated(1e12)
    ax = plot.scores(jaxpca.fit(x), x, loadings=True)
    ax.figure.canvas.draw()
    origin = ax.transData.transform((0, 0))
    tips = {name.get_text(): tip.xy for name, tip in zip(names_on(ax), ax.texts, strict=False)}
    first, second = (ax.transData.transform(tips[name]) - origin for name in "01")
    assert first[0] > ax.bbox.width / 10 and second[1] > ax.bbox.height / 10
    assert "(2e-10%)" in ax.get_ylabel()


def test_each_objective_is_seen_to_rise_beside_a_dominant_variance():
    x = dominated(97) @ np.linalg.qr(X[:4])[0]
    result = jaxpca.maximize_variance(x, 2, history=True)
    ax = plot.convergence(result, quantity="objective")
    ax.figure.canvas.draw()
    second = ax.lines[1].get_xydata()
    expected = result.history.objective[1, : len(second)] / result.explained_variance[1]
    np.testing.assert_allclose(second[:, 1], expected, rtol=1e-5)
    assert np.ptp(ax.transData.transform(second)[:, 1]) > ax.bbox.height / 2


def test_scores_with_labels_and_loadings(ax):
    model, labels = jaxpca.fit(X, 2), np.repeat(["a", "b", "c"], 50)
    plot.scores(
        model, X, labels=labels, components=(1, 0), loadings=True, feature_names="wxyz", ax=ax
    )
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("PC2 (5.3%)", "PC1 (92.5%)")
    np.testing.assert_allclose(
        ax.collections[1].get_offsets(), jaxpca.transform(model, X)[50:100, ::-1]
    )
    assert [text.get_text() for text in ax.get_legend().texts] == ["a", "b", "c"]
    assert {text.get_text() for text in ax.texts} >= set("wxyz")
    assert len(plot.scores(model, X, labels=X[:, 0]).figure.axes) == 2  # with a colour bar


def test_convergence_leaves_out_the_padding(ax):
    result = jaxpca.maximize_variance(X, 2, history=True)
    assert plot.convergence(result, ax=ax) is ax
    assert max(len(line.get_xdata()) for line in ax.lines) == result.info.steps
    assert ax.lines[0].get_label() == "PC1 (92.5%)"


def test_refusals():
    with pytest.raises(ValueError, match="history=True"):
        plot.convergence(jaxpca.maximize_variance(X))
    with pytest.raises(ValueError, match="two indices from 0 to 1"):
        plot.scores(jaxpca.fit(X, 2), X, components=(0, 2))
    with pytest.raises(ValueError, match=r"a batch of shape \(3,\)"):
        plot.scores(with_shares(np.full((3, 4), 0.25)), X)
    with pytest.raises(ValueError, match="no model has finite variances"):
        plot.scree(with_shares(np.full(4, np.nan)))
    assert not plt.get_fignums()


def test_a_models_names_follow_its_columns():
    frame = pd.DataFrame(X, columns=list("wxyz"))
    model = jaxpca.fit(frame, 2)
    for data in X, frame[list("zywx")]:
        ax = plot.scores(model, data, loadings=True)
        tips = {name.get_text(): tip.xy for name, tip in zip(names_on(ax), ax.texts, strict=False)}
        assert max(tips, key=lambda name: tips[name][0]) == "y"
        points = ax.collections[0].get_offsets()
        np.testing.assert_allclose(points, jaxpca.transform(model, X), atol=1e-5)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_estimators(estimator, ax):
    frame = pd.DataFrame(X, columns=list("wxyz"))
    model = estimator(2, whiten=True).set_output(transform="pandas").fit(frame)
    assert [text.get_text() for text in plot.scree(model).texts] == ["92.5%", "5.3%"]
    with pytest.warns(UserWarning, match="feature names"):
        plot.scores(model, X, components=(1, 0), loadings=True, ax=ax)
    points = ax.collections[0].get_offsets()
    np.testing.assert_allclose(points, model.transform(frame).to_numpy()[:, ::-1], atol=1e-5)
    np.testing.assert_allclose(points.std(0, ddof=1), 1, rtol=1e-4)
    order = ["wxyz".index(text.get_text()) for text in names_on(ax)]
    tips, weights = np.array([text.xy for text in ax.texts[:4]]), model.components_[::-1].T[order]
    np.testing.assert_allclose(tips / abs(tips).max(), weights / abs(weights).max(), rtol=1e-5)
    renamed = plot.scores(model, frame, loadings=True, feature_names="abcd")
    assert {text.get_text() for text in names_on(renamed)} == set("abcd")


@pytest.mark.parametrize("draw", [plot.scree, lambda model: plot.scores(model, X)])
def test_what_is_no_fitted_pca_is_refused(draw):
    for estimator in ESTIMATORS:
        with pytest.raises(ValueError, match="This PCA is not fitted"):
            draw(estimator())
    with pytest.raises(ValueError, match="only the PCA step"):
        draw(pipeline.make_pipeline(decomposition.PCA(2)).fit(X))
    for other in X, None, decomposition.PCA:
        with pytest.raises(TypeError, match="PCAResult or a fitted PCA estimator"):
            draw(other)
    assert not plt.get_fignums()


@pytest.mark.sampled
@pytest.mark.parametrize("standardise", [False, True])
@pytest.mark.parametrize("name", ["iris", "wine", "breast_cancer", "digits"])
def test_names_are_tidy_at_any_size(name, standardise):
    ax = biplot(name, standardise)
    assert_tidy(ax)
    sizes = []
    for inches in (6.4, 4.8), (2.6, 2.6), (6.4, 4.8):
        ax.figure.set_size_inches(inches)
        ax.figure.canvas.draw()
        assert_tidy(ax)
        sizes.append({text.get_fontsize() for text in names_on(ax)})
    assert sizes[0] == sizes[2] == {plt.rcParams["font.size"] * 0.833}


def test_long_names_on_a_users_small_axes():
    ax = plt.figure(figsize=(4, 3)).subfigures(1, 2)[1].add_axes((0.2, 0.2, 0.7, 0.3))
    biplot(ax=ax, suffix=" as measured on the second visit")
    ax.invert_xaxis()
    ax.figure.canvas.draw()
    assert_tidy(ax)
    assert not any(text.get_in_layout() for text in names_on(ax))


@pytest.mark.parametrize(
    "options", [{"dpi": 40}, {"dpi": 250, "bbox_inches": "tight"}, {"format": "svg"}]
)
def test_names_are_tidy_in_a_saved_file(options):
    ax, checked = biplot(), []
    ax.figure.canvas.mpl_connect(
        "draw_event", lambda event: checked.append(assert_tidy(ax, event.renderer))
    )
    ax.figure.savefig(io.BytesIO(), **options)
    assert checked


def test_two_biplots_share_the_axes_and_survive_pickling(ax):
    biplot("iris", ax=biplot("iris", ax=ax))
    copy = pickle.loads(pickle.dumps(ax))
    copy.set_aspect("equal")
    copy.figure.canvas.draw()
    assert len(names_on(copy)) == 8
    assert_tidy(copy)


def test_names_follow_the_users_changes(ax):
    texts = {text.get_text(): text for text in names_on(biplot("iris", ax=ax))}
    texts.pop("sepal length (cm)").remove()
    texts["petal width (cm)"].set_fontsize(12)
    ax.set(xlim=(-1, 4), ylim=(-1, 1))
    ax.figure.canvas.draw()
    assert texts["petal width (cm)"].get_fontsize() == 12
    seen = {name for name in texts if Bbox.intersection(texts[name].get_window_extent(), ax.bbox)}
    assert seen == {"petal length (cm)", "petal width (cm)"}


@pytest.mark.parametrize("usetex", [False, True])
def test_names_are_plain_text(usetex, ax):
    ax.plot([0], [0], label="$own$")
    model, labels = jaxpca.fit(X, 2), np.resize(AWKWARD, 150)
    with plt.rc_context({"text.usetex": usetex}):
        plot.scores(model, X, labels=labels, ax=ax)
        plot.scores(model, X, labels=labels, loadings=True, feature_names=AWKWARD, ax=ax)
    own, *classes = ax.get_legend().get_texts()
    assert (own.get_text(), own.get_parse_math(), own.get_usetex()) == ("$own$", True, usetex)
    assert [text.get_text() for text in classes] == 2 * sorted(AWKWARD)
    assert {text.get_text() for text in names_on(ax)} == set(AWKWARD)
    assert not any(text.get_usetex() or text.get_parse_math() for text in classes + names_on(ax))
    own.set_usetex(False)  # LaTeX may not be installed
    with plt.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(svg := io.StringIO(), format="svg")
    assert all(svg.getvalue().count(f">{html.escape(name)}</text>") == 3 for name in AWKWARD)
