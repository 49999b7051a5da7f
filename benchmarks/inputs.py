"""Sparse matrices beside scikit-learn's ARPACK, and missing entries beside statsmodels."""

import functools
import importlib
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

import jaxpca
from benchmarks.from_numpy import in_a_new_process, status
from benchmarks.timing import race, seconds

Rows = Iterator[dict[str, Any]]


def _noise(shape: tuple[int, int], density: float) -> Any:
    """Uniform entries at random places. The flat spectrum is the worst case for any iteration."""
    from scipy import sparse

    rng = np.random.default_rng(0)
    return sparse.random_array(shape, density=density, format="csr", dtype="f4", random_state=rng)


def _counts(shape: tuple[int, int], density: float) -> Any:
    """As of single cells: `log(1 + count)`, with Poisson rates that follow 60 factors."""
    from scipy import sparse

    rng, (n, d) = np.random.default_rng(0), shape
    base, factors = rng.normal(size=d), rng.normal(size=(60, d))
    factors *= 0.6 / np.sqrt(np.arange(1, 61))[:, None]

    def part() -> Any:
        rates = np.exp(base + rng.normal(size=(n // 10, 60)) @ factors)
        counts = rng.poisson(rates * (1.34 * density / rates.mean()))
        return sparse.csr_array(np.log1p(counts).astype("f4"))

    return sparse.vstack([part() for _ in range(10)], "csr")


def _arpack(x: Any, k: int) -> np.ndarray:
    from sklearn.decomposition import PCA

    return PCA(k, svd_solver="arpack", random_state=0).fit(x).explained_variance_


def _accuracy(model: jaxpca.PCAResult, x: Any) -> dict[str, Any]:
    x, v = x.astype(float), np.asarray(model.components, float).T
    exact, mean = _arpack(x, v.shape[1]), x.mean(0)
    products = x.T @ (x @ v - mean @ v) / (x.shape[0] - 1)
    error = abs(np.asarray(model.explained_variance) - exact).max() / exact[0]
    residual = np.linalg.norm(products - v * np.asarray(model.explained_variance), axis=0).max()
    kept = error <= 1e-5 and residual <= 2e-5 * exact[0] and model.info.converged
    kept = kept and abs(v.T @ v - np.eye(len(exact))).max() <= 1e-5
    return {"error": float(error), "promise": "kept" if kept else "BROKEN"}


def _first_call(ours: bool, make: Any, shape: tuple[int, int], density: float, k: int) -> tuple:
    """Seconds for the first fit of a process, the peak of its memory in MB, and the answer."""
    importlib.import_module("sklearn.decomposition")
    x, answers = make(shape, density), []
    took = seconds(lambda: answers.append((jaxpca.fit if ours else _arpack)(x, k)))
    return took, status("VmHWM") / 1e6, answers[0]


def sparse(turns: int) -> Rows:
    for make, shape, density, k in (
        (_counts, (20_000, 5_000), 0.05, 50),
        (_noise, (20_000, 5_000), 0.05, 50),
        (_noise, (200_000, 100_000), 1e-4, 10),
        (_noise, (200_000, 100_000), 1e-3, 10),
    ):
        x, run = make(shape, density), functools.partial(in_a_new_process, _first_call)
        runs = [
            (run(True, make, shape, density, k), run(False, make, shape, density, k))
            for _ in range(min(turns, 1 if x.nnz > 10**7 else 3))
        ]
        ours, theirs = np.median([[a[0], b[0]] for a, b in runs], axis=0).tolist()
        _, peak, model = runs[0][0]
        yield {
            "data": f"{make.__name__[1:]}, {shape[0]:,}×{shape[1]:,}, {k}",
            "entries": x.nnz,
            "first call s": ours,
            "ARPACK s": theirs,
            "time ×": ours / theirs,
            "steps": int(model.info.steps),
            "peak MB": peak,
            **_accuracy(model, x),
        }


def _ours(data: np.ndarray, k: int) -> Any:
    return jaxpca.impute(jaxpca.fit_missing(data, k), data)


def _fill_em(data: np.ndarray, k: int) -> np.ndarray:
    from statsmodels.multivariate.pca import PCA

    with warnings.catch_warnings(action="ignore"):
        return PCA(data.astype(float), k, standardize=False, missing="fill-em").projection


def _error(filled: Any, x: np.ndarray, lost: np.ndarray, unit: Any) -> float:
    return float(np.sqrt(np.mean(((np.asarray(filled) - x) / unit)[lost] ** 2)))


def missing(turns: int) -> Rows:
    from sklearn.datasets import load_breast_cancer, load_digits

    rng = np.random.default_rng(0)
    axes = np.linalg.qr(rng.normal(size=(60, 5)))[0].T
    low_rank = rng.normal(size=(500, 5)) * np.logspace(2, 0, 5) @ axes
    low_rank += 0.1 * rng.normal(size=low_rank.shape)
    other = np.random.default_rng(1)
    few_rows = other.normal(size=(8, 2)) * [3, 1] @ other.normal(size=(2, 500))
    few_rows += 1.5 * other.normal(size=few_rows.shape)
    cancer = load_breast_cancer().data
    for name, x, share, k, unit in (
        ("rank 5, 500×60", low_rank, 0.3, 5, 1),
        ("digits", load_digits().data, 0.2, 10, 1),
        ("raw breast cancer", cancer, 0.1, 10, cancer.std(0)),
        ("rank 2, 8×500", few_rows, 0.3, 2, 1),
    ):
        lost = rng.random(x.shape) < share
        lost &= (~lost).sum(0) > k  # statsmodels refuses a column with fewer entries
        data = np.where(lost, np.nan, x).astype("f4")
        calls = {f.__name__: functools.partial(f, data, k) for f in (_ours, _fill_em)}
        first, ms = seconds(calls["_ours"]), race(calls, min(turns, 3))
        ours, its = (_error(fill(), x, lost, unit) for fill in calls.values())
        yield {
            "data": f"{name}, {share:.0%} missing, {k}",
            "error": ours,
            "ms": ms["_ours"],
            "first call s": first,
            "statsmodels' error": its,
            "its ms": ms["_fill_em"],
            "error of column means": _error(np.nanmean(data, 0), x, lost, unit),
        }
