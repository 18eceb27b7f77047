"""Computes 16-bit matmuls and convolutions in float32, and returns the 16-bit type.

The kernels sit on the BackendSelect key, below autograd, so the backward pass gets them too and
the native kernel stays reachable for every other dtype.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from devshim.notices import report_compromise
from devshim.patcher import Patcher
from devshim.runtime import dispatcher

_SLOW_IN_16_BITS = [
    *("mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "_addmm_activation"),
    # Inductor calls these forms.
    *("mm.out", "addmm.out", "bmm.out", "baddbmm.out"),
    *("convolution", "convolution_backward"),
    *("_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_flash_attention_for_cpu_backward"),
]
# CUDA has 16-bit kernels for these, and the CPU has none.
_MISSING_IN_16_BITS = [
    *("avg_pool3d", "avg_pool3d_backward", "multi_margin_loss", "multi_margin_loss_backward"),
    *("_upsample_bilinear2d_aa", "_upsample_bilinear2d_aa_backward"),
    *("_upsample_bicubic2d_aa", "_upsample_bicubic2d_aa_backward"),
    *("grid_sampler_2d", "grid_sampler_2d_backward", "grid_sampler_3d", "grid_sampler_3d_backward"),
]
_16_BITS = frozenset({torch.float16, torch.bfloat16})


def install(patcher: Patcher, slow_dtypes: frozenset[torch.dtype]) -> None:
    kernels = dict.fromkeys(_MISSING_IN_16_BITS, _16_BITS)
    if slow_dtypes:
        kernels |= dict.fromkeys(_SLOW_IN_16_BITS, slow_dtypes)
    dispatcher.intercept(patcher, {name: _kernel(name, dtypes) for name, dtypes in kernels.items()})


def _kernel(name: str, dtypes: frozenset[torch.dtype]) -> Callable[..., Any]:
    # Attention returns its log-sum-exp in float32 whatever the inputs are, and takes it back so.
    attention = name.startswith("_scaled_dot_product")
    is_plain_matmul = name.removesuffix(".out") in ("mm", "addmm")
    narrowed = 1 if attention and not name.endswith("backward") else 3

    def widened(native: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        dtype = args[0].dtype
        if dtype not in dtypes or not args[0].is_cpu or (is_plain_matmul and _is_decoding(*args[-2:])):
            return native(*args, **kwargs)
        if not attention and any(isinstance(arg, torch.Tensor) and arg.dtype != dtype for arg in args):
            return native(*args, **kwargs)  # Mixed types are an error on a GPU too.
        report_compromise(
            f"{str(dtype).removeprefix('torch.')} matmuls and convolutions are computed in float32, "
            "which this CPU does much faster; tensors keep their dtype"
        )

        def widen(value: Any) -> Any:
            return value.float() if isinstance(value, torch.Tensor) and value.dtype == dtype else value

        out = kwargs.pop("out", None)
        if out is not None:
            kwargs["out"] = torch.empty(0, dtype=torch.float32, device="cpu")
        result = native(*map(widen, args), **{key: widen(value) for key, value in kwargs.items()})
        if out is not None:
            return out.resize_(result.shape).copy_(result)
        if isinstance(result, torch.Tensor):
            return result.to(dtype)
        return tuple(part.to(dtype) if part is not None and at < narrowed else part for at, part in enumerate(result))

    return widened


def _is_decoding(rows: torch.Tensor, weight: torch.Tensor) -> bool:
    """A row, or a few times a large Linear weight: torch sums that in float32 already, without a copy."""
    most_rows = 8 if weight.numel() >= 2**20 else 1
    return rows.dim() == weight.dim() == 2 and len(rows) <= most_rows and weight.stride(0) == 1
