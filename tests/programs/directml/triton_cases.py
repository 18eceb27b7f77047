"""What is particular to Triton kernels on DirectML. It needs triton-windows: see `tests/backends/directml/run`."""

import pytest
import torch
import triton
import triton.language as tl

from devshim import DevshimError
from devshim.runtime.fallback import counter

pytestmark = pytest.mark.usefixtures("with_known_values")


@triton.autotune([triton.Config({"BLOCK": size}) for size in (8, 16)], key=[])
@triton.jit
def add_twice(x, out, n, step, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at * step, tl.load(out + at * step, at < n) + 2 * tl.load(x + at, at < n), at < n)


def launch(x, out):
    add_twice[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, out, len(x), out.stride(0))
    return out


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64, torch.int64, torch.uint8], ids=str)
def test_a_write_to_a_view_reaches_its_base(dtype):
    host = torch.arange(60).view(20, 3).to(dtype) + (2**40 + 1) * (dtype is torch.int64)
    x, cache = host[:, 0].contiguous().cuda(), host.cuda()
    counter.counts.clear()
    launch(x, cache[:, 1])
    assert [name for name, _ in counter.counts] == ["the Triton kernel add_twice"]
    host[:, 1] += 2 * host[:, 0]
    assert torch.equal(cache.cpu(), host) and torch.equal((cache != 0).cpu(), host != 0)


def test_only_what_is_written_is_copied_back(count):
    x, out = torch.ones(8).cuda(), torch.zeros(8).cuda()
    counts = count(lambda: launch(x, out))
    assert (counts.waits, counts.uploads) == (2, 1) and out.tolist() == [6] * 8


class Double(torch.autograd.Function):
    forward = backward = staticmethod(lambda ctx, x: launch(x.contiguous(), torch.zeros_like(x)))


def test_a_training_step_with_kernels_in_both_passes():
    weight = torch.nn.Parameter(torch.arange(20.0).cuda())
    doubled = Double.apply(weight)
    (doubled * doubled).sum().backward()
    torch.optim.SGD([weight], lr=0.25).step()
    assert weight.tolist() == [-at for at in range(20)]


def test_a_cuda_graph_replays_a_launch():
    x, total, graph = torch.ones(4).cuda(), torch.zeros(4).cuda(), torch.cuda.CUDAGraph()
    launch(x, torch.zeros(4).cuda())
    with torch.cuda.graph(graph):
        halved = launch(x + 1, total) / 2
    assert total.tolist() == [0] * 4
    for value in (2, 3):
        x.fill_(value)
        graph.replay()
    assert (total.tolist(), halved.tolist()) == ([14] * 4, [7] * 4)


def test_a_compiled_module_may_launch_a_kernel():
    class Model(torch.nn.Linear):
        def forward(self, x):
            return Double.apply(super().forward(x)).relu()

    model, x = Model(4, 4).cuda(), torch.randn(4).cuda()
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(model)(x).cpu(), (2 * (model.weight @ x + model.bias)).relu().cpu())


@triton.jit
def store_one(address):
    tl.store(address.to(tl.pointer_type(tl.float32)), 1.0)


def test_an_address_is_refused():
    with pytest.raises(DevshimError, match=r"triton_cases.py:\d+: the Triton kernel store_one finds tensors by their"):
        store_one[(1,)](torch.zeros(1).cuda().data_ptr())


@triton.jit
def first_bits(x, out):
    tl.store(out, tl.load(x.to(tl.pointer_type(tl.int16))))


def test_the_bits_of_bfloat16_are_refused():
    x, out = torch.ones(2, dtype=torch.bfloat16).cuda(), torch.zeros(1, dtype=torch.int32).cuda()
    assert launch(x, x.clone()).tolist() == [3, 3]
    for given in (x, triton.reinterpret(x, tl.bfloat16)):
        with pytest.raises(DevshimError, match="first_bits takes the bits of a tensor that may stand for a bfloat16"):
            first_bits[(1,)](given, out)
    first_bits[(1,)](x.half(), out)
    assert out.item() == 0x3C00
