"""Operators that torch builds from others, in a way that does not hold on DirectML."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from devshim.runtime.fallback.calls import map_tensors

from .. import device, raw, transfer
from ..device import aten
from ..tensor_subclasses import OffsetView, dml_tensor, dml_view
from .helpers import is_inference

_MAX_KEPT_BIAS = 2**22
_softmax = raw.kernel(aten._softmax.out)


@functools.lru_cache(maxsize=2)
def _causal_bias(queries: int, keys: int) -> Tensor:
    """torch would build it afresh in each layer."""
    return torch.full((queries, keys), -math.inf, dtype=torch.float32, device=device.current()).triu_(1)


def _can_share_bias(query: Tensor, key: Tensor) -> bool:
    """A mode might make it a fake tensor."""
    fits = query.dtype is torch.float32 and min(query.dim(), key.dim()) > 1
    return fits and query.size(-2) * key.size(-2) <= _MAX_KEPT_BIAS and not torch._C._len_torch_dispatch_stack()


def _are_plain_heads(query: Tensor, key: Tensor, value: Tensor) -> bool:
    for each in (query, key, value):
        is_own = type(each) in (Tensor, OffsetView) and device.holds(each)
        if not (is_own and each.dtype is torch.float32 and each.dim() == 4 and each.numel()):
            return False
    return key.shape[:3] == value.shape[:3] and key.shape[:2] == query.shape[:2] and key.size(3) == query.size(3)


def _attend_unguarded(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float | None) -> Tensor:
    """torch's own would cross into Python for each product, each result and seven views."""
    (batch, heads, queries, width), (keys, outputs) = query.shape, value.shape[2:]
    count, query, key, value = batch * heads, dml_tensor(query), *(dml_tensor(x.contiguous()) for x in (key, value))
    with device.inside_kernel:
        scaled = raw.mul(query, width**-0.5 if scale is None else scale, out=raw.empty(query.shape))
        scaled = dml_view(scaled, (count, queries, width), (queries * width, width, 1))
        key = dml_view(key, (count, width, keys), (keys * width, 1, width))
        scores = raw.bmm(scaled, key, out=raw.empty((count, queries, keys)))
        scores = scores if bias is None else raw.add(scores, bias, out=scores)
        weights = _softmax(scores, 2, False, out=raw.empty(scores.shape))
        value = dml_view(value, (count, keys, outputs), (keys * outputs, outputs, 1))
        result = raw.bmm(weights, value, out=raw.empty((count, queries, outputs)))
    shape = batch, heads, queries, outputs
    return dml_view(result, shape, raw.contiguous_strides(shape))


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any = None,
    dropout: float = 0,
    is_causal: bool = False,
    **kwargs: Any,
) -> Any:
    """CUDA's fused kernels keep float16 scores in float32, where torch's plain one rounds them."""
    attend = aten.scaled_dot_product_attention.default.decompose
    is_half = query.dtype == key.dtype == value.dtype == torch.float16
    if is_half:
        wide = map_tensors(lambda x: x.float() if x.dtype is torch.float16 else x, (query, key, value, mask))
        query, key, value, mask = wide
    is_unmasked = mask is None
    if is_causal and is_unmasked and _can_share_bias(query, key):
        mask, is_causal = _causal_bias(query.size(-2), key.size(-2)), False
    if is_unmasked and not (is_causal or dropout) and is_inference() and _are_plain_heads(query, key, value):
        result = _attend_unguarded(query, key, value, mask, kwargs.get("scale"))
    else:
        result = attend(query, key, value, mask, dropout, is_causal, **kwargs)
    return result.half() if is_half else result


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """torch would call a fused kernel, which DirectML lacks."""
    return v * (g / torch.norm_except_dim(v, 2, dim))


def silu_backward(gradient: Tensor, x: Tensor) -> Tensor:
    """torch's would take twice the operators."""
    wide = x.float()
    gate = torch.sigmoid(wide)
    result: Tensor = gradient * (gate + aten.sigmoid_backward.default(wide, gate))
    return result.to(torch.result_type(gradient, x))


def _computed_and_stored(operator: Any, outs: list[str], /, *args: Any, **kwargs: Any) -> Any:
    """torch's own `out=` form reads the storage, or calls the CPU's kernel without asking the dispatcher."""
    targets = [kwargs.pop(name) for name in outs]
    result = operator(*args, **kwargs)
    return transfer.store(targets[0], result) if len(outs) == 1 else tuple(map(transfer.store, targets, result))


KERNELS: dict[str, Callable[..., Any]] = {
    "scaled_dot_product_attention": _attention,
    "_weight_norm": _weight_norm,
    "silu_backward": silu_backward,
    "diag.out": functools.partial(_computed_and_stored, torch.diag, ["out"]),
    "matmul.out": functools.partial(_computed_and_stored, torch.matmul, ["out"]),
    "nanmean.out": functools.partial(_computed_and_stored, aten.nanmean.default, ["out"]),
    "mode.values": functools.partial(_computed_and_stored, aten.mode.default, ["values", "indices"]),
    "empty.out": lambda size, out, memory_format=None: out.resize_(size),
}
