"""Compile for an H100 or a TPU v5e with XLA's real compilers and no device. Nothing is run.

`make compile-check` runs this in an environment for each target.
"""

import argparse
import functools
import os
import re
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

# JAX reads these when it is imported. TPU_SKIP_MDS_QUERY keeps libtpu off the network.
os.environ.update(
    JAX_PLATFORMS="cpu",
    XLA_FLAGS="--xla_gpu_autotune_level=0",
    TPU_SKIP_MDS_QUERY="1",
    TPU_WORKER_HOSTNAMES="localhost",
    TPU_WORKER_ID="0",
    TPU_ACCELERATOR_TYPE="v5litepod-4",
    TPU_LOG_DIR="disabled",
)

import jax
import numpy as np
from jax.experimental.sparse import BCOO

import jaxpca
from benchmarks.absent import absent_devices, mosaic_kernels
from benchmarks.compiled import Compiled
from benchmarks.fits import fitter, gradient
from benchmarks.peers import plain_jax
from benchmarks.timing import print_table, progress
from benchmarks.workloads import WORKLOADS, Workload

MB = 1e6
# CI compiles these: one for each kind of limit.
QUICK = {
    "h100": {"fit tall", "fit normals", "fit batch8", "fit batch16", "svd thin"}
    | {"sharded eigh many", "sparse 2,000,000×8,000 entries", "fit_groups 1,000,000×768"}
    | {"step fit activations", "sketch embeddings"},
    "mosaic": {"fit batch16", "sharded normals"},
    "tpu": {"fit normals", "fit images"},
}


# From jaxpca's program and the plain one to whether a limit holds.
Limit = Callable[[Compiled, Compiled], bool]
_LOCAL: dict[str, Limit] = {
    "no gathering": lambda ours, _: not re.search(r"\[\d{6,}\b.* all-gather", ours.text)
}


_BY_ELEMENTS, _BOTH_WAYS = jax.P(("data", "model")), jax.P("data", "model")


class Case(NamedTuple):
    name: str
    workload: Workload
    function: Callable[[Any], Any]
    limits: dict[str, Limit]
    split: jax.P | None = None  # over eight devices, or for Mosaic over two


def under(megabytes: float) -> dict[str, Limit]:
    return {
        f"temporaries under {megabytes:,.0f} MB": lambda ours, _: ours.temporary <= megabytes * MB
    }


def always_runs(kernels: int, inputs: float, workload: Workload) -> dict[str, Limit]:
    """The kernels that tidy data needs, and their traffic in sizes of the input."""
    size = workload.nbytes
    return {
        f"{kernels} kernels always run": lambda ours, _: 0 < len(ours.always_run) <= kernels,
        f"they move {inputs} inputs": lambda ours, _: size < sum(ours.always_run) <= inputs * size,
    }


def _fit_entries(shape: tuple[int, int], entries: jax.Array) -> jaxpca.PCAResult:
    """Each holds its row, column and value."""
    x = BCOO((entries[:, 2], entries[:, :2].astype("int32")), shape=shape)
    return jaxpca.fit(x, 10)


def _fit_groups(count: int, x: jax.Array) -> jaxpca.PCAResult:
    """The first column stands in for the labels."""
    return jaxpca.fit_groups(x, x[:, 0].astype("int32"), 3, n_groups=count)


def _fit_kernel(kernel: jax.Array) -> jaxpca.KernelPCAResult:
    return jaxpca.fit_kernel(kernel, 10)


def _top_of_diagonal(diagonal: jax.Array) -> jaxpca.Eigenpairs:
    return jaxpca.eigenpairs(lambda v: diagonal * v, 10, like=diagonal)


