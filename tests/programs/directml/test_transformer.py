"""A padded batch in `nn.TransformerEncoder`, against torch's own fast path on the CPU."""

import copy
import math
from unittest import mock

import pytest
import torch
from torch import nn

from devshim.runtime.fallback import counter

pytestmark = pytest.mark.filterwarnings("ignore:.*(nested tensors|enable_nested_tensor)")

# No sequence is of full length, and the result still is.
PADDING = torch.arange(5) >= torch.tensor([[4], [2], [1]])
WITH_A_GAP = PADDING | (torch.arange(5) == 1)


@pytest.fixture(autouse=True)
def with_a_tensor_on_the_device():
    """Until then, devshim leaves these layers alone."""
    torch.ones(1).cuda()


def encoder(norm=False, heads=2, layer=(), **options):
    layer = nn.TransformerEncoderLayer(4, heads, 8, 0.0, **{"batch_first": True, **dict(layer)})
    model = nn.TransformerEncoder(layer, 2, nn.LayerNorm(4) if norm else None, **options).eval()
    if norm:
        nn.init.normal_(model.norm.bias)
    return model


def by_torch(model, *args, **kwargs):
    with (
        mock.patch.object(nn.TransformerEncoder, "forward", nn.TransformerEncoder._devshim_dense_forward),
        mock.patch("torch.backends.mha.get_fastpath_enabled", lambda: torch.backends.mha._is_fastpath_enabled),
        mock.patch("torch._nested_tensor_from_mask", wraps=torch._nested_tensor_from_mask) as nest,
    ):
        return model(*args, **kwargs), nest.called


def check(model, padding=PADDING, x=None, prepare=lambda model: model, **masks):
    """Returns whether torch made a nested tensor."""
    x, masks = torch.randn(*padding.shape, 4) if x is None else x, {"src_key_padding_mask": padding, **masks}
    expected, nested = by_torch(model, x, **masks)
    moved = prepare(copy.deepcopy(model).cuda())
    found = moved(torch.stack([x, x]).cuda()[1], **{name: mask.cuda() for name, mask in masks.items()})
    torch.testing.assert_close(found.cpu(), expected, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(model(x, **masks), expected, rtol=1e-3, atol=1e-4)
    assert not counter.counts
    return nested


@torch.no_grad()
def test_padded_positions_are_zeros_before_the_last_norm():
    assert check(encoder()) and check(encoder(norm=True))
    assert check(encoder(), PADDING * -2.0)
    assert check(encoder(), PADDING | torch.tensor([[False], [True], [False]]))
    assert check(encoder(), x=torch.randn(3, 5, 4).masked_fill(PADDING[..., None], math.nan))


@torch.no_grad()
def test_a_mask_with_a_gap_is_nested_only_if_it_is_not_checked():
    assert not check(encoder(), WITH_A_GAP)
    assert check(encoder(mask_check=False), WITH_A_GAP)


@torch.no_grad()
def test_where_torch_does_not_nest():
    models = (
        encoder(enable_nested_tensor=False),
        encoder(heads=1),
        encoder(layer={"norm_first": True}),
        encoder().train(),
    )
    assert not any(map(check, models))
    assert not check(encoder(), mask=torch.ones(5, 5).triu(1).bool())
    assert not check(encoder(), PADDING[0])


def test_gradients_count_only_if_they_are_wanted():
    assert not check(encoder())
    assert check(encoder().requires_grad_(False))


@torch.no_grad()
def test_the_programs_own_switch():
    assert torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        assert not torch.backends.mha.get_fastpath_enabled() and not check(encoder())
    finally:
        torch.backends.mha.set_fastpath_enabled(True)


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_nothing_is_nested_under_autocast(dtype):
    with torch.autocast("cuda", dtype):
        assert encoder().cuda()(torch.randn(3, 5, 4).cuda(), src_key_padding_mask=PADDING.cuda()).all()


@torch.no_grad()
def test_a_decoder_that_attends_to_the_padding():
    model = nn.Transformer(4, 2, 1, 1, 8, batch_first=True).eval()
    source, target = torch.randn(3, 5, 4), torch.randn(3, 2, 4)
    expected, nested = by_torch(model, source, target, src_key_padding_mask=PADDING)
    found = model.cuda()(source.cuda(), target.cuda(), src_key_padding_mask=PADDING.cuda())
    torch.testing.assert_close(found.cpu(), expected, rtol=1e-3, atol=1e-4)
    assert nested


@torch.no_grad()
def test_a_scripted_encoder():
    assert check(encoder(norm=True), prepare=torch.jit.script)


@pytest.mark.slow
@torch.no_grad()
def test_a_compiled_encoder():
    assert check(encoder(norm=True), prepare=torch.compile)
