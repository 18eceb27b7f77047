"""Saving and loading. DirectML has no storages, so files are written from the CPU and read onto it."""

from __future__ import annotations

import threading
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor

from devshim.core.logging import warn_or_raise
from devshim.core.patcher import Patcher
from devshim.runtime import placement

from . import copied_views, device, saved_views, transfer
from .tensor_subclasses import HostTensor, OffsetView

# In a tensor's metadata, where torch ignores it. The file loads on the CPU without devshim, and here with it.
_WAS_ON_DEVICE = "saved_from_gpu"
# Set on a storage that belongs on the device: for each dtype, the tensor there that holds all of it.
_COPIES = "device_copies"


class _Loading(threading.local):
    has_map_location = False
    # The format of before torch 1.6 fills its storages last, so what was uploaded must be uploaded again.
    unfilled: list[tuple[Tensor, Tensor]] | None = None


_loading = _Loading()


def place_storage(storage: Any) -> Any:
    """Mark a storage, so that the tensors that are built from it go to the device."""
    _attributes(storage).setdefault(_COPIES, {})
    return storage


def _attributes(storage: Any) -> Any:
    return vars(getattr(storage, "_untyped_storage", storage))


def install(patcher: Patcher) -> None:
    _save_from_host(patcher)
    saved_views.install(patcher)
    copied_views.install(patcher)
    _send_copies_to_other_processes(patcher)
    _rebuild_on_device(patcher, "_rebuild_tensor_v2", metadata_at=6)
    _rebuild_on_device(patcher, "_rebuild_tensor_v3", metadata_at=7)
    for name in ("_load", "_legacy_load"):
        _watch_loading(patcher, name)

    # For `map_location=x.device`.
    entry = (18, lambda storage: None, lambda s, where: place_storage(s) if where.startswith(device.TYPE) else None)
    torch.serialization.register_package(*entry)
    patcher.on_undo(lambda: torch.serialization._package_registry.remove(entry))


def _save_from_host(patcher: Patcher) -> None:
    original: Any = Tensor._reduce_ex_internal

    @patcher.replace(Tensor, "_reduce_ex_internal")
    def reduce(self: Tensor, protocol: int) -> Any:
        if not device.holds(self):
            return original(self, protocol)
        host = saved_views.on_host(self).resolve_conj().resolve_neg().requires_grad_(self.requires_grad)
        rebuild, arguments = original(host, protocol)
        return rebuild, arguments if host.is_sparse else (*arguments, {_WAS_ON_DEVICE: True})


def _rebuild_on_device(patcher: Patcher, name: str, metadata_at: int) -> None:
    original = getattr(torch._utils, name)

    def rebuild(storage: Any, *arguments: Any) -> Any:
        host = original(storage, *arguments)
        metadata = arguments[metadata_at - 1] if len(arguments) >= metadata_at else None
        if metadata and _WAS_ON_DEVICE in metadata and not _loading.has_map_location and placement.cuda_visible():
            placement.request_cuda()
            place_storage(storage)
        copies = _attributes(storage).get(_COPIES)
        return host if copies is None else _view_on_device(host, copies)

    patcher.replace(torch._utils, name)(rebuild)
    # `weights_only=True` remembers the functions that it allows.
    allowed = torch._weights_only_unpickler._get_allowed_globals
    allowed.cache_clear()
    patcher.on_undo(allowed.cache_clear)


def _view_on_device(host: Tensor, copies: dict[torch.dtype, Tensor]) -> Tensor:
    if host.dtype not in copies:
        whole = torch.empty(0, dtype=host.dtype, device=device.CPU).set_(host.untyped_storage())
        # Tensor.to, since a HostTensor must not keep the storage that keeps it.
        copies[host.dtype] = whole.to(device.current())
        if _loading.unfilled is not None:
            _loading.unfilled.append((copies[host.dtype], whole))
    view = copies[host.dtype].as_strided(host.shape, host.stride(), host.storage_offset())
    view = view.conj() if host.is_conj() else view
    return (view._neg_view() if host.is_neg() else view).detach().requires_grad_(host.requires_grad)


def _watch_loading(patcher: Patcher, name: str) -> None:
    original = getattr(torch.serialization, name)

    @patcher.replace(torch.serialization, name)
    def load(file: Any, map_location: Any, *args: Any, **kwargs: Any) -> Any:
        outer = _loading.has_map_location, _loading.unfilled
        _loading.has_map_location = map_location is not None and not isinstance(map_location, dict)
        _loading.unfilled = [] if name == "_legacy_load" else None
        try:
            loaded = original(file, map_location, *args, **kwargs)
            for copy, whole in _loading.unfilled or ():
                transfer.copy_(copy.data, whole)
            return loaded
        finally:
            _loading.has_map_location, _loading.unfilled = outer


def _send_copies_to_other_processes(patcher: Patcher) -> None:
    reducers = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
    original, before = reducers[Tensor], dict(reducers)

    def reduce(tensor: Tensor) -> Any:
        if not device.holds(tensor):
            return original(tensor)
        warn_or_raise("DirectML cannot share a tensor between processes, so the other process gets a copy")
        return tensor.__reduce_ex__(2)

    for kind in (Tensor, torch.nn.Parameter, HostTensor, OffsetView):
        ForkingPickler.register(kind, reduce)
    patcher.on_undo(lambda: reducers.update(before))
