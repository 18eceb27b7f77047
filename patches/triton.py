"""Triton. Its kernels run on the CPU. Where they cannot run, a program may still import it and define them."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any, NoReturn

from devshim.core.backend import Capabilities
from devshim.core.logging import located
from devshim.core.patcher import Patcher
from devshim.core.plugins import Patch, Supplier
from devshim.core.rules import BLOCKS, CHANGES, WORKS, Rule, unneeded
from devshim.core.state import state
from devshim.custom_kernels.triton import versions
from devshim.errors import NeedsCudaError
from devshim.hooks import finder

_LAUNCHING = ("triton.testing.do_bench", "triton.compile")
_KERNELS = " ".join(("triton.jit", "triton.autotune", "triton.heuristics", *_LAUNCHING))
_WRITTEN_IN_TRITON = "fla liger_kernel mamba_ssm.ops.triton"


def _refuse(what: str) -> NoReturn:
    device = state.loaded_interface.name if state.loaded_interface else "this machine"
    if state.backend.runs_kernels_on_host:
        version = getattr(sys.modules.get("triton"), "__version__", None)
        rest = f" with Triton {version}" if version else " without Triton"
        rest += f"; {versions.way_out()}"
    else:
        rest = "; choose the program's plain PyTorch path if it has one, or run it with --backend cpu"
    raise NeedsCudaError(located(f"{what} cannot run on {device}{rest}"))


class _Kernel:
    __is_cuda_kernel__ = True

    def __init__(self, function: Callable[..., Any]) -> None:
        self.fn, self.__name__ = function, function.__name__

    def __getitem__(self, grid: object) -> _Kernel:
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse(f"the Triton kernel {self.__name__}")

    run = warmup = __call__


class _Anything:
    """Whatever else a file reads from Triton while it defines its kernels: types, configs, decorators."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> _Anything:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Anything(f"{self._name}.{name}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._name.startswith(_LAUNCHING):
            _refuse(self._name)
        if len(args) == 1 and isinstance(args[0], FunctionType | _Kernel):
            return args[0] if isinstance(args[0], _Kernel) else _Kernel(args[0])
        return args[0] if self._name.endswith(".constexpr") and args else _Anything(self._name)

    def __or__(self, other: object) -> _Anything:
        return self

    __ror__ = __or__

    def __mro_entries__(self, bases: object) -> tuple[type, ...]:
        return ()


class _AbsentTriton(ModuleType):
    __version__ = "3.0.0"

    # Programs work out their grids with these two before they decide whether to launch.
    @staticmethod
    def cdiv(x: int, y: int) -> int:
        return -(-x // y)

    @staticmethod
    def next_power_of_2(n: int) -> int:
        return 1 << max(n - 1, 0).bit_length()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name.endswith(("Error", "OutOfResources")):
            return type(name, (Exception,), {})
        return _Anything(f"{self.__name__}.{name}")


def _adapt_installed(triton: ModuleType, patcher: Patcher) -> None:
    """CUDA builds of torch bring Triton with them."""
    if _is_served(triton):
        from devshim.custom_kernels.triton.install import install

        install(triton, patcher)
    elif state.backend.emulates_cuda:
        _refuse_launches(patcher)


def _adapt_dynamo(dynamo: ModuleType, patcher: Patcher) -> None:
    def adapt(triton: ModuleType) -> None:
        if _is_served(triton) and state.backend.is_traceable:
            from devshim.custom_kernels.triton.dynamo import install

            install(triton, patcher)

    finder.after_import("triton", adapt, patcher)


def _is_served(triton: ModuleType) -> bool:
    return state.backend.runs_kernels_on_host and versions.is_supported(triton.__version__)


def _refuse_launches(patcher: Patcher) -> None:
    """Triton's own error speaks only of drivers."""
    interface = sys.modules["triton.runtime.jit"].KernelInterface
    original = interface.__getitem__

    @patcher.replace(interface, "__getitem__")
    def with_grid(self: Any, grid: Any) -> Any:
        if os.environ.get("TRITON_INTERPRET") == "1" or state.loaded_interface is None:
            return original(self, grid)
        while hasattr(self, "fn"):
            self = self.fn
        return _Kernel(self)


def _runs_kernels(backend: Capabilities) -> bool:
    return backend.runs_kernels_on_host and versions.is_installed()


PATCH = Patch(
    device_aware=["triton"],
    after_import={"triton": _adapt_installed, "torch._dynamo": _adapt_dynamo},
    supplies={"triton": Supplier(_AbsentTriton)},
    rules=[
        Rule(WORKS, "imports even where Triton is absent; only a launch needs it", names="triton"),
        Rule(
            BLOCKS,
            "needs a GPU that Triton supports",
            "choose or write a plain PyTorch path",
            names=f"{_KERNELS} triton.ops",
        ),
        Rule(
            BLOCKS,
            "runs on the CPU only with a release of Triton that is not installed",
            versions.way_out(),
            names=_KERNELS,
            when=lambda backend: backend.runs_kernels_on_host,
        ),
        Rule(CHANGES, "runs on the CPU", names=_KERNELS, when=_runs_kernels),
        Rule(CHANGES, "is written in Triton, which runs on the CPU", names=_WRITTEN_IN_TRITON, when=_runs_kernels),
        unneeded("triton triton-windows triton-nightly pytorch-triton"),
        Rule(
            CHANGES,
            "runs kernels on the CPU only in some releases",
            f"install {versions.REQUIREMENT}",
            requirements="triton triton-windows",
            install=versions.REQUIREMENT,
            when=lambda backend: backend.runs_kernels_on_host and sys.platform != "darwin",
        ),
    ],
)
