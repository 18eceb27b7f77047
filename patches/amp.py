"""autocast and GradScaler. The real classes are adapted in place, so every spelling is served."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from devshim.notices import report_compromise
from devshim.patcher import Patcher
from devshim.plugins import Patch
from devshim.state import state


def _adapt(amp: ModuleType, patcher: Patcher) -> None:
    if state.target.emulates_cuda:
        _adapt_autocast(amp.autocast, patcher)
        _adapt_scaler(amp.GradScaler, patcher)
        for name in ("custom_fwd", "custom_bwd"):
            _adapt_decorator(amp, name, patcher)


def _is_ours(device_type: object) -> bool:
    from devshim.runtime import placement

    if state.real_type != "cpu" and device_type == state.real_type:
        return True  # As in `autocast(x.device.type)`.
    return isinstance(device_type, str) and placement.names_cuda(device_type) and placement.cuda_visible()


def _adapt_autocast(autocast: Any, patcher: Patcher) -> None:
    import torch

    native_init, native_enter = autocast.__init__, autocast.__enter__
    real_type = state.target.device.type
    in_use = False

    @patcher.replace(autocast, "__init__")
    def init(self: Any, device_type: Any, dtype: Any = None, enabled: bool = True, cache_enabled: Any = None) -> None:
        # Checkpointing and custom_bwd rebuild the context from what they read while it was on.
        ours = _is_ours(device_type)
        rebuilt = in_use and device_type == real_type and dtype is torch.float32
        # Made as disabled, which skips torch's checks for a GPU and for a 16-bit type.
        native_init(self, "cuda" if ours else device_type, dtype, enabled and not (ours or rebuilt), cache_enabled)
        if ours:
            self._asked_of_cuda = self.fast_dtype, enabled
        elif rebuilt:
            self._enabled = enabled

    @patcher.replace(autocast, "__enter__")
    def enter(self: Any) -> Any:
        # Decided now, not above: a decorator is made long before the program asks for CUDA.
        nonlocal in_use
        asked, enabled = getattr(self, "_asked_of_cuda", (None, False))
        if asked is not None and (enabled or in_use or state.cuda_requested):
            used = state.target.autocast_dtype(asked)
            if used is not None and not state.cuda_requested:
                used = torch.float32  # Without devshim, this program's tensors would not be cast at all.
            if enabled and used != asked:
                report_compromise(
                    f"autocast computes in float32 on {state.target.name}, not in {str(asked).removeprefix('torch.')}"
                )
            if used is not None:
                # Casting up, rather than not casting, lets 16-bit inputs meet float32 weights.
                self.device, self.fast_dtype, self._enabled = real_type, used, enabled
                in_use = in_use or enabled
        return native_enter(self)


def _adapt_scaler(scaler: Any, patcher: Patcher) -> None:
    native = scaler.__init__

    @patcher.replace(scaler, "__init__")
    def init(self: Any, device: Any = "cuda", *args: Any, **kwargs: Any) -> None:
        # It stays on, even beside float32: programs read its scale and save its state.
        native(self, state.target.device.type if _is_ours(str(device)) else device, *args, **kwargs)


def _adapt_decorator(amp: ModuleType, name: str, patcher: Patcher) -> None:
    native = getattr(amp, name)

    @patcher.replace(amp, name)
    def decorator(*args: Any, device_type: Any, **kwargs: Any) -> Any:
        return native(*args, device_type=state.target.device.type if _is_ours(device_type) else device_type, **kwargs)

    patcher.set(amp.autocast_mode, name, decorator)


PATCH = Patch(after_import={"torch.amp": _adapt})
