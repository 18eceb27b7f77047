"""Pooling and resizing."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import transfer
from ..calls import Call
from ..device import CPU, aten
from .repair import MISSING, Repair, as_batch, floats, per_dimension


@functools.lru_cache(maxsize=64)
def _weights(resize: Callable[..., Tensor], before: int, after: int, *settings: Any) -> Tensor:
    """The [before, after] matrix of a linear operator along one axis, read off the CPU's 1-D form of it."""
    return transfer.upload(resize(torch.eye(before, dtype=torch.float32, device=CPU)[None], [after], *settings)[0])


def _along_both_axes(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    return ((images.float() @ columns).mT @ rows).mT.contiguous().to(images.dtype)


def _adaptive_average(call: Call) -> Tensor:
    sizes = zip(call.self.shape[-2:], call.output_size, strict=True)
    return _along_both_axes(call.self, *(_weights(aten.adaptive_avg_pool1d, *pair) for pair in sizes))


def _adaptive_average_backward(call: Call) -> Tensor:
    sizes = zip(call.self.shape[-2:], call.grad_output.shape[-2:], strict=True)
    return _along_both_axes(call.grad_output, *(_weights(aten.adaptive_avg_pool1d, *pair).T for pair in sizes))


def _has_uneven_windows(call: Call) -> bool:
    after = call.get("output_size") or call.grad_output.shape[-2:]
    return any(not size or before % size for before, size in zip(call.self.shape[-2:], after, strict=True))


@functools.lru_cache(maxsize=64)
def _neighbours(before: int, after: int, align_corners: bool, scale: float | None) -> tuple[Tensor, ...]:
    """For each output position on one axis, the two inputs that it lies between, and how far along it is."""
    ramp = torch.arange(before, dtype=torch.float64, device=CPU)[None, None]
    position = aten.upsample_linear1d(ramp, [after], align_corners, scale)[0, 0]
    low = position.long()
    return tuple(map(transfer.upload, (low, (low + 1).clamp(max=before - 1), (position - low).float())))


def _bilinear(call: Call) -> Tensor:
    images: Tensor = call.self.float()
    for dim, after, scale in zip((2, 3), call.output_size, (call.scales_h, call.scales_w), strict=True):
        low, high, along = _neighbours(images.size(dim), after, call.align_corners, scale)
        start = images.index_select(dim, low)
        images = torch.addcmul(start, images.index_select(dim, high) - start, along[:, None] if dim == 2 else along)
    return images


def _resize_backward(resize: Callable[..., Tensor], call: Call) -> Tensor:
    corners = [call.align_corners] if "align_corners" in call.arguments else []
    axes = zip(call.input_size[2:], call.output_size, (call.scales_h, call.scales_w), strict=True)
    matrices = (_weights(resize, before, after, *corners, scale).T for before, after, scale in axes)
    return _along_both_axes(call.grad_output, *matrices)


@functools.lru_cache(maxsize=64)
def _nearest_sources(before: int, after: int, scale: float | None) -> Tensor:
    ramp = torch.arange(before, dtype=torch.float32, device=CPU)[None, None]
    return transfer.upload(aten.upsample_nearest1d(ramp, [after], scale)[0, 0].long())


def _nearest(call: Call) -> Tensor:
    images: Tensor = call.self
    for dim, after, scale in zip((2, 3), call.output_size, (call.scales_h, call.scales_w), strict=True):
        images = images.index_select(dim, _nearest_sources(images.size(dim), after, scale))
    return images


def _has_uneven_scale(call: Call) -> bool:
    before = (call.get("input_size") or call.self.shape)[2:]
    axes = zip(before, call.output_size, (call.scales_h, call.scales_w), strict=True)
    return any(after % size or scale not in (None, after // size) for size, after, scale in axes)


def _has_partial_window(call: Call) -> bool:
    settings = (per_dimension(sizes, 2) for sizes in (call.kernel_size, call.stride or call.kernel_size, call.padding))
    axes = zip(call.self.shape[-2:], *settings, strict=True)
    return any((size + 2 * padding - kernel) % stride for size, kernel, stride, padding in axes)


def _max_pool(call: Call) -> tuple[Tensor, Tensor]:
    values, indices = call.natively()
    planes = torch.arange(values.shape[:-2].numel(), device=CPU) * call.self.shape[-2:].numel()
    return values, indices - transfer.upload(planes.view(*values.shape[:-2], 1, 1))


def _nearest_1d(call: Call) -> Tensor:
    return aten.upsample_nearest2d(call.self[:, :, None], [1, *call.output_size], None, call.scales)[:, :, 0]  # type: ignore[no-any-return]


_AVERAGES = "avg_pool2d avg_pool2d_backward avg_pool3d avg_pool3d_backward"
_MAXIMA = "max_pool2d_with_indices max_pool2d_with_indices_backward"

REPAIRS = [
    Repair(
        "_adaptive_avg_pool2d adaptive_avg_pool2d",
        "uneven windows give wrong values",
        _has_uneven_windows,
        _adaptive_average,
    ),
    Repair(
        "_adaptive_avg_pool2d_backward",
        "uneven windows give wrong values",
        _has_uneven_windows,
        _adaptive_average_backward,
    ),
    Repair(_AVERAGES, "divisor_override is refused", lambda c: c.divisor_override is not None),
    Repair(_AVERAGES, "ceil_mode with padding gives wrong values", lambda c: c.ceil_mode and any(c.padding)),
    Repair(
        _AVERAGES,
        "ceil_mode counts what lies beyond the edge",
        lambda c: c.ceil_mode and c.count_include_pad,
        lambda c: c.again(count_include_pad=False),
    ),
    Repair("avg_pool3d avg_pool3d_backward", "it needs a batch", lambda c: c.self.dim() == 4, as_batch),
    Repair(_MAXIMA, "dilation is ignored", lambda c: max(c.dilation) > 1),
    Repair(_MAXIMA, "ceil_mode is ignored", lambda c: c.ceil_mode and _has_partial_window(c)),
    Repair(_MAXIMA, "it needs a batch", lambda c: c.self.dim() == 3, as_batch),
    Repair("max_pool2d_with_indices", "indices count through the whole batch", floats, _max_pool),
    Repair("upsample_nearest2d", "a fractional scale picks other pixels", _has_uneven_scale, _nearest),
    Repair(
        "upsample_nearest2d_backward",
        "a fractional scale picks other pixels",
        _has_uneven_scale,
        functools.partial(_resize_backward, aten.upsample_nearest1d),
    ),
    Repair("upsample_bilinear2d", "it gives wrong values", floats, _bilinear),
    Repair(
        "upsample_bilinear2d_backward",
        "it gives wrong values",
        floats,
        functools.partial(_resize_backward, aten.upsample_linear1d),
    ),
    Repair("upsample_nearest1d", MISSING, floats, _nearest_1d),
]
