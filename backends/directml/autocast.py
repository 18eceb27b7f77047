"""Autocast, which DirectML has no kernels for. It computes in float32, so 16-bit inputs can meet float32 weights."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from devshim.patcher import Patcher
from devshim.runtime import dispatcher

from . import device
from .calls import map_tensors

_KEY = "AutocastPrivateUse1"


def install(patcher: Patcher) -> None:
    device.fall_through(patcher, _KEY)
    cast_by_cuda = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA")
    dispatcher.register(patcher, _KEY, {name: functools.partial(_in_float32, name) for name in cast_by_cuda})


def _widen(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype is torch.float16 and device.holds(tensor) else tensor


def _in_float32(name: str, /, *args: Any, **kwargs: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, _KEY))):
        return dispatcher.operator(name)(*map_tensors(_widen, args), **kwargs)
