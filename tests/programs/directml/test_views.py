"""Views share memory, and copies are exact."""

import copy
import functools
import io
import itertools

import pytest
import torch
from torch import nn

from devshim.backends.directml import known_values
from devshim.backends.directml.device import DTYPES

VIEWS = {
    "rows": lambda x: x[1:],
    "a view of rows": lambda x: x[1:, 0],
    "transposed rows": lambda x: x[1:].t(),
    "flat rows": lambda x: x[1:].view(-1)[2:],
    "an item": lambda x: x[1][0],
    "rows of a transpose": lambda x: x.t()[1:],
    "first columns": lambda x: x[:, :2],
    "a piece": lambda x: x.detach().split([1, 2])[1],
    "windows": lambda x: x[1].unfold(0, 2, 2),
    "by position": lambda x: x[2:].as_strided((2,), (3,), 1),
}
WRITES = {
    "add": lambda view: view.add_(100),
    "masked_fill": lambda view: view.masked_fill_(view > 2, -1),
    "from the host": lambda view: view.copy_(torch.tensor(7)),
    "on the host": lambda view: view.fmod_(3),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("view", VIEWS)
def test_a_write_to_a_view_reaches_its_base(view, write, same_as_cpu):
    def change(x):
        WRITES[write](VIEWS[view](x))
        return x

    same_as_cpu(change, torch.arange(12.0).view(3, 4), stays=write != "on the host")


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_follows_its_base(view, same_as_cpu):
    def change(x):
        seen = VIEWS[view](x)
        x.view(-1).mul_(2)
        return seen

    same_as_cpu(change, torch.arange(12.0).view(3, 4))


def test_gradients_of_writes_to_views(same_as_cpu):
    def change(x):
        y = x * 1
        column = y[1:, 2]
        y[1:][1:, 1:].mul_(3)
        y[0, 2:] = x[1, :2] * 5
        return y + column.sum()

    same_as_cpu(change, torch.randn(3, 4, requires_grad=True))


def test_a_slice_passes_for_a_plain_tensor():
    x = torch.arange(4.0).cuda()
    assert repr(x[2:]) == repr(x[2:].clone()) and f"{x[1]:.1f}" == "1.0" and x[2:].storage_offset() == 2
    assert torch.tensor([x[1], x[2]]).tolist() == copy.deepcopy(x[1:3]).tolist() == [1, 2]
    layer = nn.Module()
    layer.weight = nn.Parameter(x[2:])
    file = io.BytesIO()
    torch.save(layer, file)
    for other in (copy.deepcopy(layer), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert isinstance(other.weight, nn.Parameter) and other.weight.is_cuda and other.weight.tolist() == [2, 3]


def test_parameters_can_be_views_of_one_vector():
    layer, vector = nn.Linear(2, 1).cuda(), torch.arange(3.0).cuda()
    nn.utils.vector_to_parameters(vector, layer.parameters())
    vector.add_(1)
    assert layer(vector[:2]).item() == 1 * 1 + 2 * 2 + 3


def test_copies_broadcast_convert_and_write_in_place():
    x, host = torch.zeros(2, 3).cuda(), torch.zeros(2, 6)
    array = host.numpy()
    x.copy_(torch.tensor([0.0, 1, 2]))
    host[:, ::2].copy_(x)
    assert array.tolist() == [[0, 0, 1, 0, 2, 0]] * 2
    assert x.to("cpu", torch.bool).tolist() == [[False, True, True]] * 2


def test_resize_and_set():
    x = torch.tensor([1.0, 2]).cuda()
    assert x.resize_(2, 2)[0].tolist() == [1, 2] and x.new_empty(0).resize_(3).shape == (3,)
    assert x.new_empty(0).set_(x).shape == (2, 2)


COPIES = [
    lambda x: x[1:].to(torch.int8)[1:].float(),
    lambda x: x[1:].t().contiguous(),
    lambda x: x.t().contiguous(),
    lambda x: x[1:].t().reshape(-1) + 0,
    lambda x: x.t().flatten() + 0,
    lambda x: x[1:].unflatten(1, (2, 2)).narrow(2, 1, 1) * 2,
]


def copy_inside(x, which):
    with torch._C._AutoDispatchBelowAutograd():  # As an operator's kernel runs.
        return COPIES[which](x)


@pytest.mark.parametrize("which", range(len(COPIES)))
def test_copies_of_views_inside_a_custom_operator(which):
    x = torch.arange(12.0).view(3, 4)
    torch.testing.assert_close(copy_inside(x.cuda(), which).cpu(), COPIES[which](x))


@pytest.mark.parametrize("alias", [torch.detach, lambda x: x.data, lambda x: x[:], lambda x: x[1:].detach()])
@pytest.mark.parametrize("change", [lambda y: y.unsqueeze_(0), lambda y: y.squeeze_(), lambda y: y.transpose_(0, 2)])
def test_a_change_of_shape_in_place_leaves_other_tensors_alone(alias, change, same_as_cpu):
    same_as_cpu(lambda x: change(alias(x)).add_(1), torch.arange(12.0).view(3, 1, 4))


def test_a_change_of_shape_in_place_keeps_the_gradient(same_as_cpu):
    same_as_cpu(lambda x: (x * x).t_().unsqueeze_(1), torch.randn(3, 4, requires_grad=True))


def test_a_change_of_offset_in_place_is_refused():
    with pytest.raises(NotImplementedError, match=r"test_views.py:\d+: .* assign a view instead"):
        torch.ones(4).cuda().as_strided_((2,), (1,), 1)


@pytest.mark.parametrize("shape", [(), (2, 3)])
@pytest.mark.parametrize("alias", [lambda x: x, lambda x: x.data, lambda x: x.view(x.shape).detach()])
@pytest.mark.parametrize(
    "write",
    [
        lambda x, same: x.sub_(same),
        lambda x, same: x.add_(same, alpha=3),
        lambda x, same: torch.sub(x * 5, same, out=x),
        lambda x, same: x.addcmul_(same, same, value=-2),
        lambda x, same: x.copy_(same),
    ],
)
def test_an_operand_may_be_the_output(write, alias, shape, same_as_cpu):
    same_as_cpu(lambda x: write(x, alias(x)), torch.randn(shape))


PARTS = [0, slice(1), slice(2), slice(3), slice(4), 1, slice(2, 3), slice(1, 3), slice(0, 4, 2), slice(0, 1, 2)]


@pytest.mark.parametrize("dtype", sorted(DTYPES, key=str), ids=str)
def test_a_write_to_a_few_elements_leaves_the_rest_alone(dtype, with_known_values):
    writes = [
        lambda part, new: part.copy_(new),
        lambda part, new: part.detach().copy_(new.to(part.device)),
        lambda part, new: part.fill_(new.flatten()[0].item()),
        lambda part, new: part.add_(new.to(part.device)),
    ]
    for where, write in itertools.product(PARTS, writes):
        expected = (torch.arange(6) % 2 * 5).to(dtype)
        found, new = expected.cuda(), torch.full(expected[where].shape, 2**40 + 3 if dtype is torch.int64 else 3)
        for tensor in (expected, found):
            write(tensor[where], new.to(dtype))
        known_values.forget(found)
        assert found.tolist() == expected.tolist(), (where, writes.index(write))


def test_the_gradient_of_an_embedding_bag(same_as_cpu, with_known_values):
    """torch numbers the bags by changing the first element of a tensor."""
    rows, offsets = torch.arange(5), torch.tensor([0, 3])
    bags = functools.partial(torch.nn.functional.embedding_bag, mode="sum")
    same_as_cpu(bags, rows, torch.randn(5, 2, requires_grad=True), offsets, stays=False)
