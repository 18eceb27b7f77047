"""Convolutions. DirectML has only 2-D ones, and torch reduces 1-D ones to those."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .. import raw
from ..device import aten, inside_kernel
from .helpers import is_inference, is_plain, per_dimension

_original = functools.partial(aten.convolution.default._op_dk, torch._C.DispatchKey.Autograd)
_accepted: set[tuple[Any, ...]] = set()
_MAX_ACCEPTED = 1024


def _depth_as_channels(volumes: Tensor, taps: int, stride: int, dilation: int) -> Tensor:
    """[N, C, D, H, W] as [N * depth, C * taps, H, W]: each output plane's input planes, side by side."""
    depth = (volumes.size(2) - dilation * (taps - 1) - 1) // stride + 1
    if depth < 1:
        raise RuntimeError("Kernel size can't be greater than actual input size")
    planes = [volumes[:, :, tap * dilation :: stride][:, :, :depth].transpose(1, 2) for tap in range(taps)]
    return torch.stack(planes, dim=3).flatten(0, 1).flatten(1, 2)


def _as_volumes(planes: Tensor, count: int) -> Tensor:
    return torch.unflatten(planes, 0, (count, -1)).transpose(1, 2).contiguous()


def _pad_depth(volumes: Tensor, before: int, after: int) -> Tensor:
    return functional.pad(volumes, (0, 0, 0, 0, before, after)) if before or after else volumes


class _Settings(NamedTuple):
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    output_padding: list[int]
    groups: int


_TRANSPOSED = _Settings._fields.index("transposed")


def _convolve_volumes(input: Tensor, weight: Tensor, bias: Tensor | None, settings: _Settings) -> Tensor:
    stride, padding, dilation, transposed, output_padding, groups = settings
    taps = weight.size(2)
    if transposed:
        # Along the depth this is an ordinary convolution, with the taps reversed, of the input spread out by zeros.
        spread = functional.pad(input.unsqueeze(3), (0, 0, 0, 0, 0, stride[0] - 1)).flatten(2, 3)
        reach = dilation[0] * (taps - 1) - padding[0]
        padded = _pad_depth(spread, reach, reach + output_padding[0] - (stride[0] - 1))
        planes, kernel = _depth_as_channels(padded, taps, 1, dilation[0]), weight.flip(2).transpose(1, 2).flatten(0, 1)
    else:
        planes = _depth_as_channels(_pad_depth(input, padding[0], padding[0]), taps, stride[0], dilation[0])
        kernel = weight.flatten(1, 2)
    result = torch.convolution(
        planes, kernel, bias, stride[1:], padding[1:], dilation[1:], transposed, output_padding[1:], groups
    )
    return _as_volumes(result, len(input))


def _transposed_with_output_padding(input: Tensor, weight: Tensor, bias: Tensor | None, settings: _Settings) -> Tensor:
    """DirectML leaves the output padding blank, though part of it lies under the kernel. Crop the full result."""
    none = [0] * len(settings.padding)
    whole = torch.convolution(input, weight, None, *settings._replace(padding=none, output_padding=none))
    edges = zip(settings.padding[::-1], settings.output_padding[::-1], strict=True)
    result = functional.pad(whole, [width for cut, extra in edges for width in (-cut, extra - cut)])
    return result if bias is None else result + bias.view(-1, *[1] * len(none))


def _transposed_by_group(input: Tensor, weight: Tensor, bias: Tensor | None, settings: _Settings) -> Tensor:
    """DirectML refuses groups in a transposed convolution."""
    biases = [None] * settings.groups if bias is None else bias.chunk(settings.groups)
    parts = zip(input.chunk(settings.groups, 1), weight.chunk(settings.groups), biases, strict=True)
    return torch.cat([aten.convolution(*part, *settings._replace(groups=1)) for part in parts], 1)


def _convolve_planes(input: Tensor, weight: Tensor, bias: Tensor | None, *given: Any) -> Any:
    """Once torch has accepted a layer's shapes and settings, its inference can go straight to DirectML."""
    tensors = (input, weight) if bias is None else (input, weight, bias)
    is_usual = weight.dim() == 4 and all(is_plain(each, torch.float32) and each.numel() for each in tensors)
    # torch would first spell out a number that stands for both axes.
    stride, padding, dilation, _, output_padding, groups = given
    if not (is_usual and len(stride) == len(padding) == len(dilation) == len(output_padding) == 2):
        return _original(input, weight, bias, *given)
    layer = (*[each.shape for each in tensors], *stride, *padding, *dilation, *output_padding, groups)
    if layer in _accepted:
        with inside_kernel:
            return raw.convolution(input, weight, bias, *given)
    result = _original(input, weight, bias, *given)
    if len(_accepted) >= _MAX_ACCEPTED:
        _accepted.clear()
    _accepted.add(layer)
    return result


def _convolution(input: Tensor, weight: Tensor, bias: Tensor | None, *given: Any) -> Any:
    if weight.dim() < 5 and not given[_TRANSPOSED]:
        return (_convolve_planes if is_inference() else _original)(input, weight, bias, *given)
    settings = _Settings._make(per_dimension(x, weight.dim() - 2) if isinstance(x, list) else x for x in given)
    if weight.dim() == 5 and input.numel():
        return _convolve_volumes(input, weight, bias, settings)
    if settings.transposed and settings.groups > 1:
        return _transposed_by_group(input, weight, bias, settings)
    if settings.transposed and any(settings.output_padding):
        return _transposed_with_output_padding(input, weight, bias, settings)
    return _original(input, weight, bias, *given)


KERNELS: dict[str, Callable[..., Any]] = {"convolution": _convolution}
