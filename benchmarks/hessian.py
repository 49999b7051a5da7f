"""The top eigenpairs of a network's Hessian, beside JAX's LOBPCG and SciPy's ARPACK."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse.linalg import lobpcg_standard
from jax.flatten_util import ravel_pytree
from scipy.sparse.linalg import LinearOperator, eigsh

import jaxpca
from benchmarks.timing import race, seconds, temporary_bytes

WIDTHS, SAMPLES, K = (784, 128, 10), 1000, 10
RESIDUAL = 1e-5  # of the largest eigenvalue; each contender must reach it


def loss(params: list, x: jax.Array, labels: jax.Array) -> jax.Array:
    for weights, bias in params[:-1]:
        x = jnp.tanh(x @ weights + bias)
    logits = jax.nn.log_softmax(x @ params[-1][0] + params[-1][1])
    return -jnp.take_along_axis(logits, labels[:, None], 1).mean()


def hessian_times(params: list, data: tuple, vector: list) -> list:
    return jax.jvp(lambda p: jax.grad(loss)(p, *data), (params,), (vector,))[1]


def trained_network() -> tuple[list, tuple]:
    """On ten overlapping classes of correlated inputs, after 100 steps of gradient descent."""
    random = np.random.default_rng(0)
    labels = random.integers(WIDTHS[-1], size=SAMPLES)
    x = random.normal(size=(SAMPLES, WIDTHS[0])) + random.normal(size=(10, WIDTHS[0]))[labels] / 2
    x = 4 * x / np.sqrt(1 + np.arange(WIDTHS[0]))
    params = [
        (random.normal(size=(m, n)) / m**0.5, np.zeros(n)) for m, n in itertools.pairwise(WIDTHS)
    ]
    params, data = jax.tree.map(jnp.asarray, (params, (x, labels)))
    gradient = jax.jit(jax.grad(loss))
    for _ in range(100):
        params = jax.tree.map(lambda p, g: p - 0.1 * g, params, gradient(params, *data))
    return params, data


def flat_product(params: list, data: tuple, vector: jax.Array) -> jax.Array:
    return ravel_pytree(hessian_times(params, data, ravel_pytree(params)[1](vector)))[0]


def by_arpack(params: list, data: tuple, tol: float, count: Callable = lambda: None) -> tuple:
    start = np.random.default_rng(0).normal(size=len(ravel_pytree(params)[0]))
    start = start.astype(params[0][0].dtype)

    def times(vector: np.ndarray) -> np.ndarray:
        count()
        return np.asarray(jax.jit(flat_product)(params, data, vector))

    operator = LinearOperator(2 * start.shape, times, dtype=start.dtype)
    values, columns = eigsh(operator, K, which="LA", v0=start, tol=tol)
    return values[::-1], columns.T[::-1]


@functools.partial(jax.jit, static_argnames="steps")
def by_lobpcg(params: list, data: tuple, steps: int) -> tuple:
    start = jax.random.normal(jax.random.key(0), (len(ravel_pytree(params)[0]), K))
    times = jax.vmap(functools.partial(flat_product, params, data), 1, 1)
    values, columns, _ = lobpcg_standard(times, start, m=steps, tol=0.0)
    return values, columns.T


def by_jaxpca(params: list, data: tuple, count: Callable = lambda v: None) -> tuple:
    def times(vector: list) -> list:
        count(vector[0][1][0])
        return hessian_times(params, data, vector)

    found = jaxpca.eigenpairs(times, K, like=params)
    return found.values, jax.vmap(lambda v: ravel_pytree(v)[0])(found.vectors)


def hessian(turns: int) -> Iterator[dict[str, Any]]:
    params, data = trained_network()
    with jax.enable_x64(True):
        widened = jax.tree.map(lambda a: a.astype(float), (params, data[0]))
        widened = widened[0], (widened[1], data[1])
        exact = by_arpack(*widened, 1e-10)[0]

    def errors(found: tuple) -> tuple[float, float]:
        values, rows = (np.asarray(a, float) for a in found)
        with jax.enable_x64(True):
            images = np.array([jax.jit(flat_product)(*widened, row) for row in rows])
        residuals = np.linalg.norm(images - values[:, None] * rows, axis=1)
        return abs(values - exact).max() / exact[0], residuals.max() / exact[0]

    def cheapest(run: Callable, settings: list) -> Any:
        """The first setting with which a peer reaches the residual."""
        return next((s for s in settings if errors(run(s))[1] <= RESIDUAL), settings[-1])

    ours = jax.jit(by_jaxpca)
    first = seconds(lambda: ours(params, data))
    tol = cheapest(functools.partial(by_arpack, params, data), [1e-2, 1e-3, 1e-4, 1e-5, 1e-6])
    steps = cheapest(functools.partial(by_lobpcg, params, data), [10, 15, 20, 30, 45, 70, 100])
    calls = {
        "jaxpca": functools.partial(ours, params, data),
        "eigsh": functools.partial(by_arpack, params, data, tol),
        "lobpcg": functools.partial(by_lobpcg, params, data, steps),
    }
    ms = race(calls, turns)

    counts = {name: itertools.count() for name in calls}
    counted = functools.partial(jax.debug.callback, lambda _: next(counts["jaxpca"]))
    jax.block_until_ready(by_jaxpca(params, data, counted))
    by_arpack(params, data, tol, lambda: next(counts["eigsh"]))
    products = {name: next(count) for name, count in counts.items()}
    products["lobpcg"] = K * (1 + 4 * steps)  # it multiplies 3k vectors and then k in each step
    vector_bytes = ravel_pytree(params)[0].nbytes
    for name, call in calls.items():
        error, residual = errors(call())
        is_ours = name == "jaxpca"
        yield {
            "solver": name,
            "ms": ms[name],
            "over jaxpca": ms[name] / ms["jaxpca"],
            "products": products[name],
            "error": error,
            "residual": residual,
            "first call s": first if is_ours else None,
            "temporary vectors": (
                temporary_bytes(by_jaxpca, params, data) / vector_bytes if is_ours else None
            ),
            "promise": "BROKEN" if is_ours and max(error, residual / 2) > 1e-5 else "kept",
        }
