"""`eigenpairs` beside `jnp.linalg.eigh`, on random indefinite matrices."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxpca
from benchmarks.timing import race, seconds

# Elements, size, dtype, and the pairs that are wanted.
WORKLOADS = [
    (200_000, 3, np.float32, 3, "largest"),
    (20_000, 8, np.float32, 8, "largest"),
    (4_096, 20, np.complex64, 1, "smallest"),
]


def _error(found: jaxpca.Eigenpairs, a: np.ndarray, which: str) -> tuple[float, float]:
    """The worst value and residual, over the largest `|λ|` of their matrix."""
    a, values, vectors = a.astype(complex), np.asarray(found.values), np.asarray(found.vectors)
    exact = np.linalg.eigvalsh(a)[:, :: -1 if which == "largest" else 1]
    top = abs(exact).max(1, keepdims=True)
    residuals = np.linalg.norm(vectors @ a.mT - values[..., None] * vectors, axis=2)
    return (abs(values - exact[:, : values.shape[1]]) / top).max(), (residuals / top).max()


def eigenpairs(turns: int) -> Iterator[dict[str, Any]]:
    for elements, d, dtype, k, which in WORKLOADS:
        real, imaginary = np.random.default_rng(0).normal(size=(2, elements, d, d))
        host = real + 1j * imaginary if np.dtype(dtype).kind == "c" else real
        host = (host + host.mT.conj()).astype(dtype)
        a = jax.device_put(host)
        ours = functools.partial(jax.jit(functools.partial(jaxpca.eigenpairs, k=k, which=which)), a)
        first = seconds(ours)
        ms = race({"ours": ours, "eigh": functools.partial(jax.jit(jnp.linalg.eigh), a)}, turns)
        error, residual = map(float, _error(ours(), host, which))
        kept = error <= 1e-5 and residual <= 2e-5 and ours().info.converged.all()
        yield {
            "matrices": f"{elements:,} of {d}×{d} {host.dtype}, {k} {which}",
            "ms": ms["ours"],
            "eigh ms": ms["eigh"],
            "ratio": ms["eigh"] / ms["ours"],
            "first call s": first,
            "error": error,
            "residual": residual,
            "promise": "kept" if kept else "BROKEN",
        }
