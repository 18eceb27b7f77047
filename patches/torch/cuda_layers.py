"""Plain versions of CUDA's operators for layers: cuDNN's, the fused recurrent cells, dropout and batch norm's steps.

Their derivatives are torch's own, which call the backward operators here.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from devshim.core.state import state
from devshim.runtime.dispatcher import Kernel

_aten = torch.ops.aten
Sizes = list[int]
Gradients = tuple[Tensor | None, ...]


def _wide(x: Tensor) -> Tensor:
    """CUDA's kernels compute in float32 at least."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _convolution(
    x: Tensor, weight: Tensor, padding: Sizes, stride: Sizes, dilation: Sizes, groups: int, *_: bool
) -> Any:
    return torch.convolution(x, weight, None, stride, padding, dilation, False, [0] * len(stride), groups)


def _transposed(
    x: Tensor, weight: Tensor, padding: Sizes, more: Sizes, stride: Sizes, dilation: Sizes, *rest: Any
) -> Any:
    return torch.convolution(x, weight, None, stride, padding, dilation, True, more, rest[0])


def _biased(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, padding: Sizes, *rest: Any) -> Tensor:
    dilation, groups = rest
    return torch.convolution(x, weight, bias, stride, padding, dilation, False, [0] * len(stride), groups)


def _add_relu(x: Tensor, weight: Tensor, other: Tensor, alpha: float | None, *rest: Any) -> Tensor:
    return _biased(x, weight, *rest).add_(other, alpha=1 if alpha is None else alpha).relu_()


def _batch_norm(x: Tensor, *args: Any, **outs: Tensor) -> tuple[Tensor, ...]:
    results = *torch.native_batch_norm(x, *args), x.new_empty(0, dtype=torch.uint8)
    if not outs:
        return results
    return tuple(outs[f"out{at}"].resize_(result.shape).copy_(result) for at, result in enumerate(results))


def _batch_norm_backward(x: Tensor, gradient: Tensor, *args: Any) -> Any:
    *weight_and_statistics, epsilon, _ = args
    return _aten.native_batch_norm_backward(gradient, x, *weight_and_statistics, True, epsilon, [True] * 3)


def _dropout(x: Tensor, kept: float, generator: torch.Generator | None = None) -> tuple[Tensor, Tensor]:
    mask = torch.empty_like(x, dtype=torch.uint8).bernoulli_(kept, generator=generator or state.interface.generator)
    return _masked_scale(x, mask, 1 / kept if kept else 0.0), mask


def _masked_scale(x: Tensor, mask: Tensor, scale: float) -> Tensor:
    return (_wide(x) * mask * scale).to(x.dtype)


def _with_bias(gates: Tensor, bias: Tensor | None) -> Tensor:
    return _wide(gates) if bias is None else _wide(gates) + bias


def _lstm_cell(
    from_input: Tensor, from_state: Tensor, cell: Tensor, input_bias: Any = None, state_bias: Any = None
) -> tuple[Tensor, ...]:
    """The last result is the workspace, which holds the four gates."""
    gates = (_with_bias(from_input, input_bias) + _with_bias(from_state, state_bias)).chunk(4, 1)
    admit, keep, new, emit = gates[0].sigmoid(), gates[1].sigmoid(), gates[2].tanh(), gates[3].sigmoid()
    after = keep * cell + admit * new
    return tuple(each.to(cell.dtype) for each in (emit * after.tanh(), after, torch.cat([admit, keep, new, emit], 1)))


def _lstm_cell_backward(
    of_output: Tensor | None, of_cell: Tensor | None, cell: Tensor, after: Tensor, workspace: Tensor, has_bias: bool
) -> Gradients:
    if of_output is None and of_cell is None:
        return None, None, None
    admit, keep, new, emit = _wide(workspace).chunk(4, 1)
    squashed = _wide(after).tanh()
    of_output = torch.zeros_like(emit) if of_output is None else of_output
    total = of_output * emit * (1 - squashed**2) + (0 if of_cell is None else of_cell)
    parts = total * new * admit * (1 - admit), total * cell * keep * (1 - keep), total * admit * (1 - new**2)
    of_gates = torch.cat([*parts, of_output * squashed * emit * (1 - emit)], 1).to(cell.dtype)
    return of_gates, (total * keep).to(cell.dtype), of_gates.sum(0) if has_bias else None


def _gru_cell(
    from_input: Tensor, from_state: Tensor, before: Tensor, input_bias: Any = None, state_bias: Any = None
) -> tuple[Tensor, Tensor]:
    inputs, states = _with_bias(from_input, input_bias).chunk(3, 1), _with_bias(from_state, state_bias).chunk(3, 1)
    reset, keep = (inputs[0] + states[0]).sigmoid(), (inputs[1] + states[1]).sigmoid()
    new = (inputs[2] + reset * states[2]).tanh()
    workspace = torch.cat([reset, keep, new, before, states[2]], 1)
    return (new + keep * (before - new)).to(before.dtype), workspace.to(before.dtype)


