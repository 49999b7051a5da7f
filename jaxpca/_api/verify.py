"""An independent check of any answer."""

from typing import Any

from jax import Array

from jaxpca._base.results import (
    AscentResult,
    Eigenpairs,
    KernelPCAResult,
    Moments,
    PCAResult,
    Verification,
)
from jaxpca._impl.moments import as_data
from jaxpca._impl.verify import CERTIFIED_SIZE, examine
from jaxpca._input import arguments as check
from jaxpca._input.arrays import as_directions
from jaxpca._input.names import names_of


def verify(
    model_or_directions: Any,
    x: Any,
    /,
    *,
    tol: float | Array | None = None,
    key: Array | None = None,
    center: bool | None = None,
    weights: Any = None,
    ddof: float | None = None,
    subspace: bool = False,
) -> Verification:
    """Check that directions from any library are the leading principal components of `x`.

    Parameters
    ----------
    model_or_directions : PCAResult, AscentResult, or a (d,) or (k, d) array
        A model's `scale` is applied and its variances are checked too.
    x : (n, d) array or Moments
    tol : float, optional
        The error allowed, as a share of the largest variance. The default is 3e-5 if the data or
        the directions are in single precision, and otherwise 1e-9. By default each component must
        also be right beside its own variance, wherever `fit` promises that variance.
    key : JAX key, optional
        It seeds the random probes that are used when `min(n, d)` is above 4096.
    center, ddof : optional
        The defaults are a `PCAResult`'s own, and otherwise True and 1.
    weights : (n,) array, optional
    subspace : bool
        Whether to judge only the span of the directions, which then need only be linearly
        independent. The report's figures are those of the principal axes within that span.

    Returns
    -------
    Verification
        Print it to read which condition failed, and for which component.

    Examples
    --------
    >>> first, second = jaxpca.fit(x, 2).components
    >>> bool(jaxpca.verify(first, x).ok), bool(jaxpca.verify(second, x).ok)
    (True, False)
    """
    if isinstance(model_or_directions, Eigenpairs | KernelPCAResult):
        raise TypeError(
            "verify takes a PCAResult, an AscentResult or an array of directions, and the data. It "
            f"got {type(model_or_directions).__name__}, whose .info says how accurate it is. To "
            "check the eigenpairs of a covariance against its data, pass their .vectors."
        )
    directions, stated, scale = model_or_directions, None, None
    if isinstance(directions, PCAResult):
        center = directions.centered if center is None else center
        ddof = directions.ddof if ddof is None else ddof
    if isinstance(directions, PCAResult | AscentResult):
        stated, scale = directions.explained_variance, directions.scale
        directions = directions.components
    ddof = check.static_number("ddof", 1 if ddof is None else ddof)
    center = check.flag("center", True if center is None else center)
    scaled = scale is not None
    data, (n, d), names = as_data(x, weights, ddof, center, scaled, names_of(model_or_directions))
    prove = isinstance(data, Moments) or min(n, d) <= CERTIFIED_SIZE
    directions = as_directions(directions, d, names, orthonormal=True)
    arrays = directions, stated, scale, data, check.number("tol", tol), check.random_key(key)
    subspace = check.flag("subspace", subspace)
    report, findings = examine(*arrays, center=center, ddof=ddof, prove=prove, subspace=subspace)
    object.__setattr__(report, "_findings", findings)
    return report
