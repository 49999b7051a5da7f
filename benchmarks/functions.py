"""`matrix_function` beside the same by `jnp.linalg.eigh`."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxpca
from benchmarks.timing import race, seconds


def by_eigh(f: Callable[[jax.Array], jax.Array], a: jax.Array) -> jax.Array:
    with jax.default_matmul_precision("highest"):
        values, columns = jnp.linalg.eigh(a)
        return columns * f(values)[..., None, :] @ columns.mT


def _root(function: Callable[..., jax.Array], a: jax.Array, cotangent: jax.Array) -> jax.Array:
    return function(jnp.sqrt, a)


def _root_and_gradient(function: Callable[..., jax.Array], a: jax.Array, cotangent: Any) -> Any:
    root, pull_back = jax.vjp(functools.partial(function, jnp.sqrt), a)
    return root, *pull_back(cotangent)


def _exact(a: np.ndarray, cotangent: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The root, and its gradient from the Sylvester equation, in float64."""
    values, v = np.linalg.eigh(a.astype(float))
    roots = np.sqrt(values)[..., None, :]
    turned = v.mT @ (cotangent + cotangent.mT) @ v / 2
    return v * roots @ v.mT, v @ (turned / (roots + roots.mT)) @ v.mT


def _error(found: Any, exact: tuple[np.ndarray, ...]) -> float:
    pairs = zip(jax.tree.leaves(found), exact, strict=False)
    return float(np.max([np.linalg.norm(np.asarray(a) - b) / np.linalg.norm(b) for a, b in pairs]))


def matrix_function(turns: int) -> Iterator[dict[str, Any]]:
    """Square roots of covariances, alone and with their gradients."""
    random = np.random.default_rng(0)
    for *batch, d in (256,), (1000, 8):
        rows = random.standard_normal((*batch, 2 * d, d), "f4")
        host = rows.mT @ rows / (2 * d), random.standard_normal((*batch, d, d), "f4")
        arrays, exact = jax.device_put(host), _exact(*host)
        for name, work in ("sqrt", _root), ("sqrt and its gradient", _root_and_gradient):
            calls = {
                f.__name__: functools.partial(jax.jit(functools.partial(work, f)), *arrays)
                for f in (jaxpca.matrix_function, by_eigh)
            }
            first = seconds(calls["matrix_function"])
            ms = race(calls, turns)
            yield {
                "matrices": "×".join(f"{side:,}" for side in (*batch, d, d)),
                "work": name,
                "ms": ms["matrix_function"],
                "eigh ms": ms["by_eigh"],
                "ours / eigh": ms["matrix_function"] / ms["by_eigh"],
                "first call s": first,
                "error": _error(calls["matrix_function"](), exact),
                "eigh's error": _error(calls["by_eigh"](), exact),
            }
