"""Faults of stock torch-directml, each with arguments that show it."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from devshim.backends.directml import repairs


def values(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape))).requires_grad_()


def indices(x, *numbers):
    return torch.tensor(numbers, device=x.device)


IMAGES, MATRIX = values(2, 3, 5, 6), values(3, 4)
EXTREMES = torch.tensor([1.0, math.nan, math.inf, -math.inf, 0, -2])
SPECKLED = IMAGES.detach().masked_fill(IMAGES > 1, math.nan).requires_grad_()

ON_DEVICE = {
    "float times bool": (lambda x: x * (x > 0), MATRIX),
    "float times True": (lambda x: x * True + (True * x).mul_(True) + x * False + x.half() * True, MATRIX),
    "the same in place": (lambda x: x.clone().mul_(x > 0), MATRIX),
    "full": (lambda x: torch.full((2,), 1.5, device=x.device), MATRIX),
    "eye": (lambda x: torch.eye(2, 3, device=x.device) @ x, MATRIX),
    "1 - x": (lambda x: 1 - x, MATRIX),
    "a number in first place": (lambda x: torch.stack([torch.sub(3, x), torch.div(0.5, x)]), MATRIX),
    "bilinear": (lambda x: F.interpolate(x, (7, 4), mode="bilinear"), IMAGES),
    "bilinear corners": (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True), IMAGES),
    "nearest": (lambda x: F.interpolate(x, scale_factor=1.7), IMAGES),
    "adaptive pooling": (lambda x: F.adaptive_avg_pool2d(x, (3, 4)), IMAGES),
    "max pool indices": (lambda x: F.max_pool2d(x, 2, return_indices=True)[1], IMAGES),
    "one_hot": (lambda x: F.one_hot(indices(x, 2, 0), 3), MATRIX),
    "cat with empty": (lambda x: torch.cat([x[:0], x, x[3:]]), MATRIX),
    "repeat": (lambda x: x.repeat(2, 1, 2, 1, 1), MATRIX),
    "mixed padding": (lambda x: F.pad(x, (1, -1, 2, 0), value=2) + F.pad(x, (1, -1, 2, 0), value=5), IMAGES),
    "reflection padding": (lambda x: F.pad(x, (-1, 1, 2, 3), "reflect"), IMAGES),
    "even reflection padding": (nn.ReflectionPad2d(2), IMAGES),
    "norm": (lambda x: x.norm(math.inf, 1) + torch.linalg.norm(x), MATRIX),
    "variance": (lambda x: x.var() + x.std(0), MATRIX),
    "amax": (lambda x: x.amax(1) * 3 + x.max(1).values, MATRIX),
    "tril": (torch.tril, IMAGES),
    "flip": (lambda x: x.flip(-1), MATRIX),
    "roll": (lambda x: x.roll((1, -2), (2, 3)), IMAGES),
    "masked_select": (lambda x: x[:, None].masked_select(x.detach()[:2] > 0), MATRIX.detach()),
    "mse": (lambda x: F.mse_loss(x, x.detach().flip(0), reduction="none"), MATRIX),
    "cross entropy": (lambda x: F.cross_entropy(x, indices(x, 1, -1, 3), ignore_index=-1, reduction="none"), MATRIX),
    "repeated rows": (lambda x: x[indices(x, 0, -1, 0, 0, 2, 0, 0)], MATRIX),
    "embedding": (lambda x: F.embedding(indices(x, 1, 1, 0, 2, 1), x, padding_idx=0), MATRIX),
    "assignment by mask": (lambda x: x.index_put((x > 0,), x.new_zeros(())), MATRIX.detach()),
    "seven dimensions": (lambda x: (x.view(2, 3, 5, 1, 2, 1, 3).softmax(2) * 2).sum((1, 4)), IMAGES),
    "patches": (lambda x: x.view(2, 3, 5, 1, 2, 3).permute(0, 2, 4, 3, 5, 1).flatten(), IMAGES),
    "nine dimensions": (lambda x: x + x.permute(*range(8, -1, -1)), values(*[2] * 9)),
    "isfinite": (torch.isfinite, EXTREMES),
    "NaN in relu": (torch.relu, EXTREMES),
    "NaN in clamp": (lambda x: x.clamp(min=0), EXTREMES),
    "NaN in max": (lambda x: torch.stack([x.max(), x.amin(0), x.argmax().float()]), EXTREMES),
    "NaN in log_softmax": (lambda x: torch.cartesian_prod(x, x).log_softmax(1), EXTREMES),
    "NaN in max pooling": (lambda x: F.max_pool2d(x, 3, 2, 1), SPECKLED),
    "minus infinity in max pooling": (
        lambda x: F.max_pool2d(x, 2, 1, 1),
        IMAGES.detach().masked_fill(IMAGES < 0.5, -math.inf).requires_grad_(),
    ),
    "its position": (lambda x: F.max_pool2d(x, 2, return_indices=True)[1], SPECKLED),
    "NaN stays in its window": (lambda x: F.adaptive_avg_pool2d(x, (3, 4)), SPECKLED.detach()),
    "powers": (lambda x: x[:, None] ** x, torch.cat([EXTREMES, torch.tensor([-1, 0.5, -3, 3e38])])),
    "a root of minus infinity": (lambda x: torch.stack([x**0.25, x**-0.5]), EXTREMES),
    "bilinear at the same size": (lambda x: F.interpolate(x, (5, 6), mode="bilinear"), SPECKLED.detach()),
    "causal mask": (lambda x: torch.full_like(x, -math.inf).triu_(1), MATRIX.detach()),
    "NaN in tril": (lambda x: x[0, 0].tril(-1), SPECKLED),
    "weight norm": (nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 2, 2)), IMAGES),
    "large acosh": (torch.acosh, torch.logspace(-1, 38, 40)),
    "large angles": (
        lambda x: x.sin() + 2 * x.cos(),
        (torch.logspace(0, 38, 200) * values(200).sign()).detach().requires_grad_(),
    ),
    "diag with out": (lambda x: torch.diag(x, 1, out=x.new_empty(0)), MATRIX.detach()),
    "matmul with out": (lambda x: torch.matmul(x[0, 0, :, 0], x, out=x.new_empty(0)), IMAGES.detach()),
    "small expm1": (lambda x: torch.expm1(x * 1e-6) * 1e6, MATRIX),
    "out": (lambda x: torch.neg(x.detach(), out=x.new_empty(0)), MATRIX),
    "dropout's gradient": (lambda x: torch.ops.aten.native_dropout_backward(x, x > 0, 2.0), MATRIX),
    "NaN in relu_": (lambda x: x.clone().relu_(), EXTREMES),
    "NaN in max pooling with no gradient": (lambda x: F.max_pool2d(x, 3, 2, 1), SPECKLED.detach()),
    "bytes to floats": (lambda x: x.t().half(), torch.arange(256).byte().view(8, 32)),
    "int64 beside a number": (lambda x: (x > 2**24 - 1) ^ (x == 3), torch.tensor([2**24, 2**24 - 1, 2**32 + 3, 3])),
    "PReLU of a sequence": (nn.PReLU(3), values(2, 3, 4)),
    "a stable sort": (
        lambda x: torch.stack([x.sort(stable=True, descending=down).indices for down in (False, True)]),
        torch.randperm(8000, generator=torch.Generator().manual_seed(0)).half(),
    ),
    "LSTM": (nn.LSTM(4, 3, 2, bidirectional=True), values(3, 2, 4)),
    "GRU": (nn.GRU(4, 3, bias=False, batch_first=True), values(3, 2, 4)),
    "Conv3d": (nn.Conv3d(2, 4, 3, stride=2, padding=1, groups=2), values(2, 2, 5, 4, 6)),
    "ConvTranspose3d": (nn.ConvTranspose3d(2, 3, 3, stride=2, padding=1, output_padding=1), values(1, 2, 3, 2, 3)),
    "output padding": (nn.ConvTranspose2d(3, 2, 3, stride=2, padding=1, output_padding=1), IMAGES),
    "LayerNorm of data": (nn.LayerNorm(4), MATRIX.detach()),
    "GroupNorm and SiLU": (nn.Sequential(nn.GroupNorm(3, 3), nn.SiLU()), IMAGES),
    "GroupNorm of data": (nn.GroupNorm(1, 3, eps=0.5), IMAGES.detach()),
    "GroupNorm with no weights": (nn.GroupNorm(2, 4, eps=0.5, affine=False), values(2, 4, 2, 3, 2)),
    "NaN in separate windows": (lambda x: F.max_pool2d(x, 2, (2, 3), 1), SPECKLED),
    "frozen BatchNorm": (nn.BatchNorm2d(3).eval(), IMAGES),
}
ON_HOST = {
    "repeated gather": lambda x: x.gather(0, indices(x, [0] * 4, [0] * 4)),
    "twelve dimensions": lambda x: (x.repeat(8, 16).view(*[2] * 9, 1, 1, 3).transpose(0, 8) * 2).sum(1).flatten(),
    "cdist": lambda x: torch.cdist(x, x + 1, 0.5),
    "empty sum": lambda x: x[:0].sum(),
    "empty product": lambda x: x[:, :0] @ x[:0],
    "unique": lambda x: x.detach().round().unique(return_counts=True)[1],
    "unique of a matrix": lambda x: x.detach().round().unique(),
    "unique with NaN": lambda x: x.detach().flatten().log().unique(),
    "integers between fractions": lambda x: torch.arange(0.5, 4.2, 1.5, dtype=torch.int64, device=x.device),
    "mode with out": lambda x: torch.mode(x.detach().round(), out=(x.new_empty(0), indices(x, 0)[:0])),
    "nanmean with out": lambda x: torch.nanmean(x.detach().log(), 1, out=x.new_empty(0)),
    "median": lambda x: x.median(0).values,
    "dilated pooling": lambda x: F.max_pool1d(x, 2, 1, dilation=2),
    "ceil_mode": lambda x: F.max_pool2d(x[None], 2, ceil_mode=True),
}


@pytest.mark.parametrize("name", ON_DEVICE)
def test_repaired_on_the_device(name, same_as_cpu):
    same_as_cpu(*ON_DEVICE[name])


@pytest.mark.parametrize("name", ON_HOST)
def test_repaired_through_the_cpu(name, same_as_cpu):
    same_as_cpu(ON_HOST[name], MATRIX, stays=False)


@pytest.mark.parametrize("shape", [(2, 3), (4,), (9, 9)])
def test_out_of_another_shape_is_resized(shape):
    for operator, arguments in ((torch.sum, [0]), (torch.cumsum, [1]), (torch.mm, [torch.ones(4, 2)])):
        out = torch.empty(shape, device="cuda")
        operator(MATRIX.detach().cuda(), *[x.cuda() if torch.is_tensor(x) else x for x in arguments], out=out)
        torch.testing.assert_close(out.cpu(), operator(MATRIX.detach(), *arguments))


@pytest.mark.parametrize("pool", [F.max_pool2d, F.avg_pool2d])
def test_a_window_larger_than_the_image_raises(pool):
    with pytest.raises(RuntimeError, match="Output size is too small"):
        pool(IMAGES.cuda(), 7)


@torch.no_grad()
def test_a_transformer_infers_on_the_device(same_as_cpu):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2).eval()
    padding = torch.tensor([[False, False, True], [False, True, True]])
    same_as_cpu(lambda x, mask: encoder.to(x.device)(x, src_key_padding_mask=mask), values(2, 3, 4).detach(), padding)


@pytest.mark.parametrize("shape", [(3, 2), (2, 1, 3), (2, 3, 2, 2), (1, 2, 2, 1, 2)], ids=str)
@pytest.mark.parametrize("settings", [{}, {"momentum": None, "eps": 0.5}, {"affine": False}], ids=str)
def test_batch_norm_learns_statistics_and_infers_with_them(shape, settings, same_as_cpu):
    @torch.no_grad()
    def learn_and_infer(x):
        layer = [nn.BatchNorm1d, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d][x.dim() - 2](x.size(1), **settings)
        layer.to(x.device)
        for weight in layer.parameters():
            weight += torch.arange(len(weight), device=x.device)
        results = layer(x), layer(x * 2), layer.eval()(x), layer(x[-1:]), layer.running_mean, layer.running_var
        return torch.cat([result.flatten() for result in results])

    same_as_cpu(learn_and_infer, torch.randn(shape) + 3)


@pytest.mark.parametrize("combine", [torch.add, torch.sub, torch.Tensor.add_])
@pytest.mark.parametrize("alpha", [-0.25, 1e-20, 0, 3])
def test_a_sum_with_a_factor_has_the_whole_range(combine, alpha, same_as_cpu):
    x, y = torch.tensor([[3e38, 1e30, 1e-30, 1, 1], [1e38, 1, 1, 1e30, math.inf]])
    same_as_cpu(lambda x, y: combine(combine(x, y, alpha=alpha), 2, alpha=alpha), x, y)


@pytest.mark.parametrize("combine", [torch.addcmul, torch.addcdiv, torch.Tensor.addcdiv_])
def test_a_tiny_learning_rate_is_not_zero(combine, same_as_cpu):
    same_as_cpu(lambda x, y: combine(x, y * 1e8, y, value=-1e-8), torch.rand(2, 3), torch.rand(3) + 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("shape", [(3,), (2, 3), (2, 1, 2, 3), (0, 3), (2, 1)], ids=str)
def test_linear_in_inference(shape, dtype, same_as_cpu):
    @torch.no_grad()
    def layers(x, weight, bias):
        return torch.stack(
            [F.linear(x, weight, bias), F.linear(x, weight), F.linear(x, weight[:1], bias[1:]).expand(*shape[:-1], 2)]
        )

    same_as_cpu(
        layers, *(torch.randint(-4, 5, size).to(dtype) for size in (shape, (2, shape[-1]), (2,))), stays=all(shape)
    )


@pytest.mark.parametrize("settings", [{}, {"stride": 2, "padding": (1, 0)}, {"dilation": 2, "groups": 3}], ids=str)
@pytest.mark.parametrize("has_bias", [False, True])
def test_convolution_in_inference(settings, has_bias, same_as_cpu):
    layer = nn.Conv2d(3, 3, 2, bias=has_bias, **settings)

    @torch.no_grad()
    def repeatedly(x):
        inputs = x, x * 2, x.mT.contiguous().mT, torch.cat([x, x])[2:]
        return torch.stack([layer.to(x.device)(each) for each in inputs])

    same_as_cpu(repeatedly, IMAGES.detach())


def test_a_convolution_that_was_refused_is_refused_again():
    for _ in range(2):
        with torch.no_grad(), pytest.raises(RuntimeError, match="to have 2 channels"):
            nn.Conv2d(2, 2, 1).cuda()(IMAGES.cuda())


@pytest.mark.parametrize("settings", [{}, {"is_causal": True}, {"scale": -0.5}], ids=str)
@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (1, 1, 1, 1), (1, 2, 1, 3), (2, 3, 4)], ids=str)
def test_attention_in_inference(shape, settings, same_as_cpu):
    @torch.no_grad()
    def attend(query, key, value):
        layouts = (query, key, value), [torch.stack([x.mT, x.mT])[1].mT for x in (query, key, value)]
        shared = query, key[:1], value[:1]
        return torch.stack([F.scaled_dot_product_attention(*each, **settings) for each in (*layouts, shared)])

    same_as_cpu(attend, torch.randn(shape), torch.randn(*shape[:-2], 6, shape[-1]), torch.randn(*shape[:-2], 6, 2))


def test_linear_refuses_the_wrong_width():
    with torch.no_grad(), pytest.raises(RuntimeError, match="cannot be multiplied"):
        nn.Linear(2, 2).cuda()(torch.ones(2, 3).cuda())


def test_a_mode_sees_the_operators_of_inference():
    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)).cuda().eval()
    with torch.no_grad(), FlopCounterMode(display=False) as flops:
        model(torch.ones(4, 3).cuda())
    assert flops.get_total_flops() == 2 * 4 * 3 * 2


def test_batch_norm_refuses_statistics_of_the_wrong_length():
    with torch.no_grad(), pytest.raises(RuntimeError, match="should contain 3 elements"):
        nn.BatchNorm1d(2).cuda().eval()(torch.ones(2, 3).cuda())


def test_batch_norm_of_nothing():
    assert F.batch_norm(torch.ones(0).cuda(), None, None, training=True).shape == (0,)


def test_an_index_out_of_range_raises():
    x, index = torch.ones(2, 2).cuda(), torch.tensor([0, 2]).cuda()
    for look_up in (lambda: x[index], lambda: F.embedding(index, x), lambda: F.cross_entropy(x, index)):
        with pytest.raises(IndexError):
            look_up()


def test_every_row_names_real_operators():
    for name in (name for repair in repairs.TABLE for name in repair.operators.split()):
        assert hasattr(torch.ops.aten, name) or hasattr(torch.ops.aten, f"{name}_"), name


def test_a_remembered_call_is_still_checked_for_its_values():
    x = torch.ones(3).cuda()
    assert x.index_select(0, indices(x, 2)).item() == 1 and x.sub_(torch.zeros_like(x)).tolist() == [1] * 3
    assert x.sub_(x).tolist() == [0] * 3
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        x.index_select(0, indices(x, 3))
