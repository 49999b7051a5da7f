import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxpca
from jaxpca import plot
from tests.reference import dataset

X = dataset("iris")


@pytest.fixture
def ax():
    yield plt.subplots()[1]
    plt.close("all")


def test_scree(ax):
    model = jaxpca.fit(X, 2)
    assert plot.scree(model, ax=ax) is ax
    np.testing.assert_allclose(
        [bar.get_height() for bar in ax.patches], model.explained_variance_ratio
    )
    assert [text.get_text() for text in ax.texts] == ["92.5%", "5.3%"]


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
    with pytest.raises(ValueError, match=r"two of 0..1"):
        plot.scores(jaxpca.fit(X, 2), X, components=(0, 2))
    with pytest.raises(ValueError, match="batch"):
        plot.scree(jaxpca.fit_batch(X.reshape(3, 50, 4)))
