"""Addresses and storages, by which libraries tell which tensors share memory. DirectML hides both.

The addresses are made up. They are equal where CUDA's would be, and nothing can be read at them.
"""

from __future__ import annotations

import ctypes
import functools
import weakref
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from devshim.core.logging import located
from devshim.core.patcher import Patcher

from . import device
from .tensor_subclasses import HostTensor, OffsetView, span

# No process has memory there, and no buffer is so long.
_FIRST_ADDRESS, _ADDRESSES_APART = 2**62, 2**36
_WORD = ctypes.sizeof(ctypes.c_size_t)
_word_at = ctypes.c_size_t.from_address
_serial_numbers: dict[int, int] = {}


class DeviceStorage(torch.UntypedStorage):
    """It has a size and an address, and no contents."""

    address: int

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return device.current()

    def data_ptr(self) -> int:
        return self.address

    def is_shared(self) -> bool:
        return True  # As on CUDA.

    def share_memory_(self, *args: Any, **kwargs: Any) -> DeviceStorage:
        return self

    def __repr__(self) -> str:
        return f"[torch.storage.UntypedStorage(device={self.device}) of size {self.nbytes()}]"

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(located("the storage of a DirectML tensor cannot be read or changed; use the tensor"))

    __getitem__ = __setitem__ = __reduce__ = clone = copy_ = cpu = fill_ = resize_ = _refuse


_storages: weakref.WeakValueDictionary[tuple[int, int], DeviceStorage] = weakref.WeakValueDictionary()
# torch compares storages by id(), so each lives as long as the tensors that were asked for it.
_kept = WeakIdKeyDictionary()


def install(patcher: Patcher) -> None:
    original_pointer, original_storage = Tensor.data_ptr, Tensor.untyped_storage

    @patcher.replace(Tensor, "data_ptr")
    def data_ptr(self: Tensor) -> int:
        if not device.holds(self) or self.is_sparse:
            return original_pointer(self)
        return _extent(self)[0] + _offset(self) if self.numel() else 0

    @patcher.replace(Tensor, "untyped_storage")
    def untyped_storage(self: Tensor) -> Any:
        if not device.holds(self) or self.is_sparse:
            return original_storage(self)
        address, size = extent = _extent(self)
        # Tensors with nothing in them do not share it.
        storage = _storages.get(extent) if size else None
        if storage is None:
            storage = _storages[extent] = DeviceStorage(size, device="meta")  # type: ignore[no-untyped-call]
            storage.address = address
        _kept[self] = storage
        return storage


def _offset(tensor: Tensor) -> int:
    mirror = tensor.mirror if isinstance(tensor, HostTensor) else None
    return int(tensor.storage_offset()) * tensor.element_size() + (_offset(mirror.original) if mirror else 0)


def _extent(tensor: Tensor) -> tuple[int, int]:
    """The address and the size in bytes of the memory that a tensor looks into."""
    if isinstance(tensor, HostTensor):
        if tensor.mirror is not None:
            return _extent(tensor.mirror.original)
        storage = tensor.host.untyped_storage()
        return _address(storage.data_ptr(), storage.nbytes())
    root = tensor.root if isinstance(tensor, OffsetView) else tensor
    # DirectML keeps no size, so this is as far as any tensor within reach goes.
    known = [other for other in (tensor, root, tensor._base) if other is not None]
    size = max((other.storage_offset() + span(other)) * other.element_size() for other in known)
    return _address(_buffer(root), int(size))


def _address(buffer: int, size: int) -> tuple[int, int]:
    number = _serial_numbers.setdefault(buffer, len(_serial_numbers))
    return (_FIRST_ADDRESS + number * _ADDRESSES_APART if size else 0), size


def _word(address: int, index: int) -> int:
    return _word_at(address + index * _WORD).value


def share_memory(first: Tensor, second: Tensor) -> bool:
    """For tensors of DirectML's own."""
    if (layout := _layout()) is None:
        return (first if first._base is None else first._base) is (second if second._base is None else second._base)
    handle, buffer = layout[0] * _WORD, layout[1] * _WORD
    mine, theirs = _word_at(first._cdata + handle).value, _word_at(second._cdata + handle).value
    return _word_at(mine + buffer).value == _word_at(theirs + buffer).value


def find_buffer(tensor: Tensor) -> int | None:
    """DirectML's pointer to a tensor's buffer. No function gives it, and `detach()` leaves no other trail."""
    return None if (layout := _layout()) is None else _word(_word(tensor._cdata, layout[0]), layout[1])


def _buffer(tensor: Tensor) -> int:
    if (buffer := find_buffer(tensor)) is None:
        raise NotImplementedError(located("this torch-directml hides its storages; move the tensor to the CPU"))
    return buffer


@functools.cache
def _layout() -> tuple[int, int] | None:
    """Where a tensor keeps DirectML's handle, and where that keeps the buffer. It depends on the compiler."""
    first, second = (torch.empty(7, 11, dtype=torch.float32, device=device.current()) for _ in range(2))
    tensors, twin = (first, first.t(), second), first.data
    count_at = next(at for at in range(26) if _word(first._cdata, at) == first.numel())
    # The handle follows torch's own fields. Only a word that behaves like it is followed, since padding may differ too.
    for handle_at in range(count_at, count_at + 5):
        handles = [_word(tensor._cdata, handle_at) for tensor in tensors]
        are_pointers = all(0 < handle < 2**48 and handle % _WORD == 0 for handle in handles)
        if are_pointers and len(set(handles)) == len(handles) and _word(twin._cdata, handle_at) == handles[0]:
            for buffer_at in range(2, 6):
                mine, views, others = (_word(handle, buffer_at) for handle in handles)
                if mine == views != others:
                    return handle_at, buffer_at
    return None
