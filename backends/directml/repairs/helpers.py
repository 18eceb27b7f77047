"""Conditions and small steps that many repairs share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from devshim.core import events
from devshim.runtime.fallback.calls import Call, map_tensors

from ..device import FLOATS, holds, is_in_backward

MISSING = "DirectML has no kernel for it"


def floats(call: Call) -> bool:
    """Whether every input is a floating-point tensor on the device, with something in it."""
    return all(tensor.dtype in FLOATS and tensor.numel() and not tensor.is_cpu for tensor in call.inputs)


def numbers(call: Call) -> bool:
    """The same, with integers allowed."""
    return all(tensor.dtype is not torch.bool and tensor.numel() and not tensor.is_cpu for tensor in call.inputs)


def is_plain(tensor: Any, dtype: torch.dtype) -> bool:
    """Whether it is a contiguous tensor of DirectML's own, of this dtype."""
    return type(tensor) in (Tensor, nn.Parameter) and tensor.dtype is dtype and tensor.is_contiguous() and holds(tensor)


def is_inference() -> bool:
    """Whether a layer may go straight to DirectML: no autograd, mode, transform or profile needs its operators."""
    is_intercepted = torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active()
    return not (torch.is_grad_enabled() or is_in_backward() or is_intercepted or events.listener is not None)


def from_front(dim: int, tensor: Tensor) -> int:
    count = max(1, tensor.dim())
    if not -count <= dim < count:
        raise IndexError(f"Dimension out of range (expected to be in range of [{-count}, {count - 1}], but got {dim})")
    return dim % count


def per_dimension(sizes: Sequence[int], count: int) -> list[int]:
    """For a stride or a padding, where one number may stand for all."""
    return list(sizes) * count if len(sizes) == 1 else list(sizes)


def as_batch(call: Call) -> Any:
    """Call the operator on a batch of one."""
    result = call.again(**{name: call.arguments[name][None] for name in call.signature.tensors})
    return map_tensors(lambda batch: batch[0], result)


def wanted_gradients(call: Call, like: list[Tensor | None], *gradients: Any) -> tuple[Tensor | None, ...]:
    """Compute those that `output_mask` asks for."""
    return tuple(
        gradient().to((call.input if model is None else model).dtype) if asked else None
        for gradient, model, asked in zip(gradients, like, call.output_mask, strict=True)
    )
