"""CUDA's own operators for layers, against torch's layers, and the list of all operators that only CUDA has."""

import pytest
import torch
from torch.nn import functional

import devshim
from devshim.patches.failures.causes import cause_of
from devshim.patches.torch import cuda_operators

aten = torch.ops.aten
pytestmark = pytest.mark.skipif(devshim.device().type != "cpu", reason="DirectML does not serve these")
ONES, TWOS, FLAGS = [1, 1], [2, 2], [False] * 3


def drawn(*shapes):
    return [torch.randn(shape, device="cuda", dtype=torch.float64, requires_grad=True) for shape in shapes]


def assert_agree(got, expected, inputs):
    weights = torch.randn_like(expected)
    torch.testing.assert_close(
        *((x, *(torch.autograd.grad(x, inputs, weights) if inputs else ())) for x in (got, expected))
    )


def test_convolutions():
    x, weight, bias = drawn((2, 4, 6, 6), (4, 2, 3, 3), 4)
    got = torch.cudnn_convolution(x, weight, ONES, TWOS, ONES, 2, *FLAGS)
    assert_agree(got, functional.conv2d(x, weight, None, 2, 1, 1, 2), (x, weight))
    got = torch.cudnn_convolution_transpose(x, weight, TWOS, ONES, TWOS, ONES, 2, *FLAGS)
    assert_agree(got, functional.conv_transpose2d(x, weight, None, 2, 2, 1, 2), (x, weight))
    plain, settings = functional.conv2d(x, weight, bias, 1, 2, 2, 2), (bias, ONES, TWOS, TWOS, 2)
    assert_agree(torch.cudnn_convolution_relu(x, weight, *settings), plain.relu(), ())
    assert_agree(torch.cudnn_convolution_add_relu(x, weight, x, 3, *settings), (plain + 3 * x).relu(), ())


def test_sampling():
    x, theta = drawn((2, 3, 5, 4), (2, 2, 3))
    got = torch.cudnn_grid_sampler(x, torch.cudnn_affine_grid_generator(theta, 2, 3, 6, 7))
    grid = functional.affine_grid(theta, (2, 3, 6, 7), align_corners=True)
    assert_agree(got, functional.grid_sample(x, grid, align_corners=True), (x, theta))


@pytest.mark.parametrize("training", [False, True])
def test_batch_norm(training):
    x, *parameters = inputs = drawn((4, 3, 5, 2), 3, 3)
    ours, torchs = ([torch.full((3,), value, device="cuda").double() for value in (0.5, 2.0)] for _ in range(2))
    got = torch.cudnn_batch_norm(x, *parameters, *ours, training, 0.1, 1e-5)[0]
    assert_agree(got, functional.batch_norm(x, *torchs, *parameters, training), inputs)
    torch.testing.assert_close(ours, torchs)


def test_the_steps_of_sync_batch_norm_on_two_unequal_parts():
    x, weight, bias = inputs = drawn((7, 3, 5), 3, 3)
    ours, torchs = ([torch.full((3,), value, device="cuda").double() for value in (0.5, 2.0)] for _ in range(2))
    expected, gradient = functional.batch_norm(x, *torchs, weight, bias, True), torch.randn_like(x)
    with torch.no_grad():
        parts, gradients, counts = x.split(5), gradient.split(5), torch.tensor([25, 10], device="cuda")
        local = map(torch.stack, zip(*(torch.batch_norm_stats(part, 1e-5) for part in parts), strict=True))
        both = torch.batch_norm_gather_stats_with_counts(x, *local, *ours, 0.1, 1e-5, counts.double())
        out = torch.cat([torch.batch_norm_elemt(part, weight, bias, *both, 1e-5) for part in parts])
        pairs = list(zip(gradients, parts, strict=True))
        sums = [torch.batch_norm_backward_reduce(*pair, *both, weight, True, True, True) for pair in pairs]
        sums = [first + second for first, second in zip(*sums, strict=True)]
        of_x = torch.cat(
            [torch.batch_norm_backward_elemt(*pair, *both, weight, *sums[:2], counts.int()) for pair in pairs]
        )
    torch.testing.assert_close((out, ours), (expected, torchs))
    torch.testing.assert_close((of_x, *sums[2:]), torch.autograd.grad(expected, inputs, gradient))


