"""What `devshim scan` foretells is what `devshim run` does."""

import json

import pytest
from conftest import BACKEND, ROOT, cpu_backend
from scanning import KERNEL

from devshim.cli.scan import source
from devshim.cli.scan.command import rulebook
from devshim.core import plugins
from devshim.core.options import Options
from devshim.core.rules import BLOCKS, CHANGES, WORKS
from devshim.custom_kernels.triton import versions
from devshim.hardware.machine import Machine
from devshim.rewrite import transformer

PATCHES = plugins.load_patches(plugins.find_modules("patches"))
LOAD = "from torch.utils.cpp_extension import load\nextension = load('fused', ['fused.cu'])\n"
# By whether they run.
PROGRAMS = {
    True: [
        "torch.cuda.empty_cache(); torch.cuda.Event(enable_timing=True).record()",
        KERNEL.partition("def fast")[0],
        KERNEL + "y = fast(x) if x.is_cuda else x + 1",
        KERNEL + "def on_gpu(t): return t.is_cuda\nif on_gpu(x):\n    fast(x)\nelse:\n    x += 1",
        KERNEL + "use = torch.cuda.is_available()\ny = fast(x) if use else x + 1",
        KERNEL + "try:\n    y = fast(x)\nexcept RuntimeError:\n    y = x + 1",
        LOAD,
        LOAD + "y = x + 1 if x.device.type == 'cpu' else extension.add(x)",
        "try:\n    import pycuda\n    HAS = True\nexcept ImportError:\n    HAS = False\nif HAS:\n    pycuda.ones(1)",
        "import typing\nif typing.TYPE_CHECKING:\n    import tensorrt",
        "if not torch.cuda.is_available():\n    import tensorrt",
        "from flash_attn import flash_attn_func",
        "isinstance(x, torch.cuda.ExternalStream)",
        "from torch import profiler\n"
        "with profiler.profile(activities=[profiler.ProfilerActivity.CUDA]) as p:\n    x + 1\np.events()[0]",
        "with torch.autograd.profiler.emit_nvtx():\n    x + 1",
        "torch.backends.cuda.preferred_linalg_library('cusolver')",
        "torch.backends.cuda.preferred_blas_library('cublaslt')",
        "torch.backends.cuda.cufft_plan_cache[0].max_size = 1; torch.backends.cuda.cufft_plan_cache.clear()",
        "torch.cuda.utilization()",
        "saved = {torch.ops.aten._scaled_dot_product_cudnn_attention.default}",
        "import importlib.util\nif importlib.util.find_spec('tensorrt'):\n    import tensorrt",
        "if torch.xpu.is_available():\n    import tensorrt",
        "import pynvml\npynvml.nvmlInit()",
        "x.record_stream(torch.cuda.Stream())",
    ],
    False: [
        "torch.cuda.temperature()",
        "torch.cuda.tunable.enable()",
        LOAD + "extension.add(x)",
        "import pycuda",
        "torch.cuda.jiterator._create_jit_fn('template <typename T> T f(T x) { return x; }')(x)",
        "try:\n    import pycuda\nexcept ImportError:\n    raise RuntimeError('install pycuda')",
        "if torch.cuda.is_available():\n    torch.cuda.clock_rate()",
        "from flash_attn.models.gpt import GPTLMHeadModel",
        "torch._cslt_compress(x)",
        "torch.sparse.to_sparse_semi_structured(torch.ones(64, 64).half().cuda())",
    ],
}
PROGRAMS[BACKEND == "cpu"] += ["torch.batch_norm_stats(x[None], 0.1)"]
PROGRAMS[BACKEND == "cpu" and versions.is_installed()] += [
    KERNEL + "fast(x)",
    KERNEL + "assert x.is_cuda\nfast(x)",
    KERNEL + "if not x.is_cuda:\n    raise ValueError\nfast(x)",
    "import triton.testing\ntriton.testing.do_bench(lambda: x + 1, warmup=1, rep=1)",
]
RUN_EACH = """
    import concurrent.futures, importlib, json, sys
    # A `try` round the import would count as each program's fallback.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        runs = [pool.submit(importlib.import_module, f"case{number}") for number in range(int(sys.argv[1]))]
    print(json.dumps([repr(r.exception()) if r.exception() else float(getattr(r.result(), "seen", 0)) for r in runs]))
"""


