"""Small integer tensors whose values the host knows. They must never go stale."""

import pytest
import torch
from torch.nn import functional as F

from devshim.backends.directml import known_values, raw
from devshim.runtime.fallback import counter

pytestmark = pytest.mark.usefixtures("with_known_values")


def in_memory(x):
    """What the device holds, whatever the host believes."""
    return raw.copy(x, torch.empty(x.shape, dtype=x.dtype)).tolist()


def unknown(x):
    known_values.forget(x)
    return x


def test_positions_need_no_wait(count):
    """As in ChatGLM's layers, which slice a table by the largest position, and look positions up in it."""
    table, host = torch.randn(9, 4), torch.tensor([[[5, 6], [1, 2]]])

    def rotary(table, positions):
        positions = torch.cat([positions, positions[..., -1:].clone().add_(1)], -1)[..., -1:]
        length = positions.max() + 1
        assert not length > 8 and (positions >= 0).all()
        return F.embedding(positions[:, 1, :].t().contiguous(), table[:length])

    on_device = table.cuda()
    assert torch.equal(rotary(on_device, host.cuda()).cpu(), rotary(table, host))
    assert count(lambda: rotary(on_device, host.cuda())).waits == 0 and not counter.counts


def test_a_tensor_is_downloaded_once(count):
    def read_twice():
        x = torch.arange(3, device="cuda").flip(0)
        assert x.tolist() == [2, 1, 0] and x[1].item() == 1

    assert count(read_twice).waits == 1


WRITES = {
    "folded": lambda x, other: x.add_(3),
    "in place": lambda x, other: x.mul_(other),
    "data": lambda x, other: x.data.add_(other),
    "detach": lambda x, other: x.detach().zero_(),
    "out": lambda x, other: torch.add(other, other, out=x),
    "copy": lambda x, other: x.copy_(other),
    "copy of floats": lambda x, other: x.copy_(other.float()),
    "upload": lambda x, other: x.copy_(torch.tensor(9)),
    "upload to the front": lambda x, other: x[:1].copy_(torch.tensor(9)),
    "upload to a column": lambda x, other: x[:, 1].copy_(torch.tensor([8, 9])),
    "a view": lambda x, other: x[1:].add_(other[1:]),
    "a view, folded": lambda x, other: x[:, 1:].neg_(),
    "transposed": lambda x, other: x.t().add_(other.t()),
    "fill": lambda x, other: x[0].fill_(7),
    "mask": lambda x, other: x.masked_fill_(other > 4, 7),
    "index": lambda x, other: x.index_put_((other[0, :1] * 0,), other[1]),
    "scatter": lambda x, other: x.scatter_(1, other[:, :1] * 0, 7),
    "on the CPU": lambda x, other: x.remainder_(2),
    "foreach": lambda x, other: torch._foreach_add_([x], [other]),
    "as bytes": lambda x, other: x.view(torch.uint8).fill_(1),
    "sorted into": lambda x, other: torch.sort(other * -1, out=(x, torch.empty_like(x))),
    "set": lambda x, other: x.set_(other),
    "resized": lambda x, other: x.resize_(3, 3).fill_(2),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_is_noticed(name):
    host, other = torch.tensor([[1, 2, 3], [4, 5, 6]]), torch.tensor([[6, 5, 4], [3, 2, 7]])
    x, other_on_device = host.cuda(), other.cuda()
    assert known_values.look_up(x) is not None
    WRITES[name](x, unknown(other_on_device))
    WRITES[name](host, other)
    assert x.tolist() == in_memory(x) == host.tolist()


def test_a_random_fill_and_a_comparison_are_noticed():
    x, mask = torch.zeros(64, dtype=torch.int64).cuda(), torch.zeros(64, dtype=torch.bool).cuda()
    x.random_(1, 100)
    torch.gt(torch.ones(64).cuda(), 0, out=mask)
    assert x.tolist() == in_memory(x) != [0] * 64 and mask.tolist() == [True] * 64


def test_the_hosts_tensors_are_not_shared():
    x = (host := torch.tensor([1, 2])).cuda()
    host.zero_()
    x.cpu().zero_()
    assert x.tolist() == [1, 2]


def test_a_new_tensor_never_inherits_values():
    kept = []
    for value in range(20):
        torch.tensor([-1, -1]).cuda()
        kept.append(torch.tensor([-1, -1]).cuda())
        kept[-1].data = torch.empty(1, dtype=torch.int64, device="cuda")
        assert torch.full((1, 2), float(value), device="cuda").sort().indices.sum().item() == 1


def test_values_go_with_their_tensor_and_are_bounded(monkeypatch):
    monkeypatch.setattr(known_values, "_entries", type(known_values._entries)())
    monkeypatch.setattr(known_values, "_MAX_ENTRIES", 4)
    views = [torch.tensor([0, value]).cuda()[1:] for value in range(6)]
    assert [known_values.look_up(view) is not None for view in views] == [False] * 2 + [True] * 4
    assert [view.item() for view in views] == list(range(6))
    views.clear()
    assert not known_values._entries


def test_a_folded_result_reaches_the_device():
    x = torch.tensor([2**40 + 1, -3]).cuda()
    for function in (torch.max, torch.sum, torch.neg, lambda x: x * x[1] > 0, lambda x: x.max(0).indices):
        assert in_memory(function(x)) == function(x.cpu()).tolist()


def test_a_bad_index_is_still_refused():
    with pytest.raises(IndexError, match="out of range"):
        F.embedding(torch.tensor([1, 2]).cuda()[1:] + 1, torch.ones(3, 2).cuda())
