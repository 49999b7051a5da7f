"""From a source to a result, inside a compiled program."""

import dataclasses
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpca._autodiff.eigenpairs import leading_pairs
from jaxpca._base import batch_last
from jaxpca._base.batches import as_batch, from_batch
from jaxpca._base.directions import seed_of
from jaxpca._base.floats import cast, real_dtype
from jaxpca._base.numerics import root
from jaxpca._base.results import Eigenpairs, KernelPCAResult, PCAResult
from jaxpca._base.signs import orient, pointing_like, usable
from jaxpca._data.problem import Decomposition, Hints, Options, Problem, Source, Start

T = TypeVar("T", PCAResult, KernelPCAResult)
U = TypeVar("U", PCAResult, KernelPCAResult, Eigenpairs)


def pose(source: Source, hints: Hints, options: Options, batch: tuple[int, ...] = ()) -> Problem:
    """The batch of problems for a source with leading axes `batch`."""
    return pose_batch(as_batch(source.guarded(options.ddof), batch), hints)


def pose_batch(source: Source, hints: Hints) -> Problem:
    (init, key, tol, scale, step_size), real = hints, real_dtype(source.dtype)
    if init is not None:
        init = usable(jnp.atleast_2d(cast("init", init, source.dtype)))
        init = as_batch(init, init.shape[:-2])
    tol, step_size = jax.tree.map(lambda a: jnp.full(1, a, real), (tol, step_size))
    if scale is not None:
        scale = as_batch(scale.astype(real), scale.shape[:-1])
        scale = jnp.where(((scale > 0) & (scale < jnp.inf)).all(-1, keepdims=True), scale, jnp.nan)
    return Problem(source, Start(init, seed_of(key)[None], tol, step_size), scale)


def final_components(answer: Decomposition, problem: Problem) -> Array:
    components = answer.components
    if jnp.iscomplexobj(components):
        # Already oriented. Repeating it in plain JAX gives the phase its derivative.
        components = batch_last.to_first(orient(batch_last.from_first(components)))
    init = problem.start.init
    return components if init is None else pointing_like(components, init)


def as_result(answer: Decomposition, problem: Problem, options: Options) -> PCAResult:
    unit, count = answer.unit[:, None], answer.n_samples
    divisor = jnp.where(count == 0, 1, count - options.ddof)
    scale = jnp.ones_like(answer.mean.real) if answer.scale is None else answer.scale
    scale = scale if problem.scale is None else scale * problem.scale
    return PCAResult(
        components=final_components(answer, problem),
        explained_variance=answer.variances * unit * unit,
        explained_variance_ratio=answer.shares,
        singular_values=root(answer.variances) * (root(divisor)[:, None] * unit),
        mean=answer.mean,
        scale=jnp.where(scale == 0, 1, scale),
        total_variance=answer.total * answer.unit * answer.unit,
        n_samples=count,
        info=answer.info,
        ddof=options.ddof,
        centered=options.center,
    )


def voided(models: T, is_valid: Array) -> T:
    """With NaN in the invalid elements, which keep their counts and have not converged."""

    def or_nothing(a: Array) -> Array:
        nothing = np.array(np.nan if a.dtype.kind in "fc" else 0, a.dtype)
        return jnp.where(is_valid.reshape(-1, *[1] * (a.ndim - 1)), a, nothing)

    return dataclasses.replace(jax.tree.map(or_nothing, models), n_samples=models.n_samples)


def flagged(result: U, has_failed: Array) -> U:
    """With `info.converged` false in these elements."""
    info = dataclasses.replace(result.info, converged=result.info.converged & ~has_failed)
    return dataclasses.replace(result, info=info)


def fit_source(
    source: Source, hints: Hints, options: Options, batch: tuple[int, ...] = ()
) -> PCAResult:
    problem = pose(source, hints, options, batch)
    return from_batch(as_result(leading_pairs(problem, options), problem, options), batch)


def pairs_of(source: Source, hints: Hints, options: Options, sign: int = 1) -> Eigenpairs:
    """For a batch of matrices `a`, given a source of `sign * a`."""
    problem = pose_batch(source, hints)
    answer = leading_pairs(problem, options)
    values = sign * answer.variances * answer.unit[:, None] * answer.unit[:, None]
    return Eigenpairs(values=values, vectors=final_components(answer, problem), info=answer.info)
