"""Inference in `nn.Transformer` and its parts. torch's fast path needs fused kernels and nested tensors.

Training's path gives the same values, except at the positions that an encoder's nested tensor would have left out.
TorchScript compiles the replacements, so they cannot be wrappers, whose source it would not find.
"""

# TorchScript skips only a whole branch, and has no generators.
# ruff: noqa: C419, SIM102

from __future__ import annotations

import math
import sys
import types
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import is_scripting  # type: ignore[attr-defined]
from torch.nn import functional

from devshim.core.patcher import Patcher

from . import device

_WITH_FAST_PATHS = (nn.TransformerEncoder.__module__, nn.MultiheadAttention.__module__)


def install(patcher: Patcher) -> None:
    patcher.set(torch.backends.mha, "get_fastpath_enabled", get_fastpath_enabled)
    # TorchScript knows a method by its function's name.
    original = nn.TransformerEncoder.forward
    dense = types.FunctionType(original.__code__, original.__globals__, "_devshim_dense_forward", original.__defaults__)
    for method in (dense, _devshim_would_nest, forward):
        patcher.set(nn.TransformerEncoder, method.__name__, method)


def get_fastpath_enabled() -> bool:
    """False for torch's own layers. The program reads what it has set."""
    if not is_scripting():
        if not torch.compiler.is_compiling() and sys._getframe(1).f_globals.get("__name__") not in _WITH_FAST_PATHS:
            return torch.backends.mha._is_fastpath_enabled
    return False


def _devshim_would_nest(self: Any, src: Tensor) -> bool:
    """torch 2.4.1's conditions, but for those on the masks."""
    if not is_scripting():
        if not torch.backends.mha._is_fastpath_enabled or torch.is_autocast_enabled(device.TYPE):
            return False
    first = self.layers[0]
    uses_nested_tensor = self.use_nested_tensor if hasattr(self, "use_nested_tensor") else False
    if not uses_nested_tensor or first.training or src.dim() != 3:
        return False
    attention = first.self_attn
    tensors = [src, attention.in_proj_weight, attention.in_proj_bias]
    tensors += [attention.out_proj.weight, attention.out_proj.bias]
    tensors += [first.norm1.weight, first.norm1.bias, first.norm2.weight, first.norm2.bias]
    tensors += [first.linear1.weight, first.linear1.bias, first.linear2.weight, first.linear2.bias]
    if not is_scripting():
        if torch.overrides.has_torch_function(tensors):
            return False
    return not (torch.is_grad_enabled() and any([tensor is not None and tensor.requires_grad for tensor in tensors]))


def forward(
    self: Any,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Tensor:
    if mask is not None or src_key_padding_mask is None or not self._devshim_would_nest(src):
        return self._devshim_dense_forward(src, mask, src_key_padding_mask, is_causal)  # type: ignore[no-any-return]
    bias = functional._canonical_mask(src_key_padding_mask, "src_key_padding_mask", None, "mask", src.dtype)
    assert bias is not None
    # A nested sequence has as many of the first positions as the mask keeps.
    kept = (bias == 0).float()
    is_left_out = torch.ones_like(kept).cumsum(1) > kept.sum(1, keepdim=True)
    checks_mask = self.mask_check if hasattr(self, "mask_check") else True
    if checks_mask:  # torch then nests nothing if any sequence has a gap. Asking the GPU would mean a wait.
        is_left_out = is_left_out & (is_left_out == (bias != 0)).all()
    else:
        bias = torch.zeros_like(bias)
    bias, output = bias.masked_fill(is_left_out, -math.inf), src.masked_fill(is_left_out.unsqueeze(2), 0)
    for layer in self.layers:
        output = layer(output, src_mask=None, is_causal=False, src_key_padding_mask=bias)
    output = output.masked_fill(is_left_out.unsqueeze(2), 0)
    if self.norm is not None:
        output = self.norm(output)
    return output
