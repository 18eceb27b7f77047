"""Float16 results are the nearest to those in float32, and overflow to infinity, whatever the driver does."""

import functools
import math
from unittest import mock

import pytest
import torch
from torch.nn import functional as F

from devshim.backends.directml import float16, raw
from devshim.backends.directml.repairs import float16_products
from devshim.backends.directml.shaders import rounding, trial
from devshim.core.state import state
from devshim.runtime.fallback import counter

COMBINATIONS = [torch.add, torch.sub, torch.mul, torch.div]


@pytest.fixture(params=[False, True], ids=["plain", "shaders"])
def uses_shaders(request, monkeypatch):
    assert not request.param or trial.shaders_work(state.interface.name)
    monkeypatch.setattr(rounding, "is_enabled", request.param)
    yield request.param
    rounding.is_enabled = False


def spread(*shape):
    """Over all of float16's range."""
    return (torch.randn(shape) * 2.0 ** torch.randint(-20, 17, shape)).clamp(-65504, 65504).half()


def whole(*shape):
    """Their products' sums are exact in float32 in any order, and need rounding in float16, or overflow."""
    return torch.randint(-250, 250, shape).half()


def assert_nearest(function, *inputs):
    expected = function(*(x.to(torch.float32, copy=True) for x in inputs)).half()
    found = function(*(x.cuda() for x in inputs))
    torch.testing.assert_close(found.cpu(), expected, rtol=0, atol=0, equal_nan=True)
    assert not counter.counts
    return expected


@pytest.mark.parametrize("combine", COMBINATIONS)
def test_arithmetic(combine, uses_shaders):
    left, right = spread(1001), spread(1001)
    special = torch.tensor([65504, -65504, 16, 0, 2**-24, math.inf, -math.inf, math.nan]).half()
    assert_nearest(combine, left, right)
    assert_nearest(combine, special[:, None], special)
    for number in (1, 3, -0.375, 2.0**17):
        assert_nearest(lambda x, number=number: combine(x, number), left)
        assert_nearest(lambda x, number=number: combine(number, x), left)
        assert_nearest(lambda x, number=number: combine(x, torch.tensor(number)), left)


