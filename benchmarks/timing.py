"""Timing contenders in turns, and printing what was found."""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import jax

from benchmarks.workloads import on_cpu

# A contender this many times slower than the fastest, and slow outright, is timed in one turn only.
_HOPELESS, _SLOW_SECONDS = 8, 0.5
_TURN_SECONDS = 0.1
# BLAS and OpenMP threads spin for a while after a call, and would slow the next contender.
_SETTLE_SECONDS = 0.12


def progress(message: str) -> None:
    print(f"  .. {message}", file=sys.stderr, flush=True)


def seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def in_turns(calls: dict[str, Callable[[], Any]], turns: int) -> dict[str, float]:
    """The median milliseconds of calls that are already warm."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(turns):
        best = min((min(times) for times in samples.values() if times), default=0)
        for name, call in calls.items():
            if turn and min(samples[name]) > max(_HOPELESS * best, _SLOW_SECONDS):
                continue
            if on_cpu():
                time.sleep(_SETTLE_SECONDS)
            end = time.perf_counter() + _TURN_SECONDS
            samples[name].append(seconds(call))
            while time.perf_counter() < end:
                samples[name].append(seconds(call))
    return {name: 1e3 * statistics.median(times) for name, times in samples.items()}


def race(calls: dict[str, Callable[[], Any]], turns: int) -> dict[str, float]:
    """Warm up, then time in turns."""
    for call in calls.values():
        seconds(call)
    return in_turns(calls, turns)


def temporary_bytes(function: Callable[..., Any], *args: Any) -> int:
    return jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    return "-" if value is None else str(value)


def print_table(title: str, rows: list[dict[str, Any]]) -> None:
    """Print the rows as a Markdown table, without their nested details."""
    if not rows:
        return
    columns = [name for name, value in rows[0].items() if not isinstance(value, dict)]
    cells = [columns, *([_cell(row.get(name)) for name in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    lines = (" | ".join(map(str.ljust, line, widths)) for line in cells)
    print(f"\n{title}\n", *(f"| {line} |" for line in lines), "", sep="\n", flush=True)
