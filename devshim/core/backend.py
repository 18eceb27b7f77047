"""What a backend declares. Nothing here or in a declaration imports torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import torch

    from devshim.core.device_interface import DeviceInterface
    from devshim.core.options import Options
    from devshim.core.patcher import Patcher
    from devshim.core.rules import Rule
    from devshim.hardware.adapters import Gpu
    from devshim.hardware.machine import Machine

ERROR, WARNING, INFO = "error", "warning", "info"


class Problem(NamedTuple):
    id: str
    severity: str
    message: str
    # One command line.
    fix: str
    # It bears on a run that goes ahead, so `run` and `patch()` log it too.
    shown_at_start: bool = False


class Detection(NamedTuple):
    """What a backend found on this machine."""

    usable: bool
    # If usable, the device's name. If not, the reason.
    summary: str
    # CUDA programs already work here, so nothing is rewritten or patched.
    passthrough: bool = False
    # Variables to set before torch is imported. None removes one.
    environment: Mapping[str, str | None] = {}
    # JSON data for `Backend.prepare` and `Backend.load`, which may run in another process.
    details: Mapping[str, Any] = {}
    gpus: Sequence[Gpu] = ()
    problems: Sequence[Problem] = ()
    # For the report: lists under "dtypes", "quantized" and "quirks".
    facts: Mapping[str, Sequence[str]] = {}
    # It is unusable for a cause that may pass, so a later process, or one with other variables, tries it again.
    is_tentative: bool = False
    # It does not serve torch, but its `prepare` must run all the same, to look after its variables.
    needs_preparing: bool = False


class Capabilities:
    """What the core asks of a backend, in place of its name. The defaults suit a GPU with a device type of its own."""

    # CUDA programs run here as they are, so `scan` finds no fault with them.
    runs_cuda = False
    # False where torch itself calls the device "cuda": `torch.cuda` is then left in place.
    emulates_cuda = True
    # Tensors on the device are CPU tensors, so devshim itself must keep the two memories apart.
    shares_host_memory = False
    # Its `DeviceInterface` has `host_copies`, on which the CPU can run a program's own kernels.
    makes_host_copies = False
    # Dynamo can trace its tensors. Otherwise `torch.compile` traces copies on the host.
    is_traceable = True
    # The onnxruntime providers that can serve its GPU, best first, and devshim's extra that installs onnxruntime.
    onnx_providers: Sequence[str] = ()
    onnx_extra = "onnx"
    # The package that binds it to one release of torch.
    torch_pinned_by: str | None = None

    @property
    def runs_kernels_on_host(self) -> bool:
        return self.shares_host_memory or self.makes_host_copies

    def describe_quantized_kernel(self, machine: Machine) -> str | None:
        """For the report: what runs quantized layers, if its `DeviceInterface` has a `quantized_matmul`."""
        return None


class Backend(Capabilities, ABC):
    """A family of devices. A backend's module has an instance named BACKEND."""

    name: str
    # The usable backend with the lowest rank is chosen.
    rank: int

    @abstractmethod
    def detect(self, machine: Machine, options: Options) -> Detection:
        """Say whether this backend would really work on the machine, which may be only a description."""

    def prepare(self, details: Mapping[str, Any], patcher: Patcher) -> None:
        """Called in each process, before its program starts."""

    def owns(self, device: torch.device) -> bool:
        """Whether a graph on this device is on one of its own, even if another backend is in use or none."""
        return False

    def pinned_torch(self, machine: Machine) -> str | None:
        """The release that `torch_pinned_by` needs."""
        return None

    def rules(self, machine: Machine, details: Mapping[str, Any]) -> Sequence[Rule]:
        """What `scan` says on this backend, before any patch's rule. `details` is empty if the device is absent."""
        return ()

    @abstractmethod
    def load(self, details: Mapping[str, Any]) -> DeviceInterface:
        """Import the implementation. Called once torch is imported."""
