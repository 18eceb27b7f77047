"""Reaches code that was compiled before `patch()`, as far as that can be done without rewriting it."""

from __future__ import annotations

import ast
import builtins
import sys
from types import BuiltinFunctionType, ModuleType
from typing import Any

from devshim.activation import patcher
from devshim.patcher import Patcher
from devshim.rewrite import torch_names
from devshim.rewrite.answers import NO, YES
from devshim.rewrite.decisions import decide_question
from devshim.rewrite.loader import drop_own_frame
from devshim.rewrite.questions import Form, question_at
from devshim.rewrite.transformer import rewritable_nodes
from devshim.rewrite.tree import Tree, last_name, text_of
from devshim.state import state

_watched: list[dict[str, Any]] = []
# The wrapper on `import` goes as soon as it can, since a warning at import would name its line as the cause.
_import_patcher = Patcher()
_cuda_lines: set[tuple[str, int]] = set()
_stand_in_torch: list[ModuleType] = []


def reach(namespace: dict[str, Any], path: str, tree: Tree | None) -> list[int]:
    """Adapt one module or cell. Returns the lines that behave as they would without devshim."""
    if "torch" in sys.modules:
        _rebind(namespace)
    watch_imports(namespace)
    return [] if tree is None else _adapt_lines(path, tree)


def watch_imports(namespace: dict[str, Any]) -> None:
    """Make an `import torch` that has yet to run in this namespace bind the program's view."""
    if not _watched:
        _wrap_import()
        patcher.on_undo(_forget)
    if not any(known is namespace for known in _watched):
        _watched.append(namespace)
        # It marks the namespace for `unpatch()`, and serves code that is given to exec there.
        namespace["__devshim__"] = sys.modules["devshim.runtime"]


def stop_watching(namespace: dict[str, Any]) -> None:
    """For a notebook, whose later cells are rewritten and need no stand-in for torch itself."""
    if any(known is namespace for known in _watched):
        _watched[:] = [known for known in _watched if known is not namespace]
        if not _watched:
            _import_patcher.undo()
        namespace.update({name: sys.modules["torch"] for name, value in namespace.items() if _is_stand_in_torch(value)})


def _is_stand_in_torch(value: object) -> bool:
    return bool(_stand_in_torch) and value is _stand_in_torch[0]


def _forget() -> None:
    _import_patcher.undo()
    for table in (_watched, _cuda_lines, _stand_in_torch):
        table.clear()


def _wrap_import() -> None:
    native = builtins.__import__

    @_import_patcher.replace(builtins, "__import__")
    def import_(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        try:
            package = name.partition(".")[0]
            if (
                level
                or not (package == "torch" or package in state.stand_ins)
                or not any(known is globals for known in _watched)
            ):
                return native(name, globals, locals, fromlist, level)
            with sys.modules["devshim.runtime"].standing_in(package):
                module = native(name, globals, locals, fromlist, level)
            _answer_by_line()
            return _seen(module)
        except BaseException as error:
            drop_own_frame(error)
            raise


def _rebind(namespace: dict[str, Any]) -> None:
    from devshim.runtime.views import view

    for name, value in list(namespace.items()):
        if isinstance(value, ModuleType):
            namespace[name] = _seen(value)
        elif _is_function_or_class(value) and torch_names.is_cuda_module(str(value.__module__)):
            namespace[name] = getattr(view(sys.modules["torch.cuda"]), value.__name__, value)


def _is_function_or_class(value: object) -> bool:
    return isinstance(value, type) or type(value).__name__ in ("function", "_lru_cache_wrapper")


def _seen(module: ModuleType) -> Any:
    if state.loaded_target is None:
        return module
    from devshim.runtime import views

    if module is not sys.modules["torch"]:
        return views.view(module)
    if not _stand_in_torch:
        _stand_in_torch.append(views.make_view(patcher, module, _substitute_in_torch))
    return _stand_in_torch[0]


def _substitute_in_torch(module: str, name: str, real: Any) -> Any:
    """Besides the usual view, do for `torch.zeros(3, device=0)` what the rewrite would have done."""
    import torch
    from torch.utils._device import _device_constructors

    from devshim.runtime import factories, views

    if real is torch.Generator:
        return _generator_class()
    if isinstance(real, BuiltinFunctionType) and (real in _device_constructors() or name.endswith("_like")):
        return factories.translating(real, name)
    return getattr(views.view(torch), name)


def _generator_class() -> type:
    import torch

    from devshim.runtime import placement

    class StandsForGenerator(type):
        def __call__(cls, device: Any = "cpu") -> Any:
            return torch.Generator(placement.device(device))

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, torch.Generator)

    return StandsForGenerator("Generator", (), {"__module__": "torch"})


def _adapt_lines(path: str, tree: Tree) -> list[int]:
    out_of_reach = set()
    for node in rewritable_nodes(tree):
        if question := question_at(tree, node):
            answer = decide_question(tree, question).answer
            if answer == YES and last_name(node) == "is_cuda":
                _cuda_lines.update((path, line) for line in _lines(question.node))
            elif answer == (NO if question.form is Form.AVAILABILITY else YES) or (
                answer == NO and question.comparison
            ):
                out_of_reach.add(question.node.lineno)
        elif isinstance(node, ast.Call):
            arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
            if last_name(node.func) == "to" and any(_names_host(tree, part) for part in arguments):
                state.host_lines.update((path, line) for line in _lines(node))
            elif tree.is_builtin(node.func, "exec", "eval"):
                out_of_reach.add(node.lineno)
    _answer_by_line()
    return sorted(out_of_reach)


def _lines(node: ast.expr) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


def _names_host(tree: Tree, node: ast.expr) -> bool:
    values = [tree.assigned_value(binding) for binding in tree.bindings(node)] or [node]
    return all(isinstance(value, ast.Call) and value.args and text_of(value.args[0]) == "cpu" for value in values)


def _answer_by_line() -> None:
    """Make `Tensor.is_cuda` say yes on the lines where the rewrite would have made it."""
    if state.loaded_target is None or not state.target.emulates_cuda or not _cuda_lines:
        return
    import torch

    from devshim.runtime.answering import asked

    if "is_cuda" in vars(torch.Tensor):
        return
    native: Any = torch.Tensor.is_cuda

    def is_cuda(tensor: torch.Tensor) -> bool:
        caller = sys._getframe(1)
        if (caller.f_code.co_filename, caller.f_lineno) in _cuda_lines and asked(tensor, YES) is not tensor:
            return True
        return bool(native.__get__(tensor))

    patcher.set(torch.Tensor, "is_cuda", property(is_cuda))
