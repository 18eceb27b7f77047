"""Reads the source around a running frame, for what one file's rewrite cannot know: its callers."""

from __future__ import annotations

import ast
import functools
import linecache
import warnings
from types import CodeType, FrameType

from devshim.notices import program_frames
from devshim.rewrite.decisions import Decision, decide
from devshim.rewrite.handlers import CATCH_ALLS, IMPORT_ERRORS, is_guarded
from devshim.rewrite.tree import Tree, last_name


def source_tree(path: str) -> Tree | None:
    return _parse("".join(linecache.getlines(path)))


@functools.lru_cache(maxsize=32)
def _parse(source: str) -> Tree | None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python gave them when it compiled this source.
        try:
            return Tree(ast.parse(source)) if source else None
        except (SyntaxError, ValueError, RecursionError):
            return None  # The file has changed since.


@functools.lru_cache(maxsize=4096)
def decide_call(
    path: str, line: int, columns: tuple[int | None, ...], function: str, positive: bool
) -> Decision | None:
    """The decision for a call to `function`, or a read of that property, on the given line."""
    tree = source_tree(path)
    if tree is None:
        return None
    found = [node for node in tree.nodes if isinstance(node, ast.Call | ast.Attribute) and _spans(node, line)]
    named = [node for node in found if last_name(node.func if isinstance(node, ast.Call) else node) == function]
    exact = [node for node in found if (node.col_offset, node.end_col_offset) == columns]
    return decide(tree, (exact or named)[0], positive) if exact or named else None


def has_fallback(importing: bool, weigh_guards: bool = False) -> bool:
    """Whether the program is inside a `try` that is there to catch this import's or build's failure."""
    catch_alls = CATCH_ALLS if importing else CATCH_ALLS | {"RuntimeError"}
    in_helper = not importing
    for depth, frame in enumerate(program_frames()):
        tree, statement = _current_statement(frame)
        if tree is not None and statement is not None:
            # A catch-all around a whole main() is no fallback. One around the import or the build is,
            # also where that is done by a helper, as in `extension = build()`.
            by_helper = in_helper and depth <= 2 and isinstance(statement, ast.Assign | ast.Return)
            direct = depth == 0 or by_helper or _imports(statement)
            if is_guarded(tree, statement, IMPORT_ERRORS | catch_alls if direct else IMPORT_ERRORS, weigh_guards):
                return True
        in_helper = in_helper and frame.f_code.co_name != "<module>"
    return False


def seeds_host_next() -> bool:
    """Whether the program's next step, apart from other seeding, is `torch.manual_seed`."""
    frame = next(program_frames(), None)
    tree, statement = _current_statement(frame) if frame else (None, None)
    if tree is None or statement is None:
        return False
    later = tree.following(statement)
    if isinstance(parent := tree.parent[statement], ast.If):
        later = later + tree.following(parent)
    for call in (node for step in later for node in ast.walk(step) if isinstance(node, ast.Call)):
        if tree.imported_name(call.func) in ("torch.manual_seed", "torch.random.manual_seed"):
            return True
        if "seed" not in last_name(call.func) and last_name(call.func) not in ("str", "int", "is_available"):
            break
    return False


def _current_statement(frame: FrameType) -> tuple[Tree | None, ast.stmt | None]:
    return _statement_at(frame.f_code.co_filename, frame.f_code, frame.f_lineno)


# An import inside `forward` asks at every call. The code is in the key because a reloaded file has other lines.
@functools.lru_cache(maxsize=256)
def _statement_at(path: str, code: CodeType, line: int) -> tuple[Tree | None, ast.stmt | None]:
    tree = source_tree(path)
    nodes = reversed(tree.nodes) if tree else ()
    return tree, next((node for node in nodes if isinstance(node, ast.stmt) and _spans(node, line)), None)


def _spans(node: ast.expr | ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)


def _imports(statement: ast.stmt) -> bool:
    return any(
        isinstance(node, ast.Import | ast.ImportFrom) or last_name(node) in ("import_module", "__import__")
        for node in ast.walk(statement)
    )
