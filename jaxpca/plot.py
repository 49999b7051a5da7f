"""Plots of a fit, drawn with matplotlib. They need the extra `plot`.

Each function draws on the axes `ax`, or on new ones, and returns the axes.
"""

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

_LEGEND_ENTRIES = 20  # more classes than this get a colour bar, and more models a band
_LABELLED_BARS = 12
_SMALL_SHARE = 1e-3  # below this, one decimal of a percentage says nothing
_ARROWS = 8
_BESIDE: dict[str, Any] = {"loc": "center left", "bbox_to_anchor": (1, 0.5), "frameon": False}
_CLASSES: weakref.WeakSet[Any] = weakref.WeakSet()  # the artists whose labels are plain text


def _axes(ax: Axes | None) -> Axes:
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def _is_estimator(model: Any) -> bool:
    """Return True for a fitted PCA estimator and False for a result, and refuse anything else."""
    if isinstance(model, jaxpca.PCAResult | jaxpca.KernelPCAResult | jaxpca.AscentResult):
        return False
    kind = type(model).__name__
    if isinstance(model, type) or not (hasattr(model, "fit") and hasattr(model, "transform")):
        raise TypeError(f"model must be a PCAResult or a fitted PCA estimator, got {kind}.")
    if not (hasattr(model, "components_") and hasattr(model, "explained_variance_ratio_")):
        raise ValueError(
            f"This {kind} is not fitted, or is not a PCA: it lacks components_ or "
            "explained_variance_ratio_. Call fit first. If it is a pipeline, pass only the PCA "
            "step."
        )
    return True


def _shares(model: Any, batched: bool = False) -> np.ndarray:
    """Each component's share of the total variance, with any batch axes first."""
    name = "explained_variance_ratio_" if _is_estimator(model) else "explained_variance_ratio"
    shares = np.asarray(getattr(model, name), float)
    if shares.ndim != 1 and not batched:
        raise ValueError(
            f"This plot shows one result, but it was given a batch of shape {shares.shape[:-1]}. "
            "Pick one batch element by its index, as in models[0]."
        )
    return shares


def _percent(share: float) -> str:
    """Format a share so that a small one is not mistaken for 0."""
    if 0 < share < _SMALL_SHARE:
        return f"{100 * share:.2g}%".replace("e-0", "e-")
    return f"{share:.1%}"


def _name(index: int, shares: np.ndarray) -> str:
    return f"PC{index + 1} ({_percent(shares[index])})"


def _colour(index: int, count: int) -> Any:
    return plt.get_cmap("tab10" if count <= 10 else "tab20")(index % 20)


def _sound_rows(shares: np.ndarray) -> np.ndarray:
    """The shares of every model that is not NaN, as `(models, k)`."""
    rows = shares.reshape(-1, shares.shape[-1])
    return rows[np.isfinite(rows).all(1)]


def _draw_band(ax: Axes, numbers: np.ndarray, rows: np.ndarray, name: str, colour: str) -> None:
    """Draw the median of a large batch, in a band that holds 90% of its models."""
    low, median, high = np.quantile(rows, [0.05, 0.5, 0.95], axis=0)
    ax.plot(numbers, median, ".-", color=colour, label=f"{name}\n(median, 5–95%)")
    ax.fill_between(numbers, low, high, color=colour, alpha=0.25, linewidth=0)


