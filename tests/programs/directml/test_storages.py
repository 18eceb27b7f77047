"""Libraries find tied weights by addresses and storages."""

import copy

import pytest
import safetensors.torch
import torch
from torch import nn

import devshim
from devshim.runtime.fallback import counter

VIEWS = [
    lambda x: x.detach(),
    lambda x: x.data.t(),
    lambda x: nn.Parameter(x),
    lambda x: x[1:],
    lambda x: x[1:, 2].detach(),
    lambda x: x[:1],
    lambda x: x.view(-1)[-1],
    lambda x: x[1:].view(torch.int32)[1],
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("which", range(len(VIEWS)))
def test_addresses_and_sizes_relate_as_on_the_cpu(which, dtype):
    def describe(x):
        view, other = VIEWS[which](x), x.clone()
        storage = view.untyped_storage()
        sharing = [storage is x.untyped_storage(), storage is other.untyped_storage(), other.data_ptr() == x.data_ptr()]
        return view.data_ptr() - x.data_ptr(), storage.data_ptr() - x.data_ptr(), storage.nbytes(), sharing

    x = torch.ones(3, 4, dtype=dtype)
    assert describe(x.cuda()) == describe(x)


@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_a_storage_has_a_size_and_refuses_its_contents():
    x = torch.ones(3, device="cuda")
    assert (x.storage().nbytes(), x.storage().size(), x.storage().data_ptr()) == (12, 3, x.data_ptr())
    assert x.untyped_storage().device == devshim.device()
    assert x[:0].data_ptr() == 0 and x.share_memory_().is_shared()
    for use in (lambda storage: storage.fill_(0), lambda storage: storage[0], lambda storage: storage.resize_(0)):
        with pytest.raises(NotImplementedError, match=r"test_storages.py:\d+: the storage of a DirectML tensor"):
            use(x.untyped_storage())


def test_safetensors_saves_tied_weights_once(tmp_path):
    first, second = (nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3)).cuda() for _ in range(2))
    for model in (first, second):
        model[1].weight = model[0].weight
    safetensors.torch.save_model(first, tmp_path / "a.safetensors")
    assert sorted(safetensors.torch.load_file(tmp_path / "a.safetensors")) == ["0.weight", "1.bias"]
    safetensors.torch.load_model(second, tmp_path / "a.safetensors", device="cuda")
    torch.testing.assert_close(first.state_dict(), second.state_dict())


@pytest.mark.parametrize("device_types", [None, "cuda", "cpu", ("cuda", "cpu")], ids=str)
def test_custom_operators(device_types):
    suffix = "".join(device_types or "")

    @torch.library.custom_op(f"tests::count_{suffix}", mutates_args=["calls"], device_types=device_types)
    def count(calls: torch.Tensor) -> None:
        calls.add_(1)

    @torch.library.custom_op(f"tests::times_{suffix}", mutates_args=(), device_types=device_types)
    def times(x: torch.Tensor, factor: float) -> torch.Tensor:
        return x * factor

    times.register_autograd(lambda context, gradient: (gradient * 3, None))
    x, calls = torch.ones(3, device="cuda", requires_grad=True), torch.zeros(2, device="cuda")
    y = times(x[1:], 3.0) + times(x, 3.0)[:2]
    y.sum().backward()
    count(calls[1:])
    assert y.is_cuda and y.tolist() == [6, 6] and x.grad.tolist() == [3, 6, 3] and calls.tolist() == [0, 1]
    assert counter.counts.total() == (3 if "cpu" in suffix else 0)


def test_a_kernel_for_the_device_may_follow_one_for_the_cpu():
    library = torch.library.Library("late", "DEF")
    library.define("step(Tensor x) -> Tensor")
    library.impl("step", lambda x: x + 1, "CPU")
    assert torch.ops.late.step(torch.zeros(1, device="cuda")).item() == 1
    with pytest.raises(NotImplementedError, match="late::step has no gradient on "):
        torch.ops.late.step(torch.zeros(1, device="cuda", requires_grad=True))
    library.impl("step", lambda x: x + 2, "PrivateUse1")
    assert torch.ops.late.step(torch.zeros(1, device="cuda")).item() == 2


@pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64, torch.float64], ids=str)
def test_views_still_share_memory_once_saved_and_loaded(dtype, is_zip, tmp_path):
    def written_after_loading(x):
        views = [x[:1].detach(), x.t(), x[1:, 2], nn.Parameter(x[2], requires_grad=False), x.clone(), x[:0]]
        torch.save(views, tmp_path / "views.pt", _use_new_zipfile_serialization=is_zip)
        loaded = torch.load(tmp_path / "views.pt", weights_only=True)
        loaded[1].add_(7)
        assert {view.device for view in loaded} == {x.device}
        return [view.tolist() for view in loaded]

    x = (torch.arange(12).view(3, 4) + (2**40 if dtype is torch.int64 else 0)).to(dtype)
    assert written_after_loading(x.cuda()) == written_after_loading(x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64, torch.bool, torch.float64], ids=str)
def test_views_still_share_memory_in_a_deep_copy(dtype):
    def written_after_copying(x):
        views = [x[:1].clone()[:, :2], x[:1].detach(), x[1:, 2], x.t(), nn.Parameter(x[2], False), x[:0]]
        views[1].note = ["kept"]
        copies = copy.deepcopy(views)
        copies[3].fill_(1), copies[2][1:].zero_()
        return [view.tolist() for view in (*views, *copies)], copies[1].note

    x = (torch.arange(12).view(3, 4) % 5 * (2**40 if dtype is torch.int64 else 1)).to(dtype)
    assert written_after_copying(x.cuda()) == written_after_copying(x)


def test_a_deep_copy_has_a_gradient_of_its_own():
    x = torch.ones(3, device="cuda", requires_grad=True)
    (2 * x).sum().backward()
    (3 * (made := copy.deepcopy(x))).sum().backward()
    assert (x.grad.tolist(), made.grad.tolist()) == ([2] * 3, [5] * 3)
