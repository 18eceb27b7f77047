"""Process groups: nccl becomes the collective library that the real device can use."""

from __future__ import annotations

import atexit
import os
import sys
import time
from types import ModuleType

from devshim.core.logging import warn_once
from devshim.core.patcher import Patcher
from devshim.core.plugins import Patch
from devshim.core.rules import CHANGES, Rule
from devshim.core.state import state

from .._common.calls import Arguments, edit_arguments
from . import collectives

_LOCAL_SIZE_VARIABLES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")


def _adapt(dist: ModuleType, patcher: Patcher) -> None:
    def choose_backend(arguments: Arguments) -> None:
        asked = str(arguments.get("backend") or "").lower()
        # Where "cuda" is real, no backend at all means nccl too.
        wants_nccl = "nccl" in asked or "cuda:" in asked or not (asked or state.backend.emulates_cuda)
        if wants_nccl and (reason := state.interface.why_not_nccl(_local_ranks(arguments))):
            if state.interface.collectives == "nccl":
                patcher.set(state.interface, "collectives", "gloo")
                collectives.PATCH.after_import["torch.distributed"](dist, patcher)
            warn_once(f"{reason}, so process groups use {state.interface.collectives}", "nccl")
            arguments["backend"] = "nccl"
        _without_nccl(arguments)

    if dist.is_available():
        edit_arguments(patcher, dist, "init_process_group", choose_backend)
        edit_arguments(patcher, dist, "new_group", _without_nccl)
        edit_arguments(patcher, dist, "barrier", _without_nccl)
    else:
        from .one_rank.install import install

        install(dist, patcher)


def _local_ranks(arguments: Arguments) -> int:
    """How many ranks run on this machine. Every rank must reach the same figure."""
    from urllib.parse import urlsplit

    for name in _LOCAL_SIZE_VARIABLES:
        if os.environ.get(name, "").isdecimal():
            return int(os.environ[name])
    url = urlsplit(arguments.get("init_method") or "env://")
    host = os.environ.get("MASTER_ADDR", "") if url.scheme == "env" else url.hostname or ""
    is_local = url.scheme == "file" or host in ("localhost", "::1") or host.startswith("127.")
    size = arguments.get("world_size") or -1
    return int(size if size > 0 else os.environ.get("WORLD_SIZE") or 1) if is_local else 1


def _without_nccl(arguments: Arguments) -> None:
    from devshim.runtime import placement

    if state.interface.collectives == "nccl":
        if arguments.get("device_id") is not None:
            arguments["device_id"] = placement.device(arguments["device_id"])
        return
    asked = str(arguments.get("backend") or "").lower()
    if "nccl" in asked or "cuda:" in asked:
        warn_once(f"nccl needs NVIDIA GPUs, so process groups use {state.interface.collectives}", "nccl")
        arguments["backend"] = state.interface.collectives
        arguments.pop("pg_options", None)  # They are nccl's own.
        atexit.unregister(_let_gloo_finish)
        atexit.register(_let_gloo_finish)
    arguments.pop("device_ids", None)
    if placement.names_cuda(arguments.get("device_id")) or arguments.get("device_id") == state.interface.device:
        del arguments["device_id"]


def _let_gloo_finish() -> None:
    # Programs written for nccl often just exit. A gloo thread that is still releasing its last
    # tensor then waits for an interpreter that has gone, and aborts the process.
    time.sleep(0.05)


def _adapt_mesh(device_mesh: ModuleType, patcher: Patcher) -> None:
    def on_real_device(arguments: Arguments) -> None:
        from devshim.runtime import placement

        if arguments["device_type"] == "cuda":
            placement.request_cuda()
            arguments["device_type"] = state.interface.device.type

    if sys.modules["torch.distributed"].is_available():
        edit_arguments(patcher, device_mesh, "init_device_mesh", on_real_device)
        edit_arguments(patcher, device_mesh.DeviceMesh, "__init__", on_real_device)
        patcher.set(sys.modules["torch.distributed"], "init_device_mesh", device_mesh.init_device_mesh)


def _adapt_torchrun(run: ModuleType, patcher: Patcher) -> None:
    def count_devices(arguments: Arguments) -> None:
        if arguments["nproc_per_node"] == "gpu":
            arguments["nproc_per_node"] = str(state.interface.count())

    if sys.modules["torch.distributed"].is_available():
        edit_arguments(patcher, run, "determine_local_world_size", count_devices)


PATCH = Patch(
    after_import={
        "torch.distributed": _adapt,
        "torch.distributed.device_mesh": _adapt_mesh,
        "torch.distributed.run": _adapt_torchrun,
    },
    rules=[
        Rule(
            CHANGES,
            "process groups use gloo in place of nccl",
            names="torch.distributed.Backend.NCCL",
            strings="nccl NCCL",
        ),
    ],
)
