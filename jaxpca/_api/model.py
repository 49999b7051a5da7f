"""What models say without data: which components to keep, their table, and how two compare."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpca._base import linalg
from jaxpca._base.control import repeat
from jaxpca._base.directions import are_independent, outside
from jaxpca._base.floats import cast, near_one, working_dtype
from jaxpca._base.noise import noise_level
from jaxpca._base.numerics import adjoint, matmul, norms, root
from jaxpca._base.program import leading_axes, program_split_by
from jaxpca._base.results import PER_COMPONENT, PCAResult, Summary
from jaxpca._base.signs import pointing_like
from jaxpca._data.dense import RowSource
from jaxpca._data.problem import Hints, Options
from jaxpca._input import arguments as check
from jaxpca._input.names import in_order, named, names_of
from jaxpca._input.rowwise import require_model
from jaxpca._input.table import as_rows, require_full_rank
from jaxpca._model.fitting import fit_source


def components_for_variance(model: PCAResult, fraction: float | Array, /) -> Array:
    """The fewest leading components that explain `fraction` of the total variance.

    Parameters
    ----------
    model : PCAResult
    fraction : float
        A share of the total variance, from 0 to 1.

    Returns
    -------
    int array
        A batch gets one for each element. It is `k + 1` if the model's `k` components fall short.

    Examples
    --------
    >>> int(jaxpca.components_for_variance(jaxpca.fit(x), 0.95))
    2
    """
    require_model(model)
    if fraction is None:
        raise TypeError("fraction must be a number from 0 to 1, got None.")
    return _count_components(named(model, None), check.number("fraction", fraction, most=1))


def truncate(model: PCAResult, n_components: int, /) -> PCAResult:
    """The model with only its first components, as if no more had been fitted.

    Parameters
    ----------
    model : PCAResult
        One model or a batch. Its `info` is kept, and still describes all fitted components.
    n_components : int
        It sets shapes, so it cannot be traced.

    Examples
    --------
    >>> model = jaxpca.fit(x)
    >>> jaxpca.truncate(model, jaxpca.components_for_variance(model, 0.95)).components.shape
    (2, 4)
    """
    require_model(model)
    hint = " For a share of the variance, use components_for_variance."
    k, most = check.integer("n_components", n_components, 1, hint), model.components.shape[-2]
    if k > most:
        raise ValueError(f"n_components is {k}, but the model has only {most}. Fit more of them.")
    fields = _leading_fields(named(model, None), k=k)  # one program serves all names
    return named(dataclasses.replace(model, **fields), names_of(model))


def summary(model: PCAResult, /) -> Summary:
    """A model's standard deviations, shares of variance and loadings, which print as a table.

    Examples
    --------
    >>> jaxpca.summary(jaxpca.fit(x, 2))
                           PC1     PC2
    Standard deviation   2.056  0.4926
    Share of variance    92.5%    5.3%
    Cumulative share     92.5%   97.8%
    Loadings
      column 0           0.361   0.657
      column 1          -0.085   0.730
      column 2           0.857  -0.173
      column 3           0.358  -0.075
    """
    require_model(model)
    return _summarise(model)


def _by_element(model: PCAResult, *_: Array) -> jax.P:
    return leading_axes(model.mean, model.mean.ndim - 1)


@program_split_by(_by_element)
def _count_components(model: PCAResult, fraction: Array) -> Array:
    ratios = model.explained_variance_ratio
    # All of the variance is reached although rounding may leave the shares just short of 1.
    reached = ratios.cumsum(-1) >= fraction - noise_level(ratios.dtype)
    reached |= (model.total_variance == 0)[..., None]
    return 1 + (~reached).sum(-1, dtype=np.int32)


@program_split_by(_by_element)
def _leading_fields(model: PCAResult, *, k: int) -> dict[str, Array]:
    axis = model.mean.ndim - 1
    return {name: lax.slice_in_dim(getattr(model, name), 0, k, 1, axis) for name in PER_COMPONENT}


@program_split_by(_by_element)
def _summarise(model: PCAResult) -> Summary:
    return Summary(
        standard_deviations=root(model.explained_variance),
        shares=model.explained_variance_ratio,
        cumulative_shares=model.explained_variance_ratio.cumsum(-1),
        loadings=model.components,
        feature_names=model.feature_names,
    )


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
    a, b = _as_bases("a", a, "b", b)
    require_full_rank("a", a)
    require_full_rank("b", b)
    return _angles_between(a, b)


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
    _, reference = _as_bases("model", model, "reference", reference, within_first=True)
    fields = {name: getattr(model, name) for name in PER_COMPONENT}
    fields, converged = _in_order(fields, model.info.converged, reference)
    info = dataclasses.replace(model.info, converged=converged)
    return named(dataclasses.replace(model, **fields, info=info), names_of(model))


def _as_bases(name: str, first: Any, other: str, second: Any, within_first: bool = False) -> tuple:
    """As rows in one order of columns, whose batch axes broadcast together or to the first's."""
    a, b = as_rows(name, first), as_rows(other, second)
    pairs = zip(a.shape[-3::-1], b.shape[-3::-1], strict=False)
    do_match = all(j in (1, i) or (i == 1 and not within_first) for i, j in pairs)
    if a.shape[-1] != b.shape[-1] or not do_match or (within_first and b.ndim > a.ndim):
        raise ValueError(
            f"{name} has directions of shape {a.shape}, and {other} of shape {b.shape}. They must "
            "have the same number of columns, and batch axes that broadcast."
        )
    return a, in_order(other, b, names_of(second), names_of(first))


