"""numba.cuda programs, with the results that NVIDIA documents."""

import math

import numba
import numpy
import pytest
import torch
from numba import cuda, float32, int32
from numba.cuda.random import create_xoroshiro128p_states, xoroshiro128p_uniform_float32

import devshim

pytestmark = pytest.mark.filterwarnings("ignore::numba.NumbaPerformanceWarning")
ALL = 0xFFFFFFFF


@cuda.jit
def double(x):
    x[cuda.grid(1)] *= 2


def test_the_device_is_torchs():
    device = cuda.get_current_device()
    assert (
        cuda.is_available() and len(cuda.gpus) == 1 and device.compute_capability == torch.cuda.get_device_capability()
    )
    assert device.name.decode() == torch.cuda.get_device_name() and device.WARP_SIZE == 32
    assert cuda.current_context().get_memory_info().total == torch.cuda.mem_get_info()[1]


def test_the_two_memories_are_apart():
    host, stream, (start, end) = numpy.arange(4, dtype="f"), cuda.stream(), (cuda.event(), cuda.event())
    on_device = cuda.to_device(host, stream)
    start.record(stream)
    double[2, 1, stream](on_device[2:])
    end.record(stream)
    assert host.tolist() == [0, 1, 2, 3] and on_device.copy_to_host().tolist() == [0, 1, 4, 6]
    double[1, 4](host)
    assert host.tolist() == [0, 2, 4, 6] and start.elapsed_time(end) > 0


def test_tensors_share_memory_with_arrays():
    x = torch.ones(2, 2, device="cuda")
    double[1, 2](cuda.as_cuda_array(x)[0])
    double[1, 2](x[:, 1])
    assert x.tolist() == [[2, 4], [1, 2]]
    array = cuda.to_device(numpy.ones(2, "f"))
    shared, copied = torch.as_tensor(array, device="cuda"), torch.as_tensor(array, device="cpu")
    double[1, 2](array)
    assert shared.is_cuda and shared.tolist() == [2, 2] and copied.tolist() == [1, 1]
    with pytest.raises(TypeError, match="cuda array interface"):
        cuda.as_cuda_array(torch.ones(2))
    with pytest.raises(RuntimeError, match="requires grad"):
        cuda.as_cuda_array(x.requires_grad_())


def test_a_matmul_in_shared_memory():
    @cuda.jit(device=True)
    def load(tile, source, row, column):
        cuda.syncthreads()
        is_inside = row < source.shape[0] and column < source.shape[1]
        tile[cuda.threadIdx.y, cuda.threadIdx.x] = source[row, column] if is_inside else 0
        cuda.syncthreads()

    @cuda.jit
    def matmul(a, b, out):
        left, right = cuda.shared.array((8, 8), float32), cuda.shared.array((8, 8), cuda.float32)
        (column, row), total = cuda.grid(2), cuda.local.array(1, float32)
        total[0] = 0
        for start in range(0, a.shape[1], 8):
            load(left, a, row, start + cuda.threadIdx.x)
            load(right, b, start + cuda.threadIdx.y, column)
            for at in range(8):
                total[0] += left[cuda.threadIdx.y, at] * right[at, cuda.threadIdx.x]
        if row < out.shape[0] and column < out.shape[1]:
            out[row, column] = total[0]

    a, b, out = (torch.randn(shape, device="cuda") for shape in ((20, 19), (19, 11), (20, 11)))
    matmul[(2, 3), (8, 8)](a, b, out)
    torch.testing.assert_close(out, a @ b)


