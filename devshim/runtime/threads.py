"""Lends torch's threads to native code, which starts none of its own."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from pathlib import Path

import torch

_Work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def exported_by_torch(name: str) -> object:
    """A C function of torch's library, or of the OpenMP runtime that it has loaded."""
    folder = Path(torch.__file__).parent / "lib"
    # A search in torch's library goes on into those that it links to, except on Windows.
    for path in (folder / "libtorch_cpu.so", folder / "libtorch_cpu.dylib", folder / "libiomp5md.dll"):
        if path.exists():
            return getattr(ctypes.CDLL(str(path)), name, None)
    return None


def _run_parallel(work: Callable[[int], None], loop: int, threads: int, flags: int) -> None:
    """Stands in for GOMP_parallel in a torch without OpenMP."""
    helpers = []
    try:
        for _ in range(threads - 1):
            helper = threading.Thread(target=work, args=(loop,))
            helper.start()
            helpers.append(helper)
        work(loop)
    finally:
        for helper in helpers:
            helper.join()


python_parallel = ctypes.CFUNCTYPE(None, _Work, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)(_run_parallel)
