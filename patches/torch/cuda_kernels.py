"""Plain versions of CUDA's matmuls: with `out_dtype`, grouped in FP8, and in 4 bits. It registers the others too."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from devshim.core.logging import located
from devshim.core.patcher import Patcher
from devshim.core.state import state
from devshim.errors import NeedsCudaError
from devshim.runtime import dispatcher

from . import cuda_attention, cuda_layers

# The most weights that are unpacked at once.
_TILE = 2**20


def install(patcher: Patcher) -> None:
    kernels: dict[str, dispatcher.Kernel] = {"_convert_weight_to_int4pack": _pack, "_weight_int4pack_mm": _int4_mm}
    for name in ("mm", "bmm", "addmm", "baddbmm"):
        kernels[f"{name}.dtype"] = kernels[f"{name}.dtype_out"] = functools.partial(_with_out_dtype, name)
    if state.backend.shares_host_memory:
        kernels |= cuda_attention.KERNELS | cuda_layers.KERNELS | {"_scaled_grouped_mm": _scaled_grouped_mm}
        kernels |= dict.fromkeys(("_scaled_grouped_mm_v2", "_scaled_grouped_mm_v2.out"), _grouped_mm_by_recipe)
    # An older torch lacks some of these, and has others for the CPU too.
    has_kernel, defined = torch._C._dispatch_has_kernel_for_dispatch_key, torch._C._dispatch_has_kernel
    missing = [name for name in kernels if defined(f"aten::{name}") and not has_kernel(f"aten::{name}", "CPU")]
    key = torch._C._dispatch_key_for_device(state.real_type)
    dispatcher.register(patcher, key, {name: functools.partial(_run, kernels[name]) for name in missing})


def _run(kernel: dispatcher.Kernel, *args: Any, out: Tensor | None = None, **kwargs: Any) -> Any:
    """Autocast has had its say on the operator, and must leave the steps of its kernel alone."""
    with torch.autocast(state.real_type, enabled=False):
        result = kernel(*args, **kwargs)
    return result if out is None else out.resize_(result.shape).copy_(result)


def _with_out_dtype(name: str, *args: Any, **scalars: Any) -> Tensor:
    *operands, dtype = args
    given = operands[-1].dtype
    if operands[-2].dtype != given:
        raise RuntimeError(f"input dtypes must be the same, and are {operands[-2].dtype} and {given}")
    if dtype != given and not (dtype is torch.float32 and given in (torch.float16, torch.bfloat16)):
        raise RuntimeError("out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs")
    result: Tensor = getattr(torch, name)(*(x.to(dtype) for x in operands), **scalars)
    return result


def _scaled_grouped_mm(
    a: Tensor,
    b: Tensor,
    row_scales: Tensor,
    column_scales: Tensor,
    ends: Tensor | None = None,
    bias: Tensor | None = None,
    result_scale: Tensor | None = None,
    dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """`ends` divides whichever operands are matrices: the rows of `a`, the columns of `b`, or what both share."""
    if row_scales.dtype is not torch.float32 or column_scales.dtype is not torch.float32:
        raise _no_block_scales()
    if bias is not None or result_scale is not None or dtype not in (None, torch.bfloat16):
        raise RuntimeError("_scaled_grouped_mm takes no bias and no scale_result, and gives only bfloat16")
    if (ends is None) != (a.dim() == b.dim() == 3):
        raise RuntimeError("_scaled_grouped_mm takes offs if, and only if, an operand is a matrix")

    def product(a: Tensor, b: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        return (a.float() @ b.float() * rows.unsqueeze(-1) * columns.unsqueeze(-2)).bfloat16()

    if ends is None:
        return product(a, b, row_scales, column_scales)
    groups = list(enumerate(itertools.starmap(slice, itertools.pairwise([0, *ends.tolist()]))))
    if a.dim() == b.dim():
        rows, columns = row_scales.view(len(ends), -1), column_scales.view(len(ends), -1)
        return torch.stack([product(a[:, part], b[part], rows[at], columns[at]) for at, part in groups])
    result = a.new_zeros(a.shape[-2], b.shape[-1], dtype=torch.bfloat16)
    for at, part in groups:
        if a.dim() == 2:
            result[part] = product(a[part], b[at], row_scales[part], column_scales[at])
        else:
            result[:, part] = product(a[at], b[:, part], row_scales[at], column_scales[part])
    return result


def _grouped_mm_by_recipe(a: Tensor, b: Tensor, *args: Any) -> Tensor:
    (scales_a, recipe_a, _, scales_b, recipe_b, _), optional = args[:6], args[6:]
    ends, bias, dtype, contracted = (*optional, None, None, None, None)[:4]
    if [*recipe_a, *recipe_b] != [torch.nn.functional.ScalingType.RowWise.value] * 2:
        raise _no_block_scales()
    if contracted and (contracted[0] % a.dim(), contracted[1] % b.dim()) != (a.dim() - 1, b.dim() - 2):
        raise RuntimeError("scaled_grouped_mm contracts only the last dimension of mat_a with the rows of mat_b")
    return _scaled_grouped_mm(a, b, scales_a[0], scales_b[0], ends, bias, None, dtype)


def _no_block_scales() -> NeedsCudaError:
    return NeedsCudaError(located("_scaled_grouped_mm with scales for blocks needs NVIDIA; use scales for rows"))


# The layout is that of NVIDIA's tensor cores, so that a checkpoint which was packed there is read rightly. Its shape
# is (tiles of 8 rows, tiles of columns, 8 rows x 4 threads, runs of 32 columns). Column 8i + 2t + e of a run is in
# the word of thread t, at nibble 4e + i.


def _pack(weight: Tensor, inner_tiles: int) -> Tensor:
    if weight.dim() != 2 or weight.dtype is not torch.uint8 or inner_tiles not in (2, 4, 8):
        raise RuntimeError("_convert_weight_to_int4pack takes a uint8 matrix, and innerKTiles of 2, 4 or 8")
    weight = torch.nn.functional.pad(weight, (0, -weight.shape[1] % (inner_tiles * 8), 0, -len(weight) % 8))
    codes = torch.stack([weight >> 4, weight & 15], -1).view(len(weight) // 8, 8, -1, inner_tiles // 2, 4, 4, 2)
    nibbles = codes.permute(0, 2, 1, 5, 3, 6, 4).reshape(len(codes), -1, 32, inner_tiles // 2, 4, 2)
    return (nibbles[..., 0] | nibbles[..., 1] << 4).view(torch.int32).squeeze(-1)


def _unpack(packed: Tensor) -> Tensor:
    pairs = packed.contiguous().view(torch.uint8)
    nibbles = torch.stack([pairs & 15, pairs >> 4], -1).view(*packed.shape[:2], 8, 4, packed.shape[3], 2, 4)
    return nibbles.permute(0, 2, 1, 4, 6, 3, 5).reshape(len(packed) * 8, -1)


def _int4_mm(x: Tensor, packed: Tensor, group_size: int, scales_and_zeros: Tensor) -> Tensor:
    if x.dim() != 2 or packed.dim() != 4 or packed.dtype is not torch.int32 or packed.shape[2] != 32:
        raise RuntimeError("_weight_int4pack_mm takes a matrix, and a weight from _convert_weight_to_int4pack")
    rows, columns = len(packed) * 8, packed.shape[1] * packed.shape[3] * 32
    if x.shape[1] != columns or scales_and_zeros.shape != (columns // group_size, rows, 2):
        shapes = f"an input of {tuple(x.shape)} and scales of {tuple(scales_and_zeros.shape)}"
        raise RuntimeError(f"{shapes} do not fit a weight of {rows} by {columns} in groups of {group_size}")
    height, wide, parts = max(1, _TILE // (8 * columns)), x.float(), []
    for tile, numbers in zip(packed.split(height), scales_and_zeros.split(8 * height, 1), strict=True):
        scales, zeros = numbers.float().permute(2, 1, 0).unsqueeze(-1)
        codes = _unpack(tile).float().unflatten(1, (-1, group_size))
        parts.append(wide @ torch.addcmul(zeros, codes - 8, scales).flatten(1).t())
    return torch.cat(parts, 1).to(x.dtype)
