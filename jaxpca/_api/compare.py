"""Comparing two models, or two sets of directions."""

from typing import Any

from jax import Array

from jaxpca._base.results import PCAResult
from jaxpca._impl.compare import aligned, angles_between
from jaxpca._impl.rowwise import require_model
from jaxpca._input.directions import as_bases, require_independent
from jaxpca._input.names import named, names_of


def principal_angles(a: Any, b: Any, /) -> Array:
    """The angles between two subspaces, which say how far apart they are whatever their bases.

    All angles are 0 if one subspace contains the other, and all are π/2 if the two are orthogonal.
    In float32 each is right to about 2e-6 radians, also near 0 and near π/2.

    Parameters
    ----------
    a, b : PCAResult, or (..., k, d) or (d,) array
        The rows of an array must be linearly independent, and need not be orthonormal. The two may
        differ in `k`, and their batch axes are broadcast. A model stands for its components, which
        are directions in its scaled columns.

    Returns
    -------
    (..., min(k)) array
        In radians, rising. They are NaN if the rows of a JAX array are dependent or not finite.

    Examples
    --------
    >>> angles = jaxpca.principal_angles(jaxpca.fit(x, 2), np.eye(4)[:2])
    >>> [round(angle) for angle in np.degrees(angles).tolist()]
    [0, 71]
    """
    a, b = as_bases(("a", a), ("b", b))
    require_independent("a", a)
    require_independent("b", b)
    return angles_between(a, b)


def align(model: PCAResult, reference: Any, /) -> PCAResult:
    """Reorder and flip a model's components to match those of a reference.

    Components swap places when their variances cross, and their signs are only a convention. This
    undoes both, so that a component can be followed through training or across resamples. The
    closest two components are paired first, then the closest two of the rest, and so on.

    Parameters
    ----------
    model : PCAResult
        One model or a batch.
    reference : PCAResult, or (..., k, d) array
        One for all models of a batch, or one for each. If it has fewer components than the model,
        those that are left over come last, in their old order.

    Returns
    -------
    PCAResult
        The same model. Each variance stays with its component, so the variances need not fall.
        `truncate` and `components_for_variance` then go by the new order, and `verify` reports it.

    Examples
    --------
    >>> model = jaxpca.fit(x, 2)
    >>> swapped = jaxpca.align(model, -model.components[::-1])
    >>> [round(value, 2) for value in swapped.explained_variance.tolist()]
    [0.24, 4.23]
    """
    require_model(model)
    _, reference = as_bases(("model", model), ("reference", reference), within_first=True)
    return named(aligned(model, reference), names_of(model))
