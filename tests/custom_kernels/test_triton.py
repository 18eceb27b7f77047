"""A program's own Triton kernels on the CPU. The features of the language are in tests/programs/kernels."""

import shutil
import sys

import pytest
from conftest import ROOT, cpu_backend
from scanning import KERNEL

from devshim.custom_kernels.triton import versions

with_triton = pytest.mark.skipif(not versions.is_installed(), reason="no tested Triton is installed")
pytestmark = cpu_backend
LAUNCH = KERNEL + "import torch\nfast(x := torch.zeros(2).cuda())\nprint(x.tolist())\n"
COMMAND = f'run: python -m pip install "{versions.REQUIREMENT}"'


@with_triton
def test_the_language(project):
    project.suite(ROOT / "tests/programs/kernels")


@with_triton
@pytest.mark.skipif(not shutil.which("gcc"), reason="GCC is not installed")
def test_patch_runs_kernels_from_the_cache_until_unpatch(project):
    compiler = project.write("bin/cc", '#!/bin/sh\necho "$@" >> "$CALLS"\nexec gcc "$@"\n')
    compiler.chmod(0o755)
    ending = "devshim.unpatch()\ntry:\n    fast(x)\nexcept RuntimeError as error:\n    print(error)"
    project.write("main.py", f"import triton, devshim\ndevshim.patch(quiet=True)\n{LAUNCH}{ending}")
    for run in ("first", "second"):
        result = project.python("main.py", env={"CC": f"'{compiler}'", "CALLS": str(project.folder / run)})
        assert result.stdout.startswith("[1.0, 0.0]\n0 active drivers") and result.stderr == ""
    assert ["-shared" in (project.folder / run).read_text() for run in ("first", "second")] == [True, False]


@with_triton
def test_a_broken_compiler_and_a_cache_that_cannot_be_written(project):
    result = project.script(LAUNCH, env={"CC": "false", "DEVSHIM_CACHE_DIR": str(project.write("file", "") / "cache")})
    assert result.stdout == "[1.0, 0.0]\n"
    assert "main.py:9: Triton kernels run as torch operators, which is slow, since false failed" in result.stderr


@with_triton
def test_an_untested_release_stops_at_the_launch(project):
    project.write("main.py", f"import triton, devshim\ntriton.__version__ = '2.1.0'\ndevshim.patch()\n{LAUNCH}")
    error = project.python("main.py", check=False).stderr.splitlines()[-1]
    assert "main.py:12: the Triton kernel add cannot run on" in error
    assert error.endswith(f" with Triton 2.1.0; {COMMAND}")


@pytest.mark.skipif(sys.platform == "darwin", reason="there is no Triton to install")
def test_without_triton_the_launch_gives_the_command(project):
    hide = """
        import importlib.machinery as machinery
        find = machinery.PathFinder.find_spec
        machinery.PathFinder.find_spec = lambda name, *rest: None if name == "triton" else find(name, *rest)
        import launching
    """
    project.write("launching.py", LAUNCH)
    error = project.script(hide, check=False).stderr.splitlines()[-1]
    assert "launching.py:9: the Triton kernel add cannot run on" in error
    assert error.endswith(f" without Triton; {COMMAND}")


@pytest.mark.parametrize(("version", "grade"), [("3.8.0+git1", "changes"), ("2.1.0", "blocks"), (None, "blocks")])
def test_scan_knows_whether_a_kernel_can_run(scan, monkeypatch, version, grade):
    monkeypatch.setattr(versions, "installed", lambda: version)
    found = scan(KERNEL + "fast(x)").at(9)
    assert (found["grade"], found["fix"]) == (grade, versions.way_out() if grade == "blocks" else None)
    assert scan(KERNEL + "fast(x)", backend="directml").at(9)["grade"] == grade
    assert scan("import liger_kernel.transformers")["verdict"] == grade


def test_the_extra_has_the_tested_releases():
    bounds = versions.REQUIREMENT.removeprefix(versions.PACKAGE)
    assert all(f'"{name}{bounds};' in (ROOT / "pyproject.toml").read_text() for name in ("triton", "triton-windows"))
