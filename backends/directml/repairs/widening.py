"""Float16 work that is done in float32 and rounded once, as CUDA's kernels do it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from devshim.runtime.fallback.calls import Call, map_tensors
from devshim.runtime.fallback.repairs import Repair

from .. import transfer


def has_float16(call: Call) -> bool:
    return any(tensor.dtype is torch.float16 for tensor in call.inputs + call.outputs)


def in_float32(call: Call) -> Any:
    wide: dict[int, Tensor] = {}

    def widen(tensor: Tensor) -> Tensor:
        if tensor.dtype is torch.float16 and id(tensor) not in wide:
            wide[id(tensor)] = tensor.float()
        return wide.get(id(tensor), tensor)

    def blank(out: Tensor) -> Tensor:
        return torch.empty_like(out, dtype=torch.float32) if out.dtype is torch.float16 else out

    changes = {name: map_tensors(widen, call.arguments[name]) for name in call.signature.inputs}
    changes |= {name: map_tensors(blank, call.arguments[name]) for name in call.signature.outs}
    if call.get("dtype") is torch.float16:
        changes["dtype"] = torch.float32
    if call.get("input_dtype") is torch.float16:
        changes["input_dtype"] = torch.float32
    if call.get("half_to_float"):
        changes["half_to_float"] = False
    result = call.again(**changes)
    for name in call.signature.written:
        if name not in call.signature.results and call.arguments[name] is not None:
            transfer.store(call.arguments[name], changes[name])
    stays_wide = call.get("half_to_float") or call.get("dtype") is torch.float32
    if call.outputs or stays_wide or call.inputs[0].dtype is not torch.float16:
        return result
    # As on CUDA, a layer's statistics stay in float32, and so do the gradients of float32 weights.
    saves_statistics = call.signature.name in ("native_layer_norm", "native_batch_norm")
    if saves_statistics or (isinstance(result, tuple) and any(tensor.dtype is torch.float32 for tensor in call.inputs)):
        return (map_tensors(Tensor.half, result[0]), *result[1:])
    return map_tensors(lambda tensor: tensor.half() if tensor.dtype is torch.float32 else tensor, result)


REPAIRS = [
    # These run on the CPU.
    Repair(
        """
        _embedding_bag _embedding_bag_forward_only _embedding_bag_dense_backward _adaptive_avg_pool3d col2im addbmm
        fractional_max_pool2d fractional_max_pool3d
        """,
        "float16 is summed in float16",
        lambda c: c.inputs[0].dtype is torch.float16,
        in_float32,
    ),
    # Their own rows take several steps, or end in DirectML's kernel.
    Repair(
        """
        lerp elu elu_backward asinh acosh atan atan2 hardsigmoid pow softplus_backward addmv native_batch_norm
        native_batch_norm_backward smooth_l1_loss_backward mse_loss_backward
        """,
        "float16 would be rounded at each step, or toward zero",
        has_float16,
        in_float32,
    ),
    Repair("rsub", "float16 would be rounded at each step", lambda c: has_float16(c) and c.alpha != 1, in_float32),
    Repair("arange", "a number is rounded to float16 first", has_float16, in_float32),
]
