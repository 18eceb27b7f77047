"""Frozen weights are never stale."""

import gc
import sys
import time
import weakref

import numpy
import pytest
import torch
from routing import compiled, fresh_router  # noqa: F401
from torch import nn
from torch.testing import assert_close

import devshim
from devshim.engines import onnx_model
from devshim.router import freezing

X = torch.linspace(-1, 1, 4 * 64).view(4, 64)


@pytest.fixture(params=["onnxruntime", "openvino"])
def engine(request):
    with torch.no_grad():
        yield request.param


@pytest.fixture
def freezes(monkeypatch):
    """Counts them. Each is taken to cost nothing, so that the next comes at the first chance."""
    count, real = [], freezing.Frozen._freeze

    def freeze(self, copy):
        count.append(len(real(self, copy).watch.weights))
        self._seconds_to_build = 0
        return copy

    monkeypatch.setattr(freezing.Frozen, "_freeze", freeze)
    return count


def net():
    return nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Linear(64, 64)).eval()


def mapped(model, path):
    torch.save(model.state_dict(), path)
    model.load_state_dict(torch.load(path, mmap=True, weights_only=True), assign=True)
    return model


def step(model, **options):
    with torch.enable_grad():
        model(X).square().sum().backward()
    torch.optim.Adam(model.parameters(), lr=0.1, **options).step()


WRITES = {
    "optimizer": step,
    "fused optimizer": lambda model: step(model, fused=True),
    "load_state_dict": lambda model: model.load_state_dict(net().state_dict()),
    "assign": lambda model: model.load_state_dict(net().state_dict(), assign=True),
    "one element": lambda model: model[2].weight.data.view(-1)[2049:2050].fill_(9),
    "numpy": lambda model: model[2].weight.detach().numpy().__setitem__((40, 1), 9),
    "new data": lambda model: setattr(model[0].weight, "data", torch.randn(64, 64)),
    "another watched weight": lambda model: setattr(model[0].weight, "data", model[2].weight.data),
    "transposed": lambda model: setattr(model[0].weight, "data", model[0].weight.data.t()),
    "statistics": lambda model: (model.train()(X), model.eval()),
    "shared memory": lambda model: model.share_memory()[2].bias.data.add_(1),
}


@pytest.mark.parametrize("storage", ["owned", "mapped"])
@pytest.mark.parametrize("write", WRITES)
def test_the_next_call_sees_a_write(engine, freezes, tmp_path, write, storage):
    if storage == "mapped" and sys.platform != "linux":
        pytest.skip("only Linux shows writes to a mapped file")
    model = mapped(net(), tmp_path / "weights") if storage == "mapped" else net()
    ours = compiled(model, engine)
    before = ours(X)
    assert devshim.routes()[0].engine == engine and freezes[0] >= 8
    WRITES[write](model)
    for _ in range(3):
        assert_close(ours(X), model(X), rtol=1e-4, atol=1e-4)
    assert not torch.allclose(before, model(X)) and len(freezes) > 1


def test_aliases_made_before_freezing_survive_and_are_seen(engine, tmp_path):
    model = net()
    array = numpy.ones(64, dtype="float32")
    model[0].bias.data = torch.from_numpy(array)
    aliases = [array, model[0].weight.detach().numpy(), model[2].weight.data[3], model.state_dict()["2.bias"]]
    address, ours = model[2].weight.data_ptr(), compiled(model, engine)
    for alias in aliases:
        before = ours(X)
        alias[1] += 3
        assert_close(ours(X), model(X), rtol=1e-4, atol=1e-4)
        assert not torch.allclose(before, model(X))
    assert model[2].weight.data_ptr() == address and devshim.routes()[0].frozen_weights > 0


def test_a_second_graph_does_not_hide_a_write_from_the_first(engine):
    model = net()
    first, second = compiled(model, engine), compiled(lambda x: model(x) + 1, engine)
    first(X)
    model[2].bias.data.add_(1)
    assert_close(second(X), model(X) + 1)
    assert_close(first(X), model(X))


def test_training_and_evaluating_in_turn_exports_once(engine, monkeypatch, tmp_path):
    monkeypatch.setenv("DEVSHIM_CACHE_DIR", str(tmp_path))
    exports, real = [], onnx_model._export
    monkeypatch.setattr(onnx_model, "_export", lambda graph: exports.append(None) or real(graph))
    model = net()
    ours = compiled(model, engine)
    for _ in range(4):
        assert_close(ours(X), model(X), rtol=1e-4, atol=1e-4)
        step(model)
    assert len(exports) == 1 and [route.engine for route in devshim.routes()] == [engine]


def test_the_switch_turns_freezing_off(engine, monkeypatch):
    model = net()
    compiled(model, engine, freeze=False)(X)
    monkeypatch.setenv("DEVSHIM_FREEZE", "0")
    torch.compiler.reset()
    compiled(model, engine)(X)
    assert [(route.engine, route.frozen_weights) for route in devshim.routes()] == [(engine, 0)] * 2


def test_a_copy_goes_with_its_model(engine, monkeypatch):
    if torch.__version__ < "2.5":
        pytest.skip("this Dynamo keeps the weights inside the graph")
    copies, real = [], freezing.Frozen._freeze
    monkeypatch.setattr(
        freezing.Frozen, "_freeze", lambda self, copy: copies.append(weakref.ref(copy)) or real(self, copy)
    )
    ours, model = compiled(lambda model, x: model(x), engine), net()
    ours(model, X)
    del model
    gc.collect()
    assert [copy() for copy in copies] == [None]


def test_a_rival_that_takes_pointers_does_not_leave_the_winner_thawed(engine, freezes, monkeypatch):
    def build(graph, settings, expected):
        return lambda *inputs: (list(map(torch.Tensor.data_ptr, inputs)), time.sleep(0.05), graph.unchanged(*inputs))[2]

    monkeypatch.setattr("devshim.engines.inductor.build", build)
    monkeypatch.setattr("devshim.engines.inductor.lacks", lambda graph: None)
    monkeypatch.setattr("devshim.router.trials.library_share", lambda graph: 0.2)
    monkeypatch.setattr("devshim.router.contest.Contest._cannot_win", lambda *arguments: None)
    ours = compiled(net(), engine, "inductor")
    ours(X)
    assert devshim.routes()[0].engine == engine and len(freezes) == 2
    ours(X), ours(X)
    assert len(freezes) == 2
