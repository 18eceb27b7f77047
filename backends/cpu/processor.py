"""What the processor is, and which 16-bit types it has instructions for."""

from __future__ import annotations

import functools
import platform
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

# Plain AVX-512 only emulates bfloat16, and torch's float16 convolutions are fast only with AMX.
_FAST_WITH = {"bfloat16": {"avx512_bf16", "amx_bf16"}, "float16": {"amx_fp16"}}


@functools.cache
def _first_core() -> dict[str, str]:
    try:
        with open("/proc/cpuinfo", encoding="utf-8", errors="replace") as file:
            lines = file.read(16384).partition("\n\n")[0].splitlines()
    except OSError:
        return {}  # Not Linux. Assuming no 16-bit instructions is slower at worst.
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}


def name() -> str:
    return _first_core().get("model name") or platform.machine()


def slow_dtype_names() -> list[str]:
    flags = set(_first_core().get("flags", "").split())
    return [name for name, needed in _FAST_WITH.items() if not flags & needed]


def slow_dtypes() -> frozenset[torch.dtype]:
    import torch

    return frozenset(getattr(torch, name) for name in slow_dtype_names())
