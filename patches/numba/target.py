"""Puts the processor behind numba's CUDA target, in place of NVIDIA's compiler, driver and runtime."""

from __future__ import annotations

import sys
from typing import Any

from numba.cuda import codegen, dispatcher
from numba.cuda.cudadrv import driver, nvvm, runtime

from devshim.core.logging import located
from devshim.core.patcher import Patcher
from devshim.core.plugins import lazy
from devshim.errors import NeedsCudaError
from devshim.hooks import finder

from . import bounds, host_driver, parity
from .kernel import Kernel


class _Nvvm:
    """What numba asks of NVIDIA's compiler while it generates IR."""

    data_layout = "e-p:64:64-i64:64-i128:128-n16:32:64"

    def get_ir_version(self) -> tuple[int, int, int, int]:
        return 2, 0, 3, 1

    def __getattr__(self, name: str) -> Any:
        raise NeedsCudaError(located("PTX needs NVIDIA's compiler; use `cuda.jit`, and do not ask for the PTX"))


def install(patcher: Patcher) -> None:
    host_driver.install(patcher)
    bounds.install(patcher)
    parity.install(patcher)
    patcher.set(nvvm, "NVVM", _Nvvm)
    patcher.set(runtime.Runtime, "get_version", lambda self: host_driver.version())
    patcher.set(driver, "launch_kernel", Kernel.launch)
    # It would put code for the CPU in the program's __pycache__, where plain Python looks for a GPU's.
    patcher.set(dispatcher.CUDADispatcher, "enable_caching", lambda self: None)
    library, to_ptx = codegen.CUDACodeLibrary, codegen.CUDACodeLibrary.get_asm_str

    @patcher.replace(library, "get_asm_str")
    def get_asm_str(self: Any, cc: Any = None) -> Any:
        # A new kernel searches its PTX for the names of functions, which the IR has too.
        is_searching = sys._getframe(1).f_code.co_name in ("__init__", "<listcomp>")
        return self.get_llvm_str() if is_searching else to_ptx(self, cc)

    @patcher.replace(library, "get_cufunc")
    def get_cufunc(self: Any) -> Any:
        if 0 not in self._cufunc_cache:
            self._cufunc_cache[0] = Kernel(self.modules, self._entry_name)
        return self._cufunc_cache[0]

    finder.after_import("torch", lambda torch: lazy(f"{__package__}.tensors", "install")(patcher), patcher)
