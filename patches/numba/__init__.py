"""`numba.cuda` on the CPU. numba's own CUDA target types and lowers a kernel, and LLVM compiles that for the processor.

numba's simulator is not used: it computes in Python's types, starts a thread for each of CUDA's, and has no warps.
"""

from __future__ import annotations

import os
import sys
from types import ModuleType

from devshim.core.logging import warn_once
from devshim.core.patcher import Patcher
from devshim.core.plugins import Patch, lazy
from devshim.core.rules import BLOCKS, CHANGES, Rule, emulated, other_build
from devshim.core.state import state

# An older one's llvmlite lacks the passes for coroutines.
_OLDEST = 0, 61
_ONLY_FOR_NVIDIA = "compile compile_ptx compile_for_current_device compile_ptx_for_current_device open_ipc_array"


def _choose_built_in_target(numba: ModuleType, patcher: Patcher) -> None:
    """numba-cuda and NVIDIA's binding replace parts of numba with ones that cannot do without NVIDIA's libraries."""
    if not state.backend.emulates_cuda or "numba.cuda" in sys.modules:
        return
    patcher.set(numba.config, "CUDA_USE_NVIDIA_BINDING", False)
    redirector = getattr(sys.modules.get("_numba_cuda_redirector"), "finder", None)
    if redirector is not None and os.path.exists(os.path.join(numba.__path__[0], "cuda", "dispatcher.py")):
        patcher.set(redirector, "find_spec", lambda *args: None)


def _adapt(cuda: ModuleType, patcher: Patcher) -> None:
    numba = sys.modules["numba"]
    if not state.backend.emulates_cuda or numba.config.ENABLE_CUDASIM:
        return
    if numba.version_info.short < _OLDEST:
        warn_once(f"numba {numba.__version__} finds no GPU; to run its kernels on the CPU, `pip install -U numba`")
    elif getattr(cuda, "implementation", "Built-in") != "Built-in":
        raise ImportError("it is numba-cuda's, which was imported before devshim or is all that this numba has")
    else:
        lazy(f"{__name__}.target", "install")(patcher)


PATCH = Patch(
    after_import={"numba": _choose_built_in_target, "numba.cuda": _adapt},
    rules=[
        Rule(CHANGES, "is compiled for the CPU", names="numba.cuda numba.cuda.is_available", when=emulated),
        Rule(
            BLOCKS,
            "needs NVIDIA's compiler or driver",
            "write this part as a `cuda.jit` function",
            names=" ".join(f"numba.cuda.{name}" for name in (*_ONLY_FOR_NVIDIA.split(), "declare_device")),
            when=emulated,
        ),
        other_build("numba-cuda", "numba")._replace(when=emulated),
    ],
)
