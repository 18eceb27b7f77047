"""A program's own CUDA C++ on the CPU. The features of the language are in tests/programs/cuda_kernels."""

import os
import platform
import shutil
import sys
from pathlib import Path

import pytest
from conftest import BACKEND, ROOT

from devshim.custom_kernels.cuda import toolchain
from devshim.custom_kernels.cuda.vectors import sleef
from devshim.runtime.threads import exported_by_torch

pytestmark = pytest.mark.skipif(
    BACKEND != "cpu" or toolchain.why_unusable() is not None, reason="CUDA C++ cannot be built here"
)
PROGRAMS = ROOT / "tests/programs"
CLANG = next(filter(shutil.which, ["clang++", *(f"clang++-{version}" for version in range(22, 15, -1))]), None)

SETUP = """
    import subprocess, torch
    from setuptools import setup
    from torch.utils.cpp_extension import CUDA_HOME, BuildExtension, CUDAExtension
    assert torch.cuda.is_available() and b"release" in subprocess.check_output([f"{CUDA_HOME}/bin/nvcc", "-V"])
    options = {"cxx": ["-O3"], "nvcc": ["-gencode", "arch=compute_80,code=sm_80", "-DFACTOR=3"]}
    extension = CUDAExtension("scaled._C", ["src/scale.cu"], include_dirs=["include"], extra_compile_args=options)
    setup(name="scaled", packages=["scaled"], ext_modules=[extension], cmdclass={"build_ext": BuildExtension})
"""
# With Python's own C interface, which compiles far sooner than torch's headers do.
SCALE = """
    #include <Python.h>
    #include "scale.cuh"
    static PyObject* run(PyObject*, PyObject* address) {
      scale<<<1, 3>>>(static_cast<float*>(PyLong_AsVoidPtr(address)));
      Py_RETURN_NONE;
    }
    static PyMethodDef methods[] = {{"run", run, METH_O}, {}};
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_C", nullptr, -1, methods};
    PyMODINIT_FUNC PyInit__C() { return PyModule_Create(&module); }
"""
RAW = """
    import cupy, torch
    x = torch.zeros(2, device="cuda")
    cupy.RawKernel('extern "C" __global__ void k(float* x) { x[threadIdx.x] = 1; }', "k")((1,), (2,), (x.data_ptr(),))
    print(x.tolist())
"""


@pytest.fixture(autouse=True)
def without_a_toolkit(project, tmp_path):
    """Only the tools that a compiler needs are on the path."""
    (tools := tmp_path / "tools").mkdir()
    for path in filter(None, map(shutil.which, ("g++", CLANG or "clang++", "as", "ld", "sh", "uname"))):
        (tools / Path(path).name).symlink_to(path)
    project.env.update(PATH=str(tools), CUDA_HOME=str(tmp_path / "absent"))


def test_the_language(project):
    project.suite(PROGRAMS / "cuda_kernels")


def test_extensions_with_torchs_headers(project):
    project.suite(PROGRAMS / "cuda_extensions")


@pytest.mark.slow
@pytest.mark.skipif(CLANG is None, reason="Clang is not installed")
@pytest.mark.parametrize("folder", ["cuda_kernels", "cuda_extensions"])
def test_with_clang(project, folder):
    project.suite(PROGRAMS / folder, env={"CXX": CLANG})


@pytest.mark.slow
def test_more_random_kernels(project):
    folder = PROGRAMS / "cuda_kernels"
    project.suite(folder, folder / "test_generated.py", env={"DEVSHIM_TEST_SEEDS": "3-40"})


@pytest.mark.slow
def test_with_the_fibers_of_other_processors(project):
    project.suite(PROGRAMS / "cuda_kernels", env={"CXX": f"{toolchain.command()[0]} -DDEVSHIM_PORTABLE_FIBERS"})


def test_torch_has_sleefs_functions_on_x86():
    assert {bool(exported_by_torch(name)) for name in sleef.FUNCTIONS.values()} == {platform.machine() == "x86_64"}


