"""Tracing, lowering and compiling, beside the same for plain `eigh(cov)`."""

import functools
import gc
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

import jaxpca
from benchmarks.fits import fitter, gradient
from benchmarks.peers import plain_jax
from benchmarks.workloads import Workload, make_data, sized

WORKLOADS = [
    Workload("fit", (150, 4), 2),
    Workload("fit", (1_000, 32), 4),
    Workload("fit", (1_797, 64), 10),
    Workload("fit", (5_000, 784), 50),
    Workload("fit_batch", (2_000, 64, 8), 4),
    Workload("grad of fit", (256, 32), 4),
]
LARGE = "skinny", "tall", "images", "square", "wide", "normals", "batch8"


def memory_maps() -> int:
    """How many this process holds. Linux allows 65,530 by default, and other systems say 0."""
    maps = Path("/proc/self/maps")
    return maps.read_bytes().count(b"\n") if maps.exists() else 0


def compile_cost(function: Callable[..., Any], *arguments: Any) -> tuple[float, int, int]:
    """Seconds from empty caches to a program, its fusions, and the memory maps that it holds."""
    jax.clear_caches()
    gc.collect()
    maps, start = memory_maps(), time.perf_counter()
    program = jax.jit(function).lower(*arguments).compile()
    elapsed = time.perf_counter() - start
    return elapsed, program.as_text().count(" fusion("), memory_maps() - maps


def first_call(turns: int) -> Iterator[dict[str, Any]]:
    """For a device array of tidy data, with JAX already started and no compilation cache."""
    jax.config.update("jax_enable_compilation_cache", False)
    for workload in *WORKLOADS, *map(sized, LARGE):
        x, ours = make_data(workload.shape), fitter(workload)
        plain = functools.partial(plain_jax, k=workload.k)
        if workload.name.startswith("grad"):
            ours, plain = gradient(ours), gradient(plain)
        samples = [(*compile_cost(ours, x), compile_cost(plain, x)[0]) for _ in range(turns)]
        own, fusions, maps, base = map(statistics.median_low, zip(*samples, strict=True))
        yield {
            "call": workload.name,
            "shape, k": workload.label,
            "s": own,
            "plain JAX s": base,
            "ratio": own / base,
            "fusions": fusions,
            "memory maps": maps,
        }


def first_use(turns: int) -> Iterator[dict[str, Any]]:
    """The same for the functions around a fit, on 150×4 rows or their covariance, with k = 2."""
    jax.config.update("jax_enable_compilation_cache", False)
    x = make_data((150, 4))
    model, cov = jaxpca.fit(x, 2), jaxpca.covariance(x)
    moments = jaxpca.update_moments(jaxpca.init_moments(4), x)
    calls: dict[str, tuple] = {
        "eigenpairs": (lambda a: jaxpca.eigenpairs(a, 2), cov),
        "fit_covariance": (lambda a: jaxpca.fit_covariance(a, 2), cov),
        "whitening_matrix of moments": (jaxpca.whitening_matrix, moments),
        "truncate": (lambda model: jaxpca.truncate(model, 1), model),
        "summary": (jaxpca.summary, model),
        "hotelling_t2": (jaxpca.hotelling_t2, model, x),
        "q_residual": (jaxpca.q_residual, model, x),
        "noise_variance": (jaxpca.noise_variance, model, x),
        "log_likelihood": (jaxpca.log_likelihood, model, x, cov[0, 0]),
    }
    plain = functools.partial(plain_jax, k=2)
    for name, call in calls.items():
        samples = [(compile_cost(*call)[0], compile_cost(plain, x)[0]) for _ in range(turns)]
        own, base = map(statistics.median_low, zip(*samples, strict=True))
        yield {"call": name, "s": own, "plain JAX s": base, "ratio": own / base}
