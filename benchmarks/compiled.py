"""What can be read from a program that XLA has compiled."""

import functools
import math
import re
from dataclasses import dataclass

from benchmarks.absent import Kernel

_KERNEL = re.compile(r"= (.*?) (?:fusion|custom-call|copy)\((.*?)\)")


def _bytes(types: str) -> int:
    arrays = re.findall(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]", types)
    return sum(
        int(bits or 8) // 8 * math.prod(int(side) for side in sides.split(",") if side)
        for bits, sides in arrays
    )


@dataclass(frozen=True)
class Compiled:
    temporary: int
    seconds: float
    text: str
    mosaic: list[Kernel]

    @property
    def kernels(self) -> int:
        """In the program, including branches that are seldom taken."""
        return len(re.findall(r" (?:fusion|custom-call)\(", self.text))

    @property
    def calls_a_library(self) -> bool:
        return bool(re.search(r'custom_call_target="[^"]*(?:solver|cublas)', self.text))

    @property
    def largest_solver_batch(self) -> int:
        """The most matrices that one call of cuSOLVER gets."""
        calls = re.findall(r'= \(?f32\[(\d+),\d+,\d+\].*custom_call_target="cusolver', self.text)
        return max(map(int, calls), default=0)

    @property
    def largest_gather(self) -> int:
        """In bytes. An asynchronous one lists its operand too."""
        results = re.findall(r"= (.*?) all-gather(?:-start)?\(", self.text)
        return max((_bytes(a) for types in results for a in types.split(", ")), default=0)

    @property
    def longest_counted_loop(self) -> int:
        return max(map(int, re.findall(r'known_trip_count":\{"n":"(\d+)', self.text)), default=0)

    @functools.cached_property
    def always_run(self) -> list[int]:
        """The bytes of the operands and results of each kernel that no branch or loop can skip."""
        bodies = dict(re.findall(r"^(ENTRY|%\S+) .*?\n(.*?)^\}", self.text, re.M | re.S))
        types = dict(re.findall(r"(%\S+) = (.*?) [a-z-]+\(", self.text))

        def kernels_in(body: str) -> list[int]:
            moved = []
            for line in body.splitlines():
                if kernel := _KERNEL.search(line):
                    operands = (types[name] for name in set(re.findall(r"%[\w.-]+", kernel[2])))
                    moved.append(_bytes(kernel[1]) + sum(map(_bytes, operands)))
                elif loop := re.search(r"condition=(%[\w.-]+), body=(%[\w.-]+)", line):
                    trips = re.search(r'known_trip_count":\{"n":"(\d+)', line)
                    moved += kernels_in(bodies[loop[1]])
                    moved += kernels_in(bodies[loop[2]]) * int(trips[1]) if trips else []
                elif call := re.search(r" call\(.*(?:to_apply|calls)=(%[\w.-]+)", line):
                    moved += kernels_in(bodies[call[1]])
            return moved

        return kernels_in(bodies["ENTRY"])