def _sketch(chunks: jax.Array) -> jaxpca.PCAResult:
    def add(sketch: jaxpca.Moments, chunk: jax.Array) -> tuple[jaxpca.Moments, None]:
        return jaxpca.update_moments(sketch, chunk, decay=0.99), None

    empty = jaxpca.init_moments(chunks.shape[-1], rank=64)
    return jaxpca.fit_moments(jax.lax.scan(add, empty, chunks)[0], 16, ddof=0)


def _sketch_once(x: jax.Array) -> jaxpca.Moments:
    return jaxpca.update_moments(jaxpca.init_moments(x.shape[1], rank=16), x)


def _root(a: jax.Array) -> jax.Array:
    return jaxpca.matrix_function(jax.numpy.sqrt, a)


def h100_cases() -> Iterator[Case]:
    workloads = {name: workload.for_accelerator() for name, workload in WORKLOADS.items()}
    limits = {
        name: under(0.3 * workloads[name].nbytes / MB) for name in ("skinny", "tall", "images")
    }
    normals = workloads["normals"]
    limits["normals"] = under(normals.nbytes / MB) | always_runs(10, 4, normals)
    limits["normals"] |= {
        "no library call": lambda ours, _: not ours.calls_a_library,
        "no loop over elements": lambda ours, _: ours.longest_counted_loop <= 16,
    }
    limits["batch8"] = always_runs(100, 12.5, workloads["batch8"])
    limits["batch16"] = always_runs(195, 12.5, workloads["batch16"])
    for name, workload in workloads.items():
        yield Case("fit", workload, fitter(workload), limits.get(name, {}))
    for name in ("tall", "wide", "square", "normals", "batch8"):
        yield Case("grad", workloads[name], gradient(fitter(workloads[name])), {})
    tall = workloads["tall"]
    for solver in ("eigh", "svd", "jacobi", "topk"):
        fit = fitter(tall, solver=solver)
        yield Case(solver, tall, fit, {} if solver == "svd" else limits["tall"])
        yield Case(f"grad {solver}", tall, gradient(fit), {})
    many = Workload("many", (200_000, 40, 24), 24)
    tiled = {"32,768 matrices in a call": lambda ours, _: 0 < ours.largest_solver_batch <= 2**15}
    yield Case("eigh", many, fitter(many, solver="eigh"), tiled)
    yield Case("sharded eigh", many, fitter(many, solver="eigh"), tiled | _LOCAL, _BY_ELEMENTS)
    thin = Workload("thin", (100, 1000, 8), 8)
    yield Case("svd", thin, fitter(thin, solver="svd"), under(60))
    ascent = functools.partial(jaxpca.maximize_variance, n_components=tall.k)
    yield Case("ascent", tall, ascent, {})
    yield Case("grad ascent", tall, gradient(ascent), {})
    yield Case("eigenpairs", Workload("given", (2_000_000, 3, 3), 3), jaxpca.eigenpairs, {})
    labels = np.arange(tall.shape[0]) % 100 // 10 * 10  # which leaves most groups empty
    unfolded = {"no folding of the labels": lambda ours, plain: ours.seconds <= 100 * plain.seconds}
    yield Case("fit_groups", tall, lambda x: jaxpca.fit_groups(x, labels, 8), unfolded)
    for n, d, count in (1_000_000, 768, 1000), (10_000_000, 3, 500_000), (2000, 100_000, 20):
        rows = Workload(f"{n:,}×{d:,}", (n, d), 3)
        fit = functools.partial(_fit_groups, count)
        yield Case("fit_groups", rows, fit, under(6 * rows.nbytes / MB))
    yield Case("fit_kernel", Workload("kernel", (8000, 8000), 10), _fit_kernel, {})
    # A vector has as many entries as the input.
    yield Case("operator", Workload("diagonal", (10**5, 100), 10), _top_of_diagonal, under(6000))
    holed = Workload("holed", (20_000, 256), 8)
    yield Case("fit_missing", holed, lambda x: jaxpca.impute(jaxpca.fit_missing(x, 8), x), {})
    entries = Workload("entries", (2_000_000, 3), 1)
    for shape in (200_000, 100_000), (2_000_000, 8_000), (2_000_000, 1_000):
        fit = functools.partial(_fit_entries, shape)
        yield Case(f"sparse {shape[0]:,}×{shape[1]:,}", entries, fit, under(1000))
    yield Case("sketch", Workload("embeddings", (48, 128, 200_000), 16), _sketch, under(1000))
    for shape in (2048, 2048), (100_000, 8, 8):
        given = Workload("×".join(map(str, shape)), shape, 8)
        yield Case("grad matrix_function", given, jax.grad(lambda a: (_root(a) * a).sum()), {})
    yield from step_cases()


