"""Devices that are not there, for which XLA and Mosaic can still compile."""

import contextlib
import functools
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
from jax.experimental import topologies

from jaxpca._fused import mosaic


@functools.cache
def absent_devices(target: str, cards: int = 2) -> list[Any]:
    """Four v5e chips for "tpu", and otherwise so many H100s."""
    jax.devices()  # loads the plugins
    if target == "tpu":
        return topologies.get_topology_desc("v5e:2x2", "tpu").devices
    card = Path(__file__).with_name("h100.textproto").read_text()
    return topologies.get_topology_desc(
        platform="cuda", topology=f"1x1x{cards}", target_config=card
    ).devices


class Kernel(NamedTuple):
    ptx: str
    registers: int
    spilled: int  # bytes
    parameters: list[int]  # which operand or result each is: they come in the order of first use


@contextlib.contextmanager
def mosaic_kernels() -> Iterator[list[Kernel]]:
    """Lets Mosaic compile for the absent H100s. Afterwards the list holds what it made."""
    kernels: list[Kernel] = []
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=folder),
        mock.patch.object(mosaic, "cards", lambda: absent_devices("h100")),
    ):
        yield kernels
        for path in Path(folder).glob("*.ptxas"):
            patterns = r"Used (\d+) registers", r"(\d+) bytes spill stores"
            figures = (max(map(int, re.findall(p, path.read_text()))) for p in patterns)
            passes = path.with_suffix(".mlir-passes.log").read_text()
            launch = re.findall(r"gpu.launch_func .* args\((.*?)\)", passes)[-1]
            values = list(map(int, re.findall(r"%(\d+)", launch)))
            order = list(map(sorted(values).index, values))
            kernels.append(Kernel(path.with_suffix(".ptx").read_text(), *figures, order))
