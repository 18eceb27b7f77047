"""Rounds float32 to float16 in one operator, by csrc/rounding.hlsl. A driver whose cast truncates would need nine."""

from __future__ import annotations

from torch import Tensor

from ..tensor_subclasses import OffsetView
from . import launch

THREADS = 256
# Set once a quantized layer has had the shaders tried. Those for float16 alone are not worth a trial's time.
is_enabled = False


def takes(target: Tensor) -> bool:
    """The shader has 32-bit addresses."""
    return is_enabled and not isinstance(target, OffsetView) and target.is_contiguous() and target.numel() < 2**30


def groups_for(count: int) -> int:
    return min(-(-count // (2 * THREADS)), launch.MAX_GROUPS)


def round_into(target: Tensor, wide: Tensor) -> Tensor:
    """`wide` is contiguous, and of DirectML's own."""
    count = target.numel()
    groups = groups_for(count)
    launch.load("rounding", THREADS=THREADS)((groups, 1), target, [wide], (count, groups))
    return target
