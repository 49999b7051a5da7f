"""What a model says by itself: how many components to keep, those alone, and a table of them."""

import dataclasses

from jax import Array

from jaxpca._base.results import PCAResult, Summary
from jaxpca._impl.model import count_components, leading_fields, summarise
from jaxpca._impl.rowwise import require_model
from jaxpca._input import arguments as check
from jaxpca._input.names import named, names_of


def components_for_variance(model: PCAResult, fraction: float | Array, /) -> Array:
    """The fewest leading components that explain `fraction` of the total variance.

    Parameters
    ----------
    model : PCAResult
    fraction : float
        A share of the total variance, from 0 to 1.

    Returns
    -------
    int array
        A batch gets one for each element. It is `k + 1` if the model's `k` components fall short.

    Examples
    --------
    >>> int(jaxpca.components_for_variance(jaxpca.fit(x), 0.95))
    2
    """
    require_model(model)
    if fraction is None:
        raise TypeError("fraction must be a number from 0 to 1, got None.")
    return count_components(named(model, None), check.number("fraction", fraction, most=1))


def truncate(model: PCAResult, n_components: int, /) -> PCAResult:
    """The model with only its first components, as if no more had been fitted.

    Parameters
    ----------
    model : PCAResult
        One model or a batch. Its `info` is kept, and still describes all fitted components.
    n_components : int
        It sets shapes, so it cannot be traced.

    Examples
    --------
    >>> model = jaxpca.fit(x)
    >>> jaxpca.truncate(model, jaxpca.components_for_variance(model, 0.95)).components.shape
    (2, 4)
    """
    require_model(model)
    hint = " For a share of the variance, use components_for_variance."
    k, most = check.integer("n_components", n_components, 1, hint), model.components.shape[-2]
    if k > most:
        raise ValueError(f"n_components is {k}, but the model has only {most}. Fit more of them.")
    fields = leading_fields(named(model, None), k=k)  # one program serves all names
    return named(dataclasses.replace(model, **fields), names_of(model))


def summary(model: PCAResult, /) -> Summary:
    """A model's standard deviations, shares of variance and loadings, which print as a table.

    Parameters
    ----------
    model : PCAResult

    Examples
    --------
    >>> jaxpca.summary(jaxpca.fit(x, 2))
                           PC1     PC2
    Standard deviation   2.056  0.4926
    Share of variance    92.5%    5.3%
    Cumulative share     92.5%   97.8%
    Loadings
      column 0           0.361   0.657
      column 1          -0.085   0.730
      column 2           0.857  -0.173
      column 3           0.358  -0.075
    """
    require_model(model)
    return summarise(model)
