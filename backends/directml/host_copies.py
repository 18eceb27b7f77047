"""Copies in host memory of a kernel's tensors, for a program's own kernels, which take addresses."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor

from . import device, transfer
from .tensor_subclasses import HostTensor, OffsetView, dml_view


@contextlib.contextmanager
def host_copies(tensors: Sequence[Tensor], written: Collection[int]) -> Iterator[list[Tensor]]:
    """Each storage is copied whole and once, so that tensors which overlap on the device do so on the host."""
    with torch.no_grad():
        places = [_place(tensor) for tensor in tensors]
        storages: dict[int, Tensor] = {}
        for key, storage, _ in places:
            if key not in storages or storage.nbytes > storages[key].nbytes:
                storages[key] = storage
        copies = {key: transfer.download(storage) for key, storage in storages.items()}
        yield [_view(copies[key], offset, tensor) for tensor, (key, _, offset) in zip(tensors, places, strict=True)]
        for key in {places[position][0] for position in written}:
            transfer.write_back(storages[key], copies[key])


def _place(tensor: Tensor) -> tuple[int, Tensor, int]:
    """What tells its storage from others, a tensor over that storage, and its own offset in that, in bytes."""
    offset = int(tensor.storage_offset()) * tensor.element_size()
    if not device.holds(tensor) or not tensor.numel():
        return id(tensor), tensor, offset if device.is_cpu(tensor) else 0
    if isinstance(tensor, HostTensor):
        if tensor.mirror is None or not tensor.mirror.original.is_contiguous():
            return tensor.host.untyped_storage().data_ptr(), tensor, offset
        key, storage, start = _place(tensor.mirror.original)
        return key, storage, start + offset
    whole, root = tensor.untyped_storage(), tensor.root if isinstance(tensor, OffsetView) else tensor
    return whole.data_ptr(), dml_view(root, [whole.nbytes() // tensor.element_size()], [1]), offset


def _view(copy: Tensor, offset: int, like: Tensor) -> Tensor:
    view = torch.empty(0, dtype=like.dtype, device=device.CPU)
    return view.set_(copy.untyped_storage(), offset // like.element_size(), like.shape, like.stride())  # type: ignore[call-overload, no-any-return]
