"""Checks the Triton kernel. The argument is `interpret`, `compile` (for AMD GPUs) or `gpu` (on a real one)."""

import inspect
import sys

import torch
import triton
from packing import FORMATS, relative_error, sample
from triton.backends.compiler import GPUTarget

from devshim.kernels import gpu, triton_kernel

TYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
TYPES |= {torch.int8: "i8", torch.uint8: "u8", torch.int32: "i32"}


def check_results(device):
    gpu.try_kernel(device)
    for seed, name in enumerate(FORMATS):
        weight = sample(name, 96, 160, 32, seed=seed, zero_format=("v1", "v1_unwrapped", "v2")[seed % 3])
        for tokens, transposed, dtype in (
            (1, False, torch.float16),
            (5, False, torch.float16),
            (3, True, torch.float32),
        ):
            matrix = weight.matrix if transposed else weight.matrix.T
            x = torch.randn(tokens, len(matrix)).to(dtype)
            out = triton_kernel.multiply(x.to(device), weight.to(device).weight, transposed)
            assert relative_error(out, x.double() @ matrix) < (1e-5 if dtype is torch.float32 else 1e-3), (name, tokens)


def check_compiling():
    targets = [GPUTarget("hip", "gfx1100", 32), GPUTarget("hip", "gfx90a", 64), GPUTarget("hip", "gfx1201", 32)]
    names = list(inspect.signature(triton_kernel.multiply_kernel.fn).parameters)
    # Each layout, both forms and every dtype, spread over the targets.
    cases = [("int4", 1), ("int4", 8), ("baichuan", 1), ("desc_act3", 8), ("awq", 8), ("nested", 1)]
    for at, (name, tokens) in enumerate(cases):
        x = torch.ones(tokens, 64, dtype=(torch.float32, torch.float16, torch.float16, torch.bfloat16)[at % 4])
        values, constants = triton_kernel.arguments(x, x, sample(name, 64, 64).weight, transposed=at == 4)
        types = [f"*{TYPES[value.dtype]}" if torch.is_tensor(value) else "i32" for value in values]
        signature = dict(zip(names, types + ["constexpr"] * len(constants), strict=True))
        source = triton.compiler.ASTSource(triton_kernel.multiply_kernel, signature, constants)
        assert triton.compile(source, target=targets[at % 3]).asm["hsaco"].startswith(b"\x7fELF")


torch.manual_seed(0)
if sys.argv[1] == "compile":
    check_compiling()
else:
    check_results({"interpret": "cpu", "gpu": "cuda"}[sys.argv[1]])
