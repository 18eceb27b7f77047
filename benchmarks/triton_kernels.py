"""Typical Triton kernels on the CPU, beside plain torch on the same threads. A ratio below 1 is faster than torch.

    devshim run benchmarks/triton_kernels.py

With CC=none it times the engine that needs no compiler.
"""

import argparse
import os
import tempfile

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from kernel_timing import compare


@triton.jit
def add_kernel(x, y, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n) + tl.load(y + at, at < n), at < n)


def add(x, y):
    add_kernel[(triton.cdiv(len(x), 1024),)](x, y, out := torch.empty_like(x), len(x), 1024)
    return out


@triton.jit
def swiglu_kernel(gate, up, out, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(gate + at).to(tl.float32)
    tl.store(out + at, values * tl.sigmoid(values) * tl.load(up + at))


def swiglu(gate, up):
    swiglu_kernel[(len(gate),)](gate, up, out := torch.empty_like(gate), gate.shape[1])
    return out


@triton.jit
def softmax_kernel(x, out, n, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    values = tl.load(x + tl.program_id(0) * n + columns, columns < n, float("-inf"))
    weights = tl.exp(values - tl.max(values, 0))
    tl.store(out + tl.program_id(0) * n + columns, weights / tl.sum(weights, 0), columns < n)


def softmax(x):
    softmax_kernel[(len(x),)](x, out := torch.empty_like(x), x.shape[1], triton.next_power_of_2(x.shape[1]))
    return out


@triton.jit
def rms_norm_kernel(x, weight, out, N: tl.constexpr):
    columns = tl.arange(0, N)
    values = tl.load(x + tl.program_id(0) * N + columns).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values) / N + 1e-6)
    tl.store(out + tl.program_id(0) * N + columns, values * scale * tl.load(weight + columns))


def rms_norm(x, weight):
    rms_norm_kernel[(len(x),)](x, weight, out := torch.empty_like(x), len(weight))
    return out


def plain_rms_norm(x, weight):
    return F.rms_norm(x, weight.shape, weight, 1e-6)


