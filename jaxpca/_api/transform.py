"""From samples to their scores, and back."""

from typing import Any

from jax import Array

from jaxpca._api import arguments as check
from jaxpca._api.arrays import as_weights
from jaxpca._api.containers import as_array, is_sparse
from jaxpca._api.names import in_order, names_of
from jaxpca._api.projection import Axes, samples_of, scores_of
from jaxpca._base.results import PCAResult
from jaxpca._sources.rows import RowSource


def require_model(model: Any) -> None:
    if not isinstance(model, PCAResult):
        raise TypeError(f"The first argument must be a PCAResult, got {type(model).__name__}.")


def as_samples(
    name: str, value: Any, model: PCAResult, axis: int, weights: Any = None
) -> RowSource:
    """Samples whose last axis matches that axis of the components, and their weights."""
    require_model(model)
    a, shape = value, model.components.shape
    if is_sparse(a) and (a.ndim == 1 or not a.shape[0]):  # one row, or none
        a = a.todense()
    if not (is_sparse(a) and a.ndim == len(shape) == 2 and axis == -1):
        a = as_array(name, a)
    if a.shape[-1:] != (shape[axis],):
        raise ValueError(
            f"{name} must have {shape[axis]} entries on its last axis to match components of "
            f"shape {shape}, got shape {a.shape}."
        )
    pairs = zip(a.shape[:-2], shape[:-2], strict=False)
    if len(shape) > 2 and (a.ndim != len(shape) or any(1 != i != j != 1 for i, j in pairs)):
        raise ValueError(
            f"A batch of models of shape {shape[:-2]} needs {name} of shape "
            f"({', '.join(map(str, shape[:-2]))}, m, {shape[axis]}), got {a.shape}. Use an axis "
            "of length 1 to share the same rows between members."
        )
    if axis == -1:
        a = in_order(name, a, names_of(value), model.feature_names)
    return RowSource(a, as_weights(weights, a.shape[:-1]))


def transform(model: PCAResult, x: Any, /, *, whiten: bool = False, weights: Any = None) -> Array:
    """The scores of samples: `((x - mean) / scale) @ components.conj().T`.

    Parameters
    ----------
    model : PCAResult
    x : (d,) or (..., d) array, data frame or sparse matrix
        For a batch of models, `(..., m, d)` with as many axes as `model.components`. A frame's
        columns are aligned with `model.feature_names`.
    whiten : bool
        Scale the scores to unit variance. Along a component of zero variance they are 0.
    weights : (...) array, optional
        A row of weight 0 gives zeros, even if it holds NaN. Other weights have no effect.

    Returns
    -------
    (..., k) array

    Examples
    --------
    >>> scores = jaxpca.transform(jaxpca.fit(x, 2), x, whiten=True)
    >>> scores.shape, round(float(scores[:, 0].var(ddof=1)), 3)
    ((150, 2), 1.0)
    """
    rows = as_samples("x", x, model, -1, weights)
    return scores_of(Axes.of(model), rows, check.flag("whiten", whiten))


def inverse_transform(model: PCAResult, scores: Any, /, *, whiten: bool = False) -> Array:
    """The samples that have these scores: `(scores @ components) * scale + mean`.

    Parameters
    ----------
    model : PCAResult
    scores : (k,) or (..., k) array
    whiten : bool
        Whether the scores were whitened.

    Returns
    -------
    (..., d) array

    Examples
    --------
    >>> model = jaxpca.fit(x)
    >>> np.allclose(jaxpca.inverse_transform(model, jaxpca.transform(model, x)), x, atol=1e-4)
    True
    """
    rows = as_samples("scores", scores, model, -2)
    return samples_of(Axes.of(model), rows, check.flag("whiten", whiten))
