"""A slice of the sweep of long 16-bit sums, on each kind of processor, and the ways to a first 16-bit tensor."""

import io
import os
import pkgutil
import re
from pathlib import Path

import pytest
import torch
from conftest import ROOT, cpu_backend

from devshim.backends.cpu import dtypes
from devshim.hardware import processor
from devshim.runtime import autocast_lists
from devshim.runtime.autocast_lists import Policy

SWEEP = ROOT / "tests/backends/cpu/precision_sweep.py"
SLICE = """
    nn.functional.nll_loss nn.functional.mse_loss nn.functional.fractional_max_pool2d cumsum dot addmv
    conv2d.deep conv_transpose1d attention.keys embedding layer_norm.many
"""
PRIVATE_NAMES = """
    torch._C:_select_conv_backend torch._C:_ConvBackend.Slow2d torch._C:_ConvBackend.SlowTranspose2d
    torch._C:_dispatch_get_registrations_for_dispatch_key torch._C:_ExcludeDispatchKeyGuard torch._C:TensorBase.to
    torch._C:DispatchKey.AutocastCPU torch._C:DispatchKey.Python torch._C:_set_default_dtype
    torch._utils:_rebuild_tensor torch.jit._serialization:wrap_cpp_module torch.utils.checkpoint:_get_autocast_kwargs
    torch:ops.aten._autocast_to_reduced_precision.default torch:ops.aten._autocast_to_full_precision.default
    torch.amp:_enter_autocast torch.amp:_exit_autocast torch._higher_order_ops.wrap:WrapWithAutocast
    torch._dynamo.variables.ctx_manager:AutocastModeVariable.enter torch._dynamo.variables.builder:get_fake_value
""".split()
HAS_KERNELS = 'torch._C._dispatch_has_kernel_for_dispatch_key("aten::embedding_dense_backward", "BackendSelect")'


@pytest.mark.parametrize("name", PRIVATE_NAMES)
def test_a_private_name_is_still_there(name):
    assert pkgutil.resolve_name(name) is not None


def test_autocast_keeps_its_request_where_it_is_read():
    context = torch.autocast("cpu", torch.float16, enabled=False)
    assert (context.device, context.fast_dtype, context._enabled) == ("cpu", torch.float16, False)
    assert torch.amp.is_autocast_available("ipu")


def test_cudas_lists_are_those_of_torchs_header():
    header = (Path(torch.__file__).parent / "include" / "ATen" / "autocast_mode.h").read_text()
    policies = autocast_lists.of_cuda()
    for macro, policy in {
        "LOWER_PRECISION_FP": Policy.LOWER_PRECISION,
        "FP32": Policy.FLOAT32,
        "FP32_SET_OPT_DTYPE": Policy.FLOAT32_UNLESS_GIVEN,
        "PROMOTE": Policy.PROMOTE,
    }.items():
        body = header.partition(f"#define AT_FORALL_{macro}(_)")[2].partition("\n\n")[0]
        names = [f"aten::{name.replace(', ', '.')}" for name in re.findall(r"_\(([\w, ]+)\)", body)]
        assert len(names) > 5 and {name: policies[name] for name in names} == dict.fromkeys(names, policy)


@cpu_backend
def test_the_hosts_autocast_is_torchs_own_beside_a_device(project):
    source = """
        import sys, torch
        from torch.testing._internal.autocast_test_lists import AutocastCPUTestLists
        if sys.argv[1:]:
            torch.ones(1).cuda()
        lists = AutocastCPUTestLists(torch.device("cpu"))
        for group in ("torch_16", "nn_16", "torch_fp32", "nn_fp32", "torch_need_autocast_promote"):
            for name, args, *rest in getattr(lists, group):
                function = getattr(torch._C._nn if group.startswith("nn") else torch, name)
                with torch.autocast("cpu"):
                    result = function(*args, **rest[0] if rest and isinstance(rest[0], dict) else {})
                print(name, (result if isinstance(result, torch.Tensor) else result[0]).dtype)
    """
    project.write("main.py", source)
    expected = project.python("main.py").stdout
    assert "mm torch.bfloat16" in expected and project.run("main.py", "cuda").stdout == expected


