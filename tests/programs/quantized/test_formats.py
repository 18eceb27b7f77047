"""Every format on the program's device, whichever that is."""

import pytest
import torch
from packing import FORMATS, relative_error, sample

from devshim.runtime.fallback import counter


@pytest.mark.parametrize("name", FORMATS)
def test_forward_and_backward_stay_on_the_device(monkeypatch, name):
    monkeypatch.setattr("devshim.quantization.tiled._GPU_TILE", 2**13)
    before, weight = counter.counts.copy(), sample(name, 96, 128, 32)
    for dtype, limit in ((torch.float32, 1e-4), (torch.float16, 1e-3)):
        x, upstream = torch.randn(3, 128).to(dtype), torch.randn(3, 96).to(dtype)
        moved = x.clone().cuda().requires_grad_()
        out = weight.to("cuda")(moved).mul_(1)  # As a bias or an adapter may be added in place.
        out.backward(upstream.cuda())
        assert relative_error(out, x.double() @ weight.matrix.T) < limit
        assert relative_error(moved.grad, upstream.double() @ weight.matrix) < limit
    assert counter.counts == before
