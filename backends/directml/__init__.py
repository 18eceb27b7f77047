"""Any DirectX 12 GPU on Windows or WSL2, through torch-directml."""

from __future__ import annotations

import json
from collections.abc import Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from devshim.backend import Backend, Detection
from devshim.options import Options
from devshim.probe import probe

if TYPE_CHECKING:
    from devshim.target import Target

_PROBE = """
import json, torch_directml
print(json.dumps([torch_directml.device_name(i).rstrip("\\0") for i in range(torch_directml.device_count())]))
"""


class DirectMlBackend(Backend):
    name = "directml"
    rank = 30

    def detect(self, options: Options) -> Detection:
        if find_spec("torch_directml") is None:
            return Detection(False, "torch-directml is not installed")
        verdict = probe(_PROBE, None)
        names = json.loads(verdict.text) if verdict.works else []
        if not names:
            return Detection(False, "DirectML found no GPU")
        index = options.device or 0
        return Detection(True, f"{names[index]} with DirectML", details={"index": index, "name": names[index]})

    def load(self, details: Mapping[str, Any]) -> Target:
        from .target import DirectMlTarget

        return DirectMlTarget(details["index"], details["name"])


BACKEND = DirectMlBackend()
