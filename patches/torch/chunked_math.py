"""torch's last resort for scaled_dot_product_attention, a chunk of queries at a time.

torch calls this operator only when no fused kernel serves, so attention that has one never comes here.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from devshim.core.patcher import Patcher
from devshim.runtime import dispatcher

from .math_chunks import NAME, height_for, in_chunks, original
from .math_operator import attention


def install(patcher: Patcher, key: str) -> None:
    """`key` is a device's dispatch key."""
    # Autograd sees the operators inside, as it does without this. Inference mode skips its key.
    for each in (f"Autograd{key}", key):
        dispatcher.register(patcher, each, {NAME: _attend})


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    dropout_mask: Tensor | None = None,
    **options: Any,
) -> Any:
    if dropout_mask is not None or not _is_valid(q, k, mask, causal):
        return original(q, k, v, mask, dropout, causal, dropout_mask, **options)
    is_static = all(type(size) is int for size in (*q.shape, *k.shape))
    height = height_for(q, k) if is_static else None
    if _is_compiling(q) and (height is not None or not is_static):
        out = attention(q, k, v, mask, dropout, causal, options.get("scale"), options.get("enable_gqa", False))
    elif height is None and causal and mask is not None:
        out = in_chunks(q, k, v, mask, dropout, causal, options, max(1, q.shape[-2]))
    elif height is None:
        return original(q, k, v, mask, dropout, causal, None, **options)
    else:
        out = in_chunks(q, k, v, mask, dropout, causal, options, height)
    return out, out.new_empty(0)  # The second result is the weights, which scaled_dot_product_attention drops.


def _is_valid(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool) -> bool:
    """torch should refuse any other call in its own words."""
    if q.dim() < 2 or k.dim() < 2:
        return False
    # Before torch 2.14, CUDA's memory-efficient kernel applies a mask and `is_causal` together.
    if causal and mask is not None and not (q.dim() == 4 and mask.dim() >= 2 and mask.is_floating_point()):
        return False
    return mask is None or mask.dim() < 2 or (mask.shape[-2] in (1, q.shape[-2]) and mask.shape[-1] in (1, k.shape[-2]))


def _is_compiling(q: Tensor) -> bool:
    """An export is left out, as it must run without devshim."""
    if not is_fake(q) or torch._C._are_functorch_transforms_active():
        return False
    is_exporting = getattr(torch.compiler, "is_exporting", lambda: False)
    return torch._guards.CompileContext.try_get() is not None and not is_exporting()
