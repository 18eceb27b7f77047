"""Indexing by tensors, as work on the rows of a matrix.

DirectML's own kernels download the whole tensor. Here the CPU checks and arranges only the
indices, and the values stay on the device.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from devshim.runtime.fallback.calls import Call
from devshim.runtime.fallback.repairs import Repair

from .. import raw, transfer
from ..device import CPU, aten
from ..tensor_subclasses import HostTensor, dml_tensor
from .helpers import MISSING, from_front, numbers

_ON_CPU = "its kernel works on the CPU"
_INDICES = (torch.int32, torch.int64)
# For an embedding's indices, their version and their copy on the CPU. That saves the backward pass a wait.
_looked_up = WeakIdKeyDictionary()


class _Rows:
    """The rows that `tensor[indices]` picks, once the indexed dimensions have been moved to the front and merged."""

    def __init__(self, tensor: Tensor, indices: list[Tensor | None]) -> None:
        by_dim: list[Tensor | None] = []
        for index in indices:
            index = None if index is None else transfer.download(index)
            if index is not None and index.dtype in (torch.bool, torch.uint8):
                if index.shape != tensor.shape[len(by_dim) :][: index.dim()]:
                    raise IndexError(f"The shape of the mask {list(index.shape)} does not match {list(tensor.shape)}")
                by_dim += index.nonzero(as_tuple=True)
            else:
                by_dim.append(index)
        given = {dim: index for dim, index in enumerate(by_dim) if index is not None}
        rows = torch.zeros((), dtype=torch.int64, device=CPU)
        for dim, index in given.items():
            # Indexing a range wraps negative indices, and raises torch's own error for a bad one.
            rows = rows * tensor.size(dim) + torch.arange(tensor.size(dim), device=CPU)[index.long()]
        dims = list(given)
        self.moved = tensor.movedim(dims, list(range(len(dims))))
        rest = self.moved.shape[len(dims) :]
        self.numbers, self.matrix = rows.flatten(), self.moved.reshape(-1, rest.numel())
        self._shape = rows.shape + rest
        # The indices' dimensions stay in place if they are adjacent, and otherwise come first.
        start = dims[0] if dims[-1] - dims[0] < len(dims) else 0
        self._front, self._place = list(range(rows.dim())), list(range(start, start + rows.dim()))

    def as_result(self, rows: Tensor) -> Tensor:
        return rows.view(self._shape).movedim(self._front, self._place)

    def as_rows(self, values: Tensor) -> Tensor:
        shape = self.as_result(torch.empty(self._shape, device="meta")).shape
        values = values.reshape(values.shape[-len(shape) :] if shape else ()).expand(shape)
        return values.movedim(self._place, self._front).reshape(-1, self.matrix.size(1))


def _take(matrix: Tensor, rows: Tensor) -> Tensor:
    """The CPU has checked these rows. `index_select` would download them again to do so."""
    if not len(rows) or isinstance(matrix, HostTensor):
        return matrix.index_select(0, transfer.upload(rows))
    return raw.index_select(dml_tensor(matrix.contiguous()), 0, transfer.upload(rows))


def _sum_by_row(values: Tensor, rows: Tensor, count: int) -> Tensor:
    """Row r of the result is the sum of those rows of `values` for which `rows`, on the CPU, says r.

    Each round adds neighbours that are bound for the same row, which halves the longest run.
    """
    zeros = values.new_zeros(1, values.size(1))
    rows, order = rows.sort()
    while True:
        values = torch.cat([values, zeros])
        blank = len(values) - 1
        positions = torch.arange(len(rows), device=CPU)
        has_next = torch.cat([rows[1:] == rows[:-1], torch.tensor([False], device=CPU)])
        if not has_next.any():
            return _take(values, torch.full((count,), blank, device=CPU).index_put_((rows,), order))
        leads = (positions - torch.searchsorted(rows, rows)) % 2 == 0
        partners = torch.where(has_next, order.roll(-1), blank)
        values = _take(values, order[leads]) + _take(values, partners[leads])
        rows, order = rows[leads], positions[: len(values)]


def _index(call: Call) -> Tensor:
    rows = _Rows(call.self, call.indices)
    return rows.as_result(_take(rows.matrix, rows.numbers))


def _index_put(call: Call) -> Tensor:
    target: Tensor = call.self
    rows = _Rows(target, call.indices)
    if not len(rows.numbers):
        return target
    values, count = rows.as_rows(call.values.to(target.dtype)), len(rows.matrix)
    if call.accumulate:
        matrix = rows.matrix + _sum_by_row(values, rows.numbers, count)
    else:
        # Each row comes from the tensor, or from the last of the values that is bound for it.
        new = torch.arange(count, count + len(values), device=CPU)
        sources = torch.arange(count, device=CPU).scatter_reduce_(0, rows.numbers, new, "amax")
        matrix = _take(torch.cat([rows.matrix, values]), sources)
    rows.moved.copy_(matrix.view(rows.moved.shape))
    return target


def _fills_by_mask(call: Call) -> bool:
    mask = call.indices[0] if len(call.indices) == 1 else None
    fits = mask is not None and mask.dtype is torch.bool and mask.shape == call.self.shape[: mask.dim()]
    return fits and call.values.numel() == 1 and not call.accumulate


def _fill_by_mask(call: Call) -> Tensor:
    mask = call.indices[0][(..., *[None] * (call.self.dim() - call.indices[0].dim()))]
    return torch.where(mask, call.values.reshape(()).to(call.self.dtype), call.self)


def _embedding(call: Call) -> Tensor:
    rows = transfer.download(call.indices)
    least, most = map(int, torch.aminmax(rows))  # Unlike `min` and `max`, it meets no guard.
    if least < 0 or most >= len(call.weight):
        raise IndexError("index out of range in self")
    if call.weight.requires_grad:
        _looked_up[call.indices] = call.indices._version, rows
    return raw.index_select(call.weight, 0, call.indices.view(-1)).view(*rows.shape, -1)


def _embedding_backward(call: Call) -> Tensor:
    version, rows = _looked_up.pop(call.indices, (None, None))
    rows = (rows if version == call.indices._version else transfer.download(call.indices)).flatten().long()
    sums = _sum_by_row(call.grad_output.reshape(len(rows), -1).float(), rows, call.num_weights)
    if call.scale_grad_by_freq:
        sums /= transfer.upload(rows.bincount(minlength=call.num_weights).clamp(min=1).float())[:, None]
    if call.padding_idx >= 0:
        sums[call.padding_idx].zero_()
    return sums.to(call.grad_output.dtype)


def _index_add(call: Call) -> Tensor:
    indices = [None] * from_front(call.dim, call.self) + [call.index.flatten()]
    return torch.ops.aten.index_put(call.self, indices, call.source * call.alpha, True)  # type: ignore[no-any-return]


def _adds_floats(call: Call) -> bool:
    return bool(call.self.dim() and call.self.is_floating_point() and call.source.dim() and numbers(call))


def _unsafe_index(table: Tensor, indices: list[Tensor | None]) -> Tensor:
    """Its caller vouches for the indices, so a look-up of rows need not wait to check them."""
    rows = indices[0] if len(indices) == 1 else None
    is_look_up = rows is not None and rows.dtype in _INDICES and rows.dim() == 1 and table.dim() in (1, 2)
    if rows is None or not is_look_up or any(tensor.is_cpu or not tensor.numel() for tensor in (table, rows)):
        return aten.index(table, indices)  # type: ignore[no-any-return]
    return raw.index_select(table.contiguous(), 0, rows.contiguous())


REPLACEMENTS: dict[str, Callable[..., Any]] = {"_unsafe_index.Tensor": _unsafe_index}

REPAIRS = [
    Repair("index", _ON_CPU, None, _index),
    Repair("_index_put_impl", _ON_CPU, _fills_by_mask, _fill_by_mask),
    Repair("_index_put_impl", _ON_CPU, lambda c: not c.self.dim() or (c.accumulate and c.self.dtype is torch.bool)),
    Repair("_index_put_impl", _ON_CPU, None, _index_put),
    # The CPU then raises torch's own error.
    Repair(
        "embedding", "bad arguments are not noticed", lambda c: c.weight.dim() != 2 or c.indices.dtype not in _INDICES
    ),
    Repair("embedding", "it works on the CPU for some indices", None, _embedding),
    Repair("embedding_dense_backward", _ON_CPU, None, _embedding_backward),
    Repair("index_add", MISSING, _adds_floats, _index_add),
    Repair("isin upsample_bicubic2d upsample_bicubic2d_backward multinomial", _ON_CPU),
]
