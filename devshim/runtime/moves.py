"""Wrappers on the methods that move and convert tensors. A move copies exactly when it would on a GPU.

They serve all code, rewritten or not, and never touch a `to` or `cuda` of the program's own.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from devshim.core import logging
from devshim.core.patcher import Patcher
from devshim.core.state import state
from devshim.runtime import callers, placement, sides
from devshim.runtime.placement import NOWHERE, watched_dtypes
from devshim.runtime.sides import HOST, guesses, inference, storage_of, watch

_is_tracing = torch._C._get_tracing_state
_original_to: Any = torch._C.TensorBase.to
# CPU builds of torch 2.4 lack it, and there every move copies.
_storage_use_count = getattr(torch._C, "_storage_Use_Count", None)
# Below this many bytes, a copy is quicker than showing that nobody could tell it from none.
_SMALL = 2**15
_NON_BLOCKING = frozenset({"non_blocking"})


class _ModuleMove(threading.local):
    active = False


_module_move = _ModuleMove()


def install(patcher: Patcher) -> None:
    _install_tensor_moves(patcher)
    _install_module_moves(patcher)
    for name in ("half", "bfloat16"):
        _wrap_conversion(patcher, name)
    if state.backend.emulates_cuda:
        _install_pinning(patcher)
        _wrap_parser(patcher)
    _allow_on_lazy_parameters(patcher, "to", "cuda", "cpu", "half")


def follow_conversions(patcher: Patcher) -> None:
    """Once storages have marks. A module's `float()` gives its weights new ones."""
    for name in ("float", "double"):
        _wrap_conversion(patcher, name)
    _allow_on_lazy_parameters(patcher, "float", "double")


def _allow_on_lazy_parameters(patcher: Patcher, *names: str) -> None:
    """They know the methods that they allow by identity."""
    lazy = vars(nn.parameter)["UninitializedTensorMixin"]
    patcher.set(lazy, "_allowed_methods", [*lazy._allowed_methods, *(getattr(Tensor, name) for name in names)])


