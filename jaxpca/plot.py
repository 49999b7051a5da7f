"""Pictures of a fit, on matplotlib. Each function draws on `ax` or new axes, and returns them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import jaxpca
from jaxpca._api.arguments import choice
from jaxpca._base.extras import needs_extra

with needs_extra("plot", "jaxpca.plot"):
    import matplotlib.pyplot as plt
    from matplotlib.axes import Axes
    from matplotlib.ticker import MaxNLocator, PercentFormatter

__all__ = ["convergence", "scores", "scree"]

_LEGEND_ENTRIES = 20  # more distinct numeric labels than this get a colour bar
_LABELLED_BARS = 12
_ARROWS = 8


def _axes(ax: Axes | None) -> Axes:
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def _shares(result: jaxpca.PCAResult | jaxpca.AscentResult) -> np.ndarray:
    shares = np.asarray(result.explained_variance_ratio)
    if shares.ndim != 1:
        raise ValueError(
            f"This is a batch of shape {shares.shape[:-1]}. Pick one member with "
            "jax.tree.map(lambda a: a[i], model)."
        )
    return shares


def _name(index: int, shares: np.ndarray) -> str:
    return f"PC{index + 1} ({shares[index]:.1%})"


def scree(model: jaxpca.PCAResult, /, *, cumulative: bool = True, ax: Axes | None = None) -> Axes:
    """A bar for each of the `k` components' share of the variance.

    Parameters
    ----------
    model : PCAResult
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
        ax.scatter(own[:, 0], own[:, 1], color=colours(i % 20), label=str(group), **style)
    ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, markerscale=1.6)


def _arrows(ax: Axes, loadings: np.ndarray, names: Sequence[str], reach: float) -> None:
    lengths = np.linalg.norm(loadings, axis=1)
    for i in np.argsort(-lengths)[:_ARROWS]:
        tip = loadings[i] * reach / lengths.max()
        ax.annotate("", tuple(tip), (0, 0), arrowprops={"arrowstyle": "->", "color": "0.15"})
        across, up = "left" if tip[0] >= 0 else "right", "bottom" if tip[1] >= 0 else "top"
        ax.text(tip[0], tip[1], names[i], ha=across, va=up, fontsize="small")
        ax.update_datalim([tuple(1.4 * tip)])
    ax.autoscale_view()


def scores(
    model: jaxpca.PCAResult,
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
    model : PCAResult
    x : (n, d) array
    labels : (n,) array, optional
        Classes get a legend, and numbers with many values a colour bar.
    components : pair of int
        Counted from 0.
    loadings : bool
        Draw arrows for the eight features that weigh most in this plane.
    feature_names : (d,) strings, optional
        For the arrows. The default is a DataFrame's columns, or numbers.
    ax : Axes, optional

    Examples
    --------
    >>> from jaxpca import plot
    >>> plot.scores(jaxpca.fit(x, 2), x, labels=np.arange(150) // 50).get_xlabel()
    'PC1 (92.5%)'
    """
    shares, pair, d = _shares(model), list(components), model.components.shape[1]
    if len(pair) != 2 or not all(0 <= index < len(shares) for index in pair):
        raise ValueError(f"components must be two of 0..{len(shares) - 1}, got {components}.")
    names = getattr(x, "columns", range(d)) if feature_names is None else feature_names
    if len(names) != d:
        raise ValueError(f"feature_names must have {d} entries, got {len(names)}.")
    points = np.asarray(jaxpca.transform(model, x)).real.reshape(-1, len(shares))[:, pair]
    ax = _axes(ax)
    _scatter(ax, points, labels)
    if loadings:
        weights = np.asarray(model.components).real[pair].T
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
