"""Decides the answer to a device question from what the program does with it.

The rule, which docs/rewriting.md explains: the answer is CUDA's, unless it chooses between two ways
to compute something. Then it is the real device's, so that the way without a CUDA kernel is taken.
"""

from __future__ import annotations

import ast
from typing import NamedTuple

from devshim.rewrite import branches
from devshim.rewrite.answers import NO, REAL, YES
from devshim.rewrite.branches import Side
from devshim.rewrite.questions import Comparison, Form, Question, index_test, question_at
from devshim.rewrite.tree import Tree, last_name


class Decision(NamedTuple):
    answer: str
    reason: str
    # The answer decides nothing here: it is printed, kept or passed on.
    passive: bool = False
    is_check: bool = False
    avoids_kernel: bool = False
    # The answer is this function's result, so each call can be decided apart: its name, and
    # whether the result is true on CUDA.
    returned_by: tuple[str, bool] | None = None
    # Where a stored answer is read and needs another: the read, its value without CUDA, and why.
    exceptions: tuple[tuple[ast.expr, bool, Decision], ...] = ()


_CHECK = Decision(YES, "the program stops otherwise", is_check=True)
_GIVES_UP = Decision(YES, "the other side does nothing", is_check=True)
_HOST_CHECK = Decision(REAL, "the program stops on CUDA")
_PASSIVE = Decision(YES, "it chooses no path here", passive=True)
_ASSERTIONS = {"assertTrue": True, "_assert": True, "_check": True, "assertFalse": False}


def decide_question(tree: Tree, question: Question) -> Decision:
    node, comparison = question.node, question.comparison
    if comparison and comparison.literal and (earlier := _denied_earlier(tree, node, comparison)):
        return earlier
    if comparison and isinstance(node, ast.Call) and comparison.operator != "startswith":
        decision = _CHECK if question.positive else _HOST_CHECK  # assertEqual and its kin
    elif question.form is Form.INDEX:
        test = index_test(tree, node)
        decision = decide(tree, test, question.positive) if test else _PASSIVE
    else:
        decision = decide(tree, node, question.positive)
    asks_for_cpu = comparison.literal == "cpu" if comparison else question.form is Form.FLAG and not question.positive
    if asks_for_cpu and decision.passive:
        # Results that came back with .cpu() must still say so.
        return decision._replace(answer=REAL)
    if asks_for_cpu and decision == _GIVES_UP:
        # In `if device == torch.device("cpu"): return`, a CPU that the program chose itself is no error.
        return decision._replace(is_check=False)
    if comparison and comparison.literal is None and "=" in comparison.operator and not decision.avoids_kernel:
        return Decision(YES, "a tensor is on the device that it was sent to")
    return decision


def _denied_earlier(tree: Tree, node: ast.AST, comparison: Comparison) -> Decision | None:
    """After `if device.type == "cuda"` is denied, its `elif device.type == "cpu"` must hold."""
    branch = tree.enclosing(node, ast.If)
    if branch is None or node not in ast.walk(branch.test):
        return None
    tests = []
    while isinstance(parent := tree.parent[branch], ast.If) and parent.orelse == [branch]:
        tests.append((branch := parent).test)
    block = next(value for _, value in ast.iter_fields(parent) if isinstance(value, list) and branch in value)
    tests += [
        step.test for step in block[: block.index(branch)] if isinstance(step, ast.If) and branches.leaves(step.body)
    ]
    for part in (part for test in tests for part in ast.walk(test)):
        question = question_at(tree, part)
        if question and question.comparison and _subject(question.comparison) == _subject(comparison):
            decision = decide(tree, part, question.positive)
            if decision.answer == NO:
                return decision._replace(exceptions=(), returned_by=None)
    return None


def _subject(comparison: Comparison) -> str:
    return ast.unparse(comparison.left if comparison.kinds[0] else comparison.right)


