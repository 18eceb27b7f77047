"""scaled_dot_product_attention without a fused kernel. DirectML has none, and the CPU's is turned off here."""

import pytest
import torch
from reference import ON_CPU, attention, autocast_tolerance, check, close, exact, random
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

pytest_plugins = ["shared_fixtures"]


@pytest.fixture(autouse=True)
def not_fused():
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        yield


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.elements = max([self.elements, *(x.numel() for x in tree_leaves(result) if torch.is_tensor(x))])
        return result


def defined(q, k, v, mask=None, is_causal=False, scale=None):
    bias = [None] * len(q) if mask is None else mask.expand(*q.shape[:3], k.shape[2])
    each = zip(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), bias, strict=True)
    outs = [attention(*qkv, lambda i, j: j <= i or not is_causal, added, scale)[0] for *qkv, added in each]
    return torch.stack(outs).transpose(1, 2)


@pytest.mark.parametrize(("queries", "keys"), [(10, 10), (9, 14), (13, 6)])
def test_it_matches_the_definition(small_chunks, queries, keys):
    qkv = random(2, 3, queries, 8), random(2, 3, keys, 8), random(2, 3, keys, 5)
    for options in ({}, {"is_causal": True, "scale": 0.5}):
        check(lambda *x, o=options: sdpa(*x, **o), lambda *x, o=options: defined(*x, **o), *qkv)
    for shape in [(queries, keys), (2, 1, 1, keys), (2, 3, queries, keys)]:
        check(sdpa, defined, *qkv, random(*shape))
    seen = (torch.rand(queries, keys) < 0.5) | (torch.arange(keys) == 0)
    check(lambda *x: sdpa(*x, seen.cuda()), lambda *x: defined(*x, seen.double().log()), *qkv)
    check(lambda *x: sdpa(*(each[0] for each in x)), lambda *x: defined(*x)[0], *qkv)
    with pytest.raises(RuntimeError):
        sdpa(*qkv, random(queries + 1, keys))


@pytest.mark.skipif(torch.__version__ >= "2.14", reason="this torch refuses the pair on every device")
@pytest.mark.parametrize(("queries", "keys"), [(2, 2), (9, 14), (13, 6)])
def test_a_mask_together_with_is_causal(small_chunks, queries, keys):
    def both(*x):
        return sdpa(*x, is_causal=True)

    qkv = random(2, 3, queries, 8), random(2, 3, keys, 8), random(2, 3, keys, 8)
    for shape in [(queries, keys), (2, 1, 1, keys)]:
        check(both, lambda *x: defined(*x, is_causal=True), *qkv, random(*shape))
    if ON_CPU:
        compiled = torch.compile(both, backend="aot_eager", fullgraph=True, dynamic=False)
        check(compiled, lambda *x: defined(*x, is_causal=True), *qkv, random(2, 1, 1, keys))


@pytest.mark.skipif(torch.__version__ < "2.5", reason="enable_gqa came in 2.5")
def test_grouped_heads(small_chunks):
    check(lambda *x: sdpa(*x, enable_gqa=True), defined, random(1, 4, 9, 8), random(1, 2, 7, 8), random(1, 2, 7, 8))


def test_16_bits_and_autocast(small_chunks):
    qkv = [random(1, 2, 12, 16, dtype=torch.float16) for _ in range(3)]
    assert check(sdpa, defined, *qkv, tolerance=4e-3).dtype == torch.float16
    with torch.autocast("cuda"):
        out = sdpa(qkv[0].float(), *qkv[1:])
    out.sum().backward()
    close(out, defined(*map(exact, qkv)), autocast_tolerance())


def test_dropout_drops_the_same_weights_in_the_backward_pass(small_chunks):
    q, v = random(1, 1, 16, 16), torch.eye(16)[None, None].cuda().requires_grad_()
    weights = sdpa(q, q, v, dropout_p=0.25)
    close(weights, defined(exact(q), exact(q), exact(v)) * (exact(weights) != 0) / 0.75)
    weights.sum().backward()
    close(v.grad[0, 0, :, 0], exact(weights).sum(2).flatten())


