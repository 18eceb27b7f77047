"""Gives the native kernel a way to start threads, which it has none of itself."""

from __future__ import annotations

import ctypes

from devshim.runtime.threads import exported_by_torch, python_parallel


def bind_openmp(library: ctypes.CDLL) -> None:
    gnu, llvm = exported_by_torch("GOMP_parallel"), exported_by_torch("__kmpc_fork_call")
    library.devshim_use_threads(gnu or (None if llvm else python_parallel), llvm)