def test_warps_and_counting_barriers():
    @cuda.jit
    def kernel(out):
        me, lane = cuda.threadIdx.x, cuda.laneid
        if me >= 40:
            return
        total = me
        for distance in (16, 8, 4, 2, 1):
            total += cuda.shfl_xor_sync(ALL, total, distance) if me < 32 else 0
        out[0, me], out[1, me] = total, cuda.shfl_up_sync(ALL, me, 3)
        out[2, me], out[3, me] = cuda.ballot_sync(ALL, lane % 2), cuda.match_any_sync(ALL, me // 4)
        out[4, me] = cuda.syncthreads_count(int32(me % 4 == 0)) * 10 + cuda.syncthreads_and(int32(me < 40))
        if lane < 3:
            out[5, me] = cuda.activemask()

    kernel[1, 64](out := numpy.zeros((6, 40), "uint32"))
    assert out[:, [1, 31, 36]].tolist() == [
        [496, 496, 36],
        [1, 28, 33],
        [0xAAAAAAAA, 0xAAAAAAAA, 0xAA],
        [0xF, 0xF0000000, 0xF0],
        [101] * 3,
        [7, 0, 0],
    ]


def test_each_block_keeps_its_shared_memory_over_a_grid_barrier():
    @cuda.jit
    def kernel(x):
        fixed, sized, block = cuda.shared.array(1, int32), cuda.shared.array(0, int32), cuda.blockIdx.x
        fixed[0], sized[sized.size - 1], x[0, block] = 10 * block, 100 * block, block
        cuda.cg.this_grid().sync()
        x[1, block] = fixed[0] + sized[1] + x[0, 2 - block]

    kernel[3, 1, 0, 8](x := numpy.zeros((2, 3), "int32"))
    assert x[1].tolist() == [2, 111, 220]


def test_a_kernel_that_counts_on_a_warps_step_is_stopped():
    @cuda.jit
    def kernel(x, fault):
        shared, me = cuda.shared.array(5, int32), cuda.threadIdx.x
        shared[4] = 10
        shared[me] = me + shared[4]
        if fault != 1:
            cuda.syncwarp()
        before = shared[max(me - 1, 0)] if fault != 1 else shared[min(me + 1, 3)]
        if fault != 2:
            cuda.syncthreads()
        shared[me] = x[me] = before

    kernel[2, 4](x := numpy.zeros(4), 0)
    assert x.tolist() == [10, 10, 11, 12]
    for fault in (1, 2):
        with pytest.raises(devshim.DevshimError, match=r"numba_cases.py:\d+: a thread .* no barrier"):
            kernel[2, 4](x, fault)


def test_atomics():
    @cuda.jit
    def kernel(x, floats, counts):
        value = x[cuda.grid(1)]
        cuda.atomic.add(floats, 0, 0.5)
        cuda.atomic.max(floats, 1, value)
        cuda.atomic.nanmin(floats, 2, value)
        cuda.atomic.inc(counts, 0, 2)
        cuda.atomic.add(counts, 1, cuda.atomic.cas(counts, 2, 0, 5) == 0)

    floats, counts = numpy.array([0, 0, math.nan], "f"), numpy.zeros(3, "uint32")
    kernel[2, 2](numpy.array([3, math.nan, 7, -1], "f"), floats, counts)
    assert floats.tolist() == [2, 7, -1] and counts.tolist() == [1, 1, 5]


def test_numbers_are_a_gpus_and_not_pythons(capsys):
    @cuda.jit
    def kernel(x, half, floats, integers):
        floats[0], floats[1], floats[2] = 1 / x[0], max(x[1], x[0]), math.floor(x[1])
        floats[3], floats[4] = math.sqrt(x[2]), cuda.libdevice.rsqrtf(4)
        integers[0], integers[1], integers[2] = x[3], x[1], min(integers.size, 7, 9)
        half[0], half[1] = half[0] + half[1], 1 + 2**-11 + 2**-40
        print("size", integers.size, x[2])

    half, floats, integers = numpy.array([2048, 1], "float16"), numpy.zeros(5), numpy.zeros(3, "int32")
    kernel[1, 1](numpy.array([0, math.nan, -1, 1e20], "f"), half, floats, integers)
    numpy.testing.assert_equal(floats, [math.inf, 0, math.nan, math.nan, 0.5])
    assert integers.tolist() == [2**31 - 1, 0, 3] and half.tolist() == [2048, 1 + 2**-10]
    assert capsys.readouterr().out == "size 3 -1.000000\n"


def test_numbas_own_kernels():
    @cuda.jit
    def draw(states, out):
        out[0] = xoroshiro128p_uniform_float32(states, 1)

    states, out = create_xoroshiro128p_states(2, seed=1), numpy.zeros(1, "f")
    expected = xoroshiro128p_uniform_float32(states.copy_to_host(), 1)
    draw.forall(1, 1)(states, out)
    x = numpy.arange(1000.0)
    assert out[0] == expected and cuda.reduce(lambda a, b: a + b)(x) == x.sum()
    assert (numba.vectorize(["f8(f8)"], target="cuda")(plus_one)(x) == x + 1).all()


def plus_one(x):
    return x + 1


def test_an_overrun_is_skipped_with_a_warning(capfd):
    @cuda.jit
    def kernel(x, out):
        at = cuda.grid(1)
        if at == 0:
            out[1] = x[0][4] + x[1, 3:].size
        if out[2]:
            x[at][0] = 9
            cuda.atomic.add(out, 0, x[at, 1])

    x = cuda.to_device(numpy.arange(6).reshape(2, 3))
    kernel[1, 1](x, out := numpy.zeros(3))
    assert out[1] == 4 and "beyond" not in capfd.readouterr().err
    kernel[64, 1024](x, out := numpy.array([0.0, 0, 1]))
    assert x.copy_to_host().tolist() == [[9, 1, 2], [9, 4, 5]] and out[0] == 5
    line = kernel.py_func.__code__.co_firstlineno + 7
    assert f"numba_cases.py:{line}: this kernel indexes beyond an array" in capfd.readouterr().err


def test_faults_name_their_cause():
    external = cuda.declare_device("from_a_cu_file", "float32(float32)")

    @cuda.jit
    def stuck(x):
        if cuda.laneid:
            cuda.syncwarp()
        cuda.syncthreads()

    @cuda.jit(debug=True, opt=False)
    def checking(x):
        cuda.syncthreads()
        if cuda.threadIdx.x > 2:
            raise ValueError("too many")

    x = numpy.zeros(1, "f")
    with pytest.raises(devshim.DevshimError, match="would hang"):
        stuck[1, 2](x)
    with pytest.raises(ValueError, match=r"tid=\[0, 0, 3\].*too many"):
        checking[1, 4](x)
    with pytest.raises(devshim.DevshimError, match="`from_a_cu_file`, which needs NVIDIA"):
        cuda.jit(lambda x: print(external(x[0])))[1, 1](x)
    with pytest.raises(devshim.DevshimError, match="PTX needs NVIDIA's compiler"):
        cuda.compile_ptx(plus_one, (float32,), device=True)
    with pytest.raises(cuda.cudadrv.driver.CudaAPIError, match="cannot launch"):
        double[1, 2048](x)
