"""Batch normalisation. A convolutional network has one after each layer, so its usual calls take short ways."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from devshim.runtime.fallback.calls import Call
from devshim.runtime.fallback.repairs import Repair

from .. import raw
from ..device import aten, inside_kernel
from ..tensor_subclasses import dml_view
from .helpers import is_inference, is_plain, wanted_gradients

_composite = functools.partial(aten.batch_norm.default._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd)
_normalise = raw.kernel(aten.native_batch_norm.default)
_mean, _sqrt, _div = raw.kernel(aten.mean.out), raw.kernel(aten.sqrt.out), raw.kernel(aten.div.out)


def _are_fit(input: Tensor, *per_channel: Any) -> bool:
    if not (2 <= input.dim() <= 4 and input.numel() and is_plain(input, torch.float32)):
        return False
    shape = input.shape[1:2]
    return all(is_plain(tensor, torch.float32) and tensor.shape == shape for tensor in per_channel)


def _batch_norm(input: Tensor, *args: Any) -> Any:
    *per_channel, training, momentum, eps, _ = args
    if not training and is_inference() and _are_fit(input, *per_channel):
        with inside_kernel:
            return _normalise(input, *per_channel, False, momentum, eps)[0]
    # torch reads the number of channels of a tensor of shape (0,) from memory that it has not set.
    return _composite(input[:, None], *args)[:, 0] if input.shape == (0,) else _composite(input, *args)


def _is_usual_training(call: Call) -> bool:
    return call.training and _are_fit(*call.inputs) and call.input.numel() > call.input.size(1)


def _train(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    x, momentum = call.input, call.momentum
    channels, others = [x.size(1)], [0, *range(2, x.dim())]
    count, ones = x.numel() // x.size(1), [1] * (x.dim() - 2)
    with inside_kernel:
        mean = _mean(x, others, out=raw.empty(channels))
        scratch, squares = raw.neg(mean, out=raw.empty(channels)), raw.empty(x.shape)
        centred = raw.add(x, dml_view(scratch, [*channels, *ones], [1, *ones]), out=raw.empty(x.shape))
        variance = _mean(raw.mul(centred, centred, out=squares), others, out=raw.empty(channels))
        result = _normalise(x, call.weight, call.bias, mean, variance, False, momentum, call.eps)[0]
        for running, new, factor in ((call.running_mean, mean, 1), (call.running_var, variance, count / (count - 1))):
            if running is not None:
                raw.mul(running, 1 - momentum, out=running)
                raw.add(running, raw.mul(new, momentum * factor, out=scratch), out=running)
        deviation = _sqrt(raw.add(variance, raw.constant(call.eps), out=variance), out=scratch)
        return result, mean, _div(raw.constant(1), deviation, out=variance)


def _one_channel(call: Call) -> Any:
    first, *per_channel = call.run_original()
    return first, *(part if part is None or part.dim() else part.view(1) for part in per_channel)


def _frozen(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    result, mean, _ = call.run_original()
    return result, raw.empty([0], mean.dtype), raw.empty([0], mean.dtype)


def _frozen_backward(call: Call) -> Any:
    by_channel, others = [-1] + [1] * (call.input.dim() - 2), [0, *range(2, call.input.dim())]
    gradient, rstd = call.grad_out.float(), torch.rsqrt(call.running_var.float() + call.eps)
    return wanted_gradients(
        call,
        [call.input, call.weight, call.weight],
        lambda: gradient * (rstd if call.weight is None else rstd * call.weight).view(by_channel),
        lambda: (gradient * (call.input - call.running_mean.view(by_channel))).sum(others) * rstd,
        lambda: gradient.sum(others),
    )


KERNELS: dict[str, Callable[..., Any]] = {"batch_norm": _batch_norm}

REPAIRS = [
    Repair("native_batch_norm", "out= gets the wrong shape", lambda c: c.outputs),
    Repair("native_batch_norm", "it returns statistics in eval mode", lambda c: not c.training, _frozen),
    Repair("native_batch_norm", "it calls 14 operators, each through its guard", _is_usual_training, _train),
    Repair("native_batch_norm_backward", "it needs statistics in eval mode", lambda c: not c.train, _frozen_backward),
    Repair("native_batch_norm_backward", "empty tensors raise or crash", lambda c: not c.input.numel()),
    Repair(
        "native_batch_norm native_batch_norm_backward",
        "one channel gives the wrong shape",
        lambda c: c.input.size(1) == 1,
        _one_channel,
    ),
]