def in_a_step(workload: Workload, shards: float) -> dict[str, Limit]:
    shard = workload.nbytes / 8
    limits = under(shards * shard / MB)
    return limits | {"no gather of a shard's size": lambda ours, _: ours.largest_gather < shard}


def _power_step(x: jax.Array) -> jax.Array:
    return jaxpca.power_step(np.eye(32, x.shape[1], dtype="f4"), x)


def _fit_each_half(x: jax.Array) -> jax.Array:
    def fit(x: jax.Array) -> jax.Array:
        return jaxpca.fit(x, 16).explained_variance

    specs = {"in_specs": jax.P("data"), "out_specs": jax.P("data"), "axis_names": {"data"}}
    # On an Explicit mesh, the `shard_map` of JAX 0.10.2 would itself gather the other axis.
    with jax.sharding.use_abstract_mesh(jax.typeof(x).sharding.mesh):
        return jax.sharding.auto_axes(jax.shard_map(fit, **specs), out_sharding=jax.P("data"))(x)


def step_cases() -> Iterator[Case]:
    """On eight cards, with rows and columns both sharded."""
    square = Workload("activations", (81_920, 4096), 16)
    tall, wide = Workload("tokens", (2_000_000, 256), 16), Workload("voxels", (512, 2**20), 8)
    for workload in square, tall, wide:
        yield Case("step fit", workload, fitter(workload), in_a_step(workload, 4), _BOTH_WAYS)
    yield Case("step shard_map", square, _fit_each_half, in_a_step(square, 4), _BOTH_WAYS)
    yield Case("step power", square, _power_step, in_a_step(square, 4), _BOTH_WAYS)
    yield Case("step sketch", wide, _sketch_once, in_a_step(wide, 4), _BOTH_WAYS)
    leaf = Workload("leaf", (4096, 4096), 10)
    yield Case("step operator", leaf, _top_of_diagonal, in_a_step(leaf, 150), _BOTH_WAYS)


def mosaic_cases() -> Iterator[Case]:
    fused: dict[str, Limit] = {
        "one Mosaic kernel": lambda ours, _: len(ours.mosaic) == 1,
        "no spills": lambda ours, _: not any(kernel.spilled for kernel in ours.mosaic),
    }
    normals, *others = (WORKLOADS[n].for_accelerator() for n in ("normals", "batch8", "batch16"))
    for workload in normals, *others, Workload("batch11", (40_000, 37, 11), 11):
        yield Case("fit", workload, fitter(workload, implementation="mosaic"), fused)
    fit = functools.partial(jaxpca.fit, implementation="mosaic")
    yield Case("grad of vmap", normals, gradient(jax.vmap(fit)), fused)
    yield Case(
        "sharded", normals, fitter(normals, implementation="mosaic"), fused | _LOCAL, _BY_ELEMENTS
    )
    given = jax.vmap(functools.partial(jaxpca.fit_covariance, implementation="mosaic"))
    yield Case("fit_covariance", Workload("given", (100_000, 6, 6), 6), given, fused)
    pairs = functools.partial(jaxpca.eigenpairs, k=2, implementation="mosaic")
    yield Case("eigenpairs", Workload("given", (100_000, 8, 8), 2), pairs, fused)


