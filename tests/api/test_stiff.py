"""Stiff and graded matrices, and operators as people write them, against float64.

`JAXPCA_SEEDS` sets the number of seeds.
"""

import functools
import gc
import os
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax.experimental.sparse import BCOO
from scipy import sparse
from scipy.sparse.csgraph import laplacian
from scipy.sparse.linalg import LinearOperator, aslinearoperator

import jaxpca
from jaxpca._base.platforms import force_platform
from tests.reference import (
    assert_eigenpairs,
    assert_relative,
    compilations,
    f32,
    normal,
    with_eigenvalues,
)

SEEDS = int(os.environ.get("JAXPCA_SEEDS", 12))
K = 3


def path(d):
    return laplacian(sparse.eye_array(d, k=1) + sparse.eye_array(d, k=-1)).tocsr()


def stiff_matrix(rng, d):
    """Positive definite, with entries of float32 and its rows in a random order."""
    span, kind = rng.uniform(2, 10), rng.integers(4)
    if kind == 0:  # a rod or a beam with some places held by a penalty
        a = path(d).toarray()
        a = a @ a if rng.random() < 0.3 else a
        held = rng.choice(d, 2, replace=False)
        a[held, held] += 10**span
    elif kind == 1:  # a network of springs of very different strengths, each node tied down
        springs = np.triu(rng.random((d, d)) < 3 / d, 1) * 10 ** rng.uniform(0, span / 2, (d, d))
        a = laplacian(springs + springs.T) + np.diag(rng.uniform(0.1, 1, d))
    else:  # a covariance in mixed units, which are spread out or in two clusters
        sizes = 10 ** (span / 2 * (rng.random(d) if kind == 2 else rng.integers(2, size=d)))
        a = np.cov(rng.normal(size=(2 * d, d)) * sizes, rowvar=False)
    order = rng.permutation(d)
    return f32(a[order][:, order])


def exact_smallest(a):
    """By a Jacobi SVD of the Cholesky factor, which is accurate in any units. Also `|v|ᵀ|A||v|`."""
    a = a.astype(float)
    singular, _, columns, scaling, *_ = scipy.linalg.lapack.dgejsv(np.linalg.cholesky(a).T, joba=0)
    v = abs(columns.T[::-1][:K])
    return (singular[::-1][:K] * scaling[0] / scaling[1]) ** 2, (v @ abs(a) * v).sum(1)


smallest = functools.partial(jaxpca.eigenpairs, k=K, which="smallest")
compiled = jax.jit(smallest)
WAYS = {
    "NumPy": lambda a: smallest(a.astype(float)),
    "SciPy": lambda a: smallest(sparse.csr_array(a)),
    "jit": compiled,
    "batch": lambda a: compiled(np.stack([np.eye(len(a), dtype="f4"), a] * 20))[39],
    "BCOO": lambda a: compiled(BCOO.fromdense(a, nse=a.size)),
}


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("way", "d"),
    [("NumPy", 60), ("SciPy", 120), ("jit", 60), ("jit", 300), ("batch", 4), ("batch", 9)],
)
def test_stiff_matrices_are_right(way, d):
    for seed in range(SEEDS):
        a = stiff_matrix(np.random.default_rng([seed, d]), d)
        found, (values, mixed) = WAYS[way](a), exact_smallest(a)
        assert found.info.converged, seed
        assert (abs(found.values - values) <= 1e-5 * mixed).all(), seed
        if way in ("NumPy", "SciPy"):  # which keep the digits of float64
            assert (abs(found.values - values) <= 1e-6 * values + 1e-15 * a.max()).all(), seed


@pytest.mark.parametrize(("way", "platform"), [("BCOO", "cpu"), ("jit", "tpu")])
def test_stiff_matrices_are_right_or_flagged(way, platform):
    """An iteration on the device has no inverse to turn to, and a TPU has no float64."""
    with force_platform(platform):
        assert WAYS[way](f32(path(60).toarray() + np.eye(60))).info.converged
        for seed in range(SEEDS):
            a = stiff_matrix(np.random.default_rng([seed, 60]), 60)
            found, (values, mixed) = WAYS[way](a), exact_smallest(a)
            is_right = (abs(found.values - values) <= 1e-5 * mixed).all()
            assert is_right or not found.info.converged, seed


@pytest.mark.parametrize("penalty", [1e10, 1e20, 1e30])
def test_a_rod_with_penalised_ends(penalty):
    rod = path(200).tolil()
    rod[0, 0] = rod[-1, -1] = penalty
    exact = 2 - 2 * np.cos(np.pi * np.arange(1, K + 1) / 199)
    found = smallest(rod)
    assert found.info.converged
    np.testing.assert_allclose(found.values, exact, rtol=1e-6)
    for found in smallest(rod.toarray()), compiled(f32(rod.toarray())):
        assert found.info.converged or penalty > 1e10
        assert not found.info.converged or abs(found.values - exact).max() < 4e-5


