"""torch's math kernel for attention, called on one chunk of queries after another."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from devshim.runtime import dispatcher

from .._common.attention import chunk_height, distances, one_at_a_time, part_of

NAME = "_scaled_dot_product_attention_math"


def in_chunks(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, causal: bool, options: Any, height: int
) -> Tensor:
    chunk = functools.partial(one_chunk, dropout, causal, options, q.dtype)
    q, k, v = widened(q, k, v)
    run = one_at_a_time(chunk, q, k, v)
    return torch.cat([run(piece, k, v, mask, at * height) for at, piece in enumerate(torch.split(q, height, -2))], -2)


def one_chunk(
    dropout: float,
    causal: bool,
    options: Any,
    dtype: torch.dtype,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    top: int,
) -> Any:
    rows = slice(top, top + q.shape[-2])
    columns = slice(0, min(rows.stop, k.shape[-2]) if causal else k.shape[-2])
    if mask is not None and mask.dim() >= 2:
        mask = part_of(mask, rows, columns)
    if causal:
        k, v, hidden = k[..., columns, :], v[..., columns, :], distances(rows, columns, q.device) > 0
        future = torch.zeros_like(hidden, dtype=q.dtype).masked_fill_(hidden, -math.inf)
        mask = future if mask is None else mask + future
    return original(q, k, v, mask, dropout, False, **options)[0].to(dtype)


def original(*args: Any, **options: Any) -> Any:
    return dispatcher.operator(NAME)._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **options)


def widened(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Once, not in each chunk. The chunks' gradients are then summed in float32 too."""
    if q.dtype == k.dtype == v.dtype and q.dtype.itemsize == 2 and _computes_wide():
        return q.float(), k.float(), v.float()
    return q, k, v


def _computes_wide() -> bool:
    """As torch does since 2.5, unless it is told not to."""
    allows_narrow = getattr(torch.backends.cuda, "fp16_bf16_reduction_math_sdp_allowed", None)
    return allows_narrow is None or not allows_narrow()


def height_for(q: Tensor, k: Tensor) -> int | None:
    """None for a call that is small."""
    queries, keys = q.shape[-2], k.shape[-2]
    planes = max(math.prod(q.shape[:-2]), math.prod(k.shape[:-2]))
    return height if planes * keys and queries > (height := chunk_height(planes, keys)) else None
