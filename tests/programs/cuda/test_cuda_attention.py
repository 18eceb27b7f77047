"""torch's private attention operators, against attention in float64."""

import math

import pytest
import torch

import devshim

aten = torch.ops.aten
pytestmark = pytest.mark.skipif(devshim.device().type != "cpu", reason="DirectML does not serve these")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def drawn(*shapes):
    return [torch.randn(shape, device="cuda", dtype=torch.float16, requires_grad=True) for shape in shapes]


def reference(q, k, v, low=-99, high=99, bias=0):
    """Heads come first. Query i sees the keys from i + low to i + high."""
    q, k, v = (x.double().repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (q, k, v))
    distance = torch.arange(k.shape[-2], device="cuda") - torch.arange(q.shape[-2], device="cuda")[:, None]
    scores = (q @ k.mT / q.shape[-1] ** 0.5 + bias).masked_fill((distance < low) | (distance > high), -math.inf)
    return scores.softmax(-1) @ v, scores.logsumexp(-1)


def assert_agree(got, expected, inputs=()):
    weights = torch.randn_like(got)
    results = [(x, *(torch.autograd.grad(x, inputs, weights.to(x.dtype)) if inputs else ())) for x in (got, expected)]
    torch.testing.assert_close(*results, atol=6e-3, rtol=4e-3, check_dtype=False)


@pytest.mark.parametrize("causal", [False, True])
def test_flash_aligns_to_the_bottom_right(causal):
    q, k, v = drawn((2, 4, 5, 8), (2, 2, 9, 8), (2, 2, 9, 8))
    with torch.autocast("cuda"):
        out, sums = aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal)[:2]
    expected, expected_sums = reference(q, k, v, high=4 if causal else 99)
    assert_agree(out, expected, (q, k, v))
    torch.testing.assert_close(sums, expected_sums.float())


@pytest.mark.parametrize("kind", ["efficient", "cudnn"])
def test_the_others_align_to_the_top_left_and_take_a_bias(kind):
    q, k, v, bias = drawn((2, 2, 5, 8), (2, 2, 16, 8), (2, 2, 16, 8), (2, 2, 5, 16))
    bias = bias if kind == "efficient" else bias.detach()
    out, sums = getattr(aten, f"_scaled_dot_product_{kind}_attention")(q, k, v, bias, True, 0.0, True)[:2]
    expected, expected_sums = reference(q, k, v, high=0, bias=bias)
    assert_agree(out, expected, (q, k, v, bias)[: 3 + bias.requires_grad])
    torch.testing.assert_close(sums.flatten(2)[..., :5], expected_sums.float())


def packed_reference(q, k, v, q_bounds, k_bounds, left):
    parts = []
    for at in range(len(q_bounds) - 1):
        queries, keys = slice(*q_bounds[at : at + 2]), slice(*k_bounds[at : at + 2])
        shift = keys.stop - keys.start - queries.stop + queries.start
        parts.append(reference(*(x.transpose(0, 1) for x in (q[queries], k[keys], v[keys])), shift - left, shift)[0])
    return torch.cat(parts, 1).transpose(0, 1)


def test_packed_sequences():
    q, k, v = drawn((9, 2, 8), (13, 2, 8), (13, 2, 8))
    bounds = [0, 4, 9], [0, 7, 13]
    given = [torch.tensor(each, dtype=torch.int32, device="cuda") for each in bounds]
    window = {"window_size_left": 2, "window_size_right": 0}
    out = aten._flash_attention_forward(q, k, v, *given, 5, 7, 0.0, True, False, **window)[0]
    assert_agree(out, packed_reference(q, k, v, *bounds, 2), (q, k, v))
    out = aten._efficient_attention_forward(q[None], k[None], v[None], None, *given, 5, 7, 0.0, 2, True)[0]
    assert_agree(out[0], packed_reference(q, k, v, *bounds, 99), (q, k, v))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="this torch has other operators")
def test_varlen_attn():
    from torch.nn.attention.varlen import varlen_attn, varlen_attn_out

    q, k, v = drawn((9, 4, 8), (9, 2, 8), (9, 2, 8))
    bounds = torch.tensor([0, 4, 9], dtype=torch.int32, device="cuda")
    options = {"window_size": (-1, 0), "enable_gqa": True}
    expected = packed_reference(q, k, v, [0, 4, 9], [0, 4, 9], 99)
    assert_agree(varlen_attn(q, k, v, bounds, bounds, 5, 5, **options), expected, (q, k, v))
    with torch.no_grad():
        table = torch.tensor([[2, 0], [1, 3]], dtype=torch.int32, device="cuda")
        pages = [x[[3, 8, 8, 4, 5, 6, 0, 1, 2, 7, 8, 0]].view(4, 3, 2, 8) for x in (k, v)]
        out = torch.empty_like(q)
        varlen_attn_out(out, q, *pages, bounds, None, 5, 5, seqused_k=bounds.diff(), block_table=table, **options)
        assert_agree(out, expected)


def test_ring_attention_gets_one_blocks_share_of_the_gradients():
    q, k, v = drawn((1, 2, 6, 8), (1, 2, 12, 8), (1, 2, 12, 8))
    out, sums, *rest = aten._scaled_dot_product_flash_attention(q, k, v)
    gradient = torch.randn_like(out)
    with torch.no_grad():
        first, second = (
            aten._scaled_dot_product_flash_attention_backward(
                gradient, q, keys, values, out, sums, None, None, 6, 6, 0.0, False, *rest[4:6]
            )
            for keys, values in zip(k.chunk(2, 2), v.chunk(2, 2), strict=True)
        )
    joined = first[0] + second[0], torch.cat([first[1], second[1]], 2), torch.cat([first[2], second[2]], 2)
    expected = torch.autograd.grad(reference(q, k, v)[0], (q, k, v), gradient.double())
    torch.testing.assert_close(joined, expected, atol=6e-3, rtol=4e-3)


def test_dropout_is_the_same_in_both_passes():
    q, k = drawn((1, 2, 64, 32), (1, 2, 32, 32))
    # With these values the output is the matrix of weights.
    v = torch.eye(32, device="cuda", dtype=torch.float16).expand(1, 2, -1, -1).requires_grad_()
    host = torch.get_rng_state()
    out = aten._scaled_dot_product_flash_attention(q, k, v, 0.25)[0]
    assert 0.2 < (out == 0).float().mean() < 0.3 and torch.equal(host, torch.get_rng_state())
    weights = (q.double() @ k.double().mT / 32**0.5).softmax(-1) * (out != 0) / 0.75
    assert_agree(out, weights @ v.double(), (q, k, v))


def test_a_query_that_sees_no_key_gives_zeros():
    q, k, v = drawn((1, 1, 5, 8), (1, 1, 3, 8), (1, 1, 3, 8))
    out = aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True)[0]
    assert_agree(out, torch.nn.functional.pad(reference(q[:, :, 2:], k, v, high=0)[0], (0, 0, 2, 0)), (q, k, v))
