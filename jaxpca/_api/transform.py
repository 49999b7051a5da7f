"""From samples to their scores, and back."""

from typing import Any

from jax import Array

from jaxpca._base.results import KernelPCAResult, PCAResult
from jaxpca._impl.rowwise import (
    as_samples,
    for_each_row,
    require_match,
    require_model,
    score_kernel,
    score_rows,
)
from jaxpca._input import arguments as check
from jaxpca._input.table import as_table
from jaxpca._model.projection import SAMPLES, SAMPLES_OF_WHITE, SCORES, WHITE_SCORES, Axes


def transform(
    model: PCAResult | KernelPCAResult, x: Any, /, *, whiten: bool = False, weights: Any = None
) -> Array:
    """The scores of samples: `((x - mean) / scale) @ components.conj().T`.

    Parameters
    ----------
    model : PCAResult or KernelPCAResult
    x : (d,) or (..., d) array, data frame or sparse matrix
        For a batch of models, `(..., m, d)` with as many axes as `model.components`. A frame or
        a Series is aligned with `model.feature_names`. For a model from `fit_missing`, dense rows
        may have missing entries, and get the scores that it expects, given their other entries.
        For a model from `fit_kernel`, `x` is the kernel of the new rows with the `n` training
        rows, of shape `(..., m, n)` and not centred.
    whiten : bool
        Whether to scale the scores to unit variance. Along a component of no variance they are 0.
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
    whiten = check.flag("whiten", whiten)
    if isinstance(model, KernelPCAResult):
        return score_kernel(model, x, weights, whiten)
    table = as_samples(model, x, weights)
    return score_rows(WHITE_SCORES if whiten else SCORES, model, table)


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
