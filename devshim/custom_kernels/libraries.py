"""Runs a compiler on generated code, and loads what it made."""

from __future__ import annotations

import contextlib
import ctypes
import subprocess
import tempfile
from pathlib import Path

from devshim.custom_kernels import disk_cache


class BuildError(Exception):
    """Says why there is no compiled kernel."""


def output_of(command: list[str], files: dict[str, bytes]) -> bytes:
    try:
        with tempfile.TemporaryDirectory(prefix="devshim-") as folder:
            for name, content in files.items():
                Path(folder, name).write_bytes(content)
            done = subprocess.run([*command, "-o", "out"], cwd=folder, capture_output=True, stdin=subprocess.DEVNULL)
            if done.returncode == 0:
                return Path(folder, "out").read_bytes()
    except OSError as error:
        raise BuildError(f"{command[0]} could not be run ({error})") from error
    lines = done.stderr.decode(errors="replace").splitlines() or [f"exit status {done.returncode}"]
    raise BuildError(f"{command[0]} failed ({next((line for line in lines if 'error' in line), lines[-1])})")


def load(library: bytes) -> ctypes.CDLL:
    """Either folder may be read-only, or mounted so that no code can be loaded from it."""

    def open_in(folder: str | None) -> ctypes.CDLL:
        with tempfile.NamedTemporaryFile(prefix="devshim-", suffix=".so", dir=folder) as file:
            file.write(library)
            file.flush()
            return ctypes.CDLL(file.name)

    with contextlib.suppress(OSError):
        return open_in(disk_cache.folder())
    try:
        return open_in(None)
    except OSError as error:
        raise BuildError(f"a compiled kernel does not load ({error})") from error
