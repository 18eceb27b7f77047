"""Translates the program's CUDA devices into the real one, at the point where they enter torch."""

from __future__ import annotations

import functools
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from devshim.errors import NeedsCudaError
from devshim.notices import located, say_once
from devshim.state import state
from devshim.visibility import hiding_variable

_Device, _Dtype = torch.device, torch.dtype
# On the CPU backend `x.device` equals torch.device("cpu"), yet `.to()` must copy only for the
# second. Rewritten code gets this very object whenever it names the host.
HOST = torch.device("cpu")
# Each device that the program has named, with the real one, or with None if it is not CUDA.
translated: dict[str | int | torch.device, torch.device | None] = {}
# The target's `watched_dtypes` that it has not met yet, and those seen before CUDA was asked for.
watched_dtypes: set[torch.dtype] = set()
_early_dtypes: set[torch.dtype] = set()


def reset() -> None:
    for table in (translated, watched_dtypes, _early_dtypes):
        table.clear()


def request_cuda() -> None:
    """Note that the program has asked for CUDA, unless it has hidden every GPU from itself."""
    if state.cuda_requested:
        return
    if setting := hiding_variable():
        raise NeedsCudaError(located(f"No CUDA GPUs are available, because of {setting}; unset it to use one"))
    state.cuda_requested = True
    while _early_dtypes:
        dtype(_early_dtypes.pop())


def cuda_visible() -> bool:
    # As with CUDA, the variable no longer counts once a device is in use.
    return state.cuda_requested or hiding_variable() is None


def device(value: Any) -> Any:
    """The real device for a CUDA one. Any other value comes back as it is."""
    kind = type(value)
    if kind is _Device or kind is str or kind is int:
        if is_dynamo_compiling() or (real := translated.get(value, False)) is False:
            return translate(value)
        return value if real is None else real
    if isinstance(value, str):
        return translate(str.__str__(value)) if value.startswith("cuda") else value
    if kind.__module__ == "numpy" and kind.__name__.startswith("int"):
        return translate(int(value))
    return value


def translate(value: str | int | torch.device) -> str | int | torch.device:
    if state.loaded_target is None:
        return value
    if not names_cuda(value):
        translated[value] = None
        return value
    index = index_of(value)
    request_cuda()
    real = state.target.device_at(None if index is None else real_index(index))
    translated[value] = real
    return real


def names_cuda(value: object) -> bool:
    if isinstance(value, str):
        return value == "cuda" or value.startswith("cuda:")
    return value.type == "cuda" if isinstance(value, _Device) else type(value) is int and value >= 0


def index_of(value: str | int | torch.device) -> int | None:
    return value if isinstance(value, int) else _Device(value).index


def real_index(index: int) -> int:
    count = state.target.count()
    if index >= count:
        devices = "is 1 device" if count == 1 else f"are {count} devices"
        say_once(f"cuda:{index} is mapped onto cuda:{index % count}, as there {devices}; so is any such index", "index")
    return index % count


def device_name(value: Any) -> Any:
    """For `torch.device(0)`, which means CUDA but is an error in builds without it."""
    return f"cuda:{value}" if type(value) is int and value >= 0 else value


def mark_host(value: Any) -> Any:
    return HOST if type(value) is _Device and value == HOST else value


def dtype(value: Any) -> Any:
    """Tell the target of a dtype that is about to be used on the device."""
    if not is_dynamo_compiling() and type(value) is _Dtype and value in watched_dtypes:
        if state.cuda_requested:
            watched_dtypes.discard(value)
            state.target.meet_dtype(value)
        else:
            _early_dtypes.add(value)
    return value


def pinning(value: Any) -> Any:
    return False if state.target.emulates_cuda else value


def keywords(given: Any) -> Any:
    """A factory's keyword arguments, translated."""
    if not isinstance(given, dict) or ("device" not in given and "pin_memory" not in given):
        return given
    changed = dict(given)
    if "device" in changed:
        changed["device"] = device(changed["device"])
    if "pin_memory" in changed:
        changed["pin_memory"] = pinning(changed["pin_memory"])
    dtype(changed.get("dtype"))
    return changed


def callee(function: Any) -> Any:
    """For `function(device=...)` where the source does not show whose function it is."""
    if is_dynamo_compiling() or type(function) is FunctionType or not _is_torchs(function):
        return function
    return functools.partial(call_translated, function)


def call_translated(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **keywords(kwargs))


def _is_torchs(function: Any) -> bool:
    kind = type(function)
    if kind is BuiltinFunctionType:
        return isinstance(function.__self__, torch.Tensor) or str(function.__module__).startswith("torch")
    if kind is type or function is torch.Generator:
        return function is torch.Generator or function.__module__.startswith("torch.nn.")
    # super().__init__(device=...) in a subclass of one of torch's layers.
    return kind.__name__ == "method" and function.__name__ == "__init__" and function.__module__.startswith("torch.nn.")