@triton.jit
def cross_entropy_kernel(logits, labels, losses, n, BLOCK: tl.constexpr):
    row, top, total = logits + tl.program_id(0) * n, float("-inf"), 0.0
    for start in range(0, n, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(row + columns, columns < n, float("-inf"))
        new_top = tl.maximum(top, tl.max(values))
        top, total = new_top, total * tl.exp(top - new_top) + tl.sum(tl.exp(values - new_top))
    tl.store(losses + tl.program_id(0), top + tl.log(total) - tl.load(row + tl.load(labels + tl.program_id(0))))


def cross_entropy(logits, labels):
    cross_entropy_kernel[(len(logits),)](logits, labels, losses := logits.new_empty(len(logits)), logits.shape[1], 4096)
    return losses


@triton.jit
def quantize_kernel(x, out, scales, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at).to(tl.float32)
    scale = tl.max(tl.abs(values)) / 448
    tl.store(out + at, values / scale)
    tl.store(scales + tl.program_id(0), scale)


def quantize(x):
    out = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    quantize_kernel[(len(x),)](x, out, x.new_empty(len(x), dtype=torch.float32), x.shape[1])
    return out


def plain_quantize(x):
    x = x.float()
    return (x / (x.abs().amax(1, keepdim=True) / 448)).to(torch.float8_e4m3fn)


@triton.jit
def store_rows_kernel(rows, slots, cache, N: tl.constexpr):
    columns = tl.arange(0, N)
    tl.store(cache + tl.load(slots + tl.program_id(0)) * N + columns, tl.load(rows + tl.program_id(0) * N + columns))


def store_rows(cache, slots, rows):
    store_rows_kernel[(len(rows),)](rows, slots, cache, rows.shape[1])
    return cache


@triton.jit
def matmul_kernel(a, b, out, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    m, n, k = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BN + tl.arange(0, BN), tl.arange(0, BK)
    left, right = a + m[:, None] * K + k[None, :], b + k[:, None] * N + n[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for done in range(0, K, BK):
        total += tl.dot(tl.load(left, k[None, :] < K - done, 0.0), tl.load(right, k[:, None] < K - done, 0.0))
        left += BK
        right += BK * N
    tl.store(out + m[:, None] * N + n[None, :], total)


def matmul(a, b):
    out = a.new_empty(len(a), b.shape[1])
    matmul_kernel[(len(a) // 128, b.shape[1] // 128)](a, b, out, b.shape[1], len(b), 128, 128, 32)
    return out


@triton.jit
def attention_kernel(q, k, v, out, T, D: tl.constexpr, B: tl.constexpr):
    line, start = tl.arange(0, B), tl.program_id(0) * B
    at = tl.program_id(1) * T * D + line[:, None] * D + tl.arange(0, D)[None, :]
    queries = tl.load(q + at + start * D)
    top, total, sums = tl.full((B,), -1e30, tl.float32), tl.zeros((B,), tl.float32), tl.zeros((B, D), tl.float32)
    for first in range(0, start + B, B):
        scores = tl.dot(queries, tl.load(k + at + first * D).T) * D**-0.5
        scores = tl.where(start + line[:, None] >= first + line[None, :], scores, -1e30)
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        sums = sums * decay[:, None] + tl.dot(weights.to(queries.dtype), tl.load(v + at + first * D))
        top, total = new_top, total * decay + tl.sum(weights, 1)
    tl.store(out + at + start * D, sums / total[:, None])


def attention(q, k, v):
    _, heads, length, width = q.shape
    attention_kernel[(length // 64, heads)](q, k, v, out := torch.empty_like(q), length, width, 64)
    return out


def cases():
    def randn(*shape, dtype=torch.float32):
        return torch.randn(*shape, device="cuda").to(dtype)

    def plain_cross_entropy(logits, labels):
        return F.cross_entropy(logits, labels, reduction="none")

    def plain_store_rows(cache, slots, rows):
        return cache.index_copy_(0, slots, rows)

    def plain_attention(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    bf16, slots = torch.bfloat16, torch.randperm(4096, device="cuda")[:1024]
    yield "Add, 4M", add, torch.add, randn(2, 1 << 22)
    yield "SwiGLU, 512x2048 bf16", swiglu, lambda gate, up: F.silu(gate) * up, randn(2, 512, 2048, dtype=bf16)
    yield "Softmax, 1823x781", softmax, lambda x: x.softmax(1), [randn(1823, 781)]
    yield "RMSNorm, 512x2048 bf16", rms_norm, plain_rms_norm, [randn(512, 2048, dtype=bf16), randn(2048, dtype=bf16)]
    yield "Cross-entropy, 128x32000", cross_entropy, plain_cross_entropy, [randn(128, 32000), slots[:128]]
    yield "To fp8 by blocks, 4096x128", quantize, plain_quantize, [randn(4096, 128, dtype=bf16)]
    cache, rows = randn(4096, 1024, dtype=bf16), randn(1024, 1024, dtype=bf16)
    yield "KV cache, 1024 tokens bf16", store_rows, plain_store_rows, [cache, slots, rows]
    yield "Matmul, 1024^3", matmul, torch.matmul, randn(2, 1024, 1024)
    yield "Matmul, 1024^3 bf16", matmul, torch.matmul, randn(2, 1024, 1024, dtype=bf16)
    yield "Causal attention, 4x1024x64 fp16", attention, plain_attention, randn(3, 1, 4, 1024, 64, dtype=torch.float16)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=15, help="the best of this many calls counts")
    repeats = parser.parse_args().repeats
    print(f"torch {torch.__version__}, Triton {triton.__version__}, {torch.get_num_threads()} threads\n")
    compare("Triton", cases(), repeats)


if __name__ == "__main__":
    # An empty cache, so that each first launch compiles.
    with tempfile.TemporaryDirectory() as os.environ["DEVSHIM_CACHE_DIR"]:
        main()
