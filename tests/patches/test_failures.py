"""The last line of a program that dies for want of CUDA."""

import sys

import pytest
from conftest import cpu_backend

pytestmark = cpu_backend
GUARD = "try:\n    from {0} import fast\n    HAS = True\nexcept ImportError:\n    fast, HAS = None, False\n"
CAUGHT = "the import of tinycudann failed earlier, and was caught: tinycudann needs CUDA"
CASES = {
    "import vllm": "vllm needs CUDA, and has no replacement; run the model with transformers",
    GUARD.format("tinycudann") + "fast(1)": CAUGHT,
    GUARD.format("tinycudann") + "if not HAS:\n    raise RuntimeError": CAUGHT,
    "try:\n    import tinycudann as tcnn\nexcept Exception:\n    pass\ntcnn.Network()": CAUGHT,
    "from guards import HAS\nassert HAS": CAUGHT,
    "from flags import HAS\nassert HAS": "portable version, add `--include flash_attn`",
    "import torch\ntorch._cslt_compress(torch.ones(2, 2).cuda())": "only for CUDA; keep the weights dense",
    # These have nothing to do with CUDA.
    "import no_such_package": None,
    GUARD.format("no_such_package") + "fast(1)": None,
    GUARD.format("tinycudann") + "print(HAS, 1 / 0)": None,
}


@pytest.mark.parametrize("source", CASES, ids=range(len(CASES)))
def test_the_last_line(project, source):
    project.write("guards.py", GUARD.format("tinycudann"))
    project.write("flags.py", GUARD.format("flash_attn"))
    result = project.script(source, check=False)
    last = result.stderr.splitlines()[-1]
    assert result.returncode == 1 and last.startswith("devshim: ") == (CASES[source] is not None)
    assert (CASES[source] or "Error") in last


@pytest.mark.parametrize(
    "source", ["import raster_cuda", "from ops import _C", GUARD.format("raster_cuda") + "fast(1)"]
)
def test_an_extension_that_the_install_left_out(project, source):
    project.write("ops/__init__.py", "")
    reports = project.write("reports", '["skipped", "raster_cuda"]\n["skipped", "ops._C"]')
    project.command(
        sys.executable,
        "-c",
        f"from devshim.cli.install import builds, left_out; left_out.record(builds.read_reports({str(reports)!r}))",
    )
    last = project.script(source, check=False).stderr.splitlines()[-1]
    assert "is a CUDA extension, which `devshim install` could not build" in last
