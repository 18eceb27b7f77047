"""Tensors that share memory share it in a checkpoint too, as tied weights and the views of a flat buffer do.

DirectML keeps no size for a buffer, and a file needs that with the first tensor. So a dry run finds them all.
"""

from __future__ import annotations

import threading
import types
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from devshim.core.patcher import Patcher

from . import device, storages, transfer
from .tensor_subclasses import HostTensor, OffsetView, span, storage_up_to


class _Saving(threading.local):
    # By buffer, the values of those that several tensors look into.
    shared: dict[int, Tensor] | None = None


_saving = _Saving()


def install(patcher: Patcher) -> None:
    for name in ("_save", "_legacy_save"):
        _watch_saving(patcher, name)


def on_host(tensor: Tensor) -> Tensor:
    """What is saved for a tensor on the device."""
    if isinstance(tensor, HostTensor) and tensor.mirror is None and _saving.shared is not None:
        return tensor.host.detach()
    whole = _saving.shared.get(buffer_of(tensor) or 0) if _saving.shared else None
    if whole is None or _end(tensor) > len(whole):
        return tensor.detach().cpu()
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _watch_saving(patcher: Patcher, name: str) -> None:
    original = getattr(torch.serialization, name)

    @patcher.replace(torch.serialization, name)
    def save(value: Any, file: Any, pickle_module: Any, pickle_protocol: int, *args: Any, **kwargs: Any) -> Any:
        outer, _saving.shared = _saving.shared, _shared_buffers(value, pickle_module, pickle_protocol)
        try:
            return original(value, file, pickle_module, pickle_protocol, *args, **kwargs)
        finally:
            _saving.shared = outer


def _shared_buffers(value: Any, pickle_module: Any, protocol: int) -> dict[int, Tensor]:
    found: dict[int, dict[int, Tensor]] = defaultdict(dict)

    class Finder(pickle_module.Pickler):  # type: ignore[misc]
        def persistent_id(self, item: Any) -> str | None:
            if isinstance(item, Tensor) and (buffer := buffer_of(item)) is not None:
                found[buffer][id(item)] = item
            return "skipped" if isinstance(item, Tensor) or torch.is_storage(item) else None

    Finder(types.SimpleNamespace(write=lambda data: None), protocol=protocol).dump(value)
    longest = {buffer: max(views.values(), key=_end) for buffer, views in found.items() if len(views) > 1}
    return {buffer: transfer.download(storage_up_to(view.detach())) for buffer, view in longest.items()}


def _end(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) + span(tensor)


def buffer_of(tensor: Tensor) -> int | None:
    is_own = type(tensor) in (Tensor, torch.nn.Parameter, OffsetView) and device.holds(tensor)
    if not (is_own and tensor.numel()) or tensor.is_neg():
        return None
    return storages.find_buffer(tensor.root if isinstance(tensor, OffsetView) else tensor)