@pytest.mark.parametrize("has_bias", [False, True])
def test_recurrent_cells(has_bias):
    x, hidden, cell = drawn((2, 3), (2, 5), (2, 5))
    for layer in (torch.nn.LSTMCell(3, 5, has_bias), torch.nn.GRUCell(3, 5, has_bias)):
        layer.to("cuda", torch.float64)
        gates, biases = (x @ layer.weight_ih.t(), hidden @ layer.weight_hh.t()), (layer.bias_ih, layer.bias_hh)
        inputs = x, hidden, *layer.parameters()
        if isinstance(layer, torch.nn.GRUCell):
            assert_agree(aten._thnn_fused_gru_cell(*gates, hidden, *biases)[0], layer(x, hidden), inputs)
        else:
            got = torch.cat(aten._thnn_fused_lstm_cell(*gates, cell, *biases)[:2])
            assert_agree(got, torch.cat(layer(x, (hidden, cell))), (*inputs, cell))


def test_fused_dropout_takes_the_share_that_is_kept():
    (x,) = drawn(4000)
    host = torch.get_rng_state()
    out, mask = torch._fused_dropout(x, 0.8)
    assert mask.dtype is torch.uint8 and 0.76 < mask.double().mean() < 0.84 and torch.equal(host, torch.get_rng_state())
    assert_agree(out, x * mask / 0.8, (x,))


@pytest.mark.skipif(not hasattr(functional, "scaled_grouped_mm"), reason="this torch has other operators")
@pytest.mark.parametrize(
    "shapes", [((32, 16), (2, 16, 16)), ((2, 16, 16), (16, 32)), ((16, 32), (32, 16)), ((2, 16, 16),) * 2]
)
def test_scaled_grouped_mm(shapes):
    a, b = (torch.randn(shape, device="cuda").to(torch.float8_e4m3fn) for shape in shapes)
    rows, columns = torch.rand(2, 2, 16, device="cuda")
    ends = torch.tensor([16, 32], dtype=torch.int32, device="cuda") if 2 in (a.dim(), b.dim()) else None
    groups = [x if x.dim() == 3 else torch.stack(x.chunk(2, x.shape.index(32))) for x in (a.float(), b.float())]
    expected = (groups[0] * rows[..., None]) @ (groups[1] * columns[:, None])
    expected = expected if a.dim() == b.dim() else torch.cat(list(expected), a.dim() - 2)
    rows, columns = (scales.flatten() if x.dim() == 2 else scales for x, scales in ((a, rows), (b, columns)))
    recipe = functional.ScalingType.RowWise
    for got in (
        torch._scaled_grouped_mm(a, b, rows, columns, ends, out_dtype=torch.bfloat16),
        functional.scaled_grouped_mm(a, b, rows, recipe, columns, recipe, offs=ends),
    ):
        torch.testing.assert_close(got, expected.bfloat16())


def example(kind):
    if kind.startswith(("Optional", "List")):
        return None if kind.startswith("Optional") else [example(kind[5:-1])] * (4 if "bool" in kind else 1)
    return {"Tensor": torch.ones(1, device="cuda"), "bool": False, "float": 1.0, "str": ""}.get(kind, 1)


def test_each_operator_that_only_cuda_has_is_served_or_named():
    """A CPU build does not know which have a kernel for CUDA, so there the list itself is checked."""
    torch.cuda.init()
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    keys = "CPU CompositeImplicitAutograd CompositeExplicitAutograd CompositeExplicitAutogradNonFunctional".split()
    listed = " ".join(cuda_operators.NOT_SERVED.values()).split()
    names = [name[6:] for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    missing = [name for name in names if not any(has_kernel(f"aten::{name}", key) for key in keys)]
    only_cuda = [name for name in missing if has_kernel(f"aten::{name}", "CUDA") or name in listed]
    assert [name for name in listed if name in names and name not in missing] == [] and len(only_cuda) > 20
    unnamed = []
    # `Tensor.record_stream` is replaced, and the other takes no tensor.
    for name in set(only_cuda) - {"record_stream", "_cudnn_init_dropout_state"}:
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(aten, packet), overload or "default")
        needed = [each for each in operator._schema.arguments if not each.has_default_value()]
        with pytest.raises(NotImplementedError, match=name) as caught:
            operator(**{each.name: example(str(each.type)) for each in needed})
        cause = cause_of(caught.value) or ""
        if not cause.startswith(f"torch.ops.aten.{packet}") or "; choose" in cause:
            unnamed.append(name)
    assert unnamed == []
