"""From samples to their scores, and back."""

from typing import Any

from jax import Array

from jaxpca._api.rowwise import for_each_row
from jaxpca._base.results import PCAResult
from jaxpca._input import arguments as check
from jaxpca._input.names import names_of
from jaxpca._input.table import Table, as_table
from jaxpca._model.projection import SAMPLES, SAMPLES_OF_WHITE, SCORES, WHITE_SCORES, Axes


def require_model(model: Any) -> None:
    if not isinstance(model, PCAResult):
        raise TypeError(f"The first argument must be a PCAResult, got {type(model).__name__}.")


def require_match(name: str, a: Any, model: PCAResult, axis: int) -> None:
    """The last axis of `a` must match this axis of the components."""
    shape = model.components.shape
    if a.shape[-1] != shape[axis]:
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


def as_samples(model: PCAResult, x: Any, weights: Any = None) -> Table:
    """With their columns in the model's order."""
    require_model(model)
    is_one_table = model.components.ndim == 2 and len(getattr(x, "shape", ())) <= 2
    table = as_table(x, weights, sparse=is_one_table)
    require_match("x", table.x, model, -1)
    return table.in_order_of(names_of(model))


def transform(model: PCAResult, x: Any, /, *, whiten: bool = False, weights: Any = None) -> Array:
    """The scores of samples: `((x - mean) / scale) @ components.conj().T`.

    Parameters
    ----------
    model : PCAResult
    x : (d,) or (..., d) array, data frame or sparse matrix
        For a batch of models, `(..., m, d)` with as many axes as `model.components`. A frame or
        a Series is aligned with `model.feature_names`.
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
    table = as_samples(model, x, weights)
    function = WHITE_SCORES if check.flag("whiten", whiten) else SCORES
    return for_each_row(function, Axes.of(model), table)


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
    require_model(model)
    table = as_table(scores, name="scores")
    require_match("scores", table.x, model, -2)
    function = SAMPLES_OF_WHITE if check.flag("whiten", whiten) else SAMPLES
    return for_each_row(function, Axes.of(model), table, "scores")
