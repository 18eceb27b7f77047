"""The AST transformer. It is pure: a tree goes in, and the same tree comes out changed.

A change wraps an expression in a call to `devshim.runtime`, which gives back the expression's own
value unless that belongs to torch. So no type need be known here, each operand is still evaluated
once and in order, and every node keeps its position.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import NamedTuple

from devshim.rewrite import torch_names
from devshim.rewrite.answers import NO, REAL, YES
from devshim.rewrite.branches import is_kernel_decorator
from devshim.rewrite.decisions import Decision, decide_question
from devshim.rewrite.edits import RUNTIME, Argument, Edits, statement
from devshim.rewrite.questions import Comparison, Form, Question, names_settings, question_at
from devshim.rewrite.tree import Tree, last_name, text_of

_VERDICTS = {YES: "answered as on CUDA", REAL: "answered truthfully", NO: "answered as without CUDA"}
MOVE = "a tensor or module goes to devshim's device"
FACTORY = "rewritten so that CUDA means devshim's device"
UNPINNED = "rewritten not to pin memory"
STAND_IN = "rewritten to devshim's stand-in"
SUPPLIED = "gets a stand-in if it is absent and the program has no fallback"
_UNTOUCHED_FIELDS: dict[type, str] = {
    ast.arg: "annotation",
    ast.AnnAssign: "annotation",
    ast.FunctionDef: "returns",
    ast.AsyncFunctionDef: "returns",
    ast.match_case: "pattern",
}

Remark = tuple[ast.expr | ast.stmt, str]


class Result(NamedTuple):
    changed: bool
    remarks: tuple[tuple[int, str], ...]


def transform(
    root: ast.AST, stand_ins: Container[str] = (), header: bool = True, modules: Mapping[str, str] | None = None
) -> Result:
    """`stand_ins` are packages that may be absent. Without `header`, the caller supplies RUNTIME."""
    rewriter = _Rewriter(Tree(root, modules), stand_ins)
    rewriter.read(rewritable_nodes(rewriter.tree))
    remarks = dict.fromkeys((node.lineno, f"`{shortened(node)}`: {text}") for node, text in rewriter.remarks)
    rewriter.edits.apply(header)
    return Result(bool(rewriter.edits), tuple(sorted(remarks, key=lambda remark: remark[0])))


def foresee(tree: Tree, nodes: Iterable[ast.AST]) -> list[Remark]:
    """What `transform` would say of these nodes. The tree stays as it is."""
    rewriter = _Rewriter(tree, ())
    rewriter.read(nodes)
    return rewriter.remarks


def shortened(node: ast.AST) -> str:
    source = ast.unparse(node)
    return source if len(source) <= 60 else "..." + source[-57:]


def rewritable_nodes(tree: Tree) -> Iterator[ast.AST]:
    """Annotations may be kept as text, patterns take no calls, and kernels are not Python."""
    tops: list[ast.AST | None] = []
    for node in tree.nodes:
        if field := _UNTOUCHED_FIELDS.get(type(node)):
            tops.append(getattr(node, field))
        if isinstance(node, ast.FunctionDef) and any(is_kernel_decorator(tree, d) for d in node.decorator_list):
            tops += node.body
    frozen = {node for top in tops if top for node in ast.walk(top)}
    return (node for node in tree.nodes if node not in frozen)


class _Rewriter:
    def __init__(self, tree: Tree, stand_ins: Container[str]) -> None:
        self.tree, self.stand_ins = tree, stand_ins
        self.edits = Edits(tree)
        self.remarks: list[Remark] = []

    def read(self, nodes: Iterable[ast.AST]) -> None:
        for node in nodes:
            if question := question_at(self.tree, node):
                self._question(question)
            if isinstance(node, ast.Attribute):
                self._attribute(node)
            elif isinstance(node, ast.Call):
                self._call(node)
            elif isinstance(node, ast.Import | ast.ImportFrom):
                self._import(node)
            elif isinstance(node, ast.Subscript):
                self._subscript(node)

    def _subscript(self, node: ast.Subscript) -> None:
        reads_module = isinstance(node.ctx, ast.Load) and _names_cuda_module(node.slice)
        if reads_module and self.tree.imported_name(node.value) == "sys.modules":
            self.edits.wrap(node, "view")

    def _attribute(self, node: ast.Attribute) -> None:
        parent, name = self.tree.parent[node], self.tree.imported_name(node) or ""
        if node.attr == "cuda" and isinstance(parent, ast.Call) and parent.func is node:
            # Tensor.cuda itself is patched, which leaves the program's own cuda() methods alone.
            self._remark(parent, MOVE)
        elif torch_names.is_cuda_module(name.rpartition(".")[0]):
            self._remark(node, STAND_IN)  # Its owner is a view already.
        elif isinstance(node.ctx, ast.Load) and (node.attr == "cuda" or torch_names.is_viewed(name)):
            # Code that knows of ROCm tells it from CUDA by this very name.
            knows_rocm = name == "torch.version.cuda" and self._reads_hip
            self.edits.wrap(node.value, "view_unless_rocm" if knows_rocm else "view")
            if torch_names.is_viewed(name) and not isinstance(parent, ast.Attribute):
                self._remark(node, STAND_IN)

    @functools.cached_property
    def _reads_hip(self) -> bool:
        return any("hip" in (last_name(node), text_of(node)) for node in self.tree.nodes)

    def _call(self, node: ast.Call) -> None:
        tree, function = self.tree, node.func
        name = tree.imported_name(function) or ""
        first = node.args[0] if node.args and not isinstance(node.args[0], ast.Starred) else None
        if name == "functools.partial" and first:
            if torch_names.is_factory(tree.imported_name(first) or ""):
                self._factory(node)
        elif name == "torch.device":
            if first and len(node.args) == 1 and (text_of(first) or "cpu").startswith("cpu"):
                self.edits.wrap(first, "device_name")
                self.edits.wrap(node, "mark_host")
        elif torch_names.is_factory(name) or (not name and last_name(function) in torch_names.FACTORY_METHODS):
            self._factory(node)
            if name == "torch.Generator" and first:
                self.edits.wrap(first, "device")
            elif name.removeprefix("torch.") in torch_names.FROM_DATA and _has_keyword(node, "device"):
                self.edits.wrap(function, "unwrapped")
        elif tree.is_builtin(function, "getattr", "hasattr") and first and len(node.args) > 1:
            if text_of(node.args[1]) == "cuda" or (tree.imported_name(first) or "").partition(".")[0] == "torch":
                self.edits.wrap(first, "view")
        elif name == "importlib.import_module" and first and _names_cuda_module(first):
            self.edits.wrap(node, "view")
        elif tree.is_builtin(function, "exec", "eval") and node.args and not node.keywords:
            self.edits.rebuild(node, lambda _: self._with_rewritten_source(node))
        elif tree.is_builtin(function, "compile"):
            self.edits.wrap(function, "compiler")
        elif last_name(function) == "to":
            if first and (text_of(first) or "").startswith("cuda"):
                self._remark(node, MOVE)
        elif not name.startswith("torch.") and _has_keyword(node, "device"):
            self.edits.wrap(function, "callee")

    def _factory(self, node: ast.Call) -> None:
        for keyword in node.keywords:
            if keyword.arg is None:
                self.edits.wrap(keyword.value, "keywords")
            elif keyword.arg == "device" and text_of(keyword.value) not in ("cpu", "meta"):
                self.edits.wrap(keyword.value, "device")
                self._remark(node, FACTORY)
            elif keyword.arg == "pin_memory":
                self.edits.wrap(keyword.value, "pinning")
                self._remark(node, UNPINNED)
            elif keyword.arg == "dtype":
                dtype = self.tree.imported_name(keyword.value)
                if dtype in torch_names.SIXTEEN_BIT or (dtype is None and _may_be_new(node, keyword.value)):
                    self.edits.wrap(keyword.value, "dtype")

    def _with_rewritten_source(self, node: ast.Call) -> ast.Call:
        # The real exec is still called from the program's frame, whose variables it uses.
        function = ast.copy_location(ast.Name(last_name(node.func), ast.Load()), node.func)
        node.args = [_starred(self.edits.call(node, "executable", function, *node.args))]
        return node

    def _question(self, question: Question) -> None:
        node, comparison = question.node, question.comparison
        decision = decide_question(self.tree, question)
        for read, value, exception in decision.exceptions:
            if exception.answer == NO or question.is_about_tensor:
                self.edits.wrap(read, "reanswer", value)
                self._remark(read, f"{_VERDICTS[exception.answer]}: {exception.reason}")
        if question.form is not Form.AVAILABILITY or decision.answer == NO:
            by_caller = "each caller's use decides; if that cannot be read, " if decision.returned_by else ""
            self._remark(node, f"{by_caller}{_VERDICTS[decision.answer]}: {decision.reason}")
        changing = {Form.AVAILABILITY: (NO,), Form.COMPARISON: (YES, NO)}.get(question.form, (YES,))
        if decision.answer not in changing and decision.returned_by is None:
            return
        answer: Argument = decision.answer
        if decision.returned_by:
            answer = self.edits.call(node, "answer_for_caller", *decision.returned_by, decision.answer)
        side = comparison and (comparison.left if comparison.kinds[0] else comparison.right)
        if answer == NO and isinstance(side, ast.Attribute) and side.attr == "type":
            # Only the object shows whether it is one of torch's devices. Its `type` is a mere string.
            self.edits.wrap(side.value, "as_host")
        elif answer == YES and comparison and _is_type_against_cuda(node, comparison):
            # The most common question, by a way that takes a third of the time.
            self.edits.wrap(comparison.left, "as_cuda_type")
        elif comparison:
            self.edits.rebuild(node, lambda _: self._compared(node, comparison, decision, answer))
        elif question.subject:
            self.edits.wrap(question.subject, "asked", answer)
        else:
            self.edits.wrap(node, "unless_denied", answer)

    def _compared(self, node: ast.expr, comparison: Comparison, decision: Decision, answer: Argument) -> ast.expr:
        left, operator, right, kinds, literal = comparison
        # A check passes for any device that may have come from a tensor.
        rule = (operator, *(kind.removeprefix("held ") if decision.is_check else kind for kind in kinds), literal)
        if isinstance(node, ast.Call) and operator != "startswith":
            node.args[:2] = [_starred(self.edits.call(node, "operands", left, right, rule, answer))]
            return node
        return self.edits.call(node, "compare", left, right, rule, answer)

    def _import(self, node: ast.Import | ast.ImportFrom) -> None:
        module = (node.module or "") if isinstance(node, ast.ImportFrom) and not node.level else ""
        statements: list[ast.stmt] = [node]
        for alias in node.names:
            bound = alias.asname or alias.name
            if isinstance(node, ast.Import):
                if alias.asname and torch_names.is_cuda_module(alias.name):
                    statements.append(statement(f"{bound} = {RUNTIME}.view({bound})", node))
            elif alias.name == "*":
                if torch_names.is_cuda_module(module):
                    statements.append(statement(f"{RUNTIME}.import_all({module!r})", node))
            elif torch_names.is_viewed(f"{module}.{alias.name}"):
                statements.append(statement(f"{bound} = {RUNTIME}.view_of({module!r}).{alias.name}", node))
        if len(statements) > 1:
            self._remark(node, STAND_IN)
        modules = [module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
        for package in sorted({name.partition(".")[0] for name in modules}):
            if package in self.stand_ins:
                block = statement(f"with {RUNTIME}.standing_in({package!r}): pass", node)
                vars(block)["body"], statements = statements, [block]
                self._remark(node, SUPPLIED)
        if statements != [node]:
            self.edits.replace_statement(node, statements)

    def _remark(self, node: ast.expr | ast.stmt, text: str) -> None:
        self.remarks.append((node, text))


def _starred(call: ast.Call) -> ast.expr:
    return ast.copy_location(ast.Starred(call, ast.Load()), call)


def _is_type_against_cuda(node: ast.expr, comparison: Comparison) -> bool:
    left, operator, right, kinds, _ = comparison
    reads_type = kinds == ("text", "") and isinstance(left, ast.Attribute) and left.attr == "type"
    return reads_type and isinstance(node, ast.Compare) and operator in ("==", "!=") and text_of(right) == "cuda"


def _may_be_new(call: ast.Call, dtype: ast.expr) -> bool:
    """Whether a dtype may be new to the device. In `device=x.device, dtype=x.dtype` a tensor there has it already."""
    device = next((keyword.value for keyword in call.keywords if keyword.arg == "device"), None)
    owner = dtype.value if isinstance(dtype, ast.Attribute) and dtype.attr == "dtype" else None
    is_tensor = isinstance(owner, ast.Name) and owner.id not in ("self", "cls") and not names_settings(owner)
    return device is not None and not (owner and is_tensor and ast.unparse(device) == f"{ast.unparse(owner)}.device")


def _has_keyword(call: ast.Call, name: str) -> bool:
    return any(keyword.arg == name for keyword in call.keywords)


def _names_cuda_module(node: ast.AST) -> bool:
    return torch_names.is_cuda_module(text_of(node) or "")
