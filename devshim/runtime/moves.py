"""Thin wrappers on the methods that move tensors and modules.

They serve all code, rewritten or not, and never touch a `to` or `cuda` of the program's own.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from devshim.patcher import Patcher
from devshim.rewrite.scope import DEVICE_AWARE
from devshim.runtime import placement
from devshim.runtime.placement import HOST, translated, watched_dtypes
from devshim.state import state

_Device, _Dtype = torch.device, torch.dtype
_KEYWORDS = "device", "dtype", "non_blocking", "copy", "memory_format", "tensor"
_DEVICE_TYPES = frozenset({str, int, torch.device})


def install(patcher: Patcher) -> None:
    _install_tensor_moves(patcher)
    _install_module_moves(patcher)
    for name in ("half", "bfloat16"):
        _watch_conversion(patcher, name)
    if state.target.emulates_cuda:
        _install_pinning(patcher)
        _accept_indices(patcher)


def is_host_copy(device: object) -> bool:
    """Whether `.to(device)` must copy although the tensor is on the CPU, as it would from a GPU."""
    return state.cuda_requested and (device is HOST or (isinstance(device, str) and device.startswith("cpu")))


def _install_tensor_moves(patcher: Patcher) -> None:
    native_to, native_cpu = Tensor.to, Tensor.cpu
    on_host = state.target.device.type == "cpu"

    # These parse their arguments faster than `to` does.
    names = "float double long int short bool" if on_host else ""
    casts: dict[torch.dtype, Callable[[Tensor], Tensor]] = {
        getattr(torch, name): getattr(Tensor, name) for name in names.split()
    }

    @patcher.replace(Tensor, "to")
    def to(
        self: Tensor,
        first: Any = None,
        second: Any = None,
        third: Any = None,
        fourth: Any = None,
        /,
        device: Any = None,
        dtype: Any = None,
        non_blocking: Any = False,
        copy: Any = None,
        memory_format: Any = None,
        tensor: Any = None,
    ) -> Tensor:
        # Arguments and short cuts are spelled out, since *args and **kwargs cost a quarter of a microsecond.
        is_plain = third is None and copy is None and memory_format is None and tensor is None and type(self) is Tensor
        if is_plain and second is not None and device is None and dtype is None:
            cast = casts.get(second)
            if cast is not None and translated.get(first) is not None and self.is_cpu:
                return cast(self)
        if is_plain and (first is None or device is None):
            asked = device if first is None else first
            kind = type(asked)
            if (kind is _Device or kind is str or kind is int) and (second is None or dtype is None):
                real = translated.get(asked)
                if real is None and kind is _Device and asked is not HOST and not state.host_lines:
                    real = asked if asked in translated else None  # As in `x.to(y.device)`.
                if real is not None:
                    wanted = dtype if second is None else second
                    stays = wanted is None and on_host and (real is not asked or asked == HOST) and self.is_cpu
                    moved = self if stays and state.cuda_requested else native_to(self, real, wanted, non_blocking)
                    if (wanted or moved.dtype) in watched_dtypes:
                        placement.dtype(moved.dtype)
                    return moved
            elif second is None and (asked is None or (kind is _Dtype and dtype is None and device is None)):
                moved = native_to(self, None, asked or dtype, non_blocking)
                if (asked or dtype) in watched_dtypes:
                    placement.dtype(moved.dtype)
                return moved
        named = device, dtype, non_blocking or None, copy, memory_format, tensor
        return move(self, *_given([first, second, third, fourth], named))

    def move(tensor: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        asked = kwargs.get("device", args[0] if args else None)
        args, kwargs = translate_arguments(args, kwargs)
        if on_host and len(args) < 4 and not _copy_is_given(args) and (is_host_copy(asked) or _on_host_line(asked)):
            kwargs["copy"] = kwargs.get("copy") or not _is_being_placed(tensor)
        moved: Tensor = native_to(tensor, *args, **kwargs)
        if watched_dtypes and isinstance(moved, Tensor):
            placement.dtype(moved.dtype)
        return moved

    @patcher.replace(Tensor, "cuda")
    def cuda(self: Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Tensor:
        known = state.cuda_requested if device is None else type(device) in _DEVICE_TYPES and translated.get(device)
        if on_host and known and not kwargs and type(self) is Tensor and self.is_cpu:
            if self.dtype in watched_dtypes:
                placement.dtype(self.dtype)
            return self
        return move(self, (cuda_argument(device),), {"non_blocking": non_blocking, **kwargs})

    if on_host:

        @patcher.replace(Tensor, "cpu")
        def cpu(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            if state.cuda_requested and not args and not _is_being_placed(self):
                return native_to(self, HOST, copy=True, **kwargs)
            return native_cpu(self, *args, **kwargs)


def translate_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of a `.to(...)`, with the real device."""
    if "device" in kwargs:
        return args, {**kwargs, "device": placement.device(kwargs["device"])}
    return (placement.device(args[0]), *args[1:]) if args else args, dict(kwargs)


