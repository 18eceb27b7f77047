"""Extensions that use torch's C++ interface, as published ones do."""

from pathlib import Path

import pytest
import torch
from torch.utils.cpp_extension import load, load_inline

load("own", [Path(__file__).with_name("operators.cu")], extra_cuda_cflags=["-O3", "-res-usage"], is_python_module=False)


class ScaledSquare(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return torch.ops.own.forward(x, weight)

    @staticmethod
    def backward(ctx, upstream):
        return tuple(torch.ops.own.backward(upstream.contiguous(), *ctx.saved_tensors))


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-5), (torch.half, 1e-2), (torch.bfloat16, 8e-2)]
)
def test_values_and_gradients(dtype, tolerance, threads):
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    inputs = [torch.rand(shape, device="cuda", dtype=dtype, requires_grad=True) for shape in ((20, 70), 70)]
    x, weight = wide = [each.detach().double().requires_grad_() for each in inputs]
    upstream = torch.rand(20, 70, device="cuda", dtype=dtype)
    for _ in range(3):  # Later launches take the fast build.
        y = ScaledSquare.apply(*inputs)
        expected = x * x * weight
        found = [y, *torch.autograd.grad(y, inputs, upstream)]
        wanted = [expected, *torch.autograd.grad(expected, wide, upstream.double())]
        torch.testing.assert_close([each.double() for each in found], wanted, atol=tolerance, rtol=tolerance)
        assert y.is_cuda


def test_the_extensions_own_check():
    with pytest.raises(RuntimeError, match="x must be a contiguous CUDA tensor"):
        torch.ops.own.forward(torch.ones(2, 3, device="cuda").T, torch.ones(2, device="cuda"))


def test_constant_memory_and_a_launch_by_address():
    x = torch.ones(5, device="cuda")
    for by in (1, 2, 3):
        torch.ops.own.shift(x, by)
    assert x.tolist() == [19] * 5


@pytest.mark.parametrize("name", ["increment", "inferred_increment"])
def test_a_graph_replays_an_operator_that_does_not_declare_its_writes(name):
    x, graph = torch.ones(5, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        getattr(torch.ops.own, name)(x)
    assert x.tolist() == [1] * 5
    graph.replay()
    graph.replay()
    assert x.tolist() == [3] * 5


def test_cub_on_the_whole_device():
    keys, values = torch.randint(2**20, (3000,), device="cuda"), torch.randn(3000, device="cuda").double()
    order = (keys % 256).argsort(stable=True)
    sorted_keys, sums = torch.ops.own.sort_and_scan(keys, values, 8)
    assert torch.equal(sorted_keys, keys[order])
    torch.testing.assert_close(sums, values[order].cumsum(0))


def test_device_code_from_torchs_own_headers():
    torch.ops.own.total(x := torch.arange(96.0, device="cuda"))
    assert x[0] == 95 * 48


def test_load_inline():
    source = """
        __global__ void fill(int* x, int n) { if (threadIdx.x < n) x[threadIdx.x] = threadIdx.x * STEP; }
        torch::Tensor steps(int n) {
          auto x = torch::empty({n}, torch::dtype(torch::kInt).device("cuda"));
          fill<<<1, 32>>>(x.data_ptr<int>(), n);
          return x;
        }
    """
    declaration = "torch::Tensor steps(int n);"
    module = load_inline("inline", declaration, source, functions=["steps"], extra_cuda_cflags=["-DSTEP=3"])
    steps = module.steps(4)
    assert steps.tolist() == [0, 3, 6, 9] and steps.is_cuda
    assert torch.compile(lambda x: module.steps(4) + x, backend="eager")(steps).tolist() == [0, 6, 12, 18]
