"""The shapes that are timed, their data, and the right answers in float64."""

import contextlib
import importlib
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

# Elements of a batch that are compared with float64, spread evenly through it.
CHECKED_ELEMENTS = 1000


class Workload(NamedTuple):
    name: str
    shape: tuple[int, ...]
    k: int

    @property
    def label(self) -> str:
        return f"{'×'.join(f'{side:,}' for side in self.shape)}, {self.k}"

    @property
    def batched(self) -> bool:
        return len(self.shape) > 2

    @property
    def wide(self) -> bool:
        return self.shape[-1] > self.shape[-2]

    @property
    def nbytes(self) -> int:
        return 4 * math.prod(self.shape)

    @property
    def flops(self) -> int:
        """Half a symmetric product, or eight products with a block of k if that is less."""
        return math.prod(self.shape) * min(*self.shape[-2:], 32 * self.k)

    def for_accelerator(self) -> "Workload":
        if self.name in ("square", "wide", "odd"):
            return self._replace(shape=tuple(4 * side for side in self.shape))
        return self._replace(shape=(10 * self.shape[0], *self.shape[1:]))


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("small", (1_000, 32), 4),
        Workload("skinny", (1_000_000, 32), 8),
        Workload("tall", (200_000, 256), 16),
        Workload("images", (60_000, 784), 50),
        Workload("square", (8_192, 2_048), 32),
        Workload("wide", (512, 32_768), 16),
        Workload("odd", (500, 30_011), 16),
        Workload("normals", (200_000, 16, 3), 3),
        Workload("batch8", (20_000, 64, 8), 4),
        Workload("batch16", (4_096, 128, 16), 4),
        Workload("batch64", (256, 512, 64), 8),
    )
}


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def sized(name: str) -> Workload:
    """A workload at the size for the device that JAX has."""
    return WORKLOADS[name] if on_cpu() else WORKLOADS[name].for_accelerator()


def make_data(shape: tuple[int, ...], seed: int = 0) -> jax.Array:
    """float32 with variances 1/i along random axes, plus 0.5. Wide data gets up to 4n axes."""
    n, d = shape[-2:]
    rank = min(d, 4 * n)

    @jax.jit
    def generate(key: jax.Array) -> jax.Array:
        first, second = jax.random.split(key)
        axes = jnp.linalg.qr(jax.random.normal(first, (d, rank), jnp.float32))[0]
        scores = jax.random.normal(second, (math.prod(shape[:-1]), rank), jnp.float32)
        spread = jnp.arange(1, rank + 1, dtype=jnp.float32) ** -0.5
        return ((scores * spread) @ axes.T + 0.5).reshape(shape)

    return generate(jax.random.key(seed, impl="rbg")).block_until_ready()


def checked_elements(a: Any, batched: bool) -> np.ndarray:
    return np.asarray(a)[:: max(1, len(a) // CHECKED_ELEMENTS)] if batched else np.asarray(a)


class Truth:
    """The covariance of the data in float64, by NumPy or, on a GPU, by CuPy if it is there."""

    def __init__(self, host: np.ndarray, k: int) -> None:
        self.batched, self.xp = host.ndim > 2, np
        if not on_cpu():
            with contextlib.suppress(ImportError):
                self.xp = importlib.import_module("cupy")
        y = self.xp.asarray(checked_elements(host, self.batched)).astype(float)
        y -= y.mean(-2, keepdims=True)
        y /= math.sqrt(y.shape[-2] - 1)
        self.y, yt = y, y.swapaxes(-1, -2)
        square = y @ yt if y.shape[-1] > y.shape[-2] else yt @ y
        self.variances = self._host(self.xp.linalg.eigvalsh(square))[..., ::-1][..., :k]

    def _host(self, a: Any) -> np.ndarray:
        return a if self.xp is np else a.get()

    def error(self, variances: Any) -> float:
        """The largest error of a variance, relative to itself."""
        return float(abs(checked_elements(variances, self.batched) / self.variances - 1).max())

    def promise(self, model: Any) -> dict[str, Any]:
        figures = self.figures(model.components, model.explained_variance)
        return figures | {"kept": figures["kept"] and bool(np.all(model.info.converged))}

    def figures(self, components: Any, variances: Any) -> dict[str, Any]:
        """The three figures of the accuracy promise, and whether it is kept."""
        values = checked_elements(variances, self.batched).astype(float)
        v = checked_elements(components, self.batched).astype(float)
        products = self._host((self.xp.asarray(v) @ self.y.swapaxes(-1, -2)) @ self.y)
        top = self.variances[..., :1]
        variance = (abs(values - self.variances) / top).max()
        orthonormality = abs(v @ v.mT - np.eye(v.shape[-2])).max()
        residual = (np.linalg.norm(products - values[..., None] * v, axis=-1) / top).max()
        kept = variance <= 1e-5 and orthonormality <= 1e-5 and residual <= 2e-5
        return {
            "variance": float(variance),
            "orthonormality": float(orthonormality),
            "residual": float(residual),
            "kept": bool(kept),
        }
