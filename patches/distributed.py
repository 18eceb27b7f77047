"""Process groups: nccl becomes the collective library that the real device can use."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from devshim.notices import say_once
from devshim.patcher import Patcher
from devshim.plugins import Patch
from devshim.state import state


def _adapt(dist: ModuleType, patcher: Patcher) -> None:
    if dist.is_available() and state.target.collectives != "nccl":
        for name in ("init_process_group", "new_group"):
            _edit_arguments(dist, name, _without_nccl, patcher)
        _edit_arguments(dist, "barrier", lambda arguments: arguments.pop("device_ids", None), patcher)


def _edit_arguments(owner: Any, name: str, edit: Callable[[dict[str, Any]], object], patcher: Patcher) -> None:
    native = getattr(owner, name)
    signature = functools.cache(lambda: inspect.signature(native))

    @patcher.replace(owner, name)
    def edited(*args: Any, **kwargs: Any) -> Any:
        call = signature().bind(*args, **kwargs)
        edit(call.arguments)
        return native(*call.args, **call.kwargs)

    # torch's own helpers, such as new_subgroups, call it in the module that defines it.
    home = sys.modules[native.__module__]
    if home is not owner and vars(home).get(name) is native:
        patcher.set(home, name, edited)


def _without_nccl(arguments: dict[str, Any]) -> None:
    from devshim.runtime import placement

    asked = str(arguments.get("backend") or "").lower()
    if "nccl" in asked or "cuda:" in asked:
        say_once(f"nccl needs NVIDIA GPUs, so process groups use {state.target.collectives}")
        arguments["backend"] = state.target.collectives
        arguments.pop("pg_options", None)  # They are nccl's own.
    if placement.names_cuda(arguments.get("device_id")) or arguments.get("device_id") == state.target.device:
        del arguments["device_id"]


def _adapt_mesh(device_mesh: ModuleType, patcher: Patcher) -> None:
    def on_real_device(arguments: dict[str, Any]) -> None:
        if arguments["device_type"] == "cuda":
            arguments["device_type"] = state.target.device.type

    if sys.modules["torch.distributed"].is_available():
        _edit_arguments(device_mesh, "init_device_mesh", on_real_device, patcher)
        _edit_arguments(device_mesh.DeviceMesh, "__init__", on_real_device, patcher)
        patcher.set(sys.modules["torch.distributed"], "init_device_mesh", device_mesh.init_device_mesh)


def _adapt_torchrun(run: ModuleType, patcher: Patcher) -> None:
    def count_devices(arguments: dict[str, Any]) -> None:
        if arguments["nproc_per_node"] == "gpu":
            arguments["nproc_per_node"] = str(state.target.count())

    _edit_arguments(run, "determine_local_world_size", count_devices, patcher)


PATCH = Patch(
    after_import={
        "torch.distributed": _adapt,
        "torch.distributed.device_mesh": _adapt_mesh,
        "torch.distributed.run": _adapt_torchrun,
    }
)
