"""Which 16-bit types the processor has instructions for."""

from __future__ import annotations

from typing import TYPE_CHECKING

from devshim.hardware import processor

if TYPE_CHECKING:
    import torch

# Plain AVX-512 only emulates bfloat16, and torch's float16 convolutions are fast only with AMX.
# Arm's "bf16" sums in float32, as a GPU does. Its instructions for float16 sum in float16, so they do not count.
_FAST_WITH = {"bfloat16": {"avx512_bf16", "amx_bf16", "bf16"}, "float16": {"amx_fp16"}}


def slow_dtype_names() -> list[str]:
    return [name for name, needed in _FAST_WITH.items() if not processor.features() & needed]


def slow_dtypes() -> frozenset[torch.dtype]:
    import torch

    return frozenset(getattr(torch, name) for name in slow_dtype_names())
