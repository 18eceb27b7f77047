"""Reads the source around a running frame."""

from __future__ import annotations

import ast
import functools
import itertools
import linecache
import sys
import warnings
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import TYPE_CHECKING, Any

from devshim.core.logging import is_installed, program_frames
from devshim.core.state import state

if TYPE_CHECKING:
    from devshim.rewrite.tree import Tree

_MAX_SITES = 16384
# By the code's id, which stays its own since the entry holds it, and the instruction.
_sites: dict[tuple[int, int], tuple[CodeType, Tree | None, ast.expr | None]] = {}


def source_tree(path: str) -> Tree | None:
    linecache.checkcache(path)
    return _parse("".join(linecache.getlines(path)))


@functools.lru_cache(maxsize=32)
def _parse(source: str | bytes) -> Tree | None:
    from devshim.rewrite.tree import Tree

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python gave them when it compiled this source.
        try:
            return Tree(ast.parse(source)) if source else None
        except (SyntaxError, ValueError, RecursionError):
            return None  # The file has changed since.


def site(frame: FrameType) -> tuple[Tree | None, ast.expr | None]:
    """The call or the attribute that a frame is evaluating, if its source can be read."""
    code = frame.f_code
    if (key := (id(code), frame.f_lasti)) not in _sites:
        if len(_sites) >= _MAX_SITES:
            _sites.clear()
        tree = tree_of(code)
        _sites[key] = code, tree, _node_at(tree, code, frame.f_lasti, frame.f_lineno) if tree else None
    return _sites[key][1:]


def tree_of(code: CodeType) -> Tree | None:
    text = state.script_texts.get(code.co_filename)
    return source_tree(code.co_filename) if text is None else _parse(text)


def _node_at(tree: Tree, code: CodeType, offset: int, line: int) -> ast.expr | None:
    from devshim.rewrite.tree import last_name

    if sys.version_info >= (3, 11):
        _, end_line, _, end_column = next(itertools.islice(code.co_positions(), offset // 2, None))
        found = [node for node in _by_last_line(tree).get(end_line, ()) if node.end_col_offset == end_column]
    else:
        found = _on_line(tree, code, offset, line)
    # The file may have been edited since, and other code may go by its name.
    known = {"", *code.co_names, *code.co_varnames, *code.co_freevars, *code.co_cellvars}
    return found[0] if len(found) == 1 and last_name(getattr(found[0], "func", found[0])) in known else None


def _on_line(tree: Tree, code: CodeType, offset: int, line: int) -> list[ast.expr]:
    """Python 3.10 has no columns. A call, or a read of an attribute, is found by its turn among those of its line."""
    import dis

    steps, at = [], 0
    for step in dis.get_instructions(code):
        at = step.starts_line or at
        steps += [step] if at == line else []
    running, nodes = next((step for step in steps if step.offset == offset), None), _by_last_line(tree).get(line, [])
    if running is None:
        return []
    if not running.opname.startswith("CALL"):
        action = running.opname.partition("_")[0]
        alike = [step for step in steps if step.opname in (f"{action}_ATTR", f"{action}_METHOD")]
        alike = [step for step in alike if step.argval == running.argval]
        named = [node for node in nodes if isinstance(node, ast.Attribute) and node.attr == running.argval]
        named = [node for node in named if isinstance(node.ctx, ast.Store) == (action == "STORE")]
        named.sort(key=lambda node: node.end_col_offset or 0)
        # A conditional expression does not run from left to right.
        is_in_order = len(named) == len(alike) and not any(tree.enclosing(node, ast.IfExp) for node in named)
        return [named[alike.index(running)]] if is_in_order and running in alike else [*named]
    made = [step for step in steps if step.opname.startswith("CALL")]
    calls = sorted((node for node in nodes if isinstance(node, ast.Call)), key=lambda node: node.end_col_offset or 0)
    # Rewriting adds calls before those of the source, so they are counted from the end.
    later = len(made) - made.index(running)
    return [calls[-later]] if later <= len(calls) and (later == 1 or len(made) == len(calls)) else []


@functools.lru_cache(maxsize=32)
def _by_last_line(tree: Tree) -> dict[int | None, list[ast.expr]]:
    found: dict[int | None, list[ast.expr]] = {}
    for node in tree.nodes:
        if isinstance(node, ast.Call | ast.Attribute):
            found.setdefault(node.end_lineno, []).append(node)
    return found


def catches(frame: FrameType, error: str) -> bool:
    """Whether what the frame is running stands right inside a `try` that has a way round this error."""
    from devshim.rewrite import handlers

    if not getattr(frame.f_code, "co_exceptiontable", True):
        return False
    tree, node = site(frame)
    statement = tree.enclosing(node, ast.stmt) if tree and node else None
    attempt = tree.parent[statement] if tree and statement else None
    is_alone = isinstance(attempt, ast.Try) and attempt.body == [statement]
    return (
        isinstance(attempt, ast.Try)
        and statement in attempt.body
        and bool(handlers.fallbacks(attempt, {error, *(handlers.CATCH_ALLS if is_alone else ())}))
    )


def call_as(frame: FrameType, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function from a frame that passes for this one, so that its warnings name the program's line."""
    skip = getattr(sys.modules.get("torch._dynamo.eval_frame"), "skip_code", None)
    code = _relay(frame.f_code.co_filename, frame.f_code.co_name, frame.f_lineno, skip)
    return FunctionType(code, frame.f_globals)(function, args, kwargs)


@functools.lru_cache(maxsize=1024)
def _relay(path: str, name: str, line: int | None, hide_from_dynamo: Callable[[CodeType], None] | None) -> CodeType:
    tree = ast.parse("lambda function, args, kwargs: function(*args, **kwargs)", mode="eval")
    for node in ast.walk(tree.body):
        vars(node).update(lineno=line or 1, end_lineno=line or 1, col_offset=-1, end_col_offset=-1)
    code: CodeType = compile(tree, path, "eval").co_consts[0]
    code = code.replace(co_name=name)
    if hide_from_dynamo is not None:
        # A compiled frame passes its NumPy arguments to `torch.as_tensor`, which would come back here without end.
        hide_from_dynamo(code)
    return code


def has_fallback(importing: bool, weigh_guards: bool = False) -> bool:
    """Whether the program is inside a `try` that is there to catch this import's or build's failure."""
    from devshim.rewrite.handlers import CATCH_ALLS, IMPORT_ERRORS, is_guarded

    catch_alls = CATCH_ALLS if importing else CATCH_ALLS | {"RuntimeError"}
    in_helper, packages = not importing, set()
    for depth, frame in enumerate(program_frames()):
        # A library that calls the program, as a test runner does, knows nothing of its builds.
        packages.add(str(frame.f_globals.get("__name__")).partition(".")[0])
        in_helper = in_helper and (len(packages) == 1 or not is_installed(frame))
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
    from devshim.rewrite.tree import last_name

    return any(
        isinstance(node, ast.Import | ast.ImportFrom) or last_name(node) in ("import_module", "__import__")
        for node in ast.walk(statement)
    )
