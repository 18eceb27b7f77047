"""Finds the C++ compiler, and has the options for each kind of compilation."""

from __future__ import annotations

import functools
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

from devshim.core.backend import Capabilities

THRUST = "nvidia-cuda-cccl"
HOME = Path(__file__).parent

_FOR_PROCESSOR = {"x86_64": "-march=native", "aarch64": "-mcpu=native"}
# nvcc's front end accepts more than these compilers do, and CUDA programs cast pointers freely. Nothing is contracted,
# so that the lockstep build gives the same bits.
_COMMON = """
    -fPIC -fno-plt -fvisibility=hidden -fno-strict-aliasing -fwrapv -fno-math-errno -fno-trapping-math
    -fno-builtin-printf -U_FORTIFY_SOURCE -w -ffp-contract=off -ffunction-sections -fdata-sections
    -DTORCH_API_INCLUDE_EXTENSION_H -DTHRUST_DEVICE_SYSTEM=THRUST_DEVICE_SYSTEM_CPP
    -DCCCL_DISABLE_FP16_SUPPORT -DCCCL_DISABLE_BF16_SUPPORT
"""
_GCC = "-fpermissive -Wno-narrowing -fmax-errors=5"
# Where GCC's code would give another value than a GPU does, it calls runtime/device.h. AArch64 saturates by itself.
_GCC_CHECKS = {"x86_64": "-fsanitize=shift-exponent,float-cast-overflow", "aarch64": "-fsanitize=shift-exponent"}
# These keep a kernel scalar and shaped as its source is, so that threads which part meet again where a GPU's would.
_FOR_VECTORS = """
    -DDEVSHIM_VECTORS -fno-tree-vectorize -fno-ivopts -fno-thread-jumps -fno-jump-tables -fno-tree-tail-merge
    -fno-ssa-phiopt -fno-store-merging -fno-tree-loop-distribute-patterns -fno-optimize-sibling-calls
    -fno-stack-protector -mstringop-strategy=libcall -fpeel-loops --param=max-jump-thread-duplication-stmts=0
"""
_CLANG = "-Wno-everything -fdelayed-template-parsing -ferror-limit=5"
# runtime/lockstep.cpp explains these.
_LOCKSTEP = """
    -DDEVSHIM_LOCKSTEP -fno-omit-frame-pointer -fno-builtin -fsanitize=thread
"""
_GCC_LOCKSTEP = """
    -Og -fno-reorder-blocks -fno-guess-branch-probability -fno-thread-jumps
    -fsanitize-coverage=trace-pc
    --param=tsan-distinguish-volatile=1 --param=tsan-instrument-func-entry-exit=0
"""
_CLANG_LOCKSTEP = """
    -O0 -fsanitize-coverage=trace-pc,no-prune -mno-omit-leaf-frame-pointer -mllvm -tsan-distinguish-volatile
    -mllvm -tsan-instrument-func-entry-exit=0 -mllvm -tsan-instrument-read-before-write
"""
_CUDA_LIBRARY = re.compile(r"cu(da|blas|dnn|rand|sparse|solver|fft).*|nv(rtc|ToolsExt).*|nccl|.*_cuda")


def serves(backend: Capabilities) -> bool:
    return backend.shares_host_memory and why_unusable() is None


def why_unusable() -> str | None:
    """What this machine lacks for a build. It runs nothing."""
    if sys.platform != "linux" or platform.machine() not in _FOR_PROCESSOR:
        return "devshim builds CUDA C++ for the CPU only on Linux and WSL2, on x86-64 or AArch64"
    if not shutil.which(command()[0]):
        return f"the C++ compiler {command()[0]} was not found; install g++ or clang++"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's headers were not found; install them (python3-dev or python3-devel)"
    return None


def command() -> list[str]:
    return shlex.split(os.environ.get("CXX", "")) or [next(filter(shutil.which, ("g++", "clang++")), "c++")]


class Compiler:
    def __init__(self, command: tuple[str, ...]) -> None:
        self.command = list(command)
        self.for_processor = _FOR_PROCESSOR[platform.machine()]
        asking = [*command, self.for_processor, "-x", "c++", "-dM", "-E", os.devnull]
        # These macros name the compiler's version, and each of the processor's instruction sets.
        macros = subprocess.run(asking, capture_output=True, text=True, stdin=subprocess.DEVNULL).stdout
        self.identity = command, sorted(macros.splitlines()), platform.libc_ver()
        self.is_clang = is_clang = "__clang__" in macros
        self.flags = [*_COMMON.split(), *(_CLANG if is_clang else _GCC).split()]
        self.has_vectors = not is_clang and all(f"__{name}__" in macros for name in ("AVX2", "F16C", "FMA"))
        self.device_flags = [] if is_clang else [_GCC_CHECKS[platform.machine()]]
        self.fast_flags = ["-O2", *_FOR_VECTORS.split() * self.has_vectors]
        self.lockstep_flags = [*_LOCKSTEP.split(), *(_CLANG_LOCKSTEP if is_clang else _GCC_LOCKSTEP).split()]


compiler = functools.cache(Compiler)


def thrust_folders() -> list[str]:
    """Only CCCL's own folder, since CUDA's headers lie beside it."""
    found = (path for entry in sys.path for path in Path(entry).glob("nvidia/*/include/cccl"))
    return [str(path) for path in found if (path / "thrust").is_dir()][:1]


def split_options(given: Iterable[str]) -> Iterator[tuple[str, str]]:
    """The options of nvcc or of the host's compiler that change what the source means, each with its value."""
    words = iter(word for each in given for word in _words(each))
    names = {"--define-macro": "-D", "--include-path": "-I", "-isystem": "-I", "--pre-include": "-include"}
    for word in words:
        if found := re.fullmatch(
            r"(-[DUI]|-isystem|-include|--define-macro|--include-path|--pre-include)[\s=]*(.*)", word
        ):
            yield names.get(found[1], found[1]), found[2] or next(words, "")


def link_options(given: Iterable[str]) -> list[str]:
    words = (word for each in given for word in _words(each))
    return [word for word in words if not (word.startswith("-l") and _CUDA_LIBRARY.fullmatch(word[2:]))]


def _words(option: str) -> list[str]:
    """torch passes options through a shell, so one string may hold several. A path may have spaces too."""
    return shlex.split(option) if re.search(r"\s-", option) else [option.strip()]
