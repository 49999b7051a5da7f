"""Fitting matrices that are already at hand: covariances, and kernels."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpca._autodiff.eigenpairs import leading_pairs
from jaxpca._base import batch_last
from jaxpca._base.batches import as_batch, from_batch
from jaxpca._base.directions import is_lopsided
from jaxpca._base.floats import epsilon, exact_dtype, loses_digits, real_dtype, working_dtype
from jaxpca._base.host import on_host
from jaxpca._base.noise import is_asymmetric, is_negative, noise_of_kernel
from jaxpca._base.numerics import adjoint, diagonal, divide, hermitian_part, matmul, namespace, root
from jaxpca._base.program import leading_axes, program_split_by, spread_rows
from jaxpca._base.results import KernelPCAResult, PCAResult
from jaxpca._base.signs import orient
from jaxpca._data.dense import RowSource
from jaxpca._data.matrices import UncheckedSource, given_source, hermitian_source
from jaxpca._data.problem import Decomposition, Hints, Options
from jaxpca._input import arguments as check
from jaxpca._input.device import upload
from jaxpca._input.matrices import as_kernel, as_matrices
from jaxpca._input.names import named
from jaxpca._input.options import as_hints, as_options
from jaxpca._input.table import as_optional, in_element
from jaxpca._model.fitting import as_result, flagged, pairs_of, pose_batch, voided
from jaxpca._model.mean import with_exact_mean

# A covariance may have negative eigenvalues down to this share of λ₁: a tenth, and its rounding.
_SLACK = 0.101
_FAR = 16  # a kernel is mostly offset if its mean is this many times the variance of its features
_ZERO_DISTANCE = 0.01  # of the mean distance: the root of a rounded square can be this large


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
    model = _solve_covariance(placed, mean, count, hints, options=options)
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
def _solve_covariance(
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
        may be indefinite. A frame's rows are aligned with its columns by name, and `scores` and an
        array of `weights` follow the rows as they are given.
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
        is false. The flag is also false for a JAX array of distances, and if the kernel's entries
        are so large that their rounding hides a kept variance.

    Examples
    --------
    >>> squares = ((x[:, None] - x) ** 2).sum(-1)
    >>> model = jaxpca.fit_kernel(np.exp(-squares / 4), 2)
    >>> np.allclose(jaxpca.transform(model, np.exp(-squares[:5] / 4)), model.scores[:5], atol=1e-4)
    True
    """
    check.choice("solver", solver, check.EIGENSOLVERS)
    options = as_options(solver, center, False, ddof, max_steps)
    table, places = as_kernel(kernel, weights)
    table.require_enough(options.ddof)
    if n_components is None:
        raise TypeError("n_components must be an integer, got None.")
    hints, options = as_hints(table.x.shape, n_components, options, None, key, tol)
    kernel, weights, names = table
    means = coarse_means = None
    if table.on_host:
        shares = np.ones(kernel.shape[:-1]) if weights is None else weights.astype(float)
        means = _checked_means(kernel, shares, options.center)
    if means is not None:
        # Means of 32 bits would have been rounded as these were.
        coarse_means = means * (epsilon(means.dtype) / epsilon(table.dtype))
        kernel = _less_means(kernel, means, shares)
    kernel = upload("kernel", kernel) if on_host(kernel) else kernel
    model = _solve_kernel(kernel, weights, coarse_means, hints, options=options)
    if places is not None:
        scores = jnp.take_along_axis(model.scores, places[..., None], -2)
        model = dataclasses.replace(model, scores=scores)
    if means is not None:
        exact: Any = np.where(shares == 0, np.nan, means)
        model = dataclasses.replace(model, kernel_mean=exact)
    return named(model, names)


def _column_means(kernel: Any, weights: Any) -> Any:
    shares = divide(weights, weights.sum(-1, keepdims=True))
    return matmul(shares[..., None, :], kernel)[..., 0, :]


def _less_means(kernel: Any, means: Any, weights: Any) -> Any:
    """The kernel of the centred features. Its large numbers cancel first."""
    overall = _column_means(means[..., None], weights)
    return (kernel - means[..., None, :]) - (means - overall).conj()[..., None]


@jax.custom_jvp
def _taken_as_hermitian(kernel: Array) -> Array:
    """Symmetrising the values would take longer than solving them, so they are only checked."""
    return kernel


@_taken_as_hermitian.defjvp
def _hermitian_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return _taken_as_hermitian(*primals), hermitian_part(*tangents)


