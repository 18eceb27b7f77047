"""Any DirectX 12 GPU on Windows or WSL2, through torch-directml."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from devshim.core.backend import Backend, Detection

if TYPE_CHECKING:
    from devshim.core.device_interface import DeviceInterface
    from devshim.core.options import Options
    from devshim.core.rules import Rule
    from devshim.hardware.machine import Machine


class DirectMlBackend(Backend):
    name = "directml"
    rank = 30
    is_traceable = False
    makes_host_copies = True
    onnx_providers = ("DmlExecutionProvider",)
    onnx_extra = "directml"
    torch_pinned_by = "torch-directml"

    def detect(self, machine: Machine, options: Options) -> Detection:
        if machine.system not in ("windows", "wsl"):
            return Detection(False, "it needs Windows or WSL2")
        from .detection import detect

        return detect(machine, options)

    def pinned_torch(self, machine: Machine) -> str | None:
        return str(machine.matrix["directml"]["torch"])

    def describe_quantized_kernel(self, machine: Machine) -> str:
        from .shaders import library

        if reason := machine.ask("why no fused shaders", library.why_unavailable, touches_device=True):
            return f"DirectML's operators, since {reason}"
        return "fused shaders if a trial at their first use passes, or else DirectML's operators"

    def rules(self, machine: Machine, details: Mapping[str, Any]) -> Sequence[Rule]:
        from .rules import rules

        return rules(machine.matrix["directml"]["dtypes"])

    def load(self, details: Mapping[str, Any]) -> DeviceInterface:
        from .interface import DirectMlInterface

        return DirectMlInterface(details["index"], details["name"])


BACKEND = DirectMlBackend()
