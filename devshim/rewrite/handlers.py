"""Reads whether a `try` gives the program a way round a failure."""

from __future__ import annotations

import ast

from devshim.rewrite import branches
from devshim.rewrite.guards import only_defers_failure
from devshim.rewrite.tree import Tree, last_name

IMPORT_ERRORS = {"ImportError", "ModuleNotFoundError"}
CATCH_ALLS = {"Exception", "BaseException"}


def is_guarded(tree: Tree, node: ast.AST, errors: set[str], weigh_guards: bool = False) -> bool:
    """With `weigh_guards`, a `try` that only puts the failure off does not count."""
    for parent in tree.ancestors(node):
        if isinstance(parent, ast.FunctionDef | ast.AsyncFunctionDef):
            break
        if isinstance(parent, ast.Try) and node in parent.body and fallbacks(parent, errors):
            return not (weigh_guards and only_defers_failure(tree, parent))
        if isinstance(parent, ast.With) and suppresses(parent, errors):
            return True
        node = parent
    return False


def fallbacks(attempt: ast.Try, errors: set[str]) -> list[ast.ExceptHandler]:
    # `except ImportError: raise SystemExit("install triton")` is no fallback.
    return [
        handler
        for handler in attempt.handlers
        if (_names(handler.type) if handler.type else {"BaseException"}) & errors and not branches.stops(handler.body)
    ]


def suppresses(block: ast.With, errors: set[str]) -> bool:
    return any({"suppress"} < (names := _names(item)) and names & errors for item in block.items)


def _names(node: ast.AST) -> set[str]:
    return {last_name(part) for part in ast.walk(node)}