def _basis(given: Array, dtype: Any) -> Array:
    """Orthonormal rows with the same span, or NaN if these are not independent."""
    rows = near_one(given.astype(dtype))
    constant = lax.stop_gradient(jnp.where(jnp.isfinite(rows), rows, 0))
    columns, triangle = linalg.qr(adjoint(constant))
    inverse = linalg.lower_inverse(adjoint(triangle))
    is_basis = are_independent(constant, adjoint(columns), given.dtype).all(-1)[..., None, None]

    # Newton's iteration removes the rounding, and gives the constant factor its derivatives.
    def polish(_: Array, rows: Array) -> Array:
        return 1.5 * rows - 0.5 * matmul(matmul(rows, adjoint(rows)), rows)

    basis = repeat(3, polish, matmul(jnp.where(is_basis, inverse, jnp.nan), rows))
    # The errors of the library's long sums can pass for a direction, but not for a new one.
    errors = abs(matmul(basis, adjoint(basis)) - jnp.eye(basis.shape[-2], dtype=dtype))
    return jnp.where(errors.max((-2, -1), keepdims=True) < 0.01, basis, jnp.nan)


@program_split_by(lambda a, b: leading_axes(a, a.ndim - 2 if a.ndim >= b.ndim else 0))
def _angles_between(a: Array, b: Array) -> Array:
    """From both their cosines and their sines, as each alone loses half the digits at one end."""
    dtype = working_dtype(a.dtype, b.dtype)
    few, many = sorted((_basis(rows, dtype) for rows in (a, b)), key=lambda q: q.shape[-2])
    beyond = outside(few, many)
    parts = jnp.stack([few - beyond, outside(beyond, many)]).mT
    options = Options(k=few.shape[-2], solver="svd", center=False, ddof=0)
    found = fit_source(RowSource(parts, None), Hints(), options, batch=parts.shape[:-2])
    cosines, sines = found.singular_values
    return jnp.arctan2(sines[..., ::-1], cosines)


def _partners(overlaps: Array) -> Array:
    """Each row's column, or one past the last. The largest of the `overlaps` is paired first."""
    count, others = overlaps.shape

    def pair_up(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        overlaps, partners = state
        row, column = jnp.divmod(overlaps.argmax().astype("int32"), others)
        return overlaps.at[row].set(-1).at[:, column].set(-1), partners.at[row].set(column)

    start = jnp.nan_to_num(overlaps), jnp.full(count, others, "int32")
    return repeat(min(count, others), pair_up, start)[1]


@program_split_by(lambda fields, converged, reference: leading_axes(converged, converged.ndim))
def _in_order(
    fields: dict[str, Array], converged: Array, reference: Array
) -> tuple[dict[str, Array], Array]:
    components, batch = fields["components"], converged.shape
    reference = near_one(cast("reference", reference, components.dtype))
    reference = jnp.broadcast_to(reference, batch + reference.shape[-2:])
    cosines = matmul(components, adjoint(reference)) / norms(reference)[..., None, :]
    partners = jnp.vectorize(_partners, signature="(k,m)->(k)")(abs(lax.stop_gradient(cosines)))
    paired = jnp.take_along_axis(reference, partners[..., None], -2, mode="fill", fill_value=0)
    is_valid, order = jnp.isfinite(reference).all((-2, -1)), jnp.argsort(partners, stable=True)
    turned = jnp.where(is_valid[..., None, None], pointing_like(components, paired), jnp.nan)
    fields = {name: jnp.take_along_axis(fields[name], order, -1) for name in PER_COMPONENT[1:]}
    fields["components"] = jnp.take_along_axis(turned, order[..., None], -2)
    return fields, converged & is_valid
