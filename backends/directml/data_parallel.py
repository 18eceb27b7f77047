"""DistributedDataParallel without torch's C++ reducer, which reads storages. Gradients are averaged on the host."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from devshim.errors import DevshimError
from devshim.notices import located
from devshim.patcher import Patcher

from . import device


class _Averager:
    def __init__(self, model: Any) -> None:
        self.is_wanted = self._is_queued = False
        self._group = model.process_group
        self._parameters = [parameter for parameter in model._module_parameters if parameter.requires_grad]
        for parameter in self._parameters:
            handle = parameter.register_post_accumulate_grad_hook(self._queue)
            weakref.finalize(model, handle.remove)

    def _queue(self, parameter: Tensor) -> None:
        if self.is_wanted and not self._is_queued:
            self._is_queued = True
            torch.autograd.Variable._execution_engine.queue_callback(self._average)

    @torch.no_grad()
    def _average(self) -> None:
        """It may run twice, after a backward pass within another. Averaging an average changes nothing."""
        self._is_queued = False
        used = torch.tensor([p.grad is not None for p in self._parameters], dtype=torch.float32, device=device.CPU)
        gradients = [
            torch.zeros_like(p, device=device.CPU) if p.grad is None else p.grad.cpu().to_dense()
            for p in self._parameters
        ]
        flat = torch.cat([used, *(gradient.flatten() for gradient in gradients)])
        torch.distributed.all_reduce(flat, group=self._group)
        used, *averages = flat.div_(self._group.size()).split([len(used), *map(Tensor.numel, gradients)])
        for parameter, is_used, average in zip(self._parameters, used.tolist(), averages, strict=True):
            if is_used:
                parameter.grad = torch.empty_like(parameter).copy_(average.view(parameter.shape))


def install(patcher: Patcher) -> None:
    native: Any = DistributedDataParallel.forward
    averagers: weakref.WeakKeyDictionary[Any, _Averager] = weakref.WeakKeyDictionary()

    @patcher.replace(DistributedDataParallel, "forward")
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.device_type != device.TYPE:
            return native(self, *args, **kwargs)
        if self._comm_hooks or self._join_config.enable:
            raise DevshimError(located("DDP on DirectML has no communication hooks and no join(); leave them out"))
        if self not in averagers:
            averagers[self] = _Averager(self)
        if self.will_sync_module_buffers():
            self._sync_buffers()
        self.require_forward_param_sync = torch.is_grad_enabled() and self.require_backward_grad_sync
        if torch.is_grad_enabled():
            averagers[self].is_wanted = self.require_backward_grad_sync
        return self.module(*args, **kwargs)
