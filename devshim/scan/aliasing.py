"""Finds host buffers that are reused after a move, which on the CPU makes no copy."""

from __future__ import annotations

import ast
import re

from devshim.rewrite.transformer import shortened
from devshim.rewrite.tree import Function, Tree, last_name, text_of
from devshim.rules import CHANGES, Rule
from devshim.scan.findings import Place

_DEVICE = re.compile(r"dev|gpu|cuda|rank|^\d+$", re.IGNORECASE)
_MOVES = frozenset({"cuda", "to", "type", "as_tensor", "asarray"})
# What these give shares its memory with what they are given.
_WRAPPERS = frozenset({"from_numpy", "as_tensor", "frombuffer", "asarray"})
_VIEWS = frozenset("view reshape unsqueeze squeeze detach permute transpose t narrow float contiguous numpy".split())
_NOT_WRITES = frozenset("requires_grad_ share_memory_ detach_ squeeze_ unsqueeze_".split())
_WRITE_TO_ARGUMENT = frozenset({"copyto", "shuffle", "readinto", "recv_into"})


def rule(write: Place) -> Rule:
    line = f"cell {write.cell}, line {write.line}" if write.cell else f"line {write.line}"
    return Rule(
        CHANGES,
        f"makes no copy on the CPU, so it stays aliased with the host buffer, and the write in {line} changes both",
        'write .to("cuda", copy=True), or the results will be wrong',
    )


def at(tree: Tree, move: ast.Call) -> tuple[str, int] | None:
    """The move as text, and the line of a write that a GPU would keep from the other tensor."""
    sent = _sent_to_device(move)
    buffer = sent and _memory_of(sent)
    if buffer is None:
        return None
    holder = tree.parent[move]
    while isinstance(holder, ast.Attribute) and holder.attr in _VIEWS:
        holder = tree.parent[tree.parent[holder]]
    target = holder.targets[0] if isinstance(holder, ast.Assign) else getattr(holder, "target", None)
    copy = target if isinstance(target, ast.Name | ast.Attribute) else None
    if copy and ast.unparse(copy) == ast.unparse(buffer):
        return None
    is_kept = isinstance(target, ast.Attribute | ast.Subscript) or _is_stored(holder)
    is_kept = is_kept or (copy is not None and any(_is_stored(tree.parent[use]) for use in _mentions(tree, copy, move)))
    if copy is None and not is_kept:
        return None
    write = _write_to_buffer(tree, move, buffer, copy, is_kept)
    if write is None and copy is not None:
        write = _seen_write(tree, move, copy, buffer, False)
    return (shortened(move), write) if write else None


def _write_to_buffer(tree: Tree, move: ast.Call, buffer: ast.expr, copy: ast.expr | None, is_kept: bool) -> int | None:
    # `buffer = torch.from_numpy(array)` is written through `array` too.
    values = [tree.assigned_value(binding) for binding in tree.bindings(buffer)]
    origin = _memory_of(values[0]) if len(values) == 1 and isinstance(values[0], ast.Call) else None
    for name in filter(None, (buffer, origin)):
        if line := _seen_write(tree, move, name, copy, is_kept):
            return line
    return None


def _seen_write(tree: Tree, move: ast.Call, written: ast.expr, read: ast.expr | None, is_kept: bool) -> int | None:
    """The line of a write to one name after the move, whose effect is then seen through the other."""
    bound = [node.lineno for node in tree.bindings(written) if _rebinds(tree, node, written)]  # type: ignore[attr-defined]
    reads = [node.lineno for node in _mentions(tree, read, move)] if read else []
    loop = next((node for node in tree.ancestors(move) if isinstance(node, ast.For | ast.While | Function)), None)
    start, end = (loop.lineno, loop.end_lineno or 0) if isinstance(loop, ast.For | ast.While) else (0, -1)
    after = move.end_lineno or move.lineno
    augmented = [node for node in tree.bindings(written) if isinstance(tree.parent[node], ast.AugAssign)]
    for node in (*_mentions(tree, written, move), *augmented):
        if not isinstance(node, ast.expr) or not _is_written(tree, node):
            continue
        line = node.lineno
        if line > after and not any(after < other <= line for other in bound):
            if is_kept or any(other > line for other in reads):
                return line
        elif is_kept and start <= line <= end and not any(start <= other <= end for other in bound):
            return line  # In the loop's next round.
        elif is_kept and _is_refilled(tree, move, node):
            return line
    return None


