"""What the processor is, and how much of it this process may use."""

from __future__ import annotations

import functools
import os
import platform
from collections.abc import Sequence


@functools.cache
def first_core() -> dict[str, str]:
    try:
        with open("/proc/cpuinfo", encoding="utf-8", errors="replace") as file:
            lines = file.read(16384).partition("\n\n")[0].splitlines()
    except OSError:
        return {}  # Not Linux. Assuming no 16-bit instructions is slower at worst.
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}


def features() -> set[str]:
    """x86 lists them under one name, and Arm under another."""
    return set((first_core().get("flags") or first_core().get("Features", "")).split())


def name() -> str:
    return first_core().get("model name") or platform.processor() or platform.machine()


def usable_cores() -> Sequence[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
