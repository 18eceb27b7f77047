"""Recognises the expressions with which code checks whether something is on a CUDA device."""

from __future__ import annotations

import ast
import functools
import re
from typing import NamedTuple

from devshim.rewrite import branches
from devshim.rewrite.tree import Tree, last_name, text_of

_DEVICE_NAME = re.compile(r"(^|_)dev(ice)?(_type|_str)?$|^device_", re.IGNORECASE)
_AVAILABILITY = ("torch.cuda.is_available", "torch.accelerator.is_available", "torch.cuda.device_count")
_MOVE = re.compile(r"\.(cpu|cuda|to)\([^()]*\)")
_ASSERTIONS = {"assertTrue": True, "_assert": True, "_check": True, "assertFalse": False}


class Check(NamedTuple):
    node: ast.expr
    # Whether the expression is true, rather than false, on CUDA.
    on_cuda: bool


def check_at(tree: Tree, node: ast.AST) -> Check | None:
    if isinstance(node, ast.Attribute) and node.attr in ("is_cuda", "is_cpu") and isinstance(node.ctx, ast.Load):
        return Check(node, node.attr == "is_cuda")
    if isinstance(node, ast.Compare) and len(node.ops) == 1:
        return _comparison(tree, node)
    if not isinstance(node, ast.Call):
        return None
    function, args = node.func, node.args
    if tree.imported_name(function) in _AVAILABILITY:
        return (
            None if isinstance(tree.parent[node], ast.Compare) and "count" in last_name(function) else Check(node, True)
        )
    if tree.is_builtin(function, "isinstance") and len(args) == 2:
        return Check(node, True) if re.fullmatch(r"torch\.cuda\.\w+Tensor", tree.imported_name(args[1]) or "") else None
    if tree.is_builtin(function, "getattr") and len(args) > 1:
        return Check(node, True) if text_of(args[1]) == "is_cuda" else None
    if isinstance(function, ast.Attribute) and function.attr == "startswith" and len(args) == 1:
        named = named_device(tree, args[0])
        return Check(node, named == "cuda") if named and is_device(tree, function.value) else None
    return None


def _comparison(tree: Tree, node: ast.Compare) -> Check | None:
    left, operator, right = node.left, node.ops[0], node.comparators[0]
    is_index = isinstance(left, ast.Call) and last_name(left.func) == "get_device"
    is_index = is_index or (isinstance(left, ast.Attribute) and left.attr == "index" and is_device(tree, left.value))
    is_count = isinstance(left, ast.Call) and tree.imported_name(left.func) == "torch.cuda.device_count"
    if is_index or is_count:
        values = (0, None if isinstance(left, ast.Attribute) else -1) if is_index else (1, 0)
        with_cuda, without = (_compared(value, operator, right) for value in values)
        return Check(node, with_cuda) if with_cuda is not None and with_cuda != bool(without) else None
    if not isinstance(operator, ast.Eq | ast.NotEq | ast.In | ast.NotIn):
        return None
    for subject, other in ((left, right), (right, left)):
        if (named := named_device(tree, other)) and is_device(tree, subject):
            return Check(node, isinstance(operator, ast.Eq | ast.In) == (named == "cuda"))
    return None


def _compared(value: int | None, operator: ast.cmpop, right: ast.expr) -> bool | None:
    other = {"0": 0, "1": 1, "-1": -1, "None": None}.get(ast.unparse(right), "")
    if other == "":
        return None
    if isinstance(operator, ast.Eq | ast.Is | ast.NotEq | ast.IsNot):
        return (value == other) == isinstance(operator, ast.Eq | ast.Is)
    if not isinstance(value, int) or not isinstance(other, int):
        return None
    results = {ast.Gt: value > other, ast.GtE: value >= other, ast.Lt: value < other, ast.LtE: value <= other}
    return results.get(type(operator))


def is_device(tree: Tree, node: ast.AST, follow: bool = True) -> bool:
    """Whether an expression gives a device, its type or its name."""
    if isinstance(node, ast.Attribute) and node.attr == "type":
        return is_device(tree, node.value, follow)
    if isinstance(node, ast.Call):
        if tree.is_builtin(node.func, "str") or tree.imported_name(node.func) == "torch.device":
            return len(node.args) == 1 and is_device(tree, node.args[0], follow)
        return isinstance(node.func, ast.Attribute) and node.func.attr == "type" and not node.args
    if not isinstance(node, ast.Name | ast.Attribute):
        return False
    # Its first binding says what kind of thing a variable holds.
    value = next(map(tree.assigned_value, tree.bindings(node)), None) if follow else None
    return bool(_DEVICE_NAME.search(last_name(node))) or (value is not None and is_device(tree, value, False))


def named_device(tree: Tree, node: ast.AST) -> str | None:
    """ "cuda" or "cpu", if an expression spells out one of them."""
    if isinstance(node, ast.Call) and tree.imported_name(node.func) == "torch.device" and node.args:
        return named_device(tree, node.args[0])
    if isinstance(node, ast.JoinedStr) and node.values:
        return named_device(tree, node.values[0])
    if isinstance(node, ast.Tuple | ast.List | ast.Set):
        found = {named_device(tree, element) for element in node.elts} - {None}
        return found.pop() if len(found) == 1 else None
    text = text_of(node) or ""
    return "cuda" if re.match(r"(torch\.)?cuda\b", text) else "cpu" if text == "cpu" else None


