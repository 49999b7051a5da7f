"""Smaller tables, each about one question. A study takes the number of turns and gives rows."""

import functools
import importlib.util
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxpca
from benchmarks.first_call import first_call, first_use
from benchmarks.fits import contest, fitter
from benchmarks.from_numpy import from_numpy, host_memory, transform
from benchmarks.functions import matrix_function
from benchmarks.given import eigenpairs
from benchmarks.groups import groups
from benchmarks.hessian import hessian
from benchmarks.inputs import missing, sparse
from benchmarks.kernels import kernels
from benchmarks.peers import PEERS, plain_jax
from benchmarks.power import power
from benchmarks.sketch import sketch, sketch_memory
from benchmarks.streaming import stream
from benchmarks.timing import progress, race, seconds, temporary_bytes
from benchmarks.workloads import WORKLOADS, Truth, Workload, make_data, on_cpu, sized
from jaxpca._fused.backend import MAX_COLUMNS

Rows = Iterator[dict[str, Any]]


def _race_on(
    x: jax.Array, functions: dict[str, Callable[..., Any]], turns: int
) -> dict[str, float]:
    return race({name: functools.partial(f, x) for name, f in functions.items()}, turns)


def subspace_loss(components: jax.Array, variances: jax.Array) -> jax.Array:
    """A loss of both outputs that ignores their order and signs."""
    ramp = jnp.linspace(0, 1, components.shape[-1], dtype=components.dtype)
    return (components**2 * ramp).sum() + variances.sum()


def gradients(turns: int) -> Rows:
    """`value_and_grad` through `fit`, beside the same through plain JAX `eigh`."""
    for workload in map(sized, ("tall", "wide", "normals")):

        def ours(x: jax.Array, workload: Workload = workload) -> jax.Array:
            model = fitter(workload)(x)
            return subspace_loss(model.components**2, model.explained_variance)

        def plain(x: jax.Array, workload: Workload = workload) -> jax.Array:
            columns, variances = plain_jax(x, workload.k)
            return subspace_loss(columns.mT**2, variances)

        x = make_data(workload.shape)
        both = {f.__name__: jax.jit(jax.value_and_grad(f)) for f in (ours, plain)}
        ms = _race_on(x, both, turns)
        a, b = (f(x)[1].reshape(-1, x.shape[-1]) for f in both.values())
        apart = jnp.linalg.norm(a - b, axis=1) / jnp.linalg.norm(b, axis=1)
        yield {
            "workload": workload.name,
            "ms": ms["ours"],
            "plain JAX ms": ms["plain"],
            "ratio": ms["plain"] / ms["ours"],
            "median difference": float(jnp.nanmedian(apart)),
        }


def _pymanopt(host: np.ndarray, tolerance: float, form: bool) -> np.ndarray:
    import pymanopt

    jax.config.update("jax_enable_x64", False)  # Pymanopt turns it on, for all later tables
    y = host - host.mean(0)
    y /= np.sqrt(len(y) - 1)
    covariance = y.T @ y if form else None
    sphere = pymanopt.manifolds.Sphere(y.shape[1])
    if form:
        covariance = covariance.astype(float)

    @pymanopt.function.numpy(sphere)
    def cost(u: np.ndarray) -> float:
        return -u @ covariance @ u if form else -np.square(y @ u.astype(y.dtype), dtype=float).sum()

    @pymanopt.function.numpy(sphere)
    def gradient(u: np.ndarray) -> np.ndarray:
        return -2 * (covariance @ u if form else ((y @ u.astype(y.dtype)) @ y).astype(float))

    start = np.random.default_rng(0).normal(size=y.shape[1])
    optimizer = pymanopt.optimizers.ConjugateGradient(verbosity=0, min_gradient_norm=2 * tolerance)
    problem = pymanopt.Problem(sphere, cost, euclidean_gradient=gradient)
    return optimizer.run(problem, initial_point=start / np.linalg.norm(start)).point


