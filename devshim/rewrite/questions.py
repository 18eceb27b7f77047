"""Recognises the places where code asks whether something is on a CUDA device."""

from __future__ import annotations

import ast
import re
from enum import Enum, auto
from typing import NamedTuple

from devshim.rewrite.tree import Tree, last_name, text_of


class Form(Enum):
    FLAG = auto()  # x.is_cuda, x.is_cpu, getattr(x, "is_cuda", False)
    INDEX = auto()  # x.get_device(), x.device.index
    COMPARISON = auto()  # x.device.type == "cuda", x.device == device, "cuda" in str(x.device)
    AVAILABILITY = auto()  # torch.cuda.is_available(), isinstance(x, torch.cuda.FloatTensor)


class Comparison(NamedTuple):
    left: ast.expr
    operator: str
    right: ast.expr
    # For each side: "" if it is no device, else "device" or "text", with "held " in front if it may
    # be one that the program chose rather than one read from a tensor.
    kinds: tuple[str, str]
    # What the other side spells out: "cuda", "cpu", or None if only known at run time.
    literal: str | None


class Question(NamedTuple):
    node: ast.expr
    form: Form
    # Whether the expression is true, rather than false, on CUDA.
    positive: bool = True
    # The tensor or device of which a flag or an index is read.
    subject: ast.expr | None = None
    comparison: Comparison | None = None

    @property
    def is_about_tensor(self) -> bool:
        kinds = self.comparison.kinds if self.comparison else ()
        return self.subject is not None or "device" in kinds or "text" in kinds


_OPERATORS = {ast.Eq: "==", ast.NotEq: "!=", ast.In: "in", ast.NotIn: "not in"}
_ASSERTIONS = {"assertEqual": "==", "assertNotEqual": "!=", "assertIn": "in"}
_DEVICE_NAME = re.compile(r"(^|_)dev(ice)?(_type|_str)?$|^device_")
# Their `.device` is a setting, not the place of a tensor.
_SETTINGS = re.compile(r"(^|_)(args?|opts?|options|cfg|conf|config|flags|hparams|hps|settings)$", re.IGNORECASE)


def question_at(tree: Tree, node: ast.AST) -> Question | None:
    if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
        if node.attr in ("is_cuda", "is_cpu"):
            return Question(node, Form.FLAG, node.attr == "is_cuda", node.value)
        if node.attr == "index" and _kind(tree, node.value) == "device" and not _is_called(tree, node):
            return Question(node, Form.INDEX, _index_polarity(tree, node), node.value)
    elif isinstance(node, ast.Compare) and len(node.ops) == 1 and type(node.ops[0]) in _OPERATORS:
        return _comparison(tree, node, node.left, _OPERATORS[type(node.ops[0])], node.comparators[0])
    elif isinstance(node, ast.Call) and not node.keywords and not any(isinstance(a, ast.Starred) for a in node.args):
        return _call(tree, node)
    return None


def _call(tree: Tree, node: ast.Call) -> Question | None:
    function, args = node.func, node.args
    if tree.imported_name(function) in ("torch.cuda.is_available", "torch.accelerator.is_available"):
        return Question(node, Form.AVAILABILITY)
    if tree.is_builtin(function, "isinstance") and len(args) == 2:
        is_type = re.fullmatch(r"torch\.cuda\.\w+Tensor", tree.imported_name(args[1]) or "")
        return Question(node, Form.AVAILABILITY) if is_type else None
    if tree.is_builtin(function, "getattr") and len(args) > 1 and text_of(args[1]) == "is_cuda":
        return Question(node, Form.FLAG, True, args[0])
    if not isinstance(function, ast.Attribute):
        return None
    if function.attr == "get_device" and not args:
        return Question(node, Form.INDEX, _index_polarity(tree, node), function.value)
    if function.attr == "startswith" and len(args) == 1 and _literal(tree, args[0]):
        return _comparison(tree, node, function.value, "startswith", args[0])
    if function.attr in _ASSERTIONS and len(args) >= 2:
        return _comparison(tree, node, args[0], _ASSERTIONS[function.attr], args[1])
    return None


def _comparison(tree: Tree, node: ast.expr, left: ast.expr, operator: str, right: ast.expr) -> Question | None:
    kinds = _kind(tree, left), _kind(tree, right)
    literal = _literal(tree, right if kinds[0] else left)
    # A device that the program chose compares rightly with anything but a tensor's.
    if not any(kinds) or (literal is None and "device" not in kinds and "text" not in kinds):
        return None
    other = right if kinds[0] else left
    if literal is None and (isinstance(other, ast.Constant) or (operator.endswith("in") and not kinds[0])):
        return None
    positive = (operator not in ("!=", "not in")) == (literal != "cpu")
    return Question(node, Form.COMPARISON, positive, None, Comparison(left, operator, right, kinds, literal))


def names_settings(node: ast.AST) -> bool:
    return bool(_SETTINGS.search(last_name(node)))


def _kind(tree: Tree, node: ast.expr, depth: int = 0) -> str:
    if isinstance(node, ast.Attribute) and node.attr == "device":
        return "held device" if names_settings(node.value) else "device"
    if isinstance(node, ast.Attribute) and node.attr == "type":
        return _kind(tree, node.value, depth).replace("device", "text")
    if isinstance(node, ast.Call) and tree.is_builtin(node.func, "str") and len(node.args) == 1:
        return _kind(tree, node.args[0], depth).replace("device", "text")
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "type":
        return "" if node.args or node.keywords else "text"
    if isinstance(node, ast.Name | ast.Attribute) and depth < 3:
        values = [tree.assigned_value(binding) for binding in tree.bindings(node)]
        kinds = {_kind(tree, value, depth + 1) if value else "" for value in values}
        if len(kinds) == 1 and "" not in kinds:
            return kinds.pop()
        if _DEVICE_NAME.search(last_name(node)):
            return "held device"
    return ""


def _literal(tree: Tree, node: ast.expr) -> str | None:
    """Whether an expression spells out CUDA or the CPU."""
    if isinstance(node, ast.Call) and tree.imported_name(node.func) == "torch.device" and node.args:
        return _literal(tree, node.args[0])
    if isinstance(node, ast.JoinedStr) and node.values:
        return _literal(tree, node.values[0])
    if isinstance(node, ast.Tuple | ast.List | ast.Set):
        found = {_literal(tree, element) for element in node.elts} - {None}
        return found.pop() if len(found) == 1 else None
    text = text_of(node) or ""
    return "cuda" if re.match(r"(torch\.)?cuda\b", text) else "cpu" if text == "cpu" else None


def _is_called(tree: Tree, node: ast.AST) -> bool:
    parent = tree.parent[node]
    return isinstance(parent, ast.Call) and parent.func is node


def index_test(tree: Tree, node: ast.AST) -> ast.Compare | None:
    """The `x.get_device() >= 0` or `x.device.index is None` around an index, if there is one."""
    parent = tree.parent[node]
    if isinstance(parent, ast.Compare) and len(parent.ops) == 1 and parent.left is node:
        return parent if ast.unparse(parent.comparators[0]) in ("0", "-1", "None") else None
    return None


def _index_polarity(tree: Tree, node: ast.AST) -> bool:
    test = index_test(tree, node)
    if test is None:
        return True
    if ast.unparse(test.comparators[0]) == "0":
        return isinstance(test.ops[0], ast.Eq | ast.GtE | ast.Gt)
    return isinstance(test.ops[0], ast.NotEq | ast.IsNot | ast.Gt)
