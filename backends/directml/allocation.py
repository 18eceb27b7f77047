"""Making and reshaping tensors. DirectML aborts the process if it is asked for a type that it lacks."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from devshim.core.logging import located, warn_or_raise
from devshim.core.patcher import Patcher
from devshim.errors import DevshimError
from devshim.runtime import dispatcher

from . import device, raw, transfer
from .device import CPU, aten
from .raw import contiguous_strides
from .tensor_subclasses import HostTensor, Mirror, set_data

_Key = torch._C.DispatchKey
_OTHER_KEYS = {"cpu": _Key.CPU, "meta": _Key.Meta, "cuda": _Key.CUDA}
_QUANTIZED = frozenset({torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4})
_bfloat16_was_asked_for = False
_first_allocation = threading.Lock()
_before_first_allocation: list[Callable[[], None]] = []


def before_first_allocation(patcher: Patcher, prepare: Callable[[], None]) -> None:
    _before_first_allocation.append(prepare)
    patcher.on_undo(_before_first_allocation.clear)


def _prepare() -> None:
    with _first_allocation:
        for prepare in _before_first_allocation:
            prepare()
        _before_first_allocation.clear()


def install(patcher: Patcher) -> None:
    dispatcher.register(patcher, "BackendSelect", {"empty_strided": _empty_strided})
    kernels: dict[str, dispatcher.Kernel] = {
        "empty.memory_format": _empty,
        "full": _full,
        "ones_like": lambda tensor, **options: torch.full_like(tensor, 1, **_given(options)),
        "_efficientzerotensor": lambda size, **options: torch.zeros(size, **_given(options)),
        "copy_": transfer.copy_,
        "_copy_from_and_resize": lambda source, target: transfer.store(target, source),
        "resize_": _resize_,
        "set_": lambda tensor: _set_(tensor, tensor.new_empty(0)),
        "set_.source_Tensor": _set_,
    }
    kernels |= {operator.name(): kernel for operator, kernel in REINTERPRETING.items()}
    dispatcher.register(patcher, "PrivateUse1", kernels)


def stored_dtype(dtype: Any) -> Any:
    global _bfloat16_was_asked_for
    if dtype is not torch.bfloat16:
        return dtype
    _bfloat16_was_asked_for = True
    warn_or_raise("DirectML has no bfloat16, so such tensors are float32 on the device, and take twice the memory")
    return torch.float32


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _empty_strided(size: Sequence[int], stride: Sequence[int], **options: Any) -> Any:
    # This stands in for the kernel that picks the device's own, which is the one way to keep DirectML's in reach.
    kind, dtype = (options.get("device") or CPU).type, options.get("dtype")
    if kind == device.TYPE:
        return _allocate(size, stride, dtype)
    if dtype in _QUANTIZED:
        return raw.allocate(_Key.QuantizedCPU, size, stride, **options)
    return raw.allocate(_OTHER_KEYS[kind], size, stride, **options)


def _empty(size: Sequence[int], dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    """It drops `memory_format`, since DirectML refuses channels_last."""
    return _allocate(size, None, dtype)


def _allocate(size: Sequence[int], stride: Sequence[int] | None, dtype: torch.dtype | None) -> Tensor:
    if _before_first_allocation:
        _prepare()
    if dtype not in device.DTYPES:
        dtype = stored_dtype(dtype or torch.get_default_dtype())
    # A copy into an int64 tensor is exact only if that is contiguous.
    if stride is None or dtype is torch.int64:
        stride = contiguous_strides(tuple(size))
    if dtype not in device.DTYPES or len(size) > device.MAX_STORED_DIMENSIONS:
        return HostTensor(raw.allocate(_Key.CPU, size, stride, dtype=dtype))
    if size and min(size) < 0:
        raise RuntimeError(f"Trying to create tensor with negative dimension {min(size)}: {list(size)}")
    return raw.empty(size, dtype, stride)


def _full(size: Sequence[int], value: Any, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    return _allocate(size, None, dtype or torch.result_type(value, value)).fill_(value)


def _resize_(tensor: Tensor, size: Sequence[int], memory_format: Any = None) -> Tensor:
    if tuple(size) == tensor.shape:
        return tensor
    count, before = math.prod(size), tensor.numel()
    if 0 < count <= before and tensor.is_contiguous():
        return _set_(tensor, tensor.as_strided(size, contiguous_strides(tuple(size))))
    resized = _allocate(size, None, tensor.dtype)
    if kept := min(count, before):
        resized.view(-1)[:kept] = tensor.reshape(-1)[:kept]
    return _set_(tensor, resized)


def _set_(tensor: Tensor, source: Tensor) -> Tensor:
    set_data(tensor, source)
    return tensor


def may_have_widened(tensor: Tensor) -> bool:
    return _bfloat16_was_asked_for and tensor.dtype is torch.float32


def _view_as_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype is tensor.dtype:
        return aten.alias(tensor)  # type: ignore[no-any-return]
    if may_have_widened(tensor) and dtype.itemsize < 4:
        raise DevshimError(
            located(
                "this tensor may stand for a bfloat16 one, whose bits DirectML does not keep; "
                "move it to the CPU and give it its dtype there before .view(dtype)"
            )
        )
    if dtype is torch.bfloat16:
        return transfer.upload(transfer.download(tensor).view(dtype))
    return reinterpret(tensor, lambda host: host.view(dtype))


def reinterpret(tensor: Tensor, view: dispatcher.Kernel) -> Tensor:
    mirror = Mirror(aten.alias(tensor), transfer.download(tensor).contiguous())
    return HostTensor(view(mirror.copy), mirror)


REINTERPRETING: dict[Any, dispatcher.Kernel] = {
    aten.view.dtype: _view_as_dtype,
    aten.view_as_complex.default: lambda tensor: reinterpret(tensor, torch.view_as_complex),
}
