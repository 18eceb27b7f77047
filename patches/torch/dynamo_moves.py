"""Moves, factories and device checks in a function that Dynamo is tracing."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import ConstantVariable, UserDefinedObjectVariable
from torch.fx import Proxy

from devshim.core.state import state
from devshim.rewrite.torch_names import CREATORS
from devshim.runtime import callers, moves, placement, plain_paths, sides
from devshim.runtime.cuda.tensor_types import TensorType, cuda_dtype
from devshim.runtime.sides import HOST

from .dynamo_sides import SIDE, side_of


class Call(NamedTuple):
    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # The result's side, where it is not that of the operands.
    side: int | None = None

    def record(self, proxy: Any) -> Any:
        if self.side is not None:
            proxy.node.meta[SIDE] = self.side
        return proxy


def traced_caller(translator: Any) -> Any:
    """The function that is being traced, or its caller if that is one of devshim's wrappers."""
    while _kind(translator) == callers.WRAPPER and getattr(translator, "parent", None) is not None:
        translator = translator.parent
    return translator


def _kind(translator: Any) -> int:
    return callers.kind_of(translator.f_code.co_filename, translator.f_globals)


def translate(translator: Any, kind: str, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    """The call to record in place of this one."""
    if kind == "call_method" and (move := _as_move(target, args, kwargs)):
        return _move(translator, *move)
    if kind == "call_method" and target == "pin_memory" and state.backend.emulates_cuda:
        return Call("clone", args[:1], {})
    asked, translated = kwargs.get("device"), placement.keywords(kwargs)
    if asked is not None:
        return Call(target, args, translated, _destination(translator, asked))
    name = getattr(target, "__name__", "")
    creates = (name in CREATORS or name == "tensor") and not name.endswith("_like")
    return Call(target, args, translated, sides.default_side() if creates else None)


def _as_move(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, tuple[Any, ...], Any] | None:
    """The tensor and the arguments of the `.to(...)` that a method stands for."""
    tensor, rest = args[0], args[1:]
    if name == "cuda":
        return tensor, (moves.cuda_argument(rest[0] if rest else kwargs.pop("device", None)),), kwargs
    if name == "cpu" and state.marks_storages:
        return tensor, ("cpu",), kwargs
    if name == "type_as" and state.marks_storages and rest:
        return tensor, rest, {}
    if name == "type" and rest and state.backend.emulates_cuda and (dtype := cuda_dtype(rest[0])):
        return tensor, ("cuda", dtype), {}
    if name == "type" and rest and state.marks_storages and re.fullmatch(r"torch\.\w+Tensor", str(rest[0])):
        return tensor, ("cpu", getattr(torch, rest[0].removeprefix("torch.")).dtype), {}
    return (tensor, rest, kwargs) if name == "to" else None


def _move(translator: Any, tensor: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    asked = moves.device_argument(args, kwargs)
    args, kwargs = moves.translate_arguments(args, kwargs)
    to = _destination(translator, asked)
    copy_is_given = len(args) == 4 or (len(args) == 3 and isinstance(args[1], bool))
    if to is not None and not copy_is_given and side_of(tensor.node) not in (to, None):
        # A subclass's own `to` may take no `copy`.
        if len(args) == 1 and not kwargs and not isinstance(asked, Proxy):
            return Call("clone", (tensor,), {}, to)
        kwargs = {**kwargs, "copy": True}
    # The graph must not name a side: whoever runs it would move the tensor a second time.
    if to is not None and not isinstance(asked, Proxy):
        plain = torch.device("cpu")
        args, kwargs = (args, {**kwargs, "device": plain}) if "device" in kwargs else ((plain, *args[1:]), kwargs)
    return Call("to", (tensor, *args), kwargs, to)


def _destination(translator: Any, asked: Any) -> int | None:
    if not state.marks_storages:
        return None
    is_program = _kind(traced_caller(translator)) in (callers.PROGRAM, callers.DEVICE_PLACEMENT)
    if isinstance(asked, Proxy):
        return side_of(asked.node) if is_program and torch.is_tensor(asked.node.meta.get("example_value")) else None
    if placement.names_cuda(asked):
        index = placement.index_of(asked)
        return state.current_index if index is None else index
    # A library reads the same "cpu" from a tensor on either side.
    names_cpu = isinstance(asked, str | torch.device) and str(asked).startswith("cpu")
    return HOST if names_cpu and (is_program or isinstance(asked, str)) else None


def answer_method(variable: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """The result of a tensor's method or attribute, or None where Dynamo's own stands."""
    translator = InstructionTranslator.current_tx().output.current_tx
    if not args and not kwargs:
        return _answer_check(translator, variable, name)
    # Dynamo takes `torch.cuda.FloatTensor` by name, but not devshim's stand-in for it.
    kind = args[0].value if args and isinstance(args[0], UserDefinedObjectVariable) else None
    if not isinstance(kind, TensorType):
        return None
    return variable.call_method(translator, "type", [ConstantVariable.create(f"torch.cuda.{kind.__name__}")], {})


def _answer_check(translator: Any, variable: Any, name: str) -> Any:
    if translator.f_code is moves.is_on.__code__:
        translator = traced_caller(translator)
    if not state.marks_storages or _kind(translator) not in (callers.PROGRAM, callers.DEVICE_PLACEMENT):
        # Dynamo has no handler for this one, and would take it for the property that devshim has put there.
        return ConstantVariable.create(variable.device.type == "cpu") if name == "is_cpu" and variable.device else None
    side = side_of(variable.as_proxy().node)
    code, line = translator.f_code, translator.lineno
    if side not in (None, HOST) and (choice := state.late_choices.get((code.co_filename, line))):
        side = HOST if plain_paths.avoids_traced_kernel(choice) else side
    if side is None or side == HOST:
        return ConstantVariable.create(side == HOST) if name == "is_cpu" else None
    if name == "type":
        return ConstantVariable.create(torch.empty(0, dtype=variable.dtype).type().replace("torch.", "torch.cuda."))
    values = {"device": torch.device("cuda", side), "is_cuda": True, "is_cpu": False, "get_device": side}
    return ConstantVariable.create(values[name])
