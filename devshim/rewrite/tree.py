"""An index of a syntax tree: each node's parent, and what each name is bound to."""

from __future__ import annotations

import ast
import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TypeVar

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
# A variable is its scope and its name. An attribute, whose owner cannot be known, is None and its name.
Variable = tuple[ast.AST | None, str]
_REFERENCE = ast.Name | ast.Attribute
_Node = TypeVar("_Node", bound=ast.AST)

_SCOPES = frozenset({ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef})
_BINDERS = _SCOPES | {ast.Name, ast.Attribute, ast.alias, ast.arg, ast.ExceptHandler, ast.MatchAs}
# These hold text, or operators and contexts, which are shared between parents.
_NO_NODES = frozenset({"ctx", "op", "ops", "id", "attr", "arg", "kind", "type_comment"})


class Tree:
    def __init__(self, root: ast.AST, modules: Mapping[str, str] | None = None) -> None:
        """`modules` are the full names of modules that were imported outside this source."""
        self.root = root
        # A `torch` with no binding came from `import *`, or from the globals given to `exec`.
        self._modules = {"torch": "torch", **(modules or {})}
        self.parent: dict[ast.AST, ast.AST] = {}
        # Parents come before their children. No recursion, since sources nest deeper than the stack.
        self.nodes: list[ast.AST] = [root]
        self._scope: dict[ast.AST, ast.AST] = {root: root}
        for node in self.nodes:
            scope = node if type(node) in _SCOPES else self._scope[node]
            # Most of the time of a scan goes here, and ast.iter_child_nodes takes three times as long.
            for field in _child_fields(node._fields):
                value = getattr(node, field, None)
                for child in value if type(value) is list else (value,):
                    if isinstance(child, ast.AST):
                        self.parent[child], self._scope[child] = node, scope
                        self.nodes.append(child)
        self._variables: dict[ast.AST, Variable] = {}
        self._imported: dict[tuple[Variable, int], str | None] = {}
        self._bindings: dict[Variable, list[ast.AST]] = defaultdict(list)
        self._uses: dict[Variable, list[ast.expr]] = defaultdict(list)
        self._index_names()

    def bindings(self, node: ast.AST) -> list[ast.AST]:
        """The targets, parameters, imports and definitions that give this name or attribute a value."""
        return self._bindings.get(self._variable(node), [])

    def uses(self, node: ast.AST) -> list[ast.expr]:
        """Everywhere that this name, attribute, parameter or function is read."""
        return self._uses.get(self._variable(node), [])

    def assigned_value(self, binding: ast.AST) -> ast.expr | None:
        parent = self.parent.get(binding)
        return parent.value if isinstance(parent, ast.Assign | ast.AnnAssign | ast.NamedExpr) else None

    def imported_name(self, node: ast.AST, depth: int = 0) -> str | None:
        """The full name of what an expression stands for, through aliases: "torch.nn.Linear"."""
        attributes: list[str] = []
        while isinstance(node, ast.Attribute):
            attributes.insert(0, node.attr)
            node = node.value
        if not isinstance(node, ast.Name) or depth > 4:
            return None
        key = self._variable(node), depth
        if key not in self._imported:
            self._imported[key] = self._imported_as(node, depth)
        name = self._imported[key]
        return name and ".".join([name, *attributes])

    def _imported_as(self, node: ast.Name, depth: int) -> str | None:
        bindings = self.bindings(node)
        if not bindings:
            return self._modules.get(node.id)
        names = set()
        for binding in bindings:
            value = self.assigned_value(binding)
            if isinstance(binding, ast.alias):
                names.add(self.alias_target(binding))
            elif not (isinstance(value, ast.Constant) and value.value is None):  # `except ImportError: x = None`
                names.add((value and self.imported_name(value, depth + 1)) or "")
        return names.pop() if len(names) == 1 and "" not in names else None

    def is_builtin(self, node: ast.AST, *names: str) -> bool:
        return isinstance(node, ast.Name) and node.id in names and not self.bindings(node)

    def definitions(self, node: ast.AST) -> list[ast.FunctionDef | ast.ClassDef]:
        """The functions and classes of this file that a name, or a method of `self`, may stand for."""
        if isinstance(node, ast.Attribute) and not (
            isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")
        ):
            return self.definitions(node.value)
        return [found for found in self.bindings(node) if isinstance(found, ast.FunctionDef | ast.ClassDef)]

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parent:
            node = self.parent[node]
            yield node

    def enclosing(self, node: ast.AST, kind: type[_Node]) -> _Node | None:
        return next((found for found in self.ancestors(node) if isinstance(found, kind)), None)

    def following(self, statement: ast.AST) -> list[ast.stmt]:
        """The statements after this one in its block, or after the `if` of which it is an `elif`."""
        parent = self.parent[statement]
        if isinstance(parent, ast.If) and parent.orelse == [statement]:
            return self.following(parent)
        block = next(value for _, value in ast.iter_fields(parent) if isinstance(value, list) and statement in value)
        return block[block.index(statement) + 1 :]

    def replace(self, old: ast.AST, *new: ast.AST) -> None:
        """Put nodes where `old` stands. `old` may be inside them. The index stays that of the source."""
        parent = self.parent[old]
        for field, value in ast.iter_fields(parent):
            if value is old:
                setattr(parent, field, *new)
            elif isinstance(value, list) and old in value:
                at = value.index(old)
                value[at : at + 1] = new

    def _index_names(self) -> None:
        self._declared = {
            (self._scope[node], name)
            for node in self.nodes
            if type(node) is ast.Global or type(node) is ast.Nonlocal
            for name in node.names
        }
        named = [node for node in self.nodes if type(node) in _BINDERS]
        binders = [node for node in named if _bound_name(node)]
        self._local = {(self._scope[node], _bound_name(node)) for node in binders} - self._declared
        for node in binders:
            self._bindings[self._variable(node)].append(node)
        for node in named:
            if isinstance(node, _REFERENCE) and isinstance(node.ctx, ast.Load):
                self._uses[self._variable(node)].append(node)

    def _variable(self, node: ast.AST) -> Variable:
        if node not in self._variables:
            self._variables[node] = self._find_variable(node)
        return self._variables[node]

    def _find_variable(self, node: ast.AST) -> Variable:
        if isinstance(node, ast.Attribute):
            return None, node.attr
        name = node.id if isinstance(node, ast.Name) else _bound_name(node)
        scope = self._scope.get(node, self.root)
        if isinstance(scope, ast.ClassDef) and isinstance(node, ast.FunctionDef):
            return None, name
        first = scope
        while scope is not self.root and not (
            (scope, name) in self._local and (scope is first or not isinstance(scope, ast.ClassDef))
        ):
            scope = self._scope[scope]
        return scope, name

    def alias_target(self, alias: ast.alias) -> str:
        statement = self.parent[alias]
        if isinstance(statement, ast.ImportFrom):
            return f"{'.' * statement.level}{statement.module or ''}.{alias.name}"
        return alias.name if alias.asname else alias.name.partition(".")[0]


@functools.cache
def _child_fields(fields: tuple[str, ...]) -> list[str]:
    return [field for field in fields if field not in _NO_NODES]


def _bound_name(node: ast.AST) -> str:
    if isinstance(node, _REFERENCE):
        return "" if isinstance(node.ctx, ast.Load) else last_name(node)
    if isinstance(node, ast.alias):
        return node.asname or node.name.partition(".")[0]
    if isinstance(node, ast.arg):
        return node.arg
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.ExceptHandler | ast.MatchAs):
        return node.name or ""
    return ""


def last_name(node: ast.AST) -> str:
    """The `c` of `a.b.c`."""
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def text_of(node: ast.AST) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None