def _is_asymmetric_kernel(kernel: Any) -> Any:
    """Whether each kernel visibly differs from its adjoint, in its product with one vector."""
    probe: Any = np.random.default_rng(0).uniform(-1, 1, (1, kernel.shape[-1]))
    probe = probe.astype(kernel.dtype)
    left, right = matmul(probe, kernel), adjoint(matmul(kernel, probe.T))
    return is_asymmetric(abs(left - right).max((-2, -1)), abs(left).max((-2, -1)), 0)


def _are_distances(kernel: Any, means: Any, weights: Any) -> Any:
    """Whether each has a zero diagonal beside positive entries, which no kernel has."""
    overall = _column_means(means[..., None], weights)[..., 0].real
    return abs(diagonal(kernel)).max(-1) < _ZERO_DISTANCE * overall


@program_split_by(lambda kernel, *_: leading_axes(kernel, kernel.ndim - 2))
def _solve_kernel(
    kernel: Array, weights: Array | None, lost: Array | None, hints: Hints, *, options: Options
) -> KernelPCAResult:
    """`lost` stands for the means that the host has taken out, by the size of their rounding."""
    batch, dtype = kernel.shape[:-2], working_dtype(kernel.dtype)
    kernel, given = as_batch((_taken_as_hermitian(kernel.astype(dtype)), weights), batch)
    weights = RowSource(kernel, given).guarded(options.ddof).weights
    if weights is None:
        weights = jnp.ones(kernel.shape[:2], real_dtype(dtype))
    else:
        kernel = jnp.where((weights[:, None] != 0) & (weights[..., None] != 0), kernel, 0)

    is_valid = ~_is_asymmetric_kernel(lax.stop_gradient(kernel))
    means = _column_means(kernel, weights)
    has_failed = _are_distances(kernel, means, weights)
    if options.center:
        kernel = _less_means(kernel, means, weights)
        # The rounding of a mean is the same along its whole column, so it would add up.
        kernel = _less_means(kernel, _column_means(kernel, weights), weights)
    roots = root(weights)[:, None]
    matrix = kernel if given is None else kernel * roots * roots.mT
    found = pairs_of(hermitian_source(matrix), hints, options)
    trace = diagonal(matrix).sum(-1)
    sizes = abs(means) if lost is None else abs(means) + abs(as_batch(lost, batch))
    is_noise, hides_a_variance = noise_of_kernel(found.values, trace, sizes, weights)
    values = jnp.where(is_noise, 0, found.values)

    lengths = root(values)[..., None]
    scores = found.vectors * lengths
    if given is not None:  # dividing by the root of a small weight would magnify the errors
        scores = matmul(divide(found.vectors * roots, lengths), kernel.mT) * jnp.sign(roots)
        scores = batch_last.to_first(orient(batch_last.from_first(scores)))
    count = weights.sum(-1)
    divisor = jnp.where(count > options.ddof, count - options.ddof, jnp.nan)
    model = KernelPCAResult(
        scores=scores.mT,
        explained_variance=values / divisor[:, None],
        explained_variance_ratio=divide(values, jnp.maximum(trace, 0)[:, None]),
        coefficients=divide(scores * weights[:, None], values[..., None]).conj(),
        kernel_mean=jnp.where(weights == 0, jnp.nan, means * options.center),
        total_variance=trace / divisor,
        n_samples=count,
        info=found.info,
        ddof=options.ddof,
        centered=options.center,
    )
    is_valid &= jnp.isfinite(model.explained_variance).all(-1)
    return from_batch(voided(flagged(model, has_failed | hides_a_variance), is_valid), batch)


@np.errstate(all="ignore")
def _checked_means(kernel: np.ndarray, weights: np.ndarray, center: bool) -> np.ndarray | None:
    """Check a host kernel. Its column means, if 32 bits would lose its variance beside them."""
    if _is_asymmetric_kernel(kernel.astype(exact_dtype(kernel.dtype), copy=False)).any():
        raise ValueError(
            "kernel is not symmetric. Pass the kernel of the training rows with themselves. If it "
            "is symmetric but for errors, pass (kernel + kernel.conj().mT) / 2."
        )
    means = _column_means(kernel, weights)
    if _are_distances(kernel, means, weights).any():
        raise ValueError(
            "kernel has a zero diagonal and positive entries, as distances have. For classical "
            "scaling, pass -0.5 * distances**2. For any other such matrix, use eigenpairs."
        )
    overall = _column_means(means[..., None], weights).real
    variance = _column_means(kernel.diagonal(0, -2, -1)[..., None], weights).real - overall
    is_far = (abs(overall) > _FAR * abs(variance)).any()
    return means if is_far and center and loses_digits(kernel.dtype) else None
