"""A GPU that torch already drives as "cuda". devshim's job is to notice, and to change nothing."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from devshim.backend import Backend, Detection
from devshim.errors import DevshimError, UsageError
from devshim.options import Options
from devshim.probe import probe
from devshim.torch_build import TorchBuild, installed_torch
from devshim.visibility import hiding_variable

if TYPE_CHECKING:
    from devshim.target import Target

_WINDOWS_DRIVER = os.path.join(os.environ.get("SYSTEMROOT", r"C:\Windows"), "System32", "nvcuda.dll")
# Linux, Jetson, WSL and Windows.
NVIDIA_DRIVER_FILES = (
    "/dev/nvidiactl",
    "/proc/driver/nvidia",
    "/dev/nvmap",
    "/usr/lib/wsl/lib/libcuda.so.1",
    _WINDOWS_DRIVER,
)

# A wheel with no kernels for the card passes is_available(), so only an operator settles it.
_PROBE = """
import torch
try:
    x = torch.ones(8, 8, device="cuda")
    assert (x @ x).sum().item() == 512, "the GPU computed a wrong result"
except RuntimeError as error:
    # Other jobs may have filled the first GPU. That says nothing against the machine.
    if not any(word in str(error) for word in ("out of memory", "ALLOC_FAILED", "busy")):
        raise
print(torch.cuda.get_device_name(0))
"""
_ADVICE = "install a torch build for this GPU and its driver, or leave out --backend"


class CudaBackend(Backend):
    name = "cuda"
    rank = 10

    def detect(self, options: Options) -> Detection:
        build = installed_torch()
        drivers = [path for path in NVIDIA_DRIVER_FILES if os.path.exists(path)]
        # A ROCm build calls its GPU "cuda" too, and one that works must not lose it to the CPU.
        if not drivers and not (build and build.hip):
            return Detection(False, "no NVIDIA GPU was found")
        environment = _selecting(options.device)
        if build is None or (hiding_variable() and (build.cuda or build.hip)):
            # The command may run another environment's torch, or have been told to use no GPU.
            return Detection(True, "this machine's GPUs as they are", native=True, environment=environment)
        if not build.cuda and not build.hip:
            return Detection(False, f"torch {build.version} was built without CUDA for the NVIDIA GPU here", _ADVICE)
        verdict = probe(_PROBE, _circumstances(build, drivers), environment)
        if not verdict.works and options.device is not None:
            raise UsageError(f"GPU {options.device} does not work ({verdict.text}); choose another --device")
        if not verdict.works:
            return Detection(False, f"the GPU failed a test with torch {build.version} ({verdict.text})", _ADVICE)
        return Detection(True, verdict.text, native=True, environment=environment)

    def load(self, details: Mapping[str, Any]) -> Target:
        raise DevshimError("a native CUDA device needs no stand-in")


def _selecting(device: int | None) -> dict[str, str]:
    if device is None:
        return {}
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return {"CUDA_VISIBLE_DEVICES": str(device)}
    visible = [] if hiding_variable() else os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    if device >= len(visible):
        raise UsageError(f"CUDA_VISIBLE_DEVICES leaves {len(visible)} GPUs, so there is no device {device}; unset it")
    return {"CUDA_VISIBLE_DEVICES": visible[device].strip()}


def _circumstances(build: TorchBuild, drivers: list[str]) -> object:
    # A device node is made anew at each boot, so a new card or driver changes its time.
    times = [os.path.getmtime(path) for path in (*drivers[:1], os.path.join(build.folder, "version.py"))]
    settings = sorted(item for item in os.environ.items() if item[0].startswith(("CUDA_", "HIP_", "HSA_", "ROCR_")))
    return [sys.platform, build, times, settings]


BACKEND = CudaBackend()
