"""On a healthy NVIDIA machine, devshim changes nothing."""

import json

import pytest
import torch
from real_gpu import needs_nvidia

pytestmark = needs_nvidia
PROGRAM = """
    import builtins, importlib.machinery, sys
    {start}
    import torch

    torch.manual_seed(0)
    model = torch.nn.Linear(8, 8).cuda()
    with torch.autocast("cuda"):
        out = model(torch.randn(4, 8, device="cuda"))
    out.sum().backward()
    print(out.dtype, out.device, model.weight.grad.sum().item(), "__devshim__" in globals())
    watched = torch.Tensor.to, torch.Tensor.cuda, torch.tensor, torch.compile, torch.load, torch.nn.Module.to
    for function in (*watched, importlib.machinery.SourceFileLoader.get_code):
        print(type(function), getattr(getattr(function, "__code__", None), "co_filename", None))
    print([getattr(finder, "__name__", type(finder).__name__) for finder in sys.meta_path])
"""


@pytest.fixture(autouse=True)
def any_backend(project):
    del project.env["DEVSHIM_BACKEND"]


@pytest.mark.parametrize("way", ["run", "patch"])
def test_nothing_is_rewritten_or_patched(project, way):
    plain = project.python(project.write("plain.py", PROGRAM.format(start="")))
    script = project.write("main.py", PROGRAM.format(start="import devshim; devshim.patch()" * (way == "patch")))
    result = project.devshim("run", script) if way == "run" else project.python(script)
    assert result.stdout == plain.stdout and "torch.float16 cuda:0" in result.stdout
    assert torch.cuda.get_device_name() in result.stderr and len(result.stderr.splitlines()) == 1


def test_the_report_agrees_with_torch(project):
    report = json.loads(project.devshim("report", "--json").stdout)
    usable = [gpu for gpu in report["gpus"] if gpu["usable"]]
    assert report["backend"] == "cuda" and report["env"] == {}
    assert (usable[0]["name"], usable[0]["vendor"]) == (torch.cuda.get_device_name(), "nvidia")
    assert usable[0]["arch"] == "sm_{}{}".format(*torch.cuda.get_device_capability())


def test_the_cpu_can_be_asked_for(project):
    source = """
        import os, torch
        x = torch.nn.Linear(2, 2).cuda()(torch.ones(2, device="cuda"))
        x.sum().backward()
        torch.cuda.synchronize()
        print(x.device, torch.cuda.is_available())
    """
    assert project.script(source, "--backend", "cpu").stdout == "cpu True\n"


def test_files_from_a_gpu_load_on_the_cpu(project):
    layer = torch.nn.Linear(4, 4).cuda()
    state = {"model": layer.state_dict(), "half": layer.weight.half(), "random": torch.cuda.get_rng_state()}
    torch.save(state, project.folder / "state.pt")
    source = """
        import torch
        state = torch.load("state.pt")
        torch.cuda.set_rng_state(state["random"])
        assert state["half"].is_cuda
        torch.save(state["model"]["weight"] + 1, "back.pt")
    """
    project.script(source, "--backend", "cpu")
    assert torch.equal(torch.load(project.folder / "back.pt"), layer.weight.cpu() + 1)
