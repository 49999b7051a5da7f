"""The benchmark's plumbing. Nothing here depends on how long anything takes."""

import os
import subprocess
import sys

from benchmarks.fits import measure_fit
from benchmarks.peers import PEERS, Peer
from benchmarks.workloads import Workload
from tests.reference import ROOT


def test_only_an_exact_peer_sets_the_ratio():
    def absent(host, k):
        raise ImportError

    inexact = Peer("inexact", lambda host, k: lambda: (None, host[0, :k]))
    peers = [inexact, Peer("absent", absent), *(peer for peer in PEERS if peer.name == "numpy")]
    row = measure_fit(Workload("tiny", (150, 4), 2), peers, {"gflops": 1, "gbytes": 1}, turns=1)
    assert row["fastest peer"] == "numpy" and row["promise"] == "kept"
    assert row["contenders"]["absent"]["note"] == "absent"


def test_the_device_command_refuses_a_cpu():
    run = subprocess.run(
        [sys.executable, "-m", "benchmarks.device"],
        cwd=ROOT,
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 1 and "no GPU or TPU" in run.stderr