@cpu_backend
@pytest.mark.parametrize(
    ("flags", "env", "arguments"),
    [("avx2", {"ONEDNN_MAX_CPU_ISA": "AVX2"}, f"--samples 1 {SLICE}"), ("amx_bf16 amx_fp16", {}, "--layers")],
    ids=["no 16-bit instructions", "16-bit instructions"],
)
def test_long_sums(project, flags, env, arguments):
    source = f"""
        import sys, devshim.hardware.processor as processor
        processor.first_core = lambda: {{"flags": {flags!r}}}
        sys.path.insert(0, {str(SWEEP.parent)!r})
        import precision_sweep as sweep
        sys.argv[1:] = {arguments.split()!r}
        sys.exit(sweep.main())
    """
    pytest.importorskip("expecttest")
    assert project.script(source, env=env).stdout.endswith(": 0 wrong\n")


@cpu_backend
def test_the_sweep_finds_a_lost_sum(project):
    source = f"""
        import sys, devshim.backends.cpu.accumulation as accumulation
        del accumulation.KERNELS["embedding_dense_backward"]
        sys.path.insert(0, {str(SWEEP.parent)!r})
        import precision_sweep as sweep
        sys.argv[1:] = ["--layers", "embedding"]
        sys.exit(sweep.main())
    """
    result = project.script(source, check=False)
    assert result.returncode == 1 and "wrong: embedding in torch.bfloat16: embedding_dense_backward" in result.stdout


@cpu_backend
@pytest.mark.skipif(not hasattr(os, "fork"), reason="each way needs a process of its own")
def test_every_way_to_a_16_bit_tensor_brings_the_kernels(project):
    pytest.importorskip("safetensors")
    saving = """
import safetensors.torch, torch
table = torch.nn.Embedding(2, 4).bfloat16()
torch.save(table.weight.data, "table.pt")
safetensors.torch.save_file(table.state_dict(), "table.safetensors")
if hasattr(torch.jit, "script"):
    torch.jit.script(table).save("table.jit")
"""
    project.python("-c", saving)
    result = project.script(f"""
        import os, safetensors.torch, torch

        def under_autocast():
            from devshim.core.state import state
            state.interface.autocast_dtype = lambda requested: requested
            with torch.autocast("cuda", torch.bfloat16):
                return torch.ones(2, 4).cuda() @ torch.ones(4, 4).cuda()

        def by_default():
            torch.set_default_dtype(torch.bfloat16)
            return torch.ones(2, 4, device="cuda")

        ways = [
            lambda: torch.ones(2, 4).half().cuda(),
            lambda: torch.ones(2, 4).cuda().to(torch.bfloat16),
            lambda: torch.ones(2, 4).type(torch.cuda.HalfTensor),
            lambda: torch.ones(2, 4, device="cuda", dtype=torch.float16),
            lambda: torch.nn.Embedding(2, 4, device="cuda", dtype=torch.bfloat16).weight,
            lambda: torch.from_numpy(torch.ones(2, 4).numpy().astype("float16")).cuda(),
            lambda: torch.load("table.pt", map_location="cuda"),
            lambda: safetensors.torch.load_file("table.safetensors", device="cuda")["weight"],
            under_autocast,
            by_default,
        ]
        if os.path.exists("table.jit"):
            ways.append(lambda: torch.jit.load("table.jit", map_location="cuda").weight)
        for way in ways:
            if not os.fork():
                assert not {HAS_KERNELS}
                table = way().detach().requires_grad_()
                torch.embedding(table, torch.zeros(4096, dtype=torch.long, device="cuda")).sum().backward()
                print(table.element_size(), table.grad[0, 0].item(), flush=True)
                os._exit(0)
            assert os.wait()[1] == 0
    """)
    assert set(result.stdout.splitlines()) == {"2 4096.0"} and len(result.stdout.splitlines()) >= 10


@pytest.mark.parametrize(
    ("line", "slow"),
    [
        ("Features\t: fp asimd fphp asimdhp asimddp", ["bfloat16", "float16"]),
        ("Features\t: fp asimd fphp asimdhp asimdfhm sve svebf16 i8mm bf16", ["float16"]),
        ("flags\t\t: fpu avx2 avx512f avx512_bf16", ["float16"]),
    ],
    ids=["Graviton2", "Graviton3", "Zen 4"],
)
def test_slow_dtypes_are_read_from_cpuinfo(monkeypatch, line, slow):
    text = f"processor\t: 0\nBogoMIPS\t: 2100.00\n{line}\n\nprocessor\t: 1\n"
    monkeypatch.setattr(processor, "open", lambda *args, **kwargs: io.StringIO(text), raising=False)
    monkeypatch.setattr(processor, "first_core", processor.first_core.__wrapped__)
    assert dtypes.slow_dtype_names() == slow