def test_the_largest_tensor_grows_linearly():
    def largest(tokens):
        x = torch.randn(1, 1, tokens, 4, device="cuda")
        with torch.no_grad(), Largest() as mode:
            sdpa(x, x, x)
        return mode.elements

    assert (largest(1100), largest(2200)) == (1024 * 1100, 1024 * 2200)


def test_torchs_layers_keep_nothing_quadratic_and_work_in_inference_mode(small_chunks):
    layer, x, kept = nn.MultiheadAttention(2, 1).cuda(), random(64, 1, 2), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t):
        out = layer(x, x, x, need_weights=False)[0]
    assert max(kept) < 64 * 64 / 8
    close(out, exact(layer(x, x, x)[0]))
    with torch.inference_mode():
        close(layer(x, x, x, need_weights=False)[0], exact(out))


@pytest.mark.skipif(not ON_CPU, reason="there torch.compile runs functions uncompiled")
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_and_transformed(small_chunks, dynamic):
    def causal(*qkv):
        with sdpa_kernel(SDPBackend.MATH):
            return sdpa(*qkv, is_causal=True)

    torch.compiler.reset()
    qkv = [random(2, 3, 9, 8) for _ in range(3)]
    compiled = torch.compile(causal, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    out = check(compiled, lambda *x: defined(*x, is_causal=True), *qkv)
    with torch.inference_mode():
        close(compiled(*qkv), exact(out))
    close(torch.vmap(causal)(*qkv), exact(out))
    expected = torch.autograd.grad(causal(*qkv).sum(), qkv[0])[0]
    close(torch.func.grad(lambda q: causal(q, *qkv[1:]).sum())(qkv[0]), exact(expected))


def test_second_derivatives(small_chunks):
    def slope(function):
        return lambda *qkv: torch.autograd.grad(function(*qkv).square().sum(), qkv[0], create_graph=True)[0]

    check(slope(sdpa), slope(defined), *(random(1, 2, 9, 4) for _ in range(3)))


@pytest.mark.skipif(not ON_CPU, reason="there torch.compile runs functions uncompiled")
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_attention_keeps_nothing_quadratic(small_chunks, dynamic):
    torch.compiler.reset()
    compiled, kept = torch.compile(lambda x: sdpa(x, x, x * 2, is_causal=True), dynamic=dynamic), []
    x = random(1, 2, 128, 4)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t):
        compiled(x)
    assert 0 < sum(kept) <= 4 * x.numel()
    check(compiled, lambda x: defined(x, x, x * 2, is_causal=True), x)


@pytest.mark.skipif(not ON_CPU, reason="there torch.compile runs functions uncompiled")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_compiled_inference_is_in_chunks_at_any_length(small_chunks, mode):
    def recording(graph, inputs):
        sizes.extend(x.numel() for node in graph.graph.nodes if torch.is_tensor(x := node.meta.get("val")))
        return graph

    torch.compiler.reset()
    sizes, backend = [], aot_autograd(fw_compiler=recording)
    compiled = torch.compile(lambda x: sdpa(x, x, x), backend=backend, dynamic=True)
    with mode():
        x = torch.randn(1, 2, 64, 4, device="cuda")
        close(compiled(x), defined(*[exact(x)] * 3))
    assert max(map(int, sizes)) == x.numel()


@pytest.mark.skipif(not ON_CPU, reason="there torch.compile runs functions uncompiled")
def test_compiled_masks_and_dropout_have_eagers_gradients(small_chunks):
    def twice(q, v, mask):
        return sdpa(q, q, v, mask, dropout_p=0.25) + sdpa(q, q, v, mask, dropout_p=0.25)

    torch.compiler.reset()
    inputs, results = (random(2, 2, 10, 8), random(2, 2, 10, 5), random(10, 10)), []
    for function in (torch.compile(twice), twice):
        torch.manual_seed(1)
        out = function(*inputs)
        results.append((out, torch.autograd.grad(out.square().sum(), inputs), torch.rand(1, device="cuda")))
    torch.testing.assert_close(*results)
