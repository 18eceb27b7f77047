"""Copies in host memory of a kernel's tensors, for a program's own kernels, which take addresses."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import device, transfer
from .tensor_subclasses import HostTensor, OffsetView, dml_view


class _Place(NamedTuple):
    # Tells its storage from others.
    address: int
    # A tensor whose download holds the storage.
    storage: Tensor
    offset_in_bytes: int


@contextlib.contextmanager
def host_copies(tensors: Sequence[Tensor], written: Collection[int]) -> Iterator[list[Tensor]]:
    """Each storage is copied whole and once, so that tensors which overlap on the device do so on the host."""
    with torch.no_grad():
        places = {at: _place(tensor) for at, tensor in enumerate(tensors) if device.holds(tensor) and tensor.numel()}
        storages = {
            place.address: place.storage for place in sorted(places.values(), key=lambda each: each.storage.nbytes)
        }
        copies = {address: transfer.download(storage) for address, storage in storages.items()}
        lent = [tensor if tensor.numel() else torch.empty_like(tensor, device=device.CPU) for tensor in tensors]
        for at, place in places.items():
            lent[at] = _view(copies[place.address], place.offset_in_bytes, tensors[at])
        yield lent
        for address in {places[at].address for at in written if at in places}:
            transfer.write_back(storages[address], copies[address])


def _place(tensor: Tensor) -> _Place:
    offset = int(tensor.storage_offset()) * tensor.element_size()
    if isinstance(tensor, HostTensor):
        if tensor.mirror is None or not tensor.mirror.original.is_contiguous():
            return _Place(tensor.host.untyped_storage().data_ptr(), tensor, offset)
        address, storage, start = _place(tensor.mirror.original)
        return _Place(address, storage, start + offset)
    whole, root = tensor.untyped_storage(), tensor.root if isinstance(tensor, OffsetView) else tensor
    return _Place(whole.data_ptr(), dml_view(root, [whole.nbytes() // tensor.element_size()], [1]), offset)


def _view(copy: Tensor, offset: int, like: Tensor) -> Tensor:
    view = torch.empty(0, dtype=like.dtype, device=device.CPU)
    return view.set_(copy.untyped_storage(), offset // like.element_size(), like.shape, like.stride())
