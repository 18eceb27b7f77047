"""The rules of the layout that import-linter cannot hold."""

import ast
import graphlib

import grimp
import pytest
from conftest import ROOT

from devshim.hardware.selection import ranked_backends


def test_few_modules_lie_loose():
    assert len(list((ROOT / "devshim").glob("*.py"))) <= 6


def test_only_backends_compare_a_backends_name():
    # "cpu" and "cuda" are torch's device types too, so those count only beside the word "backend".
    names, found = {backend.name for _, backend in ranked_backends()}, []
    for path in (*(ROOT / "devshim").rglob("*.py"), *(ROOT / "patches").rglob("*.py")):
        for node in (node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.Compare)):
            compared = names & {each.value for each in ast.walk(node) if isinstance(each, ast.Constant)}
            if compared - {"cpu", "cuda"} or (compared and "backend" in ast.unparse(node)):
                found.append(f"{path.name}:{node.lineno}")
    assert found == []


def test_there_are_no_import_cycles(monkeypatch):
    """Imports inside functions count too."""
    monkeypatch.syspath_prepend(ROOT)
    packages = "devshim", "backends", "patches"
    graph = grimp.build_graph(*packages, exclude_type_checking_imports=True, cache_dir=None)
    # The public functions in devshim/__init__.py import the rest when they are called.
    imports = {name: graph.find_modules_directly_imported_by(name) - {name} for name in graph.modules - {"devshim"}}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 300


def test_a_wheel_gets_every_package_and_data_file():
    """An editable install hides what is missing from these lists."""
    settings = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    homes = {"devshim": "devshim", "devshim.backends": "backends", "devshim.patches": "patches"}
    files = [(home, path) for home, folder in homes.items() for path in (ROOT / folder).rglob("*") if path.is_file()]
    names = {path: ".".join([home, *path.parent.relative_to(ROOT / homes[home]).parts]) for home, path in files}
    assert {name for path, name in names.items() if path.suffix == ".py"} == set(settings["packages"])
    folders = {name: path.parent for path, name in names.items()}
    data = settings["package-data"]
    shipped = {path for name, patterns in data.items() for pattern in patterns for path in folders[name].glob(pattern)}
    # The quantized kernels and DirectML's shader library are compiled when the wheel is built.
    others = {path for path in names if path.suffix not in (".py", ".pyc", ".dll") and "quantization" not in path.parts}
    assert others == shipped
