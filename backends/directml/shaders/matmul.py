"""Products of a few tokens with a packed weight, by csrc/matmul.hlsl."""

from __future__ import annotations

import torch
from torch import Tensor

from devshim.quantization.formats import NESTED_BLOCK
from devshim.quantization.weight import Layout, PackedWeight

from .. import raw
from ..tensor_subclasses import HostTensor, dml_tensor, dml_view
from . import launch

# The weight is read once for this many tokens. For more than MAX_TOKENS, it is expanded for DirectML's own product.
_TOKENS_AT_ONCE, MAX_TOKENS = 8, 64
# The shader's name for each layout, and how many of a group's threads lie across the outputs and along the inputs.
_VARIANTS = {
    Layout.ROWS_HIGH_FIRST: ("ROWWISE", 1, 64),
    Layout.ROWS_LOW_FIRST: ("ROWWISE", 1, 64),
    Layout.CODEBOOK: ("CODEBOOK", 1, 64),
    Layout.GPTQ: ("GPTQ", 8, 32),
    Layout.AWQ: ("AWQ", 8, 32),
}
_OUTPUTS_PER_THREAD = 4


def takes(x: Tensor, weight: PackedWeight) -> bool:
    """The shader reads whole words of the weight, and has 32-bit addresses."""
    step = 32 // weight.bits
    if weight.layout is Layout.CODEBOOK:
        groups_fit = weight.group_size >= step and weight.group_size.bit_count() == 1
    else:
        groups_fit = weight.groups is not None or weight.group_size % step == 0
    return (
        groups_fit
        and len(x) <= MAX_TOKENS
        and weight.bits in (4, 8)
        and weight.inputs % step == 0
        and weight.outputs <= launch.MAX_GROUPS * _OUTPUTS_PER_THREAD
        and max(weight.outputs, len(x)) * weight.inputs < 2**30
        # Packed weights in a bfloat16 or float64 storage are viewed as bytes on the host.
        and not any(isinstance(tensor, HostTensor) for tensor in (x, *weight.tensors()))
    )


def multiply(x: Tensor, weight: PackedWeight) -> Tensor:
    """`x @ weight.T` for a matrix `x`."""
    weight.check_values()
    name, across, along = _VARIANTS[weight.layout]
    tokens, outputs, is_half = len(x), weight.outputs, x.dtype is torch.float16
    packed, scales, zeros, groups, *tables = weight.tensors()
    operands = x, packed, scales, *(tables if weight.layout is Layout.CODEBOOK else (zeros, groups))
    inputs = [None if tensor is None else dml_tensor(tensor.contiguous()) for tensor in operands]
    constants = (
        *(tokens, weight.inputs, outputs, weight.group_size),
        *(is_half, weight.scales.dtype is torch.float16, weight.layout is Layout.ROWS_LOW_FIRST),
        *(weight.nested_codes is not None, groups is not None, len(weight.scales)),
        *(weight.zero_offset, weight.zero_mask),
    )
    width = outputs + (is_half and outputs % 2)
    out = raw.empty((tokens, width), x.dtype)
    grid = -(-outputs // (across * _OUTPUTS_PER_THREAD)), -(-tokens // _TOKENS_AT_ONCE)
    macros = {name: 1, "BITS": weight.bits, "ACROSS": across, "ALONG": along}
    launch.load("matmul", TOKENS=_TOKENS_AT_ONCE, NESTED_BLOCK=NESTED_BLOCK, **macros)(grid, out, inputs, constants)
    return out if width == outputs else raw.cast(dml_view(out, (tokens, outputs), (width, 1)), x.dtype)
