"""Decides whether the Triton kernel serves a product on ROCm or CUDA."""

from __future__ import annotations

import functools
import importlib.util
import os

import torch
from torch import Tensor

from devshim.kernels import formats, gpu_probe, tiled
from devshim.kernels.weight import PackedWeight
from devshim.notices import say_once

# The kernel unpacks the weight once for each 16 tokens. Beyond this, expanding it once for BLAS does less work.
_MOST_TOKENS = 64
_TRIAL = "from devshim.kernels.gpu import try_kernel; try_kernel('cuda')"


def multiply(x: Tensor, weight: PackedWeight, transposed: bool) -> Tensor | None:
    """None where the plain kernel should do it."""
    # The kernel's indices into the weight have 32 bits.
    if len(x) > _MOST_TOKENS or weight.outputs * weight.inputs >= 2**31 or not triton_works():
        return None
    from devshim.kernels import triton_kernel

    weight.check_values()
    return triton_kernel.multiply(x, weight, transposed)


@functools.cache
def triton_works() -> bool:
    found = importlib.util.find_spec("triton")
    if found is None or found.origin is None:
        failure = "it is not installed"
    else:
        kernel = os.path.join(os.path.dirname(__file__), "triton_kernel.py")
        failure = gpu_probe.failure(_TRIAL, os.path.getmtime(found.origin), os.path.getmtime(kernel))
    if failure:
        say_once(
            f"quantized layers run in plain torch, which is slower, since Triton cannot serve this GPU ({failure})"
        )
    return not failure


def try_kernel(device: str) -> None:
    """Raise unless both forms of the kernel agree with the plain one, on a signed and on a grouped layout."""
    from devshim.kernels import triton_kernel

    generator = torch.Generator().manual_seed(0)

    def integers(dtype: torch.dtype, *shape: int) -> Tensor:
        limits = torch.iinfo(dtype)
        return torch.randint(limits.min, limits.max, shape, dtype=dtype, generator=generator).to(device)

    scales = torch.rand(2, 64, generator=generator).to(device, torch.float16)
    rowwise = formats.RowwiseWeight(integers(torch.int8, 64, 64), scales[0], 4)
    grouped = formats.GptqWeight(integers(torch.int32, 16, 64), scales, integers(torch.int32, 2, 8), None, 4, 64, "v1")
    for weight, tokens, dtype in (
        (grouped, 1, torch.float16),
        (rowwise, 8, torch.float16),
        (grouped, 8, torch.float32),
    ):
        x = torch.randn(tokens, 128, generator=generator).to(device, dtype)
        expected = tiled.multiply(x.float(), weight, False, weight.rows)
        error = (triton_kernel.multiply(x, weight, False) - expected).norm() / expected.norm()
        if not error < 2e-3:
            raise ArithmeticError(f"the Triton kernel is wrong by {error:.2g}")
