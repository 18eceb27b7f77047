"""Operators that torch builds from others, in a way that does not hold on DirectML."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from devshim.runtime.fallback.calls import map_tensors

from .. import device, transfer
from ..device import aten

_MAX_KEPT_BIAS = 2**22


@functools.lru_cache(maxsize=2)
def _causal_bias(queries: int, keys: int) -> Tensor:
    """torch would build it afresh in each layer."""
    return torch.full((queries, keys), -math.inf, dtype=torch.float32, device=device.current()).triu_(1)


def _can_share_bias(query: Tensor, key: Tensor) -> bool:
    """A mode might make it a fake tensor."""
    fits = query.dtype is torch.float32 and min(query.dim(), key.dim()) > 1
    return fits and query.size(-2) * key.size(-2) <= _MAX_KEPT_BIAS and not torch._C._len_torch_dispatch_stack()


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
    if is_causal and mask is None and _can_share_bias(query, key):
        mask, is_causal = _causal_bias(query.size(-2), key.size(-2)), False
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
