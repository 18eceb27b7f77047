"""Where a GPU's arithmetic is not the CPU's, and where vectors could go wrong. The values are those of PTX's manual."""

import contextlib
import math

import cupy
import numpy as np
import pytest
import torch
from conftest import COMPILER

# More than a trial watches.
BLOCKS = 6000


@pytest.fixture(autouse=True)
def all_are_vectorized(scalar_kernels):
    scalar_kernels.clear()
    yield
    assert not scalar_kernels


def zeros(*shape, dtype=torch.int64):
    return torch.zeros(*shape, dtype=dtype, device="cuda")


def right_or_stopped(kernels, text, message):
    if kernels.engine == "vectors" or COMPILER.is_clang:
        return contextlib.nullcontext()
    return pytest.raises(RuntimeError, match=rf":{kernels.line_of(text)}: the CUDA kernel {message}.* CXX=clang\+\+")


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (-1e30, [-(2**31), 0, 0, -(2**63), 0]),
        (1e30, [2**31 - 1, 2**32 - 1, 255, 2**63 - 1, -1]),
        (math.nan, [0, 0, 0, -(2**63), -(2**63)]),
    ],
)
def test_a_conversion_saturates(kernels, value, expected):
    x, out = zeros(BLOCKS, 5, dtype=torch.float32) + 2.5, zeros(BLOCKS, 5)
    kernels.convert(BLOCKS, 1, x, out)
    x[-1] = value
    with right_or_stopped(kernels, "= int(", "convert converts a float to an integer type that cannot hold it"):
        kernels.convert(BLOCKS, 1, x, out)
        assert out[-1].tolist() == expected and out[:-1].unique() == 2


@pytest.mark.parametrize(("count", "wide"), [(32, 2**32), (64, 0), (257, 0), (-1, 0)])
def test_a_shift_by_the_width_or_more(kernels, count, wide):
    counts, out = zeros(40, dtype=torch.int32) + 1, zeros(40, 4)
    counts[3] = count
    with right_or_stopped(kernels, "1u << by", "shift shifts an integer by its width or more"):
        kernels.shift(2, 20, counts, out)
        assert out[3].tolist() == [0, 0, -1, wide] and out[4].tolist() == [2, 2**31 - 1, -4, 2]


def test_exponentials_are_within_two_units_in_the_last_place(kernels):
    x = torch.linspace(-160, 135, 256 * 400, device="cuda")
    x[:4] = torch.tensor([math.nan, math.inf, -math.inf, 0])
    kernels.exponentials(400, 256, x, out := zeros(len(x), 2, dtype=torch.float32))
    expected = torch.stack([x.double().exp(), x.double().exp2()], 1).float()
    assert out[0].isnan().all() and torch.equal(out[1:4], expected[1:4])
    assert (out[1:].view(torch.int32) - expected[1:].view(torch.int32)).abs().max() <= 2


def test_functions_of_the_c_library(kernels):
    kernels.library_functions(1, 100, x := torch.randn(100, device="cuda"), out := zeros(100, 6).double())
    x = x.double()
    torch.testing.assert_close(
        out[:, :4], torch.stack([x.tanh(), x.abs() ** x, x.erf(), x.erfc()], 1), rtol=1e-6, atol=0
    )
    torch.testing.assert_close(out[:, 4:], torch.stack([x.abs().log(), (2 * x).atan()], 1), rtol=1e-14, atol=0)


def test_constants_that_are_only_stored(kernels):
    kernels.constants(1, 10, single := zeros(10, 4).float(), wide := zeros(10).double())
    expected = torch.tensor([2.7, -math.inf, 1e-42, -0.0], device="cuda").expand(10, 4)
    assert torch.equal(single.view(torch.int32), expected.view(torch.int32)) and wide.tolist() == [0.1] * 10


def test_an_index_that_wraps_around(kernels):
    x, out = torch.arange(1, 65, dtype=torch.int8, device="cuda"), zeros(64, dtype=torch.int8)
    kernels.wrapping_index(1, 64, x, np.uint32(2**32 - 16), out)
    assert out.tolist() == [0] * 16 + [*range(1, 49)]


def test_pointers_to_local_arrays(kernels):
    x, out = torch.arange(12, dtype=torch.int32, device="cuda"), zeros(5 * 64, dtype=torch.int32)
    kernels.pointers_to_locals(1, 64, x, out)
    thread = torch.arange(64, device="cuda").int()
    assert torch.equal(out[:64], -4 * thread) and torch.equal(out[64:].view(64, 4), thread[:, None] * x[2::3])


def test_atomics_on_one_address(kernels):
    x, single, wide = torch.randn(30, 100, device="cuda"), zeros(1).float(), zeros(1).double()
    kernels.add_to_one(30, 100, x, single, wide)
    torch.testing.assert_close(wide[0], x.double().relu().sum())
    torch.testing.assert_close(single, wide.float(), rtol=1e-5, atol=0)


def test_a_compare_and_swap_that_tries_again(kernels):
    kernels.largest(30, 100, x := torch.randn(30, 100, device="cuda"), out := zeros(1).float())
    assert out == x.max()


def test_an_argument_is_each_threads_own(kernels):
    table, out = np.arange(40, dtype=np.int32).view([("values", "40i4")])[0], zeros(40, dtype=torch.int32)
    kernels.indexed_argument(1, 40, table, out, 1)
    assert out.tolist() == [*range(38, -2, -1)]
    kernels.constant_argument(1, 40, out, table)
    assert out.tolist() == [*range(39, -1, -1)]


def test_a_changed_constant_is_not_taken_from_the_cache():
    x = torch.linspace(0, 1, 64 * BLOCKS, device="cuda")
    for limit in (0.5, 0.75):
        code = 'extern "C" __global__ void k(float* x) { x += blockIdx.x * 64 + threadIdx.x; if (*x > %sf) *x = 0; }'
        cupy.RawKernel(code % limit, "k")((BLOCKS,), (64,), ((y := x.clone()).data_ptr(),))
        assert torch.equal(y, x * (x <= limit))
