"""Tells a CUDA kernel of the program's from plain code, by what the object is."""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib
import inspect
import mmap
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from importlib.machinery import EXTENSION_SUFFIXES
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from devshim import runtime
from devshim.core.state import state
from devshim.rewrite import branches, definitions
from devshim.rewrite.branches import Side
from devshim.rewrite.kernel_references import Index
from devshim.rewrite.tree import Tree
from devshim.runtime import call_sites, callers, frame_values
from devshim.runtime.frame_values import MISSING

# As it is spelled, and as it is imported.
Name = tuple[str, str]
# What devshim puts in the place of a kernel that cannot run has this attribute.
MARK = "__is_cuda_kernel__"
_KERNEL_TYPES = ("triton.runtime", "numba.cuda", "numba_cuda", "cupy")
_CHECKS = frozenset({"is_cuda", "is_cpu", "is_available", "get_device", "device"})
_OPTION = re.compile(r"triton|kernel|fused|flash|cuda|gpu|has_|use_|available|is not None", re.IGNORECASE)
_CPU_KEYS = ("CPU", "CompositeImplicitAutograd", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
_CUDA_LIBRARIES = (b"libcudart", b"libc10_cuda", b"libtorch_cuda", b"cudart64", b"c10_cuda.dll", b".nv_fatbin")
# An extension that devshim built from CUDA sources for the CPU.
_BUILT_FOR_CPU = b"devshim_lockstep_build"
# A function that calls it builds its kernel when it is first used.
_BUILDER = "torch.utils.cpp_extension"
_MAX_VISITED = 300


def look_up(name: Name, local: Mapping[str, Any], namespace: Mapping[str, Any]) -> Any:
    """The object behind a name. It is None if its import fails."""
    spelled, imported = name
    first, *attributes = spelled.split(".")
    value = frame_values.variable(first, local, namespace)
    if value is MISSING and imported:
        return _import(imported, namespace)
    for attribute in attributes:
        if value is not None and not _is_marked(value):
            value = _member(value, attribute)
    return value


def _member(owner: Any, name: str) -> Any:
    if isinstance(owner, ModuleType | torch._ops.OpOverloadPacket):
        # A module may load its members lazily, and torch.ops lacks an operator whose library is not built.
        return getattr(owner, name, None)
    if name == "apply" and isinstance(owner, type):
        return owner
    return frame_values.attribute(owner, name)


def _import(name: str, namespace: Mapping[str, Any]) -> Any:
    """What the branch itself imports, as it would on NVIDIA."""
    dots = len(name) - len(name.lstrip("."))
    parts = name[dots:].split(".")
    value: Any = MISSING
    try:
        with runtime.supplying("" if dots else parts[0]):
            for count, part in enumerate(parts, 1):
                value = _member(value, part) if count > 1 else None
                if value is None or value is MISSING:
                    value = importlib.import_module("." * dots + ".".join(parts[:count]), namespace.get("__package__"))
                if _is_marked(value):
                    break
    except (ImportError, OSError):
        return None
    return value


class Search:
    """Finds the kernels that an object is, or cannot be called without."""

    def __init__(self, past_branches: bool) -> None:
        """With `past_branches`, also those that it has a way round."""
        self._past_branches = past_branches
        self._found: dict[object, set[str]] = {}

    def behind_name(self, name: Name, local: Mapping[str, Any], namespace: Mapping[str, Any]) -> set[str]:
        value = look_up(name, local, namespace)
        if value is None:
            return {name[0]} if name[1] else set()  # An import that failed, or a variable that is unset.
        return self._behind(value, name[0])

    def _behind(self, value: Any, spelled: str) -> set[str]:
        if _is_kernel(value):
            return {_name_of(value, spelled)}
        key = (value.__func__, id(value.__self__)) if isinstance(value, MethodType) else id(value)
        if key not in self._found and len(self._found) < _MAX_VISITED:
            self._found[key] = set()
            self._found[key] = self._behind_callable(value, spelled)
        return self._found.get(key, set())

    def _behind_callable(self, value: Any, spelled: str) -> set[str]:
        function = value.__func__ if isinstance(value, MethodType) else value
        if not isinstance(function, FunctionType):
            return {kernel for part in _parts(value) for kernel in self._behind(part, spelled)}
        function = inspect.unwrap(function)
        code = getattr(function, "__code__", None)
        # torch, libraries that see the real device, and devshim's portable packages all run here.
        if code is None or callers.kind_of(code.co_filename, function.__globals__) != callers.PROGRAM:
            return self._behind(function, spelled) if code is None else set()
        tree = call_sites.tree_of(code)
        node = definitions.function_at(tree, code.co_firstlineno, code.co_name) if tree else None
        if tree is None or node is None:
            return set()
        local = _closure(function) | ({"self": value.__self__} if isinstance(value, MethodType) else {})
        body = node.body if isinstance(node.body, list) else [node.body]
        return self._in_block(tree, body, lambda name: self.behind_name(name, local, function.__globals__))

    def _in_block(self, tree: Tree, block: Side, behind: Callable[[Name], set[str]]) -> set[str]:
        found: set[str] = set()
        for step in block:
            value = step.value if isinstance(step, ast.Return | ast.Assign) else None
            branch = value if isinstance(value, ast.IfExp) else step
            if self._past_branches or not isinstance(branch, ast.If | ast.IfExp | ast.Try):
                found.update(*map(behind, _index(tree).of([step]).names))
            elif isinstance(branch, ast.Try):
                has_way_round = any(not branches.stops(handler.body) for handler in branch.handlers)
                found |= set() if has_way_round else self._in_block(tree, branch.body, behind)
            else:
                sides = branches.sides_of(tree, branch)
                ways = [self._in_block(tree, side, behind) for side in sides if side and not branches.stops(side)]
                # `if n: launch()` has no other way, and `if use_triton: launch()` is the user's to choose.
                is_optional = len(ways) == 1 and not all(sides) and _OPTION.search(ast.unparse(branch.test))
                found.update(*ways if all(ways) and not is_optional else ())
                if isinstance(branch, ast.If) and (branches.leaves(branch.body) or branches.leaves(branch.orelse)):
                    break
        return found


@functools.lru_cache(maxsize=32)
def _index(tree: Tree) -> Index:
    return Index(tree, ())


def _parts(value: Any) -> Iterator[Any]:
    """What calling something other than a function may call in turn."""
    if isinstance(value, functools.partial):
        yield value.func
    elif isinstance(value, torch._ops.OpOverloadPacket | torch._ops.OpOverload):
        yield torch._library.custom_ops.OPDEFS.get(str(value).replace(".", "::", 1).partition(".")[0])
    elif isinstance(value, torch._library.custom_ops.CustomOpDef):
        yield value._init_fn if None in value._backend_fns else value._opoverload
    elif isinstance(value, type | torch.nn.Module):
        yield from (frame_values.attribute(value, name) for name in ("forward", "backward", "__call__", "step"))
    elif callable(value):
        yield frame_values.attribute(value, "__wrapped__")
        yield frame_values.attribute(value, "__call__")


def _closure(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It has no value yet.
            found[name] = cell.cell_contents
    return found


def identity(value: Any) -> object:
    """The same for callables that run the same code, and holds none of their tensors."""
    function = value.__func__ if isinstance(value, MethodType) else value
    if isinstance(function, FunctionType):
        return function.__code__, type(getattr(value, "__self__", None))
    return value if isinstance(value, type | BuiltinFunctionType) else type(value)


def checks_device(predicate: Any, depth: int = 2) -> bool:
    """Whether a function, or one that it calls, looks at the device."""
    if not isinstance(predicate, FunctionType) or not depth:
        return False
    names = _names(predicate.__code__)
    called = (predicate.__globals__.get(name) for name in names)
    return not _CHECKS.isdisjoint(names) or any(checks_device(function, depth - 1) for function in called)


def _name_of(kernel: Any, spelled: str) -> str:
    """The same under any alias, so that a kernel that both sides use is seen to be one."""
    if isinstance(kernel, ModuleType):
        return spelled
    if getattr(kernel, "__module__", "") == _BUILDER:
        return "that cpp_extension builds"
    while hasattr(kernel, "fn"):  # Triton's decorators.
        kernel = kernel.fn
    return str(getattr(kernel, "__name__", spelled))


def _is_marked(value: Any) -> bool:
    return hasattr(type(value), MARK) or (isinstance(value, FunctionType) and hasattr(value, MARK))


def _is_kernel(value: Any) -> bool:
    if not (state.backend.emulates_cuda or isinstance(value, FunctionType)):
        return _is_marked(value)  # Where "cuda" is real, all that was built can run.
    if _is_marked(value) or type(value).__module__.startswith(_KERNEL_TYPES):
        return True
    if isinstance(value, FunctionType):
        return value.__module__ == _BUILDER and value.__name__.startswith("load")
    if isinstance(value, torch._ops.OpOverloadPacket):
        return all(_is_kernel(getattr(value, overload)) for overload in value.overloads())
    if isinstance(value, torch._ops.OpOverload):
        name = value.name()
        return torch._C._dispatch_has_kernel(name) and not any(
            torch._C._dispatch_has_kernel_for_dispatch_key(name, key) for key in _CPU_KEYS
        )
    if isinstance(value, BuiltinFunctionType):
        module = str(value.__module__)
        if module == "torch":
            return hasattr(torch.ops.aten, value.__name__) and _is_kernel(getattr(torch.ops.aten, value.__name__))
        return not module.startswith("torch.") and _is_kernel(sys.modules.get(module))
    path = vars(value).get("__file__") if isinstance(value, ModuleType) else None
    return isinstance(path, str) and path.endswith(tuple(EXTENSION_SUFFIXES)) and _links_cuda(path)


@functools.cache
def _links_cuda(path: str) -> bool:
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return any(data.find(library) >= 0 for library in (*_CUDA_LIBRARIES, _BUILT_FOR_CPU))


def _names(code: CodeType) -> list[str]:
    inner = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names(constant))
    return [*code.co_names, *inner]
