"""`import jaxpca.flax` lets `flax.serialization` store and restore every result of jaxpca.

A state holds each field by name, the static ones too. The target of a restore gives only the type.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, get_args

import numpy as np

import jaxpca
from jaxpca._base.extras import needs_extra
from jaxpca._base.results import assemble

with needs_extra("flax", "jaxpca.flax"):
    from flax import serialization

__all__: list[str] = []

_PUBLIC = [getattr(jaxpca, name) for name in jaxpca.__all__]
_RESULTS = [cls for cls in _PUBLIC if dataclasses.is_dataclass(cls)]
# The fields that the states of earlier releases lack. Those get their defaults.
_ADDED = {"allows_missing", "component_angles", "feature_names", "mean_remainder"}
_ADDED |= {"_default_names", "_is_far"}


def _to_state(result: Any) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(result)]
    return {name: serialization.to_state_dict(getattr(result, name)) for name in names}


def _static(state: Any) -> Any:
    """The hashable value, though Flax stores tuples as dicts and a checkpoint numbers as arrays."""
    if isinstance(state, Mapping):
        return tuple(_static(state[str(i)]) for i in range(len(state)))
    return np.asarray(state).item()


def _field(field: dataclasses.Field, target: Any, state: Any) -> Any:
    if field.metadata.get("static"):
        return _static(state)
    options = get_args(field.type)
    if state is None and type(None) in options:
        return None
    for cls in options:
        if target is None and cls in _RESULTS:  # Flax would hand back the bare dict
            target = cls(**{inner.name: None for inner in dataclasses.fields(cls)})
    return serialization.from_state_dict(target, state, name=field.name)


def _from_state(target: Any, state: Any) -> Any:
    fields = {field.name: field for field in dataclasses.fields(target)}
    refusal = f"The state at path {serialization.current_path()} is no {type(target).__name__}"
    if not isinstance(state, Mapping):
        raise ValueError(f"{refusal}: expected a dict, got {type(state).__name__}.")
    faults = {
        "missing": [name for name in fields if name not in state and name not in _ADDED],
        "unknown": [name for name in state if name not in fields],
    }
    if found := [f"{fault} keys {names}" for fault, names in faults.items() if names]:
        raise ValueError(f"{refusal}: {', '.join(found)}.")
    restored = {name: _field(fields[name], getattr(target, name), state[name]) for name in state}
    return assemble(type(target), restored)


for _cls in _RESULTS:
    serialization.register_serialization_state(_cls, _to_state, _from_state, override=True)