def _install_tensor_moves(patcher: Patcher) -> None:
    original_to, original_cpu, original_type_as = Tensor.to, Tensor.cpu, Tensor.type_as
    temporary = _references_to_a_temporary()

    @patcher.replace(Tensor, "to")
    def to(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        is_temporary = sys.getrefcount(self) == temporary
        if len(args) == 1 and kwargs.keys() <= _NON_BLOCKING and (moved := _usual_move(self, args[0])) is not None:
            return moved
        asked = device_argument(args, kwargs)
        if asked is None or type(asked) is torch.dtype:
            return converted(self, original_to(self, *args, **kwargs))
        args, kwargs = translate_arguments(args, kwargs, "Tensor.to()")
        return settle(self, original_to(self, *args, **kwargs), asked, device_argument(args, kwargs), is_temporary)

    @patcher.replace(Tensor, "cuda")
    def cuda(self: Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Tensor:
        is_temporary = sys.getrefcount(self) == temporary
        if not kwargs and device is None and (moved := _usual_move(self, "cuda")) is not None:
            return moved
        asked = cuda_argument(device)
        real = placement.device(asked, "" if _module_move.active else "Tensor.cuda()")
        return settle(self, original_to(self, real, non_blocking=non_blocking, **kwargs), asked, real, is_temporary)

    if not state.backend.shares_host_memory:
        return

    @patcher.replace(Tensor, "cpu")
    def cpu(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        is_temporary = sys.getrefcount(self) == temporary
        return settle(self, original_cpu(self, *args, **kwargs), "cpu", "cpu", is_temporary)

    @patcher.replace(Tensor, "type_as")
    def type_as(self: Tensor, other: Tensor) -> Tensor:
        is_temporary = sys.getrefcount(self) == temporary
        return settle(self, original_type_as(self, other), other, other, is_temporary)


def _usual_move(tensor: Tensor, asked: Any) -> Tensor | None:
    """A short cut for the move in every step: of a small batch, or of a tensor that is on the device already."""
    to = placement.known_side(asked)
    if to is None or type(tensor) is not Tensor or tensor.dtype in watched_dtypes or _is_tracing():
        return None
    side = sides.quick_side(tensor)
    if side == HOST and tensor.nbytes <= _SMALL:
        return sides.mark(tensor.clone(), to)
    return tensor if side == to else None


def device_argument(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return kwargs["device"] if "device" in kwargs else args[0] if args else kwargs.get("tensor")


def translate_arguments(
    args: tuple[Any, ...], kwargs: dict[str, Any], use: str = ""
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of a `.to(...)`, with the real device."""
    if "device" in kwargs:
        return args, {**kwargs, "device": placement.device(kwargs["device"], use)}
    return (placement.device(args[0], use), *args[1:]) if args else args, kwargs


def cuda_argument(device: Any) -> Any:
    """What `.cuda(device)` stands for. A library may have read the device from a tensor that is on it."""
    if device is None or device == -1 or (state.backend.emulates_cuda and device == state.interface.device):
        return "cuda"
    if isinstance(device, str | torch.device) and not placement.names_cuda(device):
        raise RuntimeError(f"Invalid device, must be cuda device, but got {device}")
    return device


def converted(source: Tensor, result: Tensor) -> Tensor:
    """The result of a change of dtype or layout, which stays on its source's side."""
    if result is not source and isinstance(result, Tensor):
        if watched_dtypes:
            placement.dtype(result.dtype)
        if state.marks_storages and (side := sides.side_of(source)) is not None:
            sides.mark(result, side)
    return result


def settle(source: Tensor | None, result: Tensor, asked: Any, real: Any, is_temporary: bool = False) -> Tensor:
    """The result of a move, given torch's own. That one shares the source's memory if all is on the CPU."""
    if watched_dtypes and isinstance(result, Tensor):
        placement.dtype(result.dtype)
    if not state.marks_storages:
        return result
    if isinstance(asked, Tensor):
        to = guesses.side_of_argument(asked) if storage_of(asked) is not None else NOWHERE
    else:
        to = placement.destination(asked, real)
    if to == NOWHERE:
        return result
    storage = storage_of(result)
    if storage is None:
        # A tracer's tensor has no side. A copy is right wherever the traced program came from a GPU.
        return _copy(result) if result is source and to == HOST else result
    if result is not source and storage is not storage_of(source):
        return sides.mark(result, to)
    side = getattr(storage, "_side", None)
    if side == to:
        return result
    if _module_move.active:
        return _move_with_module(result, storage, side, to)
    if is_temporary and (side is None or storage.nbytes() > _SMALL) and _is_private(result, storage):
        return sides.mark(result, to)
    if side is None or to is None:
        return _move_on_a_guess(result, side, to, is_named=asked is not real or isinstance(asked, str))
    return sides.mark(_copy(result), to)


def _move_on_a_guess(tensor: Tensor, side: int | None, to: int | None, is_named: bool) -> Tensor:
    """`is_named` is False for a real device that was read from another tensor."""
    frame = callers.caller()
    is_program = callers.is_program(frame)
    if to is None:
        # In `x.to(y.device)`, a y of unknown side is nearly always the device's, and in a layer there is no doubt.
        if side != HOST and (
            not is_program or logging.is_installed(frame) or guesses.side_of_layer(frame) not in (None, HOST)
        ):
            return tensor
    elif not is_named and to != HOST and not is_program:
        return tensor  # A library that lines up its own results does not count on a copy.
    elif (side := guesses.side_from_source(tensor, frame)) is not None:
        return tensor if side == to else sides.mark(_copy(tensor), to)
    if side != HOST and (isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)):
        return tensor  # Where a leaf really crosses, the program can use only the original's gradient.
    if to not in (None, HOST) and inference.is_foreign(tensor):
        return sides.mark(_copy(tensor), to)
    # An inference tensor would not count its writes.
    with torch.inference_mode(False) if tensor.is_inference() else contextlib.nullcontext():
        copy = sides.mark(_copy(tensor), to)
    watch.start(tensor, copy, frame)
    return copy


def _move_with_module(tensor: Tensor, storage: Any, side: int | None, to: int | None) -> Tensor:
    if to is None and side != HOST:
        return tensor
    if nn.parameter.is_lazy(tensor):
        return sides.mark(tensor, to)
    # torch gives a parameter the new memory and drops the old, so only another alias could tell a copy from none.
    if isinstance(tensor, nn.Parameter) and _owns_memory(tensor, storage):
        return sides.mark(tensor, to)
    if side is None and to == HOST and inference.is_foreign(tensor):
        return sides.mark(tensor, to)
    copy = sides.mark(_copy(tensor), to)
    if not storage.resizable():
        state.interface.release_pages(tensor)
    return copy


def _copy(tensor: Tensor) -> Tensor:
    copy: Tensor = _original_to(tensor, copy=True)
    return copy


def _is_private(temporary: Any, storage: Any) -> bool:
    return not temporary.requires_grad and temporary._use_count() == 1 and _owns_memory(temporary, storage)


def _owns_memory(tensor: Tensor, storage: Any) -> bool:
    """Whether the tensor is the only way to its memory, and is laid out as a copy would be."""
    return (
        _storage_use_count is not None
        and _storage_use_count(storage._cdata) <= 2  # The tensor, and the storage's Python object.
        and storage.resizable()
        and not storage.is_shared()
        and tensor.layout is torch.strided
        and tensor.nbytes == storage.nbytes()
        and (tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last))
    )


def _references_to_a_temporary() -> int:
    """From Python 3.14 a variable may be passed without a reference of its own, and then none can be told."""

    class Probe:
        def count(self) -> int:
            return sys.getrefcount(self)

    named = Probe()
    temporary = Probe().count()
    return temporary if temporary < named.count() else -1


def _install_module_moves(patcher: Patcher) -> None:
    def wrap(name: str) -> None:
        original = getattr(nn.Module, name)

        @patcher.replace(nn.Module, name)
        def move(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() and state.backend.shares_host_memory:
                if (rest := _without_idle_device(self, args if name == "to" else (name,), kwargs)) is not None:
                    return original(self, *rest[0], **rest[1]) if name == "to" and any(rest) else self
                torch._dynamo.graph_break()  # Only a real tensor can be given a side.
            if name == "cuda":
                placement.device("cuda", "" if _module_move.active else "Module.cuda()")
            elif name == "to":
                args, kwargs = _for_parser(args, kwargs)
            outer, _module_move.active = _module_move.active, True
            try:
                return original(self, *args, **kwargs)
            finally:
                _module_move.active = outer
                if state.marks_storages and not outer:
                    for layer in self.modules():
                        for parameter in layer._parameters.values():
                            inference.remember(layer, parameter)

    for name in ("to", "cuda", "cpu"):
        wrap(name)


def _without_idle_device(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """The other arguments of a module's `.to(...)`, or None if it has somewhere to go."""
    asked = device_argument(args, kwargs)
    if asked is None or isinstance(asked, torch.dtype):
        return args, kwargs
    if not is_on(module, asked):
        return None
    rest = {key: value for key, value in kwargs.items() if key not in ("device", "tensor")}
    return ((asked.dtype,) if isinstance(asked, Tensor) else ()) + args[1:], rest


def is_on(module: nn.Module, asked: Any) -> bool:
    """For Dynamo to trace. It answers and guards each `.device` here as it would for the caller of the move."""
    wanted = asked.device if isinstance(asked, Tensor) else torch.device(placement.device_name(asked))
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.device.type != wanted.type or wanted.index not in (None, tensor.device.index):
            return False
    return True


def _for_parser(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of a module's `.to(...)`, with a device that tells each tensor's `to` its side."""
    asked = device_argument(args, kwargs)
    args, kwargs = translate_arguments(args, kwargs, "Module.to()")
    if not state.marks_storages or not isinstance(asked, str | torch.device):
        return args, kwargs
    to = placement.destination(asked, device_argument(args, kwargs))
    if to == NOWHERE:
        return args, kwargs
    real = sides.real_device(to)
    return (args, {**kwargs, "device": real}) if "device" in kwargs else ((real, *args[1:]), kwargs)


def _wrap_parser(patcher: Patcher) -> None:
    """Modules, and subclasses with a `to` of their own, read its arguments with this."""
    original = torch._C._nn._parse_to

    @patcher.replace(torch._C._nn, "_parse_to")
    def parse_to(*args: Any, **kwargs: Any) -> Any:
        asked = device_argument(args, kwargs)
        # It takes a bare index only if there is a GPU.
        if "device" in kwargs:
            kwargs["device"] = placement.device_name(asked)
        elif args:
            args = placement.device_name(asked), *args[1:]
        device, *rest = original(*args, **kwargs)
        # It makes a new device object, which would stand for no side.
        if state.marks_storages and device == sides.HOST_DEVICE:
            is_tensor = isinstance(asked, Tensor)
            to = guesses.side_of_argument(asked) if is_tensor else placement.destination(asked, asked)
            device = device if to == NOWHERE else sides.real_device(to)
        return device, *rest


def _wrap_conversion(patcher: Patcher, name: str) -> None:
    original = getattr(Tensor, name)

    @patcher.replace(Tensor, name)
    def convert(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        if result is self and watched_dtypes:
            placement.dtype(self.dtype)
        return converted(self, result)


def _install_pinning(patcher: Patcher) -> None:
    original_is_pinned = Tensor.is_pinned

    @patcher.replace(Tensor, "pin_memory")
    def pin_memory(self: Tensor, device: Any = None) -> Tensor:
        # Pinning makes a copy, which programs may count on.
        return self if getattr(storage_of(self), "_is_pinned", False) else pinned(sides.mark(self.clone(), HOST))

    @patcher.replace(Tensor, "is_pinned")
    def is_pinned(self: Tensor, *args: Any, **kwargs: Any) -> bool:
        if getattr(storage_of(self), "_is_pinned", False) and callers.is_program(sys._getframe(1)):
            return True
        return original_is_pinned(self, *args, **kwargs)

    @patcher.replace(Tensor, "record_stream")
    def record_stream(self: Tensor, stream: object) -> None:
        """There is only one stream."""


def pinned(tensor: Tensor) -> Tensor:
    if (storage := storage_of(tensor)) is not None:
        storage._is_pinned = True
    return tensor
