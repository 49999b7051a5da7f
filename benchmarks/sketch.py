"""Wide streams through a sketch: its speed and error beside IncrementalPCA, and its memory."""

import functools
import importlib.util
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import jaxpca
from benchmarks.from_numpy import in_a_new_process, status
from benchmarks.timing import in_turns, seconds
from benchmarks.workloads import on_cpu

N, D, CHUNK, K, RANK = 6144, 20_000, 128, 16, 64
WIDE, WIDE_ROWS = 200_000, 512


def _embeddings() -> np.ndarray:
    """Rows with 2,000 variances that fall as 1/i, along random directions."""
    random = np.random.default_rng(0)
    scores = random.standard_normal((N, 2000), "f4") * np.arange(1, 2001, dtype="f4") ** -0.5
    return scores @ (random.standard_normal((2000, D), "f4") / np.float32(D**0.5)) + 0.5


def _exact_variances(x: np.ndarray) -> np.ndarray:
    from scipy.sparse.linalg import eigsh

    y = x - x.mean(0)
    return np.sort(eigsh((y @ y.T).astype(float), K, return_eigenvectors=False))[::-1] / (N - 1)


@jax.jit
def _in_a_scan(chunks: jax.Array) -> jaxpca.PCAResult:
    def add(sketch: jaxpca.Moments, chunk: jax.Array) -> tuple[jaxpca.Moments, None]:
        return jaxpca.update_moments(sketch, chunk), None

    return jaxpca.fit_moments(jax.lax.scan(add, jaxpca.init_moments(D, rank=RANK), chunks)[0], K)


def _incremental(x: np.ndarray, exact: np.ndarray) -> tuple[float | None, float | None]:
    """Its seconds and its worst error. It runs on the CPU, and once."""
    if not importlib.util.find_spec("sklearn"):
        return None, None
    from sklearn.decomposition import IncrementalPCA

    peer = IncrementalPCA(K, batch_size=CHUNK)
    return seconds(lambda: peer.fit(x).mean_), float(
        abs(peer.explained_variance_ / exact - 1).max()
    )


def sketch(turns: int) -> Iterator[dict[str, Any]]:
    """6,144×20,000 in chunks of 128. An error is the worst share by which a variance is off."""
    x = _embeddings()
    exact = _exact_variances(x)
    peer_seconds, peer_error = _incremental(x, exact)
    calls = {
        "scan under jit": functools.partial(_in_a_scan, jax.device_put(x.reshape(-1, CHUNK, D))),
        "fit_stream of NumPy": lambda: jaxpca.fit_stream(x, K, rank=RANK, chunk_rows=CHUNK),
    }
    first = {name: seconds(call) for name, call in calls.items()}
    for name, ms in in_turns(calls, min(turns, 3)).items():
        model = calls[name]()
        shortfall = exact - np.asarray(model.explained_variance)
        bound = float(model.info.residual * model.explained_variance[0])
        yield {
            "way": name,
            "seconds": ms / 1e3,
            "first call s": first[name],
            "IncrementalPCA s": peer_seconds,
            "ratio": peer_seconds and peer_seconds * 1e3 / ms,
            "error": float(abs(shortfall / exact).max()),
            "its error": peer_error,
            "bound / error": bound / float(shortfall.max()),
        }


def _stream_wide(rows: int, is_low_rank: bool) -> dict[str, Any]:
    """Data of lower rank than the sketch needs deflation, which takes the most memory."""
    random = np.random.default_rng(0)
    direction = random.random(WIDE, "f4")

    def chunk() -> np.ndarray:
        if is_low_rank:
            return random.random((RANK, 1), "f4") * direction
        return random.random((RANK, WIDE), "f4")

    chunks = (chunk() for _ in range(rows // RANK))
    elapsed = seconds(lambda: jaxpca.fit_stream(chunks, K, rank=RANK))
    device: Any = jax.devices()[0]
    peak = status("VmHWM") if on_cpu() else device.memory_stats()["peak_bytes_in_use"]
    data = f"{rows:,}×{WIDE:,}" + ", of rank 1" * is_low_rank
    return {"data": data, "seconds": elapsed, "peak MB": peak / 1e6}


def sketch_memory(turns: int) -> Iterator[dict[str, Any]]:
    """200,000 columns at rank 64. The peak is the device's, or on a CPU the whole process's."""
    for rows, is_low_rank in (WIDE_ROWS, False), (10 * WIDE_ROWS, False), (WIDE_ROWS, True):
        yield in_a_new_process(_stream_wide, rows, is_low_rank)
