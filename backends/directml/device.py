"""What every part of this backend knows about the device."""

from __future__ import annotations

import threading
from typing import Any

import torch

from devshim.core.patcher import Patcher
from devshim.core.state import state

TYPE = "privateuseone"
KEY = torch._C.DispatchKey.PrivateUse1
CPU = torch.device("cpu")
# A kernel that is given more aborts the process.
MAX_DIMENSIONS = 5
# Merely describing a tensor with more overruns a buffer.
MAX_STORED_DIMENSIONS = 9
FLOATS = frozenset({torch.float32, torch.float16})
INTEGERS = frozenset({torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool})
# Allocating any other type aborts the process, except float64, which loses its last 29 bits when it is copied.
DTYPES = FLOATS | INTEGERS

_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)  # type: ignore[attr-defined]

aten = torch.ops.aten
# The properties of these names look at who is asking, which takes time.
is_cpu = vars(torch._C.TensorBase)["is_cpu"].__get__
_device_of = vars(torch._C.TensorBase)["device"].__get__


def current() -> torch.device:
    return state.interface.device


def holds(tensor: torch.Tensor) -> bool:
    return not is_cpu(tensor) and _device_of(tensor).type == TYPE


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def without_autocast() -> Any:
    """A context for products that must stay in the type that they are given."""
    return torch._C._ExcludeDispatchKeyGuard(_AUTOCAST)


def fall_through(patcher: Patcher, key: str) -> None:
    """Let every operator that has no kernel for a dispatch key pass it by."""
    every_operator = torch.library.Library("_", "IMPL", key)
    patcher.on_undo(every_operator._destroy)
    every_operator.m.fallback_fallthrough()  # type: ignore[union-attr]


class _InsideKernel(threading.local):
    """DirectML's kernels call other operators, and can take only its own tensors back from them."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *error: object) -> None:
        self.depth -= 1


inside_kernel = _InsideKernel()