def cuda_argument(device: Any) -> Any:
    """What `.cuda(device)` stands for. The device may have been read from a tensor that is on it."""
    if device is None or device == -1 or (state.target.emulates_cuda and device == state.target.device):
        return "cuda"
    if isinstance(device, str | _Device) and not placement.names_cuda(device):
        raise RuntimeError(f"Invalid device, must be cuda device, but got {device}")
    return device


def _given(args: list[Any], named: tuple[Any, ...]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    while args and args[-1] is None:
        args.pop()
    return tuple(args), {name: value for name, value in zip(_KEYWORDS, named, strict=True) if value is not None}


def _is_being_placed(tensor: Tensor) -> bool:
    """A library that offloads a layer ends with `Parameter(weight).to("cpu")`, and a copy would be no Parameter."""
    if not isinstance(tensor, nn.Parameter):
        return False
    caller = sys._getframe(1)
    while (package := str(caller.f_globals.get("__name__")).partition(".")[0]) == "devshim" and caller.f_back:
        caller = caller.f_back
    return package in DEVICE_AWARE and package != "torch"


def _copy_is_given(args: tuple[Any, ...]) -> bool:
    return len(args) == 3 and isinstance(args[1], bool)


def _on_host_line(device: object) -> bool:
    if not state.host_lines or not state.cuda_requested or not isinstance(device, _Device) or device.type != "cpu":
        return False
    caller = sys._getframe(3)
    return (caller.f_code.co_filename, caller.f_lineno) in state.host_lines


def _install_module_moves(patcher: Patcher) -> None:
    native_to, native_cuda, native_cpu = nn.Module.to, nn.Module.cuda, nn.Module.cpu
    on_host = state.target.device.type == "cpu"
    # By id, since a module may define __eq__.
    sent_to_host: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()

    def part_from_host(module: nn.Module) -> None:
        # After `best = model.cpu().state_dict(); model.cuda()`, training must not write to `best`.
        if sent_to_host.pop(id(module), None) is not None:
            native_cpu(module)

    @patcher.replace(nn.Module, "cpu")
    def cpu(self: nn.Module) -> nn.Module:
        if on_host and state.cuda_requested:
            sent_to_host[id(self)] = self
        return native_cpu(self)

    @patcher.replace(nn.Module, "cuda")
    def cuda(self: nn.Module, device: Any = None) -> nn.Module:
        placement.request_cuda()
        part_from_host(self)
        return native_cuda(self, device)

    @patcher.replace(nn.Module, "to")
    def to(self: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        asked = kwargs.get("device", args[0] if args else None)
        args, kwargs = translate_arguments(args, kwargs)
        moved: nn.Module = native_to(self, *args, **kwargs)
        if placement.names_cuda(asked):
            part_from_host(self)
            if watched_dtypes:
                for parameter in self.parameters():
                    placement.dtype(parameter.dtype)
        elif on_host and is_host_copy(asked):
            cpu(self)
        return moved


def _accept_indices(patcher: Patcher) -> None:
    """A `to` of someone's own reads its arguments with this, which takes a bare index only if there is a GPU."""
    native = torch._C._nn._parse_to

    @patcher.replace(torch._C._nn, "_parse_to")
    def parse_to(*args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = placement.device_name(kwargs["device"])
        elif args:
            args = placement.device_name(args[0]), *args[1:]
        return native(*args, **kwargs)


def _watch_conversion(patcher: Patcher, name: str) -> None:
    native, dtype = getattr(Tensor, name), getattr(torch, name)

    @patcher.replace(Tensor, name)
    def convert(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        placement.dtype(dtype)
        return native(self, *args, **kwargs)


def _install_pinning(patcher: Patcher) -> None:
    @patcher.replace(Tensor, "pin_memory")
    def pin_memory(self: Tensor, device: Any = None) -> Tensor:
        return self.clone()  # Pinning makes a copy, which programs may count on.

    @patcher.replace(Tensor, "record_stream")
    def record_stream(self: Tensor, stream: object) -> None:
        """There is only one stream."""
