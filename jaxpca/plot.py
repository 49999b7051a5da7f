"""Pictures of a fit, on matplotlib. Each function draws on `ax` or new axes, and returns them."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

import jaxpca
from jaxpca._base.extras import needs_extra
from jaxpca._input.arguments import choice
from jaxpca._input.names import names_of

with needs_extra("plot", "jaxpca.plot"):
    import matplotlib.pyplot as plt
    from matplotlib.axes import Axes
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    from jaxpca._labels import PLAIN, label_arrows

__all__ = ["convergence", "scores", "scree"]

_LEGEND_ENTRIES = 20  # more distinct numeric labels than this get a colour bar
_LABELLED_BARS = 12
_ARROWS = 8
_CLASSES: weakref.WeakSet[Any] = weakref.WeakSet()  # the artists whose labels are plain text


def _axes(ax: Axes | None) -> Axes:
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def _is_estimator(model: Any) -> bool:
    """True for a fitted PCA estimator and False for a result. Anything else is refused."""
    if isinstance(model, jaxpca.PCAResult | jaxpca.AscentResult):
        return False
    kind = type(model).__name__
    if isinstance(model, type) or not (hasattr(model, "fit") and hasattr(model, "transform")):
        raise TypeError(f"model must be a PCAResult or a fitted PCA estimator, got {kind}.")
    if not (hasattr(model, "components_") and hasattr(model, "explained_variance_ratio_")):
        raise ValueError(
            f"This {kind} is not fitted, or is no PCA: it needs components_ and "
            "explained_variance_ratio_. Call fit first, and of a pipeline pass only the PCA step."
        )
    return True


def _shares(model: Any) -> np.ndarray:
    shares = np.asarray(
        model.explained_variance_ratio_ if _is_estimator(model) else model.explained_variance_ratio
    )
    if shares.ndim != 1:
        raise ValueError(
            f"This is a batch of shape {shares.shape[:-1]}. Pick one batch element with "
            "jax.tree.map(lambda a: a[i], model)."
        )
    return shares


def _name(index: int, shares: np.ndarray) -> str:
    return f"PC{index + 1} ({shares[index]:.1%})"


def scree(model: Any, /, *, cumulative: bool = True, ax: Axes | None = None) -> Axes:
    """A bar for each of the `k` components' share of the variance.

    Parameters
    ----------
    model : PCAResult or fitted estimator
        `jaxpca.sklearn.PCA`, or scikit-learn's own.
    cumulative : bool
        Also draw the running total.
    ax : Axes, optional

    Examples
    --------
    >>> from jaxpca import plot
    >>> len(plot.scree(jaxpca.fit(x)).patches)
    4
    """
    shares = _shares(model)
    ax, numbers = _axes(ax), np.arange(1, len(shares) + 1)
    bars = ax.bar(numbers, shares, label="Each")
    if len(shares) <= _LABELLED_BARS:
        ax.bar_label(bars, [f"{share:.1%}" for share in shares], padding=4, fontsize="x-small")
    if cumulative:
        ax.plot(numbers, shares.cumsum(), "C1.-", label=f"Cumulative ({shares.sum():.1%})")
        ax.legend(loc="center right")
    ax.set(xlabel="Component", ylabel="Share of variance")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    return ax


def _legend(ax: Axes) -> None:
    handles = [artist for artist in ax.get_legend_handles_labels()[0] if artist not in _CLASSES]
    handles += [artist for artist in ax.collections if artist in _CLASSES]
    # The labels are set afterwards, or matplotlib would drop those that start with an underscore.
    style = {"bbox_to_anchor": (1, 0.5), "frameon": False, "markerscale": 1.6}
    legend = ax.legend(handles, [""] * len(handles), loc="center left", **style)
    for handle, text in zip(handles, legend.get_texts(), strict=True):
        text.set(text=handle.get_label(), **(PLAIN if handle in _CLASSES else {}))


def _scatter(ax: Axes, points: np.ndarray, labels: Any) -> None:
    style: dict[str, Any] = {"s": 12, "alpha": 0.8, "linewidths": 0}
    if labels is None:
        ax.scatter(points[:, 0], points[:, 1], **style)
        return
    labels = np.asarray(labels)
    if labels.shape != (len(points),):
        raise ValueError(f"labels must have shape ({len(points)},), got {labels.shape}.")
    groups = np.unique(labels)
    if len(groups) > _LEGEND_ENTRIES and labels.dtype.kind in "iuf":
        ax.figure.colorbar(ax.scatter(points[:, 0], points[:, 1], c=labels, **style), ax=ax)
        return
    colours = plt.get_cmap("tab10" if len(groups) <= 10 else "tab20")
    for i, group in enumerate(groups):
        own = points[labels == group]
        dots = ax.scatter(own[:, 0], own[:, 1], color=colours(i % 20), **style)
        dots.set_label(str(group))  # scatter would replace an empty one
        _CLASSES.add(dots)
    _legend(ax)


def _arrows(ax: Axes, loadings: np.ndarray, names: Sequence[str], reach: float) -> None:
    lengths = np.linalg.norm(loadings, axis=1)
    longest = np.argsort(-lengths)[:_ARROWS]
    tips, colour = loadings[longest] * reach / lengths.max(), plt.rcParams["text.color"]
    style = {"arrowstyle": "->", "color": colour, "shrinkA": 0, "shrinkB": 0}
    heads = np.clip(50 * lengths[longest] / lengths.max(), 2, 10)  # or short arrows make a blot
    for tip, head in zip(tips, heads, strict=True):
        ax.annotate("", tuple(tip), (0, 0), arrowprops=style | {"mutation_scale": head}, **PLAIN)
    ax.update_datalim([(0, 0), *(1.4 * tips)])
    ax.autoscale_view()
    label_arrows(ax, tips, [names[i] for i in longest], colour)


def scores(
    model: Any,
    x: Any,
    /,
    *,
    labels: Any = None,
    components: tuple[int, int] = (0, 1),
    loadings: bool = False,
    feature_names: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The samples in the plane of two components. Of complex scores, the real parts.

    Parameters
    ----------
    model : PCAResult or fitted estimator
        `jaxpca.sklearn.PCA`, or scikit-learn's own. Its `transform` gives the scores.
    x : (n, d) array
    labels : (n,) array, optional
        Classes get a legend, and numbers with many values a colour bar.
    components : pair of int
        Counted from 0.
    loadings : bool
        Draw arrows for the eight features that weigh most in this plane. Their names are placed
        anew at every draw so that none overlap, in a smaller font if there is no room.
    feature_names : (d,) strings, optional
        For the arrows. The default is the names that the model was fitted with, or else those of a
        frame `x`, or numbers. Like the labels, they are drawn as plain text.
    ax : Axes, optional

    Examples
    --------
    >>> from jaxpca import plot
    >>> plot.scores(jaxpca.fit(x, 2), x, labels=np.arange(150) // 50).get_xlabel()
    'PC1 (92.5%)'
    """
    shares, pair = _shares(model), list(components)
    if len(pair) != 2 or not all(0 <= index < len(shares) for index in pair):
        raise ValueError(f"components must be two of 0..{len(shares) - 1}, got {components}.")
    if _is_estimator(model):
        directions, projected = model.components_, model.transform(x)
    else:
        directions, projected = model.components, jaxpca.transform(model, x)
    d = directions.shape[1]
    own = names_of(x) or range(d)
    known = getattr(model, "feature_names", None) or getattr(model, "feature_names_in_", own)
    names = known if feature_names is None else feature_names
    if len(names) != d:
        raise ValueError(f"feature_names must have {d} entries, got {len(names)}.")
    points = np.asarray(projected).real.reshape(-1, len(shares))[:, pair]
    ax = _axes(ax)
    _scatter(ax, points, labels)
    if loadings:
        weights = np.asarray(directions).real[pair].T
        _arrows(ax, weights, [str(name) for name in names], 0.8 * abs(points).max(0).min())
    ax.set(xlabel=_name(pair[0], shares), ylabel=_name(pair[1], shares))
    return ax


