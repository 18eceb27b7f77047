"""TorchScript archives, whose C++ reader and writer need storages."""

from __future__ import annotations

import copy
import os
import zipfile
from typing import Any

import torch

from devshim.patcher import Patcher
from devshim.runtime import placement

from . import device


def install(patcher: Patcher) -> None:
    native_load: Any = torch.jit.load

    @patcher.replace(torch.jit, "load")
    def load(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        if map_location is None:
            to_device = placement.cuda_visible() and _was_saved_on_a_gpu(f)
        else:
            to_device = torch.device(map_location).type == device.TYPE
        module = native_load(f, "cpu" if to_device else map_location, *args, **kwargs)
        return module.cuda() if to_device else module

    for kind in (torch.jit.ScriptModule, torch.jit._script.RecursiveScriptModule):
        for name in ("save", "save_to_buffer"):
            _save_from_host(patcher, kind, name)


def _was_saved_on_a_gpu(file: Any) -> bool:
    position = None if isinstance(file, str | os.PathLike) else file.tell()
    try:
        if not zipfile.is_zipfile(file):
            return False  # torch says what is wrong with it.
        with zipfile.ZipFile(file) as archive:
            return any(b"cuda:" in archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl"))
    finally:
        if position is not None:
            file.seek(position)


def _save_from_host(patcher: Patcher, kind: type, name: str) -> None:
    native = getattr(kind, name)

    @patcher.replace(kind, name)
    def save(self: Any, *args: Any, **kwargs: Any) -> Any:
        on_device = any(map(device.holds, self.state_dict().values()))
        return native(copy.deepcopy(self).cpu() if on_device else self, *args, **kwargs)
