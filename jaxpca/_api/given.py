"""Matrices that are already at hand: covariances, and any that are Hermitian."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from jaxpca._api.fitting import Hints, as_hints, as_options, as_result, final_components, pose_stack
from jaxpca._autodiff.eigenpairs import leading_pairs
from jaxpca._base.floats import real_dtype, working_dtype
from jaxpca._base.host import on_host
from jaxpca._base.numerics import diagonal, divide, hermitian_part
from jaxpca._base.program import leading_axes, program_split_by
from jaxpca._base.results import Eigenpairs, PCAResult
from jaxpca._base.stacks import from_stack
from jaxpca._engine.problem import Decomposition, Options
from jaxpca._input import arguments as check
from jaxpca._input.arrays import as_optional, cast
from jaxpca._input.device import upload
from jaxpca._input.matrices import as_matrices
from jaxpca._input.names import named
from jaxpca._kernels.floors import is_negative
from jaxpca._model.mean import with_exact_mean
from jaxpca._sources.covariance import CovarianceSource

# A covariance may have negative eigenvalues down to this share of λ₁: a tenth, and its rounding.
_SLACK = 0.101


def _by_member(a: Array, *_: Any) -> PartitionSpec:
    return leading_axes(a, a.ndim - 2)


def _stack(a: Array, mean: Array | None = None, count: Array | None = None) -> CovarianceSource:
    """Of the conjugates, as components are left eigenvectors inside the package."""
    d, dtype = a.shape[-1], working_dtype(a.dtype)
    return CovarianceSource(
        hermitian_part(a.astype(dtype)).conj().reshape(-1, d, d),
        jnp.ones((1, d), real_dtype(dtype)),
        jnp.zeros((1, d), dtype) if mean is None else cast("mean", mean, dtype).reshape(-1, d),
        jnp.asarray(0 if count is None else count, real_dtype(dtype)).reshape(-1),
    )


@program_split_by(_by_member)
def _eigenpairs(a: Array, hints: Hints, *, options: Options, sign: int) -> Eigenpairs:
    source = _stack(a)
    problem = pose_stack(source._replace(matrix=sign * source.matrix), hints)
    answer = leading_pairs(problem, options)
    values = sign * answer.variances * answer.unit[:, None] * answer.unit[:, None]
    found = Eigenpairs(values=values, vectors=final_components(answer, problem), info=answer.info)
    return from_stack(found, a.shape[:-2])


def eigenpairs(
    a: Any,
    /,
    k: int | None = None,
    *,
    which: str = "largest",
    solver: str = "auto",
    init: Any = None,
    key: Array | None = None,
    tol: float | Array | None = None,
    max_steps: int | None = None,
    implementation: str = "auto",
) -> Eigenpairs:
    """Eigenvalues and eigenvectors of Hermitian matrices, from either end of the spectrum.

    Unlike JAX's `eigh` it is quick on large batches, and its derivatives are finite at ties.
    In float32, values are within 1e-5 and residuals within 2e-5 of the largest `|λ|`.

    Parameters
    ----------
    a : (..., d, d) array
        Real or complex, with eigenvalues of any signs. It is symmetrised, so both triangles must
        be filled.
    k : int, optional
        How many pairs. The default is all `d`.
    which : {"largest", "smallest"}
        By signed value. The largest come falling, and the smallest rising.
    solver : {"auto", "eigh", "svd", "jacobi", "topk"}
        Here "svd" is the same as "eigh".
    init, key, tol, max_steps, implementation
        As for `fit_batch`.

    Returns
    -------
    Eigenpairs
        Vectors are rows. A member of a JAX array that holds NaN or inf is NaN and not converged.

    Examples
    --------
    >>> values = jaxpca.eigenpairs([[1.0, 2.0], [2.0, 1.0]], which="smallest").values
    >>> [round(value, 3) for value in values.tolist()]
    [-1.0, 3.0]
    """
    sign = 1 if check.choice("which", which, ("largest", "smallest")) == "largest" else -1
    check.choice("solver", solver, [name for name in check.SOLVERS if name != "ascent"])
    options = as_options(solver, True, False, 0, max_steps, implementation)._replace(signs="any")
    a, names = as_matrices("a", a)
    if k is not None and check.integer("k", k, 1) > a.shape[-1]:
        raise ValueError(f"k must be at most d = {a.shape[-1]}, got {k}.")
    hints, options = as_hints(a.shape, k, options, init, key, tol, names=names)
    return _eigenpairs(upload("a", a) if on_host(a) else a, hints, options=options, sign=sign)


def _deficits(cov: Any, xp: Any) -> Any:
    """How far below 0 each entry shows an eigenvalue to be: the lower one of its 2×2 minor."""
    half = xp.diagonal(cov, 0, -2, -1).real / 2
    down, across = half[..., None], half[..., None, :]
    between = xp.where(xp.eye(cov.shape[-1], dtype=bool), 0, abs(cov))
    return xp.hypot(between, down - across) - (down + across)


def _survey(cov: Array) -> tuple[Array, Array]:
    """Each member's largest deficit, and whether it is finite. Apart, each would store a matrix."""

    def both(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        return jax.lax.max(a[0], b[0]), a[1] & b[1]

    deficits = _deficits(cov, jnp)
    finite = jnp.isfinite(cov) & (deficits < jnp.inf)
    return jax.lax.reduce((deficits, finite), (deficits.dtype.type(-np.inf), True), both, (1, 2))


def _require_covariance(cov: Any) -> None:
    cov = hermitian_part(cov.astype(np.result_type(cov, np.float32)))
    deficits, top = _deficits(cov, np), np.array(diagonal(cov).max(-1))  # which λ₁ is not below
    doubtful = deficits.max((-2, -1)) > _SLACK * top
    if not doubtful.any():
        return
    top[doubtful] = np.linalg.eigvalsh(cov[doubtful])[:, -1]
    faults = np.argwhere(deficits > _SLACK * top[..., None, None]).tolist()
    for *member, row, column in sorted(faults, key=lambda at: at[-2] != at[-1])[:1]:
        whose = f" of member {member[0] if len(member) == 1 else tuple(member)}" if member else ""
        raise ValueError(
            f"cov is not positive semidefinite: the entry in row {row}, column {column}{whose} is "
            "impossible beside its diagonal. Use fit for data, and eigenpairs for any signs."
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


@program_split_by(_by_member)
def _fit_covariance(
    cov: Array, mean: Array | None, count: Array | None, hints: Hints, *, options: Options
) -> PCAResult:
    source, batch = _stack(cov, mean, count), cov.shape[:-2]
    deficit, valid = _survey(jax.lax.stop_gradient(source.matrix))
    valid &= jnp.isfinite(source.mean).all(1)
    if count is not None:
        valid &= (source.n_samples > options.ddof) & jnp.isfinite(source.n_samples)
    cov = jnp.where(valid[:, None, None], source.matrix, jnp.nan)
    problem = pose_stack(source._replace(matrix=cov), hints)
    scale = 1 if problem.scale is None else problem.scale
    answer = _as_variances(leading_pairs(problem, options), diagonal(cov) / scale / scale, options)
    model = as_result(answer, problem, options)

    widest = (model.scale if answer.scale is None else answer.scale).max(-1)
    possible = deficit <= _SLACK * model.explained_variance[:, 0] * widest * widest

    def voided(a: Array) -> Array:
        nothing = np.array(np.nan if a.dtype.kind in "fc" else 0, a.dtype)
        return jnp.where(possible.reshape(-1, *[1] * (a.ndim - 1)), a, nothing)

    model = dataclasses.replace(jax.tree.map(voided, model), n_samples=model.n_samples)
    return from_stack(model, batch)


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
        As from `covariance` or `np.cov(x, rowvar=False)`. It is symmetrised. It may have negative
        eigenvalues down to a tenth of the largest. One that is among the first `k` is returned as
        0, with its eigenvector, and with `info.converged` false.
    mean : (..., d) or (d,) array, optional
        What `transform` will subtract. The default is zeros.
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
        count = as_optional("n_samples", n_samples, tuple(batch))
    else:
        count = check.number("n_samples", n_samples)
    given = count if check.is_array(n_samples) else n_samples
    if not isinstance(given, Array | None) and np.min(given) <= options.ddof:
        raise ValueError(f"n_samples must be above ddof={ddof}, got {np.min(given)}.")
    mean = as_optional("mean", mean, (*batch, d), (d,), names=names)
    options = options._replace(signs="doubtful")
    hints, options = as_hints(cov.shape, n_components, options, init, key, tol, scale, names)
    placed = upload("cov", cov, scaled=options.scale) if on_host(cov) else cov
    model = _fit_covariance(placed, mean, count, hints, options=options)
    if on_host(cov) and on_host(mean):
        model = with_exact_mean(model, mean)
    return named(model, names)
