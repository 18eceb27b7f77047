"""Compiles generated C for this processor, keeps the library in the cache, and loads it."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from devshim.custom_kernels import disk_cache, libraries
from devshim.custom_kernels.libraries import BuildError

_SOURCES = Path(__file__).parent / "csrc"
_FLAGS = (
    "-std=gnu11 -O2 -ftree-vectorize -fopenmp-simd -fPIC -fvisibility=hidden -fno-strict-aliasing -fno-math-errno "
    "-fno-trapping-math -Werror=implicit-function-declaration"
).split()
_FOR_PROCESSOR = {"x86_64": ["-march=native", "-mprefer-vector-width=512"], "aarch64": ["-mcpu=native"]}


def load(source: str, fuses_multiply_add: bool) -> ctypes.CDLL:
    """`source` is linked with the runtime."""
    command, identity = _compiler(os.environ.get("CC", ""))
    contraction = f"-ffp-contract={'fast' if fuses_multiply_add else 'off'}"

    def compile_runtime(name: str) -> bytes:
        return libraries.output_of([*command, "-ffp-contract=fast", "-c", str(_SOURCES / name)], {})

    def link() -> bytes:
        files = {"kernel.c": source.encode()}
        for name in ("runtime", "tiles"):
            files[f"{name}.o"] = _cached(functools.partial(compile_runtime, f"{name}.c"), identity, name)
        return libraries.output_of([*command, contraction, "-I", str(_SOURCES), "-shared", *files, "-lm"], files)

    return libraries.load(_cached(link, identity, contraction, source))


@functools.cache
def _compiler(chosen: str) -> tuple[list[str], str]:
    """The command, and what tells its output from that of another compiler or processor."""
    if sys.platform == "win32":
        raise BuildError("devshim compiles them only on Linux")
    command = shlex.split(chosen) or [next(filter(shutil.which, ("gcc", "clang")), "cc")]
    if not shutil.which(command[0]):
        raise BuildError(f"the C compiler {command[0]} was not found; install GCC or Clang")
    command += [*_FLAGS, *_FOR_PROCESSOR.get(platform.machine(), ())]
    # The predefined macros name the compiler's version and each of the processor's instruction sets.
    macros = sorted(libraries.output_of([*command, "-dM", "-E", "empty.c"], {"empty.c": b""}).splitlines())
    return command, hashlib.sha256(repr((command, macros, platform.libc_ver())).encode()).hexdigest()


def _cached(make: Callable[[], bytes], *key: str) -> bytes:
    return disk_cache.remembered(("c", *key), make)
