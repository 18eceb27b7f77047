"""Matrix products and convolutions of float16 tensors, on a driver whose own are not exact."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from devshim.runtime.fallback.calls import Call
from devshim.runtime.fallback.repairs import Repair

from .. import float16
from ..device import without_autocast
from ..shaders import matmul
from .matmul import scaled_sum
from .widening import in_float32

# Elements of a weight that are widened at once, into 128 MiB. A language model's last layer would take gigabytes.
_TILE = 2**25


def _is_inexact(call: Call) -> bool:
    return call.inputs[0].dtype is torch.float16 and not float16.products_are_exact()


def _matrix_product(call: Call) -> Any:
    *bias, left, right = call.inputs
    is_plain_sum = not bias or call.alpha == call.beta == 1
    if is_plain_sum and matmul.takes_dense(left, right, *bias):
        return matmul.multiply_dense(left, right, *bias)
    if right.numel() <= _TILE:
        return in_float32(call)
    with without_autocast():
        product = _in_tiles(left.float(), right)
    return (scaled_sum(call, product) if bias else product).half()


def _in_tiles(left: Tensor, right: Tensor) -> Tensor:
    """Each tile is in one piece in memory, since DirectML copies all that lies between a view's ends."""
    if right.stride(0) < right.stride(1):
        return torch.cat([left @ tile.float() for tile in right.split(max(1, _TILE // len(right)), 1)], 1)
    step = max(1, _TILE // right.size(1))
    pairs = zip(left.split(step, 1), right.split(step), strict=True)
    return functools.reduce(Tensor.add_, (torch.mm(columns, tile.float()) for columns, tile in pairs))


_FAULT = "float16 terms and sums are rounded toward zero, and an overflow gives the largest number"

REPAIRS = [
    Repair("mm addmm", _FAULT, _is_inexact, _matrix_product),
    Repair("bmm baddbmm convolution_overrideable convolution_backward_overrideable", _FAULT, _is_inexact, in_float32),
]
