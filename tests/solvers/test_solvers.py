"""One suite for every eigensolver, on whatever it says that it supports."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxpca._base import batch_last
from jaxpca._data.problem import Start
from jaxpca._solvers.jacobi import Jacobi
from jaxpca._solvers.lanczos import Lanczos
from jaxpca._solvers.solver import Dense, Eigh, Factored, Svd
from jaxpca._solvers.tridiagonal import Tridiagonal
from tests.reference import normal, wide_dtype

SOLVERS = [Eigh(), Jacobi(35), Tridiagonal(), Lanczos(6, 12, 1, 200), Svd()]
SOLVERS += [Tridiagonal(by_library=True), Svd(by_qr=True)]
SOLVERS += [Lanczos(6, 12, 1, 200, "largest"), Lanczos(2, 6, 3, 200, "magnitude")]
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
    """The leading values and vectors, with the elements first, and whether each converged."""
    start = Start(None, jnp.zeros(1, jnp.uint32), None)
    operator = Factored(factors) if isinstance(solver, Svd) else Dense(matrices)
    run = jax.jit(lambda operator: solver(batch_last.from_first(operator), count, start))
    return map(wide_dtype, batch_last.to_first(run(operator)[:3]))


# It is not sampled, because in a whole fit the fallback would hide a solver that is broken.
@pytest.mark.parametrize(("solver", "size", "dtype"), CASES)
def test_the_largest_eigenpairs(solver, size, dtype):
    count, index = min(size, 3), np.arange(size)
    spectra = [1 / (1 + index), 0.5**index, np.linspace(1, 0.5, size)]
    wanted = getattr(solver, "wanted", None)
    if wanted == "magnitude":
        spectra += [(-0.8) ** index, -(0.8**index)]
    elif wanted != "variances" and not isinstance(solver, Svd):
        spectra += [np.linspace(0.5, -1, size), -1 + 0.8**index / 2]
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
