"""What `devshim scan` says of each kind of code."""

import pytest
from scanning import KERNEL

from devshim.custom_kernels.cuda import toolchain

SETUP = """
from setuptools import setup
from torch.utils.cpp_extension import CUDAExtension
setup(ext_modules=[CUDAExtension("roi", ["csrc/roi.cpp", "csrc/roi.cu"])])
"""


@pytest.mark.parametrize(
    ("line", "cpu", "directml", "rocm"),
    [
        ("x.cuda()", "works", "works", "works"),
        ("x.to(f'cuda:{rank}')", "works", "works", "works"),
        ("x.to(0)", "works", "works", "works"),
        ("torch.ones(1, device=0)", "works", "works", "works"),
        ("torch.device(1)", "works", "works", "works"),
        ("x.type('torch.cuda.HalfTensor')", "works", "works", "works"),
        ("assert x.is_cuda", "works", "works", "works"),
        ("torch.utils.data.DataLoader(x, pin_memory=True)", "works", "works", "works"),
        ("os.environ['CUDA_VISIBLE_DEVICES'] = '0'", "works", "works", "works"),
        ("from torch import cuda as gpu; gpu.synchronize()", "works", "works", "works"),
        ("torch.optim.AdamW(x, fused=True)", "works", "changes", None),
        ("torch.autocast('cuda')", "changes", "works", "works"),
        ("torch.distributed.init_process_group('cpu:gloo,cuda:nccl')", "changes", "changes", "works"),
        ("torch.distributed.init_process_group(torch.distributed.Backend.NCCL)", "changes", "changes", "works"),
        ("torch.cuda.memory.max_memory_allocated()", "changes", "changes", "works"),
        ("torch.cuda.CUDAGraph()", "changes", "changes", "works"),
        ("torch._C._cuda_getDeviceCount()", "changes", "changes", None),
        ("torch.distributed.ProcessGroupNCCL.Options()", "changes", "changes", None),
        ("import bitsandbytes", "changes", "changes", "changes"),
        ("from flash_attn import flash_attn_func", "changes", "changes", "changes"),
        ("x.bfloat16()", None, "changes", None),
        ("torch.linalg.svd(x)", None, "changes", None),
        ("torch.distributed.fsdp.FullyShardedDataParallel(x)", "works", "blocks", None),
        ("Fabric(strategy='fsdp')", "works", "blocks", None),
        ("Trainer(strategy='deepspeed_stage_2')", "changes", "changes", "changes"),
        ("x.to_sparse_csr()", None, "blocks", None),
        ("torch.cuda.power_draw()", "blocks", "blocks", "works"),
        ("torch.ops.aten._scaled_dot_product_flash_attention.default(x)", "changes", "blocks", None),
        ("torch.ops.aten._cudnn_rnn.default(x)", "blocks", "blocks", None),
        ("from numba import cuda; cuda.to_device(x)", "changes", "changes", "blocks"),
        ("from numba import cuda; cuda.compile_ptx(x, ())", "blocks", "blocks", "blocks"),
        ("import cupy; cupy.fft.fft(x)", "blocks", "blocks", "changes"),
        ("import tensorrt", "blocks", "blocks", "blocks"),
        ("import deform_conv_cuda", "blocks", "blocks", "blocks"),
        ("import pynvml; pynvml.nvmlInit()", "changes", "changes", "changes"),
        ("import ctypes; ctypes.CDLL('libcudart.so.12')", "blocks", "blocks", "blocks"),
        ("import subprocess; subprocess.check_output(['nvidia-smi'])", "changes", "changes", "changes"),
        ("import subprocess; subprocess.check_output(['nvcc', '-V'])", "changes", "changes", "changes"),
        ("import subprocess; subprocess.check_output(['nvcc', 'a.c'])", "blocks", "blocks", "blocks"),
        ("os.system('nvidia-smi')", "changes", "changes", "changes"),
        ("print('cuda is not needed')  # x.cuda()", None, None, None),
        ("x.to(torch.float32).to('cpu')", None, None, None),
    ],
)
def test_the_grade_is_the_backends(scan, line, cpu, directml, rocm):
    expected = {"cpu": cpu, "directml": directml, "rocm": rocm}
    found = {backend: scan(f"import os, torch\n{line}", backend=backend) for backend in expected}
    assert {name: each.at(2)["grade"] if each["findings"] else None for name, each in found.items()} == expected
    assert scan({}, backend="cuda")["verdict"] == "works"


def test_a_module_of_the_projects_own_is_not_the_package_of_that_name(scan):
    assert scan({"main.py": "import cutlass, to_cuda", "cutlass.py": "", "to_cuda.py": ""})["findings"] == []


