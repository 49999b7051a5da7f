"""One suite for every eigensolver, on whatever it says that it supports."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxpca._base import lanes
from jaxpca._kernels.eigen.graded import Graded, Svd
from jaxpca._kernels.eigen.jacobi import Jacobi
from jaxpca._kernels.eigen.lanczos import Lanczos
from jaxpca._kernels.eigen.library import Eigh
from jaxpca._kernels.eigen.solver import Operator, Start
from jaxpca._kernels.eigen.tridiagonal import Tridiagonal
from tests.reference import normal, wide_dtype

SOLVERS = [Eigh(), Jacobi(35, "cpu"), Tridiagonal(), Lanczos(6, 12, 1, 200), Graded(), Svd()]
SOLVERS += [Tridiagonal(by_library=True), Svd(polished=True, by_qr=True)]
CASES = [
    pytest.param(solver, size, dtype, id=f"{solver}-{size}-{dtype}")
    for solver in SOLVERS
    for size, dtype in (
        (1, "float32"),
        (3, "complex64"),
        (7, "float32"),
        (35, "float32"),
        (20, "complex64"),
    )
    if solver.supports(size, np.dtype(dtype))
]


def solve(solver, matrices, factors, count):
    """The leading values and vectors, with the members first, and whether each converged."""
    start = Start(None, jnp.zeros(1, jnp.uint32), None)
    factors = factors if isinstance(solver, Svd) else None
    run = jax.jit(lambda *forms: solver(Operator(*lanes.to_lanes(forms)), count, start))
    values, vectors, converged = map(wide_dtype, lanes.from_lanes(run(matrices, factors)[:3]))
    if solver.relative:
        order = np.argsort(-values)[:, :count]
        values = np.take_along_axis(values, order, 1)
        vectors = np.take_along_axis(vectors, order[..., None], 1)
    return values, vectors, converged


@pytest.mark.parametrize(("solver", "size", "dtype"), CASES)
def test_the_largest_eigenpairs(solver, size, dtype):
    count, index = min(size, 3), np.arange(size)
    spectra = [1 / (1 + index), 0.5**index, np.linspace(1, 0.5, size)]
    spectra += [np.linspace(0.5, -1, size), -1 + 0.8**index / 2] * solver.indefinite
    spectra = np.array(spectra)
    turns = np.linalg.qr(wide_dtype(normal((len(spectra), size, size), dtype)))[0]
    matrices = (turns.mT.conj() * spectra[:, None] @ turns).astype(dtype)
    factors = (np.sqrt(abs(spectra))[..., None] * turns).astype(dtype)
    values, vectors, converged = solve(solver, matrices, factors, count)
    assert converged.all()
    np.testing.assert_allclose(values, spectra[:, :count], atol=1e-5)
    np.testing.assert_allclose(vectors @ matrices, values[..., None] * vectors, atol=2e-5)
    assert abs(vectors @ vectors.mT.conj() - np.eye(count)).max() < 1e-5


@pytest.mark.parametrize("solver", [solver for solver in SOLVERS if solver.relative], ids=str)
def test_relative_accuracy_over_twenty_orders_of_magnitude(solver):
    units = np.random.default_rng(0).permutation(np.logspace(0, -10, 12))
    factors = normal((5, 40, 12), float) * units / 7
    exact = np.linalg.svd(factors[..., np.argsort(-units)], compute_uv=False) ** 2
    values, _, converged = solve(solver, np.float32(factors.mT @ factors), np.float32(factors), 12)
    assert converged.all()
    np.testing.assert_allclose(values, exact, rtol=1e-3)
