"""The Triton kernel, for ROCm and CUDA. One kernel serves every layout, forward and backward."""

# Triton's language has no types that mypy can follow.
# mypy: ignore-errors

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from devshim.kernels.weight import PackedWeight

# Up to here, a program for each token does better than padding to the 16 rows that `tl.dot` needs.
_MOST_VECTOR_TOKENS = 2


@triton.jit
def _bit_field(words, step, place, inside, BITS: tl.constexpr):
    """Value number `place` of a bit stream whose words are `step` apart."""
    bit = place * BITS
    shift = (bit % 32).to(tl.uint32)
    words += bit // 32 * step
    value = tl.load(words, mask=inside, other=0).to(tl.uint32, bitcast=True) >> shift
    if BITS == 3:
        rest = tl.load(words + step, mask=inside & (shift > 29), other=0).to(tl.uint32, bitcast=True)
        value |= rest << ((32 - shift) % 32)
    return value.to(tl.int32, bitcast=True) & ((1 << BITS) - 1)


@triton.jit
def multiply_kernel(
    x,
    out,
    packed,
    scales,
    zeros,
    groups,
    table,
    nested_codes,
    nested_table,
    nested_offset,
    tokens,
    outputs,
    inputs,
    group_size,
    zero_offset,
    zero_mask,
    LAYOUT: tl.constexpr,
    BITS: tl.constexpr,
    HAS_GROUPS: tl.constexpr,
    NESTED: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """A program gives TOKENS by WIDTH of the result, and sums DEPTH at a time."""
    width = inputs if TRANSPOSED else outputs
    depth = outputs if TRANSPOSED else inputs
    rows = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    columns = (tl.program_id(1) * WIDTH + tl.arange(0, WIDTH))[None, :]
    total = tl.zeros((TOKENS, WIDTH), tl.float32)
    for start in range(0, depth, DEPTH):
        summed = start + tl.arange(0, DEPTH)
        across, down = tl.broadcast(columns, summed[:, None])
        inside = (across < width) & (down < depth)
        n = down if TRANSPOSED else across
        k = across if TRANSPOSED else down

        if LAYOUT == 0:  # ROWS_HIGH_FIRST
            byte = tl.load(packed + n * (inputs * BITS // 8) + k * BITS // 8, mask=inside, other=0).to(tl.int32)
            value = byte if BITS == 8 else (((byte >> (4 - k % 2 * 4)) & 15) ^ 8) - 8
            scale = tl.load(scales + n, mask=inside, other=0)
        elif LAYOUT == 1:  # ROWS_LOW_FIRST
            value = (_bit_field(packed + n * (inputs // 8), 1, k, inside, 4) ^ 8) - 8
            scale = tl.load(scales + n, mask=inside, other=0)
        elif LAYOUT == 2:  # CODEBOOK
            at = n * inputs + k
            byte = tl.load(packed + at // 2, mask=inside, other=0).to(tl.int32)
            value = tl.load(table + ((byte >> (4 - at % 2 * 4)) & 15))
            block = at // group_size
            if NESTED:
                code = tl.load(nested_codes + block, mask=inside, other=0).to(tl.int32)
                scale = tl.load(nested_table + code) * tl.load(scales + block // 256, mask=inside, other=0)
                scale += tl.load(nested_offset)
            else:
                scale = tl.load(scales + block, mask=inside, other=0)
        else:
            line = outputs * BITS // 32
            group = tl.load(groups + k, mask=inside, other=0) if HAS_GROUPS else k // group_size
            if LAYOUT == 3:  # GPTQ
                place = n
                value = _bit_field(packed + n, outputs, k, inside, BITS)
            else:  # AWQ
                place = n // 8 * 8 + n % 8 // 2 + n % 2 * 4
                value = _bit_field(packed + k * line, 1, place, inside, BITS)
            value -= (_bit_field(zeros + group * line, 1, place, inside, BITS) + zero_offset) & zero_mask
            scale = tl.load(scales + group * outputs + n, mask=inside, other=0)
        weights = tl.where(inside, value.to(tl.float32) * scale.to(tl.float32), 0.0)

        if TOKENS == 1:
            part = tl.load(x + rows * depth + summed[:, None], mask=summed[:, None] < depth, other=0)
            total += tl.sum(weights * part.to(tl.float32), 0)[None, :]
        else:
            present = (rows < tokens) & (summed[None, :] < depth)
            part = tl.load(x + rows * depth + summed[None, :], mask=present, other=0)
            if part.dtype == tl.float16:
                total += tl.dot(part, weights.to(tl.float16))
            else:  # RDNA 2 has no bfloat16 product.
                total += tl.dot(part.to(tl.float32), weights, input_precision="ieee")
    tl.store(out + rows * width + columns, total.to(out.dtype.element_ty), mask=(rows < tokens) & (columns < width))


def arguments(x: Tensor, out: Tensor, weight: PackedWeight, transposed: bool) -> tuple[tuple, dict]:
    """The kernel's values, and its compile-time constants."""
    tensors = [weight.scales if tensor is None else tensor.contiguous() for tensor in weight.tensors()]
    sizes = len(x), weight.outputs, weight.inputs, weight.group_size, weight.zero_offset, weight.zero_mask
    tile = (1, 32, 128) if len(x) <= _MOST_VECTOR_TOKENS else (16, 64, 32)
    return (x.contiguous(), out, *tensors, *sizes), {
        "LAYOUT": int(weight.layout),
        "BITS": weight.bits,
        "HAS_GROUPS": weight.groups is not None,
        "NESTED": weight.nested_codes is not None,
        "TRANSPOSED": transposed,
        **dict(zip(("TOKENS", "WIDTH", "DEPTH"), tile, strict=True)),
    }


def multiply(x: Tensor, weight: PackedWeight, transposed: bool) -> Tensor:
    out = x.new_empty((len(x), weight.inputs if transposed else weight.outputs))
    values, constants = arguments(x, out, weight, transposed)
    grid = triton.cdiv(len(x), constants["TOKENS"]), triton.cdiv(out.shape[1], constants["WIDTH"])
    with torch.cuda.device_of(x):
        multiply_kernel[grid](*values, **constants)
    return out
