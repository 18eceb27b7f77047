import io
import zipfile
from typing import Optional

import numpy
import pytest
import torch
from torch import cuda, nn

import devshim

DEVICE = torch.device("cuda")
OPTIONS = {"device": "cuda"}
LAYER = nn.Linear(2, 2)
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")


def checks(x):
    assert x.is_cuda and x.device.type == "cuda" and torch.cuda.is_available()
    return x + torch.cuda.device_count()


def contexts(x):
    with torch.autocast("cuda"), torch.cuda.amp.autocast():
        return x + 1


def scopes(x):
    with torch.cuda.device(0), torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        torch.cuda.Event(enable_timing=True).record()
        return x + 1


def on_gpu(x):
    return x.is_cuda


def placement(x):
    y = torch.ones(2)
    if on_gpu(x):
        y = y.cuda()
    return x + y


FUNCTIONS = {
    "cuda": lambda x: x.cuda() + x.cuda(0, non_blocking=True),
    "to": lambda x: x.to("cuda") + x.to(DEVICE) + x.to(device="cuda:1") + x.to(0) + x.to(**OPTIONS),
    "unbound": lambda x: (
        torch.Tensor.to(x, "cuda") + torch.Tensor.cuda(torch.Tensor.cpu(x)) + torch.Tensor.type_as(x, x)
    ),
    "device": lambda x: x.to(torch.device("cuda", 0)) + x.to(torch.device(cuda.current_device())),
    "factories": lambda x: x + torch.ones(2, device="cuda") + torch.ones(2, device=0) + torch.ones(2, **OPTIONS),
    "from_data": lambda x: x + torch.tensor([1.0], device="cuda") + torch.as_tensor(1.0, device=DEVICE),
    "from_tensors": lambda x: torch.tensor([x.sum(), x.shape[0]], device="cuda"),
    "methods": lambda x: x.new_ones(2, device="cuda") + x.new_tensor([1.0], device="cuda"),
    "variable": lambda x, make=torch.ones: x + make(2, device="cuda") + make(2, **OPTIONS),
    "types": lambda x: x.type(torch.cuda.FloatTensor) + x.type("torch.cuda.FloatTensor") + torch.cuda.FloatTensor([1]),
    "pinning": lambda x: x.cpu().pin_memory().cuda() + torch.ones(2, pin_memory=True).cuda(),
    "half": lambda x: (x.half()[None] @ x.to(torch.float16)[:, None]).float(),
    "compared": lambda x: x + (x.device == DEVICE) + x.get_device(),
    "checks": checks,
    "contexts": contexts,
    "scopes": scopes,
    "placement": placement,
}


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_compiles_to_one_graph_and_only_once(name):
    if name == "contexts" and torch.__version__ >= "2.16":
        pytest.skip("this Dynamo cannot trace torch.cuda.amp.autocast, without devshim either")
    if name == "scopes" and torch.__version__ < "2.5":
        pytest.skip("this Dynamo cannot trace the real torch.cuda.device either")
    function, x = FUNCTIONS[name], torch.ones(2).cuda()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    first = compiled(x)
    assert torch.equal(first, function(x))
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert torch.equal(compiled(x), first)


def test_compiled_cpu_is_a_snapshot():
    x = torch.ones(2).cuda()
    snapshots = torch.compile(lambda x: (x.cpu(), x.to("cpu")), fullgraph=True, backend="aot_eager")(x)
    x.zero_()
    assert [snapshot.tolist() for snapshot in snapshots] == [[1, 1], [1, 1]]


@pytest.mark.skipif(torch.__version__ < "2.13", reason="this Dynamo cannot trace a module's moves")
def test_a_module_that_is_there_already_needs_no_graph_break():
    def function(x):
        return layer.to(x.device)(x) + layer.cuda()(x) + layer.to(x)(x) + layer.to(device="cuda", dtype=x.dtype)(x)

    layer, x = nn.Linear(2, 2).cuda(), torch.ones(2).cuda()
    torch.testing.assert_close(torch.compile(function, fullgraph=True, backend="eager")(x), 4 * layer(x))
    layer.cpu()
    torch.compile(function, backend="eager")(x)
    assert layer.weight.is_cuda


@pytest.mark.filterwarnings("error:Dynamo does not know how to trace")
def test_a_subclass_that_calls_torchs_move():
    class Logged(torch.Tensor):
        def to(self, *args):
            return super().to(*args)

    assert torch.compile(lambda x: x.to("cuda") + 1, backend="eager")(torch.ones(1).as_subclass(Logged)).item() == 2


def test_a_graph_break_adds_no_graphs_of_ours():
    graphs = []

    def function(x):
        generator = torch.Generator(device="cuda")
        LAYER.cuda()
        return x.cuda() + torch.rand(2, device="cuda", generator=generator)

    def backend(graph, inputs):
        graphs.append(str([node.meta.get("stack_trace") for node in graph.graph.nodes]))
        return graph

    assert torch.compile(function, backend=backend)(torch.ones(2)).shape == (2,)
    assert all("test_compilers.py" in graph for graph in graphs)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 2)
        self.where = "cuda:1"

    def forward(self, x):
        return shifted(self.linear(x.cuda())) + torch.ones(2, device=self.where)


def shifted(x):
    return x + torch.ones(2, device="cuda")


def test_inductor_trains():
    model, x = Net().cuda(), torch.ones(3, 2)
    with torch.autocast("cuda", dtype=torch.float16):
        torch.compile(model, fullgraph=True)(x).sum().backward()
    assert model.linear.weight.grad.tolist() == [[3, 3], [3, 3]]


