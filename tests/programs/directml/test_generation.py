"""What a language model's files ask of torch, and what it does for each token."""

import math

import pytest
import torch

from devshim.runtime.fallback import counter


def blends_right():
    blend, x = torch.jit.CompilationUnit("def blend(a, b):\n    return a * b + b * b\n").blend, torch.randn(4, 4)
    return all(torch.allclose(blend(x.cuda(), x.cuda()).cpu(), 2 * x * x) for _ in range(3))


@pytest.mark.parametrize("profiles", [False, True])
def test_scripts_run_though_the_legacy_executor_is_asked_for(profiles):
    mode, executor = torch._C._jit_set_profiling_mode(profiles), torch._C._jit_set_profiling_executor(False)
    try:
        assert blends_right()
    finally:
        asked = torch._C._jit_set_profiling_mode(mode), torch._C._jit_set_profiling_executor(executor)
    assert asked == (profiles, False)


@pytest.mark.parametrize("fuser", ["fuser0", "none"])
def test_scripts_run_with_any_fuser(fuser):
    with torch.jit.fuser(fuser):
        assert blends_right()


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize("stops", [5, [5], [7, 2**40 + 1, 9], [5.0, 0.5]], ids=str)
def test_isin(stops, invert, same_as_cpu):
    tokens = torch.tensor([[5, 7], [2**40, 2**40 + 1]])
    same_as_cpu(lambda *tensors: torch.isin(*tensors, invert=invert), tokens, torch.tensor(stops))


def test_a_mask_is_compared_with_a_number_as_it_is(same_as_cpu, count):
    mask = torch.tensor([True, False, True])
    same_as_cpu(lambda x: torch.stack([test(number) for test in (x.eq, x.ne) for number in (0, 1, 2, -1)]), mask)
    mask = mask.cuda()
    assert count(lambda: mask == 0).operators <= 2


def test_unfinished_sequences_are_a_product_of_bools(same_as_cpu):
    same_as_cpu(lambda x: x.tile(2, 1).ne(x[:2, None]).prod(dim=0), torch.tensor([5, 7, 9]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_multinomial_follows_the_weights(dtype):
    weights = torch.tensor([1, 0, 3, 4], dtype=dtype).cuda()
    drawn = torch.multinomial(weights.expand(4000, 4), 1).cpu()
    assert (drawn.flatten().bincount() / 4000).tolist() == pytest.approx([1 / 8, 0, 3 / 8, 1 / 2], abs=0.03)
    assert 1 not in drawn and sorted(torch.multinomial(weights, 3).tolist()) == [0, 2, 3] and not counter.counts


def test_multinomial_takes_a_generator(same_as_cpu):
    same_as_cpu(lambda x: x.multinomial(3, generator=torch.Generator(x.device).manual_seed(1)), torch.rand(5, 50))


@pytest.mark.parametrize("weights", [[1, -1], [1, math.nan], [1, math.inf], [0, 0]], ids=str)
def test_multinomial_refuses_bad_weights(weights):
    with pytest.raises(RuntimeError, match="probabilit"):
        torch.multinomial(torch.tensor([[1.0, 1], weights]).cuda(), 1)
