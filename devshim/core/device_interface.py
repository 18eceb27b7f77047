"""What a backend implements: the real device behind the program's "cuda"."""

from __future__ import annotations

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from devshim.core.patcher import Patcher
from devshim.errors import NeedsCudaError


class MemoryUse(NamedTuple):
    """Bytes, as `torch.cuda.memory_allocated` and its kin report them."""

    allocated: int
    peak_allocated: int
    reserved: int
    peak_reserved: int


class DeviceInterface(ABC):
    name: str
    # What "cuda:0" stands for.
    device: torch.device
    # What `get_device_capability()` reports. Programs take 8.0 to mean that bfloat16 works.
    capability = (8, 0)
    supports_bfloat16 = True
    # What `torch.version.cuda` reads in a build without it. Programs split and compare it.
    cuda_version = "12.4"
    # The backend that process groups get in place of nccl.
    collectives = "gloo"
    # `on_first_dtype_use` hears of these when the program first puts one on the device.
    watched_dtypes: frozenset[torch.dtype] = frozenset()

    def count(self) -> int:
        """How many devices the program sees."""
        return 1

    def device_at(self, index: int | None) -> torch.device:
        """The real device for "cuda" (None) or for "cuda:index", with an index below `count()`."""
        return self.device

    def why_not_nccl(self, local_ranks: int) -> str | None:
        """None if nccl can serve this many ranks on this machine."""
        return "nccl needs NVIDIA GPUs"

    def install(self, patcher: Patcher) -> None:  # noqa: B027
        """Make the changes to torch that only this device needs."""

    def adapt_extensions(self, cpp_extension: ModuleType, patcher: Patcher) -> str | None:
        """Where "cuda" is real, have torch's module build CUDA sources for it. Gives the reason if it cannot."""
        return None

    def proxy_overrides(self) -> Mapping[str, Any]:
        """Names such as "torch.cuda.is_bf16_supported", with what the program should see there."""
        return {}

    def on_first_dtype_use(self, dtype: torch.dtype) -> None:  # noqa: B027
        """Prepare for one of `watched_dtypes`."""

    def autocast_dtype(self, requested: torch.dtype) -> torch.dtype | None:
        """The type that autocast computes in on this device, or None if it has no autocast."""
        return None

    def quantized_matmul(self, x: Tensor, weight: Any, transposed: bool) -> Tensor | None:
        """The product of a matrix with a `PackedWeight`, or None if the device has no way of its own for that one."""
        return None

    def host_copies(
        self, tensors: Sequence[Tensor], written: Collection[int]
    ) -> contextlib.AbstractContextManager[list[Tensor]]:
        """Lends CPU tensors with the same strides and overlaps. Those at the `written` positions are copied back."""
        raise NeedsCudaError(f"{self.name} cannot lend its tensors to a kernel on the CPU")

    def may_have_widened(self, tensor: Tensor) -> bool:
        """Whether the program may have asked for a narrower dtype than the tensor has, and so expect other bits."""
        return False

    def place_storage(self, storage: Any, device: torch.device) -> Any:
        """What `torch.load` builds tensors from, for a storage that it has read and that belongs on the device."""
        return storage.to(device=device)

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for the device's queued work."""

    @functools.cached_property
    def generator(self) -> torch.Generator:
        """The generator that random operators on an emulated device draw from."""
        return torch.Generator()

    def release_pages(self, tensor: Tensor) -> None:  # noqa: B027
        """Give back the memory behind a mapped weight that has been copied to the device, if that loses nothing."""

    @abstractmethod
    def free_and_total_memory(self) -> tuple[int, int]: ...

    def memory_use(self) -> MemoryUse:
        raise NeedsCudaError(f"{self.name} does not report how much of its memory is in use")

    def reset_peak_memory(self) -> None:  # noqa: B027
        """Start the peaks of `memory_use` again from the present figures."""

    # The rest is how `runtime.fallback` reaches a device of its own. The defaults suit one whose copies are sound.

    # Surrounds each call that a repair makes of the device's own kernel.
    kernel_scope: contextlib.AbstractContextManager[None] = contextlib.nullcontext()

    @functools.cached_property
    def dispatch_key(self) -> Any:
        return getattr(torch._C.DispatchKey, torch._C._dispatch_key_for_device(self.device.type))

    def holds(self, tensor: Tensor) -> bool:
        return not tensor.is_cpu and tensor.device.type == self.device.type

    def kernel_operand(self, tensor: Tensor) -> Tensor:
        """The tensor in a form that the device's own kernels take."""
        return tensor

    def stored_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def download(self, tensor: Tensor, values: bool = True) -> Tensor:
        """A tensor on the host to compute with. An `out=` argument needs no `values`."""
        return tensor.cpu() if values or not self.holds(tensor) else torch.empty_like(tensor, device="cpu")

    def upload(self, host: Tensor) -> Tensor:
        return host.to(self.device)

    def store(self, out: Tensor, value: Tensor) -> Tensor:
        """Put a result in an argument that an operator writes."""
        return out if out is value else (out if out.shape == value.shape else out.resize_(value.shape)).copy_(value)

    def write_back(self, tensor: Tensor, host: Tensor) -> None:
        """Make a tensor show what the CPU wrote to `host`, which came from `download`."""
        self.store(tensor, host)
