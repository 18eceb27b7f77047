"""`torch.accelerator`, through which newer programs reach the same GPU."""

from __future__ import annotations

from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch

from devshim.core.state import state
from devshim.rewrite.torch_names import PROXIED
from devshim.runtime import placement
from devshim.runtime.cuda import devices, streams

_IN_CUDA = {
    "Graph": "CUDAGraph",
    "current_device_idx": "current_device",
    "current_device_index": "current_device",
    "device_index": "device",
    "empty_host_cache": "empty_cache",
    "get_memory_info": "mem_get_info",
    "set_device_idx": "set_device",
    "set_device_index": "set_device",
}


def overrides(cuda: Mapping[str, Any]) -> dict[str, Any]:
    """By their full names. `cuda` has the program's `torch.cuda`."""
    values = {**cuda, "current_accelerator": _current_accelerator}
    members = {name: values[_IN_CUDA.get(name, name)] for name in PROXIED["torch.accelerator"]}
    found: dict[str, Any] = {
        "torch.Stream": _for_any_device(torch.Stream, streams.Stream),
        "torch.Event": _for_any_device(torch.Event, streams.Event),
    }
    if real := getattr(torch, "accelerator", None):
        return found | {f"torch.accelerator.{name}": value for name, value in members.items() if hasattr(real, name)}
    # It came with torch 2.6, and torch-directml pins an older one. `hasattr(torch, "accelerator")` stays False.
    supplied = ModuleType("torch.accelerator")
    vars(supplied).update(members)
    return found | {"torch.accelerator": supplied}


def _for_any_device(real: type, stand_in: type) -> type:
    """`torch.Stream` or `torch.Event`, which belong to the accelerator unless they are given another device."""

    class Chooser(type):
        def __call__(cls, device: Any = None, *args: Any, **kwargs: Any) -> Any:
            if device is None:
                return (stand_in if devices.is_available() else real)(*args, **kwargs)
            if placement.names_cuda(device) or (state.cuda_requested and device == state.interface.device):
                return stand_in(*args, **kwargs)
            return real(device, *args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, real | stand_in)

    return Chooser(real.__name__, (), {})


def _current_accelerator(check_available: bool = False) -> torch.device | None:
    return torch.device("cuda") if devices.is_available() or not check_available else None