def ascent(turns: int) -> Rows:
    """`maximize_variance` beside Pymanopt's conjugate gradient, from raw data to one residual."""
    for shape in ((1_000, 64), (5_000, 784)):
        x = make_data(shape)
        host = np.array(x)
        covariance = np.cov(host, rowvar=False)
        top = np.linalg.eigvalsh(covariance)[-1]
        climb = jax.jit(lambda x: jaxpca.maximize_variance(x, tol=1e-5).components)
        calls: dict[str, Callable[[], Any]] = {"jaxpca": functools.partial(climb, x)}
        if importlib.util.find_spec("pymanopt"):
            for name, form in (("covariance", True), ("matrix-free", False)):
                calls[name] = functools.partial(_pymanopt, host, 1e-5 * top, form)
        found = {name: np.asarray(call(), float).ravel() for name, call in calls.items()}
        residual = {
            name: np.linalg.norm(covariance @ u - (u @ covariance @ u) * u) / top
            for name, u in found.items()
        }
        ms = race(calls, turns)
        exact = [name for name in calls if name != "jaxpca" and residual[name] <= 2e-5]
        peer = min(exact, key=ms.__getitem__, default=None)
        yield {
            "shape": "×".join(map(str, shape)),
            "ms": ms["jaxpca"],
            "residual": residual["jaxpca"],
            "Pymanopt": peer or "absent",
            "its ms": peer and ms[peer],
            "its residual": peer and residual[peer],
            "ratio": peer and ms[peer] / ms["jaxpca"],
        }


def noise(turns: int) -> Rows:
    """The square shape with no gap in its spectrum, the worst case for the top-k solver."""
    workload = sized("square")
    x = jax.random.normal(jax.random.key(0), workload.shape, jnp.float32)
    ms = _race_on(x, {name: fitter(workload, solver=name) for name in ("auto", "eigh")}, turns)
    promise = Truth(np.asarray(x), workload.k).promise(fitter(workload)(x))
    yield {
        "auto ms": ms["auto"],
        "eigh ms": ms["eigh"],
        "auto / eigh": ms["auto"] / ms["eigh"],
    } | promise


def warm(turns: int) -> Rows:
    """Top-k steps after the data has moved by 1%, from the earlier components and from nothing."""
    for workload in map(sized, ("images", "square")):
        x, fit = make_data(workload.shape), fitter(workload, solver="topk")
        moved = x + 0.01 * (make_data(workload.shape, seed=1) - 0.5)
        starts = {"cold": fit, "warm": functools.partial(fit, init=fit(x).components)}
        ms = _race_on(moved, starts, turns)
        steps = {f"{name} steps": int(f(moved).info.steps) for name, f in starts.items()}
        yield {"workload": workload.name, **steps, "cold ms": ms["cold"], "warm ms": ms["warm"]}


def scaling(turns: int) -> Rows:
    """Ten times the rows or elements. Memory is the temporaries, without input and result."""
    for workload in map(
        sized, ("skinny", "tall", "images", "normals", "batch8", "batch16", "batch64")
    ):
        fit, (first, *rest) = fitter(workload), workload.shape
        first //= 2 if on_cpu() else 10
        data = [make_data((length, *rest)) for length in (first, 10 * first)]
        ms = race({str(i): functools.partial(fit, x) for i, x in enumerate(data)}, turns)
        small, large = (temporary_bytes(fit, x) for x in data)
        yield {
            "workload": workload.name,
            "from": first,
            "time ×": ms["1"] / ms["0"],
            "memory ×": large / small,
        }


def huge(turns: int) -> Rows:
    """20,000×20,000 with k = 10, where no covariance may be formed."""
    n = 20_000
    spread = jnp.arange(1, n + 1, dtype=jnp.float32) ** -0.5
    key = jax.random.key(0, impl="rbg")
    x = jax.jit(lambda: jax.random.normal(key, (n, n), jnp.float32) * spread + 0.5)()
    fit = fitter(Workload("huge", x.shape, 10))
    model = jax.block_until_ready(fit(x))
    yield {
        "seconds": statistics.median(seconds(lambda: fit(x)) for _ in range(min(turns, 3))),
        "steps": int(model.info.steps),
        "converged": bool(model.info.converged),
        "residual": float(model.info.residual),
        "temp %": 100 * temporary_bytes(fit, x) / x.nbytes,
    }


