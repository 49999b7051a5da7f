"""Fitting covariances that are already at hand."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpca._autodiff.eigenpairs import leading_pairs
from jaxpca._base.batches import from_batch
from jaxpca._base.directions import is_lopsided
from jaxpca._base.floats import working_dtype
from jaxpca._base.host import on_host
from jaxpca._base.meshes import spread_rows
from jaxpca._base.noise import is_negative
from jaxpca._base.numerics import diagonal, divide, hermitian_part, namespace
from jaxpca._base.program import leading_axes, program_split_by
from jaxpca._base.results import PCAResult
from jaxpca._data.covariance import UncheckedSource, given_source
from jaxpca._engine.problem import Decomposition, Hints, Options
from jaxpca._input import arguments as check
from jaxpca._input.arrays import as_optional, in_element
from jaxpca._input.device import upload
from jaxpca._input.matrices import as_matrices
from jaxpca._input.names import named
from jaxpca._input.options import as_hints, as_options
from jaxpca._model.fitting import as_result, flagged, pose_batch, voided
from jaxpca._model.mean import with_exact_mean

# A covariance may have negative eigenvalues down to this share of λ₁: a tenth, and its rounding.
_SLACK = 0.101


def fit_covariance(
    cov: Any,
    /,
    n_components: int | None = None,
    *,
    mean: Any = None,
    n_samples: float | Array | None = None,
    solver: str = "auto",
    scale: Any = False,
    ddof: float = 1,
    init: Any = None,
    key: Array | None = None,
    tol: float | Array | None = None,
    max_steps: int | None = None,
    implementation: str = "auto",
) -> PCAResult:
    """Fit covariance matrices that are already at hand.

    Parameters
    ----------
    cov : (..., d, d) array or data frame
        It may come from `covariance` or `np.cov(x, rowvar=False)`. It is symmetrised, and may
        differ from its adjoint by 1% of its norm. It may have negative eigenvalues down to a tenth
        of the largest. If one is among the first `k`, it is returned as 0 with its eigenvector,
        and `info.converged` is false.
    mean : (..., d) or (d,) array, optional
        The mean that `transform` will subtract. The default is zeros.
    n_samples : number or (...) array, optional
        With `ddof`, it sets `singular_values`. Without it those are the roots of the variances,
        and the model's `n_samples` is 0.
    n_components, solver, scale, ddof, init, key, tol, max_steps, implementation
        As for `fit_batch`. With no data to decompose, "svd" is the same as "eigh".

    Examples
    --------
    >>> jaxpca.fit_covariance([[2.0, 0.0], [0.0, 3.0]]).explained_variance.tolist()
    [3.0, 2.0]
    """
    options = as_options(solver, True, scale, ddof, max_steps, implementation)
    cov, names = as_matrices("cov", cov)
    if on_host(cov):
        _require_covariance(cov)
    *batch, _, d = cov.shape
    if check.is_array(n_samples):
        count = given = as_optional("n_samples", n_samples, tuple(batch))
    else:
        count, given = check.number("n_samples", n_samples), n_samples
    if not isinstance(given, Array | None) and np.min(given) <= options.ddof:
        raise ValueError(f"n_samples must be above ddof={ddof}, got {np.min(given)}.")
    mean = as_optional("mean", mean, (*batch, d), (d,), names=names)
    hints, options = as_hints(cov.shape, n_components, options, init, key, tol, scale, names)
    placed = upload("cov", cov, scaled=options.scale) if on_host(cov) else cov
    model = _solve(placed, mean, count, hints, options=options)
    if on_host(cov) and on_host(mean):
        model = with_exact_mean(model, mean)
    return named(model, names)


def _deficits(cov: Any) -> Any:
    """How far below 0 each entry shows an eigenvalue to be: the lower one of its 2×2 minor."""
    xp, half = namespace(cov), cov.diagonal(0, -2, -1).real / 2
    down, across = half[..., None], half[..., None, :]
    between = xp.where(xp.eye(cov.shape[-1], dtype=bool), 0, abs(cov))
    return xp.hypot(between, down - across) - (down + across)


def _survey(cov: Array) -> tuple[Array, Array]:
    """Each matrix's largest deficit, and whether it is finite. Two reductions would store more."""

    def both(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        return jax.lax.max(a[0], b[0]), a[1] & b[1]

    deficits = _deficits(cov)
    finite = jnp.isfinite(cov) & (deficits < jnp.inf)
    return jax.lax.reduce((deficits, finite), (deficits.dtype.type(-np.inf), True), both, (1, 2))


def _require_covariance(cov: Any) -> None:
    cov = hermitian_part(cov.astype(np.result_type(cov, np.float32)))
    deficits, top = _deficits(cov), np.array(diagonal(cov).max(-1))  # which λ₁ is not below
    needs_top = deficits.max((-2, -1)) > _SLACK * top
    if not needs_top.any():
        return
    top[needs_top] = np.linalg.eigvalsh(cov[needs_top])[:, -1]
    faults = np.argwhere(deficits > _SLACK * top[..., None, None]).tolist()
    for *element, row, column in sorted(faults, key=lambda at: at[-2] != at[-1])[:1]:
        raise ValueError(
            f"cov is not positive semidefinite: the entry in row {row}, column {column}"
            f"{in_element(element, 'of')} is too large for the variances on its diagonal, or is a "
            "negative variance. Use fit for rows of data, and eigenpairs for a matrix with "
            "negative eigenvalues."
        )


def _as_variances(answer: Decomposition, variances: Array, options: Options) -> Decomposition:
    """With negative eigenvalues as zeros that have not converged, given the scaled diagonal."""
    values, top, total = answer.variances, answer.variances[:, 0], answer.total
    sound = values[:, -1] >= 0
    if options.scale:  # a negative variance has no deviation to divide by
        sound &= ~is_negative(variances, variances.max(-1, keepdims=True)).any(-1)
    else:
        trace = (variances / answer.unit[:, None] / answer.unit[:, None]).sum(-1)
        total = jnp.where(trace > 0, trace, top)
    lost = jax.lax.stop_gradient(divide(-values[:, -1], top))
    info = dataclasses.replace(
        answer.info,
        converged=answer.info.converged & sound,
        residual=jnp.where(lost > answer.info.residual, lost, answer.info.residual),
    )
    return answer._replace(variances=jnp.where(values < 0, 0, values), total=total, info=info)


@program_split_by(lambda a, *_: leading_axes(a, a.ndim - 2))
def _solve(
    cov: Array, mean: Array | None, count: Array | None, hints: Hints, *, options: Options
) -> PCAResult:
    given, batch = spread_rows(cov.astype(working_dtype(cov.dtype))), cov.shape[:-2]
    source = given_source(UncheckedSource, hermitian_part(given), mean, count)
    deficit, valid = _survey(jax.lax.stop_gradient(source.matrix))
    valid &= jnp.isfinite(source.mean).all(1)
    if count is not None:
        valid &= (source.n_samples > options.ddof) & jnp.isfinite(source.n_samples)
    cov = jnp.where(valid[:, None, None], source.matrix, jnp.nan)
    problem = pose_batch(source._replace(matrix=cov), hints)
    scale = 1 if problem.scale is None else problem.scale
    answer = _as_variances(leading_pairs(problem, options), diagonal(cov) / scale / scale, options)
    model = flagged(as_result(answer, problem, options), is_lopsided(given).ravel())

    widest = (model.scale if answer.scale is None else answer.scale).max(-1)
    possible = deficit <= _SLACK * model.explained_variance[:, 0] * widest * widest
    return from_batch(voided(model, possible), batch)
