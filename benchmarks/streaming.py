"""A 4 GB file through `fit_stream`, beside scikit-learn's IncrementalPCA."""

import contextlib
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

import jaxpca
from benchmarks.timing import race, seconds
from benchmarks.workloads import make_data

ROWS, COLUMNS, K = 4_000_000, 256, 16


@contextlib.contextmanager
def _anonymous_memory() -> Iterator[list[float]]:
    """Samples, in MB, of the process's resident memory without mapped files. Linux only."""
    samples, done, status = [], threading.Event(), Path("/proc/self/status")

    def watch() -> None:
        while status.exists() and not done.wait(0.02):
            samples.append(int(status.read_text().partition("RssAnon:")[2].split()[0]) / 1e3)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield samples
    finally:
        done.set()
        watcher.join()


def _incremental_seconds(source: np.ndarray) -> float | None:
    """Timed on a tenth of the rows, and multiplied by ten."""
    try:
        from sklearn.decomposition import IncrementalPCA
    except ImportError:
        return None
    return 10 * seconds(lambda: IncrementalPCA(K).fit(source[: ROWS // 10]).components_)


def stream(turns: int) -> Iterator[dict[str, Any]]:
    """4,000,000×256 float32 from a .npy file in the page cache."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.npy")
        file = np.lib.format.open_memmap(path, "w+", np.float32, (ROWS, COLUMNS))
        rng, sample = np.random.default_rng(0), np.array(make_data((ROWS // 80, COLUMNS)))
        for part in np.split(file, 80):
            part[:] = sample * np.float32(rng.uniform(0.9, 1.1))
        file.flush()
        source = np.load(path, mmap_mode="r")
        with _anonymous_memory() as samples:
            streamed = jaxpca.fit_stream(source, K).explained_variance.block_until_ready()
        x = jnp.array(source)
        calls = {"file": lambda: jaxpca.fit_stream(source, K), "memory": lambda: jaxpca.fit(x, K)}
        ms, incremental = race(calls, min(turns, 3)), _incremental_seconds(source)
        yield {
            "seconds": ms["file"] / 1e3,
            "% of in-memory rate": 100 * ms["memory"] / ms["file"],
            "IncrementalPCA s": incremental,
            "ratio": incremental and incremental * 1e3 / ms["file"],
            "peak MB": max(samples, default=None),
            "difference": float(abs(streamed / jaxpca.fit(x, K).explained_variance - 1).max()),
        }
