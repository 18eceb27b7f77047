"""Random kernels, as devshim compiles them and as scalar code. DEVSHIM_TEST_SEEDS=100-200 tries others."""

import os

import cupy
import generated_kernels as generated
import pytest
import torch
from conftest import COMPILER

SEEDS = range(*map(int, os.environ.get("DEVSHIM_TEST_SEEDS", "0-3").split("-")))
# Otherwise these kernels stop, as test_arithmetic.py shows.
__test__ = COMPILER.has_vectors or COMPILER.is_clang


@pytest.fixture(scope="module")
def module():
    names = [f"{name}_{seed}" for seed in SEEDS for name in ("plain", "twin")]
    return cupy.RawModule(code=generated.HEADER + "".join(map(generated.source, SEEDS)), name_expressions=names)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("threads", [3], indirect=True)
def test_a_random_kernel(module, seed, scalar_kernels):
    shape = generated.SHAPES[seed % len(generated.SHAPES)]
    ints = torch.randint(-(2**31), 2**31, (2 * generated.INPUTS,), device="cuda").int()
    ints >>= torch.randint_like(ints, 31)
    floats = torch.randn_like(ints.float()) * 10.0 ** torch.randint_like(ints, -1, 12)
    floats[::2] = floats[::2].clamp(-500, 500) * torch.rand_like(floats[::2])
    for n in (1, 3, 38):
        found, expected = torch.zeros(2, 3, torch.Size(shape).numel(), generated.OUTPUTS, device="cuda").long()
        for name, out in (("plain", found), ("twin", expected)):
            module.get_function(f"{name}_{seed}")((3,), shape, (ints.data_ptr(), floats.data_ptr(), out.data_ptr(), n))
        assert scalar_kernels.get(f"plain_{seed}") is None
        assert COMPILER.is_clang or f"twin_{seed}" in scalar_kernels
        assert torch.equal(found, expected), (found != expected).nonzero()[:5]