def run_each(project, sources):
    """For each, the value that it leaves in `seen`, or its error."""
    for number, text in enumerate(sources):
        project.write(f"case{number}.py", text)
    project.write("main.py", RUN_EACH)
    return json.loads(project.run("main.py", len(sources)).stdout.splitlines()[-1])


def book(backend="cpu"):
    return rulebook(Machine(), Options(backend=backend))


def test_a_program_is_blocked_exactly_if_it_fails(project, scan, monkeypatch):
    """On a machine that cannot build CUDA C++. tests/custom_kernels has the other kind."""
    project.env["CXX"] = "absent++"
    monkeypatch.setenv("CXX", "absent++")
    cases = [("import torch\nx = torch.ones(1).cuda()\n" + text, runs) for runs in PROGRAMS for text in PROGRAMS[runs]]
    for (text, runs), result in zip(cases, run_each(project, [text for text, _ in cases]), strict=True):
        assert (result == 0) == runs, (text, result)
        assert (scan(text, backend=BACKEND)["verdict"] != BLOCKS) == runs, text


@cpu_backend
def test_each_name_in_torch_cuda_blocks_exactly_if_it_is_refused(project):
    program = """
        import json, torch
        def is_refused(value):
            function = value.__init__ if isinstance(value, type) else value
            return getattr(function, "__qualname__", "").startswith("_refusing.")
        values = {
            f"{module}.{name}": getattr(view, name)
            for module, view in {"torch.cuda": torch.cuda, "torch.cuda.memory": torch.cuda.memory}.items()
            for name in view.__all__
        }
        print(json.dumps({name: is_refused(value) for name, value in values.items()}))
    """
    refused, rules = json.loads(project.script(program).stdout), book()
    assert 10 < sum(refused.values()) < len(refused) - 100
    assert {name for name in refused if (rules.for_name(name).grade == BLOCKS) != refused[name]} == set()


def test_each_branch_that_goes_round_a_kernel_is_listed(scan):
    text = (ROOT / "tests/programs/cuda/test_device_checks.py").read_text()
    findings = scan({"main.py": text.encode()})["findings"]
    listed = {each["line"] for each in findings if "takes the plain side" in each["message"]}
    rewritten = {line for line, remark in transformer.transform(source.parse(text)).remarks if "leads to" in remark}
    assert len(rewritten) > 5 and listed == rewritten


@pytest.mark.parametrize("patch", PATCHES)
def test_a_patch_has_a_rule_for_each_package_that_it_supplies(patch):
    named = {each.partition(".")[0] for rule in patch.rules for each in rule.names.split()}
    assert {module.partition(".")[0] for module in patch.supplies} <= named


@pytest.mark.parametrize("backend", plugins.find_modules("backends"))
def test_each_rule_is_complete(backend):
    backend = plugins.load_backend(backend)
    for rule in (*backend.rules(Machine(), {}), *(rule for patch in PATCHES for rule in patch.rules)):
        assert rule.grade in (WORKS, CHANGES, BLOCKS), rule
        assert rule.names or rule.keywords or rule.requirements or rule.strings, rule
        assert rule.fix or rule.grade != BLOCKS, rule


def test_another_packages_patch_brings_its_rules(project):
    project.write("site/fastlib_shim-1.0.dist-info/METADATA", "Name: fastlib-shim\nVersion: 1.0\n")
    project.write("site/fastlib_shim-1.0.dist-info/entry_points.txt", "[devshim.patches]\nfast = fastlib_shim\n")
    patch = """
        from devshim.core.plugins import Patch
        from devshim.core.rules import CHANGES, Rule
        PATCH = Patch(rules=[Rule(CHANGES, "runs on NumPy", names="pycuda")])
    """
    project.write("site/fastlib_shim.py", patch)
    project.write("main.py", "import pycuda")
    assert "pycuda: runs on NumPy" in project.devshim("scan", "--verbose", "main.py", env={"PYTHONPATH": "site"}).stdout
