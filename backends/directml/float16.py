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


def ready_to_cast(wide: Tensor) -> Tensor:
    """A contiguous float32 tensor, as one that DirectML's cast takes to the nearest float16."""
    if casts_are_exact():
        return wide
    large, rounded = raw.empty(wide.shape), raw.empty(wide.shape)
    with device.inside_kernel:
        raw.clamp(raw.abs(wide, out=rounded), _LEAST, _BEYOND_RANGE, out=large)
        raw.add(wide, raw.mul(large, -_SPLITTER, out=large), out=rounded)
        raw.add(rounded, raw.neg(large, out=large), out=rounded)
        return _overflow_(rounded)


def product_ready_to_cast(product: Tensor) -> Tensor:
    """The same in place, for sums whose last digits mean nothing. It comes within 0.75 of a step, with no bias."""
    if casts_are_exact():
        return product
    with device.inside_kernel:
        return _overflow_(product, 1 + 0.75 * 2**-11)


def _overflow_(wide: Tensor, factor: float = 1) -> Tensor:
    return raw.mul(raw.mul(wide, _HEADROOM * factor, out=wide), 1 / _HEADROOM, out=wide)
