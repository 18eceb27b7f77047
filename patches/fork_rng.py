"""`torch.random.fork_rng(devices=[0])`, which asks the real torch.cuda for its state."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from devshim.patcher import Patcher
from devshim.plugins import Patch
from devshim.state import state


def _adapt(random: ModuleType, patcher: Patcher) -> None:
    import torch

    if not state.target.emulates_cuda or state.target.generator() is not torch.default_generator:
        return
    native = random.fork_rng

    @patcher.replace(random, "fork_rng")
    def fork_rng(devices: Any = None, *args: Any, **kwargs: Any) -> Any:
        # The host's generator, which is always forked, is the device's too.
        return native([] if kwargs.get("device_type") in (None, "cuda") else devices, *args, **kwargs)


PATCH = Patch(after_import={"torch.random": _adapt})
