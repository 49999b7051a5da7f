"""`eigenpairs` of functions, sparse matrices and SciPy's operators, against NumPy in float64."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.sparse import BCOO
from jax.flatten_util import ravel_pytree
from scipy import sparse
from scipy.sparse.linalg import LinearOperator

import jaxpca
from tests.engine.test_eigenpairs import by_numpy, hard_matrices, loss_of
from tests.reference import (
    angles,
    assert_eigenpairs,
    assert_relative,
    central,
    compilations,
    normal,
    precision_for,
    with_eigenvalues,
)

D, K = 120, 6
LINE = np.linspace(1, 0.1, D)


def as_function(a, k=K, **options):
    return jaxpca.eigenpairs(lambda v: a @ v, k, like=a[0], **options)


def with_ties(dtype):
    """Eigenvalues that repeat more often than a block of the iteration has vectors."""
    tops = [[2] * 5, [3, 2, 2, 2, 1.5], [2] * 9, [2, 2, 2, -2.1, -2.1, -2.1], [1.01] * 5]
    tops += [2 + 1e-6 * np.arange(5), 2 + 1e-4 * np.arange(5), [2, 2, 2, 1.9, 1.9, 1.9]]
    spectra = np.array([np.r_[top, LINE[len(top) :] - 0.5 * (top[0] > 1.5)] for top in tops])
    diagonal = np.diag(spectra[0]).astype(dtype)
    return np.concatenate([with_eigenvalues([*spectra, *-spectra], dtype), [diagonal]])


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("which", "dtype"),
    [("largest", "float32"), ("smallest", "complex128"), ("magnitude", "float32")],
)
def test_hard_spectra(which, dtype):
    a = np.concatenate([hard_matrices(D, dtype), with_ties(dtype)])
    a = a / 2 + a.mT.conj() / 2
    with precision_for(dtype):
        found = jax.jit(jax.vmap(functools.partial(as_function, which=which)))(a)
        for index in range(len(a)):
            assert_eigenpairs(found[index], a[index], which)


def test_what_is_not_a_hermitian_operator_has_not_converged():
    a = with_eigenvalues(LINE**8)
    faulty = np.stack([a, a + np.triu(a) / 10, np.triu(a), a, a])
    faulty[3, 5, 5], faulty[4, 0, 1] = np.nan, np.inf
    for size in D, 8:  # the small one is formed
        found = jax.vmap(functools.partial(as_function, k=2))(faulty[:, :size, :size])
        assert found.info.converged.tolist() == [True, False, False, False, False]
        assert np.isnan(found.values[3:]).all() and found.info.steps.max() < 20
        assert_eigenpairs(found[0], a[:size, :size])


def network():
    params = {"w": normal((6, 10)) / 2, "b": np.zeros(10, "f4"), "out": (normal((10, 2)), 0.5)}
    return jax.tree.map(jnp.asarray, params), normal((40, 6), seed=1)


def loss(params, x):
    logits = jnp.tanh(x @ params["w"] + params["b"]) @ params["out"][0] * params["out"][1]
    return -jax.nn.log_softmax(logits)[:, 0].mean()


def hessian_pairs(params, x, k, **options):
    def times(v):
        return jax.jvp(lambda p: jax.grad(loss)(p, x), (params,), (v,))[1]

    return jaxpca.eigenpairs(times, k, like=params, **options)


def dense_hessian(params, x):
    flat, unravel = ravel_pytree(params)
    return np.asarray(jax.jit(jax.hessian(lambda flat: loss(unravel(flat), x)))(flat))


def flattened(found):
    return dataclasses.replace(found, vectors=jax.vmap(lambda v: ravel_pytree(v)[0])(found.vectors))


def test_a_hessian_of_pytrees_is_compiled_once_and_never_stale():
    params, x = network()
    found = hessian_pairs(params, x, 3)
    assert jax.tree.map(jnp.shape, found.vectors) == jax.tree.map(lambda a: (3, *a.shape), params)
    assert_eigenpairs(flattened(found), dense_hessian(params, x))

    params, x = jax.tree.map(lambda a: 2 * a, (params, x))
    with compilations() as events:
        moved = hessian_pairs(params, x, 3)
    assert not events
    assert_eigenpairs(flattened(moved), dense_hessian(params, x))

    backwards = jax.tree.map(jnp.negative, moved.vectors)
    warm = hessian_pairs(params, x, 3, init=backwards, solver="topk")
    np.testing.assert_allclose(flattened(warm).vectors, -flattened(moved).vectors, atol=1e-3)


def test_one_function_follows_what_it_closes_over():
    def times(v):
        return size * jax.jit(lambda v: inner * v)(v)

    for size, inner in (1.0, np.arange(3.0)), (2.0, np.arange(3.0)), (2.0, np.arange(1.0, 4)):
        assert jaxpca.eigenpairs(times, 1, like=np.zeros(3)).values[0] == size * inner[-1]


def test_a_warm_start_hides_no_larger_value():
    a = jnp.asarray(with_eigenvalues(np.r_[1.02, LINE[:-1] ** 4]))
    wrong = by_numpy(np.asarray(a, float), 3, "largest")[1][1:]
    found = as_function(a, 2, init=wrong, solver="topk")
    np.testing.assert_allclose(found.values, [1.02, 1], rtol=1e-5)


def test_the_gradient_of_sharpness(x64):
    params, x = jax.tree.map(lambda a: jnp.asarray(a, float), network())
    flat, unravel = ravel_pytree(params)
    direction = normal(flat.shape, float, 2)
    gradient = jax.jit(jax.grad(lambda p: hessian_pairs(p, x, 1).values[0]))(params)
    slope = central(
        lambda t: np.linalg.eigvalsh(dense_hessian(unravel(flat + t * direction), x))[-1]
    )
    assert_relative(ravel_pytree(gradient)[0] @ direction, slope, 1e-6)


def test_derivatives_of_vectors_to_second_order(x64):
    d, which = 48, "magnitude"
    target, direction = normal((2, d), complex, 1), normal((d, d), complex, 2) / d
    direction = direction + direction.T.conj()

    def objective(t, a):
        found = as_function(a + t * direction, 2, which=which)
        return loss_of((found.values, found.vectors), target)

    both = jax.jit(jax.value_and_grad(jax.grad(objective)))
    for spectrum in np.r_[2, -1.5, np.linspace(1, -1, d - 2)], np.r_[-2, -1, np.zeros(d - 2)]:
        a = with_eigenvalues(spectrum, complex)

        def exact(t, a=a):
            return loss_of(by_numpy(a + t * direction, 2, which), target)

        first, second = both(0.0, a)
        assert_relative(first, central(exact), 1e-6)
        assert_relative(second, (exact(1e-4) - 2 * exact(0) + exact(-1e-4)) / 1e-8, 1e-4, 1e-5)


def test_products_in_bfloat16_converge_to_their_own_precision():
    a = jnp.asarray(with_eigenvalues(LINE**16), jnp.bfloat16)
    found = as_function(a, 2)
    assert found.info.converged and found.vectors.dtype == np.float32
    np.testing.assert_allclose(found.values, LINE[:2] ** 16, atol=1e-2)


@pytest.mark.sampled
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_sharded_vectors_stay_sharded(kind):
    mesh = jax.make_mesh((2, 2), ("rows", "columns"), (getattr(jax.sharding.AxisType, kind),) * 2)
    specs = {"a": jax.P("rows", "columns"), "b": jax.P(None, "columns"), "c": jax.P()}
    sizes = {"a": (64, 128), "b": (65, 128), "c": (3,)}
    host = {name: abs(normal(sizes[name], seed=ord(name))) ** 3 for name in specs}
    params = {
        name: jax.device_put(host[name], jax.NamedSharding(mesh, specs[name])) for name in specs
    }

    def top(params):
        def times(v):
            split = {"in_specs": (specs, specs), "out_specs": specs}
            multiply = functools.partial(jax.tree.map, jnp.multiply)
            return jax.shard_map(multiply, mesh=mesh, **split)(params, v)

        return jaxpca.eigenpairs(times, 4, like=params)

    compiled = jax.jit(top).lower(params).compile()
    flat = ravel_pytree(host)[0]
    for found in compiled(params), top(params):
        np.testing.assert_allclose(found.values, -np.sort(-flat)[:4], rtol=1e-5)
        for name, spec in specs.items():
            wanted = jax.NamedSharding(mesh, jax.P(None, *spec))
            assert found.vectors[name].sharding.is_equivalent_to(wanted, 1 + len(sizes[name]))
    # One device alone would hold 60 whole vectors.
    assert compiled.memory_analysis().temp_size_in_bytes < 30 * flat.nbytes


def test_memory_is_a_small_multiple_of_k_vectors():
    diagonal = jax.ShapeDtypeStruct((10**6,), np.float32)
    top = jax.jit(lambda d: jaxpca.eigenpairs(lambda v: d * v, 10, like=d))
    assert top.lower(diagonal).compile().memory_analysis().temp_size_in_bytes < 120 * 4e6


def test_sparse_matrices():
    a = sparse.random_array((D, D), density=0.05, dtype=np.complex64, rng=0)
    hermitian = a + a.T.conj()
    for implementation in "auto", "xla":
        found = jaxpca.eigenpairs(hermitian, 3, which="smallest", implementation=implementation)
        assert_eigenpairs(found, hermitian.toarray(), "smallest")

    held = BCOO.from_scipy_sparse((a + a.T).real)

    def top(values):
        return jaxpca.eigenpairs(BCOO((values, held.indices), shape=held.shape), 1).values[0]

    value, gradient = jax.jit(jax.value_and_grad(top))(held.data)
    (exact,), (vector,) = by_numpy(np.asarray(held.todense(), float), 1, "largest")
    assert value == pytest.approx(exact, rel=1e-5)
    np.testing.assert_allclose(gradient, vector[held.indices].prod(1), atol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_a_scipy_operator_that_may_itself_call_jax(dtype):
    a = with_eigenvalues(LINE**8 - 0.5, dtype)
    times = (lambda v: np.asarray(jnp.dot(a, v))) if dtype == "float32" else a.dot
    with precision_for(dtype):
        found = jaxpca.eigenpairs(LinearOperator(a.shape, times, dtype=dtype), 2)
        assert_eigenpairs(found, a)
        assert angles(found.vectors, by_numpy(a, 2, "largest")[1]).max() < 1e-3


@pytest.mark.parametrize(
    ("a", "options", "error", "words"),
    [
        (jnp.negative, {"like": None}, TypeError, "like="),
        (jnp.negative, {"k": None}, TypeError, "needs k"),
        (jnp.negative, {"k": 6}, ValueError, "at most d = 5"),
        (jnp.negative, {"like": np.arange(5)}, TypeError, "floats"),
        (jnp.negative, {"like": {}}, ValueError, "no entries"),
        (jnp.negative, {"init": np.ones((3, 5))}, ValueError, "init"),
        (jnp.sum, {}, ValueError, "return what it takes"),
        (lambda v: 1j * v, {}, ValueError, "complex64"),
        (np.eye(5), {}, TypeError, "like="),
        (sparse.eye_array(5, 4), {"like": None}, ValueError, "square"),
        (sparse.csr_array(np.triu(np.ones((5, 5)))), {"like": None}, ValueError, "triangle"),
        (sparse.diags_array([1, np.nan]), {"like": None}, ValueError, "NaN in row 1"),
    ],
)
def test_bad_input(a, options, error, words):
    with pytest.raises(error, match=words):
        jaxpca.eigenpairs(a, **{"k": 2, "like": np.ones(5)} | options)
