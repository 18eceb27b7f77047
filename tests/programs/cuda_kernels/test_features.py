"""Each feature of CUDA C++, against plain torch in float64. None of these kernels has a race, so none may warn."""

import itertools

import cupy
import numpy as np
import pytest
import torch


@pytest.fixture(autouse=True)
def no_warning(capfd, scalar_kernels):
    scalar_kernels.clear()
    yield
    assert "the CUDA kernel" not in capfd.readouterr().err
    assert scalar_kernels.keys() <= {"divergent", "atomics", "handshake"}


def randn(*shape):
    return torch.randn(*shape, device="cuda")


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(*shape, dtype=dtype, device="cuda")


def assert_close(found, expected, tolerance=1e-5):
    torch.testing.assert_close(found.double(), expected.double(), atol=tolerance, rtol=tolerance)


def test_indices_in_three_dimensions(kernels):
    out = zeros(12 * 105, 6, dtype=torch.int32)
    kernels.coordinates((2, 3, 2), (5, 7, 3), out)
    assert out.tolist() == list(map(list, itertools.product(*map(range, (2, 3, 2, 3, 7, 5)))))


def test_shared_memory_and_barriers(kernels):
    a, b, c = randn(37, 50), randn(50, 41), zeros(37, 41)
    kernels.matmul((3, 3), (16, 16), a, b, c, 37, 41, 50)
    assert_close(c, a.double() @ b.double())


def test_dynamic_shared_memory_is_one_array_under_any_name(kernels):
    x = randn(5, 1024)
    expected = x.flip(1)
    kernels.reverse(5, 1024, x, shared=4096)
    assert torch.equal(x, expected)


def test_threads_that_have_returned_do_not_vote(kernels):
    x, out = (randn(100) > 0).int(), zeros(100, dtype=torch.int32)
    kernels.votes(1, 100, x, out, 70)
    assert out.tolist() == [100 * x[:70].sum().item() + 11] * 70 + [0] * 30


@pytest.mark.parametrize("width", [32, 8])
def test_shuffles(kernels, width):
    x, out = randn(192).double().view(-1, width), zeros(192, 4, dtype=torch.float64)
    kernels.shuffles(2, 96, x, out, width)
    lane = torch.arange(width, device="cuda")
    sources = [
        lane * 0 + 3,
        torch.where(lane < 2, lane, lane - 2),
        torch.where(lane + 3 < width, lane + 3, lane),
        lane ^ 1,
    ]
    assert torch.equal(out, torch.stack([x[:, source].flatten() for source in sources], 1))


def test_warp_operations_in_both_branches(kernels):
    x, out = torch.randint(9, (2, 32), dtype=torch.int32, device="cuda"), zeros(2, 32, 3, dtype=torch.int32)
    kernels.divergent(1, 64, x, out)
    odd = x % 2 == 1
    total, largest = (x * odd).sum(1, keepdim=True), (x * ~odd).amax(1, keepdim=True)
    assert torch.equal(out[..., 0], torch.where(odd, total, largest).int())
    assert torch.equal(out[..., 1], (odd[:, :, None] == odd[:, None]).sum(2).int())
    assert torch.equal(out[..., 2], (x[:, :, None] == x[:, None]).sum(2).int())


def test_atomics(kernels):
    x = torch.rand(50_000, device="cuda")
    total, wide, largest = zeros(1), zeros(1, dtype=torch.float64), zeros(1)
    counts, halves = zeros(8, dtype=torch.int32), zeros(2, dtype=torch.float16)
    kernels.atomics(30, 128, x, len(x), total, wide, counts, largest, halves)
    assert_close(total[0], x.double().sum(), 1e-4)
    assert_close(wide[0], x.double().sum(), 1e-12)
    assert counts.tolist() == (x * 8).long().bincount().tolist()
    assert largest == x.max() and halves.tolist() == [1000, 1000]


def test_a_thread_may_spin_until_a_later_one_acts(kernels):
    out = zeros(1, dtype=torch.int32)
    kernels.handshake(1, 64, zeros(1, dtype=torch.int32), out)
    assert out == 7


def test_half_and_bfloat16_round_as_torch_does(kernels):
    every_half = torch.arange(2**16, device="cuda").to(torch.int16).view(torch.float16).float()
    x = torch.cat([every_half, every_half * (1 + 2**-11), every_half * 1.0003, every_half * 2**-5])
    x = x[~x.isnan()][: 976 * 256]
    half, brain, back = zeros(len(x), dtype=torch.float16), zeros(len(x), dtype=torch.bfloat16), zeros(len(x))
    pairs, brains = randn(len(x), 2).half(), randn(len(x), 2).bfloat16()
    expected_pairs = (pairs.double() * 4).half() - torch.tensor([1, 2], dtype=torch.float16, device="cuda")
    expected_brains = brains * torch.stack([-brains[:, 1], brains[:, 0] + brains[:, 1]], 1)
    kernels.narrow(976, 256, x, half, brain, back, pairs, brains)
    assert torch.equal(half, x.half()) and torch.equal(brain, x.bfloat16()) and torch.equal(back, x.half().float())
    assert torch.equal(pairs, expected_pairs) and torch.equal(brains, expected_brains)


