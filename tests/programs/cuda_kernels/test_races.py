"""Races that a GPU hides, and whatever else would go wrong silently or end the process."""

import ctypes

import cupy
import pytest
import torch

LOCKSTEP = "it runs in lockstep here"


def randn(*shape):
    return torch.randn(*shape, device="cuda")


def integers(*shape):
    return torch.zeros(*shape, dtype=torch.int32, device="cuda")


@pytest.fixture
def warned(capfd, threads, kernels):
    """Whether a warning of lockstep was right: it comes once, and vectors need none."""
    return lambda text: (text in capfd.readouterr().err) == (threads == 1 and kernels.engine == "fibers")


def test_a_reduction_whose_last_warp_has_no_barrier(kernels):
    for _ in range(3):
        x, out = randn(40, 128), randn(40)
        kernels.old_reduction(40, 128, x, out)
        torch.testing.assert_close(out.double(), x.double().sum(1), atol=1e-5, rtol=1e-5)


def test_lanes_meet_again_after_a_branch_in_a_loop(kernels, warned):
    x = randn(50, 32)
    expected = x.double().cumsum(1).flip(1)
    kernels.scan_with_divergence(50, 32, x, shared=128)
    torch.testing.assert_close(x.double(), expected, atol=1e-5, rtol=1e-5)
    assert warned(
        f":{kernels.line_of('KERNEL scan_with')}: the CUDA kernel scan_with_divergence has threads that share"
    )


def test_a_race_that_another_order_of_turns_avoids_needs_no_lockstep(kernels, capfd):
    kernels.broadcast(1, 64, out := integers(64), 5)
    assert out.tolist() == [1 + 5 * 63 + 10] * 64
    assert LOCKSTEP not in capfd.readouterr().err


def test_a_race_in_global_memory(kernels, warned):
    x = randn(9, 32)
    expected = x.roll(-1, 1)
    kernels.rotate_in_global_memory(9, 32, x)
    assert torch.equal(x, expected) and warned(LOCKSTEP)


def test_a_race_through_memcpy_and_structs(kernels):
    x = randn(32, 4)
    expected = x.roll(-1, 0)
    kernels.rotate_through_memcpy(1, 32, x)
    assert torch.equal(x, expected)


def test_a_race_through_arguments_and_results(kernels):
    x = torch.randint(9, (32, 2), device="cuda").half()
    expected = x.sum(0)
    kernels.sum_of_pairs(1, 32, x)
    assert torch.equal(x[0], expected) and torch.equal(x[31], expected)


def test_harmless_races_keep_the_fast_build(kernels, capfd):
    x, out = torch.arange(5, dtype=torch.int32, device="cuda"), integers(5, 64)
    kernels.benign(5, 64, x, out)
    assert torch.equal(out, (2 * x + 1)[:, None].expand(5, 64))
    assert LOCKSTEP not in capfd.readouterr().err


def test_a_barrier_in_each_side_of_a_branch(kernels):
    for _ in range(3):
        kernels.barriers_apart(1, 64, out := integers(64))
        assert out.tolist() == [*range(32, 64), *range(100, 132)]


def test_later_launches_are_tried_too(kernels):
    for is_racy in (0, 1, 1):
        x = randn(32)
        expected = x.flip(0)
        kernels.racy_when_asked(1, 32, x, is_racy)
        assert torch.equal(x, expected)


def test_a_race_between_blocks_stops_each_launch(kernels):
    for _ in range(3):
        with pytest.raises(RuntimeError, match="shift_across_blocks has a race between its blocks"):
            kernels.shift_across_blocks(8, 1, randn(8))


def test_blocks_that_read_what_later_ones_write_run_in_order(kernels):
    x = randn(100_001)
    expected = x[1:].clone()
    kernels.pull_from_later_blocks(100_000, 1, x)
    assert torch.equal(x[:-1], expected)


def test_blocks_may_share_a_flag_or_a_lock(kernels):
    kernels.raise_flag(10, 1, flag := integers(1))
    kernels.locked(3000, 32, integers(1), total := integers(1))
    assert flag == 1 and total == 3000


def test_a_block_that_outlasts_its_trial(kernels):
    counts = integers(64 * 32)
    for launches in (1, 2):
        kernels.long_loop(1, 32, counts, 64 * 800)
        assert counts.unique().tolist() == [800 * launches]


def test_printf(kernels, capfd):
    kernels.prints(1, 2, 7)
    ctypes.CDLL(None).fflush(None)
    assert capfd.readouterr().out == "value 7 0.0\nvalue 7 0.5\n"


def test_a_deadlock_is_an_error(kernels):
    with pytest.raises(RuntimeError, match="wait_for_last_block is deadlocked"):
        kernels.wait_for_last_block(100, 2, integers(1))


def test_an_integer_division_by_zero_goes_on(kernels):
    a, b = torch.tensor([[7, 8, 9], [2, 0, 4]], dtype=torch.int32, device="cuda")
    quotient, remainder, small = integers(3), integers(3).long(), integers(3).byte()
    kernels.divide(1, 3, a, b, quotient, remainder, small)
    assert quotient[::2].tolist() == small[::2].tolist() == [3, 2] and remainder[::2].tolist() == [0, 0]


def test_a_bad_address_is_an_error_and_the_next_launch_works(kernels):
    x = randn(4)
    for _ in range(4):
        with pytest.raises(RuntimeError, match="wild accessed memory at an illegal"):
            kernels.wild(4, 1, x, 2**55)
        kernels.wild(4, 1, x, 1)
    assert x.tolist() == [1] * 4


@pytest.mark.parametrize(
    ("which", "text", "message"),
    [
        (0, "asm volatile", "uses inline PTX"),
        (1, "this_grid", r"uses grid.sync\(\)"),
        (2, "nvcuda::", "uses tensor cores"),
        (3, "assert(", "failed the assertion `which != 3`"),
        (4, "__trap", "called __trap"),
    ],
)
def test_what_cannot_run_names_itself_the_kernel_and_the_line(kernels, which, text, message):
    with pytest.raises(RuntimeError, match=f":{kernels.line_of(text)}: the CUDA kernel unsupported {message}"):
        kernels.unsupported(2, 40, which, out := integers(1))
    kernels.unsupported(2, 40, 9, out)
    assert out == 1


@pytest.mark.parametrize(("grid", "block"), [(0, 1), (1, 1025), ((1, 65536), 1)])
def test_sizes_that_cuda_refuses(kernels, grid, block):
    with pytest.raises(RuntimeError, match="invalid configuration argument"):
        kernels.raise_flag(grid, block, flag := integers(1))
    assert flag == 0


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("__global__ void k() {\n  undeclared();\n}", r"test_races.py line \d+.cu:2:\d+: error: .*undeclared"),
        ("#include <nccl.h>", r":1 includes nccl.h, a part of CUDA that has no counterpart"),
        ("#include <cublas_v2.h>\nvoid f() { cublasCreate(0); }", r":2 uses cublasCreate, a part of CUDA that has no"),
    ],
)
def test_a_build_error_is_at_the_users_line(code, message):
    with pytest.raises(RuntimeError, match=message):
        cupy.RawKernel(code, "k")((1,), (1,), ())
