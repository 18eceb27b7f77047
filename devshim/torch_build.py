"""Reads which torch is installed without importing it."""

from __future__ import annotations

import ast
import os
from importlib.util import find_spec
from typing import NamedTuple


class TorchBuild(NamedTuple):
    folder: str
    version: str
    # The CUDA or HIP version that it was built for, if any.
    cuda: str | None
    hip: str | None


def installed_torch() -> TorchBuild | None:
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    folder = os.path.dirname(spec.origin)
    try:
        with open(os.path.join(folder, "version.py"), "rb") as file:
            statements = ast.parse(file.read()).body
    except (OSError, SyntaxError):
        return None
    values = {}
    for node in statements:
        if isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(node.value, ast.Constant):
            name = node.targets[0] if isinstance(node, ast.Assign) else node.target
            values[ast.unparse(name)] = str(node.value.value) if node.value.value else None
    return TorchBuild(folder, values.get("__version__") or "unknown", values.get("cuda"), values.get("hip"))