def decide(tree: Tree, node: ast.AST, positive: bool, seen: frozenset[ast.AST] = frozenset()) -> Decision:
    """`node` is an expression that is `positive` on CUDA. `seen` stops cycles through variables."""
    if node in seen or len(seen) > 6:
        return _PASSIVE
    seen |= {node}
    # Whether the value without CUDA is still known, as that of `x.is_cuda and anything` is.
    forced = True
    guarded: list[ast.AST] = []
    while True:
        parent = tree.parent[node]
        if _negates(parent):
            positive = not positive
        elif isinstance(parent, ast.BoolOp):
            if isinstance(parent.op, ast.And) == positive:
                guarded += parent.values[parent.values.index(node) + 1 :]  # type: ignore[arg-type]
            else:
                forced = False
        elif not _passes_on(tree, node, parent):
            break
        node = parent
    # `x.is_cuda and kernel_is_built()` must not build it.
    if found := branches.kernels(
        tree, [call for top in guarded for call in ast.walk(top) if isinstance(call, ast.Call)]
    ):
        return _avoid(found, REAL)
    return _decide_use(tree, node, positive, forced, seen)


def _decide_use(tree: Tree, node: ast.AST, positive: bool, forced: bool, seen: frozenset[ast.AST]) -> Decision:
    parent = tree.parent[node]
    if isinstance(parent, ast.Assert) and parent.test is node:
        return _CHECK if positive else _HOST_CHECK
    if isinstance(parent, ast.If | ast.IfExp | ast.While) and parent.test is node:
        return _decide_branch(tree, parent, positive, seen)
    if isinstance(parent, ast.Return | ast.Lambda):
        return _decide_result(tree, parent, positive, seen)
    if isinstance(parent, ast.Assign | ast.AnnAssign):
        target = parent.targets[0] if isinstance(parent, ast.Assign) else parent.target
        return _decide_flag(tree, target, positive, forced, seen)
    call = tree.parent[parent] if isinstance(parent, ast.keyword) else parent
    if isinstance(call, ast.Call):
        if last_name(call.func) in _ASSERTIONS:
            return _CHECK if positive == _ASSERTIONS[last_name(call.func)] else _HOST_CHECK
        if parameter := _parameter(tree, call, parent if isinstance(parent, ast.keyword) else node):
            return _decide_flag(tree, parameter, positive, False, seen)
        if isinstance(parent, ast.keyword) and not (tree.imported_name(call.func) or "").startswith("torch."):
            return _decide_by_name(parent.arg or "")
    return _PASSIVE


def _decide_branch(
    tree: Tree, branch: ast.If | ast.IfExp | ast.While, positive: bool, seen: frozenset[ast.AST]
) -> Decision:
    cuda, other = _sides(tree, branch) if positive else reversed(_sides(tree, branch))
    if branches.stops(other) != branches.stops(cuda):
        return _CHECK if branches.stops(other) else _HOST_CHECK
    if found := branches.kernels(tree, cuda) - branches.kernels(tree, other):
        # Even a program that holds a "cuda" device is sent the other way, if that way does the work.
        plain = branches.on_the_cpu(other)
        way_around = branches.does_work(plain) and not branches.stops(plain) and not branches.names_device(cuda)
        return _avoid(found, NO if way_around else REAL)
    for side, on_cuda in ((cuda, True), (other, False)):
        if boolean := branches.only_boolean(side):
            statement, value = boolean
            if isinstance(statement, ast.Return):
                return _decide_result(tree, statement, value == on_cuda, seen)
            return _decide_flag(tree, statement.targets[0], value == on_cuda, False, seen)
    if branches.leaves(other) and not branches.does_work(other):
        return _GIVES_UP
    hidden = branches.does_work(other) and branches.own_calls(tree, cuda) - branches.own_calls(tree, other)
    if branches.moves(tree, cuda) and not hidden:
        return Decision(YES, "the CUDA side places tensors")
    return Decision(REAL, "it chooses between two paths")


def _sides(tree: Tree, branch: ast.If | ast.IfExp | ast.While) -> tuple[Side, Side]:
    if isinstance(branch, ast.IfExp):
        return [branch.body], [branch.orelse]
    body, orelse = list(branch.body), list(branch.orelse)
    # After an early return, the rest of the block is the other side.
    if branches.leaves(body) and not branches.leaves(orelse):
        orelse += tree.following(branch)
    elif branches.leaves(orelse) and not branches.leaves(body):
        body += tree.following(branch)
    return body, orelse


