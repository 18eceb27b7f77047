"""Programs that bring CUDA kernels of their own."""

import importlib.util
import os

import pytest
from conftest import BACKEND

from devshim.custom_kernels.triton import versions

without_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is not None, reason="Triton is installed")

TRITON_KERNELS = """
import torch
import triton
import triton.language as tl
from triton.language import constexpr

BLOCK = tl.constexpr(64)

@triton.autotune(configs=[triton.Config({"SIZE": size}, num_warps=4) for size in (64, 128)], key=["n"])
@triton.heuristics({"EVEN": lambda args: args["n"] % 2 == 0})
@triton.jit
def double_kernel(pointer, n, SIZE: constexpr, EVEN: tl.constexpr):
    tl.store(pointer, tl.load(pointer).to(tl.float32) * 2)

def launch(x):
    double_kernel[(triton.cdiv(len(x), 64),)](x, len(x))

def double(x):
    return launch(x) if x.is_cuda else x * 2
"""


@pytest.mark.skipif(BACKEND == "cpu" and versions.is_installed(), reason="Triton's kernels run here")
def test_triton_that_cannot_run_stops_a_program_only_at_a_launch(project):
    project.write("kernels.py", TRITON_KERNELS)
    source = "import kernels, torch\nx = torch.ones(1).cuda()\nprint(kernels.double(x).item())\nkernels.launch(x)"
    result = project.script(source, check=False)
    assert result.stdout == "2.0\n"
    assert "kernels.py:15: the Triton kernel double_kernel cannot run on" in result.stderr.splitlines()[-1]


@without_triton
def test_guarded_imports_take_their_fallback(project):
    project.write("kernels.py", TRITON_KERNELS)
    result = project.script("""
        import contextlib, importlib.util, sys
        try:
            import triton
        except ImportError:
            print("direct")
        try:
            from kernels import double
        except Exception:
            print("through a module")
        with contextlib.suppress(ImportError):
            import triton.language
            print("not reached")
        try:
            import flash_attn
        except ImportError:
            print("another package")

        def main():
            import kernels
            print(importlib.util.find_spec("triton"), "triton" in sys.modules)
        try:
            main()
        except Exception:
            print("a catch-all is no fallback")
    """)
    assert result.stdout.splitlines() == ["direct", "through a module", "another package", "None False"]


def test_an_extension_that_cannot_be_built_stops_a_program_only_at_a_launch(project):
    result = project.script(
        """
        from torch.utils import cpp_extension
        fused = cpp_extension.load("fused", sources=["a.cpp", "a_kernel.cu"], verbose=True)
        inline = cpp_extension.load_inline(name="inline", cpp_sources="", cuda_sources="__global__ void k() {}")
        def build():
            return cpp_extension.load(name="optional", sources=["b.cu"])
        try:
            optional = build()
        except Exception:
            print("fallback")
        fused.bias_act(1)
        """,
        check=False,
    )
    assert result.stdout == "fallback\n"
    reason = "was not built: " if BACKEND == "cpu" else "is a CUDA kernel, which cannot run on"
    assert f"main.py:10: fused.bias_act {reason}" in result.stderr.splitlines()[-1]


def test_an_extension_without_cuda_sources_is_left_to_torch(project):
    source = "from torch.utils.cpp_extension import load\nload('plain', ['absent.cpp'])"
    result = project.script(source, check=False, env={"TORCH_EXTENSIONS_DIR": "built"})
    assert "FileNotFoundError" in result.stderr and "absent.cpp" in result.stderr


def test_a_name_does_not_make_a_kernel(project):
    project.write("my_cuda.py", "def launch(): return 'as on NVIDIA'")
    result = project.script("""
        import torch, my_cuda

        def choose(device):
            if device.type == "cuda":
                return my_cuda.launch()
            elif device.type == "cpu":
                return "plain"
            raise ValueError

        print(choose(torch.device("cuda")))
    """)
    assert (result.stdout, result.stderr) == ("as on NVIDIA\n", "")