def _draw_shares(ax: Axes, shares: np.ndarray, *, cumulative: bool, log: bool) -> None:
    numbers, count = np.arange(1, shares.shape[-1] + 1), shares[..., 0].size
    if shares.ndim == 1:
        ax.bar(numbers, shares, label="Each")
        if cumulative:
            label = f"Cumulative ({_percent(shares.sum())})"
            ax.plot(numbers, shares.cumsum(), "C1.-", label=label)
    elif count <= _LEGEND_ENTRIES:
        for position, index in enumerate(np.ndindex(shares.shape[:-1])):
            colour = _colour(position, count)
            ax.plot(numbers, shares[index], ".-", color=colour, label=f"Model {list(index)}")
            if cumulative:
                ax.plot(numbers, shares[index].cumsum(), "--", color=colour, linewidth=1)
        if cumulative:
            ax.plot([], [], "--", color="grey", linewidth=1, label="Cumulative")
    else:
        _draw_band(ax, numbers, _sound_rows(shares), "Each", "C0")
        if cumulative:
            _draw_band(ax, numbers, _sound_rows(shares).cumsum(1), "Cumulative", "C1")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if not log:
        ax.margins(y=0.1)  # room for the label of the tallest bar
        ax.set_ylim(bottom=0)
        ax.yaxis.set_major_formatter(PercentFormatter(1))
        return
    # Automatic limits would leave the smallest bar no height, and fail if every share is 0.
    low = shares[shares > 0].min(initial=1) / 3
    ax.set_ylim(low, low**-0.1)
    ax.set_yscale("log")
    ax.yaxis.set_major_formatter(_log_tick)
    ax.yaxis.set_minor_formatter("")


def _log_tick(share: float, _: float) -> str:
    return f"{100 * share:g}%".replace("e-0", "e-") if share <= 1 else ""


def _label_bars(ax: Axes, shares: np.ndarray) -> None:
    # The backing keeps a label legible where the cumulative line runs through it.
    backing = {"facecolor": ax.get_facecolor(), "alpha": 0.7, "linewidth": 0, "pad": 0.5}
    style: dict[str, Any] = {"ha": "center", "va": "bottom", "fontsize": "x-small", "bbox": backing}
    style["textcoords"] = "offset points"
    for number, share in enumerate(shares, 1):
        top = max(share, ax.get_ylim()[0])  # a logarithmic axis has no place for 0
        angle = 90 if 0 < share < _SMALL_SHARE else 0  # those labels are wider than a bar
        ax.annotate(_percent(share), (number, top), (0, 4), rotation=angle, **style)


def _first_dominates(shares: np.ndarray) -> bool:
    """Whether the first component flattens all others, which leaves the plot's middle empty."""
    first, *others = _sound_rows(shares).mean(0)
    return len(others) > 1 and 0 < max(others) < first / 20 and sum(others) < first / 4


def scree(
    model: Any, /, *, cumulative: bool = True, log: bool = False, ax: Axes | None = None
) -> Axes:
    """Draw each component's share of the total variance.

    One model is drawn as bars, in the order of its components, which need not fall after `align`.
    A batch of up to 20 models gets a line for each. A larger batch gets its median, in a band from
    the 5th to the 95th percentile. Batch elements that are NaN are left out.

    Parameters
    ----------
    model : PCAResult, KernelPCAResult or fitted estimator
        One model or a batch. The estimator may be `jaxpca.sklearn.PCA` or scikit-learn's own.
    cumulative : bool
        Whether to draw the running total too.
    log : bool
        Whether the axis of the shares is logarithmic. If it is not, and the first component dwarfs
        all the others, an inset shows the same shares on a logarithmic axis.
    ax : Axes, optional
        The axes to draw on. The default is those of a new figure.

    Examples
    --------
    >>> from jaxpca import plot
    >>> len(plot.scree(jaxpca.fit(x), log=True).patches)
    4
    """
    shares = _shares(model, batched=True)
    if not len(_sound_rows(shares)):
        raise ValueError(
            "There is nothing to draw, because no model has finite variances. A fit is NaN if its "
            "data held NaN or inf, or had too few rows."
        )
    ax = _axes(ax)
    _draw_shares(ax, shares, cumulative=cumulative, log=log)
    ax.set(xlabel="Component", ylabel="Share of variance")
    if shares.ndim == 1 and len(shares) <= _LABELLED_BARS:
        _label_bars(ax, shares)
    has_inset = not log and _first_dominates(shares)
    if has_inset:
        inset = ax.inset_axes((0.5, 0.3, 0.46, 0.36))
        _draw_shares(inset, shares, cumulative=False, log=True)
        inset.locator_params("x", nbins=5)
        inset.tick_params(labelsize="x-small")
    if shares.ndim > 1:
        ax.legend(**_BESIDE)
    elif cumulative and has_inset:  # it goes between the inset and the cumulative line
        ax.legend(loc="lower right", bbox_to_anchor=(0.98, 0.66), fontsize="small", frameon=False)
    elif cumulative:
        ax.legend(loc="best")
    return ax


