"""Reads what a `setup.py` would do without CUDA. It imports no torch, since pip's own process asks too."""

from __future__ import annotations

import ast
import os
import re
from pathlib import Path


class SetupScript:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder, path = Path(folder), Path(folder, "setup.py")
        self._source = path.read_bytes() if path.is_file() else b""

    def has_only_cuda_code(self) -> bool:
        """Whether it builds a CUDA extension, and has no real code for the CPU to build in its place."""
        if b"CUDAExtension" not in self._source:
            return False
        try:
            tree = ast.parse(self._source)
        except SyntaxError:
            return False  # Python reports that when it runs the script.
        if not _uses(tree, "CppExtension"):
            return _uses(tree, "CUDAExtension")
        return any(_insists_on_cuda(node) for node in ast.walk(tree) if isinstance(node, ast.If))

    def needs_thrust(self) -> bool:
        sources = self._folder.rglob("*.cu*") if self.has_only_cuda_code() else ()
        return any(b"thrust/" in path.read_bytes() for path in sources if path.is_file())

    def switches(self) -> dict[str, str]:
        """Some scripts download a wheel for CUDA, or leave their kernels out, unless such a variable is set."""
        names = re.findall(rb"""["'](\w+_(?:FORCE|KEEP_CUDA)_BUILD)["']""", self._source)
        return {name.decode(): "TRUE" for name in names if name.decode() not in os.environ}


def _uses(tree: ast.AST, name: str) -> bool:
    return any(name in (getattr(node, "id", None), getattr(node, "attr", None)) for node in ast.walk(tree))


def _insists_on_cuda(branch: ast.If) -> bool:
    if not any(_uses(step, "CUDAExtension") for step in branch.body):
        return False
    otherwise = branch.orelse
    while len(otherwise) == 1 and isinstance(otherwise[0], ast.If) and otherwise[0].orelse:
        otherwise = otherwise[0].orelse
    steps = [node for step in otherwise for node in ast.walk(step)]
    return any(isinstance(node, ast.Raise | ast.Return) for node in steps) and not any(
        _uses(step, "CppExtension") for step in otherwise
    )
