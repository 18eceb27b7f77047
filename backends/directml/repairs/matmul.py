"""Matrix products that DirectML lacks, in terms of those that it has."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from devshim.runtime.fallback.calls import Call
from devshim.runtime.fallback.repairs import Repair

from .. import float16, raw
from ..device import FLOATS, MAX_DIMENSIONS, aten, inside_kernel, without_autocast
from ..tensor_subclasses import dml_view
from .helpers import MISSING, floats, is_inference, is_plain

_composite_linear = functools.partial(aten.linear.default._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd)


def _are_fit(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    dtype = x.dtype
    if not (dtype in FLOATS and is_plain(x, dtype) and is_plain(weight, dtype) and x.numel() and weight.numel()):
        return False
    if dtype is torch.float16 and not float16.products_are_exact():
        return False
    shapes_agree = weight.dim() == 2 and x.dim() <= MAX_DIMENSIONS and x.shape[-1:] == weight.shape[1:]
    return shapes_agree and (bias is None or (is_plain(bias, dtype) and bias.shape == weight.shape[:1]))


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """torch's own would cross into Python for the product, its result and each of three views."""
    if not (is_inference() and _are_fit(x, weight, bias)):
        return _composite_linear(x, weight, bias)
    outputs, inputs = weight.shape
    rows, shape = x.numel() // inputs, (*x.shape[:-1], outputs)
    operands = dml_view(x, (rows, inputs), (inputs, 1)), dml_view(weight, (inputs, outputs), (1, inputs))
    out = raw.empty((rows, outputs), x.dtype)
    with inside_kernel:
        result = raw.mm(*operands, out=out) if bias is None else raw.addmm(bias, *operands, out=out)
    return dml_view(result, shape, raw.contiguous_strides(shape))


def _addmv(call: Call) -> Tensor:
    return scaled_sum(call, torch.mm(call.mat, call.vec[:, None])[:, 0])


def _addbmm(call: Call) -> Tensor:
    return scaled_sum(call, torch.bmm(call.batch1, call.batch2).sum(0))


def scaled_sum(call: Call, product: Tensor) -> Tensor:
    product = product if call.alpha == 1 else product * call.alpha
    # With beta=0, even a NaN in the input is ignored.
    return torch.add(product, call.self, alpha=call.beta) if call.beta else product


def _scaled_mm(
    left: Tensor,
    right: Tensor,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    scale_result: Tensor | None = None,
    use_fast_accum: bool = False,
) -> tuple[Tensor, Tensor]:
    """The product of float8 matrices, and its largest size. This torch has no kernel for the CPU either."""
    with without_autocast():
        product = torch.mm(left.float(), right.float())
    for scale in (scale_a, scale_b):
        product = product if scale is None else product * scale
    product = product if bias is None else product + bias
    peak, dtype = product.abs().max() if product.numel() else product.new_zeros(()), out_dtype or left.dtype
    if dtype.itemsize == 1:
        # cuBLAS scales only a float8 result, and saturates it.
        product = product if scale_result is None else product * scale_result
        product = product.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return product.to(dtype), peak


KERNELS: dict[str, Callable[..., Any]] = {"_scaled_mm": _scaled_mm, "linear": _linear}

REPAIRS = [
    # The CPU then raises torch's own error.
    Repair("mm addmm bmm baddbmm dot", "mixed dtypes are not refused", lambda c: len({x.dtype for x in c.inputs}) > 1),
    Repair("addmv", MISSING, floats, _addmv),
    Repair("addbmm", MISSING, floats, _addbmm),
    Repair("linear", "out= needs a batch", None, lambda c: torch.nn.functional.linear(c.input, c.weight, c.bias)),
    Repair("vdot", MISSING, floats, lambda c: torch.dot(c.self, c.other)),
]
