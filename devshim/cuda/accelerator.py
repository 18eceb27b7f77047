"""`torch.accelerator`, through which newer programs reach the same GPU."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from devshim.cuda import devices
from devshim.rewrite.torch_names import VIEWED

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
    names = [name for name in VIEWED["torch.accelerator"] if hasattr(getattr(torch, "accelerator", None), name)]
    return {f"torch.accelerator.{name}": values[_IN_CUDA.get(name, name)] for name in names}


def _current_accelerator(check_available: bool = False) -> torch.device | None:
    return torch.device("cuda") if devices.is_available() or not check_available else None
