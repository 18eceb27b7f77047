import sys
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_map_only

import devshim
from devshim.backends.directml.known_values import look_up
from devshim.runtime.fallback import counter

_BENCHMARKS = Path(__file__).parents[3] / "benchmarks"
sys.path += [str(_BENCHMARKS), str(_BENCHMARKS / "programs")]


@pytest.fixture(scope="session")
def count():
    """What a function issues, once its first calls have filled the caches."""
    from directml_counter import Counter

    operators = Counter()

    def count_third_call(function):
        function()
        function()
        return operators.count(function)

    return count_third_call


@pytest.fixture
def without_shaders(monkeypatch):
    monkeypatch.setattr("devshim.backends.directml.shaders.matmul.MAX_TOKENS", 0)
    monkeypatch.setattr("devshim.backends.directml.shaders.rounding.is_enabled", False)


@pytest.fixture
def with_known_values(on_directml, monkeypatch):
    monkeypatch.setattr("devshim.backends.directml.known_values.look_up", look_up)


@pytest.fixture(autouse=True)
def on_directml(monkeypatch):
    # Otherwise the CPU would compute on the tests' small integer tensors, and hide the device's faults.
    monkeypatch.setattr("devshim.backends.directml.known_values.look_up", lambda tensor: None)
    assert str(devshim.device()).startswith("privateuseone")
    torch.cuda.init()
    torch.manual_seed(0)
    counter.counts.clear()


@pytest.fixture
def same_as_cpu():
    """Checks `function(*inputs)` and its gradients on the device, and by default that nothing fell back."""

    def run(function, inputs, device):
        placed = [x.detach().to(device, copy=True).requires_grad_(x.requires_grad) for x in inputs]
        leaves = [x for x in placed if x.requires_grad]
        if isinstance(function, torch.nn.Module):
            leaves += function.to(device).parameters()
        result = function(*placed)
        result = result[0] if isinstance(result, tuple) else result
        assert torch._C.TensorBase.device.__get__(result) == device
        weights = torch.linspace(-1, 2, result.numel()).view(result.shape).to(device, result.dtype)
        gradients = torch.autograd.grad(result, leaves, weights) if result.requires_grad else ()
        return tree_map_only(torch.Tensor, lambda x: x.detach().cpu(), (result, gradients, placed))

    def check(function, *inputs, stays=True):
        expected = run(function, inputs, torch.device("cpu"))
        exact = not (expected[0].is_floating_point() or expected[0].is_complex())
        tolerances = {"rtol": 0, "atol": 0} if exact else {"rtol": 1e-3, "atol": 1e-4}
        torch.testing.assert_close(run(function, inputs, devshim.device()), expected, equal_nan=True, **tolerances)
        assert not (stays and counter.counts)

    return check
