"""The CPU: always there, and the last choice."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from devshim.backend import Backend, Detection
from devshim.options import Options

if TYPE_CHECKING:
    from devshim.target import Target


class CpuBackend(Backend):
    name = "cpu"
    rank = 100

    def detect(self, options: Options) -> Detection:
        if options.device:
            return Detection(False, f"it has no device {options.device}", "leave out --device, or give 0")
        return Detection(True, "the CPU")

    def load(self, details: Mapping[str, Any]) -> Target:
        from .target import CpuTarget

        return CpuTarget()


BACKEND = CpuBackend()
