"""The main table: `fit` and `fit_batch` beside every peer."""

import functools
import gc
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxpca
from benchmarks.peers import Peer, falling_on_host
from benchmarks.timing import in_turns, print_table, progress, seconds, temporary_bytes
from benchmarks.workloads import Truth, Workload, make_data

# A peer counts only if each of its variances is this close to the truth.
EXACT = 1e-3


def fitter(workload: Workload, **options: Any) -> Callable[[Any], jaxpca.PCAResult]:
    fit = jaxpca.fit_batch if workload.batched else jaxpca.fit
    return functools.partial(fit, n_components=workload.k, **options)


def gradient(fit: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Of a loss on the components and variances from jaxpca, or on a peer's pair of them."""

    def loss(x: jax.Array) -> jax.Array:
        found = fit(x)
        pair = found if isinstance(found, tuple) else (found.components, found.explained_variance)
        return (pair[0] ** 3).sum() + pair[1].sum()

    return jax.grad(loss)


def measure_fit(
    workload: Workload, peers: list[Peer], machine: dict[str, Any], turns: int
) -> dict[str, Any]:
    progress(f"{workload.name} {workload.shape}, k={workload.k}")
    gc.collect()
    x, fit = make_data(workload.shape), fitter(workload)
    host = np.array(x)
    truth = Truth(host, workload.k)
    first_call, model = seconds(lambda: fit(x)), fit(x)
    calls: dict[str, Callable[[], Any]] = {"jaxpca": lambda: fit(x)}
    errors, notes = {"jaxpca": truth.error(model.explained_variance)}, {}
    for peer in (peer for peer in peers if peer.suits(workload)):
        try:
            call = peer.prepare(host, workload.k)
            errors[peer.name] = truth.error(falling_on_host(call()[1]))
            calls[peer.name] = call
        except ImportError:
            notes[peer.name] = "absent"
        except RuntimeError as error:  # such as a vendor solver's batch limit
            notes[peer.name] = f"failed: {str(error)[:60]}"

    ms = in_turns(calls, turns)
    contenders = {
        name: {"ms": ms.get(name), "error": errors.get(name), "note": notes.get(name, "")}
        for name in (*ms, *notes)
    }
    print_table(workload.name, [{"contender": name, **row} for name, row in contenders.items()])
    exact = [name for name in ms if name != "jaxpca" and errors[name] <= EXACT]
    fastest = min(exact, key=ms.__getitem__, default=None)
    floor = max(workload.flops / machine["gflops"], workload.nbytes / machine["gbytes"]) / 1e6
    promise = truth.promise(model)
    return {
        "workload": workload.name,
        "shape, k": workload.label,
        "ms": ms["jaxpca"],
        "error": errors["jaxpca"],
        "promise": "kept" if promise["kept"] else "BROKEN",
        "fastest peer": fastest,
        "peer ms": fastest and ms[fastest],
        "ratio": fastest and ms[fastest] / ms["jaxpca"],
        "floor %": 100 * floor / ms["jaxpca"],
        "compile s": first_call - ms["jaxpca"] / 1e3,
        "temp %": 100 * temporary_bytes(fit, x) / x.nbytes,
        "from NumPy ms": in_turns({"host": lambda: jax.block_until_ready(fit(host))}, 2)["host"],
        "accuracy": promise,
        "contenders": contenders,
    }
