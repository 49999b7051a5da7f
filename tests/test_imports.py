"""Imports go one way: down the folders that the manual lists, and in no circle inside one."""

import ast
import graphlib
import re

import pytest

from tests.reference import ROOT

SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(
        ".__init__"
    ): path.read_text()
    for path in ROOT.glob("jaxpca/**/*.py")
}


def imported(source, modules):
    """The modules of the package that a source imports, also from inside its functions."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "A relative import would go unseen."
            children = [f"{node.module}.{alias.name}" for alias in node.names]
            names += [child if child in modules else node.module for child in children]
    return set(names) & set(modules)


def sort(sources):
    graph = {name: imported(source, sources) for name, source in sources.items()}
    return list(graphlib.TopologicalSorter(graph).static_order())


def test_there_is_no_cycle():
    order = sort(SOURCES)
    assert order.index("jaxpca._engine.plan") < order.index("jaxpca._engine.run")
    planted = SOURCES["jaxpca._engine.plan"] + "def f(): from jaxpca._engine import run"
    with pytest.raises(graphlib.CycleError):
        sort(SOURCES | {"jaxpca._engine.plan": planted})


def test_no_folder_imports_from_one_above():
    folders = re.findall(
        r"^\| `(_\w+)/`", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE
    )
    assert set(folders) == {path.parent.name for path in ROOT.glob("jaxpca/*/__init__.py")}

    def depth(module):
        return next((i for i, folder in enumerate(folders) if folder in module.split(".")), -1)

    for name, source in SOURCES.items():
        assert not [other for other in imported(source, SOURCES) if depth(other) < depth(name)], (
            name
        )
