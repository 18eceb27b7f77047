"""Wrappers on torch's factories, which translate `device=` and give the new tensor its side.

Rewritten calls find them beside the real ones, as `torch.__devshim_factories__.zeros`. Other code reaches the
dispatcher with its CUDA device, and is served there.
"""

from __future__ import annotations

import functools
import pkgutil
import sys
from types import BuiltinFunctionType, FrameType, FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.jit._builtins import _find_builtin, _register_builtin
from torch.utils import _device

from devshim.core.patcher import Patcher
from devshim.core.state import state
from devshim.rewrite import torch_names
from devshim.runtime import call_sites, dispatcher, draws, module_proxy, moves, placement, sides
from devshim.runtime.placement import NOWHERE
from devshim.runtime.sides import inference

# Nearly every factory allocates through the first two. The rest have CUDA kernels of their own.
_ALLOCATORS = ("empty.memory_format", "empty_strided", "tril_indices", "triu_indices")
_METHODS = "new new_tensor new_zeros new_ones new_full new_empty new_empty_strided".split()
_CALLABLES = BuiltinFunctionType, FunctionType, type
_USUAL, _DEVICE = "zeros ones empty full arange rand randn".split(), {"device"}
_NUMBERS = frozenset({int, float, bool})


def install(patcher: Patcher) -> None:
    # `with torch.device("meta")` knows the factories by identity. It must learn the real ones first.
    _device._device_constructors()
    for name in torch_names.FROM_DATA:
        patcher.set(torch, name, scriptable(getattr(torch, name)))
    for name in _METHODS:
        _wrap_method(patcher, name)
    for module in filter(None, map(sys.modules.get, torch_names.FACTORY_MODULES)):
        patcher.set(
            module, torch_names.FACTORIES, module_proxy.make_proxy(patcher, module, lambda _, name, real: wrap(real))
        )
    if state.backend.emulates_cuda:
        _skip_cuda_start_up(patcher)
        kernels = {name: functools.partial(_allocate, dispatcher.operator(name)) for name in _ALLOCATORS}
        dispatcher.register(patcher, "CUDA", kernels)


def make(original: dispatcher.Kernel, args: tuple[Any, ...], kwargs: dict[str, Any], like: Any = None) -> Any:
    """Call a factory. With no `device=`, its result is on the side of `like`, if that is a tensor."""
    translated = placement.keywords(kwargs) if kwargs else kwargs
    if not state.marks_storages or kwargs.get("out") is not None:
        made = original(*args, **translated)
        return moves.pinned(made) if kwargs.get("pin_memory") and state.backend.emulates_cuda else made
    if (asked := kwargs.get("device")) is not None:
        side = placement.destination(asked, translated["device"])
        # `generator.device` says "cpu" for either side's.
        if "generator" in kwargs and asked == sides.HOST_DEVICE and not sides.stands_for_side(asked):
            side = NOWHERE
    else:
        side = inference.infer(like) if isinstance(like, Tensor) else sides.default_side()
    if side == NOWHERE or (side is None and asked is None):
        return original(*args, **translated)
    outer, draws.factory.side = draws.factory.side, state.last_index if side is None else side
    try:
        made = original(*args, **translated)
    finally:
        draws.factory.side = outer
    if side is not None and sides.side_of(made) is None:
        sides.mark(made, side)
    return moves.pinned(made) if kwargs.get("pin_memory") else made


def _allocate(operator: dispatcher.Kernel, *args: Any, **kwargs: Any) -> Any:
    return make(operator, args, kwargs)


class _Factory:
    """An object, since a function that is stored in a class would take `self`, as a builtin does not."""

    def __init__(self, original: dispatcher.Kernel) -> None:
        self._original, self.__name__ = original, original.__name__
        functools.update_wrapper(self, original, updated=())
        self._is_class = isinstance(original, type)
        self._creates = self.__name__ in torch_names.CREATORS
        self._takes_data = self.__name__.endswith(("Tensor", "from_numpy", "frombuffer"))
        self._is_usual, self._draws = self.__name__ in _USUAL, self.__name__.startswith("rand")
        # These are the host's, whatever the default is.
        self._is_for_host = self._takes_data and self.__name__ != "Tensor"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self._original(*args, **for_graph(kwargs))
        if state.loaded_interface is None:
            return self._original(*args, **kwargs)
        if not self._creates and (self._is_class or kwargs.get("device") is None):
            return call_sites.call_as(sys._getframe(1), self._original, *args, **placement.keywords(kwargs))
        if self._is_usual and kwargs.keys() == _DEVICE and (side := placement.known_side(kwargs["device"])) is not None:
            # A short cut, for the `torch.randn(n, device="cuda")` in every step.
            drawing = {"generator": state.interface.generator} if self._draws else {}
            return sides.mark(self._original(*args, device=sides.real_device(side), **drawing), side)
        first = args[0] if args else None
        original = _warning_for(sys._getframe(1), self._original, first) if self._takes_data else self._original
        if self._is_for_host and not isinstance(first, Tensor):
            return sides.mark(original(*args, **kwargs), sides.HOST)
        made = make(original, args, kwargs, first if self._takes_data or self.__name__.endswith("_like") else None)
        if self.__name__ == "Tensor" and state.default_type_is_cuda and not state.backend.shares_host_memory:
            return made.cuda()  # The default device stands in for that type, and this constructor ignores it.
        return made

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)

    def __reduce__(self) -> str | tuple[Any, ...]:
        return pkgutil.resolve_name, (f"{self._original.__module__}:{self.__name__}",)


