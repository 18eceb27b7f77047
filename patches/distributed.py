"""Process groups: nccl becomes the collective library that the real device can use."""

from __future__ import annotations

import atexit
import sys
import time
from types import ModuleType

from devshim.notices import say_once
from devshim.patcher import Patcher
from devshim.plugins import Patch
from devshim.state import state

from ._calls import Arguments, edit_arguments


def _adapt(dist: ModuleType, patcher: Patcher) -> None:
    if dist.is_available() and state.target.collectives != "nccl":
        for name in ("init_process_group", "new_group"):
            edit_arguments(patcher, dist, name, _without_nccl)
        edit_arguments(patcher, dist, "barrier", lambda arguments: arguments.pop("device_ids", None))


def _without_nccl(arguments: Arguments) -> None:
    from devshim.runtime import placement

    asked = str(arguments.get("backend") or "").lower()
    if "nccl" in asked or "cuda:" in asked:
        say_once(f"nccl needs NVIDIA GPUs, so process groups use {state.target.collectives}")
        arguments["backend"] = state.target.collectives
        arguments.pop("pg_options", None)  # They are nccl's own.
        atexit.unregister(_let_gloo_finish)
        atexit.register(_let_gloo_finish)
    if placement.names_cuda(arguments.get("device_id")) or arguments.get("device_id") == state.target.device:
        del arguments["device_id"]


def _let_gloo_finish() -> None:
    # Programs written for nccl often just exit. A gloo thread that is still releasing its last
    # tensor then waits for an interpreter that has gone, and aborts the process.
    time.sleep(0.05)


def _adapt_mesh(device_mesh: ModuleType, patcher: Patcher) -> None:
    def on_real_device(arguments: Arguments) -> None:
        if arguments["device_type"] == "cuda":
            arguments["device_type"] = state.target.device.type

    if sys.modules["torch.distributed"].is_available():
        edit_arguments(patcher, device_mesh, "init_device_mesh", on_real_device)
        edit_arguments(patcher, device_mesh.DeviceMesh, "__init__", on_real_device)
        patcher.set(sys.modules["torch.distributed"], "init_device_mesh", device_mesh.init_device_mesh)


def _adapt_torchrun(run: ModuleType, patcher: Patcher) -> None:
    def count_devices(arguments: Arguments) -> None:
        if arguments["nproc_per_node"] == "gpu":
            arguments["nproc_per_node"] = str(state.target.count())

    edit_arguments(patcher, run, "determine_local_world_size", count_devices)


PATCH = Patch(
    after_import={
        "torch.distributed": _adapt,
        "torch.distributed.device_mesh": _adapt_mesh,
        "torch.distributed.run": _adapt_torchrun,
    }
)
