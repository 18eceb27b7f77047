"""Finds the CUDA-only package or operator behind an error."""

from __future__ import annotations

import ast
import re
import sys
import traceback
from collections.abc import Iterator

from devshim.cli.install import left_out
from devshim.cli.scan.rulebook import Rulebook
from devshim.core import plugins, scope
from devshim.core.rules import BLOCKS
from devshim.core.state import state
from devshim.hardware.machine import Machine
from devshim.hooks import portable
from devshim.rewrite.tree import Tree
from devshim.runtime import call_sites

_NO_KERNEL = re.compile(r"Could not run '(\w+)::([.\w]+)' with arguments from the '(?:CPU|PrivateUse1)' backend")


def cause_of(error: Exception) -> str | None:
    steps = list(traceback.walk_tb(error.__traceback__))
    if "devshim" in str(error) or type(error).__module__.startswith("devshim") or not steps:
        return None
    if match := _NO_KERNEL.match(str(error)):
        name = f"torch.ops.{match[1]}.{match[2]}"
        if cause := _what_blocks(name):
            return cause
        has_kernel = re.search(r"only available for these backends: \[[^]]*\bCUDA\b", str(error))
        return has_kernel and f"{name} has a kernel only for CUDA; choose a plain PyTorch path if there is one"
    frame, line = steps[-1]
    is_import = isinstance(error, ImportError) and error.name
    path = frame.f_code.co_filename
    failed = [str(getattr(error, "name", ""))] if is_import else list(_guarded_imports(error, path, line))
    if cause := _left_out(error, failed):
        return cause
    for module in failed:
        package, user = module.partition(".")[0], str(frame.f_globals.get("__name__"))
        if package in state.options.exclude:
            continue
        if portable.is_supplied(package):
            include = package if scope.wants_file(user, frame.f_code.co_filename) else user.partition(".")[0]
            return f"{package} needs CUDA; to give this code devshim's portable version, add `--include {include}`"
        if sys.modules.get(module) is None and (cause := _what_blocks(module)):
            return cause if is_import else f"the import of {module} failed earlier, and was caught: {cause}"
    return None


def _what_blocks(name: str) -> str | None:
    assert state.session is not None
    rule = Rulebook(plugins.load_backend(state.session.backend_module), Machine(), state.session.details).for_name(name)
    return f"{name} {rule.text}; {rule.fix}" if rule is not None and rule.grade == BLOCKS else None


def _left_out(error: Exception, modules: list[str]) -> str | None:
    if part := re.match(r"cannot import name '(\w+)' from (?:partially initialized module )?'([\w.]+)'", str(error)):
        modules = [f"{part[2]}.{part[1]}"]
    name = next((each for each in left_out.names() if each in modules and each not in sys.modules), None)
    return name and (
        f"{name} is a CUDA extension, which `devshim install` could not build for this device; "
        "choose the program's plain PyTorch path if it has one"
    )


def _guarded_imports(error: Exception, path: str, line: int) -> Iterator[str]:
    """The modules of each `try` that sets a name which the failing line reads."""
    tree = call_sites.source_tree(path)
    statements = [node for node in tree.nodes if isinstance(node, ast.stmt)] if tree else []
    around = [node for node in statements if node.lineno <= line <= (node.end_lineno or 0)]
    if tree is None or not around:
        return
    statement = max(around, key=lambda node: node.lineno)
    if isinstance(statement, ast.Assert):
        read: ast.AST = statement.test
    elif isinstance(statement, ast.Raise) and isinstance(parent := tree.parent[statement], ast.If):
        read = parent.test
    elif isinstance(error, NameError) or "'NoneType'" in str(error):
        read = statement
    else:
        return
    for name in (node for node in ast.walk(read) if isinstance(node, ast.Name)):
        if not isinstance(error, NameError) or name.id == error.name:
            yield from _imports_beside(tree, tree.bindings(name), may_follow=True)


def _imports_beside(tree: Tree, bindings: list[ast.AST], may_follow: bool) -> Iterator[str]:
    for binding in bindings:
        if (guard := tree.enclosing(binding, ast.Try)) and tree.scope(guard) is tree.scope(binding):
            for node in (node for step in guard.body for node in ast.walk(step)):
                if isinstance(node, ast.Import):
                    yield from (alias.name for alias in node.names)
                elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                    yield node.module
        elif may_follow and isinstance(binding, ast.alias) and isinstance(step := tree.parent[binding], ast.ImportFrom):
            # The `try` is in another of the program's files.
            for name, module in list(sys.modules.items()):
                is_meant = name == step.module or (step.level and name.endswith(f".{step.module}"))
                if is_meant and (other := call_sites.source_tree(str(getattr(module, "__file__", "")))):
                    yield from _imports_beside(other, _global_bindings(other, binding.name), may_follow=False)


def _global_bindings(tree: Tree, name: str) -> list[ast.AST]:
    targets = (node for node in tree.nodes if isinstance(node, ast.Name) and node.id == name)
    return next((tree.bindings(node) for node in targets if tree.scope(node) is tree.root), [])