_factory = functools.cache(_Factory)


@functools.cache
def scriptable(original: dispatcher.Kernel) -> dispatcher.Kernel:
    """A wrapper that TorchScript takes for the factory. It is kept for good, since it is known there by its id."""
    factory = (_FromData if original.__name__ in torch_names.FROM_DATA else _Factory)(original)
    _register_builtin(factory, _find_builtin(original) or f"aten::{original.__name__}")
    return factory


def for_graph(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Dynamo is given CUDA's name, from which it learns the side. It translates as it records."""
    return {**kwargs, "device": placement.device_name(kwargs["device"])} if "device" in kwargs else kwargs


def wrap(function: Any) -> Any:
    """What the program calls in place of one of torch's factories or layers."""
    if function is torch.device:
        return _make_device
    if function is torch.Generator:
        return _make_generator
    # The program may have put something of its own there.
    is_torchs = str(getattr(function, "__module__", "")).startswith("torch") and isinstance(function, _CALLABLES)
    return _factory(function) if is_torchs else function


def callee(function: Any) -> Any:
    """For `function(device=...)`, where the source does not show that the function is torch's."""
    if is_dynamo_compiling():
        return function
    module, name = str(getattr(function, "__module__", "")), getattr(function, "__name__", "")
    if name == "__init__" and module.startswith("torch.nn."):  # From `super()`, in a subclass of a layer.
        return lambda *args, **kwargs: function(*args, **placement.keywords(kwargs))
    return wrap(function) if torch_names.takes_device(module, name) else function


def _make_device(*args: Any, **kwargs: Any) -> torch.device:
    if len(args) != 1 or kwargs:
        return torch.device(*args, **kwargs)
    named = args[0]
    if is_dynamo_compiling():
        return torch.device(placement.device_name(named))
    if type(named) is torch.device and sides.stands_for_side(named):
        return named
    made = torch.device(placement.device_name(named))
    # By this very object, a library that is handed it knows that the host is meant.
    return sides.HOST_DEVICE if made == sides.HOST_DEVICE else made


def _make_generator(device: Any = "cpu") -> torch.Generator:
    return torch.Generator(placement.device(device, placement.FACTORY))


class _FromData(_Factory):
    """`torch.tensor` and its kin, for all callers: they touch the device before they reach the dispatcher."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self._original(*args, **for_graph(kwargs))
        if torch._C._is_torch_function_mode_enabled() and getattr(torch, self.__name__) is self:
            # torch would hand the mode the original function, which is no longer `torch.tensor`.
            return torch.overrides.handle_torch_function(self, (), *args, **kwargs)
        data = args[0] if args else next((kwargs[name] for name in ("data", "obj") if name in kwargs), None)
        original = _warning_for(sys._getframe(1), self._original, data)
        if state.loaded_interface is None:
            return original(*args, **kwargs)
        if args and hasattr(type(data), "__cuda_ndarray__") and state.backend.shares_host_memory:
            args = (data := _from_device_array(data)), *args[1:]
        if self.__name__ in ("as_tensor", "asarray") and kwargs.get("device") is not None:
            return _share_or_move(original, data, args, kwargs)
        return make(original, args, kwargs, args[1] if self.__name__.startswith("sparse_coo") and args[1:] else data)

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self.__name__ if getattr(torch, self.__name__) is self else super().__reduce__()


def _from_device_array(array: Any) -> Tensor:
    """An array of numba's, whose memory is the host's here. The tensor shares it, and keeps it alive."""
    import numpy

    placement.request_cuda()
    described = {key: array.__cuda_array_interface__[key] for key in ("shape", "strides", "typestr", "data")}
    view = numpy.asarray(SimpleNamespace(__array_interface__=described | {"version": 3}, owner=array))
    return sides.mark(torch.from_numpy(view), state.current_index)


def _warning_for(frame: FrameType, original: dispatcher.Kernel, data: Any) -> dispatcher.Kernel:
    """torch warns of some data, but never of numbers. The warning must name the caller's line."""
    if type(data[0] if type(data) is list and data else data) in _NUMBERS:
        return original
    return functools.partial(call_sites.call_as, frame, original)


def _share_or_move(original: dispatcher.Kernel, data: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`as_tensor` and `asarray` share their argument's memory, unless they take it to the other side."""
    translated = placement.keywords(kwargs)
    made = original(*args, **translated)
    if not isinstance(made, Tensor):
        return made
    if isinstance(data, Tensor):
        return moves.settle(data, made, kwargs["device"], translated["device"])
    # An array's memory is the host's. Any other data has been copied already.
    is_shared = state.marks_storages and inference.is_foreign(made)
    source = sides.mark(made, sides.HOST) if is_shared else None
    return moves.settle(source, made, kwargs["device"], translated["device"])


def _wrap_method(patcher: Patcher, name: str) -> None:
    original = getattr(Tensor, name)

    @patcher.replace(Tensor, name)
    def factory(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        call = _warning_for(sys._getframe(1), original, args[0]) if name == "new_tensor" and args else original
        return make(call, (self, *args), kwargs, self)


def _skip_cuda_start_up(patcher: Patcher) -> None:
    original: Any = torch.cuda._lazy_init

    @patcher.replace(torch.cuda, "_lazy_init")
    def lazy_init() -> None:
        # Factories call this from C++. torch.cuda's own functions must still fail in their usual way.
        if sys._getframe(1).f_code.co_names.count("_lazy_init"):
            original()