def tpu_cases() -> Iterator[Case]:
    normals, images = (
        Workload("normals", (1_000_000, 16, 3), 3),
        Workload("images", (60_000, 784), 10),
    )
    small, batch = WORKLOADS["small"], WORKLOADS["batch8"]
    quick = {"half the compile time": lambda ours, plain: ours.seconds <= plain.seconds / 2}
    yield Case("fit", normals, fitter(normals), under(1000))
    yield Case("fit", images, fitter(images), quick)
    yield Case("fit", batch, fitter(batch), {})
    yield Case("grad", small, gradient(fitter(small)), {})
    yield Case("ascent", small, jaxpca.maximize_variance, {})


def refuses_float64(sharding: Any) -> bool:
    """With jaxpca's own message, and not the compiler's."""
    try:
        with jax.enable_x64(True):
            x = jax.ShapeDtypeStruct((256, 6), np.float64, sharding=sharding)
            jax.jit(jaxpca.fit).lower(x).compile()
    except TypeError as error:
        return "float64" in str(error)
    return False


def main() -> None:
    cases = {"h100": h100_cases, "mosaic": mosaic_cases, "tpu": tpu_cases}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=cases)
    parser.add_argument("--quick", action="store_true", help="only the programs that CI compiles")
    arguments = parser.parse_args()
    target = arguments.target
    devices = absent_devices(target)
    sharding = jax.sharding.make_single_device_sharding(devices[0])
    grid = np.reshape(absent_devices(target, 8) if target == "h100" else devices, (2, -1))
    mesh = jax.sharding.Mesh(grid, ("data", "model"), (jax.sharding.AxisType.Explicit,) * 2)

    def compile_for(function: Callable[[Any], Any], workload: Workload, place: Any) -> Compiled:
        start = time.perf_counter()
        x = jax.ShapeDtypeStruct(workload.shape, np.float32, sharding=place)
        with mosaic_kernels() as made:
            program = jax.jit(function).lower(x).compile()
        seconds = time.perf_counter() - start
        temporary = program.memory_analysis().temp_size_in_bytes
        return Compiled(temporary, seconds, program.as_text(), made)

    @functools.cache
    def plain_for(workload: Workload) -> Compiled:
        return compile_for(functools.partial(plain_jax, k=workload.k), workload, sharding)

    rows, breaches = [], []
    for name, workload, function, limits, split in cases[target]():
        if arguments.quick and f"{name} {workload.name}" not in QUICK[target]:
            continue
        progress(f"{name} {workload.name}")
        place = sharding if split is None else jax.NamedSharding(mesh, split)
        ours, plain = compile_for(function, workload, place), plain_for(workload)
        breaches += [
            f"{name} {workload.name}: {text}"
            for text, holds in limits.items()
            if not holds(ours, plain)
        ]
        rows.append(
            {
                "program": name,
                "workload": workload.name,
                "input MB": workload.nbytes / MB,
                "temp MB": ours.temporary / MB,
                "kernels": ours.kernels,
                "always run": len(ours.always_run),
                "their traffic / input": sum(ours.always_run) / workload.nbytes,
                "Mosaic registers": max((kernel.registers for kernel in ours.mosaic), default=None),
                "compile s": ours.seconds,
                "eigh(cov) temp MB": plain.temporary / MB,
                "its kernels": plain.kernels,
                "its compile s": plain.seconds,
                "limits": ", ".join(limits),
            }
        )
    if arguments.quick and len(rows) != len(QUICK[target]):
        breaches.append("each of the quick programs is compiled")
    if refuses_float64(sharding) != (target == "tpu"):
        breaches.append("float64 is refused on a TPU, and compiles elsewhere")
    print_table(f"Compiled for {target} with JAX {jax.__version__}, not run", rows)
    if breaches:
        raise SystemExit("\n".join(["These limits do not hold:", *breaches]))


if __name__ == "__main__":
    main()