def _legend(ax: Axes) -> None:
    handles = [artist for artist in ax.get_legend_handles_labels()[0] if artist not in _CLASSES]
    handles += [artist for artist in ax.collections if artist in _CLASSES]
    # The labels are set afterwards, or matplotlib would drop those that start with an underscore.
    legend = ax.legend(handles, [""] * len(handles), markerscale=1.6, **_BESIDE)
    for handle, text in zip(handles, legend.get_texts(), strict=True):
        text.set(text=handle.get_label(), **(PLAIN if handle in _CLASSES else {}))


def _scatter(ax: Axes, points: np.ndarray, labels: Any) -> None:
    style: dict[str, Any] = {"s": 12, "alpha": 0.8, "linewidths": 0}
    if labels is None:
        ax.scatter(*points.T, **style)
        return
    labels = np.asarray(labels)
    if labels.shape != (len(points),):
        raise ValueError(
            f"labels must have one entry for each of the {len(points)} rows of x, but its shape "
            f"is {labels.shape}."
        )
    groups = np.unique(labels)
    if len(groups) > _LEGEND_ENTRIES and labels.dtype.kind in "iuf":
        ax.figure.colorbar(ax.scatter(points[:, 0], points[:, 1], c=labels, **style), ax=ax)
        return
    for i, group in enumerate(groups):
        dots = ax.scatter(*points[labels == group].T, color=_colour(i, len(groups)), **style)
        dots.set_label(str(group))  # scatter would replace an empty one
        _CLASSES.add(dots)
    _legend(ax)


def _arrows(ax: Axes, loadings: np.ndarray, names: Sequence[str], points: np.ndarray) -> None:
    lengths = np.linalg.norm(loadings, axis=1)
    longest = np.argsort(-lengths)[:_ARROWS]
    # Each axis is stretched to fit its scores, so the arrows must be too. Otherwise they would
    # have no visible part along a dominant component.
    spreads = np.sqrt((points.astype(float) ** 2).mean(0))
    spreads[spreads == 0] = 1  # a component of zero variance has no scale of its own
    reach = 0.8 * max((abs(points).max(0) / spreads).min(), 1)
    tips = loadings[longest] / lengths.max() * reach * spreads
    colour = plt.rcParams["text.color"]
    style = {"arrowstyle": "->", "color": colour, "shrinkA": 0, "shrinkB": 0}
    heads = np.clip(50 * lengths[longest] / lengths.max(), 2, 10)  # or short arrows make a blot
    for tip, head in zip(tips, heads, strict=True):
        ax.annotate("", tuple(tip), (0, 0), arrowprops=style | {"mutation_scale": head}, **PLAIN)
    ax.update_datalim([(0, 0), *(1.4 * tips)])
    ax.autoscale_view()
    label_arrows(ax, tips, [names[i] for i in longest], colour)


