import pytest
import torch
from torch import nn

import devshim


def net():
    return nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 3)).cuda().eval()


def assert_same(ours, right):
    assert ours.device == right.device
    torch.testing.assert_close(ours.cpu(), right.cpu(), rtol=1e-3, atol=1e-4)


@pytest.fixture
def x():
    torch.compiler.reset()
    return torch.randn(2, 2, 4, 4).cuda()


def test_a_module_that_compares_shapes_is_compiled(x):
    class Checked(nn.Linear):
        def forward(self, x):
            assert x.shape[2:] == (4, 4)
            return super().forward(x)

    model, before = Checked(4, 2).cuda().eval(), len(devshim.routes())
    with torch.no_grad():
        assert_same(torch.compile(model)(x), model(x))
    assert [route.engine for route in devshim.routes()[before:]] == ["onnxruntime"]


def test_inference_runs_on_onnxruntimes_directml_provider_and_sees_each_write(x, monkeypatch):
    import onnxruntime

    providers, run = [], onnxruntime.InferenceSession.run
    monkeypatch.setattr(
        onnxruntime.InferenceSession,
        "run",
        lambda self, *args: providers.append(self.get_providers()[0]) or run(self, *args),
    )
    model = net()
    compiled = torch.compile(model)
    with torch.no_grad():
        compiled(x), providers.clear()
        assert_same(compiled(x), model(x))
        assert providers == ["DmlExecutionProvider"] and devshim.routes()[-1].engine == "onnxruntime"
        model[4].bias.data[1] = 9
        for _ in range(3):
            assert_same(compiled(x), model(x))
        assert_same(compiled(x[:1]), model(x[:1]))
    assert devshim.routes()[-1].engine == "onnxruntime" and next(iter(compiled.state_dict())) == "_orig_mod.0.weight"


class Unusual(nn.Module):
    def forward(self, x, steps, rows):
        return nn.functional.logsigmoid(x).relu() + x.log1p(), steps // 2, x.index_add(0, rows, x)


def test_unusual_values_after_a_warm_up():
    torch.compiler.reset()
    compiled, places = torch.compile(Unusual().eval()), torch.arange(4)
    calls = [
        (torch.ones(4), places, places),
        (torch.tensor([1e-10, -0.5, 100, torch.nan]), places - 3, places * 0),
        (torch.ones(4), places + 2**24, places),
    ]
    with torch.inference_mode():
        for inputs in calls:
            ours = [output.cpu() for output in compiled(*(x.cuda() for x in inputs))]
            torch.testing.assert_close(ours, list(Unusual()(*inputs)), rtol=1e-5, atol=0, equal_nan=True)
    assert devshim.routes()[-1].engine == "onnxruntime"


def test_training_and_functions_run_uncompiled(x):
    model, routes = net().train(), len(devshim.routes())
    torch.compile(model, mode="reduce-overhead")(x).sum().backward()
    assert model[4].bias.grad.tolist() == [2] * 3 and model[1].num_batches_tracked.item() == 1
    assert_same(torch.compile(fullgraph=True)(lambda x: x * 2)(x), x + x)
    assert len(devshim.routes()) == routes


class Counts(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(1))

    def forward(self, x):
        return x + self.total.add_(1)


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, x):
        self.seen.append(x * 2)
        return x + len(self.seen)


class Branches(nn.Module):
    def forward(self, x):
        return x + 1 if x.sum() > 1e9 else x - 1


@pytest.mark.parametrize(
    ("kind", "reason"), [(Counts, "writes to its inputs"), (Remembers, "changes its own"), (Branches, "control flow")]
)
def test_a_module_that_onnxruntime_cannot_serve_is_still_right(x, kind, reason):
    compiled, plain = torch.compile(kind().cuda().eval()), kind().cuda().eval()
    with torch.no_grad():
        for _ in range(2):
            assert_same(compiled(x), plain(x))
    assert devshim.routes()[-1].engine == "unchanged" and reason in devshim.routes()[-1].reasons["onnxruntime"]
