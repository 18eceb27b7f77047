"""Normalisation layers and losses."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from devshim.runtime.fallback.calls import Call, run_original
from devshim.runtime.fallback.repairs import Repair

from ..device import aten
from .helpers import MISSING, floats, wanted_gradients

_NONE, _MEAN = 0, 1


def _gradient_of_standardising(gradient: Tensor, standardised: Tensor, rstd: Tensor, dims: list[int]) -> Tensor:
    """For y = (x - mean) * rstd, with both statistics taken over `dims`."""
    along = (gradient * standardised).mean(dims, keepdim=True)
    return (gradient - gradient.mean(dims, keepdim=True) - standardised * along) * rstd


def _layer_norm_of_rows(call: Call) -> tuple[Tensor, ...]:
    shape, count = call.input.shape, len(call.normalized_shape)
    weight, bias = (None if part is None else part.flatten() for part in (call.weight, call.bias))
    rows = call.input.reshape(shape[:-count].numel(), -1)
    result, *statistics = call.again(input=rows, normalized_shape=[rows.size(1)], weight=weight, bias=bias)
    return result.view(shape), *(part.view(*shape[:-count], *[1] * count) for part in statistics)


def _layer_norm_backward(call: Call) -> Any:
    shape = list(call.normalized_shape)
    rows = call.input.numel() // torch.Size(shape).numel()
    gradient, rstd = call.grad_out.float().reshape(rows, -1), call.rstd.float().reshape(rows, 1)
    standardised = (call.input.float().reshape(rows, -1) - call.mean.reshape(rows, 1)) * rstd
    scaled = gradient if call.weight is None else gradient * call.weight.flatten()
    return wanted_gradients(
        call,
        [call.input, call.weight, call.bias],
        lambda: _gradient_of_standardising(scaled, standardised, rstd, [1]).view(call.input.shape),
        lambda: (gradient * standardised).sum(0).view(shape),
        lambda: gradient.sum(0).view(shape),
    )


def _group_norm_backward(call: Call) -> Any:
    """For the input's gradient, each group is a row of a layer norm."""
    by_channel, count = (call.N, call.C, -1), call.N * call.group
    gradient, rows = call.grad_out.float().reshape(by_channel), call.input.float().reshape(count, -1)
    mean, rstd = (statistic.float().reshape(count, 1) for statistic in (call.mean, call.rstd))

    def of_input() -> Any:
        scaled = gradient if call.weight is None else gradient * call.weight.unsqueeze(1)
        ones = rows.new_ones(rows.size(1))
        return aten.native_layer_norm_backward.default(
            scaled.reshape(rows.shape), rows, ones.shape, mean, rstd, ones, ones, [True] * 3
        )[0].view(call.input.shape)

    return wanted_gradients(
        call,
        [call.input, call.weight, call.weight],
        of_input,
        lambda: (gradient * ((rows - mean) * rstd).reshape(by_channel)).sum([0, 2]),
        lambda: gradient.sum([0, 2]),
    )


def _smooth_l1_loss_backward(call: Call) -> Tensor:
    error = call.self - call.target
    return call.grad_output * ((error / call.beta).clamp(-1, 1) if call.beta else error.sign())  # type: ignore[no-any-return]


def _class_weights(call: Call) -> tuple[Tensor, Tensor]:
    """Each target's class, with a class dimension, and its weight, which is 0 where it is ignored."""
    counted = call.target != call.ignore_index
    classes = call.target.long() * counted
    weights = counted.float() if call.weight is None else call.weight[classes].float() * counted
    return classes.unsqueeze(min(1, classes.dim())), weights


def _nll_loss(call: Call) -> tuple[Tensor, Tensor]:
    classes, weights = _class_weights(call)
    # The targets have been checked. `gather` and `scatter` would wait for the GPU to check them again.
    picked = call.self.new_empty(classes.shape)
    picked = run_original(aten.gather.out, call.self, min(1, call.self.dim() - 1), classes, out=picked).view(
        weights.shape
    )
    losses = torch.where(call.target != call.ignore_index, -picked * weights, 0)
    total = weights.new_zeros(()) if call.reduction == _NONE and weights.dim() else weights.sum()
    if call.reduction != _NONE:
        losses = losses.sum() / total if call.reduction == _MEAN else losses.sum()
    return losses.to(call.self.dtype), total.to(call.self.dtype)


def _nll_loss_backward(call: Call) -> Tensor:
    classes, weights = _class_weights(call)
    # The forward pass's total may have overflowed float16.
    gradient = -weights * (call.grad_output / weights.sum() if call.reduction == _MEAN else call.grad_output)
    gradient = torch.where(call.target != call.ignore_index, gradient, 0).to(call.self.dtype)
    zeros, dim = call.self.new_zeros(call.self.shape), min(1, call.self.dim() - 1)
    result = torch.empty_like(zeros)
    return run_original(aten.scatter.src_out, zeros, dim, classes, gradient.reshape(classes.shape), out=result)  # type: ignore[no-any-return]


def _mse_loss_backward(call: Call) -> Tensor:
    error = call.self - call.target
    return error * call.grad_output * (2 / error.numel() if call.reduction == _MEAN else 2)  # type: ignore[no-any-return]


REPAIRS = [
    Repair("native_layer_norm", "more than 4 dimensions are refused", lambda c: c.input.dim() > 4, _layer_norm_of_rows),
    Repair(
        "native_layer_norm_backward",
        "it raises or crashes unless all three gradients are wanted",
        lambda c: not all(c.output_mask) or c.input.dim() > 4,
        _layer_norm_backward,
    ),
    Repair("native_group_norm_backward", MISSING, floats, _group_norm_backward),
    Repair(
        "smooth_l1_loss_backward",
        "only the first incoming gradient is used",
        lambda c: c.reduction == _NONE,
        _smooth_l1_loss_backward,  # Wine?
    ),
    Repair("nll_loss_forward nll_loss2d_forward", "it returns freed memory, or wrong values", None, _nll_loss),
    Repair("nll_loss_backward nll_loss2d_backward", "it raises, or gives wrong values", None, _nll_loss_backward),
    Repair(
        "mse_loss_backward",
        "only the first incoming gradient is used",
        lambda c: c.reduction == _NONE,
        _mse_loss_backward,  # Wine?
    ),
]
