"""Checks of options and shapes, which are all known at trace time."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

EIGENSOLVERS = ("auto", "eigh", "svd", "jacobi", "topk")
SOLVERS = (*EIGENSOLVERS, "ascent")


def _untraced(name: str, value: Any) -> Any:
    """A Python scalar for a scalar of NumPy or JAX; anything else as it is."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} must be known at trace time, but it is traced. Bind it with "
            f"functools.partial(..., {name}=...) or list it in jit's static_argnames."
        )
    scalar = isinstance(value, np.generic | np.ndarray | jax.Array) and value.ndim == 0
    return value.item() if scalar else value


def is_array(value: Any) -> bool:
    """For an option that is a scalar or an array."""
    return isinstance(value, list | tuple) or len(getattr(value, "shape", ())) > 0


def integer(name: str, value: Any, least: int, hint: str = "") -> int:
    value = _untraced(name, value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}.{hint}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}.")
    return int(value)


def component_count(value: Any, most: int) -> int:
    if value is None:
        return most
    hint = " For a share of the variance, fit first and use components_for_variance."
    k = integer("n_components", value, -(2**63), hint)
    if not 1 <= k <= most:
        raise ValueError(f"n_components must be between 1 and min(n, d) = {most}, got {k}.")
    return k


def flag(name: str, value: Any, hint: str = "") -> bool:
    value = _untraced(name, value)
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}.{hint}")
    return value


def choice(name: str, value: Any, allowed: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"Unknown {name} {value!r}. Choose from {', '.join(map(repr, allowed))}.")
    return value


def static_number(name: str, value: Any) -> float:
    """A finite number that is not negative and not traced."""
    value = _untraced(name, value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number, got {value!r}.")
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be finite and not negative, got {value}.")
    return value


def number(name: str, value: Any, most: float = math.inf, positive: bool = False) -> Any:
    """A JAX scalar from 0 to `most`, or None. The value of a JAX array is not looked at."""
    if isinstance(value, jax.Array) and value.ndim:
        raise ValueError(f"{name} must be a scalar, got shape {value.shape}. Use vmap for many.")
    if value is None or isinstance(value, jax.Array):
        return value
    value = static_number(name, value)
    if value > most or (positive and value == 0):
        bounds = ["above 0"] * positive + [f"at most {most}"] * (most < math.inf)
        raise ValueError(f"{name} must be {' and '.join(bounds)}, got {value}.")
    return jax.device_put(float(value))  # explicitly, which a transfer guard allows


def random_key(key: Any) -> Any:
    if key is not None and not isinstance(key, jax.Array | np.ndarray):
        raise TypeError(f"key must be a JAX key such as jax.random.key(0), got {key!r}.")
    return key


def shape(name: str, array: Any, *allowed: tuple[int, ...]) -> None:
    if array.shape not in allowed:
        wanted = " or ".join(map(str, dict.fromkeys(allowed)))
        raise ValueError(f"{name} must have shape {wanted}, got {array.shape}.")


def matrix(x: Any, *, batched: bool = False) -> None:
    if x.ndim < 2:
        raise ValueError(
            f"x must have shape {'(..., n, d)' if batched else '(n, d)'} with samples as rows, got "
            f"{x.shape}. For a single feature, use x.reshape(-1, 1)."
        )
    if x.ndim > 2 and not batched:
        raise ValueError(
            f"x must have shape (n, d), got {x.shape}. To pool all rows of {x.shape[-1]} features, "
            f"such as the tokens of many sequences, pass x.reshape(-1, {x.shape[-1]}). If each "
            "x[i] is one sample, such as an image, pass x.reshape(len(x), -1). For a separate "
            "model of each x[i], use fit_batch or jax.vmap."
        )
    if 0 in x.shape:
        raise ValueError(f"x has an empty axis: its shape is {x.shape}. Pass at least one value.")