def _features(model: Any, x: Any, pair: list[int], given: Any) -> tuple[np.ndarray, list[str]]:
    """Each feature's loadings on a pair of components, as real numbers, and its name."""
    if isinstance(model, jaxpca.KernelPCAResult):
        raise ValueError("A kernel model has no loadings to draw. Leave out loadings=True.")
    directions = np.asarray(model.components_ if _is_estimator(model) else model.components).real
    d = directions.shape[1]
    own = names_of(x) or range(d)
    known = getattr(model, "feature_names", None) or getattr(model, "feature_names_in_", own)
    names = known if given is None else given
    if len(names) != d:
        raise ValueError(f"feature_names must name all {d} features, but it has {len(names)}.")
    return directions[pair].T, [str(name) for name in names]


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
    """Draw the samples in the plane of two components. Complex scores show their real parts.

    Parameters
    ----------
    model : PCAResult, KernelPCAResult or fitted estimator
        One model, whose `transform` gives the scores. The estimator may be `jaxpca.sklearn.PCA` or
        scikit-learn's own.
    x : (n, d) array
        The samples. For a model from `fit_kernel`, pass their kernel with the training rows.
    labels : (n,) array, optional
        What colours the samples. Classes get a legend, and numbers with over 20 values get a
        colour bar.
    components : pair of int
        The components on the two axes, counted from 0.
    loadings : bool
        Whether to draw a biplot, with arrows for the eight features that weigh most in this plane.
        Along each axis, an arrow's length is proportional to the feature's loading times the root
        mean square of the scores. The names are placed anew at every draw so that none overlap,
        in a smaller font if there is no room.
    feature_names : (d,) strings, optional
        The names of the arrows. The default is the names that the model was fitted with, or else
        those of a frame `x`, or else the column numbers. Names and labels are drawn as plain text,
        whatever characters they hold.
    ax : Axes, optional
        The axes to draw on. The default is those of a new figure.

    Examples
    --------
    >>> from jaxpca import plot
    >>> plot.scores(jaxpca.fit(x, 2), x, labels=np.arange(150) // 50).get_xlabel()
    'PC1 (92.5%)'
    """
    shares, pair = _shares(model), list(components)
    if len(pair) != 2 or not all(0 <= index < len(shares) for index in pair):
        raise ValueError(
            f"components must be two indices from 0 to {len(shares) - 1}, got {components}."
        )
    projected = model.transform(x) if _is_estimator(model) else jaxpca.transform(model, x)
    points = np.asarray(projected).real.reshape(-1, len(shares))[:, pair]
    # A bad argument is refused before a figure is opened.
    arrows = _features(model, x, pair, feature_names) if loadings else None
    ax = _axes(ax)
    _scatter(ax, points, labels)
    if arrows is not None:
        _arrows(ax, *arrows, points)
    ax.set(xlabel=_name(pair[0], shares), ylabel=_name(pair[1], shares))
    return ax


def convergence(
    result: jaxpca.AscentResult, /, *, quantity: str = "residual", ax: Axes | None = None
) -> Axes:
    """Draw a line for each component of an ascent, up to the step at which it stopped.

    Parameters
    ----------
    result : AscentResult
        The result of `maximize_variance(..., history=True)`.
    quantity : {"residual", "objective"}
        "residual" is `‖Cu - λu‖ / λ₁`, on a logarithmic axis. "objective" is the variance along
        each direction as a share of the variance at which it ended, so that large and small
        components can be read on one axis.
    ax : Axes, optional
        The axes to draw on. The default is those of a new figure.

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
    if quantity == "objective":
        final = lines[:, -1:]
        # A component of zero variance is at its top from the start.
        lines = np.divide(lines, final, out=np.ones_like(lines), where=final > 0)
        ax.set(ylabel="Projected variance, as a share of its final value")
        ax.yaxis.set_major_formatter(PercentFormatter(1))
    else:
        ax.set(yscale="log", ylabel="Residual ‖Cu − λu‖ / λ₁")
    for index, residuals in enumerate(np.asarray(result.history.residual)):
        steps = 1 + len(np.trim_zeros(np.diff(residuals), "b"))
        ax.plot(range(1, steps + 1), lines[index, :steps], ".-", label=_name(index, shares))
    ax.set(xlabel="Step")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.legend()
    return ax
