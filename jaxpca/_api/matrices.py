"""The centred data, its covariance, and functions of matrices that stay smooth through ties."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxpca._api.model import truncate
from jaxpca._autodiff.eigenpairs import leading_pairs, working_covariance
from jaxpca._autodiff.scatter import scatter_of
from jaxpca._autodiff.spectral import Jet, function_of, jet
from jaxpca._autodiff.ties import unless_tied
from jaxpca._base.batches import as_batch, from_batch
from jaxpca._base.control import cond
from jaxpca._base.directions import is_lopsided
from jaxpca._base.floats import power_of_two, real_dtype, working_dtype
from jaxpca._base.host import on_host
from jaxpca._base.noise import is_negative, noise_level
from jaxpca._base.numerics import hermitian_part, inverse_root, matmul, root
from jaxpca._base.program import leading_axes, program, program_split_by
from jaxpca._base.results import Moments, PCAResult
from jaxpca._data.dense import RowSource
from jaxpca._data.matrices import covariance_source, hermitian_source
from jaxpca._data.plain import deviations
from jaxpca._data.problem import Hints, Options, Source
from jaxpca._engine.run import decompose
from jaxpca._input import arguments as check
from jaxpca._input.device import checked_rows, upload
from jaxpca._input.matrices import as_matrices
from jaxpca._input.moments import as_data
from jaxpca._input.options import as_hints, as_options
from jaxpca._input.table import as_data_set
from jaxpca._model.fitting import pose, pose_batch
from jaxpca._solvers.solver import eigh


def center(x: Any, /, *, weights: Any = None) -> Array:
    """Subtract the mean of each column, accurately however far it is from zero.

    Parameters
    ----------
    x : (n, d) array
    weights : (n,) array, optional
        As for `fit`. A row of weight 0 is returned as zeros.

    Returns
    -------
    (n, d) array

    Examples
    --------
    >>> jaxpca.center([[1.0, 10.0], [3.0, 30.0]]).tolist()
    [[-1.0, -10.0], [1.0, 10.0]]
    """
    return _centred_rows(checked_rows(as_data_set(x, weights, 0), center=True))


def covariance(x: Any, /, *, center: bool = True, weights: Any = None, ddof: float = 1) -> Array:
    """The covariance of the columns, as `np.cov(x, rowvar=False)`. A large JAX array is not copied.

    Parameters
    ----------
    x : (n, d) array or Moments
    center, weights, ddof
        As for `fit`. Pass `ddof=0` if the weights are not counts.

    Returns
    -------
    (d, d) array

    Examples
    --------
    >>> jaxpca.covariance([[1.0, 10.0], [3.0, 30.0]]).tolist()
    [[2.0, 20.0], [20.0, 200.0]]
    """
    ddof, center = check.static_number("ddof", ddof), check.flag("center", center)
    return _form_covariance(as_data(x, weights, ddof, center)[0], center=center, ddof=ddof)


def projector(
    x: Any,
    /,
    n_components: int,
    *,
    solver: str = "auto",
    center: bool = True,
    scale: Any = False,
    weights: Any = None,
    ddof: float = 1,
    init: Any = None,
    key: Array | None = None,
    tol: float | Array | None = None,
    max_steps: int | None = None,
) -> Array:
    """The orthogonal projector onto the principal subspace.

    Its derivative stays accurate through exact and near ties among the kept components.

    Parameters
    ----------
    x : (n, d) array or Moments
    n_components, solver, center, scale, weights, ddof, init, key, tol, max_steps
        As for `fit`.

    Returns
    -------
    (d, d) array
        It is all NaN if `fit` would report `info.converged` false.

    Examples
    --------
    >>> round(float(jnp.trace(jaxpca.projector(x, 2))), 3)
    2.0
    """
    options = as_options(solver, center, scale, ddof, max_steps)
    data, shape, names = as_data(x, weights, options.ddof, options.center, options.scale)
    hints, options = as_hints(shape, n_components, options, init, key, tol, scale, names)
    return _form_projector(data, hints, options=options)


def whitening_matrix(
    x: Any,
    /,
    *,
    n_components: int | None = None,
    ridge: float | Array = 0.0,
    solver: str = "auto",
    center: bool = True,
    scale: Any = False,
    weights: Any = None,
    ddof: float = 1,
) -> Array:
    """The ZCA whitening matrix `W = (C + ridge·I)^(-1/2)`. `center(x) @ W.T` is white.

    Its derivative by data stays accurate through exact and near ties, as when the data is white.

    Parameters
    ----------
    x : (n, d) array, Moments or PCAResult
        A model, or a batch of them, stands for the covariance that its components span. Its own
        scaling applies, and its derivative is NaN if two of its variances are tied. Moments that
        have seen no rows stand for a covariance of 0, if the `ridge` is positive.
    n_components : int, optional
        Whiten only so many leading components. `W` is 0 outside them.
    ridge : float
        It is added to every variance. With 0, directions of no variance map to zero.
    solver, center, scale, weights, ddof
        As for `fit`. With a `scale`, `C` is the covariance of the scaled columns, and `W` applies
        to those.

    Returns
    -------
    (d, d) array
        It is all NaN if `fit` would report `info.converged` false.

    Examples
    --------
    >>> white = jaxpca.center(x) @ jaxpca.whitening_matrix(x)
    >>> np.allclose(jaxpca.covariance(white), np.eye(4), atol=1e-2)
    True
    """
    options = as_options(solver, center, scale, ddof, None)
    ridge = check.number("ridge", 0.0 if ridge is None else ridge)
    if isinstance(x, PCAResult):
        if weights is not None or scale is not False or options != Options():
            raise TypeError(
                "A model is fitted already, so its only options are ridge and n_components."
            )
        if n_components is not None:
            x = truncate(x, n_components)
        pairs, fills = (x.components, x.explained_variance), n_components is None
        return _whitening_of_model(*pairs, x.info.converged, ridge, fills=fills)
    data, (_, d), names = as_data(x, weights, options.ddof, options.center, options.scale)
    hints, options = as_hints((d, d), d, options, None, None, None, scale, names)
    k = check.component_count(n_components, d)
    return _form_whitening_matrix(data, ridge, hints, k=k, options=options)


def matrix_function(f: Callable[[Array], Array], a: Any, /) -> Array:
    """`V f(Λ) Vᴴ` for Hermitian matrices `a = V Λ Vᴴ`, such as a square root or a logarithm.

    Its derivatives stay accurate through exact and near ties, also by what `f` closes over.

    Parameters
    ----------
    f : function
        It gets the eigenvalues `(..., d)`, and must act on each alone, as `jnp.sqrt` does. Those
        that are only rounding are 0. Terms at which it has no finite slope have no derivative.
    a : (..., d, d) array
        It is symmetrised. A JAX array gives NaN if it holds bad values or is far from Hermitian.

    Examples
    --------
    >>> jaxpca.matrix_function(jnp.sqrt, [[4.0, 0.0], [0.0, 0.0]]).tolist()
    [[2.0, 0.0], [0.0, 0.0]]
    """
    if not callable(f):
        raise TypeError(f"f must be a function, such as jnp.sqrt, got {type(f).__name__}.")
    a = as_matrices("a", a)[0]
    a = upload("a", a) if on_host(a) else a
    # `f` runs between two programs, so a new function compiles neither of them again.
    values, vectors = _spectrum(a)
    return _function_of(a, values, vectors, jet(f, values))


@program_split_by(lambda rows: leading_axes(rows.x, 2))
def _centred_rows(rows: RowSource) -> Array:
    data = deviations(rows.guarded(0), center=True)
    return jnp.where(jnp.isfinite(data.offset).all(), data.counted, jnp.nan)


@program
def _form_covariance(data: RowSource | Moments, *, center: bool, ddof: float) -> Array:
    if isinstance(data, Moments):
        matrix, unit, _, count = covariance_source(data, center, ddof)
    else:
        found = from_batch(scatter_of(as_batch(data.guarded(ddof)), center))
        count, unit = found.n_samples, found.unit
        matrix = found.matrix * (count / (count - ddof))
    matrix = hermitian_part(matrix.conj() * unit[:, None] * unit)
    return jnp.where((count > ddof) & jnp.isfinite(matrix).all(), matrix, jnp.nan)


def _source(data: RowSource | Moments, options: Options) -> Source:
    if isinstance(data, Moments):
        return covariance_source(data, options.center, options.ddof)
    return data


@program
def _form_projector(data: RowSource | Moments, hints: Hints, *, options: Options) -> Array:
    problem = pose(_source(data, options), hints, options)
    answer = from_batch(leading_pairs(problem, options, rotates=False))
    # There is no `info` here to say that a solver ran out of steps.
    components = jnp.where(answer.info.converged, answer.components, jnp.nan)
    return matmul(components.T, components.conj())


@program
def _form_whitening_matrix(
    data: RowSource | Moments, ridge: Array, hints: Hints, *, k: int, options: Options
) -> Array:
    if isinstance(data, RowSource) and (missing := options.k - len(data.x)) > 0:
        # All d directions are needed, and rows of weight 0 make room for them.
        weights = jnp.ones(len(data.x), bool) if data.weights is None else data.weights
        data = RowSource(jnp.pad(data.x, ((0, missing), (0, 0))), jnp.pad(weights, (0, missing)))
    if isinstance(data, Moments):
        # Empty moments hold zeros. With enough rows, those are a covariance.
        is_empty = (data.count == 0) & (ridge > 0)
        count = jnp.where(is_empty, 2 * options.ddof + 1, data.count)
        data = dataclasses.replace(data, count=count)
    problem = pose(_source(data, options), hints, options)
    ridge = jnp.asarray(ridge, real_dtype(problem.source.dtype))
    ridge = jnp.where(ridge >= 0, ridge, jnp.nan)
    answer = from_batch(decompose(lax.stop_gradient(problem), options))
    unit = jnp.maximum(answer.unit, jnp.where(ridge > 0, power_of_two(root(ridge)), 0))
    ratio, ridge = (answer.unit / unit) ** 2, ridge / unit / unit

    identity = jnp.eye(options.k, dtype=problem.source.dtype)
    formed = working_covariance(from_batch(problem), answer, options)[0].times(identity)
    values = answer.variances * ratio + lax.stop_gradient(ridge)
    inverse_roots = jet(lambda v: (jnp.arange(len(v)) < k) * inverse_root(v), values)
    matrix = function_of(
        formed * ratio + ridge * identity, values, answer.components, inverse_roots
    )
    return jnp.where(answer.info.converged, hermitian_part(matrix).conj() / unit, jnp.nan)


@program_split_by(lambda components, *_: leading_axes(components, components.ndim - 2))
def _whitening_of_model(
    components: Array, variances: Array, converged: Array, ridge: Array, *, fills: bool
) -> Array:
    (k, d), ridge = components.shape[-2:], jnp.asarray(ridge, variances.dtype)
    along = inverse_root(unless_tied(variances) + ridge)
    matrix = matmul(components.mT * along[..., None, :], components.conj())
    if fills and k < d:
        others = jnp.eye(d, dtype=matrix.dtype) - matmul(components.mT, components.conj())
        matrix += others * inverse_root(ridge)
    return jnp.where(converged[..., None, None] & (ridge >= 0), hermitian_part(matrix), jnp.nan)


@program_split_by(lambda a: leading_axes(a, a.ndim - 2))
def _spectrum(a: Array) -> tuple[Array, Array]:
    """Constant eigenpairs with `V A = Λ V`, in which values that are only rounding are 0."""
    given = lax.stop_gradient(a).astype(working_dtype(a.dtype))
    a, d, level = hermitian_part(given), a.shape[-1], noise_level(given.dtype)

    def judged(solved: Array, vectors: Array) -> tuple[Array, Array, Array]:
        """A Rayleigh quotient errs only by ε of the `sizes` of the entries that it mixes."""
        values = (matmul(vectors, a) * vectors.conj()).real.sum(-1)
        sizes = (matmul(abs(vectors), abs(a)) * abs(vectors)).sum(-1)
        is_noise = abs(values) <= level / 4 * sizes + 2 * abs(values - solved)
        is_noise |= (values < 0) & ~is_negative(values, solved[..., :1])
        return jnp.where(is_noise, 0, values), vectors, abs(values - solved) <= 2 * level * sizes

    def by_the_engine() -> tuple[Array, Array, Array]:
        problem = pose_batch(hermitian_source(a.conj()), Hints())
        answer = from_batch(decompose(problem, Options(d, by_entries=True)), a.shape[:-2])
        unit = answer.unit[..., None]
        return judged(answer.variances * unit * unit, answer.components)

    # For one matrix the library is quicker, but in mixed units it loses the small values.
    quick = judged(*eigh(a.conj(), d))
    values, vectors, _ = cond(jnp.array(a.ndim > 2 or ~quick[2].all()), by_the_engine, quick)
    return values, jnp.where(is_lopsided(given)[..., None, None], jnp.nan, vectors)


@program_split_by(lambda a, *_: leading_axes(a, a.ndim - 2))
def _function_of(a: Array, values: Array, vectors: Array, jet: Jet) -> Array:
    return function_of(hermitian_part(a.astype(vectors.dtype)), values, vectors, jet)
