"""Tuning a randomised peer as an expert would: to the quickest settings that are accurate."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.peers import Peer, on_host
from benchmarks.timing import seconds
from benchmarks.workloads import Truth

# A peer counts only if each of its variances is this close to the truth.
EXACT = 1e-3
_ITERATIONS = 0, 1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24


def judge(call: Callable[[], Any], truth: Truth) -> dict[str, Any]:
    """A peer's error, and whether it also keeps jaxpca's accuracy promise."""
    components, variances = on_host(*call())
    error = truth.error(variances)
    kept = error <= EXACT and truth.figures(components, variances)["kept"]
    return {"error": error, "promise": kept}


def tuned(peer: Peer, host: np.ndarray, truth: Truth, limit: float) -> Iterator[Peer]:
    """The peer at its quickest exact setting, and at its quickest that keeps the promise.

    Settings that take over `limit` seconds could not win, and are not pursued.
    """
    k, best = truth.variances.shape[-1], {}
    for width in sorted({min(w, *host.shape) for w in (k + 10, 2 * k, 3 * k, 4 * k)}):
        for iterations in _ITERATIONS:
            prepare = functools.partial(peer.prepare, width=width, iterations=iterations)
            call = prepare(host, k)
            verdict, took = judge(call, truth), seconds(call)
            setting = took, f"{peer.name} q={width} niter={iterations}", prepare
            for goal, met in ("exact", verdict["error"] <= EXACT), ("promise", verdict["promise"]):
                if met and (goal not in best or took < best[goal][0]):
                    best[goal] = setting
            if verdict["promise"] or took > limit:
                break
    yield from {name: Peer(name, prepare) for _, name, prepare in best.values()}.values()
