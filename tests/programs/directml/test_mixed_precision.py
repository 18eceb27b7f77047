"""Autocast, GradScaler and the rounding to float16."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from devshim.backends.directml import float16
from devshim.runtime.fallback import counter

HALF, FLOAT = torch.float16, torch.float32


def test_rounding_is_exact_around_every_float16():
    numbers = torch.arange(0x7C00, dtype=torch.int16).view(HALF).float()
    ties = (numbers + torch.cat([numbers[1:], torch.tensor([65536.0])])) / 2
    x = torch.cat([numbers, ties, torch.tensor([1e5, 1e30, 3e38, math.inf, math.nan])])
    x = torch.cat([x, x.nextafter(x * 0), x.nextafter(x * 2), x * (1 + 2**-13), x * (1 - 2**-13), x * (1 + 2**-12)])
    x = torch.cat([x, -x])
    torch.testing.assert_close(x.cuda().half().cpu(), x.half(), rtol=0, atol=0, equal_nan=True)


def test_a_driver_that_rounds_by_itself_gets_one_operator(monkeypatch, count):
    monkeypatch.setattr(float16, "casts_are_exact", lambda: True)
    assert count(torch.ones(4).cuda().half).operators == 1


@pytest.mark.parametrize("combine", [torch.add, torch.sub, torch.mul, torch.div])
def test_arithmetic_in_a_backward_pass_rounds_to_the_nearest_and_overflows(combine):
    left, right = (torch.randn(500) * 3e4).clamp(-65000, 65000).half(), torch.logspace(-1, 4.5, 500).half()
    x = torch.zeros(500, dtype=HALF).cuda().requires_grad_()
    x.register_hook(lambda gradient: combine(gradient, right.cuda()))
    x.backward(left.cuda())
    assert torch.equal(x.grad.cpu(), combine(left, right)) and x.grad.isinf().any()


@pytest.mark.parametrize("function", [torch.pow, lambda x, y: F.normalize(x * y, p=-1)], ids=["pow", "normalize"])
def test_float16_gradients_whose_terms_cancel(function):
    def gradient(device, dtype):
        base = x.to(device, dtype, copy=True).requires_grad_()
        return torch.autograd.grad(function(base, y.to(device, dtype)), base, weights.to(device, dtype))[0].cpu()

    x, y, weights = (
        (torch.rand(200, 1, 5) + 1).half(),
        (torch.rand(1, 10, 5) + 0.6).half(),
        torch.randn(200, 10, 5).half(),
    )
    exact = gradient("cpu", torch.float64)
    assert (gradient("cuda", HALF) - exact).norm() < 1.2 * (gradient("cpu", HALF) - exact).norm()


def test_a_float16_model_stays_in_float16(monkeypatch, count):
    monkeypatch.setattr(float16, "products_are_exact", lambda: True)
    layer, x = nn.Linear(8, 8).half().cuda(), torch.ones(2, 8).half().cuda()
    with torch.no_grad(), torch.autocast("cuda"):
        assert layer(x).dtype is HALF and count(lambda: layer(x)).operators == 1


def saved_bytes(model, x, enabled):
    sizes = {}

    def note(tensor):
        sizes[tensor.data_ptr()] = tensor.numel() * tensor.element_size()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), torch.autocast("cuda", enabled=enabled):
        result = model(x)
    assert result.requires_grad
    return sum(sizes.values())


def test_autocast_halves_what_is_saved():
    layer = nn.Linear(16, 16).cuda()
    model, x = nn.Sequential(layer, nn.GELU(), layer, nn.ReLU(), layer), torch.ones(4, 16).cuda()
    assert saved_bytes(model, x, True) * 2 == saved_bytes(model, x, False)


def test_a_cast_weight_is_never_stale():
    layer, x = nn.Linear(1, 1, bias=False).cuda(), torch.ones(1, 1).cuda()
    for value in (2, 3):
        layer.weight.data.fill_(value)
        with torch.autocast("cuda"):
            with torch.no_grad():
                layer(x)
            assert layer(x).item() == value and layer(x).requires_grad


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(2))
        self.attention = nn.TransformerEncoderLayer(4, 2, 8, 0, "gelu", batch_first=True)
        self.memory, self.head = nn.LSTM(4, 4, batch_first=True), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.memory(self.attention(self.image(x)))[0][:, -1])


def test_training_with_a_scaler_stays_on_the_device_and_matches_float32():
    def train(model, x, y, enabled):
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.5), torch.cuda.amp.GradScaler(1024, enabled=enabled)
        for _ in range(3):
            with torch.autocast("cuda", enabled=enabled):
                logits = model(x)
                loss = F.cross_entropy(logits, y)
            assert (logits.dtype, loss.dtype) == (HALF if enabled else FLOAT, FLOAT)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            yield loss.item()

    model, x, y = Mixture(), torch.randn(3, 2, 6, 6), torch.arange(3)
    expected = list(train(copy.deepcopy(model), x, y, False))
    assert list(train(model.cuda(), x.cuda(), y.cuda(), True)) == pytest.approx(expected, abs=3e-3)
    assert expected[-1] < expected[0] - 0.01 and not counter.counts


@pytest.mark.parametrize("layer", [nn.Linear(2, 1), nn.Conv1d(2, 1, 2)], ids=["linear", "convolution"])
def test_a_scaler_notices_an_overflow_in_a_product(layer):
    layer, scaler = layer.cuda(), torch.cuda.amp.GradScaler(1024)
    layer.bias, before = None, layer.weight.detach().clone()
    with torch.autocast("cuda"):
        loss = layer(torch.full((1, 2, 2), 100.0).cuda()).sum()
    scaler.scale(loss).backward()
    scaler.step(torch.optim.SGD(layer.parameters(), 1))
    scaler.update()
    assert torch.equal(layer.weight, before) and scaler.get_scale() == 512


@pytest.mark.parametrize("scale", [4.0, 3e38])
@pytest.mark.parametrize("tracked", [0, 2])
@pytest.mark.parametrize("found", [0.0, 2.0])
def test_the_scale_is_updated_as_on_the_cpu(scale, tracked, found, same_as_cpu):
    state = torch.tensor(scale), torch.tensor(tracked, dtype=torch.int32), torch.tensor([found])
    same_as_cpu(lambda *state: torch._amp_update_scale_(*state, 2.0, 0.5, 3), *state)


@pytest.mark.parametrize("value", [3e38, math.inf, -math.inf, math.nan])
def test_unscaling_finds_what_is_not_finite(value, same_as_cpu):
    def unscale(first, second, found, factor):
        torch._amp_foreach_non_finite_check_and_unscale_([first, second], found, factor)
        return found

    same_as_cpu(unscale, torch.ones(2, 2), torch.tensor([1, value, value]), torch.zeros(1), torch.tensor([0.25]))


def test_scaled_mm():
    a, b, bias = (torch.randn(shape) for shape in ((16, 32), (16, 32), (16,)))
    a, b = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn).t()
    scales = {name: torch.tensor(value).cuda() for name, value in {"scale_a": 0.5, "scale_b": 3.0}.items()}
    expected = a.float() @ b.float() * 1.5
    result, _ = torch._scaled_mm(a.cuda(), b.cuda(), bias=bias.half().cuda(), out_dtype=HALF, **scales)
    torch.testing.assert_close(result.cpu(), (expected + bias.half()).half())
    result, peak = torch._scaled_mm(a.cuda(), b.cuda(), scale_result=torch.tensor(64.0).cuda(), **scales)
    assert result.dtype is a.dtype and peak.item() == pytest.approx(expected.abs().max().item())
    assert torch.equal(result.cpu().float(), (expected * 64).clamp(-448, 448).to(a.dtype).float())


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_recomputes_in_float16(use_reentrant):
    layer, x, seen = nn.Linear(4, 4).cuda(), torch.ones(2, 4).cuda().requires_grad_(), []

    def block(x):
        seen.append((y := layer(x)).dtype)
        return y * y

    with torch.autocast("cuda"):
        result = checkpoint(block, x, use_reentrant=use_reentrant)
    result.sum().backward()
    assert seen == [HALF, HALF] and layer.weight.grad.dtype is FLOAT


@torch.no_grad()
def test_a_compiled_module_follows_autocast():
    layer, x = nn.Linear(4, 4).cuda().eval(), torch.ones(2, 4).cuda()
    with torch.autocast("cuda"):
        torch.testing.assert_close(torch.compile(layer)(x), layer(x))