def test_the_derivative_of_a_value_that_needs_64_bits():
    a = stiff_matrix(np.random.default_rng(1), 12)
    a[0, 0] = 1e9
    gradient = jax.jit(jax.grad(lambda a: smallest(a).values[0]))(a)
    vector = np.linalg.eigh(a.astype(float))[1][:, 0]
    assert_relative(gradient, np.outer(vector, vector), 1e-4)


@pytest.mark.parametrize("hold", [np.float64, jnp.float32, sparse.csr_array])
def test_a_vector_that_mixes_no_entry_has_the_value_0(hold):
    constant_column = np.cov(normal((20, 3)) * [1, 0, 2], rowvar=False)
    for a in constant_column, np.eye(3, k=1) + np.eye(3, k=-1):
        found = jaxpca.eigenpairs(hold(a), 3, which="magnitude")
        assert found.info.converged and found.values[2] == 0


def meshes():
    """Laplacians and stiffness matrices, with their smallest eigenvalues."""

    def of_path(d):
        return 2 - 2 * np.cos(np.pi * np.arange(6) / d)

    yield path(3000).astype("f4"), of_path(3000)
    yield sparse.kronsum(path(60), path(60)), np.sort(np.add.outer(*[of_path(60)] * 2), None)
    yield path(500) @ path(500), of_path(500) ** 2  # a beam, far from Gershgorin's bound
    yield path(2000) - 5 * sparse.eye_array(2000), of_path(2000) - 5
    yield sparse.block_diag([path(100)] * 5), np.repeat(of_path(100), 5)
    phases = sparse.diags_array(np.exp(1j * np.arange(1000)))
    yield phases @ path(1000) @ phases.conj(), of_path(1000)


def test_the_smallest_values_of_meshes_converge_with_no_compiling():
    with compilations() as events:
        for a, exact in meshes():
            found = jax.device_get(jaxpca.eigenpairs(a, 6, which="smallest"))
            assert found.info.converged and found.info.steps < 500
            np.testing.assert_allclose(found.values, exact[:6], rtol=1e-6, atol=1e-14)
            np.testing.assert_allclose(found.vectors @ found.vectors.conj().T, np.eye(6), atol=1e-5)
            assert abs(found.vectors @ a.T - found.values[:, None] * found.vectors).max() < 1e-6
    assert not events


def test_a_random_graph_is_not_factorised(monkeypatch):
    monkeypatch.delattr("scipy.sparse.linalg.splu")
    edges = sparse.random_array((1500, 1500), density=0.004, rng=0)
    a = laplacian(edges + edges.T)
    assert_eigenpairs(smallest(a), a.toarray(), "smallest", by_entries=True)


def as_people_write_it(rng, a):
    """With some of: no dtype or a wrong one, a reused buffer, an overwritten vector, a column."""
    buffer, (reuses, overwrites, is_column) = np.empty(len(a), a.dtype), rng.random(3) < 0.5

    class Operator(LinearOperator):
        def _matvec(self, v):
            buffer[:] = a @ v
            v *= not overwrites
            image = buffer if reuses else buffer.copy()
            return image[:, None] if is_column else image

    return Operator([None, a.dtype, float][rng.integers(3)], a.shape)


def test_operators_as_people_write_them():
    for seed in range(2 * SEEDS):
        rng = np.random.default_rng(seed)
        d, k = rng.choice([5, 90, 200]), rng.integers(1, 6)
        spectrum = rng.normal(size=d) * 0.9 ** (np.arange(d) * rng.integers(2))
        spectrum[: rng.integers(4)] = rng.choice([-4, 0, 4])
        a = with_eigenvalues(spectrum, rng.choice(["f4", "f8", "c8", "c16"]), seed)
        which = rng.choice(["largest", "smallest", "magnitude"])
        with compilations() as events:
            found = jaxpca.eigenpairs(as_people_write_it(rng, a), k, which=which)
        assert not events
        assert_eigenpairs(found, a, which)


def test_a_faulty_scipy_operator_has_not_converged():
    for d in 8, 120:
        a = with_eigenvalues(np.linspace(1, 0.1, d) ** 8)
        for faulty in a + np.triu(a) / 10, np.triu(a), np.where(np.eye(d), np.nan, a):
            found = jaxpca.eigenpairs(aslinearoperator(faulty), 2)
            assert not found.info.converged and found.info.steps < 100


