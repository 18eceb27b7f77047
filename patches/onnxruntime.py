"""A session that asks for CUDA gets the best provider that is installed. onnxruntime would pick the CPU in silence."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from devshim.notices import report_compromise, say_once
from devshim.patcher import Patcher
from devshim.plugins import Patch
from devshim.rules import CHANGES, Rule
from devshim.state import state
from devshim.visibility import hiding_variable

from ._calls import Arguments, wrap_call

_CUDA, _CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
_NVIDIA_ONLY = (_CUDA, "TensorrtExecutionProvider", "NvTensorRTRTXExecutionProvider")
# The providers for each backend's GPUs, best first.
_GPU_PROVIDERS = {
    "directml": ("DmlExecutionProvider",),
    "rocm": ("MIGraphXExecutionProvider", "ROCMExecutionProvider", "DmlExecutionProvider"),
    "cpu": ("DmlExecutionProvider", "MIGraphXExecutionProvider", "ROCMExecutionProvider"),
}
_PACKAGES = {"directml": "onnxruntime-directml", "rocm": "onnxruntime-migraphx"}


def _adapt(onnxruntime: ModuleType, patcher: Patcher) -> None:
    installed = onnxruntime.get_available_providers()

    def redirect(arguments: Arguments, call: Callable[[], Any]) -> Any:
        asked = _with_options(arguments.get("providers") or (), arguments.get("provider_options"))
        if not any(name in _NVIDIA_ONLY for name, _ in asked) or hiding_variable():
            return call()
        best = _best_provider(installed)
        providers: dict[str, Any] = {}
        for name, options in asked:
            # CUDA's options mean nothing to another provider.
            providers.setdefault(*((best, _options_for(best)) if name in _NVIDIA_ONLY else (name, options)))
        arguments["providers"], arguments["provider_options"] = list(providers), list(providers.values())
        result = call()
        _say_what_runs(best, arguments["self"].get_providers())
        return result

    wrap_call(patcher, onnxruntime.InferenceSession, "__init__", redirect)
    wrap_call(patcher, onnxruntime.InferenceSession, "set_providers", redirect)

    # Programs look for CUDA in this list before they ask for it.
    @patcher.replace(onnxruntime, "get_available_providers")
    def get_available_providers() -> list[str]:
        if str(sys._getframe(1).f_globals.get("__name__")).startswith(("devshim.", "onnxruntime.")):
            return list(installed)
        stands_in = _CUDA not in installed and _best_provider(installed) != _CPU and not hiding_variable()
        return [_CUDA, *installed] if stands_in else list(installed)


def _with_options(providers: Sequence[Any], options: Sequence[Any] | None) -> list[tuple[str, Any]]:
    if isinstance(providers, str):
        return []  # onnxruntime says what is wrong with that.
    return [
        (provider, options[at] if options and at < len(options) else {}) if isinstance(provider, str) else provider
        for at, provider in enumerate(providers)
    ]


def _backend() -> str:
    return state.session.backend_module.rpartition(".")[2] if state.session else "cpu"


def _best_provider(installed: Sequence[str]) -> str:
    choices = () if state.options.backend == "cpu" else _GPU_PROVIDERS.get(_backend(), ())
    return next((name for name in choices if name in installed), _CPU)


def _options_for(provider: str) -> dict[str, str]:
    # onnxruntime's device 0 is the GPU with the screen, and its numbers are not torch-directml's.
    return {"performance_preference": "high_performance"} if provider == "DmlExecutionProvider" else {}


def _say_what_runs(best: str, in_use: Sequence[str]) -> None:
    if best != _CPU and best in in_use:
        say_once(f"onnxruntime uses {best} in place of {_CUDA}")
    elif best != _CPU:
        report_compromise(f"onnxruntime runs on the CPU, as {best} did not start; check the GPU's driver")
    elif _backend() in _PACKAGES:
        report_compromise(
            f"onnxruntime runs on the CPU, as it has no provider for this GPU; install {_PACKAGES[_backend()]} instead"
        )
    else:
        say_once(f"onnxruntime uses {_CPU} in place of {_CUDA}")


PATCH = Patch(
    after_import={"onnxruntime": _adapt},
    rules=[
        Rule(CHANGES, "becomes the best provider that is installed", strings=" ".join(_NVIDIA_ONLY)),
        *(
            Rule(CHANGES, "is the build for CUDA", f"install {package}", requirements="onnxruntime-gpu", backends=name)
            for name, package in {**_PACKAGES, "cpu": "onnxruntime"}.items()
        ),
    ],
)
