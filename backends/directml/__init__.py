"""Any DirectX 12 GPU on Windows or WSL2, through torch-directml."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from devshim.backend import Backend, Detection

if TYPE_CHECKING:
    from devshim.hardware.machine import Machine
    from devshim.options import Options
    from devshim.target import Target


class DirectMlBackend(Backend):
    name = "directml"
    rank = 30

    def detect(self, machine: Machine, options: Options) -> Detection:
        if machine.system not in ("windows", "wsl"):
            return Detection(False, "it needs Windows or WSL2")
        from .detection import detect

        return detect(machine, options)

    def load(self, details: Mapping[str, Any]) -> Target:
        from .target import DirectMlTarget

        return DirectMlTarget(details["index"], details["name"])


BACKEND = DirectMlBackend()
