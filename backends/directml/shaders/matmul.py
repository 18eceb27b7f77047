"""Products of a few tokens with a packed or a float16 weight, by csrc/matmul.hlsl."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from devshim.quantization.formats import NESTED_BLOCK
from devshim.quantization.weight import Layout, PackedWeight

from .. import raw
from ..tensor_subclasses import HostTensor, dml_tensor, dml_view
from . import launch, rounding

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
_DENSE, _DENSE_STEP = ("DENSE", 1, 64), 8
_OUTPUTS_PER_THREAD = 4


def _sizes_fit(tokens: int, inputs: int, outputs: int, step: int) -> bool:
    """The shader reads whole words of the weight, and has 32-bit addresses."""
    fits_grid = tokens <= MAX_TOKENS and outputs <= launch.MAX_GROUPS * _OUTPUTS_PER_THREAD
    return fits_grid and inputs % step == 0 and max(outputs, tokens) * inputs < 2**30


def takes(x: Tensor, weight: PackedWeight) -> bool:
    step = 32 // weight.bits
    if weight.layout is Layout.CODEBOOK:
        groups_fit = weight.group_size >= step and weight.group_size.bit_count() == 1
    else:
        groups_fit = weight.groups is not None or weight.group_size % step == 0
    return (
        groups_fit
        and weight.bits in (4, 8)
        and _sizes_fit(len(x), weight.inputs, weight.outputs, step)
        # Packed weights in a bfloat16 or float64 storage are viewed as bytes on the host.
        and not any(isinstance(tensor, HostTensor) for tensor in (x, *weight.tensors()))
    )


def multiply(x: Tensor, weight: PackedWeight) -> Tensor:
    """`x @ weight.T` for a matrix `x`."""
    weight.check_values()
    tokens, outputs, is_half = len(x), weight.outputs, x.dtype is torch.float16
    packed, scales, zeros, groups, *tables = weight.tensors()
    operands = x, packed, scales, *(tables if weight.layout is Layout.CODEBOOK else (zeros, groups))
    constants = (
        *(tokens, weight.inputs, outputs, weight.group_size),
        *(is_half, weight.scales.dtype is torch.float16, weight.layout is Layout.ROWS_LOW_FIRST),
        *(weight.nested_codes is not None, groups is not None, len(weight.scales)),
        *(weight.zero_offset, weight.zero_mask),
    )
    return _launch(_VARIANTS[weight.layout], weight.bits, operands, constants)


def takes_dense(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> bool:
    """Whether these float16 tensors are those of a linear layer, whose `matrix` is its weight transposed."""
    if not (rounding.is_enabled and x.dim() == matrix.dim() == 2 and matrix.stride() == (1, x.size(1))):
        return False
    shapes_agree = len(matrix) == x.size(1) and (bias is None or bias.shape == matrix.shape[1:])
    return shapes_agree and _sizes_fit(len(x), len(matrix), matrix.size(1), _DENSE_STEP)


def multiply_dense(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ matrix + bias`."""
    constants = len(x), *matrix.shape, 0, True, *[0] * 7, bias is not None
    return _launch(_DENSE, 16, (x, matrix.t(), bias), constants)


def _launch(
    variant: tuple[str, int, int], bits: int, operands: Sequence[Tensor | None], constants: Sequence[int]
) -> Tensor:
    (name, across, along), (tokens, _, outputs, _, is_half, *_) = variant, constants
    inputs = [None if tensor is None else dml_tensor(tensor.contiguous()) for tensor in operands]
    width, dtype = outputs + (is_half and outputs % 2), torch.float16 if is_half else torch.float32
    out = raw.empty((tokens, width), dtype)
    grid = -(-outputs // (across * _OUTPUTS_PER_THREAD)), -(-tokens // _TOKENS_AT_ONCE)
    macros = {name: 1, "BITS": bits, "ACROSS": across, "ALONG": along}
    launch.load("matmul", TOKENS=_TOKENS_AT_ONCE, NESTED_BLOCK=NESTED_BLOCK, **macros)(grid, out, inputs, constants)
    return out if width == outputs else raw.cast(dml_view(out, (tokens, outputs), (width, 1)), dtype)
