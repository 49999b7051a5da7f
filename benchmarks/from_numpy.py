"""What people meet first: NumPy arrays, the estimator, and data sets of many sizes."""

import functools
import importlib.util
import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import jaxpca
from benchmarks.first_call import memory_maps
from benchmarks.timing import race, seconds
from benchmarks.workloads import make_data, sized

Rows = Iterator[dict[str, Any]]
LARGE = "skinny", "tall", "images"


def in_a_new_process(function: Callable[..., Any], *args: Any, **env: str) -> Any:
    spawn = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, env), ProcessPoolExecutor(1, spawn) as pool:
        return pool.submit(function, *args).result()


def status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _extra_memory(name: str) -> float:
    """The rise of a warm fit's resident memory, as a share of its input. It needs Linux."""
    workload = sized(name)
    host = np.array(make_data(workload.shape))
    jaxpca.fit(host, workload.k)
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    before = status("VmRSS")
    jaxpca.fit(host, workload.k)
    return (status("VmHWM") - before) / host.nbytes


def _grid_search(ours: bool) -> list[float]:
    """Seconds for the first search, in which JAX also starts, and for the best of three more."""
    from sklearn import datasets, decomposition, model_selection, naive_bayes, pipeline

    from jaxpca.sklearn import PCA

    steps = pipeline.make_pipeline(PCA() if ours else decomposition.PCA(), naive_bayes.GaussianNB())
    search = model_selection.GridSearchCV(steps, {"pca__n_components": [5, 10, 20, 30, 40]}, cv=5)
    run = functools.partial(search.fit, *datasets.load_digits(return_X_y=True))
    return [seconds(run), min(seconds(run) for _ in range(3))]


def _many_sizes() -> tuple[float, int]:
    x, start = np.random.default_rng(0).normal(size=(499, 12)), time.perf_counter()
    for n in range(100, 500):
        jaxpca.fit(x[:n].astype(np.float32), 3)
    return time.perf_counter() - start, memory_maps()


def _row(work: str, ms: float, beside: str | None, its: float | None, note: str = "") -> dict:
    times = its and ms / its
    return {"work": work, "ms": ms, "beside": beside, "its ms": its, "time ×": times, "note": note}


def from_numpy(turns: int) -> Rows:
    has_sklearn = importlib.util.find_spec("sklearn")
    for workload in map(sized, LARGE):
        x = make_data(workload.shape)
        host, fit = np.array(x), functools.partial(jaxpca.fit, n_components=workload.k)
        calls = {"host": functools.partial(fit, host), "device": functools.partial(fit, x)}
        ms = race(calls, turns)
        # With this setting the allocator keeps no freed buffer, which would hide its next use.
        extra = in_a_new_process(_extra_memory, workload.name, MALLOC_MMAP_THRESHOLD_="65536")
        note = f"{extra:.0%} extra memory"
        yield _row(f"fit, {workload.name}", ms["host"], "a device array", ms["device"], note)
    took, maps = in_a_new_process(_many_sizes)
    yield _row("400 fits of n×12, new process", 1e3 * took, None, None, f"{maps:,} memory maps")
    if not has_sklearn:
        return
    from sklearn import decomposition

    from jaxpca.sklearn import PCA

    tall = sized("tall")
    host = np.array(make_data(tall.shape))
    ms = race(
        {
            i: functools.partial(p(tall.k).fit, host)
            for i, p in (("ours", PCA), ("theirs", decomposition.PCA))
        },
        turns,
    )
    yield _row("the estimator's fit, tall", ms["ours"], "scikit-learn", ms["theirs"])
    ours, theirs = (in_a_new_process(_grid_search, choice) for choice in (True, False))
    with tempfile.TemporaryDirectory() as folder:
        cache = {
            "JAX_COMPILATION_CACHE_DIR": folder,
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        cached = [in_a_new_process(_grid_search, True, **cache) for _ in range(2)][1]
    for work, a, b in (
        ("new process", ours[0], theirs[0]),
        ("new process, persistent cache", cached[0], theirs[0]),
        ("repeated", ours[1], theirs[1]),
    ):
        yield _row(f"grid search, {work}", 1e3 * a, "scikit-learn", 1e3 * b)


def transform(turns: int) -> Rows:
    """From a device array and from NumPy, beside scikit-learn's."""
    for workload in map(sized, ("small", *LARGE)):
        x = make_data(workload.shape)
        host, model = np.array(x), jaxpca.fit(x, workload.k)
        calls = {
            "ms": functools.partial(jaxpca.transform, model, x),
            "from NumPy ms": functools.partial(jaxpca.transform, model, host),
        }
        if importlib.util.find_spec("sklearn"):
            from sklearn.decomposition import PCA

            calls["scikit-learn ms"] = functools.partial(PCA(workload.k).fit(host).transform, host)
        yield {"workload": workload.name, **race(calls, turns)}
