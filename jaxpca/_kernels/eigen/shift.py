"""Any Hermitian matrix for a solver that needs a positive one: `S + σI` has the same vectors."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxpca._base import lanes
from jaxpca._base.control import repeat
from jaxpca._base.floats import real_dtype
from jaxpca._base.numerics import matmul, norms
from jaxpca._base.stacks import each_member
from jaxpca._kernels.directions import random_rows, unit_rows
from jaxpca._kernels.eigen.solver import Operator, Spectrum, Start
from jaxpca._kernels.floors import residual_level

# So many products find half of the largest |λ|, from a start that holds 1e-7 of its vector.
_PRODUCTS = 24


def _norm(matrix: Array, seed: Array) -> Array:
    """Near the largest `|λ|`, by power iteration. A bound from the entries could be √d times it."""
    start = random_rows(seed, 0, (1, len(matrix)), matrix.dtype)
    return norms(repeat(_PRODUCTS, lambda _, v: matmul(unit_rows(v), matrix), start))[0]


def shifted(
    solve: Callable[[Operator, Start], Spectrum], operator: Operator, start: Start
) -> Spectrum:
    """The shift triples the norm, so the solver is asked for a third of the residual."""
    matrix, real = operator.matrix, real_dtype(operator.matrix.dtype)
    shift = 2 * each_member(_norm, lanes.from_lanes(matrix), start.seed)
    matrix += shift * jnp.eye(len(matrix), dtype=real)[..., None]
    tol = jnp.full(1, residual_level(real)) if start.tol is None else start.tol
    found = solve(Operator(matrix), start._replace(tol=(tol / 3).astype(real)))
    return found._replace(values=found.values - shift, residual=3 * found.residual)
