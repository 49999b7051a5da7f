"""Results as text."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxpca._base.host import is_concrete

_MOST_COMPONENTS, _MOST_COLUMNS = 8, 32  # in a table


def brief(value: Any) -> str:
    """A few entries of a concrete scalar or vector, or else the dtype and shape."""
    if not hasattr(value, "shape") or not hasattr(value, "dtype"):
        return repr(value)
    if not is_concrete(value) or len(value.shape) > 1:
        return f"{value.dtype}[{','.join(map(str, value.shape))}]"
    entries = np.atleast_1d(np.asarray(value))
    shown = [f"{entry:.4g}" if entries.dtype.kind in "fc" else str(entry) for entry in entries[:4]]
    return f"[{', '.join(shown + ['...'] * (len(entries) > 4))}]" if value.shape else shown[0]


def one_line(result: Any, names: Iterable[str]) -> str:
    fields = ", ".join(f"{name}={brief(getattr(result, name))}" for name in names)
    return f"{type(result).__name__}({fields})"


# For each condition, the sentence that says it failed: a mask of the components for which it did,
# and then their figures. The sentence has a place for the component's number, and for each figure.
Findings = OrderedDict[str, tuple[Array, ...]]


def in_words(findings: Findings) -> Iterator[str]:
    for sentence, (failed, *figures) in jax.device_get(findings).items():
        if failed.any():
            first, *others = np.flatnonzero(failed)
            named = [str(index + 1) for index in others[:8]] + ["..."] * (len(others) > 8)
            likewise = f" Likewise {', '.join(named)}." if others else ""
            yield sentence.format(first + 1, *(figure[first] for figure in figures)) + likewise


def table_of_components(
    names: tuple | None,
    deviations: np.ndarray,
    shares: np.ndarray,
    cumulative: np.ndarray,
    loadings: np.ndarray,
) -> str:
    (k, d), shown = loadings.shape, min(len(loadings), _MOST_COMPONENTS)
    columns = np.sort(np.argsort(-abs(loadings[:shown]).max(0), kind="stable")[:_MOST_COLUMNS])

    def line(first: str, values: Any, form: str) -> list[str]:
        return [first, *(form.format(value) for value in values[:shown])]

    def label(j: int) -> str:
        name = f"column {j}" if names is None else str(names[j])
        return name if name.isprintable() else repr(name)

    lines = [
        line("", range(1, k + 1), "PC{}"),
        line("Standard deviation", deviations, "{:.4g}"),
        line("Share of variance", shares, "{:.1%}"),
        line("Cumulative share", cumulative, "{:.1%}"),
        ["Loadings"] + [""] * shown,
        *(line(f"  {label(j)}", loadings[:, j], "{:z.3f}") for j in columns),
    ]
    first, *widths = (max(map(len, cells)) for cells in zip(*lines, strict=True))
    text = ["  ".join([a.ljust(first), *map(str.rjust, b, widths)]).rstrip() for a, *b in lines]
    if shown < k or len(columns) < d:
        text.append(f"These are {shown} of {k:,} components, and {len(columns)} of {d:,} columns.")
    return "\n".join(text)