def _gru_cell_backward(gradient: Tensor, workspace: Tensor, has_bias: bool) -> Gradients:
    reset, keep, new, before, recalled = _wide(workspace).chunk(5, 1)
    of_new = gradient * (1 - keep) * (1 - new**2)
    shared = of_new * recalled * reset * (1 - reset), gradient * (before - new) * keep * (1 - keep)
    of_gates = [torch.cat([*shared, last], 1).to(gradient.dtype) for last in (of_new, of_new * reset)]
    return *of_gates, (gradient * keep).to(gradient.dtype), *(each.sum(0) if has_bias else None for each in of_gates)


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.view(-1, *[1] * (x.dim() - 2))


def _all_but_channels(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _statistics(x: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_wide(x), _all_but_channels(x), correction=0)
    return mean, (variance + epsilon).rsqrt()


def _normalize(x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, _: float) -> Tensor:
    result = (_wide(x) - _per_channel(mean, x)) * _per_channel(invstd if weight is None else invstd * weight, x)
    return (result if bias is None else result + _per_channel(bias, x)).to(x.dtype)


def _gather_statistics(x: Tensor, means: Tensor, invstds: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    """Each row is one rank's."""
    running_mean, running_variance, momentum, epsilon, counts = args
    counts = (counts if isinstance(counts, Tensor) else means.new_full([len(means)], counts)).to(means.dtype)[:, None]
    total = counts.sum()
    mean = (means * counts).sum(0) / total
    squares = ((invstds**-2 - epsilon + (means - mean) ** 2) * counts).sum(0)
    for running, value in ((running_mean, mean), (running_variance, squares / (total - 1))):
        if running is not None:
            # A kernel's write is no new version, and autograd may have saved these.
            running.data.copy_((1 - momentum) * _wide(running) + momentum * value)
    return mean, (squares / total + epsilon).rsqrt()


def _backward_sums(gradient: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Any, *wanted: bool) -> Gradients:
    plain = _wide(gradient).sum(_all_but_channels(x))
    centred = (_wide(gradient) * (x - _per_channel(mean, x))).sum(_all_but_channels(x))
    dtype = mean.dtype if weight is None else weight.dtype
    results = plain, centred, (centred * invstd).to(dtype), plain.to(dtype, copy=True)
    return tuple(result if is_wanted else None for result, is_wanted in zip(results, (wanted[0], *wanted), strict=True))


def _backward_input(gradient: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Any, *sums: Tensor) -> Tensor:
    plain, centred, counts = sums
    slope = _per_channel(invstd**2 * centred / counts.sum(), x)
    result = _wide(gradient) - _per_channel(plain / counts.sum(), x) - (x - _per_channel(mean, x)) * slope
    return (result * _per_channel(invstd if weight is None else invstd * weight, x)).to(x.dtype)


_BY_NAMES: dict[str, Kernel] = {
    "cudnn_convolution cudnn_convolution.out": _convolution,
    "cudnn_convolution_transpose": _transposed,
    "cudnn_convolution_relu": lambda *args: _biased(*args).relu_(),
    "cudnn_convolution_add_relu": _add_relu,
    "cudnn_batch_norm cudnn_batch_norm.out": _batch_norm,
    "cudnn_batch_norm_backward": _batch_norm_backward,
    # cuDNN's sampling is bilinear, pads with zeros and aligns the corners.
    "cudnn_grid_sampler": lambda x, grid: torch.grid_sampler_2d(x, grid, 0, 0, True),
    "cudnn_grid_sampler_backward": (
        lambda x, grid, gradient: _aten.grid_sampler_2d_backward(gradient, x, grid, 0, 0, True, [True, True])
    ),
    "cudnn_affine_grid_generator": lambda theta, *size: torch.affine_grid_generator(theta, size, True),
    "cudnn_affine_grid_generator_backward": lambda grad, *size: _aten.affine_grid_generator_backward(grad, size, True),
    "_use_cudnn_ctc_loss _use_cudnn_ctc_loss.Tensor": lambda *args: False,
    "_fused_dropout": _dropout,
    "_masked_scale": _masked_scale,
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_lstm_cell_backward_impl": _lstm_cell_backward,
    "_thnn_fused_gru_cell": _gru_cell,
    "_thnn_fused_gru_cell_backward": _gru_cell_backward,
    "batch_norm_stats": _statistics,
    "batch_norm_elemt batch_norm_elemt.out": _normalize,
    "batch_norm_gather_stats batch_norm_gather_stats_with_counts": _gather_statistics,
    "batch_norm_backward_reduce": _backward_sums,
    "batch_norm_backward_elemt": _backward_input,
}
KERNELS = {name: kernel for names, kernel in _BY_NAMES.items() for name in names.split()}
