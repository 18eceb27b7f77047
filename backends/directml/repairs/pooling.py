"""Pooling and resizing."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from devshim.runtime.fallback.calls import Call, run_original
from devshim.runtime.fallback.repairs import Repair

from .. import raw, transfer
from ..device import CPU, aten, inside_kernel, without_autocast
from ..raw import constant
from .helpers import MISSING, as_batch, floats, per_dimension

_eq, _lt, _gt = (raw.kernel(operator.Tensor_out) for operator in (aten.eq, aten.lt, aten.gt))
_isnan, _raw_pool = raw.kernel(aten.isnan.default), raw.kernel(aten.max_pool2d_with_indices.default)


@functools.lru_cache(maxsize=64)
def _weights(resize: Callable[..., Tensor], before: int, after: int, *settings: Any) -> Tensor:
    """The [before, after] matrix of a linear operator along one axis, read off the CPU's 1-D form of it."""
    return transfer.upload(resize(torch.eye(before, dtype=torch.float32, device=CPU)[None], [after], *settings)[0])


def _along_both_axes(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    with without_autocast():
        return ((images.float() @ columns).mT @ rows).mT.contiguous().to(images.dtype)


@functools.lru_cache(maxsize=64)
def _windows(before: int, after: int) -> tuple[Tensor, ...]:
    """For each output position on one axis, the inputs that it averages and their count. `before` fills up a row."""
    positions = torch.arange(after + 1, device=CPU) * before
    starts, ends = positions[:-1] // after, -(-positions[1:] // after)
    sources = starts[:, None] + torch.arange(int((ends - starts).max()), device=CPU)
    sources = torch.where(sources < ends[:, None], sources, before)
    return transfer.upload(sources.flatten()), transfer.upload((ends - starts).float())


def _adaptive_average(call: Call) -> Tensor:
    """A product with a matrix of weights would spread a NaN to other windows."""
    images: Tensor = call.self.float().reshape(-1, *call.self.shape[-2:])
    for after in reversed(call.output_size):
        sources, counts = _windows(images.size(2), after)
        padded = torch.cat([images, images.new_zeros(*images.shape[:2], 1)], 2)
        images = (_pick(padded, 2, sources).view(*images.shape[:2], after, -1).sum(3) / counts).mT
    return images.contiguous().view(*call.self.shape[:-2], *call.output_size).to(call.self.dtype)


def _pick(images: Tensor, dim: int, sources: Tensor) -> Tensor:
    """With indices that are known to be in range, which saves a wait for the GPU."""
    return run_original(aten.index_select.default, images.contiguous(), dim, sources)  # type: ignore[no-any-return]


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
        if after == images.size(dim):
            continue  # As in torch, where a NaN then does not reach its neighbour.
        low, high, along = _neighbours(images.size(dim), after, call.align_corners, scale)
        along = along[:, None] if dim == 2 else along
        images = torch.addcmul(_pick(images, dim, low) * (1 - along), _pick(images, dim, high), along)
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
        images = _pick(images, dim, _nearest_sources(images.size(dim), after, scale))
    return images


def _has_uneven_scale(call: Call) -> bool:
    before = (call.get("input_size") or call.self.shape)[2:]
    axes = zip(before, call.output_size, (call.scales_h, call.scales_w), strict=True)
    return any(after % size or scale not in (None, after // size) for size, after, scale in axes)


def _room_and_stride(call: Call) -> list[tuple[int, int]]:
    """For each axis, how far the window can move."""
    settings = (per_dimension(sizes, 2) for sizes in (call.kernel_size, call.stride or call.kernel_size, call.padding))
    axes = zip(call.self.shape[-2:], *settings, strict=True)
    return [(size + 2 * padding - kernel, stride) for size, kernel, stride, padding in axes]


def _has_partial_window(call: Call) -> bool:
    return any(room % stride for room, stride in _room_and_stride(call))


def _pool(call: Call, images: Tensor) -> tuple[Tensor, Tensor]:
    settings = (call.kernel_size, call.stride, call.padding, call.dilation, call.ceil_mode)
    with inside_kernel:
        return _raw_pool(images, *settings)  # type: ignore[return-value]


@functools.lru_cache(maxsize=64)
def _positions(height: int, width: int) -> tuple[Tensor, Tensor]:
    positions = torch.arange(1, height * width + 1, dtype=torch.float32, device=CPU).view(height, width)
    return transfer.upload(positions), transfer.upload(-positions)


@functools.lru_cache(maxsize=64)
def _plane_offsets(batch: int, channels: int, area: int) -> Tensor:
    return transfer.upload(torch.arange(batch * channels, device=CPU).view(batch, channels, 1, 1) * -area)


def _marks(images: Tensor) -> Tensor:
    """Positions in the plane, counted from 1: as they are for NaN, negated for minus infinity, and otherwise 0.

    Their maximum picks what torch picks: a window's last NaN, or its first element if all are minus infinity.
    """
    positions, negated = _positions(*images.shape[-2:])
    with inside_kernel:
        is_lowest = _eq(images, constant(-math.inf, images.dtype), out=raw.empty(images.shape, torch.bool))
        return raw.where(_isnan(images), positions, raw.where(is_lowest, negated, constant(0)))


class _WantsIndices(threading.local):
    active = True


_wants_indices = _WantsIndices()


def _max_pool(call: Call) -> tuple[Tensor, Tensor]:
    values, indices = _pool(call, call.self)
    mark, zero = _pool(call, _marks(call.self))[0], constant(0)
    with inside_kernel:
        for compare, value in ((_lt, -math.inf), (_gt, math.nan)):
            is_marked = compare(mark, zero, out=raw.empty(mark.shape, torch.bool))
            values = raw.where(is_marked, constant(value, values.dtype), values)
    if not _wants_indices.active:
        return values, indices
    indices = indices + _plane_offsets(*values.shape[:2], call.self.shape[-2:].numel())
    return values, torch.where(mark == zero, indices, (mark.abs() + constant(-1)).long())


def _max_pool_without_indices(images: Tensor, *settings: Any) -> Any:
    """torch computes them all the same. Only the backward pass reads them."""
    _wants_indices.active = images.requires_grad and torch.is_grad_enabled()
    try:
        return aten.max_pool2d_with_indices(images, *settings)[0]
    finally:
        _wants_indices.active = True


def _max_pool_backward(call: Call) -> Tensor:
    """DirectML ignores the indices, and looks for each maximum again."""
    marks, zero = _marks(call.self), constant(0)
    is_number = _pool(call, marks)[0] == zero
    settings = (call.kernel_size, call.stride, call.padding, call.dilation, call.ceil_mode, call.indices)
    backward = functools.partial(run_original, aten.max_pool2d_with_indices_backward.default)
    gradient = call.grad_output.float()
    to_numbers = backward(torch.where(is_number, gradient, zero), call.self.float(), *settings)
    return (to_numbers + backward(torch.where(is_number, zero, gradient), marks, *settings)).to(call.self.dtype)  # type: ignore[no-any-return]


def _has_separate_windows(call: Call) -> bool:
    sizes, strides = (per_dimension(each, 2) for each in (call.kernel_size, call.stride or call.kernel_size))
    return call.self.is_floating_point() and all(size <= stride for size, stride in zip(sizes, strides, strict=True))


def _scatter_to_maxima(call: Call) -> Tensor:
    """No pixel is the maximum of two windows, so nothing needs adding up."""
    planes = call.self.shape[:2].numel()
    zeros = call.self.new_zeros(planes, call.self.shape[2:].numel())
    indices, gradient = call.indices.view(planes, -1), call.grad_output.view(planes, -1)
    result: Tensor = run_original(aten.scatter.src_out, zeros, 1, indices, gradient, out=torch.empty_like(zeros))
    return result.view(call.self.shape)


def _nearest_1d(call: Call) -> Tensor:
    return aten.upsample_nearest2d(call.self[:, :, None], [1, *call.output_size], None, call.scales)[:, :, 0]  # type: ignore[no-any-return]


KERNELS: dict[str, Callable[..., Any]] = {"max_pool2d": _max_pool_without_indices}

_AVERAGES = "avg_pool2d avg_pool2d_backward avg_pool3d avg_pool3d_backward"
_MAXIMA = "max_pool2d_with_indices max_pool2d_with_indices_backward"

REPAIRS = [
    Repair("_adaptive_avg_pool2d adaptive_avg_pool2d", "empty tensors raise", lambda c: 0 in c.output_size),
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
    # The CPU then raises torch's own error.
    Repair(
        "max_pool2d_with_indices avg_pool2d",
        "a window larger than the image is not noticed",
        lambda c: any(room < 0 for room, _ in _room_and_stride(c)),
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
    Repair("max_pool2d_with_indices", "NaN and -inf are lost, and indices span the batch", floats, _max_pool),
    Repair("max_pool2d_with_indices_backward", "NaN and -inf are lost", _has_separate_windows, _scatter_to_maxima),
    Repair(
        "max_pool2d_with_indices_backward",
        "NaN and -inf are lost",
        lambda c: c.self.is_floating_point(),
        _max_pool_backward,
    ),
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
