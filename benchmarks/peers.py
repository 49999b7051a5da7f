"""Other ways to get the same components. Each is given the data in its own array type."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.workloads import Workload, on_cpu

# From the host data and k to a call that returns the components and their variances.
Prepare = Callable[[np.ndarray, int], Callable[[], tuple[Any, Any]]]
# cuSOLVER's batched solver fails on more members than about this.
_GPU_MEMBERS = 2**15


class Peer(NamedTuple):
    name: str
    prepare: Prepare
    suits: Callable[[Workload], bool] = lambda workload: True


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
        if on_cpu() or matrices.ndim < 3 or len(matrices) <= _GPU_MEMBERS:
            return eigh(matrices)
        parts = [
            eigh(matrices[i : i + _GPU_MEMBERS]) for i in range(0, len(matrices), _GPU_MEMBERS)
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
        return state.components, state.explained_variance

    x, run = jnp.array(host), jax.jit(jax.vmap(fit) if host.ndim > 2 else fit)
    return lambda: jax.block_until_ready(run(x))


def _numpy(host: np.ndarray, k: int) -> Callable[[], Any]:
    return lambda: by_eigh(host, k, np.linalg.eigh)


def _sklearn(solver: str, host: np.ndarray, k: int) -> Callable[[], Any]:
    from sklearn.decomposition import PCA

    def run() -> Any:
        model = PCA(k, svd_solver=solver, random_state=0).fit(host)
        return model.components_, model.explained_variance_

    return run


def _torch(lowrank: bool, host: np.ndarray, k: int) -> Callable[[], Any]:
    import torch

    torch.set_float32_matmul_precision("highest")
    x = torch.tensor(host, device="cuda" if jax.default_backend() == "gpu" else "cpu")

    def run() -> Any:
        if lowrank:
            _, singular, vectors = torch.pca_lowrank(x, q=min(k + 10, *x.shape[-2:]))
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
            result = model.components_, model.explained_variance_
        else:
            result = by_eigh(x, k, _in_pieces(cupy.linalg.eigh, cupy.concatenate))
        cupy.cuda.Device().synchronize()
        return result

    return run


def falling_on_host(variances: Any) -> np.ndarray:
    if hasattr(variances, "cpu"):
        variances = variances.cpu().numpy()
    variances = variances.get() if hasattr(variances, "get") else np.asarray(variances)
    return -np.sort(-variances, axis=-1)


def _single(workload: Workload) -> bool:
    return not workload.batched


def _quick(workload: Workload) -> bool:
    """Leave out a full decomposition that would take minutes."""
    return min(workload.shape[-2:]) <= 2048 and (on_cpu() or not workload.wide)


def _gpu() -> bool:
    return jax.default_backend() == "gpu"


PEERS = [
    Peer("jax", _jax),
    Peer("torch eigh", functools.partial(_torch, False)),
    Peer("torch lowrank", functools.partial(_torch, True), _single),
    Peer("cupy", functools.partial(_cupy, False), lambda w: _gpu()),
    Peer("cuml", functools.partial(_cupy, True), lambda w: _gpu() and _single(w) and not w.wide),
    # On a GPU its SVD needs hundreds of times the memory of a batch.
    Peer("pcax", _pcax, lambda w: on_cpu() or (_single(w) and _quick(w))),
    Peer("numpy", _numpy, lambda w: _quick(w) or w.wide),
    Peer("sklearn auto", functools.partial(_sklearn, "auto"), _single),
    Peer(
        "sklearn covariance_eigh",
        functools.partial(_sklearn, "covariance_eigh"),
        lambda w: _single(w) and _quick(w) and not w.wide,
    ),
    Peer("sklearn arpack", functools.partial(_sklearn, "arpack"), _single),
]
