"""Rules on who imports whom. `lint-imports` checks the package's layers."""

import ast
from graphlib import TopologicalSorter

import grimp
from helpers import ROOT


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            dotted = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
            yield from ".".join(dotted).split(".")


def test_the_package_has_no_import_cycle():
    """Unlike the linter's contract, this sees those through an `__init__` or for types alone."""
    graph = grimp.build_graph("chairlift", cache_dir=None)
    imported = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    del imported["chairlift"]  # grimp takes `from chairlift import _native` for an import of it
    assert len(list(TopologicalSorter(imported).static_order())) > 100  # a cycle would raise


def test_no_test_module_is_imported():
    """What tests share belongs in a helper module, so that each can move or go by itself."""
    paths = sorted((ROOT / "tests").rglob("*.py"))
    tests = {path.stem for path in paths if path.stem.startswith(("test_", "conftest"))}
    assert [(path.name, name) for path in paths for name in imports(path) if name in tests] == []
