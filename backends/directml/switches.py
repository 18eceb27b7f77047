"""Features of torch that change no result, and that DirectML cannot do. They are switched off, or done elsewhere."""

from __future__ import annotations

import functools
import sys
from types import ModuleType
from typing import Any

import torch

from devshim.core.patcher import Patcher
from devshim.core.state import state
from devshim.hooks import finder

from . import device


def install(patcher: Patcher) -> None:
    _infer_with_no_grad(patcher)
    _print_from_host(patcher)
    for optimizer in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad):
        _unfuse(patcher, optimizer)
    finder.after_import("torch._dynamo", lambda dynamo: _compile_nothing(patcher, dynamo), patcher)
    if sys.platform == "win32":
        _meet_without_libuv(patcher)
        finder.after_import("torch._dynamo", lambda dynamo: _inline_by_windows_paths(patcher, dynamo), patcher)


def _infer_with_no_grad(patcher: Patcher) -> None:
    """DirectML cannot make a view of an inference tensor."""

    @patcher.replace(torch.inference_mode, "__enter__")
    def enter(self: Any) -> None:
        self._inference_mode_context = torch.set_grad_enabled(not self.mode)


def _print_from_host(patcher: Patcher) -> None:
    """torch would choose the digits on the device, in float64, and each step would count as a fallback."""
    original: Any = torch._tensor_str._tensor_str

    @patcher.replace(torch._tensor_str, "_tensor_str")
    def format_values(tensor: torch.Tensor, indent: int) -> Any:
        return original(tensor.detach().cpu() if device.holds(tensor) else tensor, indent)


def _unfuse(patcher: Patcher, optimizer: type) -> None:
    original_init, original_set_state = optimizer.__init__, optimizer.__setstate__  # type: ignore[attr-defined, misc]

    @patcher.replace(optimizer, "__init__")
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        if state.cuda_requested:
            kwargs.pop("fused", None)
        original_init(self, *args, **kwargs)

    # A checkpoint from a GPU brings the setting back.
    @patcher.replace(optimizer, "__setstate__")
    def set_state(self: Any, saved: dict[str, Any]) -> None:
        original_set_state(self, saved)
        for group in self.param_groups:
            if state.cuda_requested and group.get("fused"):
                group["fused"] = None


def _compile_nothing(patcher: Patcher, dynamo: ModuleType) -> None:
    before, dynamo.config.disable = dynamo.config.disable, True
    patcher.on_undo(lambda: setattr(dynamo.config, "disable", before))


def _inline_by_windows_paths(patcher: Patcher, dynamo: ModuleType) -> None:
    """torch 2.4.1 lists the modules that Dynamo may trace with forward slashes, so even `x.shape == y.shape` fails."""

    def with_backslashes(list_paths: Any) -> set[str]:
        return {spelling for path in list_paths() for spelling in (path, path.replace("/", "\\"))}

    for name in ("get_mod_inlinelist", "get_legacy_mod_inlinelist"):
        uncached = getattr(dynamo.trace_rules, name).__wrapped__
        patcher.set(dynamo.trace_rules, name, functools.cache(functools.partial(with_backslashes, uncached)))


def _meet_without_libuv(patcher: Patcher) -> None:
    """torch 2.4.1 asks for libuv by default, and its Windows build has none."""
    store = vars(torch.distributed)["TCPStore"]
    original = store.__init__

    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **{**kwargs, "use_libuv": False})

    patcher.set(store, "__init__", init)
