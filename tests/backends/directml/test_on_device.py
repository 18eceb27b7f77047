"""Runs the CUDA-written tests on DirectML. A process takes long to start there, so each runs many."""

from conftest import ROOT

HERE = ROOT / "tests/backends/directml"


def test_directml_programs(project):
    """With the quantized layers, so that the shaders are compiled and tried only once."""
    folder = ROOT / "tests/programs/directml"
    project.suite(folder, folder, ROOT / "tests/programs/quantized/test_formats.py")


def test_cuda_idioms(project):
    project.suite(ROOT / "tests/programs/cuda")


def test_a_slice_of_the_sweep(project):
    result = project.python(HERE / "sweep.py", "--every", "6", "--samples", "2", "--form", "plain", "inplace")
    assert "with DirectML" in result.stdout and result.stdout.count(" 0 wrong, 0 died") == 2


def test_portable_packages_and_chunked_attention(project):
    folder = ROOT / "tests/programs/portable"
    project.suite(folder, "-k", "not whole and not test_plain", *sorted(folder.glob("*_cases.py")))
