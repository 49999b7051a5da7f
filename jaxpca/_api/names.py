"""Column names: where they come from, and how they line up with those of a model."""

from typing import Any, TypeVar

import numpy as np

from jaxpca._api.frames import as_frame
from jaxpca._api.narrowing import warn
from jaxpca._base.results import Moments, Names

T = TypeVar("T")


def names_of(value: Any) -> Names | None:
    """Of moments, of a frame, or of the first in a list of them."""
    if isinstance(value, Moments):
        return value.feature_names
    while isinstance(value, list | tuple) and value:
        value = value[0]
    frame = as_frame(value)
    return None if frame is None else frame.names


def named(result: T, names: Names | None) -> T:
    """The same new result, with names that are no part of its tree."""
    if names is not None:
        object.__setattr__(result, "feature_names", names)
    return result


def _few(names: list) -> str:
    return ", ".join([*map(repr, names[:5]), *["..."] * (len(names) > 5)]) or "none"


def column_order(name: str, given: Names | None, wanted: Names | None) -> np.ndarray | None:
    """The index that puts the `given` columns in the `wanted` order, or None to leave them."""
    if given is None or wanted is None or given == wanted or len(given) != len(wanted):
        return None
    places, known = {label: i for i, label in enumerate(given)}, set(wanted)
    if len(places) == len(given) and places.keys() == known:
        return np.array([places[label] for label in wanted])
    new, lost = [a for a in given if a not in known], [a for a in wanted if a not in places]
    difference = f"New: {_few(new)}. Missing: {_few(lost)}."
    warn(
        f"The columns of {name} are taken by position, as their names differ from those seen "
        f"before. {difference if new or lost else 'Some repeat, and their order has changed.'}"
    )
    return None


def in_order(name: str, a: Any, given: Names | None, wanted: Names | None) -> Any:
    order = column_order(name, given, wanted)
    return a if order is None else a[..., order]