def _is_refilled(tree: Tree, move: ast.Call, write: ast.expr) -> bool:
    """Whether a function fills and sends a buffer that outlives it, so that its next call overwrites this one's."""
    function = tree.enclosing(move, ast.FunctionDef)
    return (
        function is not None
        and function is tree.enclosing(write, ast.FunctionDef)
        and bool(bindings := tree.bindings(write))
        and all(tree.enclosing(binding, ast.FunctionDef) is not function for binding in bindings)
    )


def _rebinds(tree: Tree, binding: ast.AST, name: ast.expr) -> bool:
    is_same = not isinstance(binding, ast.Attribute) or ast.unparse(binding) == ast.unparse(name)
    return is_same and not isinstance(tree.parent[binding], ast.AugAssign)


def _mentions(tree: Tree, name: ast.expr, move: ast.Call) -> list[ast.expr]:
    if isinstance(name, ast.Name):
        return tree.uses(name)
    owner, text = tree.enclosing(move, ast.ClassDef), ast.unparse(name)
    return [use for use in tree.uses(name) if tree.enclosing(use, ast.ClassDef) is owner and ast.unparse(use) == text]


def _sent_to_device(call: ast.Call) -> ast.expr | None:
    """What the call moves, if it is a move that may give back the memory that it was given."""
    function = last_name(call.func)
    if function not in _MOVES:
        return None
    keywords = {keyword.arg: keyword.value for keyword in call.keywords}
    if "copy" in keywords and ast.unparse(keywords["copy"]) != "False":
        return None
    if function in _WRAPPERS:
        return call.args[0] if call.args and _is_device(keywords.get("device")) else None
    moves = function == "cuda" or _is_device(call.args[0] if call.args else keywords.get("device"))
    return call.func.value if moves and isinstance(call.func, ast.Attribute) else None


def _is_device(node: ast.expr | None) -> bool:
    return node is not None and bool(_DEVICE.search(text := ast.unparse(node))) and not text.endswith("device('cpu')")


def _memory_of(node: ast.expr) -> ast.expr | None:
    """The variable whose memory an expression looks into."""
    while not isinstance(node, ast.Name | ast.Attribute):
        if isinstance(node, ast.Subscript):
            node = node.value
        elif isinstance(node, ast.Call) and last_name(node.func) in _WRAPPERS and node.args:
            node = node.args[0]
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _VIEWS:
            node = node.func.value
        else:
            return None
    return node


def _is_stored(parent: ast.AST) -> bool:
    is_added = isinstance(parent, ast.Call) and last_name(parent.func) in ("append", "put", "insert", "appendleft")
    return is_added or isinstance(parent, ast.Return | ast.Yield)


def _is_written(tree: Tree, node: ast.AST) -> bool:
    parent = tree.parent[node]
    while (isinstance(parent, ast.Subscript) and parent.value is node) or last_name(parent) == "data":
        node, parent = parent, tree.parent[parent]
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            # `batch["image"] = ...` replaces an entry, and writes to no tensor.
            return text_of(node.slice) is None and not _replaces_entry(parent, node)
    if isinstance(parent, ast.Attribute):
        return parent.attr == "fill" or _is_in_place(parent.attr)
    if isinstance(parent, ast.Call) and parent.args[:1] == [node]:
        return last_name(parent.func) in _WRITE_TO_ARGUMENT or _is_in_place(last_name(parent.func))
    return (isinstance(parent, ast.AugAssign) and parent.target is node) or getattr(parent, "arg", "") == "out"


def _replaces_entry(statement: ast.AST, entry: ast.Subscript) -> bool:
    value = statement.value if isinstance(statement, ast.Assign) else None
    is_move = isinstance(value, ast.Call) and last_name(value.func) in ("cuda", "to")
    return is_move and ast.unparse(value or entry).startswith(ast.unparse(entry))


def _is_in_place(method: str) -> bool:
    return method.endswith("_") and not method.endswith("__") and method not in _NOT_WRITES
