"""Reads the calls that build a program's own extensions."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from devshim.core.rules import CHANGES, Rule
from devshim.custom_kernels.cuda import spellings
from devshim.custom_kernels.cuda.syntax import Source
from devshim.rewrite.tree import Tree, last_name, text_of

MODULE = "torch.utils.cpp_extension."
SUFFIXES = (".cu", ".cuh")


def name_of(call: ast.Call) -> str:
    return text_of(_argument(call, 0, "name") or call) or ""


def builds_cuda(tree: Tree, call: ast.Call) -> bool:
    """True also where the sources are not spelled out."""
    function = (tree.imported_name(call.func) or "").removeprefix(MODULE)
    if function == "CUDAExtension" or _is_given(_argument(call, None, "with_cuda")):
        return True
    if function == "load_inline":
        return _is_given(_argument(call, 2, "cuda_sources"))
    sources = _argument(call, 1, "sources")
    texts = [text for node in spelled_out(tree, sources) if (text := text_of(node))] if sources else []
    return any(text.endswith(SUFFIXES) for text in texts) or not any(
        text.endswith((".cpp", ".cc", ".c", ".cxx")) for text in texts
    )


def unsupported_in(path: Path) -> Iterator[tuple[int, str, Rule]]:
    """The first line that has each thing which a build for the CPU lacks."""
    code = Source(path.read_text(encoding="latin-1")).code
    rule = Rule(CHANGES, "cannot run on the CPU", "if the program needs this code, choose a plain PyTorch path")
    for pattern, name in spellings.UNSUPPORTED.items():
        if found := re.search(pattern, code):
            yield code.count("\n", 0, found.start()) + 1, name, rule


def spelled_out(tree: Tree, value: ast.expr) -> list[ast.AST]:
    """The nodes of an expression, and of what its variables were set to."""
    found = list(ast.walk(value))
    seen: set[ast.AST] = set()
    for node in found:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            for binding in set(tree.bindings(node)) - seen:
                seen.add(binding)
                statement = tree.parent[binding]
                if isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign) and statement.value:
                    found += ast.walk(statement.value)
                for use in tree.uses(binding):
                    if last_name(method := tree.parent[use]) in ("append", "extend") and method not in seen:
                        seen.add(method)
                        found += ast.walk(tree.parent[method])
    return found


def _argument(call: ast.Call, position: int | None, name: str) -> ast.expr | None:
    if position is not None and position < len(call.args):
        return call.args[position]
    return next((keyword.value for keyword in call.keywords if keyword.arg == name), None)


def _is_given(value: ast.expr | None) -> bool:
    return value is not None and ast.unparse(value) not in ("None", "False", "[]", "''")