@pytest.fixture(autouse=True)
def without_triton_or_a_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "absent++")
    monkeypatch.setattr("devshim.custom_kernels.triton.versions.installed", lambda: None)


def test_a_triton_kernel_blocks_where_it_is_launched(scan):
    files = {"ops.py": KERNEL, "main.py": "from ops import fast\nfast(x)"}
    found = scan(files)
    assert found.places("blocks") == ["ops.py:5", "ops.py:9"]
    assert found.at(9, "ops.py")["subject"] == "the Triton kernel add"
    assert scan(files, backend="rocm")["verdict"] == "works"


def test_a_function_that_nothing_calls_may_be_a_librarys(scan):
    assert scan(KERNEL).places("blocks") == ["main.py:5", "main.py:9"]


@pytest.mark.parametrize(
    ("main", "said", "fix"),
    [
        ("y = fast(x) if x.is_cuda else x + 1", "`x.is_cuda` is False here, so the other path is taken", None),
        ("try:\n    y = fast(x)\nexcept RuntimeError:\n    y = x + 1", "catches the failure", None),
        (
            "parser.add_argument('--use-triton', action='store_true')\nif args.use_triton:\n    fast(x)",
            "is reached only with --use-triton",
            None,
        ),
        (
            "def save(x):\n    if has_cache:\n        return x\n    if config.use_kernel:\n        fast(x)\nsave(x)",
            "only if `config.use_kernel` is True",
            "set the program's options so that it is False",
        ),
    ],
)
def test_a_kernel_with_a_way_round_it_is_no_blocker(scan, main, said, fix):
    found = scan({"ops.py": KERNEL, "main.py": f"from ops import fast\n{main}"}).at(9, "ops.py")
    assert (found["grade"], found["fix"]) == ("changes", fix)
    assert said in found["message"]


def test_a_choice_between_two_kernels_is_no_way_round(scan):
    main = "from ops import fast\nif args.backend == 'triton':\n    fast(x)\nelse:\n    import pycuda"
    assert scan({"ops.py": KERNEL, "main.py": main}).places("blocks") == ["main.py:5", "ops.py:5", "ops.py:9"]


def test_a_model_that_is_one_of_several_may_need_an_optional_package(scan):
    models = """
        try:
            from mamba_ssm import Mamba
        except ImportError:
            Mamba = None

        class Hybrid:
            def __init__(self):
                self.layer = Mamba()
    """
    table = "from models import Hybrid\nmodel = {'hybrid': Hybrid, 'plain': object}[name]()"
    assert scan({"models.py": models, "main.py": table})["verdict"] == "changes"
    assert scan("from models import Hybrid\nHybrid()").places("blocks") == ["models.py:8"]


def test_cuda_sources_fare_as_the_code_that_uses_them(scan):
    assert scan({"csrc/roi.cu": b"\xff"}).places("blocks") == ["csrc/roi.cu:1"]
    assert scan({"setup.py": SETUP, "main.py": "import roi"}).places("blocks") == [
        "csrc/roi.cu:1",
        "main.py:1",
        "setup.py:3",
    ]
    assert "HIP" in scan({}, backend="rocm").at(1, "csrc/roi.cu")["message"]
    optional = scan("try:\n    import roi\nexcept ImportError:\n    roi = None")
    assert optional["verdict"] == "changes"
    assert optional.at(3, "setup.py")["fix"] == f"install with `devshim install -e {scan.folder}`"


def test_an_extension_in_plain_cpp_is_no_dependence(scan):
    assert scan("from torch.utils.cpp_extension import load\nload('a', ['a.cpp']).f()")["findings"] == []


@pytest.mark.skipif(toolchain.why_unusable() is not None, reason="CUDA C++ cannot be built here")
def test_cuda_code_is_no_blocker_where_it_can_be_built(scan, monkeypatch):
    monkeypatch.delenv("CXX")
    source = '// wmma::fragment\nasm volatile("" ::: "memory");\nasm("mov.u32 %0, 1;");\ncublasSgemm(handle);'
    main = "import roi, cupy\nfrom mamba_ssm import Mamba\ncupy.RawKernel(code, 'k')"
    found = scan({"setup.py": SETUP, "main.py": main, "csrc/roi.cu": source})
    assert found["verdict"] == "changes" and "is built for the CPU" in found.at(3, "setup.py")["message"]
    limits = [(each["line"], each["subject"]) for each in found["findings"] if "cannot run" in each["message"]]
    assert limits == [(3, "inline PTX"), (4, "one of CUDA's libraries")]
    assert scan({}, backend="directml")["verdict"] == "blocks"
