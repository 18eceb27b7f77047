"""Products with ChatGLM's int4 weights, and with int8 ones, in few operators.

Each byte is spread over two, whose high nibbles are its weights. The scales are applied to the result.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from devshim.quantization import tiled
from devshim.quantization.weight import Layout, PackedWeight

from . import device, raw, transfer
from .tensor_subclasses import dml_tensor, dml_view

# Weights at once. Their floats take 256 MiB, and one tile holds any layer of ChatGLM-6B.
_TILE = 2**26


def takes(weight: PackedWeight) -> bool:
    return weight.layout is Layout.ROWS_HIGH_FIRST and (weight.bits == 8 or _int8_products_wrap())


def multiply(x: Tensor, weight: PackedWeight, transposed: bool) -> Tensor:
    """`x @ weight.T` for a matrix `x`, or `x @ weight` if transposed."""
    wide, scales = _as_floats(x), _as_floats(weight.scales)
    tiles = list(tiled.tiles(weight, _TILE))
    if transposed:
        wide = wide * scales
        parts = (_product(wide[:, start:stop], _integers(weight, start, stop), weight.bits) for start, stop in tiles)
        total = functools.reduce(Tensor.add_, parts)
    else:
        products = [_product(wide, _integers(weight, start, stop).t(), weight.bits) for start, stop in tiles]
        total = products[0] if len(products) == 1 else torch.cat(products, 1)
        raw.mul(total, scales, out=total)
    return total if x.dtype is torch.float32 else total.to(x.dtype)


def _as_floats(tensor: Tensor) -> Tensor:
    tensor = dml_tensor(tensor.contiguous())
    return tensor if tensor.dtype is torch.float32 else raw.cast(tensor, torch.float32)


def _nibbles(packed: Tensor) -> Tensor:
    """16 times the signed value of each, high before low."""
    rows, width = packed.shape
    twice = dml_view(packed, (rows, width, 2), (width, 1, 0))
    spread = raw.mul(twice, raw.constant(16, torch.int8), out=raw.empty(twice.shape, torch.int8))
    raw.bitwise_and(packed, raw.constant(-16, torch.int8), out=dml_view(spread, packed.shape, (2 * width, 2)))
    return dml_view(spread, (rows, 2 * width), (2 * width, 1))


def _integers(weight: PackedWeight, start: int, stop: int) -> Tensor:
    packed = dml_tensor(weight.packed[start:stop].contiguous())
    return raw.cast(packed if weight.bits == 8 else _nibbles(packed), torch.float32)


def _product(x: Tensor, integers: Tensor, bits: int) -> Tensor:
    x, out = dml_tensor(x.contiguous()), raw.empty((len(x), integers.size(1)))
    return raw.mm(x, integers, out=out) if bits == 8 else raw.addmm(raw.constant(0), x, integers, alpha=1 / 16, out=out)


@functools.cache
def _int8_products_wrap() -> bool:
    """That moves the low nibble up. DirectML does not promise it, and has no int8 arithmetic on some cards."""
    every_byte = torch.arange(-128, 128, dtype=torch.int8, device=device.CPU).view(2, -1)
    try:
        found = transfer.download(_nibbles(transfer.upload(every_byte)))
    except RuntimeError:
        return False
    return torch.equal(found, torch.stack([every_byte & -16, every_byte * 16], 2).flatten(1))
