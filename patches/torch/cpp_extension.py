"""`cpp_extension.load` of CUDA sources. Where they cannot be built, the program goes on, until it launches a kernel."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

from devshim.core.logging import located, program_frames, warn_once
from devshim.core.patcher import Patcher
from devshim.core.plugins import Patch
from devshim.core.rules import BLOCKS, CHANGES, Rule
from devshim.core.state import state
from devshim.custom_kernels.cuda import toolchain
from devshim.custom_kernels.cuda.setup_script import SetupScript
from devshim.errors import NeedsCudaError

from .._common.calls import Arguments, wrap_call


class UnbuiltExtension(ModuleType):
    __is_cuda_kernel__ = True

    def __init__(self, name: str, reason: str | None = None) -> None:
        super().__init__(name)
        self.__reason__ = reason

    def __getattr__(self, function: str) -> Any:
        if function.startswith("__"):
            raise AttributeError(function)

        def launch(*args: Any, **kwargs: Any) -> NoReturn:
            if self.__reason__:
                raise NeedsCudaError(located(f"{self.__name__}.{function} was not built: {self.__reason__}"))
            raise NeedsCudaError(
                located(
                    f"{self.__name__}.{function} is a CUDA kernel, which cannot run on {state.interface.name}; "
                    "choose the program's plain PyTorch path if it has one, or run it with --backend cpu"
                )
            )

        vars(launch).update(__is_cuda_kernel__=True, __name__=f"{self.__name__}.{function}")
        return launch


def _adapt(cpp_extension: ModuleType, patcher: Patcher) -> None:
    reason = None
    if not state.backend.emulates_cuda:
        if (reason := state.interface.adapt_extensions(cpp_extension, patcher)) is None:
            return
        _do_without_compiler(cpp_extension, patcher, reason)
    else:
        if toolchain.serves(state.backend):
            from . import cuda_extensions

            cuda_extensions.install(cpp_extension, patcher)
        elif state.backend.shares_host_memory:
            reason = toolchain.why_unusable()
        _prepare_setup_script(cpp_extension, patcher)
    for name in ("load", "load_inline"):
        wrap_call(patcher, cpp_extension, name, functools.partial(_load, reason))


def _prepare_setup_script(cpp_extension: ModuleType, patcher: Patcher) -> None:
    from ..nvidia import nvcc

    if not nvcc.is_building():
        return
    if toolchain.serves(state.backend) and (script := SetupScript(os.getcwd())).has_only_cuda_code():
        patcher.set(cpp_extension, "CUDA_HOME", nvcc.stand_in_home())
        os.environ.update(script.switches())
    else:
        # Seeing no GPU, it builds its own code for the CPU, which is faster than its CUDA code is here.
        patcher.set(cpp_extension, "CUDA_HOME", None)
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def _do_without_compiler(cpp_extension: ModuleType, patcher: Patcher, reason: str) -> None:
    from devshim import runtime
    from devshim.runtime import plain_paths

    patcher.set(runtime, "plain_side", plain_paths.plain_side)

    @patcher.replace(cpp_extension, "CUDAExtension")
    def cuda_extension(name: str, *args: Any, **kwargs: Any) -> NoReturn:
        raise _NoCompilerError(located(f"the extension {name} cannot be built: {reason}"))


def _load(reason: str | None, arguments: Arguments, build: Callable[[], Any]) -> Any:
    from devshim.runtime.call_sites import catches, has_fallback

    if not _needs_cuda(arguments):
        return build()
    name, builds_for_cpu = arguments["name"], toolchain.serves(state.backend)
    problem = f"the extension {name} has CUDA sources, which cannot run on {state.interface.name}"
    if reason:
        problem = f"the extension {name} cannot be built: {reason}"
    if has_fallback(importing=False):
        if builds_for_cpu:
            problem = f"the extension {name} has CUDA sources, and the program's other path suits the CPU better"
        raise _UnbuildableError(located(problem))
    if builds_for_cpu:
        try:
            return build()
        except FileNotFoundError as error:  # Copies of a project often lack the sources that they never use.
            reason = f"{error.filename} does not exist"
            problem = f"the extension {name} cannot be built: {reason}"
    elif not state.backend.emulates_cuda and any(
        catches(frame, "OSError") for frame in itertools.islice(program_frames(), 3)
    ):
        raise _NoCompilerError(located(problem))
    warn_once(f"{problem}; it is skipped, and the program goes on unless it calls it")
    return UnbuiltExtension(name, reason)


class _NoCompilerError(NeedsCudaError, OSError):
    """torch's own error for a missing compiler is an OSError."""


class _UnbuildableError(NeedsCudaError, ImportError):
    """A real build fails with either of these, and the program's fallback may name only one."""


def _needs_cuda(arguments: Arguments) -> bool:
    sources = arguments.get("sources") or []
    paths = [sources] if isinstance(sources, str | os.PathLike) else sources
    has_cuda_file = any(os.fspath(path).endswith((".cu", ".cuh")) for path in paths)
    return bool(has_cuda_file or arguments.get("cuda_sources") or arguments.get("with_cuda"))


_BUILDERS = " ".join(f"torch.utils.cpp_extension.{name}" for name in ("load", "load_inline", "CUDAExtension"))
PATCH = Patch(
    after_import={"torch.utils.cpp_extension": _adapt},
    rules=[
        Rule(
            BLOCKS,
            "is the program's own CUDA code, which needs an NVIDIA GPU",
            "choose or write a plain PyTorch path",
            names=_BUILDERS,
        ),
        Rule(
            BLOCKS,
            "is the program's own CUDA code, which this machine cannot build for the CPU",
            "use Linux or WSL2, with g++ and Python's headers",
            names=_BUILDERS,
            when=lambda backend: backend.shares_host_memory,
        ),
        Rule(CHANGES, "is built for the CPU", names=_BUILDERS, when=toolchain.serves),
    ],
)
