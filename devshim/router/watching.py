"""Notices any write to a weight, so that an engine's frozen copy is never stale.

A version counter misses `.data`, NumPy and fused optimizers. Two other marks miss none of them, cost
no copy, and move no memory, so every alias of a weight stays one:

- Memory that torch owns is marked copy-on-write. Any write takes the mark off.
- Memory that is mapped from a file, as `from_pretrained` leaves it, stops being the file's at a write,
  and Linux shows that for each page.
"""

from __future__ import annotations

import bisect
import mmap
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

# A page's top byte: it is in memory or swapped out (0xC0), and it is not the file's (0x20).
_IS_WRITTEN = bytes(bool(byte & 0xC0 and not byte & 0x20) for byte in range(256))
_watches: weakref.WeakSet[Watch] = weakref.WeakSet()
_is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]


class Watch:
    """Over those of the weights whose writes can be seen. They are given by their places among the inputs."""

    def __init__(self, weights: Mapping[int, Tensor]) -> None:
        self.weights: dict[int, Tensor] = {}
        self._marked: list[Tensor] = []
        self._mapped: list[Tensor] = []
        self._stale = False
        # A mark that is put back would hide a write from an older watch, so those look first.
        for other in list(_watches):
            other._stale = other._stale or not all(map(_is_marked, other._marked))
        mappings, spans = _private_file_mappings(), []
        for at, weight in weights.items():
            alias = weight.detach()
            if _mark(alias):
                self._marked.append(alias)
            elif span := _clean_pages(alias, mappings):
                spans.append(span)
                self._mapped.append(alias)
            else:
                continue
            self.weights[at] = alias
        self._spans = _joined(spans)
        # `share_memory_()` gives a storage other memory in place.
        self._addresses = list(map(Tensor.data_ptr, self._mapped))
        self._aliases = list(self.weights.items())
        _watches.add(self)

    def holds(self, inputs: Sequence[Any]) -> bool:
        """Whether these inputs are the watched weights, and nothing has written to them."""
        for at, alias in self._aliases:
            if not alias.is_set_to(inputs[at]):
                return False
        if self._stale or not all(map(_is_marked, self._marked)):
            return False
        return not self._mapped or (
            list(map(Tensor.data_ptr, self._mapped)) == self._addresses and not _written(self._spans)
        )


def _mark(tensor: Tensor) -> bool:
    # A GPU's captured graphs write unseen. A storage that NumPy shares, or that is not torch's, cannot be resized.
    storage = tensor.untyped_storage() if tensor.is_cpu and tensor.numel() else None
    if storage is None or not storage.resizable() or storage.is_shared():
        return False
    try:
        # The clone goes at once. The first write then keeps the memory, as nothing shares it.
        torch._lazy_clone(tensor)
    except RuntimeError:
        return False  # It has an allocator of its own, as pinned memory does.
    return bool(_is_marked(tensor))


def _private_file_mappings() -> list[tuple[int, int]]:
    try:
        with open("/proc/self/maps", encoding="utf-8", errors="replace") as file:
            rows = [line.split() for line in file]
    except OSError:
        return []  # Not Linux.
    ranges = (row[0].split("-") for row in rows if row[1].endswith("p") and row[4] != "0")
    return [(int(start, 16), int(end, 16)) for start, end in ranges]


def _clean_pages(tensor: Tensor, mappings: list[tuple[int, int]]) -> tuple[int, int] | None:
    if not tensor.is_cpu or not tensor.numel() or tensor.untyped_storage().resizable():
        return None
    start = tensor.data_ptr()
    last_element = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    end = start + (last_element + 1) * tensor.element_size()
    at = bisect.bisect(mappings, (start, float("inf"))) - 1
    if at < 0 or end > mappings[at][1]:
        return None
    span = start // mmap.PAGESIZE, -(-end // mmap.PAGESIZE)
    # A page that has just been read must show as the file's. Some sandboxes show nothing at all.
    tensor[(0,) * tensor.dim()].item()
    flags = _page_flags([span])
    return span if flags and flags[0] & 0x20 and not _written([span]) else None


def _joined(spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    joined: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        else:
            joined.append((start, end))
    return joined


def _written(spans: list[tuple[int, int]]) -> bool:
    flags = _page_flags(spans)
    return not flags or 1 in flags.translate(_IS_WRITTEN)


def _page_flags(spans: list[tuple[int, int]]) -> bytes:
    """Empty if they cannot be read. The file is opened each time, as a forked child has its own."""
    flags = []
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as file:
            for start, end in spans:
                file.seek(start * 8)
                flags.append(file.read((end - start) * 8)[7::8])
    except OSError:
        return b""
    return b"".join(flags)
