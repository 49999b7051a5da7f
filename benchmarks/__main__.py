"""Time jaxpca beside its peers, on whichever device JAX has."""

import argparse
import json
import os
from pathlib import Path

# The peers need their share of a GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

from benchmarks.fits import measure_fit
from benchmarks.machine import describe_machine
from benchmarks.peers import PEERS
from benchmarks.studies import STUDIES
from benchmarks.timing import print_table, progress
from benchmarks.workloads import WORKLOADS, on_cpu, sized
from jaxpca._base.platforms import force_platform
from jaxpca._engine.tuning import TUNING

TITLES = {"first_call": "The first call", "from_numpy": "From NumPy", "untidy": "Untidy data"}


def main() -> None:
    default = [
        *WORKLOADS,
        "first_call",
        "first_use",
        "eigenpairs",
        "hessian",
        "groups",
        "power",
        "matrix_function",
        "sketch",
        "sketch_memory",
        "transform",
        "untidy",
        *(
            ["from_numpy", "host_memory", "gradients", "ascent", "missing", "kernels"]
            if on_cpu()
            else []
        ),
    ]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        help=f"any of {', '.join([*WORKLOADS, *STUDIES])} (default: {', '.join(default)})",
    )
    parser.add_argument("--json", type=Path, default=Path("benchmark.json"), help="the result file")
    parser.add_argument("--turns", type=int, default=7, help="how often each contender is timed")
    parser.add_argument("--peers", nargs="+", default=[""], help="such as: jax torch sklearn")
    parser.add_argument("--plans", choices=TUNING, help="rehearse another platform's plans here")
    args = parser.parse_args()
    if unknown := set(args.names) - {*WORKLOADS, *STUDIES}:
        parser.error(f"unknown names {sorted(unknown)}; choose from {[*WORKLOADS, *STUDIES]}")
    with force_platform(args.plans):
        run(args, args.names or default)


def run(args: argparse.Namespace, names: list[str]) -> None:
    machine = describe_machine()
    print_table(f"JAX {machine['versions']['jax']}", [machine])
    peers = [peer for peer in PEERS if peer.name.startswith(tuple(args.peers))]
    tables: dict[str, list[dict]] = {}
    for name in names:
        if name in WORKLOADS:
            table, rows = "fit", [measure_fit(sized(name), peers, machine, args.turns)]
        else:
            progress(name)
            table, rows = name, STUDIES[name](args.turns)
        for row in rows:  # saved at once, so that a run that is cut short keeps what it has
            tables.setdefault(table, []).append(row)
            args.json.write_text(json.dumps({"machine": machine, **tables}, indent=1) + "\n")
    for name, rows in tables.items():
        print_table(TITLES.get(name, name), rows)
    print(f"Written to {args.json}")
    if any(row.get("promise") == "BROKEN" for rows in tables.values() for row in rows):
        raise SystemExit("The accuracy promise was broken.")


if __name__ == "__main__":
    main()
