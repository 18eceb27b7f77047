"""The Triton kernel on a GPU, beside the plain kernel and a dense float16 product."""

import itertools
import sys
from pathlib import Path

import torch
from triton.testing import do_bench

from devshim.kernels import product, tiled, triton_kernel

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from packing import sample

SIZE = 4096


def measure(weight, dense, tokens):
    """Microseconds. `do_bench` clears the GPU's cache before each call."""
    x = torch.randn(tokens, SIZE, device="cuda").half()
    contenders = (
        lambda: triton_kernel.multiply(x, weight, False),
        lambda: tiled.multiply(x, weight, False, weight.rows),
        lambda: x @ dense.T,
    )
    return [do_bench(contender, return_mode="median") * 1e3 for contender in contenders]


print(f"{torch.cuda.get_device_name()}, {SIZE} to {SIZE}, µs\n\n| Format | Tokens | Triton | Plain | Dense float16 |")
print("|---|--:|--:|--:|--:|")
for name, group in (("int4", 128), ("gptq4", 128), ("desc_act4", 128), ("awq", 128), ("nf4", 64)):
    weight = sample(name, SIZE, SIZE, group).to("cuda").weight
    for dense, tokens in itertools.product([product.dense(weight, torch.float16)], (1, 8, 64)):
        print(f"| {name} | {tokens} | " + " | ".join(f"{t:.0f}" for t in measure(weight, dense, tokens)) + " |")