@pytest.mark.skipif(devshim.device().type != "cpu", reason="export needs Dynamo, which cannot trace this device")
def test_export_and_traces():
    model, x = Net().cuda(), torch.ones(3, 2)
    traced = [torch.jit.trace(model, x)] if hasattr(torch.jit, "trace") else []
    for copy in (torch.export.export(model, (x,)).module(), *traced, torch.fx.symbolic_trace(model)):
        assert torch.equal(copy(x), model(x))


@needs_torchscript
def test_script_function():
    @torch.jit.script
    def function(x, name: str, device: torch.device, maybe: Optional[torch.device]):  # noqa: UP045
        x = x.cuda()
        assert x.is_cuda and x.device.type == "cuda"
        if torch.cuda.is_available():
            torch.cuda.synchronize()
            x = x + torch.tensor([1.0], device="cuda")
        return x.to(name) + torch.ones(2, device=device) + torch.ones(2, device=maybe).to("cuda:0")

    assert function(torch.ones(2), "cuda:1", DEVICE, DEVICE).tolist() == [4, 4]
    assert function(torch.ones(2), "cuda", DEVICE, None).tolist() == [4, 4]


@needs_torchscript
def test_script_with_autocast():
    @torch.jit.script
    def function(x):
        with torch.autocast("cuda", enabled=False):
            return x + 1

    assert function(torch.ones(1).cuda()).item() == 2


@needs_torchscript
def test_script_module_and_local_classes():
    @torch.jit.script
    class Pair:
        def __init__(self, first: int):
            self.first = first

    model, x = Net().cuda(), torch.ones(3, 2)
    assert torch.equal(torch.jit.script(model)(x), model(x))
    assert Pair(1).first == 1


@pytest.mark.parametrize("map_location", [None, "cuda", DEVICE, "cpu"], ids=repr)
@needs_torchscript
def test_load_an_archive_from_a_gpu(map_location):
    model, x = Net(), torch.ones(3, 2)
    saved, edited = io.BytesIO(), io.BytesIO()
    # The original `script`, so that the archive's code still says "cuda".
    torch.jit.save(torch.jit.script.__wrapped__(model), saved)
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(edited, "w") as target:
        for name in source.namelist():
            content = source.read(name)
            target.writestr(
                name, content.replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:0") if name.endswith("data.pkl") else content
            )
    edited.seek(0)
    assert torch.equal(torch.jit.load(edited, map_location)(x), model(x))


@pytest.mark.skipif(devshim.device().type not in ("cpu", "cuda"), reason="Dynamo cannot trace this device")
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_has_gradients():
    flex = pytest.importorskip("torch.nn.attention.flex_attention")
    inputs = [torch.randn(1, 2, 128, 16, device="cuda", requires_grad=True) for _ in "qkv"]
    causal = flex.create_block_mask(lambda b, h, q, k: q >= k, None, None, 128, 128, device="cuda")
    found = flex.flex_attention(*inputs, block_mask=causal)
    expected = nn.functional.scaled_dot_product_attention(*inputs, is_causal=True)
    gradients = [torch.autograd.grad(out.square().sum(), inputs) for out in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


class PassOn(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@pytest.mark.skipif(devshim.device().type not in ("cpu", "cuda"), reason="Dynamo cannot trace this device")
@pytest.mark.skipif(torch.__version__ < "2.6", reason="this Dynamo does not trace modes")
def test_methods_are_compiled_under_a_function_mode():
    def methods(x):
        return (x.cpu().cuda() + x.new_ones(2).to("cuda")).float().type_as(x) + x.new_empty(2).uniform_(3, 3)

    x = torch.ones(2, device="cuda")
    with PassOn():
        found = torch.compile(methods, backend="eager", fullgraph=True)(x)
    assert found.is_cuda and found.tolist() == [5, 5]


@pytest.mark.skipif(devshim.device().type not in ("cpu", "cuda"), reason="Dynamo cannot trace this device")
def test_a_joined_block_mask_is_compiled():
    flex = pytest.importorskip("torch.nn.attention.flex_attention")
    document = torch.arange(256, device="cuda") // 128
    mask = flex.and_masks(lambda b, h, q, k: q >= k, lambda b, h, q, k: document[q] == document[k])
    found = torch.compile(flex.create_block_mask, backend="eager")(mask, None, None, 256, 256, device="cuda")
    assert found.to_dense().flatten().tolist() == [1, 0, 0, 1]


@pytest.mark.skipif(devshim.device().type not in ("cpu", "cuda"), reason="Dynamo cannot trace this device")
def test_a_compiled_function_takes_a_numpy_number():
    found = torch.compile(lambda x, scale: x * scale, backend="eager")(torch.ones(2, device="cuda"), numpy.float64(3))
    assert found.tolist() == [3, 3]


@pytest.mark.skipif(devshim.device().type not in ("cpu", "cuda"), reason="Dynamo cannot trace this device")
def test_a_function_that_is_compiled_whole_is_captured():
    double, x = torch.compile(lambda x: x * 2, backend="eager", fullgraph=True), torch.ones(2, device="cuda")
    double(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = double(x)
    x.fill_(3)
    graph.replay()
    assert found.tolist() == [6, 6]


@pytest.mark.skipif(
    devshim.device().type != "cpu" or torch.__version__ < "2.6", reason="this device or this torch lacks flex_attention"
)
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_a_graph_does_not_lose_the_gradient_of_a_bias_silently():
    flex = pytest.importorskip("torch.nn.attention.flex_attention")
    x, bias = (torch.randn(shape, device="cuda", requires_grad=True) for shape in ((1, 1, 8, 16), (8,)))
    with pytest.raises(devshim.DevshimError, match="gets no gradient"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        flex.flex_attention(x, x, x, lambda score, b, h, q, k: score + bias[k]).sum().backward()
