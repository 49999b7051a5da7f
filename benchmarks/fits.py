"""The main table: `fit` and `fit_batch` beside every peer."""

import functools
import gc
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxpca
from benchmarks.peers import Peer
from benchmarks.timing import in_turns, print_table, progress, seconds, temporary_bytes
from benchmarks.tuning import EXACT, judge, tuned
from benchmarks.workloads import Truth, Workload, make_data


def fitter(workload: Workload, **options: Any) -> Callable[..., jaxpca.PCAResult]:
    """Under `jit`, as its users call it."""
    fit = jaxpca.fit_batch if workload.batched else jaxpca.fit
    return jax.jit(functools.partial(fit, n_components=workload.k, **options))


def gradient(fit: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Of a loss on the components and variances from jaxpca, or on a peer's pair of them."""

    def loss(x: jax.Array) -> jax.Array:
        found = fit(x)
        pair = found if isinstance(found, tuple) else (found.components, found.explained_variance)
        return (pair[0] ** 3).sum() + pair[1].sum()

    return jax.grad(loss)


def contest(
    fit: Callable[[], jaxpca.PCAResult],
    peers: list[Peer],
    host: np.ndarray,
    truth: Truth,
    turns: int,
) -> dict[str, dict[str, Any]]:
    """Each contender's time and error, or else a note on why it has none."""
    calls: dict[str, Callable[[], Any]] = {"jaxpca": fit}
    model, notes, kept_in = fit(), {}, []
    verdicts = {
        "jaxpca": {
            "error": truth.error(model.explained_variance),
            "promise": truth.promise(model)["kept"],
        }
    }

    def attempt(name: str, call: Callable[[], Any]) -> Any:
        try:
            return None if name in notes else call()
        except ImportError:
            notes[name] = "absent"
        except Exception as error:  # such as a lack of memory, or a vendor solver's batch limit
            notes[name] = f"failed: {error!r:.60}"

    def enter(peer: Peer) -> None:
        call = peer.prepare(host, truth.variances.shape[-1])
        verdicts[peer.name] = judge(call, truth)
        if verdicts[peer.name]["promise"] and any(other.tunable for other in peers):
            kept_in.append(seconds(call))
        calls[peer.name] = functools.partial(attempt, peer.name, call)

    def enter_tuned(peer: Peer) -> None:
        for setting in tuned(peer, host, truth, 1.25 * min(kept_in, default=math.inf)):
            enter(setting)

    for peer in peers:
        attempt(peer.name, functools.partial(enter, peer))
    for peer in peers:
        if peer.tunable and peer.name not in notes:
            attempt(f"{peer.name} tuned", functools.partial(enter_tuned, peer))
    ms = in_turns(calls, turns)
    timed = {name: {"ms": ms[name], **verdicts[name], "note": ""} for name in ms}
    blank = dict.fromkeys(("ms", "error", "promise"))
    return timed | {name: blank | {"note": note} for name, note in notes.items()}


def measure_fit(
    workload: Workload, peers: list[Peer], machine: dict[str, Any], turns: int
) -> dict[str, Any]:
    progress(f"{workload.name} {workload.shape}, k={workload.k}")
    gc.collect()
    x, fit = make_data(workload.shape), fitter(workload)
    host = np.array(x)
    truth = Truth(host, workload.k)
    first_call, model = seconds(lambda: fit(x)), fit(x)
    suited = [peer for peer in peers if peer.suits(workload)]
    contenders = contest(lambda: fit(x), suited, host, truth, turns)
    print_table(workload.name, [{"contender": name, **row} for name, row in contenders.items()])
    ms, errors = ({name: row[key] for name, row in contenders.items()} for key in ("ms", "error"))
    exact = [name for name in ms if name != "jaxpca" and ms[name] and errors[name] <= EXACT]
    fastest_of = functools.partial(min, key=ms.__getitem__, default=None)
    fastest = fastest_of(exact)
    jitted = fastest_of(peer.name for peer in suited if peer.jitted and peer.name in exact)
    strict = fastest_of(name for name in exact if contenders[name]["promise"])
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
        "fastest under jit": jitted,
        "jit ratio": jitted and ms[jitted] / ms["jaxpca"],
        "fastest that keeps the promise": strict,
        "strict ratio": strict and ms[strict] / ms["jaxpca"],
        "floor %": 100 * floor / ms["jaxpca"],
        "first call s": first_call,
        "temp %": 100 * temporary_bytes(fit, x) / x.nbytes,
        "accuracy": promise,
        "contenders": contenders,
    }
