"""Catches a CUDA device that reaches a tensor factory from code that was not rewritten."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.jit._builtins import _find_builtin, _register_builtin
from torch.utils import _device

from devshim.patcher import Patcher
from devshim.rewrite.torch_names import FROM_DATA
from devshim.runtime import dispatcher, placement
from devshim.state import state

# Nearly every factory allocates through the first two. The rest have CUDA kernels of their own.
_ALLOCATORS = ("empty.memory_format", "empty_strided", "tril_indices", "triu_indices")
_METHODS_FROM_DATA = ("new_tensor", "new")


def install(patcher: Patcher) -> None:
    _translate_default_device(patcher)
    # `with torch.device("meta")` knows the factories by identity. It must learn the real ones first.
    _device._device_constructors()
    for name in FROM_DATA:
        patcher.set(torch, name, translating(getattr(torch, name), name))
    for name in _METHODS_FROM_DATA:
        _wrap_method(patcher, name)
    if state.target.emulates_cuda:
        _skip_cuda_start_up(patcher)
        kernels = {name: functools.partial(_allocate, dispatcher.operator(name)) for name in _ALLOCATORS}
        dispatcher.register(patcher, "CUDA", kernels)


def _allocate(operator: dispatcher.Kernel, *args: Any, **kwargs: Any) -> Any:
    return operator(*args, **placement.keywords(kwargs))


def _skip_cuda_start_up(patcher: Patcher) -> None:
    native: Any = torch.cuda._lazy_init

    @patcher.replace(torch.cuda, "_lazy_init")
    def lazy_init() -> None:
        # Factories call this from C++. torch.cuda's own functions must still fail in their usual way.
        if sys._getframe(1).f_code.co_names.count("_lazy_init"):
            native()


def _translate_default_device(patcher: Patcher) -> None:
    native = _device.DeviceContext.__init__

    @patcher.replace(_device.DeviceContext, "__init__")
    def init(self: Any, device: Any) -> None:
        native(self, placement.device(device))


class _Factory:
    """An object, since a function that is stored in a class would take `self`, as a builtin does not."""

    def __init__(self, native: dispatcher.Kernel, name: str) -> None:
        functools.update_wrapper(self, native)
        self._native, self.__name__ = native, name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs or "pin_memory" in kwargs:
            kwargs = placement.keywords(kwargs)
        return self._native(*args, **kwargs)

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self.__name__ if getattr(torch, self.__name__) is self else self._native.__reduce__()


def unwrapped(function: Any) -> Any:
    """For a rewritten call, whose arguments are translated already."""
    return function._native if not is_dynamo_compiling() and type(function) is _Factory else function


@functools.cache
def translating(native: dispatcher.Kernel, name: str) -> dispatcher.Kernel:
    """`torch.<name>`, taking CUDA devices. Kept for good, since TorchScript knows it by its id."""
    factory = _Factory(native, name)
    _register_builtin(factory, _find_builtin(native) or f"aten::{name}")
    return factory


def _wrap_method(patcher: Patcher, name: str) -> None:
    native = getattr(torch.Tensor, name)

    @patcher.replace(torch.Tensor, name)
    def factory(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return native(self, *args, **(placement.keywords(kwargs) if kwargs else kwargs))
