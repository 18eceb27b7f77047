"""`torch.cuda.FloatTensor` and its kin, as classes and as strings."""

from __future__ import annotations

import pkgutil
import re
from typing import Any

import torch

from devshim.cuda.names import ELEMENT_TYPES
from devshim.patcher import Patcher
from devshim.runtime import placement
from devshim.state import state

NAME = re.compile(f"({'|'.join(ELEMENT_TYPES)})Tensor")


class TensorType:
    """For a device that is not the CPU, and so has no such classes."""

    is_cuda, is_sparse, layout = True, False, torch.strided

    def __init__(self, name: str) -> None:
        self.__name__, self._host_type = name, getattr(torch, name)
        self.dtype = self._host_type.dtype

    def __call__(self, *args: Any, device: Any = None) -> Any:
        on_host = [arg.cpu() if isinstance(arg, torch.Tensor) else arg for arg in args]
        return self._host_type(*on_host).cuda(device)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, torch.Tensor) and (value.dtype, value.device.type) == (
            self.dtype,
            state.target.device.type,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"torch.cuda:{self.__name__}",)


def stand_in(name: str) -> Any:
    if not placement.cuda_visible():
        return getattr(torch.cuda, name)
    if state.target.device.type != "cpu":
        return TensorType(name)
    # The CPU's own class is right for isinstance, pickle and Dynamo, but cannot tell us of its use.
    placement.request_cuda()
    placement.dtype(getattr(torch, name).dtype)
    return getattr(torch, name)


def cuda_dtype(value: object) -> torch.dtype | None:
    """The dtype of a CUDA tensor type, given by name or as a class."""
    if isinstance(value, TensorType):
        return value.dtype  # type: ignore[no-any-return]
    if type(value) is type(torch.FloatTensor):
        value = f"{value.__module__}.{value.__name__}"
    if isinstance(value, str) and NAME.fullmatch(name := value.removeprefix("torch.cuda.")):
        return getattr(torch, name).dtype  # type: ignore[no-any-return]
    return None


def install(patcher: Patcher) -> None:
    native_type, native_default = torch.Tensor.type, torch.set_default_tensor_type

    @patcher.replace(torch.Tensor, "type")
    def type_(self: torch.Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        if dtype is None:
            return native_type(self, *args, **kwargs)
        if (wanted := cuda_dtype(dtype)) is not None:
            return self.to("cuda", wanted)
        return native_type(self, placement.dtype(dtype), *args, **kwargs)

    default_is_cuda = False

    @patcher.replace(torch, "set_default_tensor_type")
    def set_default_tensor_type(t: Any, /) -> None:
        nonlocal default_is_cuda
        wanted = cuda_dtype(t)
        if wanted is None:
            native_default(t)
        else:
            placement.request_cuda()
            torch.set_default_dtype(placement.dtype(wanted))
        # A default device slows every operator, and the CPU is the default already.
        if state.target.device.type != "cpu" and (wanted is not None or default_is_cuda):
            torch.set_default_device(None if wanted is None else "cuda")
        default_is_cuda = wanted is not None
