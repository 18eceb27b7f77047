"""For each node of a file: the definition that it is part of, and what stands between that one's start and it."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import NamedTuple

from devshim.cli.scan.conditions import Conditions
from devshim.rewrite import branches, handlers
from devshim.rewrite.transformer import shortened
from devshim.rewrite.tree import last_name, text_of

# How surely code runs: never under devshim, by the user's choice, on some runs, or on all.
AVOIDED, CHOSEN, POSSIBLE, CERTAIN = range(4)
Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef

_FAILURES = handlers.IMPORT_ERRORS | handlers.CATCH_ALLS
_RUN_FAILURES = _FAILURES | set("RuntimeError OSError FileNotFoundError CalledProcessError NVMLError".split())
CAUGHT = "the program catches the failure and goes on"


class Gate(NamedTuple):
    level: int
    # Why the code is avoided, or the test that chooses it.
    reason: str = ""
    # For a choice: the test's line and column, and the value that leads here.
    branch: tuple[int, int] = (0, 0)
    side: bool = True
    # It keeps the program from the kernels that the code calls, and from nothing else that fails there.
    for_kernels: bool = False
    # For a choice: the last names of the variables, such as `args.use_fast`, that are true on this side.
    # One that is compared with a string is there as "backend=vllm".
    options: tuple[str, ...] = ()


_SOMETIMES = Gate(POSSIBLE)


class Context(NamedTuple):
    # The definitions around the node, outermost first.
    owner: tuple[str, ...] = ()
    gates: tuple[Gate, ...] = ()

    def behind(self, gate: Gate | None) -> Context:
        # Of a long chain of branches, the first few tell all.
        if gate is None or gate in self.gates or (len(self.gates) > 8 and gate.level != AVOIDED):
            return self
        return Context(self.owner, (*self.gates, gate))

    def knowing(self, options: tuple[str, ...]) -> Context:
        """For the last way of a chain of choices, which has no gate of its own."""
        if not self.gates or (last := self.gates[-1]).level != CHOSEN:
            return self
        return Context(self.owner, (*self.gates[:-1], last._replace(options=last.options + options)))


class Gates:
    def __init__(self, conditions: Conditions, body: list[ast.stmt], is_imported: bool) -> None:
        self._is_imported = is_imported
        self._conditions, self._parent = conditions, conditions.tree.parent
        self._known: dict[ast.AST, Context] = {}
        self._read(body, Context())

    def at(self, node: ast.AST) -> Context:
        below = []
        while node not in self._known:
            below.append(node)
            node = self._parent[node]
        context = self._known[node]
        for child in reversed(below):
            if isinstance(node, ast.IfExp) and child is not node.test:
                context = context.behind(self._sides(node.test, True)[child is node.body])
            elif isinstance(node, ast.BoolOp) and child is not node.values[0]:
                for earlier in node.values[: node.values.index(child)][:4]:  # type: ignore[arg-type]
                    context = context.behind(self._sides(earlier, False)[isinstance(node.op, ast.And)])
            node, self._known[child] = child, context
        return context

    def _read(self, block: Sequence[ast.stmt], context: Context) -> None:
        for statement in block:
            self._known[statement] = context
            if isinstance(statement, Definition):
                self._read(statement.body, Context((*context.owner, statement.name)))
            elif isinstance(statement, ast.If):
                context = self._read_branch(statement, context)
            elif isinstance(statement, ast.Try):
                fails = _has_fallback(statement) and not self._conditions.is_served(statement)
                caught = Gate(AVOIDED, CAUGHT) if fails else None
                self._read(statement.body, context.behind(caught))
                self._read(statement.orelse, context.behind(caught if _imports(statement.body) else None))
                for rest in (*(handler.body for handler in statement.handlers), statement.finalbody):
                    self._read(rest, context)
            elif hasattr(statement, "body"):
                caught_here = isinstance(statement, ast.With) and handlers.suppresses(statement, _RUN_FAILURES)
                self._read(statement.body, context.behind(Gate(AVOIDED, CAUGHT) if caught_here else None))
                self._read(getattr(statement, "orelse", ()), context)
            elif isinstance(statement, ast.Match):
                self._read_match(statement, context)

    def _read_match(self, match: ast.Match, context: Context) -> None:
        """On a setting, it is a chain of choices, as with `elif`."""
        takes_plain = self._conditions.plain_value(match.subject) is not None
        is_choice = not takes_plain and self._conditions.is_switch(match.subject, True)
        last_way = next((case for case in reversed(match.cases) if not branches.stops(case.body)), None)
        has_only_errors_after = last_way is not match.cases[-1]
        for case in match.cases:
            pattern = case.pattern
            if not is_choice:
                is_avoided = takes_plain and "cuda" in map(text_of, ast.walk(pattern))
                gate = Gate(AVOIDED, "the case for the CPU is taken") if is_avoided else _SOMETIMES
                self._read(case.body, context.behind(gate))
                continue
            options = _selects(match.subject, pattern.value) if isinstance(pattern, ast.MatchValue) else ()
            is_wildcard = isinstance(pattern, ast.MatchAs) and pattern.pattern is None and case.guard is None
            if is_wildcard or branches.stops(case.body) or (case is last_way and has_only_errors_after):
                self._read(case.body, context.knowing(options))
                continue
            test = f"{shortened(match.subject)} == {shortened(pattern)}"
            chosen = Gate(CHOSEN, test, (pattern.lineno, pattern.col_offset))
            self._read(case.body, context.behind(chosen._replace(options=options)))
            context = context.behind(chosen._replace(side=False))

    def _read_branch(self, branch: ast.If, context: Context) -> Context:
        """Gives the context of what follows the branch."""
        body_leaves, else_leaves = branches.leaves(branch.body), branches.leaves(branch.orelse)
        if branches.stops(branch.body) or branches.stops(branch.orelse):
            # An error is no other way.
            sides: tuple[Gate | None, Gate | None] = (None, None)
        else:
            sides = self._sides(branch.test, bool(branch.orelse) or body_leaves)
        body = context.behind(sides[True])
        self._read(branch.body, body.knowing(_true_names(branch.test, True)) if branches.stops(branch.orelse) else body)
        self._read(branch.orelse, context.behind(sides[False]))
        return context.behind(sides[else_leaves]) if body_leaves != else_leaves else context

    def _sides(self, test: ast.expr, has_other_way: bool) -> tuple[Gate | None, Gate | None]:
        """The gates for when the test is false, and for when it is true."""
        if isinstance(test, ast.Compare) and getattr(test.left, "id", "") == "__name__":
            only_as_script = Gate(AVOIDED, "this file is imported, and not run") if self._is_imported else None
            return (None, only_as_script) if isinstance(test.ops[0], ast.Eq) else (None, None)
        value = self._conditions.value(test)
        if value is not None and not self._conditions.avoids(test) and self._conditions.may_avoid(test):
            avoided = Gate(
                AVOIDED, f"`{shortened(test)}` is {not value} here, so the other path is taken", for_kernels=True
            )
            return (_SOMETIMES, avoided) if value else (avoided, _SOMETIMES)
        if value is not None:
            avoided = Gate(AVOIDED, f"`{shortened(test)}` is {value} here, so the other path is taken")
            return (avoided, None) if value else (None, avoided)
        if not self._conditions.is_switch(test, has_other_way):
            return _SOMETIMES, _SOMETIMES
        chosen = Gate(CHOSEN, shortened(test), (test.lineno, test.col_offset))
        false, true = (chosen._replace(side=side, options=_true_names(test, side)) for side in (False, True))
        return false, true


def _true_names(test: ast.expr, outcome: bool) -> tuple[str, ...]:
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return _true_names(test.operand, not outcome)
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) == outcome:
        return tuple(name for part in test.values for name in _true_names(part, outcome))
    if isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.Is | ast.Eq):
        if ast.unparse(test.comparators[0]) == "True":
            return _true_names(test.left, outcome)
        return _selects(test.left, test.comparators[0]) if outcome else ()
    if isinstance(test, ast.Call) and last_name(test.func) == "getattr" and len(test.args) > 1:
        return (text_of(test.args[1]) or "",) if outcome else ()
    return (last_name(test),) if outcome and isinstance(test, ast.Name | ast.Attribute) else ()


def _selects(setting: ast.expr, value: ast.expr) -> tuple[str, ...]:
    return (f"{last_name(setting)}={text}",) if (text := text_of(value)) else ()


def _has_fallback(attempt: ast.Try) -> bool:
    if _imports(attempt.body):
        return bool(handlers.fallbacks(attempt, _FAILURES))
    # A catch-all around a whole main() or a training step is no fallback.
    first = attempt.body[0]
    only_runs = isinstance(first, ast.For | ast.While) or (
        isinstance(first, ast.Expr) and isinstance(first.value, ast.Call) and isinstance(first.value.func, ast.Name)
    )
    return not only_runs and any(
        not any(isinstance(node, ast.Raise) for node in ast.walk(handler))
        for handler in handlers.fallbacks(attempt, _RUN_FAILURES)
    )


def _imports(block: Sequence[ast.stmt]) -> bool:
    return any(isinstance(node, ast.Import | ast.ImportFrom) for step in block for node in ast.walk(step))
