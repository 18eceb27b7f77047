"""Typical CUDA C++ kernels on the CPU, beside plain torch on the same threads. A ratio below 1 is faster than torch.

    devshim run benchmarks/cuda_kernels.py

It also times the build of a small extension.
"""

import argparse
import os
import re
import tempfile
from pathlib import Path

import cupy
import torch
import torch.nn.functional as F
from kernel_timing import compare, cpu_time, seconds
from torch.utils.cpp_extension import load_inline

CODE = Path(__file__).with_suffix(".cu").read_text()
MODULE = cupy.RawModule(code=CODE, name_expressions=re.findall(r"(?m)^KERNEL (\w+)", CODE))
SMALL_EXTENSION = """
__global__ void twice_kernel(float* x) { x[threadIdx.x] *= 2; }
void twice(torch::Tensor x) { twice_kernel<<<1, x.numel()>>>(x.data_ptr<float>()); }
"""


def kernel(name, grid, block, make_output, *sizes):
    """A function that launches it on its inputs, a new output and the sizes."""

    def launch(*inputs):
        output = make_output(*inputs)
        MODULE.get_function(name)(grid, block, [*(each.data_ptr() for each in (*inputs, output)), *sizes])
        return output

    return launch


def like_first(first, *others):
    return torch.empty_like(first)


def plain_rotary(x, cos, sin):
    a, b = x.float().unbind(-1)
    return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).to(x.dtype)


def plain_rms_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def plain_recurrence(decay, x):
    states = [torch.zeros_like(x[:, 0])]
    for factor, step in zip(decay.exp().neg().exp().unbind(1), x.unbind(1), strict=True):
        states.append(states[-1] * factor + step)
    return torch.stack(states[1:], 1)


def cases():
    def randn(*shape):
        return torch.randn(*shape, device="cuda")

    def zeros(*shape, dtype=torch.float32):
        return lambda *inputs: torch.zeros(shape, dtype=dtype, device="cuda")

    yield (
        "Bias and leaky ReLU, 8x64x64x64",
        kernel("bias_leaky_relu", (8192,), (256,), like_first, 4096, 64, 1 << 21),
        lambda x, bias: F.leaky_relu(x + bias[:, None, None], 0.2) * 1.4,
        [randn(8, 64, 64, 64), randn(64)],
    )
    yield (
        "Rotary embedding, 512x2048 bf16",
        kernel("rotary", (512,), (256,), like_first, 1024),
        plain_rotary,
        [randn(512, 1024, 2).bfloat16(), *randn(2, 512, 1024)],
    )
    yield (
        "RMSNorm, 512x4096 bf16",
        kernel("rms_norm", (512,), (256,), like_first, 4096),
        plain_rms_norm,
        [randn(512, 4096).bfloat16(), randn(4096).bfloat16()],
    )
    yield (
        "Softmax, 512x4096",
        kernel("softmax", (512,), (256,), like_first, 4096),
        lambda x: x.softmax(1),
        [randn(512, 4096)],
    )
    yield (
        "Causal convolution, 2x512x2048",
        kernel("causal_conv", (1024,), (128,), like_first, 512, 2048),
        lambda x, weight: F.conv1d(F.pad(x, (3, 0)), weight, groups=512),
        [randn(2, 512, 2048), randn(512, 1, 4)],
    )
    yield (
        "Recurrence, 2x512x768",
        kernel("recurrence", (24, 2), (32,), like_first, 512, 768),
        plain_recurrence,
        randn(2, 2, 512, 768),
    )
    yield (
        "Nearest points, 4096x4096",
        kernel("nearest", (16,), (256,), zeros(4096), 4096),
        lambda a, b: torch.cdist(a, b).amin(1),
        randn(2, 4096, 3),
    )
    yield (
        "Bilinear sampling, 64x16384",
        kernel("sample", (64, 64), (256,), zeros(64, 16384), 128, 16384),
        lambda image, points: F.grid_sample(image, points, align_corners=True)[0, :, 0],
        [randn(1, 64, 128, 128), randn(1, 1, 16384, 2).tanh()],
    )
    maxima = zeros(1000, 64, dtype=torch.int32)
    yield (
        "Scatter with atomics, 32768x64",
        kernel("scatter_max", (32768,), (64,), maxima),
        lambda x, rows: maxima().scatter_reduce_(0, rows[:, None].expand_as(x), x, "amax"),
        [(randn(32768, 64) * 100).int(), torch.randint(1000, (32768,), device="cuda")],
    )
    yield "Tiled matmul, 512^3", kernel("matmul", (32, 32), (16, 16), like_first, 512), torch.matmul, randn(2, 512, 512)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=15, help="the best of this many calls counts")
    parser.add_argument("--no-build", action="store_true", help="leave out the small extension")
    options = parser.parse_args()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    compare("CUDA C++", cases(), options.repeats)
    if not options.no_build:
        module = load_inline("small", "void twice(torch::Tensor x);", SMALL_EXTENSION, functions=["twice"])
        took = seconds(module.twice, [torch.ones(4, device="cuda")], cpu_time)
        print(f"A small extension builds in {took:.0f} s of CPU time")


if __name__ == "__main__":
    # An empty cache, so that everything is built.
    with tempfile.TemporaryDirectory() as os.environ["DEVSHIM_CACHE_DIR"]:
        main()
