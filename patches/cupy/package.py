"""The part of CuPy that compiles and launches kernels, with NumPy arrays to launch them on."""

from __future__ import annotations

import functools
import os
import struct
import sys
from collections.abc import Callable, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from devshim.core.logging import located
from devshim.core.patcher import Patcher
from devshim.core.state import state
from devshim.custom_kernels.cuda import toolchain
from devshim.errors import NeedsCudaError

from . import SUPPLIED

_IS_ABSENT = "is not in devshim's CuPy, which only runs a program's own kernels; use NumPy or plain PyTorch there"


class ndarray(np.ndarray[Any, Any]):
    def get(self, *args: Any, **kwargs: Any) -> Any:
        return np.array(self)

    @property
    def data(self) -> Any:
        return SimpleNamespace(ptr=self.ctypes.data)


def asarray(value: Any, dtype: Any = None) -> Any:
    """What is on the device already is shared, and the rest is copied."""
    if isinstance(value, torch.Tensor):
        value = _of_tensor(value)
    return (np.asarray if isinstance(value, ndarray) else np.array)(value, dtype).view(ndarray)


def _of_tensor(tensor: torch.Tensor) -> Any:
    return np.from_dlpack(tensor.detach()).view(ndarray)


class RawModule:
    __is_cuda_kernel__ = True

    def __init__(
        self, code: str, options: Sequence[str] = (), name_expressions: Sequence[str] | None = None, **ignored: Any
    ) -> None:
        self.code, self.options, self._names = code, tuple(options), list(name_expressions or ())
        self._libraries: dict[str, Any] = {}

    def get_function(self, name: str) -> RawKernel:
        kernel = RawKernel(self.code, name, self.options)
        kernel.module = self
        return kernel

    def library_with(self, name: str) -> Any:
        if name not in self._libraries:
            if not toolchain.serves(state.backend):
                _refuse(name)
            from devshim.custom_kernels.cuda.raw import RawLibrary

            names = self._names if name in self._names else [name]
            self._libraries.update(dict.fromkeys(names, RawLibrary(self.code, names, self.options)))
        return self._libraries[name]


class RawKernel:
    __is_cuda_kernel__ = True

    def __init__(self, code: str, name: str, options: Sequence[str] = (), *args: Any, **ignored: Any) -> None:
        self.code, self.name, self.__name__, self.module = code, name, name, RawModule(code, options)

    def __call__(
        self, grid: Sequence[int], block: Sequence[int], args: Sequence[Any], shared_mem: int = 0, stream: Any = None
    ) -> None:
        self.module.library_with(self.name).launch(self.name, grid, block, shared_mem, list(map(_packed, args)))


def _refuse(name: str) -> NoReturn:
    way_out = toolchain.why_unusable() if state.backend.shares_host_memory else "run it with --backend cpu"
    raise NeedsCudaError(located(f"the CuPy kernel {name} cannot run on {state.interface.name}; {way_out}"))


def _packed(value: Any) -> bytes:
    """As in CuPy, a Python int has 64 bits, and a Python float is a double."""
    if isinstance(value, ndarray):
        value = value.data.ptr
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.size == 1):
        return value.tobytes()
    if value is None or isinstance(value, int):
        return ((value or 0) % 2**64).to_bytes(8, "little")
    if isinstance(value, float | complex):
        return struct.pack("dd", value.real, value.imag)
    raise TypeError(f"Unsupported type {type(value)}; pass a tensor's data_ptr()")


class _Context:
    """A device or a stream. There is one of each, and its work is always done."""

    id = ptr = 0
    compute_capability = "80"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def use(self, *args: Any) -> _Context:
        return self

    def synchronize(self, *args: Any) -> None:
        pass

    __enter__, __exit__ = use, synchronize


def _on_device(make: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: make(*args, **kwargs).view(ndarray)


_OWN: dict[str, Any] = {
    "RawKernel": RawKernel,
    "RawModule": RawModule,
    "compile_with_cache": lambda source, options=(), *args, **kwargs: RawModule(source, options),
    "memoize": lambda for_each_device=False: functools.cache,
    "ndarray": ndarray,
    "asarray": asarray,
    "from_dlpack": lambda value: _of_tensor(from_dlpack(value)),
    "asnumpy": lambda value, *args, **kwargs: np.array(value),
    "get_cuda_path": lambda: os.fspath(toolchain.HOME / "no-toolkit"),
    "deviceSynchronize": lambda: None,
    "getDeviceCount": lambda: 1,
    **dict.fromkeys(("Device", "Stream", "ExternalStream", "get_current_stream"), _Context),
}


class _Part(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise _AbsentError(located(f"{self.__name__}.{name} {_IS_ABSENT}"))


class _AbsentError(NeedsCudaError, AttributeError):
    """So that `hasattr` works."""


@functools.cache
def _modules() -> dict[str, ModuleType]:
    modules: dict[str, ModuleType] = {"cupy": _Part("cupy")}
    for path in SUPPLIED.split():
        *parts, name = path.split(".")
        owner = modules["cupy"]
        for part in parts:
            inner = modules.setdefault(f"{owner.__name__}.{part}", _Part(f"{owner.__name__}.{part}"))
            vars(owner)[part], owner = inner, inner
        value = _OWN.get(name) or getattr(np, name)
        vars(owner)[name] = value if name in _OWN or isinstance(value, type) else _on_device(value)
    return modules


def module(name: str) -> ModuleType:
    if name not in _modules():
        raise ModuleNotFoundError(f"{name} {_IS_ABSENT}", name="cupy")
    return _modules()[name]


def adapt_installed(cupy: ModuleType, patcher: Patcher) -> None:
    """The real CuPy finds no GPU. Its count of devices stays, since libraries decide by it."""
    if not state.backend.emulates_cuda or isinstance(cupy, _Part):
        return
    for owner, ours in _modules().items():
        for name, value in vars(ours).items():
            is_kept = name.startswith("__") or name == "getDeviceCount" or isinstance(value, ModuleType)
            if not is_kept and hasattr(sys.modules.get(owner), name):
                patcher.set(sys.modules[owner], name, value)