def test_vector_types_and_intrinsics(kernels):
    x, y, z = randn(64, 4), zeros(64, 3), zeros(64, 4, dtype=torch.uint8)
    kernels.vectors(1, 64, x, y, z)
    a, b, c, d = x.double().unbind(1)
    assert_close(y, torch.stack([a.abs().rsqrt(), b.exp(), c.maximum(d.clamp(max=0))], 1))
    assert z[:, 0].tolist() == (x[:, 0] * 10).round().clamp(min=0).tolist()
    assert z[:, 1:].tolist() == [
        [32 - n.bit_length(), (n & -n).bit_length(), int(f"{n:08b}"[::-1], 2)] for n in range(64)
    ]


def test_cooperative_groups(kernels):
    x, out = randn(16, 8), zeros(16, 8, 4)
    kernels.groups(2, 64, x, out)
    assert_close(out[..., 0], x.double().sum(1, keepdim=True).expand(16, 8))
    assert_close(out[..., 1], x.double().cumsum(1) - x)
    assert out[..., 2].flatten().tolist() == [100 * (rank // 8) + rank % 8 for rank in range(64)] * 2
    positive = x.view(4, 32) > 0
    assert torch.equal(out[..., 3].view(4, 32).long(), positive.cumsum(1) * positive)


def test_cub_loads_scans_and_stores(kernels):
    x, through, before = randn(3, 700), zeros(3, 700), zeros(3, 700)
    kernels.cub_scan(3, 96, x, through, before, 700)
    assert_close(through, x.double().cumsum(1), 1e-4)
    assert_close(before, torch.cat([part.cumsum(1) - part for part in x.double().split(288, 1)], 1), 1e-4)


def test_cub_reduces_and_exchanges(kernels):
    x, out, striped = randn(128), zeros(4), zeros(64, 2)
    kernels.cub_reduce(1, 64, x, out, striped)
    wide = x.double()
    assert_close(out, torch.stack([wide.sum(), x[:50].argmax().double(), wide[32:64].sum(), wide[16:21].sum()]))
    assert torch.equal(striped, x.view(2, 64).T)


def test_device_variables_change_once_for_each_launch(kernels):
    out, seen = zeros(1), []
    for argument in (100, 200, 0, 0):
        kernels.counted(1, 1, out, argument)
        seen.append(out.item())
    assert [value - seen[0] for value in seen] == [0, 103, 206, 9]


def test_kernels_see_the_architecture_that_python_does(kernels):
    kernels.architecture(1, 1, out := zeros(1, dtype=torch.int32))
    assert out == 1 and torch.cuda.get_device_capability() == (8, 0)


def test_a_graph_records_launches_and_runs_them_at_each_replay(kernels):
    x, graph = randn(64), torch.cuda.CUDAGraph()
    first = x.clone()
    with torch.cuda.graph(graph):
        kernels.reverse(1, 64, x, shared=256)
        y = x + 1
    assert torch.equal(x, first)
    graph.replay()
    assert torch.equal(y, first.flip(0) + 1)
    graph.replay()
    assert torch.equal(x, first)


def test_cupy_arrays_scalars_and_templates():
    code = "template <class T> __global__ void scale(T* x, T by, int n) { if (threadIdx.x < n) x[threadIdx.x] *= by; }"
    module = cupy.RawModule(code=code, name_expressions=["scale<float>", "scale<double>"])
    host, tensor = np.arange(4.0), torch.ones(4, device="cuda")
    array = cupy.asarray(host)
    module.get_function("scale<double>")((1,), (32,), (array, 0.5, 4))
    module.get_function("scale<float>")(
        grid=(1,), block=(32,), args=[cupy.asarray(tensor), cupy.float32(3), cupy.int32(2)]
    )
    assert array.get().tolist() == [0, 0.5, 1, 1.5] and host[1] == 1 and tensor.tolist() == [3, 3, 1, 1]
    with pytest.raises(RuntimeError, match="more parameters than it was given"):
        module.get_function("scale<float>")((1,), (1,), (array,))
    with pytest.raises(AttributeError, match=r"cupy.fft is not in devshim's CuPy"):
        cupy.fft.fft(array)
