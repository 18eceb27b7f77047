"""Operators that read or write by index or by mask."""

from __future__ import annotations

import torch
from torch import Tensor

from devshim.runtime.fallback.calls import Call
from devshim.runtime.fallback.repairs import Repair

from .. import transfer
from .helpers import from_front


def _masked_fill(call: Call) -> Tensor:
    value = call.value.to(call.self.dtype) if isinstance(call.value, Tensor) else call.self.new_full((), call.value)
    return torch.where(call.mask.expand(call.self.shape), value, call.self)


def _has_other_value(call: Call) -> bool:
    return isinstance(call.value, Tensor) and not call.value.dim() and call.value.dtype is not call.self.dtype


def _broadcast_mask(call: Call) -> Tensor:
    values, mask = torch.broadcast_tensors(call.self, call.mask)
    return call.again(self=values.contiguous(), mask=mask.contiguous())  # type: ignore[no-any-return]


def _reached_shape(call: Call) -> list[int]:
    """The part of `self` that a gather or a scatter can reach."""
    return [call.self.size(dim) if dim == call.dim else length for dim, length in enumerate(call.index.shape)]


def _corner(tensor: Tensor, shape: list[int]) -> Tensor:
    return tensor[tuple(slice(length) for length in shape)]


def _scatter_in_corner(call: Call) -> Tensor:
    result: Tensor = call.self.clone()
    part = _corner(result, _reached_shape(call))
    source = {} if call.get("src") is None else {"src": _corner(call.src, call.index.shape).contiguous()}
    part.copy_(call.again(self=part.contiguous(), out=part.new_empty(part.shape), **source))
    return result


def _has_smaller_index(call: Call) -> bool:
    if call.index.dim() != call.self.dim():
        return False
    return _reached_shape(call) != list(call.self.shape) or (
        call.get("src") is not None and call.src.shape != call.index.shape
    )


def _add_once(call: Call) -> Tensor:
    source = _corner(call.src, call.index.shape)
    return torch.scatter(call.self, call.dim, call.index, call.self.gather(call.dim, call.index) + source)


def _select_in_the_middle(call: Call) -> Tensor:
    before, after = call.self.shape[: call.dim], call.self.shape[call.dim + 1 :]
    merged = call.self.reshape(before.numel(), -1, after.numel())
    return merged.index_select(1, call.index).view(*before, -1, *after)  # type: ignore[no-any-return]


def _is_out_of_range(call: Call) -> bool:
    if "target" in call.arguments:
        target = transfer.download(call.target)
        return not _lies_within(target[target != call.ignore_index], call.self.size(min(1, call.self.dim() - 1)))
    return not _lies_within(transfer.download(call.index), call.self.size(call.dim))


def _lies_within(indices: Tensor, length: int) -> bool:
    return bool(((indices >= 0) & (indices < length)).all())


REPAIRS = [
    Repair("masked_fill", "more than 4 dimensions are refused", lambda c: c.self.dim() > 4, _masked_fill),
    Repair("masked_fill", "a value of another dtype is refused", _has_other_value, _masked_fill),
    Repair("fill", "a tensor is not cast first", _has_other_value, lambda c: c.again(value=c.value.to(c.self.dtype))),
    Repair("masked_select", "it does not broadcast", lambda c: c.self.shape != c.mask.shape, _broadcast_mask),
    Repair("nonzero", "the columns are not contiguous", None, lambda c: c.run_original().T.contiguous().T),
    Repair("_unique2", "its kernel works on the CPU, puts NaN first, and may kill the process"),
    Repair(
        "scatter scatter_add gather index_select masked_select",
        "0-d tensors raise or crash",
        lambda c: not all(tensor.dim() for tensor in c.inputs),
    ),
    Repair(
        "scatter scatter_add gather index_select",
        "a negative dimension is refused",
        lambda c: c.dim < 0,
        lambda c: c.again(dim=from_front(c.dim, c.self)),
    ),
    # The CPU then raises torch's own error.
    Repair(
        "index_select gather scatter scatter_add nll_loss_forward nll_loss2d_forward",
        "an index out of range is not noticed",
        _is_out_of_range,
        is_volatile=True,
    ),
    Repair("index_select", "more than 4 dimensions are refused", lambda c: c.self.dim() > 4, _select_in_the_middle),
    Repair("scatter_add", "it does not add to what is there", lambda c: c.index.size(c.dim) == 1, _add_once),
    Repair("scatter_add", "repeated indices do not accumulate"),  # Wine?
    Repair("scatter", "repeated indices do not accumulate", lambda c: c.get("reduce")),  # Wine?
    Repair("scatter", "an index smaller than the tensor is refused", _has_smaller_index, _scatter_in_corner),
    Repair(
        "gather",
        "an index smaller than the tensor is refused",
        _has_smaller_index,
        lambda c: c.again(self=_corner(c.self, _reached_shape(c)).contiguous()),
    ),
]
