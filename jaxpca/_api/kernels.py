"""Kernel PCA and classical scaling."""

from typing import Any

from jax import Array

from jaxpca._base.results import KernelPCAResult
from jaxpca._impl.kernels import fit_matrix
from jaxpca._impl.options import as_hints, as_options
from jaxpca._input import arguments as check
from jaxpca._input.matrices import as_kernel
from jaxpca._input.names import named


def fit_kernel(
    kernel: Any,
    /,
    n_components: int,
    *,
    solver: str = "auto",
    center: bool = True,
    weights: Any = None,
    ddof: float = 1,
    key: Array | None = None,
    tol: float | Array | None = None,
    max_steps: int | None = None,
) -> KernelPCAResult:
    """Fit kernel PCA, which is PCA of features that are known only by their inner products.

    The linear kernel `x @ x.conj().T` gives the variances of `fit` and, up to sign, its scores.
    The kernel `-0.5 * distances**2` gives classical scaling. To score new rows, pass their kernel
    with the training rows to `transform`.

    A kernel holds half the digits of its features. In float32 each variance is therefore within
    1e-5 of the largest, and one that is under about 4e-6 of the largest is 0.

    Parameters
    ----------
    kernel : (..., n, n) array or data frame
        The kernel of the training rows, not centred. It must be symmetric, or Hermitian, and it
        may be indefinite.
    n_components : int
        A component whose eigenvalue is not positive gets a variance and scores of 0.
    solver : {"auto", "eigh", "svd", "jacobi", "topk"}
        As for `eigenpairs`.
    center : bool
        Subtract the mean of the features, for the training rows and for new rows.
    weights : (..., n) or (n,) array, optional
        As for `fit_batch`. A row of weight 0 gets scores of 0, and its row and column of the
        kernel are ignored.
    ddof, key, tol, max_steps
        As for `fit`.

    Returns
    -------
    KernelPCAResult
        For a JAX array that holds bad values or is not symmetric, it is NaN and `info.converged`
        is false.

    Examples
    --------
    >>> squares = ((x[:, None] - x) ** 2).sum(-1)
    >>> model = jaxpca.fit_kernel(np.exp(-squares / 4), 2)
    >>> np.allclose(jaxpca.transform(model, np.exp(-squares[:5] / 4)), model.scores[:5], atol=1e-4)
    True
    """
    check.choice("solver", solver, check.EIGENSOLVERS)
    options = as_options(solver, center, False, ddof, max_steps)
    table = as_kernel(kernel, weights)
    table.require_enough(options.ddof)
    if n_components is None:
        raise TypeError("n_components must be an integer, got None.")
    hints, options = as_hints(table.x.shape, n_components, options, None, key, tol)
    return named(fit_matrix(table.x, table.weights, hints, options), table.names)
