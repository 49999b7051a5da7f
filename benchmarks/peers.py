"""Other ways to get the same components. Each is given the data in its own array type."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.workloads import Workload, on_cpu

# From the host data and k to a call that returns the components, as columns, and their variances.
Prepare = Callable[..., Callable[[], tuple[Any, Any]]]
# cuSOLVER's batched solver fails on more elements than about this.
_GPU_ELEMENTS = 2**15


class Peer(NamedTuple):
    name: str
    prepare: Prepare
    suits: Callable[[Workload], bool] = lambda workload: True
    tunable: bool = False  # `prepare` also takes a `width` and a number of `iterations`
    jitted: bool = False  # it can run inside a user's `jit`


def by_eigh(x: Any, k: int, eigh: Callable[[Any], Any]) -> tuple[Any, Any]:
    """`eigh` of the covariance or Gram matrix, as people write it in any array library."""
    n, d = x.shape[-2:]
    y = x - x.mean(-2)[..., None, :]
    yt = y.swapaxes(-1, -2)
    values, vectors = eigh((y @ yt if d > n else yt @ y) / (n - 1))
    values, vectors = values[..., -k:], vectors[..., -k:]
    if d > n:
        vectors = yt @ vectors / ((n - 1) * values[..., None, :]) ** 0.5
    return vectors, values


def plain_jax(x: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    with jax.default_matmul_precision("highest"):
        return by_eigh(x, k, jnp.linalg.eigh)


def _in_pieces(eigh: Callable[[Any], Any], join: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def solve(matrices: Any) -> Any:
        if on_cpu() or matrices.ndim < 3 or len(matrices) <= _GPU_ELEMENTS:
            return eigh(matrices)
        parts = [
            eigh(matrices[i : i + _GPU_ELEMENTS]) for i in range(0, len(matrices), _GPU_ELEMENTS)
        ]
        return [join(list(field)) for field in zip(*parts, strict=True)]

    return solve


def _jax(host: np.ndarray, k: int) -> Callable[[], Any]:
    x, run = jnp.array(host), jax.jit(functools.partial(plain_jax, k=k))
    return lambda: jax.block_until_ready(run(x))


def _pcax(host: np.ndarray, k: int) -> Callable[[], Any]:
    import pcax

    def fit(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        state = pcax.fit(x, k)
        return state.components.T, state.explained_variance

    x, run = jnp.array(host), jax.jit(jax.vmap(fit) if host.ndim > 2 else fit)
    return lambda: jax.block_until_ready(run(x))


def _numpy(host: np.ndarray, k: int) -> Callable[[], Any]:
    return lambda: by_eigh(host, k, np.linalg.eigh)


def _sklearn(
    solver: str, host: np.ndarray, k: int, width: int | None = None, iterations: Any = "auto"
) -> Callable[[], Any]:
    from sklearn.decomposition import PCA

    effort = {"n_oversamples": max((width or k + 10) - k, 1), "iterated_power": iterations}

    def run() -> Any:
        model = PCA(k, svd_solver=solver, random_state=0, **effort).fit(host)
        return model.components_.T, model.explained_variance_

    return run


def _torch(
    lowrank: bool, host: np.ndarray, k: int, width: int | None = None, iterations: int = 2
) -> Callable[[], Any]:
    import torch

    torch.set_float32_matmul_precision("highest")
    x = torch.tensor(host, device="cuda" if jax.default_backend() == "gpu" else "cpu")

    def run() -> Any:
        if lowrank:
            torch.manual_seed(0)  # so that what is timed is what was judged
            q = min(width or k + 10, *x.shape[-2:])
            _, singular, vectors = torch.pca_lowrank(x, q=q, niter=iterations)
            result = vectors[..., :k], singular[..., :k] ** 2 / (x.shape[-2] - 1)
        else:
            result = by_eigh(x, k, _in_pieces(torch.linalg.eigh, torch.cat))
        if x.is_cuda:
            torch.cuda.synchronize()
        return result

    return run


def _cupy(use_cuml: bool, host: np.ndarray, k: int) -> Callable[[], Any]:
    import cupy

    if use_cuml:
        from cuml import PCA
    x = cupy.asarray(host)

    def run() -> Any:
        if use_cuml:
            model = PCA(n_components=k).fit(x)
            result = model.components_.T, model.explained_variance_
        else:
            result = by_eigh(x, k, _in_pieces(cupy.linalg.eigh, cupy.concatenate))
        cupy.cuda.Device().synchronize()
        return result

    return run


def on_host(columns: Any, variances: Any) -> tuple[np.ndarray, np.ndarray]:
    """A peer's answer in NumPy, with the components as rows by falling variance."""

    def fetch(a: Any) -> np.ndarray:
        a = a.cpu().numpy() if hasattr(a, "cpu") else a
        return a.get() if hasattr(a, "get") else np.asarray(a)

    rows, variances = fetch(columns).mT, fetch(variances)
    order = np.argsort(-variances, axis=-1)
    return np.take_along_axis(rows, order[..., None], -2), np.take_along_axis(variances, order, -1)


def _single(workload: Workload) -> bool:
    return not workload.batched


def _quick(workload: Workload) -> bool:
    """Leave out a full decomposition that would take minutes."""
    return min(workload.shape[-2:]) <= 2048 and (on_cpu() or not workload.wide)


def _gpu() -> bool:
    return jax.default_backend() == "gpu"


PEERS = [
    Peer("jax", _jax, jitted=True),
    Peer("torch eigh", functools.partial(_torch, False)),
    Peer("torch lowrank", functools.partial(_torch, True), _single, tunable=True),
    Peer("cupy", functools.partial(_cupy, False), lambda w: _gpu()),
    Peer("cuml", functools.partial(_cupy, True), lambda w: _gpu() and _single(w) and not w.wide),
    # On a GPU its SVD needs hundreds of times the memory of a batch.
    Peer("pcax", _pcax, lambda w: on_cpu() or (_single(w) and _quick(w)), jitted=True),
    Peer("numpy", _numpy, lambda w: _quick(w) or w.wide),
    Peer("sklearn auto", functools.partial(_sklearn, "auto"), _single),
    Peer(
        "sklearn covariance_eigh",
        functools.partial(_sklearn, "covariance_eigh"),
        lambda w: _single(w) and _quick(w) and not w.wide,
    ),
    Peer(
        "sklearn randomized",
        functools.partial(_sklearn, "randomized"),
        lambda w: on_cpu() and _single(w),
        tunable=True,
    ),
    Peer("sklearn arpack", functools.partial(_sklearn, "arpack"), _single),
]
