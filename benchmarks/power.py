"""`power_step` beside the same step by hand."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxpca
from benchmarks.timing import race, seconds

N, D, K = 2048, 1024, 32


def by_hand(directions: jax.Array, x: jax.Array, center: bool) -> jax.Array:
    y = x - x.mean(0) if center else x
    with jax.default_matmul_precision("highest"):
        return jnp.linalg.qr(y.T @ (y @ directions.T))[0].T


def power(turns: int) -> Iterator[dict[str, Any]]:
    random = np.random.default_rng(0)
    arrays = jax.device_put([random.standard_normal(shape, "f4") for shape in ((K, D), (N, D))])
    for center in True, False:
        steps = {"ours": jaxpca.power_step, "by hand": by_hand}
        jitted = {name: jax.jit(functools.partial(f, center=center)) for name, f in steps.items()}
        calls = {name: functools.partial(step, *arrays) for name, step in jitted.items()}
        first = seconds(calls["ours"])
        ms = race(calls, turns)
        yield {
            "data": f"{N:,}×{D:,}, k = {K}",
            "center": str(center),
            "ms": ms["ours"],
            "by hand ms": ms["by hand"],
            "ratio": ms["by hand"] / ms["ours"],
            "first call s": first,
            "difference": float(abs(abs(calls["ours"]()) - abs(calls["by hand"]())).max()),
        }
