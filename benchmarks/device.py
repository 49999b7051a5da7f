"""Test and time jaxpca on a GPU or TPU, from the checkout, under XLA's default flags.

Each step has a process of its own, so a crash or a lack of memory costs only that step. It writes
a log as it goes, and a benchmark also writes its figures after every row.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.workloads import WORKLOADS

CHECKOUT = Path(__file__).parents[1]
_API_TESTS = "values bad_input transform moments sketch ascent verify missing sparse power"
_API_TESTS += " operators groups kernels compare stiff"
TESTS = [
    *(f"tests/{folder}" for folder in ("fused", "engine", "solvers", "autodiff", "host")),
    *(f"tests/api/test_{name}.py" for name in _API_TESTS.split()),
    "tests/test_properties.py",
    "tests/test_default_flags.py",
]
# Those that are short come first.
STUDIES = "power matrix_function eigenpairs untidy groups hessian transform sketch sketch_memory"
STUDIES += " from_numpy first_call"
PARTS = ("batches", "mosaic", "tests", "fits", "studies")


class Step(NamedTuple):
    name: str
    arguments: list[str]  # Python's
    limit: float = 1800  # seconds


def require_accelerator() -> str:
    """Asked of another process, because only one at a time may hold a TPU."""
    ask = [sys.executable, "-c", "import jax; print(jax.default_backend())"]
    probe = subprocess.run(ask, stdout=subprocess.PIPE, text=True, check=False)
    backend = probe.stdout.strip()
    if probe.returncode or backend == "cpu":
        raise SystemExit(
            "JAX found no GPU or TPU, and would fall back to the CPU. Install the extra 'cuda' or "
            "'tpu', and check that JAX_PLATFORMS is not set to cpu."
        )
    os.environ["JAX_PLATFORMS"] = {"gpu": "cuda"}.get(backend, backend) + ",cpu"  # or else fail
    return backend


def parts(backend: str, folder: Path, options: list[str]) -> dict[str, list[Step]]:
    def benchmarks(*names: str) -> list[Step]:
        start = ["-m", "benchmarks"]
        return [Step(n, [*start, n, "--json", str(folder / f"{n}.json"), *options]) for n in names]

    gpu, pytest = backend == "gpu", ["-m", "pytest", "-v", "--tb=short"]
    if gpu and importlib.util.find_spec("xdist"):
        pytest += ["-n", str(min(os.cpu_count() or 1, 16)), "--dist", "worksteal"]
    implementations = benchmarks("xla", "mosaic") if gpu else benchmarks("xla")
    kernel = Step("mosaic-tests", [*pytest, "tests/fused", "--mosaic=device"])
    return {
        "batches": [step._replace(limit=85) for step in implementations],
        "mosaic": [kernel] if gpu else [],
        "tests": [Step("tests", [*pytest, "--sample", *TESTS])],
        "fits": benchmarks(*WORKLOADS),
        "studies": benchmarks(*STUDIES.split()),
    }


def rehearsal(folder: Path, options: list[str]) -> dict[str, list[Step]]:
    """A GPU's steps on the CPU. Its plans run once, at the CPU's sizes, and tests are collected."""
    options = ["--plans", "gpu", "--turns", "1", "--peers", "jax", *options]

    def rehearsed(step: Step) -> Step:
        if "pytest" in step.arguments:
            return step._replace(arguments=[*step.arguments, "--collect-only", "-qq"])
        # Mosaic needs a card. Its step is the same code as the one for XLA.
        return Step(step.name, ["xla" if word == "mosaic" else word for word in step.arguments])

    os.environ["JAX_PLATFORMS"] = "cpu"
    return {
        part: list(map(rehearsed, steps)) for part, steps in parts("gpu", folder, options).items()
    }


def passes(step: Step, folder: Path) -> bool:
    path, start = folder / f"{step.name}.log", time.perf_counter()
    env = os.environ | {"XLA_FLAGS": "", "JAXPCA_DEFAULT_FLAGS": "1"}
    with path.open("w") as log:
        try:
            command = [sys.executable, "-u", *step.arguments]
            subprocess.check_call(
                command, cwd=CHECKOUT, env=env, stdout=log, stderr=log, timeout=step.limit
            )
            outcome = "ok"
        except subprocess.TimeoutExpired:
            outcome = "out of time"
        except subprocess.CalledProcessError as error:
            outcome = f"failed with status {error.returncode}"
        print(f"== {step.name}: {outcome}, after {time.perf_counter() - start:.0f} s", file=log)
    print(*path.read_text(errors="replace").splitlines()[-12:], sep="\n", flush=True)
    return outcome == "ok"


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.device",
        description=__doc__,
        epilog="Other options go to the benchmark.",
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--out", type=Path, default=Path("device"), help="the result folder")
    parser.add_argument("--dry-run", action="store_true", help="rehearse the steps on the CPU")
    args, options = parser.parse_known_args()
    folder = args.out.resolve()
    if args.dry_run:
        steps = rehearsal(folder, options)
    else:
        steps = parts(require_accelerator(), folder, options)
    folder.mkdir(parents=True, exist_ok=True)
    failed = [step.name for part in args.parts for step in steps[part] if not passes(step, folder)]
    print(f"Written to {folder}")
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
