"""Rounding to float16. Direct3D lets a driver round toward zero, and turn an overflow into the largest number."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from . import device, raw

# A float32 has 13 more digits, which a sum with a number this many times larger pushes out. 2**13 would do for
# positive numbers, but a negative one just above -2 would carry the sum into the next power of two.
_SPLITTER = 2**13 - 1
# Beside 0.75, a float32 has steps of 2**-24, as float16's subnormal numbers do.
_LEAST = 0.75 / _SPLITTER
_BEYOND_RANGE = 2.0**17
# Times this, a float32 overflows just where a float16 does.
_HEADROOM = 2.0**112


@functools.cache
def casts_are_exact() -> bool:
    """Whether this driver's own cast rounds to the nearest, ties to even, and overflows to infinity."""
    values = [1 - 2**-20, 1 + 2**-11, 1 + 3 * 2**-11, 0.75 * 2**-24, 2**-25, 2.75 * 2**-24, 65519, 65520, 1e30]
    host = torch.tensor([*values, *(-value for value in values), math.inf], dtype=torch.float32, device=device.CPU)
    with device.inside_kernel:
        narrow = raw.cast(raw.copy(host, raw.empty(host.shape)), torch.float16)
        return torch.equal(raw.copy(narrow, torch.empty_like(host, dtype=torch.float16)), host.half())


@functools.cache
def arithmetic_is_exact() -> bool:
    """The same for its float16 sums, products and quotients."""
    left = torch.linspace(-65000, 65000, 64, dtype=torch.float32, device=device.CPU).half()
    right = torch.logspace(-1, 4.5, 64, dtype=torch.float32, device=device.CPU).half()
    with device.inside_kernel:
        operands = [raw.copy(host, raw.empty(host.shape, torch.float16)) for host in (left, right)]
        for name in ("add", "mul", "div"):
            result = raw.kernel(getattr(device.aten, name).out)(*operands, out=raw.empty(left.shape, torch.float16))
            if not torch.equal(raw.copy(result, torch.empty_like(left)), getattr(torch, name)(left, right)):
                return False
    return True


@functools.cache
def products_are_exact() -> bool:
    """The same for its matrix products and convolutions, whose terms and sums must also be float32."""
    # Whole numbers, which float32 sums exactly in any order. The sums of some rows overflow, and some terms do.
    numbers = torch.arange(16 * 256, device=device.CPU).view(16, 256)
    left, right = (numbers * 37 % (numbers[:, :1] // 128 + 7)).half(), (numbers * 101 % 61).half()
    left[-1, :2], right[-1, :2] = 300, right.new_tensor([300, -300])
    exact = (left.double() @ right.double().T).half()
    with device.inside_kernel:
        x, weight = (raw.copy(host, raw.empty(host.shape, torch.float16)) for host in (left, right))
        found = (product(x, weight).view(-1, 16) for product in (_by_matrix, _by_row, _by_batch, _by_convolution))
        return all(
            torch.equal(raw.copy(rows, torch.empty_like(exact[: len(rows)])), exact[: len(rows)]) for rows in found
        )


def _by_matrix(x: Tensor, weight: Tensor) -> Tensor:
    return raw.mm(x, weight.T, out=raw.empty((len(x), len(weight)), x.dtype))


def _by_row(x: Tensor, weight: Tensor) -> Tensor:
    return _by_matrix(x[:1], weight)


def _by_batch(x: Tensor, weight: Tensor) -> Tensor:
    return raw.bmm(x[None], weight.T[None], out=raw.empty((1, len(x), len(weight)), x.dtype))


def _by_convolution(x: Tensor, weight: Tensor) -> Tensor:
    images, filters = (tensor.view(len(tensor), -1, 2, 2) for tensor in (x, weight))
    return raw.convolution(images, filters, None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1)


def ready_to_cast(wide: Tensor) -> Tensor:
    """A contiguous float32 tensor, as one that DirectML's cast takes to the nearest float16."""
    if casts_are_exact():
        return wide
    large, rounded = raw.empty(wide.shape), raw.empty(wide.shape)
    with device.inside_kernel:
        raw.clamp(raw.abs(wide, out=rounded), _LEAST, _BEYOND_RANGE, out=large)
        raw.add(wide, raw.mul(large, -_SPLITTER, out=large), out=rounded)
        raw.add(rounded, raw.neg(large, out=large), out=rounded)
        return raw.mul(raw.mul(rounded, _HEADROOM, out=rounded), 1 / _HEADROOM, out=rounded)
