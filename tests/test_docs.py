"""The code in the README, the manual, the docstrings and the examples all runs."""

import doctest
import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxpca
import jaxpca.plot
import jaxpca.sklearn
from tests.reference import ROOT, dataset, f32, pca

BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if BLOCK.search(page.read_text())
]
MODULES = jaxpca, jaxpca.plot, jaxpca.sklearn
PUBLIC = {name: getattr(module, name) for module in MODULES for name in module.__all__}


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page):
    exec(compile("\n".join(BLOCK.findall(page.read_text())), page.name, "exec"), {})


def test_the_reference_has_every_public_name():
    page = (ROOT / "docs/api.md").read_text()
    entries = re.findall(r"^::: (\S+)", page, re.MULTILINE)
    names = [f"{module.__name__}.{name}" for module in MODULES for name in module.__all__]
    assert sorted(entries) == sorted([*names, "jaxpca.flax"])
    assert re.findall(r"^\| `([\w.]+)", page, re.MULTILINE) == [
        entry.removeprefix("jaxpca.") for entry in entries
    ]


def test_the_files_and_functions_that_the_architecture_names_exist():
    page = (ROOT / "docs/architecture.md").read_text()
    places = re.findall(r"`(_\w+/[\w/]+\.py)`(?:: `(\w+)`)?", page)
    assert len(places) > 20
    for path, function in places:
        source = (ROOT / "jaxpca" / path).read_text()
        assert not function or f"def {function}(" in source, (path, function)


@pytest.mark.parametrize("name", PUBLIC)
def test_docstring(name):
    names = {"jax": jax, "jnp": jax.numpy, "np": np, "jaxpca": jaxpca, "x": dataset("iris")}
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, names, name, None, None)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def test_demo(capsys):
    assert example("demo")["error"] == pytest.approx(pca(dataset("digits"))[0][10:].sum(), rel=1e-5)
    assert f"All converged: True\nDevice: {jax.devices()[0].device_kind}" in capsys.readouterr().out


def test_sphere_picture():
    result = example("sphere_picture")
    assert abs(result["path"][-1] @ result["axes"][0]) > 0.99
    assert Path("sphere.png").read_bytes().startswith(b"\x89PNG")


def test_ascent():
    result = example("ascent")
    assert result["angles"].max() < 1e-3 and result["report"].certified


def test_outlier_scores():
    assert min(example("outlier_scores")["caught"].values()) > 0.9


def test_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [
        sys.executable,
        str(ROOT / "examples" / "multi_process.py"),
        "--coordinator",
        address,
    ]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"}
    environment["JAX_NUM_CPU_DEVICES"] = "2"
    processes = [
        subprocess.Popen([*command, rank, "2"], env=environment, stdout=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    try:
        outputs = [process.communicate(timeout=120)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    parts = [np.random.default_rng(i).normal(size=(4000, 8)) * range(8, 0, -1) + i for i in (0, 1)]
    for output in outputs:
        variances = f32(re.search("Variances: (.*)", output)[1].split())
        np.testing.assert_allclose(variances, pca(f32(np.vstack(parts)), 3)[0], rtol=1e-5)
        assert float(output.split()[-1]) < 1e-4
