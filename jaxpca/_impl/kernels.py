"""Centring kernels, and solving them."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpca._base import batch_last
from jaxpca._base.batches import as_batch, from_batch
from jaxpca._base.floats import epsilon, exact_dtype, loses_digits, real_dtype, working_dtype
from jaxpca._base.host import on_host
from jaxpca._base.noise import is_asymmetric, noise_level
from jaxpca._base.numerics import adjoint, diagonal, divide, hermitian_part, matmul, root
from jaxpca._base.program import leading_axes, program_split_by
from jaxpca._base.results import KernelPCAResult
from jaxpca._data.dense import RowSource
from jaxpca._engine.finish import orient
from jaxpca._engine.problem import Options
from jaxpca._impl.fitting import voided
from jaxpca._impl.given import hermitian_source, pairs_of
from jaxpca._impl.options import Hints
from jaxpca._input.device import upload

_FAR = 16  # a kernel is mostly offset if its mean is this many times the variance of its features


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


def _is_lopsided(kernel: Any) -> Any:
    """Whether each kernel visibly differs from its adjoint, in its product with one vector."""
    probe: Any = np.random.default_rng(0).uniform(-1, 1, (1, kernel.shape[-1]))
    probe = probe.astype(kernel.dtype)
    left, right = matmul(probe, kernel), adjoint(matmul(kernel, probe.T))
    return is_asymmetric(abs(left - right).max((-2, -1)), abs(left).max((-2, -1)), 0)


def _positive_part(values: Array, trace: Array, means: Array, weights: Array) -> Array:
    """With 0 for the eigenvalues that are negative, or are the rounding of the entries."""
    entry_size = (abs(means) * weights).sum(-1)
    rounding = 4 * epsilon(values.dtype) * entry_size / jnp.sqrt((weights != 0).sum(-1))
    noise = noise_level(values.dtype) * jnp.maximum(values[:, 0], -trace) + rounding
    return jnp.where(values <= lax.stop_gradient(noise)[:, None], 0, values)


@program_split_by(lambda kernel, *_: leading_axes(kernel, kernel.ndim - 2))
def _solve(
    kernel: Array, weights: Array | None, hints: Hints, *, options: Options
) -> KernelPCAResult:
    batch, dtype = kernel.shape[:-2], working_dtype(kernel.dtype)
    kernel, given = as_batch((_taken_as_hermitian(kernel.astype(dtype)), weights), batch)
    weights = RowSource(kernel, given).guarded(options.ddof).weights
    if weights is None:
        weights = jnp.ones(kernel.shape[:2], real_dtype(dtype))
    else:
        kernel = jnp.where((weights[:, None] != 0) & (weights[..., None] != 0), kernel, 0)

    is_valid, means = ~_is_lopsided(lax.stop_gradient(kernel)), _column_means(kernel, weights)
    if options.center:
        kernel = _less_means(kernel, means, weights)
        # The rounding of a mean is the same along its whole column, so it would add up.
        kernel = _less_means(kernel, _column_means(kernel, weights), weights)
    roots = root(weights)[:, None]
    matrix = kernel if given is None else kernel * roots * roots.mT
    found = pairs_of(hermitian_source(matrix), hints, options)
    trace = diagonal(matrix).sum(-1)
    values = _positive_part(found.values, trace, means, weights)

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
    return from_batch(voided(model, is_valid), batch)


def _far_means(kernel: np.ndarray, weights: np.ndarray) -> np.ndarray | None:
    """The column means of a host kernel, if 32 bits would lose its variance beside them."""
    means = _column_means(kernel, weights)
    overall = _column_means(means[..., None], weights).real
    variance = _column_means(kernel.diagonal(0, -2, -1)[..., None], weights).real - overall
    return means if (abs(overall) > _FAR * abs(variance)).any() else None


@np.errstate(all="ignore")
def _require_hermitian(kernel: np.ndarray) -> None:
    if _is_lopsided(kernel.astype(exact_dtype(kernel.dtype), copy=False)).any():
        raise ValueError(
            "kernel is not symmetric. Pass the kernel of the training rows with themselves. If it "
            "is symmetric but for errors, pass (kernel + kernel.conj().mT) / 2."
        )


def fit_matrix(kernel: Any, weights: Any, hints: Hints, options: Options) -> KernelPCAResult:
    """`fit_kernel` without its checks. A host kernel has zeros in the rows that do not count."""
    if not on_host(kernel):
        return _solve(kernel, weights, hints, options=options)
    if not isinstance(weights, Array):
        _require_hermitian(kernel)
    means = None
    if options.center and loses_digits(kernel.dtype) and not isinstance(weights, Array):
        shares = np.ones(kernel.shape[:-1]) if weights is None else weights.astype(float)
        means = _far_means(kernel, shares)
    if means is None:
        return _solve(upload("kernel", kernel), weights, hints, options=options)
    centred = upload("kernel", _less_means(kernel, means, shares))
    model = _solve(centred, weights, hints, options=options)
    exact: Any = np.where(shares == 0, np.nan, means)
    return dataclasses.replace(model, kernel_mean=exact)
