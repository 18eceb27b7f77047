"""Operators, traffic and waits. Unlike times, they do not depend on the machine's load."""

import pytest
import torch
from packing import FORMATS, relative_error, sample
from small_steps import STEPS
from torch.nn import functional as F

from devshim.backends.directml import rowwise
from devshim.runtime.fallback import counter

# Stock torch-directml's, by benchmarks/directml_steps.py.
STOCK_OPERATORS = {
    "gpt_training": 902,
    "gpt_token": 104,
    "resnet_training": 994,
    "resnet_inference": 69,
    "unet_training": 328,
    "unet_inference": 36,
}

pytestmark = pytest.mark.usefixtures("with_known_values")


@pytest.mark.parametrize("make", STEPS)
def test_a_step_issues_little_more_than_stock(make, count):
    counts = count(make("cuda"))
    assert 0 < counts.operators <= 1.3 * STOCK_OPERATORS[make.__name__] and counts.waits <= 3 and not counter.counts


def test_the_counter_counts(count):
    x, host = torch.ones(256).cuda(), torch.ones(256)
    counts = count(lambda: (x * host.cuda()).cpu())
    assert (counts.operators, counts.traffic, counts.uploads, counts.waits) == (1, 3 * 1024, 1, 1)


@pytest.mark.parametrize(
    ("function", "most"),
    [(torch.relu, 1), (lambda x: x * 0.3, 11), (lambda x: F.layer_norm(x, [8]), 14)],
    ids=["relu", "scaling", "layer_norm"],
)
def test_float16_takes_few_operators(function, most, count):
    x = torch.ones(2, 8).half().cuda()
    assert count(lambda: function(x)).operators <= most


def test_unscaling_takes_four_operators_a_gradient(count):
    gradients, found, factor = [torch.ones(4).cuda() for _ in range(20)], torch.zeros(()).cuda(), torch.ones(()).cuda()
    counts = count(lambda: torch._amp_foreach_non_finite_check_and_unscale_(gradients, found, factor))
    assert counts.operators <= 4 * len(gradients) + 10 and counts.waits == 0


@pytest.mark.parametrize("name", FORMATS)
def test_a_quantized_layer_takes_few_operators_and_never_waits(name, count, without_shaders):
    layer, x = sample(name, 96, 128, 32).to("cuda"), torch.randn(1, 128).half().cuda()
    counts = count(lambda: layer(x))
    assert counts.operators <= (16 if name in ("int4", "int8") else 40) and counts.waits == counts.uploads == 0


def test_int4_moves_at_most_25_times_its_weight(count, without_shaders):
    layer, x = sample("int4", 256, 256).to("cuda"), torch.randn(1, 256).half().cuda()
    assert count(lambda: layer(x)).traffic <= 25 * layer.arguments[0].numel()


@pytest.mark.parametrize("name", ["int4", "int8", "nf4"])
@pytest.mark.parametrize("wraps", [True, False], ids=["int8 wraps", "it does not"])
def test_tiles_and_views_under_autocast(monkeypatch, name, wraps, without_shaders):
    monkeypatch.setattr(rowwise, "_TILE", 2**10)
    monkeypatch.setattr(rowwise, "_int8_products_wrap", lambda: wraps)
    layer, x = sample(name, 80, 64), torch.randn(4, 81)
    with torch.autocast("cuda"):
        assert relative_error(layer.to("cuda")(x.cuda()[1:, 1:65]), x[1:, 1:65].double() @ layer.matrix.T) < 1e-5
        assert relative_error(layer.to("cuda")(x.cuda()[1:, 1:], True), x[1:, 1:].double() @ layer.matrix) < 1e-5


def test_int4_takes_the_last_rows_of_a_batch(without_shaders):
    layer, x = sample("int4", 32, 64), torch.randn(3, 64)
    assert relative_error(layer.to("cuda")(x.cuda()[1:]), x[1:].double() @ layer.matrix.T) < 1e-5


def test_an_int4_product_overflows_to_infinity(without_shaders):
    layer, x = sample("int4", 32, 512), torch.full((1, 512), 6e4).half()
    expected = (x.double() @ layer.matrix.T).half()
    torch.testing.assert_close(layer.to("cuda")(x.cuda()).cpu(), expected)
    assert expected.isinf().any() and not expected.isinf().all()


@pytest.mark.parametrize("name", ["int4", "int8"])
def test_a_plain_product_is_rounded_to_the_nearest(name, without_shaders):
    layer, x = sample(name, 256, 64).to("cuda"), torch.randn(3, 64).half().cuda()
    assert torch.equal(layer(x).cpu(), layer(x.float()).cpu().half())
