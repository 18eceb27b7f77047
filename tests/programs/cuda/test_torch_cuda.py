import inspect
import time

import pytest
import torch
from torch import nn

import devshim
from devshim import DevshimError
from devshim.runtime.cuda import namespace

ON_CPU = devshim.device().type == "cpu"
REAL = vars(torch)["cuda"]
PUBLIC = sorted(
    name
    for name, value in vars(REAL).items()
    if name in REAL.__all__ or (name[0] != "_" and str(getattr(value, "__module__", "")).startswith("torch.cuda"))
)
ARGUMENTS = {
    "device": 0,
    "peer_device": 0,
    "seed": 1,
    "stream": None,
    "fraction": 0.5,
    "res": 0,
    "streams": [None],
    "fn": lambda *inputs: None,
    "debug_mode": 0,
    "obj": torch.ones(1),
    "new_state": torch.get_rng_state(),
    "new_states": [torch.get_rng_state()],
}


@pytest.mark.parametrize("name", PUBLIC)
def test_every_public_name_works_or_says_why_not(name):
    real, seen = getattr(REAL, name), getattr(torch.cuda, name)
    if inspect.ismodule(real) or not callable(real) or (isinstance(real, type) and issubclass(real, Exception)):
        assert isinstance(seen, type(real))
        return
    if name.endswith("Storage") and not ON_CPU:
        with pytest.raises(DevshimError, match=f"torch.cuda.{name} needs NVIDIA's driver"):
            seen(3)
        return
    if name.endswith(("Tensor", "Storage")):
        assert len(seen(3)) == 3
        return
    if name in namespace.REFUSED:
        with pytest.raises(DevshimError, match=rf"test_torch_cuda.py:\d+: torch.cuda.{name} {namespace.REFUSED[name]}"):
            seen()
        return
    parameters = inspect.signature(seen).parameters.values()
    needed = [p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    seen(*(ARGUMENTS.get(parameter) for parameter in needed))
    assert seen is not real or name in namespace.UNCHANGED


def test_submodules():
    with torch.cuda.nvtx.range("step"), torch.cuda.profiler.profile():
        torch.cuda.nvtx.range_push("inner")
        torch.cuda.nvtx.range_pop()
    assert torch.cuda.memory.max_memory_allocated() >= (1 if ON_CPU else 0)
    with pytest.raises(DevshimError, match=r"torch\.cuda\.nccl\.all_reduce needs NVIDIA's driver"):
        torch.cuda.nccl.all_reduce([])


def test_selecting_a_device():
    torch.cuda.set_device("cuda:2")
    with torch.cuda.device(1):
        assert torch.cuda.current_device() == 1
    assert torch.cuda.current_device() == 2
    assert isinstance(torch.cuda.device(0), torch.cuda.device)
    properties = torch.cuda.get_device_properties(0)
    assert (properties.name, (properties.major, properties.minor)) == (
        torch.cuda.get_device_name(),
        torch.cuda.get_device_capability(),
    )
    assert properties.total_memory == torch.cuda.mem_get_info()[1] >= torch.cuda.mem_get_info()[0] > 0


def test_events_time():
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    before = time.perf_counter()
    start.record()
    time.sleep(0.05)
    end.record()
    end.synchronize()
    assert 45 <= start.elapsed_time(end) <= (time.perf_counter() - before) * 1000
    with pytest.raises(ValueError, match="enable_timing"):
        start.elapsed_time(torch.cuda.Event())


def test_streams():
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        assert torch.cuda.current_stream() is side
        torch.ones(1).cuda(non_blocking=True).record_stream(side)
    assert torch.cuda.current_stream() is torch.cuda.default_stream()


@pytest.mark.skipif(not ON_CPU, reason="DirectML has no allocator figures")
def test_memory_figures_follow_tensors():
    size = 2**27
    torch.cuda.reset_peak_memory_stats()
    start = torch.cuda.memory_allocated()
    x = torch.ones(size, dtype=torch.uint8, device="cuda")
    assert torch.cuda.memory_allocated() - start == pytest.approx(size, rel=0.1)
    del x
    assert abs(torch.cuda.memory_allocated() - start) < size / 10
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.max_memory_allocated() - start < size / 10
    torch.ones(size, dtype=torch.uint8, device="cuda")  # Gone before any figure is read.
    assert torch.cuda.max_memory_allocated() - start == pytest.approx(size, rel=0.1)
    assert torch.cuda.memory_stats()["allocated_bytes.all.peak"] <= torch.cuda.max_memory_reserved()


def draws():
    return torch.rand(3, device="cuda").tolist(), nn.functional.dropout(torch.ones(16).cuda()).tolist()


def test_rng_state_round_trips():
    state, states = torch.cuda.get_rng_state(), torch.cuda.get_rng_state_all()
    first = draws()
    torch.cuda.set_rng_state(state)
    assert draws() == first
    torch.cuda.set_rng_state_all(states)
    with torch.random.fork_rng(devices=[0]):
        assert draws() == first
    assert draws() == first


def test_seeding_repeats_draws():
    torch.cuda.manual_seed(7)
    first = draws()
    torch.cuda.manual_seed_all(7)
    assert draws() == first and torch.cuda.initial_seed() == 7


@torch.inference_mode()
def test_a_graph_replays_the_copies_that_look_like_views():
    x, graph = torch.zeros(2, 2, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [x.half() + 1, x.T.reshape(-1) + 1, x.T.contiguous().chunk(2)[1] + 1]
    x.copy_(torch.tensor([[1.0, 2], [3, 4]]))
    graph.replay()
    assert [each.flatten().tolist() for each in results] == [[2, 3, 4, 5], [2, 4, 3, 5], [3, 5]]


def test_graph_replay_recomputes():
    x, graph = torch.zeros(3, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        assert torch.cuda.is_current_stream_capturing()
        y = (x * 2).view(1, 3).add_(1)
    x.copy_(torch.arange(3))
    graph.replay()
    assert y.tolist() == [[1, 3, 5]]


def test_a_captured_training_step_equals_the_plain_one():
    def train(graphed):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 1)).cuda()
        optimizer = torch.optim.Adam(model.parameters(), capturable=True)
        batches, x = torch.randn(4, 8, 4).cuda(), torch.randn(8, 4).cuda()

        def step():
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        step()
        if graphed:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                step()
        for batch in batches:
            x.copy_(batch)
            graph.replay() if graphed else step()
        return model.state_dict()

    torch.testing.assert_close(train(graphed=True), train(graphed=False), rtol=0, atol=0)


def test_reading_a_value_during_capture_is_an_error():
    with pytest.raises(DevshimError, match="while a graph was captured"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.ones(2).cuda().sum().item()


@pytest.mark.skipif(not hasattr(torch, "accelerator"), reason="this torch has no torch.accelerator to import")
def test_names_can_be_imported_from_torch_accelerator():
    from torch.accelerator import device_count, is_available

    assert is_available() and device_count() == torch.cuda.device_count()


def test_torch_accelerator_is_the_same_gpu():
    assert hasattr(torch, "accelerator") == (torch.__version__ >= "2.6")
    assert torch.accelerator.is_available() and torch.accelerator.device_count() == torch.cuda.device_count()
    device = torch.accelerator.current_accelerator()
    assert device.type == "cuda" and torch.ones(1, device=device).is_cuda
    torch.accelerator.set_device_index(1)
    torch.accelerator.synchronize()
    assert torch.accelerator.current_device_index() == torch.cuda.current_device() == 1
    torch.cuda.set_device(0)
    assert torch.accelerator.current_stream() is torch.cuda.current_stream()
