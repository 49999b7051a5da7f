"""Mergeable means and covariances, for data that comes in pieces."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
from jax import Array
from jax.typing import DTypeLike

from jaxpca._base.batches import as_batch
from jaxpca._base.floats import (
    working_dtype,
)
from jaxpca._base.printing import is_concrete
from jaxpca._base.results import Moments, PCAResult
from jaxpca._impl.moments import (
    bare,
    combine,
    in_order_of,
    merged,
    no_moments,
    require_moments,
    solve_moments,
)
from jaxpca._impl.options import as_hints, as_options
from jaxpca._input import arguments as check
from jaxpca._input import placement
from jaxpca._input.names import joined, named, names_of


def init_moments(n_features: int, /, *, dtype: DTypeLike | None = None) -> Moments:
    """Make the moments of no rows, to which `update_moments` adds.

    Parameters
    ----------
    n_features : int
        The number of columns, `d`. The moments hold two d×d arrays.
    dtype : dtype, optional
        The dtype of the moments. The default is JAX's default float.

    Examples
    --------
    >>> jaxpca.init_moments(3)
    Moments(count=0, mean=[0, 0, 0])
    """
    d = check.integer("n_features", n_features, 1)
    dtype = working_dtype(float if dtype is None else dtype)
    placement.require_room_for_moments(d, dtype)
    return no_moments(d, dtype)


def merge_moments(a: Moments, b: Moments, /) -> Moments:
    """The moments of two sets of rows together.

    Parameters
    ----------
    a, b : Moments
        They must have the same `d` features.

    Examples
    --------
    >>> a, b = (jaxpca.update_moments(jaxpca.init_moments(4), part) for part in (x[:9], x[9:]))
    >>> float(jaxpca.merge_moments(a, b).count)
    150.0
    """
    require_moments(a)
    require_moments(b)
    if a.mean.shape != b.mean.shape:
        raise ValueError(f"Cannot merge moments of {len(a.mean)} and {len(b.mean)} features.")
    both = merged(bare(a), bare(in_order_of(b, names_of(a))))
    # A traced merge keeps the structure of `a`, so that a `scan` can carry it.
    both = dataclasses.replace(both, _is_far=a._is_far or (b._is_far and is_concrete(both.mean)))
    return named(both, joined(names_of(a), names_of(b)))


def psum_moments(moments: Moments, axis_name: Hashable, /) -> Moments:
    """Merge the moments of all devices or elements along a named axis.

    Parameters
    ----------
    moments : Moments
    axis_name : name or tuple of names
        An axis of `jax.shard_map` or `jax.vmap`, as for `jax.lax.psum`.

    Returns
    -------
    Moments
        They are the same everywhere along the axis.

    Examples
    --------
    >>> def pooled(part):
    ...     return jaxpca.psum_moments(jaxpca.update_moments(jaxpca.init_moments(4), part), "parts")
    >>> jax.vmap(pooled, axis_name="parts")(x.reshape(3, 50, 4)).count.tolist()
    [150.0, 150.0, 150.0]
    """
    require_moments(moments)
    pooled = combine(as_batch(moments), axis_name)
    return jax.tree.unflatten(jax.tree.structure(moments), jax.tree.leaves(pooled))


def fit_moments(
    moments: Moments,
    /,
    n_components: int | None = None,
    *,
    solver: str = "auto",
    center: bool = True,
    scale: Any = False,
    ddof: float = 1,
    init: Any = None,
    key: Array | None = None,
    tol: float | Array | None = None,
    max_steps: int | None = None,
) -> PCAResult:
    """The model that `fit` would give for all the rows in `moments`.

    Parameters
    ----------
    moments : Moments
    n_components : int, optional
        The default is all `d`.
    solver, center, scale, ddof, init, key, tol, max_steps
        As for `fit`. Pass `ddof=0` if the weights are not counts, as after a decay.

    Returns
    -------
    PCAResult
        It is NaN, with `info.converged` false, if the count is not above `ddof`.

    Examples
    --------
    >>> moments = jaxpca.update_moments(jaxpca.init_moments(4), x)
    >>> round(float(jaxpca.fit_moments(moments, 2).explained_variance[0]), 3)
    4.228
    """
    require_moments(moments)
    options, d = as_options(solver, center, scale, ddof, max_steps), len(moments.mean)
    names = names_of(moments)
    hints, options = as_hints((d, d), n_components, options, init, key, tol, scale, names)
    return named(solve_moments(moments, hints, options), names)