def outward(tree: Tree, check: Check) -> Check | None:
    """The expression around a check that passes its truth on, as `not`, `and` and `all(...)` do."""
    node, on_cuda = check
    parent = tree.parent[node]
    if isinstance(parent, ast.UnaryOp) and isinstance(parent.op, ast.Not):
        return Check(parent, not on_cuda)
    if isinstance(parent, ast.Compare) and len(parent.ops) == 1 and parent.left is node:
        other = getattr(parent.comparators[0], "value", None)
        if isinstance(other, bool):
            return Check(parent, on_cuda == (isinstance(parent.ops[0], ast.Eq | ast.Is) == other))
    if isinstance(parent, ast.GeneratorExp | ast.ListComp | ast.List | ast.Tuple):
        parent = tree.parent[parent]
        return (
            Check(parent, on_cuda)
            if isinstance(parent, ast.Call) and tree.is_builtin(parent.func, "all", "any")
            else None
        )
    if isinstance(parent, ast.Call) and tree.is_builtin(parent.func, "bool"):
        return Check(parent, on_cuda)
    is_bitwise = isinstance(parent, ast.BinOp) and isinstance(parent.op, ast.BitAnd | ast.BitOr)
    return (
        Check(parent, on_cuda)
        if isinstance(parent, ast.expr) and (is_bitwise or isinstance(parent, ast.BoolOp))
        else None
    )


def whole_test(tree: Tree, check: Check) -> Check:
    while outer := outward(tree, check):
        check = outer
    return check


@functools.lru_cache(maxsize=4096)
def check_around(tree: Tree, read: ast.expr) -> Check | None:
    """The check for which a tensor's `.device`, `.is_cuda` or the like is being read."""
    node: ast.AST = read
    for _ in range(5):
        if check := check_at(tree, node):
            return check
        parent = tree.parent[node]
        if is_device(tree, node, False) and isinstance(node, ast.expr) and _selects(tree, parent, node):
            return Check(node, True)
        if not isinstance(parent, ast.Attribute | ast.Compare | ast.Call):
            break
        node = parent
    return None


def _selects(tree: Tree, parent: ast.AST, node: ast.AST) -> bool:
    if isinstance(parent, ast.Match):
        patterns = (each for case in parent.cases for each in ast.walk(case.pattern))
        return not all(_is_other_device(tree, each.value) for each in patterns if isinstance(each, ast.MatchValue))
    return isinstance(parent, ast.Subscript) and parent.slice is node


def _is_other_device(tree: Tree, node: ast.expr) -> bool:
    """Such as "xpu" or `torch.device("meta")`, which neither side equals."""
    if isinstance(node, ast.Call) and last_name(node.func) == "device" and node.args:
        node = node.args[0]
    return text_of(node) is not None and named_device(tree, node) is None


@functools.lru_cache(maxsize=4096)
def needs_cuda(tree: Tree, check: Check) -> bool | None:
    """True if the program stops unless the answer is CUDA, False if it stops on CUDA, and None if it goes on."""
    test, on_cuda = whole_test(tree, check)
    parent = tree.parent[test]
    if isinstance(parent, ast.Assert) and parent.test is test:
        return on_cuda
    if isinstance(parent, ast.Call) and last_name(parent.func) in _ASSERTIONS:
        return on_cuda == _ASSERTIONS[last_name(parent.func)]
    if isinstance(parent, ast.If) and branches.stops(parent.body) != branches.stops(parent.orelse):
        return on_cuda != branches.stops(parent.body)
    return None


@functools.lru_cache(maxsize=4096)
def only_guards_move(tree: Tree, check: Check) -> bool | None:
    """For `if x.is_cuda: x = x.cpu()`, the answer that leads to the move, which then finds the side for itself."""
    test, on_cuda = whole_test(tree, check)
    branch = tree.parent[test]
    if not isinstance(branch, ast.If | ast.IfExp) or branch.test is not test:
        return None
    sides = [side if isinstance(side, list) else [side] for side in (branch.body, branch.orelse)]
    body, orelse = ("\n".join(map(ast.unparse, side[:2])) for side in sides)
    for text, other, leads_here in ((body, orelse, on_cuda), (orelse, body, not on_cuda)):
        unmoved = _MOVE.sub("", text)
        target, _, value = unmoved.partition(" = ")
        if unmoved != text and (unmoved == other or (not other and target == value)):
            return leads_here
    return None


@functools.lru_cache(maxsize=4096)
def comparison_around(tree: Tree, read: ast.expr) -> tuple[Check, ast.expr] | None:
    """For the `x.device` of `x.device == y.device`: that test, true if they are equal, and the other device."""
    parent = tree.parent[read]
    node, parent = (parent, tree.parent[parent]) if last_name(parent) == "type" else (read, parent)
    if not isinstance(parent, ast.Compare) or len(parent.ops) > 1 or not isinstance(parent.ops[0], ast.Eq | ast.NotEq):
        return None
    other = parent.left if parent.left is not node else parent.comparators[0]
    if _is_other_device(tree, other):
        return None
    is_type = isinstance(other, ast.Attribute) and other.attr == "type"
    return Check(parent, isinstance(parent.ops[0], ast.Eq)), getattr(other, "value", other) if is_type else other