def _sweep_shapes() -> Iterator[Workload]:
    for d in (2, 4, 6, 12, 24, 48, 96, 128):
        for k in sorted({max(1, d // 8), d}):
            yield Workload("", (max(32, 2**17 // (d * d)), 4 * d, d), k)
    tall = (100, 8), (10_000, 8), (1_000, 64), (20_000, 128), (2_000, 400), (4_000, 1_024)
    for n, d in (*tall, (64, 4_000), (400, 4_000), (1_500, 3_000)):
        for k in sorted({max(1, min(n, d) // 32), min(n, d) // 4}):
            yield Workload("", (n, d), k)


def sweep(turns: int) -> Rows:
    """Shapes between the workloads: "auto" beside each explicit solver and plain JAX `eigh`."""
    for workload in _sweep_shapes():
        size = min(workload.shape[-2:])
        # Past these sizes the solver is several times slower than "eigh".
        solvers = ["auto", "eigh"] + ["jacobi"] * (size <= 12) + ["svd"] * (size <= 2)
        solvers += ["topk"] * (size >= 96 and workload.k <= size // 8)
        functions = {name: fitter(workload, solver=name) for name in solvers}
        functions["plain"] = jax.jit(functools.partial(plain_jax, k=workload.k))
        ms = _race_on(make_data(workload.shape), functions, turns)
        best = min((name for name in ms if name != "auto"), key=ms.__getitem__)
        jax.clear_caches()
        progress(f"{workload.shape}, k={workload.k}: {ms}")
        yield {
            "shape, k": workload.label,
            "auto ms": ms["auto"],
            "best other": best,
            "its ms": ms[best],
            "auto / best": ms["auto"] / ms[best],
            "all": ms,
        }


def untidy(turns: int) -> Rows:
    """Data as it really comes, beside the same workload on tidy data."""
    rng, (batch8, normals) = np.random.default_rng(0), map(sized, ("batch8", "normals"))
    low_rank = np.array(make_data(batch8.shape))
    low_rank[::500] = low_rank[::500, :, :2] @ rng.normal(size=(2, 8))
    tilts = np.linalg.qr(rng.normal(size=(normals.shape[0], 3, 3)))[0]
    planes = (rng.normal(size=normals.shape) * [1, 1, 0.003]) @ tilts + 0.5
    mask = jnp.asarray(rng.random(normals.shape[:-1]) >= 0.2)
    tall = sized("tall")
    one_large = np.array(make_data(tall.shape))
    one_large[:, 0] *= 1e6
    for workload, fault, x, weights in (
        (tall, "one column a million times the rest", one_large, None),
        (batch8, "one element in 500 of rank 2", low_rank, None),
        (normals, "a fifth of the rows masked", make_data(normals.shape), mask),
        (normals, "tilted planes, 0.003 thick", planes, None),
    ):
        fit, x = fitter(workload), jnp.asarray(x, jnp.float32)
        calls = {
            "tidy": functools.partial(fit, make_data(workload.shape)),
            "untidy": functools.partial(fit, x, weights=weights),
        }
        ms = race(calls, turns)
        yield {
            "workload": f"{workload.name}, {fault}",
            "ms": ms["untidy"],
            "tidy ms": ms["tidy"],
            "ratio": ms["untidy"] / ms["tidy"],
            "converged": bool(calls["untidy"]().info.converged.all()),
        }


def batches(implementation: str, turns: int) -> Rows:
    """A quick look at the batch workloads that an implementation serves: right, and how fast."""
    plain = [peer for peer in PEERS if peer.name == "jax"]
    for workload in map(sized, WORKLOADS):
        if not workload.batched or (implementation == "mosaic" and workload.shape[2] > MAX_COLUMNS):
            continue
        x = make_data(workload.shape)
        fit = functools.partial(fitter(workload, implementation=implementation), x)
        first, host = seconds(fit), np.asarray(x)
        truth = Truth(host, workload.k)
        contenders, promise = contest(fit, plain, host, truth, turns), truth.promise(fit())
        yield {
            "workload": workload.name,
            "ms": contenders["jaxpca"]["ms"],
            "plain JAX ms": contenders["jax"]["ms"],
            "first call s": first,
            "promise": "kept" if promise["kept"] else "BROKEN",
            "accuracy": promise,
            "contenders": contenders,
        }


STUDIES = {
    study.__name__: study
    for study in (
        first_call,
        first_use,
        from_numpy,
        host_memory,
        transform,
        untidy,
        gradients,
        eigenpairs,
        hessian,
        groups,
        power,
        matrix_function,
        kernels,
        ascent,
        noise,
        warm,
        scaling,
        huge,
        sweep,
        stream,
        sketch,
        sketch_memory,
        sparse,
        missing,
    )
} | {name: functools.partial(batches, name) for name in ("xla", "mosaic")}