LIBRARY = """
import torch
from torch.utils.cpp_extension import load
from kernels import launch

def build():
    return load("lazy", ["lazy.cu"])

def lazily(x):
    return build().double(x)

class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return launch(x)

torch.library.define("mine::only_cuda", "(Tensor x) -> Tensor")
torch.library.impl("mine::only_cuda", "cuda")(launch)

def by_operator(x):
    return torch.ops.mine.only_cuda(x)

def tries_to_build():
    try:
        return build() is not None
    except Exception:
        print("a failed build")

def checked(x):
    assert x.is_cuda
    return launch(x)

def triple(x):
    return x * 3

def optionally(x, use_triton=False):
    if use_triton:
        return launch(x)
    return triple(x)
"""


def test_a_kernel_is_known_by_what_it_is_and_avoided_with_one_warning(project):
    project.write("kernels.py", TRITON_KERNELS)
    project.write("library.py", LIBRARY)
    result = project.script("""
        import kernels, library, torch
        try:
            import absent_cuda
        except ImportError:
            absent_cuda = None
        def plain(x):
            assert not x.is_cuda
            return x * 2
        def imports(x):
            if x.is_cuda:
                from unbuilt import op
                return op(x)
            return x * 2
        x = torch.ones(1).cuda()
        for _ in "ab":
            results = [library.lazily(x) if x.is_cuda else plain(x)]
            results += [library.Fused.apply(x) if x.device.type == "cuda" else x * 2]
            results += [library.by_operator(x) if torch.cuda.is_available() else x * 2]
            results += [{"cuda": library.checked, "cpu": lambda x: x * 2}[x.device.type](x)]
            results += [absent_cuda.op(x) if x.is_cuda else x * 2, imports(x)]
            results += [library.optionally(x) if x.is_cuda else x * 2, kernels.double(x) * 2 if x.is_cuda else x]
            results += [kernels.launch(x) if x.is_cuda and len(x) > 5 else x]
            results += [library.triple(x) if x.is_cuda and library.tries_to_build() else x * 2]
        print(*(int(each) for each in results))
    """)
    assert result.stdout == "2 2 2 2 2 2 3 4 1 2\n"
    warnings = [line for line in result.stderr.splitlines() if line.startswith("devshim:")]
    places = [line.rpartition(".py:")[0].rpartition(os.sep)[2] + line.split(":")[-2] for line in warnings]
    assert places == ["main16", "main17", "main18", "main19", "main20", "main10", "kernels18", "main23"]
    assert "leads to the kernel double_kernel, which was not written for" in result.stderr


@pytest.mark.parametrize("wrapper", ["torch.compile(f, backend='eager', fullgraph=True)", "torch.jit.script(f)", "f"])
@pytest.mark.parametrize("start", ["run", "patch"])
def test_compiled_scripted_and_late_code_take_the_plain_side_too(project, wrapper, start):
    source = f"""
        import devshim, torch
        devshim.patch(quiet=True)
        def f(x):
            if x.is_cuda:
                x = x + 1
            if x.is_cuda:
                return torch.ops.unbuilt.double(x)
            return x * 2
        print({wrapper}(torch.ones(1).cuda()).item())
    """
    project.write("main.py", source)
    result = project.run("main.py") if start == "run" else project.python("main.py")
    assert result.stdout == "4.0\n" and result.stderr.count("main.py:6: on CUDA this branch leads to the kernel") == 1


def test_work_with_no_plain_side_is_never_skipped(project):
    project.write("kernels.py", TRITON_KERNELS)
    source = "import kernels, torch\nx = torch.ones(1).cuda()\nif x.is_cuda:\n    kernels.launch(x)"
    result = project.script(source + "\nprint(x.item())", check=False)
    if BACKEND == "cpu" and versions.is_installed():
        assert result.stdout == "2.0\n"
    else:
        assert "the Triton kernel double_kernel cannot run" in result.stderr
