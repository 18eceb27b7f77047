"""A device tensor's `__cuda_array_interface__`, through which numba shares its memory."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from devshim.core.logging import located
from devshim.core.patcher import Patcher
from devshim.core.state import state
from devshim.errors import NeedsCudaError
from devshim.runtime import sides
from devshim.runtime.sides import inference


def install(patcher: Patcher) -> None:
    patcher.set(Tensor, "__cuda_array_interface__", property(_describe))


def _describe(tensor: Tensor) -> dict[str, Any]:
    if not state.backend.shares_host_memory and tensor.device.type == state.real_type:
        reason = f"numba's kernels run on the CPU, and cannot reach a tensor on {state.interface.name}"
        raise NeedsCudaError(located(f"{reason}; use --backend cpu"))
    # A tensor whose side is unknown is taken for what the program says that it is.
    if not state.marks_storages or not tensor.is_cpu or tensor.is_sparse or inference.infer(tensor) == sides.HOST:
        raise AttributeError("Can't get __cuda_array_interface__ on a non-CUDA tensor; use tensor.cuda() first")
    if tensor.requires_grad:
        raise RuntimeError("Can't get __cuda_array_interface__ on Variable that requires grad; use var.detach()")
    described = tensor.numpy().__array_interface__
    return {key: described[key] for key in ("typestr", "shape", "strides", "data")} | {"version": 2}
