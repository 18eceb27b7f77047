"""CUDA C++ kernels. Most go through CuPy's interface, which compiles in seconds since it needs no header of torch's."""

import re
from pathlib import Path

import cupy
import numpy as np
import pytest
import torch

from devshim.custom_kernels.cuda import host, toolchain

COMPILER = toolchain.compiler(tuple(toolchain.command()))


class Kernels:
    """The kernels of the .cu file that is named as the test's module is, as `kernels.name(grid, block, *arguments)`."""

    def __init__(self, path, engine):
        self.engine = engine
        self.code = path.read_text()
        names = re.findall(r"(?m)^KERNEL (\w+)\(", self.code)
        # Each engine gets a library of its own, since a library remembers how it ran a kernel.
        options = "-O3", "--use_fast_math", f"-DENGINE={engine}"
        self.module = cupy.RawModule(code=self.code, options=options, name_expressions=names)

    def __getattr__(self, name):
        def launch(grid, block, *arguments, shared=0):
            values = [each.data_ptr() if torch.is_tensor(each) else each for each in arguments]
            values = [np.float32(each) if isinstance(each, float) else each for each in values]
            sizes = [size if isinstance(size, tuple) else (size,) for size in (grid, block)]
            self.module.get_function(name)(*sizes, values, shared_mem=shared)

        return launch

    def line_of(self, text):
        return self.code[: self.code.index(text)].count("\n") + 1


@pytest.fixture(scope="module", params=["vectors"] * COMPILER.has_vectors + ["fibers"])
def kernels(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "fibers":
            patch.setattr(host, "vectorize", lambda *arguments: None)
        yield Kernels(Path(request.module.__file__).with_suffix(".cu"), request.param)


@pytest.fixture(scope="session", autouse=True)
def scalar_kernels():
    """For each kernel that devshim chose to keep on fibers, the reason."""
    reasons = {}

    def record(kernel, reason):
        reasons[kernel.decode().split()[-1]] = reason.decode()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(host, "explain_fibers", record)
        yield reasons


@pytest.fixture(autouse=True, params=[1, 3], ids=["one thread", "three threads"])
def threads(request):
    torch.manual_seed(0)
    torch.set_num_threads(request.param)
    return request.param
