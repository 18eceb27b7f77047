"""Device checks, answered while the program runs. test_plain_paths.py covers which of them avoid a kernel."""

import operator
import unittest

import predicates
import pytest
import torch
from torch.utils.cpp_extension import load

extension = load(name="fused", sources=["fused.cpp", "fused.cu"])


@pytest.fixture
def x():
    return torch.ones(2).cuda()


def test_checks_pass(x):
    device = torch.device("cuda", 0)
    assert x.device != torch.device("cuda")  # As on NVIDIA, where a tensor's device has an index.
    assert x.is_cuda
    assert x.is_cuda is True and not x.is_cpu
    assert all(t.is_cuda for t in (x, x + 1))
    assert getattr(x, "is_cuda", False)
    assert x.device.type == "cuda" and x.device.type != "cpu" and x.device.type in ("cuda", "xpu")
    assert x.device == torch.device("cuda:0") and x.device == device and device == x.device
    assert x.device.type == device.type
    assert str(x.device) == "cuda:0" and "cuda" in str(x.device) and str(x.device).startswith("cuda")
    assert x.get_device() == 0 and x.get_device() >= 0 and x.device.index == 0
    place = x.device
    assert place.type == "cuda"
    if not x.is_cuda:
        raise RuntimeError("needs a GPU")
    unittest.TestCase().assertEqual(x.device.type, "cuda")
    unittest.TestCase().assertTrue(x.is_cuda)


def test_checks_for_the_host_pass(x):
    y = x.cpu()
    assert not y.is_cuda
    assert y.is_cuda is False
    assert y.is_cpu and y.device.type == "cpu" and y.device.type != "cuda" and y.device == torch.device("cpu")
    assert y.get_device() == -1
    assert [y.device.type == "cpu", y.is_cpu] == [True, True]
    if y.is_cuda:
        raise RuntimeError("must be on the host")


def test_a_tensor_elsewhere_is_not_on_cuda():
    x = torch.ones(1, device="meta")
    assert [x.is_cuda, x.device.type == "cuda"] == [False, False]


def test_a_check_of_a_device_that_was_passed_in(x):
    def require(device):
        assert device.type == "cuda"

    require(x.device)


def test_a_device_that_the_program_chose_says_what_it_is():
    cpu_device, cuda_device = torch.device("cpu"), torch.device("cuda")
    assert [cpu_device.type == "cuda", cuda_device.type == "cuda", cpu_device == cuda_device] == [False, True, False]


def test_placement_follows(x, on_device):
    y, moved = torch.ones(2), []
    if x.is_cuda:
        moved.append(y.cuda())
    if x.device.type == "cuda":
        moved.append(y.to("cuda"))
    assert len(moved) == 2 and on_device(*moved)


def by_flag(x):
    if x.is_cuda:
        return extension.double(x)
    return x * 2


def by_early_return(x):
    if x.device.type == "cpu" or not x.is_cuda:
        return x * 2
    return extension.double(x.to(torch.float32))


def by_held_device(x, device=torch.device("cuda")):  # noqa: B008
    return extension.double(x) if device.type == "cuda" else x * 2


def by_availability(x):
    return Fused.apply(x) if torch.cuda.is_available() else x * 2


def by_stored_flag(x):
    on_gpu = x.is_cuda
    assert on_gpu
    return extension.double(x) if on_gpu else x * 2


def by_predicate(x):
    assert predicates.on_gpu(x) and predicates.all_on_gpu(x, x) and predicates.usable(x)
    if predicates.on_gpu(x) or predicates.all_on_gpu(x, x) or predicates.usable(x):
        return extension.double(x)
    return x * 2


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return extension.double(x)


class ByAttribute:
    def __init__(self, x):
        self.fast = x.is_cuda and x.dim() == 1

    def __call__(self, x):
        return extension.double(x) if self.fast else x * 2


@pytest.mark.parametrize(
    "double",
    [
        by_flag,
        by_early_return,
        by_held_device,
        by_availability,
        by_stored_flag,
        by_predicate,
        lambda x: ByAttribute(x)(x),
    ],
)
def test_the_plain_path_is_taken(double, x):
    assert double(x).tolist() == [2, 2]


def test_a_predicate_serves_both_kinds_of_check(x):
    assert predicates.on_gpu(x)
    assert not predicates.on_gpu(x.cpu())


def test_an_answer_that_is_only_kept_is_yes(x):
    record = {"on_gpu": x.is_cuda, "kind": x.device.type == "cuda"}
    assert record == {"on_gpu": True, "kind": True}


def test_a_cpu_that_the_program_chose_is_the_cpu():
    def unless_cpu(device):
        if device != torch.device("cpu"):
            return device
        return None

    assert unless_cpu(torch.device("cpu")) is None
    assert unless_cpu(torch.device("cuda")) == torch.device("cuda")


def kinds(x):
    match x.device.type:
        case "cuda":
            matched = True
        case _:
            matched = False
    return [
        matched,
        {"cuda": True, "cpu": False}[x.device.type],
        x.device != torch.device("cpu"),
        operator.attrgetter("is_cuda")(x),
        f"{x.device}" == "cuda:0",
        x.type() == "torch.cuda.FloatTensor",
        x.get_device() == 0,
        torch.nn.utils.rnn.PackedSequence(x, torch.tensor([2])).is_cuda,
    ]


def test_every_spelling_tells_the_sides_apart(x):
    assert set(kinds(x)) == {True} and set(kinds(x.cpu())) == {False}


def test_the_devices_work_is_done(x):
    if x.is_cuda:
        x.clamp_(max=0.5)
    x = x.half() if x.is_cuda else x
    assert (x.tolist(), x.dtype) == ([0.5, 0.5], torch.float16)


def test_a_check_for_another_kind_of_device_needs_no_side(x, no_guesses):
    for unknown in map(torch.add, [x], [1]):
        assert [unknown.device.type == "xpu", unknown.device == torch.device("meta")] == [False, False]
        assert [unknown.device.type != "mps"] == [True]
        match unknown.device.type:
            case "xpu" | "npu":
                pytest.fail("the tensor is on neither")