def test_scipy_objects_are_constants_under_jit_and_take_a_start():
    a = with_eigenvalues(np.linspace(1, 0.1, 120) ** 8)
    operator = aslinearoperator(a)
    cold = jax.jit(lambda: jaxpca.eigenpairs(operator, 2, tol=1e-6, key=np.uint32([0, 1])))()
    assert_eigenpairs(cold, a)
    warm = jaxpca.eigenpairs(operator, 2, init=-cold.vectors, solver="topk")
    np.testing.assert_allclose(warm.vectors, -cold.vectors, atol=1e-4)
    assert warm.info.steps < cold.info.steps
    assert not jaxpca.eigenpairs(sparse.csr_array(a), 2, max_steps=1).info.converged
    with pytest.raises(TypeError, match="traced"):
        jax.jit(lambda tol: jaxpca.eigenpairs(operator, 2, tol=tol))(1e-3)


@pytest.mark.sampled
@pytest.mark.parametrize(("bits", "error"), [(7, 2e-2), (10, 3e-3)], ids=["bfloat16", "TF32"])
@pytest.mark.parametrize("d", [20, 120])
def test_a_function_converges_to_the_precision_of_its_products(bits, error, d):
    rounded = functools.partial(jax.lax.reduce_precision, exponent_bits=8, mantissa_bits=bits)
    top = jax.jit(lambda a: jaxpca.eigenpairs(lambda v: rounded(a) @ rounded(v), K, like=a[0]))
    for seed in range(SEEDS):
        spectrum = 0.7 ** np.arange(d) * np.r_[1, 1, 1, np.sign(normal(d - 3, seed=seed))]
        found = top(with_eigenvalues(spectrum, seed=seed))
        assert found.info.converged, seed
        np.testing.assert_allclose(found.values, spectrum[:K], atol=error)


def test_no_array_that_a_function_closes_over_is_kept():
    diagonal = jnp.arange(100.0)
    jax.block_until_ready(
        jaxpca.eigenpairs(functools.partial(jnp.multiply, diagonal), 2, like=diagonal)
    )
    watched = weakref.ref(diagonal)
    del diagonal
    gc.collect()
    assert watched() is None


def test_a_matrix_that_is_not_symmetric():
    walk = np.random.default_rng(0).random((50, 50)) ** 4 + 3 * np.eye(50)
    noisy = (walk + walk.T) / 2 + walk / 1000
    calls = jaxpca.eigenpairs, jaxpca.fit_covariance
    for call, a in (
        *zip(calls, (walk, [noisy, walk]), strict=True),
        (calls[0], sparse.csr_array(walk)),
    ):
        with pytest.raises(ValueError, match=r"not symmetric.*conj\(\).mT\) / 2"):
            call(a, 2)
    for call in calls:
        assert call(jnp.asarray([noisy, walk]), 2).info.converged.tolist() == [True, False]
    for a, is_near in (noisy, True), (walk, False):
        assert jaxpca.eigenpairs(BCOO.fromdense(a), 2).info.converged == is_near


def test_a_sparse_matrix_is_never_made_dense_unasked():
    with pytest.raises(TypeError, match="needs k"):
        jaxpca.eigenpairs(path(10))
    with pytest.raises(ValueError, match="dense.*GB.*Lower k"):
        jaxpca.eigenpairs(path(10**6), 2, solver="eigh")


def test_a_function_that_is_not_linear_has_not_converged():
    a = jnp.asarray(with_eigenvalues(np.linspace(1, 0.1, 100) ** 8))
    found = jax.vmap(lambda b: jaxpca.eigenpairs(lambda v: a @ v + b, 2, like=a[0]))
    assert found(jnp.array([0, 0.1])).info.converged.tolist() == [True, False]


@pytest.mark.parametrize("d", [20, 100], ids=["formed", "iterated"])
def test_a_slight_nonlinearity_is_not_taken_for_rounding(d):
    a = jnp.asarray(with_eigenvalues(np.linspace(1, 0.1, d) ** 8))

    @functools.partial(jax.jit, static_argnums=1)
    def top(shares, tol=None):
        def times(v):
            return a @ v + shares @ jnp.stack([jnp.ones(d), abs(v), v**2, v**3])

        return jaxpca.eigenpairs(times, 2, like=a[0], tol=tol)

    assert_eigenpairs(top(np.zeros(4, "f4")), np.asarray(a))
    for shares in np.kron([[1e-4], [1e-3], [1e-2]], np.eye(4)):
        assert not top(f32(shares)).info.converged, shares
    assert top(f32([1e-5, 0, 0, 0]), 1e-2).info.converged
