"""Reads what one side of a branch does."""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Iterator, Sequence

from devshim.rewrite.questions import question_at
from devshim.rewrite.tree import Tree, last_name, text_of

Side = Sequence[ast.AST]

_KERNEL_IMPORT = re.compile(r"(^|[._])(cuda|triton|kernels?|fused|flash|ext|_C|cupy|apex|xformers)($|[._])|CUDA|Cuda")
_KERNEL_FLAG = re.compile(r"(^|_)(triton|kernels?|fused|flash|ext)($|_)")
_HELPER = re.compile(r"_*(to|move|is|has|get|set|setup|init|print|log|check|clear)(_|$)")
_MOVER = re.compile(r"_*(to|move)(_|$)|(cuda|cpu|pin_memory)$")
_OTHER_DEVICE = re.compile(r"(is_|['.])(xpu|mps|rocm|hip|npu|xla|tpu|hpu|mlu|musa|mtia|neuron|meta)\b")
_REPORTING = {"print", "warn", "warning", "info", "debug", "error", "log"}
_DEVICE_MODULES = ("torch.cuda", "torch.accelerator")
_JUMPS = (ast.Return, ast.Continue, ast.Break, ast.Raise)


def leaves(side: Side) -> bool:
    """Whether the statements after the branch are skipped."""
    return bool(side) and (isinstance(side[-1], _JUMPS) or stops(side))


def stops(side: Side) -> bool:
    """Whether it can only end in an error or an exit."""
    if not side or not _gives_up(side[-1]):
        return False
    return not any(isinstance(node, ast.Return | ast.Continue | ast.Break) for node in _walk(side))


def _gives_up(last: ast.AST) -> bool:
    if isinstance(last, ast.Expr) and isinstance(last.value, ast.Call):
        name = ast.unparse(last.value.func)
        return last_name(last.value.func) in ("exit", "_exit", "quit", "fail", "skip") or name.endswith("parser.error")
    if isinstance(last, ast.Assert):
        return isinstance(last.test, ast.Constant) and not last.test.value
    return isinstance(last, ast.Raise)


def does_work(side: Side) -> bool:
    """False if it only reports, passes or gives up."""
    for node in side:
        value = node.value if isinstance(node, ast.Expr | ast.Return) else node
        if isinstance(value, ast.Call) and last_name(value.func) in _REPORTING:
            continue
        if not (value is None or isinstance(value, ast.Pass | ast.Continue | ast.Break) or _is_none(value)):
            return True
    return False


def on_the_cpu(side: Side) -> Side:
    """The side without the leading branches that serve other kinds of device."""
    while side and isinstance(first := side[0], ast.If) and _OTHER_DEVICE.search(test := ast.unparse(first.test)):
        if "cpu" in test or "not " in test or "!=" in test:
            break
        side = [*first.orelse, *side[1:]]
    return side


def only_boolean(side: Side) -> tuple[ast.Return | ast.Assign, bool] | None:
    """The statement and its value, if all that the side does is return or store True or False."""
    if side and not does_work(side[:-1]) and isinstance(last := side[-1], ast.Return | ast.Assign):
        value = last.value.value if isinstance(last.value, ast.Constant) else None
        return (last, value) if isinstance(value, bool) else None
    return None


def moves(tree: Tree, side: Side) -> bool:
    """Whether it places tensors or uses `torch.cuda`."""
    return any(
        (isinstance(node, ast.Call) and _MOVER.match(last_name(node.func)))
        or (isinstance(node, ast.keyword) and node.arg == "device")
        or (isinstance(node, ast.Name | ast.Attribute) and (tree.imported_name(node) or "").startswith(_DEVICE_MODULES))
        or names_device([node], deep=False)
        for node in _walk(side)
    )


def names_device(side: Side, deep: bool = True) -> bool:
    return any(re.fullmatch(r"cuda(:.*)?", text_of(node) or "") for node in (_walk(side) if deep else side))


def own_calls(tree: Tree, side: Side) -> set[str]:
    """Its calls to functions that are not torch's, Python's or a value's: any might hide a kernel."""
    found = set()
    for node in _walk(side):
        if isinstance(node, ast.Call) and not _MOVER.match(last_name(node.func)):
            package = (tree.imported_name(node.func) or "torch").partition(".")[0]
            on_self = isinstance(node.func, ast.Attribute) and last_name(node.func.value) == "self"
            variable = (
                isinstance(node.func, ast.Name) and tree.bindings(node.func) and not tree.imported_name(node.func)
            )
            if (
                on_self
                or variable
                or tree.definitions(node.func)
                or package not in {"torch", "numpy", *sys.stdlib_module_names}
            ):
                found.add(ast.unparse(node.func))
    return found


def kernels(tree: Tree, side: Side) -> set[str]:
    """The CUDA kernels that it reaches, through the functions and classes of this file."""
    found, waiting = set(), list(side)
    seen: set[ast.AST] = set()
    while waiting:
        for node in ast.walk(waiting.pop()):
            if not isinstance(node, ast.Name | ast.Attribute) or not isinstance(node.ctx, ast.Load):
                continue
            if not isinstance(tree.parent.get(node), ast.Attribute) and _is_kernel(tree, node):
                found.add(ast.unparse(node))
            for definition in set(tree.definitions(node)) - seen:
                seen.add(definition)
                # A function that asks for itself will find its own way around the kernel.
                if not _branches_on_device(tree, definition):
                    waiting.append(definition)
    return found


def suggests_kernel(name: str) -> bool:
    """For a flag such as `use_triton`, whose uses are in another file."""
    return bool(_KERNEL_FLAG.search(name.lower()))


def _is_kernel(tree: Tree, node: ast.Name | ast.Attribute) -> bool:
    if name := tree.imported_name(node):
        if name.startswith("torch."):
            return name.startswith("torch.ops.") and not name.startswith("torch.ops.aten.")
        return bool(_KERNEL_IMPORT.search(name)) and not _HELPER.match(last_name(node)) and _is_used(tree, node)
    owner = node.value if isinstance(node, ast.Attribute) else node
    for binding in (*tree.bindings(owner), *tree.bindings(node)):
        value = tree.assigned_value(binding)
        if isinstance(value, ast.Call) and ".cpp_extension.load" in (tree.imported_name(value.func) or ""):
            return True
        if isinstance(binding, ast.FunctionDef) and any(is_kernel_decorator(tree, d) for d in binding.decorator_list):
            return True
    return False


def is_kernel_decorator(tree: Tree, decorator: ast.expr) -> bool:
    name = tree.imported_name(decorator.func if isinstance(decorator, ast.Call) else decorator) or ""
    return name.partition(".")[0] in ("triton", "numba", "taichi", "warp", "cupyx")


def _is_used(tree: Tree, node: ast.AST) -> bool:
    # Not `if flash_attn is None`, nor a constant handed to something else.
    parent = tree.parent[node]
    return not isinstance(parent, ast.Compare | ast.keyword | ast.FormattedValue) and not last_name(node).isupper()


def _branches_on_device(tree: Tree, definition: ast.AST) -> bool:
    tests = [
        node.test for node in ast.walk(definition) if isinstance(node, ast.If | ast.IfExp) and not _only_checks(node)
    ]
    return any(question_at(tree, node) for node in _walk(tests))


def _only_checks(branch: ast.If | ast.IfExp) -> bool:
    return isinstance(branch, ast.If) and (stops(branch.body) or stops(branch.orelse))


def _is_none(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and node.value is None


def _walk(side: Side) -> Iterator[ast.AST]:
    return (node for top in side for node in ast.walk(top))
