"""numba.cuda on the CPU."""

from importlib.util import find_spec

import pytest
from conftest import ROOT, cpu_backend

FOLDER = ROOT / "tests/programs/numba"
pytestmark = [cpu_backend, pytest.mark.skipif(not find_spec("numba"), reason="it needs numba")]


@pytest.mark.slow
def test_numba_programs(project):
    project.suite(FOLDER, FOLDER / "numba_cases.py")


def test_it_needs_no_torch_and_leaves_no_cache(project):
    source = """
        import sys, numpy
        from numba import cuda

        @cuda.jit(cache=True)
        def fill(x):
            shared = cuda.shared.array(2, numpy.int32)
            shared[cuda.threadIdx.x] = 7 + cuda.threadIdx.x
            cuda.syncthreads()
            x[cuda.grid(1)] = shared[1 - cuda.threadIdx.x]

        if cuda.is_available():
            fill[1, 2](x := numpy.zeros(2))
            print(x.tolist(), "torch" in sys.modules)
    """
    assert project.script(source).stdout == "[8.0, 7.0] False\n"
    assert list(project.folder.rglob("*.nb[ic]")) == []
    assert project.run("main.py", env={"CUDA_VISIBLE_DEVICES": ""}, check=False).stdout == ""


def test_an_old_numba_is_left_alone_with_a_way_out(project):
    source = """
        import numba
        numba.version_info = numba.version_info._replace(short=(0, 60))
        from numba import cuda
        print(cuda.is_available())
    """
    result = project.script(source)
    assert result.stdout == "False\n" and "`pip install -U numba`" in result.stderr
