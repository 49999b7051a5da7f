"""Labels of columns and rows: where they come from, and how they line up with each other."""

from typing import Any, TypeVar

import numpy as np

from jaxpca._base.results import KernelPCAResult, Moments, Names, PCAResult, assemble
from jaxpca._input.frames import labels_of

T = TypeVar("T", Moments, PCAResult, KernelPCAResult)

_BY_POSITION = "or pass .to_numpy() to take them by position."


def names_of(value: Any) -> Names | None:
    """The labels on the last axis of a result, a frame, a Series, an xarray or a list of them."""
    if isinstance(value, Moments | PCAResult | KernelPCAResult):
        return value.feature_names or value._default_names
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return labels_of(value, -1)


def _are_default(names: Names) -> bool:
    """Whether they are what pandas or polars calls columns that were given no names."""
    places = range(len(names))
    return names == tuple(places) or names == tuple(f"column_{i}" for i in places)


def named(result: T, names: Names | None) -> T:
    """With these names in the place of its own."""
    if names == names_of(result):
        return result
    fields = vars(result) | {"feature_names": None, "_default_names": None}
    if names is not None:
        fields["_default_names" if _are_default(names) else "feature_names"] = names
    return assemble(type(result), fields)


def joined(first: Names | None, second: Names | None) -> Names | None:
    """The names of two tables together, whose columns are in the order of the first."""
    if first is None or second is None:
        return first or second
    is_renamed = _are_default(first) and set(first) != set(second)
    return second if is_renamed else first


def _few(names: Any) -> str:
    shown = [repr(name) for name in names[:5]]
    if len(names) > 5:
        shown.append("...")
    return ", ".join(shown) or "none"


def column_order(name: str, given: Names | None, wanted: Names | None) -> np.ndarray | None:
    """The index that puts the `given` columns in the `wanted` order, or None to leave them."""
    if given is None or wanted is None or given == wanted or len(given) != len(wanted):
        return None
    places, known = {label: i for i, label in enumerate(given)}, set(wanted)
    # This comes first, since `frame[[2, 0, 1]]` reorders even default labels.
    if len(places) == len(given) and places.keys() == known:
        return np.array([places[label] for label in wanted])
    if _are_default(given) or _are_default(wanted):
        return None
    new = [label for label in given if label not in known]
    missing = [label for label in wanted if label not in places]
    difference = "Some repeat, and their order has changed."
    if new or missing:
        difference = f"New: {_few(new)}. Missing: {_few(missing)}."
    raise ValueError(
        f"The names in {name} differ from those of the columns that they must match. "
        f"{difference} Rename them, {_BY_POSITION}"
    )


def in_order(name: str, a: Any, given: Names | None, wanted: Names | None) -> Any:
    order = column_order(name, given, wanted)
    return a if order is None else a[..., order]


def row_order(name: str, given: Any, wanted: Any) -> np.ndarray | None:
    """Where each label of a frame's index is in the `given` one, or None to go by position."""
    if given is None or wanted is None or given.equals(wanted):
        return None
    is_default = [np.array_equal(index, np.arange(len(index))) for index in (given, wanted)]
    if all(is_default):
        return None
    difference = "Some of their labels repeat."
    if given.is_unique:
        places = given.get_indexer(wanted)
        if (places >= 0).all():
            return places
        difference = f"Missing: {_few(wanted[places < 0].tolist())}."
    if any(is_default):
        return None
    raise ValueError(
        f"The index of the {name} differs from that of the rows. {difference} Give them the "
        f"same index, {_BY_POSITION}"
    )
