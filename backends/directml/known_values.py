"""The values of small integer tensors that were uploaded or downloaded, such as token ids, labels and positions.

Reading one, to check an index or to slice by it, then needs no wait for the GPU. The device always has the values too.
Whatever has written to an integer tensor must call `forget`: `transfer` and the guards do.
"""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from . import device, storages
from .tensor_subclasses import HostTensor, OffsetView, dml_view, span

# Not int32, which holds packed weights.
DTYPES = frozenset({torch.int64, torch.bool})
# Enough for two positions for each token of a long prompt.
MAX_ELEMENTS = 2**13
_MAX_ENTRIES = 1024


class _Entry(NamedTuple):
    # The first elements of the buffer.
    values: Tensor
    # While this holds the buffer, no other gets its address.
    alias: Tensor
    owner: weakref.ref[Tensor]


# By buffer, oldest first.
_entries: OrderedDict[int, _Entry] = OrderedDict()
_lock = threading.RLock()


def fits(tensor: Tensor) -> bool:
    return tensor.dtype in DTYPES and 0 < tensor.numel() <= MAX_ELEMENTS


def remember(tensor: Tensor, transfer: Callable[[], Tensor], owner: Tensor) -> Tensor:
    """`transfer` uploads or downloads the tensor. Both return the host's side, which has its shape and dtype.

    The values are kept until `owner` and its views are gone.
    """
    # One of DirectML's kernels may go on to overwrite what it has copied.
    if not fits(tensor) or isinstance(tensor, OffsetView) or not tensor.is_contiguous() or device.inside_kernel.depth:
        return transfer()
    with _lock:  # If another thread writes meanwhile, its `forget` must come after this.
        host = transfer()
        if (buffer := _buffer(tensor)) is not None:
            watch = weakref.ref(owner if owner._base is None else owner._base, lambda _: _entries.pop(buffer, None))
            _entries[buffer] = _Entry(host.detach().flatten().clone(), dml_view(tensor, (1,), (1,)), watch)
            if len(_entries) > _MAX_ENTRIES:
                _entries.popitem(last=False)
    return host


def forget(tensor: Tensor) -> None:
    if (buffer := _buffer(tensor)) is not None:
        with _lock:
            _entries.pop(buffer, None)


def look_up(tensor: Tensor) -> Tensor | None:
    """The values on the CPU, in memory that must not be changed, or None."""
    if not (_entries and fits(tensor)) or (entry := _entries.get(_buffer(tensor) or 0)) is None:
        return None
    offset = int(tensor.storage_offset())
    if offset + span(tensor) > len(entry.values) or tensor.is_neg():
        return None
    return entry.values.as_strided(tensor.shape, tensor.stride(), offset)


def _buffer(tensor: Tensor) -> int | None:
    if tensor.dtype not in DTYPES or isinstance(tensor, HostTensor) or not (device.holds(tensor) and tensor.numel()):
        return None
    return storages.find_buffer(tensor.root if isinstance(tensor, OffsetView) else tensor)