LAYOUTS = {
    "transposed": lambda x, y: x.mT * y.mT,
    "one transposed": lambda x, y: x[..., :3].mT * y[..., :3],
    "broadcast": lambda x, y: x[:, :1, 1:] - y[0, :, :1, :, 1:2],
    "five that do not merge": lambda x, y: x[..., :3] + y[..., :3].permute(4, 3, 2, 1, 0),
    "no dimensions": lambda x, y: x.flatten()[1] * y.flatten()[0],
    "a factor": lambda x, y: torch.sub(x, y, alpha=4),
    "in place": lambda x, y: x.mul_(y),
    "with itself": lambda x, y: x.add_(x),
    "into a part": lambda x, y: (x.flatten()[:7].add_(y.flatten()[:7]), x[1:, ..., ::2].mT.mul_(3), x)[-1],
    "out": lambda x, y: (torch.mul(x.flatten()[:7], 3, out=y.flatten()[:7]), y)[-1],
    "out with gaps": lambda x, y: (torch.mul(x[..., :3], 3, out=y[..., ::2]), y)[-1],
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_arithmetic_in_any_layout(name, uses_shaders):
    assert_nearest(LAYOUTS[name], spread(3, 3, 3, 3, 5), spread(3, 3, 3, 3, 5))


PRODUCTS = {
    "mm": (torch.mm, (9, 24), (24, 7)),
    "linear": (F.linear, (2, 5, 24), (7, 24)),
    "linear with a bias": (F.linear, (9, 1032), (34, 1032), (34,)),
    "linear with odd inputs": (F.linear, (9, 21), (7, 21), (7,)),
    "addmm": (lambda c, a, b: torch.addmm(c, a, b.T, beta=3, alpha=0.5), (7,), (9, 24), (7, 24)),
    "addmm in place": (lambda c, a, b: c.addmm_(a, b.T), (9, 7), (9, 24), (7, 24)),
    "addmv": (torch.addmv, (60,), (60, 24), (24,)),
    "bmm": (torch.bmm, (2, 9, 24), (2, 24, 7)),
    "baddbmm": (torch.baddbmm, (7,), (2, 9, 24), (2, 24, 7)),
    "convolution": (F.conv2d, (2, 3, 5, 5), (4, 3, 3, 3), (4,)),
    "transposed convolution": (F.conv_transpose2d, (2, 3, 5, 5), (3, 4, 3, 3)),
    "sum": (lambda x: (x * 128).sum(1), (60, 24)),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_products(name, uses_shaders):
    function, *shapes = PRODUCTS[name]
    with torch.no_grad():
        expected = assert_nearest(function, *(whole(*shape) for shape in shapes))
    assert expected.isinf().any() and not expected.isinf().all()


@pytest.mark.parametrize("name", ["mm", "linear with a bias", "addmm"])
def test_a_large_weight_is_widened_in_tiles(name, monkeypatch, without_shaders):
    function, *shapes = PRODUCTS[name]
    monkeypatch.setattr(float16_products, "_TILE", math.prod(shapes[1 + (name == "addmm")]) // 3)
    with mock.patch.object(float16_products, "_in_tiles", wraps=float16_products._in_tiles) as tiled:
        assert_nearest(function, *(whole(*shape) for shape in shapes))
    assert tiled.called is not float16.products_are_exact()


@pytest.mark.parametrize("name", ["mm", "bmm", "convolution"])
def test_gradients_of_products(name):
    function, *shapes = PRODUCTS[name]

    def gradients(upstream, *inputs):
        result = function(*(x.requires_grad_() for x in inputs))
        return torch.cat([each.flatten() for each in torch.autograd.grad(result, inputs, upstream)])

    inputs = [whole(*shape) for shape in shapes]
    assert assert_nearest(gradients, whole(*function(*inputs).shape), *inputs).isinf().any()


def test_no_step_of_one_operator_overflows():
    large = torch.tensor([6e4, -6e4, 1001]).half()
    assert_nearest(lambda x: torch.lerp(x, -x, 0.25), large)
    assert_nearest(lambda x: torch.rsub(x, x, alpha=2), large)


@pytest.mark.parametrize("function", [torch.atan, torch.asinh, F.elu, F.hardsigmoid, lambda x: x**1.5])
def test_functions_that_have_other_repairs(function):
    """The device's float32 results are the reference, since their last digits differ from the CPU's."""
    x = spread(500).cuda()
    torch.testing.assert_close(function(x).cpu(), function(x.float()).cpu().half(), rtol=0, atol=0, equal_nan=True)


def test_numbers_beyond_the_range(same_as_cpu):
    x = torch.tensor([1, 65504, math.inf, -math.inf]).half()
    same_as_cpu(lambda x: torch.stack([x < 1e6, x >= -1e9, x == 65519, x == 70000, x > math.nan]), x)
    same_as_cpu(lambda x: x.masked_fill(x > 1, x[0].float() / 3), x)
    same_as_cpu(lambda x: x.clone().fill_(x[1].float() + 1), x)


def test_what_the_repairs_cost(uses_shaders, count):
    x, weight = whole(1, 256).cuda(), whole(256, 256).cuda()
    for function in (lambda: x + x, lambda: x * 0.3):
        assert count(function).operators <= (1 if uses_shaders else 12)
    counts, (operators, traffic) = count(lambda: F.linear(x, weight)), (2, 1.1) if uses_shaders else (12, 5.5)
    assert counts.operators <= operators and counts.traffic <= traffic * weight.nbytes and counts.waits == 0


def test_a_driver_that_is_exact_gets_no_repair(monkeypatch, count, without_shaders):
    """With a shape of its own, since the choice of a repair is remembered."""
    for name in ("arithmetic_is_exact", "products_are_exact"):
        monkeypatch.setattr(float16, name, lambda: True)
    x = whole(1, 11, 13, 1).cuda()
    matrix = x.view(11, 13)
    assert count(lambda: x + x).operators == count(lambda: matrix @ matrix.T).operators == 1
    unguarded = functools.partial(raw.kernel(torch.ops.aten.convolution_overrideable.default), x, x, None)
    assert count(lambda: F.conv2d(x, x)) == count(lambda: unguarded([1, 1], [0, 0], [1, 1], False, [0, 0], 1))


@pytest.mark.parametrize("spoiled", [None, "_by_matrix", "_by_batch", "_by_convolution"])
def test_the_self_test_of_products(spoiled, monkeypatch):
    """Each product is the driver's own in float32, which the CPU then rounds, or for one of them saturates."""

    def rounded(name, product):
        def compute(x, weight):
            wide = product(raw.cast(x, torch.float32), raw.cast(weight, torch.float32)).cpu()
            return (wide.clamp(-65504, 65504) if name == spoiled else wide).half().cuda()

        return compute

    for name in ("_by_matrix", "_by_batch", "_by_convolution"):
        monkeypatch.setattr(float16, name, rounded(name, getattr(float16, name)))
    assert float16.products_are_exact.__wrapped__() is (spoiled is None)
