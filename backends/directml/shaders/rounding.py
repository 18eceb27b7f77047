"""Rounds float32 to float16 in one operator, by csrc/rounding.hlsl. A driver whose cast truncates would need nine."""

from __future__ import annotations

from torch import Tensor

from ..tensor_subclasses import OffsetView
from . import launch

_THREADS = 256
# Set once a quantized layer has had the shaders tried. This one alone is not worth the time that a trial takes.
is_enabled = False


def takes(target: Tensor) -> bool:
    """The shader has 32-bit addresses."""
    return is_enabled and not isinstance(target, OffsetView) and target.is_contiguous() and target.numel() < 2**30


def round_into(target: Tensor, wide: Tensor) -> Tensor:
    """`wide` is contiguous, and of DirectML's own."""
    count = target.numel()
    groups = min(-(-count // (2 * _THREADS)), launch.MAX_GROUPS)
    launch.load("rounding", THREADS=_THREADS)((groups, 1), target, [wide], (count, groups))
    return target
