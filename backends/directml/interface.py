"""A DirectX 12 GPU as the program's GPU."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import TYPE_CHECKING, Any

import torch

from devshim.core.device_interface import DeviceInterface, MemoryUse
from devshim.core.patcher import Patcher
from devshim.runtime.fallback import collectives

from . import (
    allocation,
    autocast,
    checkpoints,
    data_parallel,
    device,
    host_tensors,  # noqa: F401  It registers its dispatcher, as offset_views does.
    parameters,
    script_executor,
    storages,
    switches,
    torchscript,
    transfer,
    transformer,
)
from .dispatch import DirectMlFallback
from .host_copies import host_copies
from .repairs import loss_scaling
from .tensor_subclasses import HostTensor, dml_tensor

if TYPE_CHECKING:
    from .video_memory import Adapter


class DirectMlInterface(DeviceInterface):
    # bfloat16 would cost as much as float32, so programs that ask do better with float16.
    supports_bfloat16 = False
    capability = (7, 5)
    kernel_scope = device.inside_kernel
    kernel_operand, stored_dtype = staticmethod(dml_tensor), staticmethod(allocation.stored_dtype)
    upload, store = staticmethod(transfer.upload), staticmethod(transfer.store)
    write_back, host_copies = staticmethod(transfer.write_back), staticmethod(host_copies)
    may_have_widened = staticmethod(allocation.may_have_widened)

    def __init__(self, index: int, name: str) -> None:
        self.name, self.device = name, torch.device(device.TYPE, index)
        self._peak = 0

    def install(self, patcher: Patcher) -> None:
        self._may_have_tensors = "torch_directml" in sys.modules
        if hasattr(importlib.import_module("torch_directml"), "PrivateUse1Module"):
            self._repair(patcher)
            return
        # torch_directml is the one that is importing torch. This call is its last step.
        original: Any = torch._register_device_module

        @patcher.replace(torch, "_register_device_module")
        def register_device_module(device_type: str, module: Any) -> None:
            original(device_type, module)
            self._repair(patcher)

    def _repair(self, patcher: Patcher) -> None:
        fallback = DirectMlFallback(patcher)
        fallback.cover_new_operators()
        fallback.follow_libraries()
        # These reach tensors on the CPU too, so they wait until the process has one on the device.
        for prepare in (fallback.raise_guards, functools.partial(transformer.install, patcher)):
            if self._may_have_tensors:
                prepare()
            else:
                allocation.before_first_allocation(patcher, prepare)
        for part in (allocation, autocast, checkpoints, collectives, data_parallel, parameters, storages, torchscript):
            part.install(patcher)
        script_executor.install(patcher)
        switches.install(patcher)
        loss_scaling.invert_scale_in_float32(patcher)

    def download(self, tensor: torch.Tensor, values: bool = True) -> torch.Tensor:
        if values or isinstance(tensor, HostTensor) or not self.holds(tensor):
            return transfer.download(tensor)
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=device.CPU)

    def autocast_dtype(self, requested: torch.dtype) -> torch.dtype:
        return torch.float16 if requested is torch.float16 else torch.float32

    def quantized_matmul(self, x: torch.Tensor, weight: Any, transposed: bool) -> torch.Tensor | None:
        from . import rowwise
        from .shaders import matmul, trial

        if not transposed and matmul.takes(x, weight) and trial.shaders_work(self.name):
            return matmul.multiply(x, weight)
        return rowwise.multiply(x, weight, transposed) if rowwise.takes(weight) else None

    def place_storage(self, storage: Any, device: torch.device) -> Any:
        return checkpoints.place_storage(storage)

    def synchronize(self) -> None:
        # There is one queue, and a download waits for it.
        torch.zeros(1, dtype=torch.float32, device=self.device).item()

    @functools.cached_property
    def _adapter(self) -> Adapter:
        from .video_memory import Adapter

        return Adapter(self.name)

    def free_and_total_memory(self) -> tuple[int, int]:
        total, used = self._adapter.budget()
        return max(0, total - used), total

    def memory_use(self) -> MemoryUse:
        """DirectML does not say how much of what it holds is in tensors. The peak is that of the readings."""
        used = self._adapter.budget().used
        self._peak = max(self._peak, used)
        return MemoryUse(used, self._peak, used, self._peak)

    def reset_peak_memory(self) -> None:
        self._peak = 0
