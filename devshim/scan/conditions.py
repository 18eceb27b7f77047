"""Works out which way a branch goes under devshim, from the rewriter's own decisions."""

from __future__ import annotations

import ast
import re
from typing import NamedTuple

from devshim.backend import Backend
from devshim.rewrite import branches
from devshim.rewrite.answers import NO, YES
from devshim.rewrite.decisions import decide, decide_question
from devshim.rewrite.guards import only_defers_failure
from devshim.rewrite.handlers import CATCH_ALLS, IMPORT_ERRORS, is_guarded
from devshim.rewrite.questions import Question, names_settings, question_at
from devshim.rewrite.tree import Tree, last_name, text_of
from devshim.rules import BLOCKS
from devshim.scan import cuda_only
from devshim.scan.rulebook import Rulebook

_SWITCH = re.compile(
    r"(^|_)(has|have|available|installed|found|backend|impl|implementation|engine|fast|custom)($|_)"
    r"|cupy|tensorrt|trt|dali|apex|xformers|deepspeed|fsdp|vllm|tcnn|nvml|numba|mamba|nvidia|find_spec"
)
_ABOUT_DEVICE = re.compile(r"cuda|gpu")


class Conditions(NamedTuple):
    tree: Tree
    book: Rulebook

    def value(self, test: ast.expr, depth: int = 0) -> bool | None:
        """What a test gives, or None if only a run can tell."""
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            return _negated(self.value(test.operand, depth))
        if isinstance(test, ast.BoolOp):
            values, decisive = {self.value(part, depth) for part in test.values}, isinstance(test.op, ast.Or)
            return decisive if decisive in values else None if None in values else not decisive
        if isinstance(test, ast.Constant):
            return bool(test.value)
        if question := question_at(self.tree, test):
            return _answer(question, decide_question(self.tree, question).answer, self.book.backend)
        if isinstance(test, ast.Compare) and ast.unparse(test.comparators[0]) == "None":
            absent = self._is_absent(test.left)
            return isinstance(test.ops[0], ast.Is | ast.Eq) if absent else None
        if last_name(test) == "TYPE_CHECKING":
            return False
        if isinstance(test, ast.Call):
            return self._result(test)
        return self._stored(test, depth) if isinstance(test, ast.Name | ast.Attribute) and depth < 3 else None

    def is_switch(self, test: ast.expr, has_other_way: bool) -> bool:
        """Whether the test looks like a choice that the user makes."""
        for node in ast.walk(test):
            name = (last_name(node) or text_of(node) or "").lower()
            if branches.suggests_kernel(name) or (_SWITCH.search(name) and not self._is_torch(node)):
                return True
            is_setting = isinstance(node, ast.Attribute) and names_settings(node.value)
            if has_other_way and (is_setting or _ABOUT_DEVICE.search(name)) and not self._is_torch(node):
                return True
        return False

    def is_served(self, attempt: ast.Try) -> bool:
        """Whether a `try` gets a portable package, since the file has no way to do without it."""
        imports = [step for step in attempt.body if isinstance(step, ast.Import | ast.ImportFrom)]
        packages = {self.tree.alias_target(alias).partition(".")[0] for step in imports for alias in step.names}
        return not packages.isdisjoint(self.book.portable) and only_defers_failure(self.tree, attempt)

    def _is_torch(self, node: ast.AST) -> bool:
        return (self.tree.imported_name(node) or "").startswith("torch.")

    def _result(self, call: ast.Call) -> bool | None:
        """Of a predicate such as `def on_gpu(x): return x.is_cuda`, which each caller decides."""
        for function in self.tree.definitions(call.func):
            last = function.body[-1]
            if isinstance(last, ast.Return) and last.value and (question := question_at(self.tree, last.value)):
                return _answer(question, decide(self.tree, call, question.positive).answer, self.book.backend)
        return False if self.tree.imported_name(call.func) == "numba.cuda.is_available" else None

    def _stored(self, flag: ast.Name | ast.Attribute, depth: int) -> bool | None:
        if self._is_absent(flag):
            return False
        bindings = self.tree.bindings(flag)
        values = [self.tree.assigned_value(binding) for binding in bindings if not self._follows_failure(binding)]
        if len(values) < len(bindings) and len(values) == 1 and isinstance(values[0], ast.Constant):
            return bool(values[0].value)  # HAS_CUPY, which the failed import leaves False.
        if len(values) != 1 or values[0] is None or isinstance(values[0], ast.Constant):
            return None
        for part in ast.walk(values[0]):
            if question := question_at(self.tree, part):
                for read, value, exception in decide_question(self.tree, question).exceptions:
                    if read is flag and (exception.answer == NO or question.is_about_tensor):
                        return value if self.book.backend.emulates_cuda else None
        return self.value(values[0], depth + 1)

    def _is_absent(self, node: ast.expr) -> bool:
        return any(isinstance(binding, ast.alias) and self._fails(binding) for binding in self.tree.bindings(node))

    def _follows_failure(self, binding: ast.AST) -> bool:
        attempt = self.tree.enclosing(binding, ast.Try)
        if attempt is None or self.tree.parent[self.tree.parent[binding]] is not attempt:
            return False
        imports = (step for step in attempt.body if isinstance(step, ast.Import | ast.ImportFrom))
        return any(self._fails(alias) for step in imports for alias in step.names)

    def _fails(self, alias: ast.alias) -> bool:
        """Whether this import is caught, and is of a package that will be absent."""
        statement = self.tree.parent[alias]
        package = (getattr(statement, "module", None) or alias.name).partition(".")[0]
        if package in self.book.portable:
            return is_guarded(self.tree, alias, IMPORT_ERRORS | CATCH_ALLS, weigh_guards=True)
        if package == "triton":
            absent = self.book.backend.emulates_cuda and not self.book.has_triton
        else:
            rule = self.book.for_name(package)
            absent = rule is not None and rule.grade == BLOCKS and package not in cuda_only.IMPORTABLE
        return absent and is_guarded(self.tree, alias, IMPORT_ERRORS | CATCH_ALLS)


def _answer(question: Question, answer: str, backend: Backend) -> bool | None:
    comparison = question.comparison
    if comparison and comparison.literal is None:
        return None
    if not backend.emulates_cuda or answer == YES:
        return question.positive
    if answer == NO:
        return not question.positive
    # The truth: a device that the program holds says "cuda", and a tensor says where it is.
    asks_for_cpu = comparison.literal == "cpu" if comparison else not question.positive
    is_denied = question.is_about_tensor and (backend.shares_host_memory or not asks_for_cpu)
    return question.positive != is_denied


def _negated(value: bool | None) -> bool | None:
    return None if value is None else not value
