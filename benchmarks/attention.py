"""Peak memory and time of attention where the device has no fused kernel: torch's own way beside devshim's chunks.

devshim run benchmarks/attention.py [--tokens 1000 10000] [--heads 2] [--width 64] [--process-memory]

Each figure comes from a new process. On the CPU the fused kernel is turned off, to stand for a device without one.
"""

import argparse
import json
import subprocess
import sys
import time

import psutil
import torch
from flash_attn import flash_attn_func
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from xformers.ops import memory_efficient_attention

WAYS = {
    "torch's math kernel": lambda q, k, v: torch.ops.aten._scaled_dot_product_attention_math.default.decompose(q, k, v)[
        0
    ],
    "scaled_dot_product_attention": scaled_dot_product_attention,
    "flash_attn_func": lambda *qkv: flash_attn_func(*(x.transpose(1, 2) for x in qkv)).transpose(1, 2),
    "memory_efficient_attention": lambda *qkv: memory_efficient_attention(*(x.transpose(1, 2) for x in qkv)).transpose(
        1, 2
    ),
}


def measure(way, tokens, heads, width, of_process):
    def attend(*qkv):
        with torch.no_grad(), sdpa_kernel(SDPBackend.MATH):
            return WAYS[way](*qkv)[0, 0, -1].cpu()

    attend(*(torch.randn(1, heads, 64, width).cuda() for _ in range(3)))
    q, k, v = (torch.randn(1, heads, tokens, width) for _ in range(3))
    qkv = [x.cuda() for x in (q, k, v)]
    torch.cuda.reset_peak_memory_stats()
    before = psutil.Process().memory_info().rss if of_process else torch.cuda.memory_allocated()
    start = time.perf_counter()
    last = attend(*qkv)
    seconds = time.perf_counter() - start
    peak = psutil.Process().memory_info().peak_wset if of_process else torch.cuda.max_memory_allocated()
    expected = (k[0, 0].double() @ q[0, 0, -1].double() / width**0.5).softmax(0) @ v[0, 0].double()
    torch.testing.assert_close(last.double(), expected, atol=1e-4, rtol=1e-4)
    return (peak - before) / 2**20, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1000, 10000])
    parser.add_argument("--heads", type=int, default=2)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--process-memory", action="store_true", help="on Windows, for a GPU that is software")
    parser.add_argument("--one", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        print(json.dumps(measure(options.one, options.tokens[0], options.heads, options.width, options.process_memory)))
        return
    print(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}, float32, {options.heads} heads of {options.width}"
    )
    for tokens in options.tokens:
        results = {}
        for way in WAYS:
            command = [sys.executable, __file__, *sys.argv[1:], "--tokens", str(tokens), "--one", way]
            child = subprocess.run(command, capture_output=True, text=True)
            if child.returncode:
                print(f"{tokens:>7} tokens  {way:30} failed: {child.stderr.strip().splitlines()[-1:]}")
                continue
            megabytes, seconds = results[way] = json.loads(child.stdout)
            line = f"{tokens:>7} tokens  {way:30} {megabytes:7.0f} MB {seconds:7.2f} s"
            if whole := results.get(next(iter(WAYS))):
                line += f"   {megabytes / max(whole[0], 1):.2f} of the memory, {seconds / whole[1]:.2f} of the time"
            print(line, flush=True)


if __name__ == "__main__":
    main()
