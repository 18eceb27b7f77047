"""The router with tensors on a real GPU, where it runs on request."""

import copy

import pytest
import torch
from real_gpu import needs_nvidia
from routing import compiled, fresh_router  # noqa: F401
from torch import nn
from torch.testing import assert_close

import devshim

pytestmark = needs_nvidia


def network():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.GELU(), nn.Flatten(), nn.Linear(8 * 36, 4)).cuda()


@pytest.mark.parametrize("engines", [(), ("inductor",), ("torchscript",), ("onnxruntime",)], ids=str)
def test_inference_follows_the_weights_and_the_sizes(engines):
    model = network().eval()
    routed = compiled(model, *engines)
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for batch in (2, 2, 5):
            x = torch.randn(batch, 3, 8, 8, device="cuda")
            assert_close(routed(x), model(x), rtol=1e-4, atol=1e-4)
            model[-1].weight.data[0, 0] += 1
    first = devshim.routes()[0]
    assert first.engine in first.timings and (not engines or first.engine == engines[0]), first


def test_training_equals_eager():
    eager = network()
    model = copy.deepcopy(eager)
    x = torch.randn(4, 3, 8, 8, device="cuda")
    for each in (eager, compiled(model)):
        torch.manual_seed(1)
        nn.functional.dropout(each(x)).square().sum().backward()
    for ours, right in zip(model.parameters(), eager.parameters(), strict=True):
        assert_close(ours.grad, right.grad, rtol=2e-3, atol=2e-3)
    assert_close(model.state_dict(), eager.state_dict(), rtol=1e-3, atol=1e-3)
    assert devshim.routes()[0].engine == "inductor"


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_pointwise_work_under_autocast(mode):
    def function(x, weight):
        return (x @ weight).sin().mul(2).sigmoid()

    routed = torch.compile(function, backend="devshim", mode=mode)
    weight, kept = torch.randn(64, 64, device="cuda") / 8, []
    with torch.no_grad(), torch.autocast("cuda"):
        for _ in range(4):
            x = torch.randn(4096, 64, device="cuda")
            kept.append((routed(x, weight).clone(), function(x, weight)))
    for ours, right in kept:
        assert_close(ours, right, rtol=5e-3, atol=5e-3)


def test_random_numbers_are_eagers():
    def function(x):
        return x + torch.rand_like(x)

    x, results = torch.ones(64, device="cuda"), []
    for each in (function, compiled(function)):
        torch.manual_seed(2)
        results.append((each(x), torch.rand(1, device="cuda")))
    assert_close(*results)
