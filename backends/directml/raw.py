"""DirectML's own kernels with no guard in front, for code that knows its tensors to be fit for them.

Fit tensors are DirectML's own, have something in them, have at most five dimensions, and agree in dtype. A chain of
such calls costs the host a third of what the same chain of torch's functions would. None of them may write to a
tensor that has `known_values`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import device
from .device import KEY, aten

allocate = aten.empty_strided.default._op_dk


def kernel(operator: Any) -> Callable[..., Tensor]:
    return functools.partial(operator._op_dk, KEY)


@functools.lru_cache(maxsize=1024)
def contiguous_strides(size: tuple[int, ...]) -> tuple[int, ...]:
    strides, step = [], 1
    for length in reversed(size):
        strides.append(step)
        step *= length or 1
    return tuple(reversed(strides))


def empty(size: Sequence[int], dtype: torch.dtype = torch.float32, stride: Sequence[int] | None = None) -> Tensor:
    try:
        stride = contiguous_strides(tuple(size)) if stride is None else stride
        return allocate(KEY, size, stride, dtype=dtype, device=device.current())  # type: ignore[no-any-return]
    except RuntimeError as error:
        if "Could not allocate tensor" not in str(error):
            raise
        # Programs that look for the largest batch catch this type, or these words.
        raise torch.cuda.OutOfMemoryError(f"CUDA out of memory, on DirectML: {error}") from None


def cast(source: Tensor, dtype: torch.dtype) -> Tensor:
    """It may round toward zero, and goes by way of the CPU for bool and uint8."""
    return copy(source, empty(source.shape, dtype))


@functools.lru_cache(maxsize=256)
def constant(value: float, dtype: torch.dtype = torch.float32) -> Tensor:
    return copy(torch.tensor(value, dtype=dtype, device=device.CPU), empty((), dtype))


copy = kernel(aten._copy_from.default)
abs, neg, clamp = kernel(aten.abs.out), kernel(aten.neg.out), kernel(aten.clamp.out)
add, mul, bitwise_and = kernel(aten.add.out), kernel(aten.mul.out), kernel(aten.bitwise_and.Tensor_out)
mm, addmm = kernel(aten.mm.out), kernel(aten.addmm.out)
where, index_select = kernel(aten.where.self), kernel(aten.index_select.default)
threshold_backward = kernel(aten.threshold_backward.grad_input)
bmm, convolution = kernel(aten.bmm.out), kernel(aten.convolution_overrideable.default)
sum = kernel(aten.sum.IntList_out)
