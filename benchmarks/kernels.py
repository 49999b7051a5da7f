"""`fit_kernel` beside each solver of scikit-learn's `KernelPCA`, on a Gaussian kernel."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import jaxpca
from benchmarks.timing import race, seconds

N, D, K = 4000, 20, 10


def kernels(turns: int) -> Iterator[dict[str, Any]]:
    from sklearn.decomposition import KernelPCA
    from sklearn.metrics.pairwise import rbf_kernel

    def by_sklearn(kernel: np.ndarray, solver: str) -> np.ndarray:
        model = KernelPCA(K, kernel="precomputed", eigen_solver=solver, random_state=0)
        return model.fit(kernel).eigenvalues_ / (N - 1)

    def by_jaxpca(kernel: Any) -> jax.Array:
        return jaxpca.fit_kernel(kernel, K).explained_variance

    x = np.random.default_rng(0).normal(size=(N, D)) / np.sqrt(1 + np.arange(D))
    wide = rbf_kernel(x, gamma=0.25)
    host, exact = wide.astype(np.float32), by_sklearn(wide, "arpack")
    calls = {
        "jaxpca, JAX array": functools.partial(jax.jit(by_jaxpca), jax.device_put(host)),
        "jaxpca, NumPy array": functools.partial(by_jaxpca, host),
    }
    first = seconds(calls["jaxpca, JAX array"])
    for solver in "arpack", "randomized", "dense":
        calls[f"KernelPCA, {solver}"] = functools.partial(by_sklearn, host, solver)
    ms = race(calls, turns)
    for name, call in calls.items():
        error, is_ours = float(abs(call() - exact).max() / exact[0]), name.startswith("jaxpca")
        yield {
            "solver": name,
            "ms": ms[name],
            "first call s": first if name == "jaxpca, JAX array" else None,
            "error": error,
            "promise": "BROKEN" if is_ours and error > 1e-5 else "kept",
        }
