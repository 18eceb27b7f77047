"""The plain kernel, for every device: expand some rows of the weight, multiply, and go on to the next."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from devshim.kernels.weight import PackedWeight

Expand = Callable[[int, int], Tensor]

# A CPU wants a tile that stays in its cache. A GPU wants few launches.
_CPU_TILE = 2**20
_GPU_TILE = 2**22


def tiles(weight: PackedWeight) -> Iterator[tuple[int, int]]:
    size = _CPU_TILE if weight.packed.is_cpu else _GPU_TILE
    height = max(1, size // max(1, weight.inputs) // 32) * 32
    return ((start, min(start + height, weight.outputs)) for start in range(0, weight.outputs, height))


def multiply(x: Tensor, weight: PackedWeight, transposed: bool, expand: Expand) -> Tensor:
    """`x @ weight.T` for a matrix `x`, or `x @ weight` if transposed."""
    # Only CUDA and ROCm multiply 16-bit types both fast and with sums in float32.
    wide = x if x.is_cuda else x.float()
    with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
        if transposed:
            total = x.new_zeros((len(x), weight.inputs), dtype=torch.float32)
            for start, stop in tiles(weight):
                total += wide[:, start:stop].mm(expand(start, stop).to(wide.dtype))
            return total.to(x.dtype)
        parts = [wide.mm(expand(start, stop).to(wide.dtype).t()).to(x.dtype) for start, stop in tiles(weight)]
    return torch.cat(parts, 1)


def dense(weight: PackedWeight, dtype: torch.dtype, expand: Expand) -> Tensor:
    whole = weight.packed.new_empty((weight.outputs, weight.inputs), dtype=dtype)
    if weight.inputs:
        for start, stop in tiles(weight):
            whole[start:stop] = expand(start, stop)
    return whole
