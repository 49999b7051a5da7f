"""The hardware, the versions, and the two ceilings that no fit can beat."""

import contextlib
import datetime
import importlib.metadata
import os
import platform
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.timing import race
from benchmarks.workloads import on_cpu

_PACKAGES = "jax jaxlib numpy scipy scikit-learn torch pcax pymanopt cupy-cuda12x cupy-cuda13x"


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _ceilings() -> dict[str, float]:
    """The rates of a large float32 product and of reading a large array."""
    side, length = (2048, 2**26) if on_cpu() else (8192, 2**30)
    key = jax.random.key(0, impl="rbg")
    a, b = (jax.random.uniform(key, shape, jnp.float32) for shape in ((side, side), (length,)))
    product, read = jax.jit(lambda a: jnp.matmul(a, a, precision="highest")), jax.jit(jnp.sum)
    ms = race({"product": lambda: product(a), "read": lambda: read(b)}, 5)
    return {"gflops": 2 * side**3 / ms["product"] / 1e6, "gbytes": b.nbytes / ms["read"] / 1e6}


def describe_machine() -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {
        "date": datetime.date.today().isoformat(),
        "backend": jax.default_backend(),
        "device": jax.devices()[0].device_kind,
        "processor": _processor(),
        "cores": os.cpu_count(),
        **_ceilings(),
        "versions": versions,
    }
