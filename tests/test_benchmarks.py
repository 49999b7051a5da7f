"""The benchmark's plumbing. Nothing here depends on how long anything takes."""

import itertools
import json
import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

from benchmarks import __main__ as benchmark
from benchmarks import device
from benchmarks.fits import measure_fit
from benchmarks.peers import PEERS, Peer, by_eigh
from benchmarks.tuning import EXACT, judge, tuned
from benchmarks.workloads import Truth, Workload
from tests.reference import ROOT, normal, with_spectrum


def test_only_an_exact_peer_sets_the_ratio():
    def absent(host, k):
        raise ImportError

    def greedy(host, k):
        """It is exact once, and then out of memory."""
        return mock.Mock(side_effect=[numpy.prepare(host, k)(), MemoryError()])

    (numpy,) = (peer for peer in PEERS if peer.name == "numpy")
    inexact = Peer("inexact", lambda host, k: lambda: (host[:k].T, host[0, :k]))
    peers = [inexact, Peer("absent", absent), Peer("greedy", greedy), numpy]
    row = measure_fit(Workload("tiny", (150, 4), 2), peers, {"gflops": 1, "gbytes": 1}, turns=1)
    assert row["fastest peer"] == "numpy" and row["promise"] == "kept"
    assert row["fastest under jit"] is None
    assert row["contenders"]["absent"]["note"] == "absent"
    assert row["contenders"]["greedy"]["note"] == "failed: MemoryError()"


def test_the_second_ratio_is_over_a_peer_that_runs_under_jit():
    peers = [peer for peer in PEERS if peer.name in ("jax", "numpy")]
    times = {"jaxpca": 2.0, "numpy": 1.0, "jax": 3.0}
    with mock.patch("benchmarks.fits.in_turns", return_value=times):
        row = measure_fit(Workload("tiny", (150, 4), 2), peers, {"gflops": 1, "gbytes": 1}, turns=1)
    assert (row["fastest peer"], row["ratio"]) == ("numpy", 0.5)
    assert (row["fastest under jit"], row["jit ratio"]) == ("jax", 1.5)


def test_a_study_that_fails_keeps_its_rows(tmp_path, monkeypatch):
    def study(turns):
        yield {"ms": 1.0}
        raise MemoryError

    monkeypatch.setitem(benchmark.STUDIES, "study", study)
    monkeypatch.setattr(benchmark, "describe_machine", lambda: {"versions": {"jax": ""}})
    monkeypatch.setattr(sys, "argv", ["", "study", "--json", str(tmp_path / "rows.json")])
    with pytest.raises(MemoryError):
        benchmark.main()
    assert json.loads((tmp_path / "rows.json").read_text())["study"] == [{"ms": 1.0}]


def test_the_device_command_outlives_its_steps(tmp_path, monkeypatch):
    steps = [
        device.Step("killed", ["-c", "import os; print('so far'); os.kill(os.getpid(), 9)"]),
        device.Step("hung", ["-c", "import time; time.sleep(100)"], limit=0.1),
        device.Step("flags", ["-c", "import os; print([os.environ['XLA_FLAGS']])"]),
    ]
    monkeypatch.setattr(device, "require_accelerator", lambda: "gpu")
    monkeypatch.setattr(device, "parts", lambda *_: {"mosaic": steps})
    monkeypatch.setattr(sys, "argv", ["", "--parts", "mosaic", "--out", str(tmp_path)])
    with pytest.raises(SystemExit, match=r"Failed: killed, hung\.$"):
        device.main()
    assert (tmp_path / "killed.log").read_text().startswith("so far\n== killed: failed")
    assert (tmp_path / "flags.log").read_text().startswith("['']\n== flags: ok")


def test_a_dry_run_finds_every_test_and_study_of_a_device(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", os.environ.get("JAX_PLATFORMS", ""))
    steps = list(itertools.chain(*device.rehearsal(tmp_path, []).values()))
    paths = [word for step in steps for word in step.arguments if word.startswith("tests/")]
    names = {step.arguments[2] for step in steps if step.arguments[1] == "benchmarks"}
    assert paths and all((ROOT / path).exists() for path in paths)
    assert names and names <= {*benchmark.WORKLOADS, *benchmark.STUDIES}


def test_the_device_command_refuses_a_cpu():
    run = subprocess.run(
        [sys.executable, "-m", "benchmarks.device"],
        cwd=ROOT,
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 1 and "no GPU or TPU" in run.stderr


def test_a_randomised_peer_is_tuned_for_both_accuracies():
    def power_method(host, k, width=None, iterations=0):
        y = (host - host.mean(0)).astype(float)
        basis = normal((host.shape[1], width or k), float)
        for _ in range(iterations + 1):
            basis = np.linalg.qr(y.T @ (y @ basis))[0]
        vectors, values = by_eigh(y @ basis, k, np.linalg.eigh)
        return lambda: (basis @ vectors, values)

    host = with_spectrum(200, 100)
    truth = Truth(host, 3)
    with mock.patch("benchmarks.tuning.seconds", side_effect=itertools.count()):  # the first wins
        settings = tuned(Peer("power", power_method, tunable=True), host, truth, np.inf)
        loose, strict = (judge(peer.prepare(host, 3), truth) for peer in settings)
    assert judge(power_method(host, 3), truth)["error"] > EXACT >= loose["error"]
    assert strict["promise"] and not loose["promise"]
