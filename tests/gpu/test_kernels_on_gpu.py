"""The Triton kernel and the plain one on a real GPU."""

import pytest
import torch
from conftest import ROOT
from packing import FORMATS, random_cases, relative_error
from real_gpu import needs_nvidia

from devshim.kernels import gpu

pytestmark = needs_nvidia
LIMITS = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 6e-3}


def test_the_probe_accepts_the_kernel(project):
    project.python(ROOT / "tests" / "triton_check.py", "gpu")
    assert gpu.triton_works()


@pytest.mark.parametrize("name", FORMATS)
def test_products_and_gradients(name):
    for weight, x in random_cases(name, 6):
        moved = x.cuda().requires_grad_()
        out = weight.to("cuda")(moved)
        upstream = torch.randn_like(out)
        out.backward(upstream)
        assert relative_error(out, x.double() @ weight.matrix.T) < LIMITS[x.dtype]
        assert relative_error(moved.grad, upstream.cpu().double() @ weight.matrix) < LIMITS[x.dtype]