def convergence(
    result: jaxpca.AscentResult, /, *, quantity: str = "residual", ax: Axes | None = None
) -> Axes:
    """A line for each of the `k` components of an ascent, up to the step at which it stopped.

    Parameters
    ----------
    result : AscentResult
        From `maximize_variance(..., history=True)`.
    quantity : {"residual", "objective"}
    ax : Axes, optional

    Examples
    --------
    >>> from jaxpca import plot
    >>> len(plot.convergence(jaxpca.maximize_variance(x, 2, history=True)).lines)
    2
    """
    if result.history is None:
        raise ValueError("This ascent has no history. Call maximize_variance with history=True.")
    choice("quantity", quantity, ("residual", "objective"))
    shares = _shares(result)
    ax, lines = _axes(ax), np.asarray(getattr(result.history, quantity))
    for index, residuals in enumerate(np.asarray(result.history.residual)):
        steps = 1 + len(np.trim_zeros(np.diff(residuals), "b"))
        ax.plot(range(1, steps + 1), lines[index, :steps], ".-", ms=3, label=_name(index, shares))
    if quantity == "residual":
        ax.set(yscale="log", ylabel="Residual ‖Cu − λu‖ / λ₁")
    else:
        ax.set(ylabel="Projected variance")
    ax.set(xlabel="Step")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.legend()
    return ax
