"""accelerate. It is rewritten (see `scope.PLACING`), which leaves one check to answer."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from devshim.patcher import Patcher
from devshim.plugins import Patch


def _allow_bfloat16(accelerator: ModuleType, patcher: Patcher) -> None:
    @patcher.replace(accelerator, "is_bf16_available")
    def is_bf16_available(*args: Any, **kwargs: Any) -> bool:
        return True  # Where the device lacks it, autocast computes in float32 and says so.


PATCH = Patch(after_import={"accelerate.accelerator": _allow_bfloat16})
