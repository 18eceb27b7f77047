"""torch's last resort for scaled_dot_product_attention, a chunk of queries at a time.

torch calls this operator only when no fused kernel serves, so attention that has one never comes here.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from devshim.patcher import Patcher
from devshim.runtime import dispatcher

from .attention import chunk_height, distances, one_at_a_time, part_of

_NAME = "_scaled_dot_product_attention_math"


def install(patcher: Patcher, key: str) -> None:
    """`key` is a device's dispatch key."""
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    kernel = functools.partial(_attend, functools.partial(dispatcher.operator(_NAME)._op_dk, composite))
    # Autograd sees the operators inside, as it does without this. Inference mode skips its key.
    for each in (f"Autograd{key}", key):
        dispatcher.register(patcher, each, {_NAME: kernel})


def _attend(
    native: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    dropout_mask: Tensor | None = None,
    **options: Any,
) -> Any:
    height = _height(q, k, mask) if dropout_mask is None and not (causal and mask is not None) else None
    if height is None:
        return native(q, k, v, mask, dropout, causal, dropout_mask, **options)
    dtype = q.dtype
    if dtype == k.dtype == v.dtype and dtype.itemsize == 2 and _computes_wide():
        # Once, not in each chunk. The chunks' gradients are then summed in float32 too.
        q, k, v = q.float(), k.float(), v.float()

    def chunk(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, top: int) -> Any:
        rows = slice(top, top + q.shape[-2])
        columns = slice(0, min(rows.stop, k.shape[-2]) if causal else k.shape[-2])
        if causal:
            k, v, hidden = k[..., columns, :], v[..., columns, :], distances(rows, columns, q.device) > 0
            mask = torch.zeros_like(hidden, dtype=q.dtype).masked_fill_(hidden, -math.inf)
        elif mask is not None and mask.dim() >= 2:
            mask = part_of(mask, rows, columns)
        return native(q, k, v, mask, dropout, False, **options)[0].to(dtype)

    run = one_at_a_time(chunk, q, k, v)
    out = torch.cat([run(piece, k, v, mask, at * height) for at, piece in enumerate(torch.split(q, height, -2))], -2)
    return out, out.new_empty(0)  # The second result is the weights, which scaled_dot_product_attention drops.


def _computes_wide() -> bool:
    """As torch does since 2.5, unless it is told not to."""
    allows_narrow = getattr(torch.backends.cuda, "fp16_bf16_reduction_math_sdp_allowed", None)
    return allows_narrow is None or not allows_narrow()


def _height(q: Tensor, k: Tensor, mask: Tensor | None) -> int | None:
    """None for a call that is small, or that torch should refuse in its own words, or whose sizes are symbols."""
    if q.dim() < 2 or k.dim() < 2 or not all(type(size) is int for size in (*q.shape, *k.shape)):
        return None
    queries, keys = q.shape[-2], k.shape[-2]
    planes = max(math.prod(q.shape[:-2]), math.prod(k.shape[:-2]))
    if not planes * keys or queries <= (height := chunk_height(planes, keys)):
        return None
    if mask is not None and mask.dim() >= 2 and (mask.shape[-2] not in (1, queries) or mask.shape[-1] not in (1, keys)):
        return None
    return height