def _decide_flag(tree: Tree, target: ast.AST, positive: bool, forced: bool, seen: frozenset[ast.AST]) -> Decision:
    if not isinstance(target, ast.Name | ast.Attribute | ast.arg):
        return _PASSIVE
    reads = [(use, decide(tree, use, positive, seen)) for use in tree.uses(target)]
    if all(decision.passive for _, decision in reads):
        return _decide_by_name(target.arg if isinstance(target, ast.arg) else last_name(target))
    if all(decision.answer == REAL for _, decision in reads):
        return _merge([decision for _, decision in reads])
    others = [(use, not positive, decision) for use, decision in reads if decision.answer != YES]
    # A read can be given its own answer only if nothing but this question sets the flag.
    exact = (
        forced
        and len(seen) == 1
        and all(
            binding is target or _is_constant(tree.assigned_value(binding), None, not positive)
            for binding in tree.bindings(target)
        )
    )
    if others and exact and all(ast.unparse(use) == ast.unparse(target) for use, _, _ in others):
        return Decision(YES, "it is stored, and each use is decided apart", exceptions=tuple(others))
    merged = _merge([decision for _, decision in reads])
    # One use must not switch off a device that the program holds for all the others.
    shared = merged.answer == NO and any(decision.answer != NO for _, decision in reads)
    return merged._replace(answer=REAL) if shared else merged


def _decide_result(tree: Tree, result: ast.Return | ast.Lambda, positive: bool, seen: frozenset[ast.AST]) -> Decision:
    function: ast.AST | None = tree.enclosing(result, ast.FunctionDef)
    name = getattr(function, "name", "")
    if isinstance(result, ast.Lambda):
        holder = tree.parent[result]
        function, name = holder.targets[0] if isinstance(holder, ast.Assign) else None, "<lambda>"
    if function is None:
        return _PASSIVE
    calls = []
    for use in tree.uses(function):
        parent = tree.parent[use]
        calls.append(
            decide(tree, parent if isinstance(parent, ast.Call) and parent.func is use else use, positive, seen)
        )
    merged = _merge(calls) if calls else _decide_by_name(name)
    return merged._replace(returned_by=(name, positive))


def _avoid(kernels: set[str], answer: str) -> Decision:
    return Decision(answer, f"CUDA would lead to {min(kernels)}", avoids_kernel=True)


def _decide_by_name(name: str) -> Decision:
    return Decision(REAL, f"{name} seems to switch a kernel on") if branches.suggests_kernel(name) else _PASSIVE


def _merge(decisions: list[Decision]) -> Decision:
    """One answer for several uses: avoid a kernel first, then pass a check, then place tensors."""

    def urgency(decision: Decision) -> tuple[bool, ...]:
        return (
            decision.answer == NO,
            decision.avoids_kernel,
            decision.is_check,
            decision.answer == REAL,
            not decision.passive,
        )

    chosen = max(decisions, key=urgency)
    returned = chosen.returned_by if len(decisions) == 1 else None
    return chosen._replace(returned_by=returned, exceptions=())


def _parameter(tree: Tree, call: ast.Call, argument: ast.AST) -> ast.arg | None:
    for function in tree.definitions(call.func):
        if isinstance(function, ast.FunctionDef):
            parameters = [p for p in (*function.args.posonlyargs, *function.args.args) if p.arg not in ("self", "cls")]
            if isinstance(argument, ast.keyword):
                return next((p for p in (*parameters, *function.args.kwonlyargs) if p.arg == argument.arg), None)
            return next((p for p, given in zip(parameters, call.args, strict=False) if given is argument), None)
    return None


def _negates(node: ast.AST) -> bool:
    if isinstance(node, ast.Compare) and len(node.ops) == 1 and _is_constant(node.comparators[0], True, False):
        return isinstance(node.ops[0], ast.Eq | ast.Is) != _is_constant(node.comparators[0], True)
    return isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not)


def _passes_on(tree: Tree, node: ast.AST, parent: ast.AST) -> bool:
    """Whether the parent is true when the node is."""
    if isinstance(parent, ast.GeneratorExp | ast.ListComp | ast.List | ast.Tuple):
        call = tree.parent[parent]
        return isinstance(call, ast.Call) and tree.is_builtin(call.func, "all", "any")
    if isinstance(parent, ast.Compare):
        return len(parent.ops) == 1 and _is_constant(parent.comparators[0], True, False)
    if isinstance(parent, ast.Call):
        return tree.is_builtin(parent.func, "bool", "all", "any")
    return isinstance(parent, ast.NamedExpr) or (
        isinstance(parent, ast.BinOp) and isinstance(parent.op, ast.BitAnd | ast.BitOr)
    )


def _is_constant(node: ast.AST | None, *values: object) -> bool:
    return isinstance(node, ast.Constant) and any(node.value is value for value in values)