def test_pip_builds_a_package_that_later_programs_import(project):
    files = {"setup.py": SETUP, "src/scale.cu": SCALE, "scaled/__init__.py": "from ._C import run"}
    files["include/scale.cuh"] = "__global__ void scale(float* x) { x[threadIdx.x] *= FACTOR; }"
    for name, text in files.items():
        project.write(f"source code/{name}", text)
    options = "--no-build-isolation", "--no-index", "--no-deps", "--use-pep517", "--target", "site"
    project.run("-m", "pip", "install", *options, f".{os.sep}source code")
    shutil.rmtree(project.cache)
    source = "import torch, scaled\nscaled.run((x := torch.ones(4).cuda()).data_ptr())\nprint(x.tolist())"
    result = project.script(source, env={"PYTHONPATH": "site", "CXX": "absent++"})
    assert (result.stdout, result.stderr) == ("[3.0, 3.0, 3.0, 1.0]\n", "")


def test_patch_builds_once_and_says_so(project):
    project.write("kernels.py", RAW)
    project.write("main.py", "import devshim\ndevshim.patch()\nimport kernels")
    first, second = project.python("main.py"), project.python("main.py")
    assert first.stdout == second.stdout == "[1.0, 1.0]\n"
    assert "building the CUDA extension k for the CPU" in first.stderr and "building" not in second.stderr


def test_a_kernel_that_is_never_launched_is_never_built(project):
    project.write("broken.cu", 'no C++\nPYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("run", &run); }')
    source = """
        import torch
        from torch.utils.cpp_extension import load
        run = load("broken", ["broken.cu"]).run
        x = torch.ones(1).cuda()
        print((run(x) if x.is_cuda else x + 1).item(), flush=True)
        run(x)
    """
    result = project.script(source, check=False)
    assert result.stdout == "2.0\n" and f"{project.folder / 'broken.cu'}:1:1: error" in result.stderr


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"CXX": "absent++"}, "the C++ compiler absent++ was not found; install g++ or clang++"),
        ({"DEVSHIM_CACHE_DIR": f"{sys.executable}/cache"}, f"could not be built in {sys.executable}/cache"),
    ],
)
def test_what_a_build_lacks_is_named_at_the_launch(project, variables, message):
    assert message in project.script(RAW, env=variables, check=False).stderr.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.skipif(not toolchain.thrust_folders(), reason="Thrust is not installed")
def test_thrust(project):
    project.write("sorting.cu", THRUST)
    source = """
        import torch
        from torch.utils.cpp_extension import load
        x = torch.randn(1000, device="cuda")
        expected = x.sort().values.double()
        total = load("sorting", ["sorting.cu"]).sort(x)
        assert torch.equal(x.double(), 2 * expected) and abs(total - 2 * expected.sum()) < 1e-9
    """
    project.script(source)


THRUST = """
    #include <thrust/device_vector.h>
    #include <thrust/reduce.h>
    #include <thrust/sort.h>
    #include <torch/extension.h>
    __global__ void twice(const float* from, float* to) { to[threadIdx.x] = 2 * from[threadIdx.x]; }
    double sort(torch::Tensor x) {
      const thrust::device_ptr<float> first(x.data_ptr<float>());
      thrust::device_vector<float> copy(first, first + x.numel());
      thrust::sort(thrust::cuda::par.on(0), copy.begin(), copy.end());
      twice<<<1, x.numel()>>>(copy.data().get(), first.get());
      return thrust::reduce(first, first + x.numel(), 0.0);
    }
    PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("sort", &sort); }
"""


def test_a_setup_script_with_code_for_the_cpu_sees_no_gpu(project):
    setup = """
        import torch
        from torch.utils.cpp_extension import CUDA_HOME, CppExtension, CUDAExtension
        print((CUDAExtension if torch.cuda.is_available() or CUDA_HOME else CppExtension).__name__)
    """
    project.write("setup.py", setup)
    assert project.run("setup.py").stdout == "CppExtension\n"
