import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

# Those files are CUDA programs. test_cuda_code.py runs them under `devshim run pytest`.
collect_ignore = ["cuda_code"]

DEVSHIM = [sys.executable, "-m", "devshim"]
ROOT = Path(__file__).parent.parent


class Project:
    """A folder of files, and ways to run them as a user would."""

    def __init__(self, folder, cache):
        self.folder, self.cache = folder, cache
        unset = ("DEVSHIM_", "PYTEST_", "PYTHONDONTWRITEBYTECODE", "CUDA_VISIBLE_DEVICES")
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(unset)}
        self.env.update(DEVSHIM_CACHE_DIR=str(cache), DEVSHIM_BACKEND="cpu", OMP_NUM_THREADS="1")

    def write(self, name, source):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(source if isinstance(source, bytes) else textwrap.dedent(source).lstrip("\n").encode())
        return path

    def command(self, *command, env=None, stdin="", check=True):
        variables = {name: value for name, value in {**self.env, **(env or {})}.items() if value is not None}
        result = subprocess.run(
            [str(part) for part in command],
            cwd=self.folder,
            env=variables,
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=900,
        )
        if check:
            assert result.returncode == 0, result.stdout + result.stderr
        return result

    def python(self, *arguments, **options):
        return self.command(sys.executable, *arguments, **options)

    def devshim(self, *arguments, **options):
        return self.command(*DEVSHIM, *arguments, **options)

    def run(self, *arguments, **options):
        return self.devshim("run", "--quiet", *arguments, **options)

    def script(self, source, *flags, **options):
        self.write("main.py", source)
        return self.run(*flags, "main.py", **options)


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    return Project(tmp_path / "project", tmp_path / "cache")
