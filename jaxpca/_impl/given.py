"""The programs for matrices that are already at hand, and the check of a covariance."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from jaxpca._autodiff.eigenpairs import leading_pairs
from jaxpca._base.batches import from_batch
from jaxpca._base.floats import real_dtype, working_dtype
from jaxpca._base.noise import is_negative
from jaxpca._base.numerics import diagonal, divide, hermitian_part
from jaxpca._base.program import leading_axes, program_split_by
from jaxpca._base.results import Eigenpairs, PCAResult
from jaxpca._data.covariance import CovarianceSource, HermitianSource, UncheckedSource
from jaxpca._data.source import Source
from jaxpca._engine.problem import Decomposition, Options
from jaxpca._impl.fitting import as_result, final_components, pose_batch, voided
from jaxpca._impl.options import Hints
from jaxpca._input.arrays import cast

# A covariance may have negative eigenvalues down to this share of λ₁: a tenth, and its rounding.
_SLACK = 0.101


def _by_element(a: Array, *_: Any) -> PartitionSpec:
    return leading_axes(a, a.ndim - 2)


def _as_source(
    kind: type[CovarianceSource], a: Array, mean: Array | None = None, count: Array | None = None
) -> CovarianceSource:
    """Of the conjugates, as components are left eigenvectors inside the package."""
    d, dtype = a.shape[-1], working_dtype(a.dtype)
    return kind(
        a.astype(dtype).conj().reshape(-1, d, d),
        jnp.ones((1, d), real_dtype(dtype)),
        jnp.zeros((1, d), dtype) if mean is None else cast("mean", mean, dtype).reshape(-1, d),
        jnp.asarray(0 if count is None else count, real_dtype(dtype)).reshape(-1),
    )


def _symmetrised(a: Array) -> Array:
    return hermitian_part(a.astype(working_dtype(a.dtype)))


def hermitian_source(a: Array) -> CovarianceSource:
    """Of matrices that are Hermitian already."""
    return _as_source(HermitianSource, a)


def pairs_of(source: Source, hints: Hints, options: Options, sign: int = 1) -> Eigenpairs:
    """For a batch of matrices `a`, given a source of `sign * a`."""
    problem = pose_batch(source, hints)
    answer = leading_pairs(problem, options)
    values = sign * answer.variances * answer.unit[:, None] * answer.unit[:, None]
    return Eigenpairs(values=values, vectors=final_components(answer, problem), info=answer.info)


@program_split_by(_by_element)
def solve_hermitian(a: Array, hints: Hints, *, options: Options, sign: int) -> Eigenpairs:
    source = hermitian_source(sign * _symmetrised(a))
    return from_batch(pairs_of(source, hints, options, sign), a.shape[:-2])


def _deficits(cov: Any, xp: Any) -> Any:
    """How far below 0 each entry shows an eigenvalue to be: the lower one of its 2×2 minor."""
    half = xp.diagonal(cov, 0, -2, -1).real / 2
    down, across = half[..., None], half[..., None, :]
    between = xp.where(xp.eye(cov.shape[-1], dtype=bool), 0, abs(cov))
    return xp.hypot(between, down - across) - (down + across)


def _survey(cov: Array) -> tuple[Array, Array]:
    """Each matrix's largest deficit, and whether it is finite. Two reductions would store more."""

    def both(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        return jax.lax.max(a[0], b[0]), a[1] & b[1]

    deficits = _deficits(cov, jnp)
    finite = jnp.isfinite(cov) & (deficits < jnp.inf)
    return jax.lax.reduce((deficits, finite), (deficits.dtype.type(-np.inf), True), both, (1, 2))


def require_covariance(cov: Any) -> None:
    cov = hermitian_part(cov.astype(np.result_type(cov, np.float32)))
    deficits, top = _deficits(cov, np), np.array(diagonal(cov).max(-1))  # which λ₁ is not below
    needs_top = deficits.max((-2, -1)) > _SLACK * top
    if not needs_top.any():
        return
    top[needs_top] = np.linalg.eigvalsh(cov[needs_top])[:, -1]
    faults = np.argwhere(deficits > _SLACK * top[..., None, None]).tolist()
    for *element, row, column in sorted(faults, key=lambda at: at[-2] != at[-1])[:1]:
        whose = (
            f" of batch element {element[0] if len(element) == 1 else tuple(element)}"
            if element
            else ""
        )
        raise ValueError(
            f"cov is not positive semidefinite: the entry in row {row}, column {column}{whose} is "
            "too large for the variances on its diagonal, or is a negative variance. Use fit for "
            "rows of data, and eigenpairs for a matrix with negative eigenvalues."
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


@program_split_by(_by_element)
def solve_covariance(
    cov: Array, mean: Array | None, count: Array | None, hints: Hints, *, options: Options
) -> PCAResult:
    source, batch = _as_source(UncheckedSource, _symmetrised(cov), mean, count), cov.shape[:-2]
    deficit, valid = _survey(jax.lax.stop_gradient(source.matrix))
    valid &= jnp.isfinite(source.mean).all(1)
    if count is not None:
        valid &= (source.n_samples > options.ddof) & jnp.isfinite(source.n_samples)
    cov = jnp.where(valid[:, None, None], source.matrix, jnp.nan)
    problem = pose_batch(source._replace(matrix=cov), hints)
    scale = 1 if problem.scale is None else problem.scale
    answer = _as_variances(leading_pairs(problem, options), diagonal(cov) / scale / scale, options)
    model = as_result(answer, problem, options)

    widest = (model.scale if answer.scale is None else answer.scale).max(-1)
    possible = deficit <= _SLACK * model.explained_variance[:, 0] * widest * widest
    return from_batch(voided(model, possible), batch)
