"""The results that users hold: frozen pytrees with keyword-only fields."""

import dataclasses
from typing import Any, TypeVar, dataclass_transform

import jax
import numpy as np
from jax import Array

T = TypeVar("T")


def static(default: Any) -> Any:
    """A field that is part of the tree's structure and not an array."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(static,))
def record(cls: type[T]) -> type[T]:
    """Make `cls` a frozen, keyword-only dataclass and a pytree."""
    cls.__module__ = "jaxpca"  # so that pickles do not name a private module
    made = dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)(cls)
    return jax.tree_util.register_dataclass(made)


def brief(value: Any) -> str:
    """A few entries of a concrete scalar or vector, or else the dtype and shape."""
    if not hasattr(value, "shape") or not hasattr(value, "dtype"):
        return repr(value)
    concrete = isinstance(value, np.ndarray | np.generic) or (
        isinstance(value, Array) and not isinstance(value, jax.core.Tracer)
    )
    if not concrete or len(value.shape) > 1:
        return f"{value.dtype}[{','.join(map(str, value.shape))}]"
    entries = np.atleast_1d(np.asarray(value))
    shown = [f"{entry:.4g}" if entries.dtype.kind in "fc" else str(entry) for entry in entries[:4]]
    return f"[{', '.join(shown + ['...'] * (len(entries) > 4))}]" if value.shape else shown[0]


def summary(instance: Any, *names: str) -> str:
    fields = ", ".join(f"{name}={brief(getattr(instance, name))}" for name in names)
    return f"{type(instance).__name__}({fields})"


@record
class Info:
    """How a solver fared.

    Attributes
    ----------
    converged : bool array
        False after bad input, or when an iterative solver ran out of steps.
    steps : int array
        Steps of an iterative solver, Jacobi sweeps, or 0 for a direct solver.
    residual : float array
        The largest `‖Cv - λv‖ / λ₁` over the components, and 0 for constant data. For wide data
        solved through the Gram matrix, it is measured on that matrix.

    Examples
    --------
    >>> bool(jaxpca.fit(x, 2).info.converged)
    True
    """

    converged: Array
    steps: Array
    residual: Array

    def __repr__(self) -> str:
        return summary(self, "converged", "steps", "residual")


@record
class PCAResult:
    """A fitted model. After `fit_batch` or `vmap`, every array has the batch axes first.

    Attributes
    ----------
    components : (k, d) array
        Orthonormal rows, by falling variance. The largest entry of each is real and positive.
    explained_variance : (k,) array
        The variance along each component. One that is only rounding noise is exactly 0.
    explained_variance_ratio : (k,) array
        The same as a share of `total_variance`.
    singular_values : (k,) array
        Of the centred, scaled and weighted data.
    mean : (d,) array
        Zeros with `center=False`.
    scale : (d,) array
        The columns' standard deviations with `scale=True`, and otherwise ones.
    total_variance : float array
        Of all `d` columns, after scaling.
    n_samples : float array
        The number of rows, or the sum of their weights.
    ddof : number
        The divisor was `n_samples - ddof`. Static.
    centered : bool
        Whether the mean was subtracted. Static.
    info : Info

    Examples
    --------
    >>> jaxpca.fit(x, 2).components.shape
    (2, 4)
    """

    components: Array
    explained_variance: Array
    explained_variance_ratio: Array
    singular_values: Array
    mean: Array
    scale: Array
    total_variance: Array
    n_samples: Array
    info: Info
    ddof: float = static(1)
    centered: bool = static(True)

    def __repr__(self) -> str:
        return summary(self, "components", "explained_variance_ratio", "n_samples", "info")
