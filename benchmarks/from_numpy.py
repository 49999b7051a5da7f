"""What people meet first: NumPy arrays, the estimator, and data sets of many sizes."""

import functools
import importlib.util
import multiprocessing
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np

import jaxpca
from benchmarks.timing import race, seconds
from benchmarks.workloads import Truth, make_data, sized

Rows = Iterator[dict[str, Any]]
LARGE = "skinny", "tall", "images"


def in_a_new_process(function: Callable[..., Any], *args: Any, **env: str) -> Any:
    spawn = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, env), ProcessPoolExecutor(1, spawn) as pool:
        return pool.submit(function, *args).result()


def status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


LAYOUTS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "float32": lambda x: x,
    "float64": lambda x: x.astype(float),
    "Fortran order": np.asfortranarray,
    "every other row": lambda x: x.repeat(2, axis=0)[::2],
    "uint8": lambda x: (128 + 64 * x).clip(0, 255).astype(np.uint8),
    "one column 1e6 times the rest": lambda x: x * np.r_[1e6, [1] * (x.shape[1] - 1)].astype("f4"),
}


def _extra_memory(name: str) -> dict[str, float]:
    """The rise of a warm fit's resident memory, as a share of its input. It needs Linux."""
    workload, shares = sized(name), {}
    data = np.array(make_data(workload.shape))
    for layout, convert in LAYOUTS.items():
        host = convert(data)
        jaxpca.fit(host, workload.k)
        Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
        before = status("VmRSS")
        jaxpca.fit(host, workload.k)
        shares[layout] = 100 * (status("VmHWM") - before) / host.nbytes
    return shares


def host_memory(turns: int) -> Rows:
    for name in (*LARGE, "square", "wide"):
        # With this setting the allocator keeps no freed buffer, which would hide its next use.
        shares = in_a_new_process(_extra_memory, name, MALLOC_MMAP_THRESHOLD_="65536")
        yield {"workload": name, **{f"{layout} %": share for layout, share in shares.items()}}


def _first_use(ours: bool) -> float:
    """Seconds for the first fit and transform of a process, in which JAX also starts."""
    from sklearn.decomposition import PCA

    x = np.random.default_rng(0).normal(size=(30_000, 200)) / np.sqrt(np.arange(1, 201))
    x = x.astype(np.float32)
    if ours:
        return seconds(lambda: jaxpca.transform(jaxpca.fit(x, 10), x))
    return seconds(lambda: PCA(10).fit(x).transform(x))


def _grid_search(ours: bool) -> float:
    """Seconds for the first search of a process."""
    from sklearn import datasets, decomposition, model_selection, naive_bayes, pipeline

    from jaxpca.sklearn import PCA

    steps = pipeline.make_pipeline(PCA() if ours else decomposition.PCA(), naive_bayes.GaussianNB())
    search = model_selection.GridSearchCV(steps, {"pca__n_components": [5, 10, 20, 30, 40]}, cv=5)
    return seconds(functools.partial(search.fit, *datasets.load_digits(return_X_y=True)))


def _row(work: str, ours: float, theirs: float, promise: str | None = None) -> dict[str, Any]:
    times = {"ms": ours, "scikit-learn ms": theirs, "time ×": ours / theirs}
    return {"work": work, **times, "promise": promise}


def from_numpy(turns: int) -> Rows:
    from sklearn import decomposition

    from jaxpca.sklearn import PCA

    for work, function in ("first fit and transform", _first_use), ("grid search", _grid_search):
        took = [[in_a_new_process(function, ours) for ours in (True, False)] for _ in range(turns)]
        yield _row(f"{work}, new process", *(1e3 * np.median(took, axis=0)).tolist())
    for workload in map(sized, ("small", *LARGE, "square", "wide")):
        host, k = np.array(make_data(workload.shape)), workload.k
        calls = {
            "fit": functools.partial(jaxpca.fit, host, k),
            "theirs": functools.partial(decomposition.PCA(k, random_state=0).fit, host),
        }
        if workload.name in ("small", "tall"):
            calls["estimator"] = functools.partial(PCA(k).fit, host)
        ms, kept = race(calls, turns), Truth(host, k).promise(calls["fit"]())["kept"]
        yield _row(f"fit, {workload.name}", ms["fit"], ms["theirs"], "kept" if kept else "BROKEN")
        if "estimator" in ms:
            yield _row(f"the estimator, {workload.name}", ms["estimator"], ms["theirs"])


def transform(turns: int) -> Rows:
    """From a device array under `jit` and from NumPy, beside scikit-learn's."""
    for workload in map(sized, ("small", *LARGE)):
        x = make_data(workload.shape)
        host, model = np.array(x), jaxpca.fit(x, workload.k)
        calls = {
            "ms": functools.partial(jax.jit(jaxpca.transform), model, x),
            "from NumPy ms": functools.partial(jaxpca.transform, model, host),
        }
        if importlib.util.find_spec("sklearn"):
            from sklearn.decomposition import PCA

            calls["scikit-learn ms"] = functools.partial(PCA(workload.k).fit(host).transform, host)
        yield {"workload": workload.name, **race(calls, turns)}
